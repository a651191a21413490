//! A table of any kind of database, as gates and caches see it.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::{
    change::Interest,
    database::{BegunScan, Connection, Database, TableOf},
    handle::Handle,
    managed,
    pacing::Schedule,
    subscription::{Subscribed, Subscription},
};
use crate::{Error, KeyKinds, key::Fold, restarts::Restarts};

/// What a gate follows: a `PgTable`, a `MySqlTable`, a `SqliteTable`, a
/// [`MemoryTable`](crate::MemoryTable) or a [`BestEffortFeed`](crate::BestEffortFeed). This trait is sealed.
#[diagnostic::on_unimplemented(
    note = "pass `PgTable::new(pool, table, key_column)`, a `MySqlTable`, a `SqliteTable` or a `BestEffortFeed`"
)]
#[expect(private_bounds, reason = "the private bound seals it")]
pub trait Source<K>: ToTable {}

pub(crate) trait ToTable: Send + Sync + 'static {
    fn to_table(&self) -> Table;
}

#[derive(Clone)]
pub(crate) struct Table {
    /// The guard's default name.
    pub(crate) name: String,
    /// What a snapshot is a snapshot of. `None` if cursors do not outlive the process.
    pub(crate) identity: Option<String>,
    /// Where the table is looked for.
    pub(crate) address: String,
    pub(crate) has_joins: bool,
    pub(crate) fold: Fold,
    /// Those of the tasks that all guards of its database share.
    pub(crate) restarts: Restarts,
    pub(super) scans: Arc<Semaphore>,
    pub(super) access: Arc<dyn Access>,
}

impl Table {
    pub(super) fn new<D: Database>(
        handle: &Arc<Handle<D>>,
        table: TableOf<D>,
        name: &str,
        identity: Option<String>,
        fold: &Fold,
    ) -> Self {
        let access = Arc::new((handle.clone(), Arc::new(table)));
        Self {
            name: name.into(),
            address: format!("{identity:?} at {}", handle.database.address()),
            has_joins: false,
            restarts: handle.restarts.clone(),
            identity,
            fold: fold.clone(),
            scans: handle.scans.clone(),
            access,
        }
    }

    pub(crate) fn subscribe(
        &self,
        interest: Interest,
        schedule: Schedule,
    ) -> Box<dyn Subscription> {
        self.access.subscribe(interest, schedule)
    }

    /// See [`Database::unsettled`].
    pub(crate) async fn unsettled(&self, keys: &[&str]) -> Option<Vec<String>> {
        if keys.is_empty() { Some(Vec::new()) } else { self.access.unsettled(keys).await }
    }
}

/// Hides the kind of database.
#[async_trait]
pub(super) trait Access: Send + Sync {
    fn subscribe(&self, interest: Interest, schedule: Schedule) -> Box<dyn Subscription>;

    async fn begin_scan(&self, kinds: KeyKinds) -> Result<Option<BegunScan>, Error>;

    async fn unsettled(&self, keys: &[&str]) -> Option<Vec<String>>;
}

#[async_trait]
impl<D: Database> Access for (Arc<Handle<D>>, Arc<TableOf<D>>) {
    fn subscribe(&self, interest: Interest, schedule: Schedule) -> Box<dyn Subscription> {
        let (handle, table) = self;
        Box::new(Subscribed::new(handle.running(), table.clone(), interest, schedule))
    }

    async fn begin_scan(&self, kinds: KeyKinds) -> Result<Option<BegunScan>, Error> {
        let (handle, table) = self;
        managed::connect(&*handle.database).await?.begin_scan(table, kinds).await
    }

    async fn unsettled(&self, keys: &[&str]) -> Option<Vec<String>> {
        let (handle, table) = self;
        handle.database.unsettled(table, keys).await
    }
}
