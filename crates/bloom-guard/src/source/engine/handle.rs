//! A database and its tables as gates and caches see them, whatever its kind.

use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use async_trait::async_trait;
use tokio::sync::{Notify, Semaphore, mpsc};

use super::{
    Schedule,
    connection::{ManagedConnection, connect},
    poller::{PollRequest, Poller},
    spares::Spares,
    subscription::{Subscriber, Subscription},
};
use crate::{
    Error, KeyKinds,
    restarts::Restarts,
    source::driver::*,
    sync::{Tasks, lock},
};

/// How many of its tables one process scans at once.
const CONCURRENT_SCANS: usize = 2;

/// A driver, with what all guards of its database share.
pub(crate) trait Engine: Send + Sync {
    fn table(self: Arc<Self>, description: Description) -> TableHandle;
}

pub(crate) fn engine(driver: impl Driver<Connection: ChangeLog>) -> Arc<dyn Engine> {
    Arc::new(DatabaseState {
        driver: Arc::new(driver),
        scans: Arc::new(Semaphore::new(CONCURRENT_SCANS)),
        restarts: Restarts::default(),
        workers: Mutex::default(),
    })
}

#[derive(Clone)]
pub(crate) struct TableHandle {
    pub description: Arc<Description>,
    /// What a snapshot is a snapshot of. `None` if cursors do not outlive the process.
    pub identity: Option<String>,
    /// Where the table is looked for.
    pub address: String,
    /// Counts the restarts of the tasks that all guards of its database share.
    pub restarts: Restarts,
    pub(super) scans: Arc<Semaphore>,
    pub access: Arc<dyn Access>,
}

/// The driver's duties, for one table.
#[async_trait]
pub(crate) trait Access: Send + Sync {
    fn subscribe(self: Arc<Self>, interest: Interest, schedule: Schedule) -> Box<dyn Subscription>;

    async fn inspect(&self, needs: Needs) -> Result<(Findings, Option<KeyKinds>), Error>;

    async fn diagnose_log(&self) -> Result<Option<Fault>, Error>;

    async fn begin_scan(&self, kinds: KeyKinds) -> Result<Option<Scan>, Error>;

    async fn unsettled(&self, keys: &[&str]) -> Option<Vec<String>>;
}

struct DatabaseState<D: Driver> {
    driver: Arc<D>,
    scans: Arc<Semaphore>,
    restarts: Restarts,
    workers: Mutex<Weak<Workers<D>>>,
}

pub(super) struct TableState<D: Driver> {
    database: Arc<DatabaseState<D>>,
    pub description: Arc<Description>,
    /// The profile that a cache's subscription has made last.
    pub cached_profile: ArcSwapOption<ProfileOf<D>>,
}

/// The tasks and connections, which last from the first subscription until the last is dropped.
pub(super) struct Workers<D: Driver> {
    pub requests: mpsc::UnboundedSender<PollRequest<ProfileOf<D>>>,
    pub wake_poller: Arc<Notify>,
    pub spares: Arc<Spares<D>>,
    _tasks: Tasks,
}

impl<D: Driver<Connection: ChangeLog>> Engine for DatabaseState<D> {
    fn table(self: Arc<Self>, mut description: Description) -> TableHandle {
        if D::TEACHES_FOLD {
            description.fold.wait_for_database();
        }
        let description = Arc::new(description);
        let identity = self.driver.name().map(|name| format!("{} in {name}", description.guarded));
        TableHandle {
            address: format!("{identity:?} at {}", self.driver.address()),
            identity,
            restarts: self.restarts.clone(),
            scans: self.scans.clone(),
            description: description.clone(),
            access: Arc::new(TableState {
                database: self,
                description,
                cached_profile: None.into(),
            }),
        }
    }
}

impl<D: Driver<Connection: ChangeLog>> DatabaseState<D> {
    fn workers(&self) -> Arc<Workers<D>> {
        let mut current = lock(&self.workers);
        current.upgrade().unwrap_or_else(|| {
            let (requests, incoming) = mpsc::unbounded_channel();
            let wake_poller = Arc::<Notify>::default();
            let connection = ManagedConnection::new(self.driver.clone());
            let connection = Arc::new(tokio::sync::Mutex::new(connection));
            let spares = Arc::new(Spares::new(&self.driver, connection.clone()));
            let poller = Poller::new(connection, incoming, wake_poller.clone());
            let tasks = Tasks::default();
            tasks.spawn(poller.run(self.restarts.clone()));
            tasks.spawn(spares.clone().prune_log(self.restarts.clone()));
            tasks.spawn(spares.clone().close_unused());
            let workers = Arc::new(Workers { requests, wake_poller, spares, _tasks: tasks });
            *current = Arc::downgrade(&workers);
            workers
        })
    }
}

#[async_trait]
impl<D: Driver<Connection: ChangeLog>> Access for TableState<D> {
    fn subscribe(self: Arc<Self>, interest: Interest, schedule: Schedule) -> Box<dyn Subscription> {
        Box::new(Subscriber::new(self.database.workers(), self, interest, schedule))
    }

    async fn inspect(&self, needs: Needs) -> Result<(Findings, Option<KeyKinds>), Error> {
        let mut findings = Findings::default();
        let mut connection = connect(&*self.database.driver).await?;
        let profile = connection.inspect(&self.description, None, needs, &mut findings).await?;
        Ok((findings, profile.map(|(_, kinds)| kinds)))
    }

    async fn diagnose_log(&self) -> Result<Option<Fault>, Error> {
        connect(&*self.database.driver).await?.diagnose_log().await
    }

    async fn begin_scan(&self, kinds: KeyKinds) -> Result<Option<Scan>, Error> {
        connect(&*self.database.driver).await?.begin_scan(&self.description, kinds).await
    }

    async fn unsettled(&self, keys: &[&str]) -> Option<Vec<String>> {
        self.database.driver.unsettled(self.cached_profile.load_full().as_deref(), keys).await
    }
}
