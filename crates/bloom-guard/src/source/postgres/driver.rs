//! Postgres as a [`Database`].

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{PgPool, Row};

use super::{
    checked::{Checked, begin_snapshot},
    connection::Connection,
    inspect::{Logged, Schema},
    partitions, poll, scan,
    setup::PgSetup,
};
use crate::{
    Error, KeyKinds,
    source::{
        change::{Interest, Lost, Polled},
        cursor::Cursor,
        database::{self, BegunScan, Database, OnChange, Read},
    },
};

pub(crate) struct Postgres(pub(super) PgPool);

#[derive(Debug, Clone)]
pub(crate) struct Followed {
    pub(super) setup: PgSetup,
    pub(super) concurrent_scans: u16,
}

#[async_trait]
impl Database for Postgres {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, Error> {
        Connection::open(&self.0).await
    }

    fn address(&self) -> String {
        let url = self.0.connect_options();
        let (host, port, socket) = (url.get_host(), url.get_port(), url.get_socket());
        // The role and the options can each choose the `search_path`.
        format!("{host}:{port} {socket:?} {:?} {:?}", url.get_username(), url.get_options())
    }

    fn connection_lifetime(&self) -> Option<Duration> {
        self.0.options().get_max_lifetime()
    }
}

#[async_trait]
impl database::Connection for Connection {
    type Table = Followed;
    type Checked = Checked;

    async fn check(
        &mut self,
        table: &Followed,
        interest: Interest,
    ) -> Result<(Checked, Vec<String>), Error> {
        if table.concurrent_scans == 0 {
            return Err(Error::setup("`concurrent_scans` must be at least 1"));
        }
        Checked::new(self, &table.setup, interest).await
    }

    fn origin(Checked { database, sources, .. }: &Checked) -> String {
        let sources = sources.iter().map(|Logged { id, reference, .. }| {
            (id, reference.as_ref().map(|reference| &reference.column))
        });
        serde_json::json!([database, sources.collect::<Vec<_>>()]).to_string()
    }

    fn may_improve(checked: &Checked) -> bool {
        checked.schema != Schema::V2
    }

    async fn head(
        &mut self,
        table: &Followed,
        interest: Interest,
    ) -> Result<(Checked, Cursor), Error> {
        begin_snapshot(self, &table.setup, interest).await?;
        let head = Checked::with_cursor(self, &table.setup, interest).await?;
        self.rows("COMMIT").await?;
        Ok(head)
    }

    async fn poll(
        &mut self,
        reads: &[Read<'_, Checked>],
        on_change: OnChange<'_>,
    ) -> Result<Vec<Polled>, Error> {
        if let [Read { table, is_shared: false, .. }] = reads
            && table.has_references()
        {
            begin_snapshot(self, &table.setup, table.interest).await?;
        }
        let polled = poll::poll(self, reads, on_change).await?;
        self.roll_back().await?;
        match (reads, &polled[..]) {
            ([read], [Polled::Lost(Lost::Schema)])
                if !read.is_shared && read.table.schema == Schema::V2 =>
            {
                Ok(vec![partitions::poll_past_new(self, read, on_change).await?])
            }
            _ => Ok(polled),
        }
    }

    async fn begin_scan(
        self,
        table: &Followed,
        kinds: KeyKinds,
    ) -> Result<Option<BegunScan>, Error> {
        scan::begin(self, &table.setup, kinds, table.concurrent_scans).await
    }

    async fn prune(&mut self) -> Result<Duration, Error> {
        let pruned = self.transaction("SELECT bloom_guard.prune()").await?.pop();
        let seconds = pruned.ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    /// A new connection may lead to the primary where this one no longer does.
    async fn recover(&mut self) -> bool {
        self.roll_back().await.is_ok()
            && (self.row("SELECT pg_is_in_recovery()").await)
                .is_ok_and(|row| matches!(row.try_get(0), Ok(false)))
    }
}
