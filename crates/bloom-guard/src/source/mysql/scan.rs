//! Reads all of a table's keys, twice.
//!
//! The binlog's end can lie past rows that are not committed yet, such as a prepared XA
//! transaction's. Only a read of uncommitted rows sees those. But it misses a row whose delete is
//! later rolled back, so a read of committed rows follows it.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{TryFutureExt, TryStreamExt};
use sqlx::AssertSqlSafe;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    column::StoredPart, connection::Client, ddl_watch::Watcher, layout::Layout, session::Session,
};
use crate::{Error, KeyKinds, source::driver::*};

const PASSES: [&str; 2] = ["READ UNCOMMITTED", "READ COMMITTED"];

pub(super) async fn begin(
    mut connection: Client,
    table: &Description,
    kinds: KeyKinds,
) -> Result<Option<Scan>, Error> {
    let interest = Interest { kinds, needs: Needs::Keys };
    let layout = connection.check(table, interest).await?.0.layout.into_inner();
    if !take_slot(&mut connection.session, &layout, table.concurrent_scans).await? {
        return Ok(None);
    }
    let head = connection.heads.head(&mut connection.session).await?;
    let layout = connection.check(table, interest).await?.0.layout.into_inner();
    let Client { database, mut session, .. } = connection;
    let cursor = head.cursor(&layout);
    let table = layout.guarded().qualified();
    let count = format!("SELECT COUNT(*) FROM {table}");
    let connection_id = session.value("SELECT CONNECTION_ID()").await?;
    let watcher = Watcher { database, run: head.run, connection_id, table };
    let count = watcher.watch(session.value(&count).err_into()).await?.parse().unwrap_or_default();
    Ok(Some(Scan { cursor, count, keys: Box::new(AllKeys { session, layout, watcher }) }))
}

/// Only so many replicas scan a table at once, so that a fleet does not stampede after a failover. The
/// timeouts free the slot of one that has frozen.
async fn take_slot(session: &mut Session, layout: &Layout, slots: u16) -> Result<bool, Error> {
    let name =
        format!("bloom-guard scan {:016x}", xxh3_64(layout.guarded().qualified().as_bytes()));
    let free: String =
        (1..=slots).map(|slot| format!("WHEN GET_LOCK('{name} {slot}', 0) THEN 1 ")).collect();
    let waited_for = rand::random_range(1..=slots);
    let sql = format!(
        "SET wait_timeout = 10, net_write_timeout = 10;
         SELECT CASE 1 {free} ELSE GET_LOCK('{name} {waited_for}', 1) END"
    );
    Ok(session.value(&sql).await? == "1")
}

struct AllKeys {
    session: Session,
    layout: Arc<Layout>,
    watcher: Watcher,
}

#[async_trait]
impl Keys for AllKeys {
    async fn read(mut self: Box<Self>, on_key: OnKey<'_>) -> Result<(), Error> {
        self.watcher.watch(read_twice(&mut self.session, &self.layout, on_key)).await
    }

    fn passes(&self) -> u64 {
        PASSES.len() as u64
    }
}

async fn read_twice(
    session: &mut Session,
    layout: &Layout,
    on_key: OnKey<'_>,
) -> Result<(), Error> {
    let table = layout.guarded();
    let mut slice = TimeSlice::begin();
    for isolation in PASSES {
        let sql =
            format!("SET SESSION TRANSACTION ISOLATION LEVEL {isolation}; {}", table.select_keys());
        let mut rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch(&mut session.raw);
        while let Some(row) = rows.try_next().await? {
            if table.key.len() > 1 {
                table.selected_key(&row)?.inspect(|key| on_key(key.as_bytes()));
            } else {
                match table.selected_part(&row, 0)? {
                    Some(StoredPart::Integer(number)) => on_key(&(number as u64).to_be_bytes()),
                    Some(StoredPart::Uuid(uuid)) => on_key(uuid.as_bytes()),
                    Some(StoredPart::Text(text)) => on_key(text.as_bytes()),
                    None => {}
                }
            }
            slice.after_row().await;
        }
    }
    Ok(())
}
