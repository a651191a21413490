//! What a kind of database provides. It needs no deadlines, retries or pacing of its own.
//!
//! One that pushes its changes keeps the stream in its connection. Its poll asks where the stream
//! ends now, and waits until it has read that far.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{
    change::{Interest, Op, Polled},
    cursor::Cursor,
    deadline::Progress,
};
use crate::{Error, KeyKinds};

#[async_trait]
pub(crate) trait Database: Send + Sync + 'static {
    type Connection: Connection;

    async fn connect(&self) -> Result<Self::Connection, Error>;

    /// How long a connection is kept. A new one may lead to another server, as after a failover.
    fn connection_lifetime(&self) -> Option<Duration> {
        None
    }

    /// Where the database is looked for, without any password.
    fn address(&self) -> String {
        String::new()
    }

    /// Those of these keys with a change that is logged, but can't be read yet. What a loader reads
    /// meanwhile is not cached. Keys are spelled as in the log. `None` if it is not known.
    async fn unsettled(&self, _: &TableOf<Self>, _keys: &[&str]) -> Option<Vec<String>> {
        Some(Vec::new())
    }
}

pub(crate) type TableOf<D> = <<D as Database>::Connection as Connection>::Table;
pub(crate) type CheckedOf<D> = <<D as Database>::Connection as Connection>::Checked;

/// A connection whose call was dropped half way is thrown away.
#[async_trait]
pub(crate) trait Connection: Send + Sized + 'static {
    /// A table as the user named it.
    type Table: Send + Sync + 'static;
    /// A table that is known to log what a follower needs. Any connection can poll it.
    type Checked: Send + Sync + 'static;

    /// Fails with a set-up error, or returns warnings, each with its fix.
    async fn check(
        &mut self,
        table: &Self::Table,
        interest: Interest,
    ) -> Result<(Self::Checked, Vec<String>), Error>;

    /// Tells these tables from all others, on any server. It is the same for every replica, by
    /// whichever address that has come.
    fn origin(_: &Self::Checked) -> String;

    /// Whether a later check may find a better way to poll, as after an upgrade of the schema.
    fn may_improve(_: &Self::Checked) -> bool {
        false
    }

    /// Checks the table, and gives a cursor for the moment of that check.
    async fn head(
        &mut self,
        table: &Self::Table,
        interest: Interest,
    ) -> Result<(Self::Checked, Cursor), Error>;

    /// Reports every change committed after each read's cursor and before this call, in any order,
    /// with the index of its read.
    async fn poll(
        &mut self,
        reads: &[Read<'_, Self::Checked>],
        on_change: OnChange<'_>,
    ) -> Result<Vec<Polled>, Error>;

    /// Where a poll notes that it gets on, if it can take long without a change to report.
    fn progress(&self) -> Arc<Progress> {
        Arc::default()
    }

    /// `None` while too many other processes are scanning the table.
    async fn begin_scan(
        self,
        table: &Self::Table,
        kinds: KeyKinds,
    ) -> Result<Option<BegunScan>, Error>;

    /// Deletes old log entries, and says when to call again.
    async fn prune(&mut self) -> Result<Duration, Error>;

    /// After an error: whether this connection is fit for more work.
    async fn recover(&mut self) -> bool {
        false
    }
}

/// One follower's part of a poll.
pub(crate) struct Read<'a, C> {
    #[allow(dead_code, reason = "only a SQL database has more than one table")]
    pub table: &'a C,
    pub since: &'a Cursor,
    /// More changes than this are a backlog.
    pub limit: u64,
    /// Whether to make sure that no row has bypassed the log. That may be left to a later poll,
    /// which then also finds what this one would have.
    #[cfg(any(test, feature = "postgres"))]
    pub verifies: bool,
    /// Others wait for this poll, so anything that takes long should count as a backlog.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub is_shared: bool,
}

pub(crate) type OnChange<'a> = &'a mut (dyn FnMut(usize, Op, &str) + Send);
pub(crate) type OnKey<'a> = &'a mut (dyn FnMut(&[u8]) + Send);

/// A scan whose moment is fixed.
pub(crate) struct BegunScan {
    pub cursor: Cursor,
    /// How many keys to expect.
    pub count: u64,
    pub keys: Box<dyn Keys>,
}

#[async_trait]
pub(crate) trait Keys: Send {
    /// Reports every key: an integer as 8 big-endian bytes, a uuid as 16, and any other as the log
    /// spells it. `Ok` means that none is missing.
    async fn read(self: Box<Self>, on_key: OnKey<'_>) -> Result<(), Error>;

    /// How many times that reports each key.
    fn passes(&self) -> u64 {
        1
    }
}
