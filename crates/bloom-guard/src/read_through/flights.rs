//! One flight per key in a process. Whoever else wants that key waits for it.

use std::{
    collections::hash_map::Entry,
    sync::{Arc, Mutex},
};

use ahash::AHashMap;
use tokio::{sync::watch, time::Instant};
use tracing::Instrument;

use super::Answer;
use crate::{
    Error, ErrorKind,
    sync::{WaitingRoom, lock},
};

const MAX_FLIGHTS: usize = 16_384;
const MAX_WAITING: usize = 65_536;

/// How a flight ended.
pub(super) struct Landing<V> {
    pub answer: Answer<V>,
    /// The answer is good for requests that arrived by then. Later ones may have seen a commit
    /// that it did not.
    pub as_of: Instant,
}

impl<V> Clone for Landing<V> {
    fn clone(&self) -> Self {
        Self { answer: self.answer.clone(), as_of: self.as_of }
    }
}

type Landed<V> = Result<Landing<V>, Error>;
type Board<V> = Arc<Mutex<AHashMap<Arc<str>, Receiver<V>>>>;

pub(super) struct Flights<V> {
    board: Board<V>,
    waiting: WaitingRoom,
}

impl<V> Flights<V> {
    pub fn new() -> Self {
        Self { board: Board::default(), waiting: WaitingRoom::new(MAX_WAITING) }
    }
}

impl<V: Send + Sync + 'static> Flights<V> {
    /// Waits for the key's flight, or starts one. It is a task of its own, and goes on for the
    /// others if its first caller hangs up.
    pub async fn join<F>(&self, key: &str, flight: impl FnOnce() -> F) -> Landed<V>
    where
        F: Future<Output = Landed<V>> + Send + 'static,
    {
        let _seat = self.waiting.enter().ok_or_else(Error::overloaded)?;
        let (mut receiver, pilot) = self.board(key)?;
        if let Some((sender, listing)) = pilot {
            let flight = flight();
            let fly = async move {
                let landed = flight.await;
                // First off the board, so that whoever tries again starts a new flight.
                drop(listing);
                sender.send_replace(Some(landed));
            };
            tokio::spawn(fly.in_current_span());
        }
        let landed =
            receiver.wait_for(Option::is_some).await.ok().and_then(|landed| landed.clone());
        landed.unwrap_or_else(|| Err(Error::new(ErrorKind::Loader, "the load was cut short")))
    }

    fn board(&self, key: &str) -> Result<(Receiver<V>, Option<Pilot<V>>), Error> {
        let mut board = lock(&self.board);
        let is_full = board.len() >= MAX_FLIGHTS;
        match board.entry(key.into()) {
            Entry::Occupied(flight) => Ok((flight.get().clone(), None)),
            Entry::Vacant(_) if is_full => Err(Error::overloaded()),
            Entry::Vacant(place) => {
                let (sender, receiver) = watch::channel(None);
                let listing = Listing { board: self.board.clone(), key: place.key().clone() };
                Ok((place.insert(receiver).clone(), Some((sender, listing))))
            }
        }
    }
}

type Receiver<V> = watch::Receiver<Option<Landed<V>>>;
type Pilot<V> = (watch::Sender<Option<Landed<V>>>, Listing<V>);

/// Takes a flight off the board, however it ends.
struct Listing<V> {
    board: Board<V>,
    key: Arc<str>,
}

impl<V> Drop for Listing<V> {
    fn drop(&mut self) {
        lock(&self.board).remove(&self.key);
    }
}
