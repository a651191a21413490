//! Reads all of a table's keys under one snapshot.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use sqlx::Row;
use tokio::time::{Instant, sleep};

use super::{
    connection::{Session, on_primary},
    ddl_watch::Watcher,
    expression::{key_text, literal, oid_sql},
    profile::{Profile, begin_snapshot_of_table},
};
use crate::{Error, KeyKind, KeyKinds, source::driver::*, timing::jitter};

/// "bg" in the high bytes of an advisory lock's second key; the low bytes number the slot.
const SCAN_SLOTS: i32 = 0x6267_0000;
const SLOT_RETRY: Duration = Duration::from_millis(250);
/// After this long the process's other tables get their turn.
const SLOT_WAIT: Duration = Duration::from_secs(3);
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// `None` if all slots stay taken.
pub(super) async fn begin(
    mut connection: Session,
    table: &Description,
    kinds: KeyKinds,
) -> Result<Option<Scan>, Error> {
    let interest = Interest { kinds, needs: Needs::Keys };
    let began = Instant::now();
    loop {
        if begin_snapshot_of_table(&mut connection, table, interest).await?
            && take_slot(&mut connection, table).await?
        {
            break;
        }
        connection.roll_back().await?;
        if began.elapsed() >= SLOT_WAIT {
            return Ok(None);
        }
        sleep(jitter(SLOT_RETRY)).await;
    }
    let mut watcher = Watcher::start(&mut connection).await?;
    let (profile, cursor) = Profile::with_cursor(&mut connection, table, interest).await?;
    let query = all_keys(table, kinds, &profile);
    let count =
        watcher.watch(connection.row(&format!("SELECT count(*) FROM ({query}) keys"))).await?;
    let count = count.try_get::<i64, _>(0)?.unsigned_abs();
    // The closing NULL shows that no proxy has sent this to another server or transaction.
    let copy = format!(
        "COPY ({query} UNION ALL SELECT NULL
                WHERE pg_current_snapshot()::text = {} AND NOT pg_is_in_recovery()
         ) TO STDOUT (FORMAT binary)",
        literal(&cursor.bookmark),
    );
    Ok(Some(Scan { cursor, count, keys: Box::new(AllKeys { connection, copy, watcher }) }))
}

async fn take_slot(connection: &mut Session, table: &Description) -> Result<bool, Error> {
    let slots = table.concurrent_scans;
    let table = oid_sql(&table.guarded);
    for slot in (0..slots).map(|slot| SCAN_SLOTS + i32::from(slot)) {
        let sql = format!("SELECT pg_try_advisory_xact_lock({table}::int, {slot})");
        if connection.row(&sql).await?.try_get(0)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn all_keys(table: &Description, kinds: KeyKinds, profile: &Profile) -> String {
    let guarded = &table.guarded;
    let table = guarded.qualified();
    let columns = guarded.column_list();
    // These types' binary forms are the bytes that a scan reports.
    let key = match kinds.as_one() {
        KeyKind::Integer => format!("{columns}::int8"),
        KeyKind::Uuid => format!("{columns}::uuid"),
        KeyKind::Text => key_text(guarded),
    };
    if kinds.contains(&KeyKind::Text) && !profile.is_utf8 {
        return format!("SELECT {key} FROM {table} WHERE bloom_guard.has_utf8({key})");
    }
    format!("SELECT {key} FROM {table} WHERE ({columns}) IS NOT NULL")
}

struct AllKeys {
    connection: Session,
    copy: String,
    watcher: Watcher,
}

#[async_trait]
impl Keys for AllKeys {
    async fn read(self: Box<Self>, on_key: OnKey<'_>) -> Result<(), Error> {
        let Self { mut connection, copy, mut watcher } = *self;
        watcher.watch(copy_keys(&mut connection, &copy, on_key)).await?;
        drop(watcher);
        connection.rows("COMMIT").await?;
        connection.close().await;
        Ok(())
    }
}

async fn copy_keys(connection: &mut Session, copy: &str, on_key: OnKey<'_>) -> Result<(), Error> {
    let mut messages = connection.raw.copy_out_raw(&on_primary(copy).0).await?;
    let mut is_complete = false;
    let mut slice = TimeSlice::begin();
    // The server sends each row as one message: its field count, a length, and the key.
    while let Some(message) = messages.try_next().await? {
        match message.strip_prefix(COPY_HEADER).unwrap_or(&message) {
            [0, 1, a, b, c, d, key @ ..]
                if u32::from_be_bytes([*a, *b, *c, *d]) as usize == key.len() =>
            {
                on_key(key);
            }
            [0, 1, 0xff, 0xff, 0xff, 0xff] => is_complete = true,
            [0xff, 0xff] => {}
            _ => return Err(Error::unavailable("the scan returned a malformed row")),
        }
        slice.after_row().await;
    }
    is_complete.then_some(()).ok_or_else(|| Error::unavailable("the scan ended early"))
}
