//! MySQL and MariaDB as a [`Database`].

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;

use super::{
    connection::Connection,
    followed::{Checked, Followed},
    scan,
    shared::MySql,
};
use crate::{
    Error, Fault, KeyKinds,
    source::{
        Cursor, Interest, Polled,
        database::{self, BegunScan, Database, OnChange, Read},
        deadline::Progress,
    },
};

const CONNECTION_LIFETIME: Duration = Duration::from_secs(30 * 60);

#[async_trait]
impl Database for MySql {
    type Connection = Connection;

    async fn connect(&self) -> Result<Connection, Error> {
        Connection::open(self).await
    }

    fn connection_lifetime(&self) -> Option<Duration> {
        Some(CONNECTION_LIFETIME)
    }

    fn address(&self) -> String {
        let url = &self.address.options;
        format!("{}:{} {:?}", url.get_host(), url.get_port(), url.get_socket())
    }

    async fn unsettled(&self, table: &Followed, keys: &[&str]) -> Option<Vec<String>> {
        let layout = table.for_cache.load_full()?;
        self.settled.unsettled(&self.address, &layout, keys).await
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
        let lost_places = self.database.lost_places.load(Relaxed);
        let (layout, warnings) = table.check(self, interest).await?;
        let (table, server) = (table.clone(), self.heads.server().to_owned());
        let checked = Checked { table, interest, layout: layout.into(), lost_places, server };
        Ok((checked, warnings.iter().map(Fault::to_string).collect()))
    }

    fn origin(Checked { server, layout, .. }: &Checked) -> String {
        let layout = layout.load();
        let tables = layout.tables.iter().map(|table| {
            let referring = table.referred_by.as_ref().map(|column| &column.name);
            (table.qualified(), table.key_columns(""), referring)
        });
        serde_json::json!([server, tables.collect::<Vec<_>>()]).to_string()
    }

    async fn head(
        &mut self,
        table: &Followed,
        interest: Interest,
    ) -> Result<(Checked, Cursor), Error> {
        // The check's error comes first, since it names the fix.
        let head = self.heads.head(&mut self.session).await;
        let (checked, _) = self.check(table, interest).await?;
        let cursor = head?.cursor(&checked.layout.load());
        Ok((checked, cursor))
    }

    async fn poll(
        &mut self,
        reads: &[Read<'_, Checked>],
        on_change: OnChange<'_>,
    ) -> Result<Vec<Polled>, Error> {
        self.database.settled.close_old_connections();
        match reads {
            [read @ Read { is_shared: false, .. }] => {
                Ok(vec![self.poll_apart(read, |op, key| on_change(0, op, key)).await?])
            }
            _ => self.poll_shared(reads, on_change).await,
        }
    }

    fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    async fn begin_scan(
        self,
        table: &Followed,
        kinds: KeyKinds,
    ) -> Result<Option<BegunScan>, Error> {
        scan::begin(self, table, kinds).await
    }

    /// The server purges its binlog by itself.
    async fn prune(&mut self) -> Result<Duration, Error> {
        Ok(Duration::from_secs(24 * 3600))
    }
}
