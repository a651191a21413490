//! A store behind deadlines, and a breaker for each shard.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{OptionFuture, join_all};
use xxhash_rust::xxh3::xxh3_64;

use super::store::{Shard, Store};
use crate::{Error, timing::fair_timeout};

/// This many failed reads in a row trip a shard's breaker. Only the follower resets it.
const TRIP_AFTER: u32 = 3;
/// Upkeep may take this many times a request's deadline, and one more for each thousand keys.
const SLOW_WORK_FACTOR: u32 = 10;

pub(super) struct Shards {
    pub store: Box<dyn Store>,
    deadline: Duration,
    failures: Box<[AtomicU32]>,
    answers: Box<[AtomicU32]>,
    needs_visit: AtomicBool,
}

impl Shards {
    /// Every breaker starts tripped.
    pub(super) fn new(store: Box<dyn Store>, deadline: Duration) -> Self {
        let failures = (0..store.shards()).map(|_| AtomicU32::new(TRIP_AFTER)).collect();
        let answers = (0..store.shards()).map(|_| AtomicU32::new(0)).collect();
        Self { store, deadline, failures, answers, needs_visit: AtomicBool::new(false) }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Shard> + use<> {
        (0..self.failures.len()).map(Shard)
    }

    /// Every replica and release must agree on this, so the hash is a frozen one.
    pub(super) fn of(&self, key: &str) -> Shard {
        match self.failures.len() as u64 {
            1 => Shard(0),
            shards => Shard((xxh3_64(key.as_bytes()) % shards) as usize),
        }
    }

    /// Makes one call for each shard that has some of `items`, and gives each item its result.
    pub(super) async fn each<T: Copy, R, F: Future<Output = Vec<R>>>(
        &self,
        items: &[(Shard, T)],
        call: impl Fn(Shard, Vec<T>) -> F,
    ) -> Vec<Option<R>> {
        let calls = self.all().map(|shard| {
            let own = items.iter().filter(|item| item.0 == shard).map(|item| item.1);
            let own: Vec<_> = own.collect();
            OptionFuture::from((!own.is_empty()).then(|| call(shard, own)))
        });
        let results = join_all(calls).await.into_iter();
        let mut results: Vec<_> = results.map(|own| own.unwrap_or_default().into_iter()).collect();
        items.iter().map(|(shard, _)| results[shard.0].next()).collect()
    }

    pub(super) fn is_tripped(&self, shard: Shard) -> bool {
        self.failures[shard.0].load(Relaxed) >= TRIP_AFTER
    }

    pub(super) fn set_tripped(&self, shard: Shard, tripped: bool) {
        self.failures[shard.0].store(if tripped { TRIP_AFTER } else { 0 }, Relaxed);
    }

    /// Has the follower visit the store at its next step, since a shard is behind or has failed.
    pub(super) fn request_visit(&self) {
        self.needs_visit.store(true, Relaxed);
    }

    pub(super) fn take_visit_request(&self) -> bool {
        self.needs_visit.swap(false, Relaxed)
    }

    /// A request's read, which counts toward the breaker. `None` if it failed.
    pub(super) async fn read<T>(
        &self,
        shard: Shard,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let read = self.for_request(shard, read).await;
        let succeeded = read.is_ok();
        let count = |failures: u32| match failures {
            TRIP_AFTER.. => None,
            0 if succeeded => None,
            _ => Some(if succeeded { 0 } else { failures + 1 }),
        };
        self.failures[shard.0].fetch_update(Relaxed, Relaxed, count).ok();
        read.ok()
    }

    /// A call that waits behind others on a shard which keeps answering is slow, and has not failed.
    pub(super) async fn for_request<T>(
        &self,
        shard: Shard,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut call = pin!(call);
        let answers = &self.answers[shard.0];
        for _ in 0..SLOW_WORK_FACTOR {
            let before = answers.load(Relaxed);
            match fair_timeout(self.deadline, &mut call).await {
                Some(result) => return result.inspect(|_| _ = answers.fetch_add(1, Relaxed)),
                None if answers.load(Relaxed) == before => break,
                None => {}
            }
        }
        Err(Error::timed_out("the cache", self.deadline))
    }

    pub(super) async fn for_upkeep<T>(
        &self,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.for_deleting(0, call).await
    }

    pub(super) async fn for_deleting<T>(
        &self,
        keys: usize,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let per_thousand = u32::try_from(keys / 1000).unwrap_or(u32::MAX);
        let deadline = self.deadline.saturating_mul(SLOW_WORK_FACTOR.saturating_add(per_thousand));
        let result = fair_timeout(deadline, call).await;
        result.unwrap_or_else(|| Err(Error::timed_out("the cache", deadline)))
    }
}
