//! What all guards of one database share.

use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Notify, Semaphore, mpsc};

use super::{
    database::{CheckedOf, Database},
    managed::ManagedConnection,
    poller::{PollRequest, Poller},
    spares::Spares,
};
use crate::{
    restarts::Restarts,
    sync::{Tasks, lock},
};

/// How many of its tables one process scans at once.
const CONCURRENT_SCANS: usize = 2;

pub(crate) struct Handle<D: Database> {
    pub(super) database: Arc<D>,
    pub(super) scans: Arc<Semaphore>,
    pub(super) restarts: Restarts,
    running: Mutex<Weak<Running<D>>>,
}

/// The tasks and connections, which last from the first subscription until the last is dropped.
pub(super) struct Running<D: Database> {
    pub requests: mpsc::UnboundedSender<PollRequest<CheckedOf<D>>>,
    pub asked: Arc<Notify>,
    pub spares: Arc<Spares<D>>,
    _tasks: Tasks,
}

impl<D: Database> Handle<D> {
    pub(super) fn new(database: D) -> Arc<Self> {
        let scans = Arc::new(Semaphore::new(CONCURRENT_SCANS));
        let database = Arc::new(database);
        Arc::new(Self { database, scans, restarts: Restarts::default(), running: Mutex::default() })
    }

    pub(super) fn running(&self) -> Arc<Running<D>> {
        let mut current = lock(&self.running);
        current.upgrade().unwrap_or_else(|| {
            let ((requests, incoming), asked) =
                (mpsc::unbounded_channel(), Arc::<Notify>::default());
            let connection =
                Arc::new(tokio::sync::Mutex::new(ManagedConnection::new(self.database.clone())));
            let (spares, tasks) =
                (Arc::new(Spares::new(&self.database, connection.clone())), Tasks::default());
            tasks
                .spawn(Poller::new(connection, incoming, asked.clone()).run(self.restarts.clone()));
            tasks.spawn(spares.clone().prune_log(self.restarts.clone()));
            tasks.spawn(spares.clone().close_unused());
            let running = Arc::new(Running { requests, asked, spares, _tasks: tasks });
            *current = Arc::downgrade(&running);
            running
        })
    }
}
