//! One flight per key in a process. Whoever else wants that key waits for its result.

use std::{
    collections::hash_map::Entry,
    sync::{Arc, Mutex},
};

use ahash::AHashMap;
use tokio::sync::watch;

use crate::{
    Error, ErrorKind,
    sync::{WaitLimit, Waiter, lock},
};

const MAX_FLIGHTS: usize = 16_384;
const MAX_WAITING: usize = 65_536;

/// `None` until the flight has ended.
type Slot<T> = Option<Result<T, Error>>;
type FlightMap<T> = Arc<Mutex<AHashMap<Arc<str>, watch::Receiver<Slot<T>>>>>;

pub(super) struct Flights<T> {
    running: FlightMap<T>,
    waiting: WaitLimit,
}

/// The duty to run a key's flight. Dropping it makes room for the next, however the flight ends.
pub(super) struct Leader<T> {
    running: FlightMap<T>,
    key: Arc<str>,
    result: watch::Sender<Slot<T>>,
}

impl<T> Leader<T> {
    pub(super) fn finish(self, result: Result<T, Error>) {
        let sender = self.result.clone();
        // This comes first, so that whoever tries again starts a new flight.
        drop(self);
        sender.send_replace(Some(result));
    }
}

/// Waits for the result of a flight.
pub(super) struct FlightResult<'a, T> {
    result: watch::Receiver<Slot<T>>,
    _waiter: Waiter<'a>,
}

impl<T: Clone> FlightResult<'_, T> {
    pub(super) async fn wait(mut self) -> Result<T, Error> {
        let ended = self.result.wait_for(Option::is_some).await.ok().and_then(|slot| slot.clone());
        ended.unwrap_or_else(|| Err(Error::new(ErrorKind::Loader, "the load was cut short")))
    }
}

impl<T> Drop for Leader<T> {
    fn drop(&mut self) {
        lock(&self.running).remove(&self.key);
    }
}

impl<T> Flights<T> {
    pub(super) fn new() -> Self {
        Self { running: FlightMap::default(), waiting: WaitLimit::new(MAX_WAITING) }
    }

    /// Whoever finds no flight for the key must lead one.
    pub(super) fn enter(
        &self,
        key: &str,
    ) -> Result<(FlightResult<'_, T>, Option<Leader<T>>), Error> {
        let _waiter = self.waiting.enter().ok_or_else(Error::overloaded)?;
        let mut running = lock(&self.running);
        let is_full = running.len() >= MAX_FLIGHTS;
        let (result, leader) = match running.entry(key.into()) {
            Entry::Occupied(flight) => (flight.get().clone(), None),
            Entry::Vacant(_) if is_full => return Err(Error::overloaded()),
            Entry::Vacant(place) => {
                let (result, receiver) = watch::channel(None);
                let leader =
                    Leader { running: self.running.clone(), key: place.key().clone(), result };
                (place.insert(receiver).clone(), Some(leader))
            }
        };
        Ok((FlightResult { result, _waiter }, leader))
    }
}
