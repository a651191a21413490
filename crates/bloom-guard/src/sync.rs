//! Small pieces for sharing state between tasks.

use std::{
    mem,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::task::JoinSet;

/// Nothing here is left half done by a panic, so a poisoned lock is still good.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Background tasks that end with their owner.
#[derive(Default)]
pub(crate) struct Tasks(Mutex<JoinSet<()>>);

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.0).spawn(task);
    }

    pub async fn shutdown(&self) {
        let mut tasks = mem::take(&mut *lock(&self.0));
        tasks.shutdown().await;
    }
}

/// A bound on how many may wait for something. Whoever finds it full does not wait.
pub(crate) struct WaitingRoom {
    seats: usize,
    taken: AtomicUsize,
}

pub(crate) struct Seat<'a>(&'a AtomicUsize);

impl WaitingRoom {
    pub fn new(seats: usize) -> Self {
        Self { seats, taken: AtomicUsize::new(0) }
    }

    pub fn enter(&self) -> Option<Seat<'_>> {
        let before = self.taken.fetch_add(1, Relaxed);
        let seat = Seat(&self.taken);
        (before < self.seats).then_some(seat)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
