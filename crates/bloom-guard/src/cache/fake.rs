//! A store that replicas share and that fails on request, for tests on a paused clock.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::store::{Cache, Generation, Shard, Stamp, Store, Swap};
use crate::{Error, source::Cursor, sync::lock};

#[derive(Clone, Default)]
pub(crate) struct FakeStore(Arc<Mutex<State>>);

#[derive(Clone, Default)]
pub(crate) struct State {
    pub head: Option<(Stamp, Cursor)>,
    pub entries: HashMap<String, (Vec<u8>, Instant)>,
    pub is_down: bool,
    pub is_read_only: bool,
    pub advance_takes: Duration,
    /// The next `advance` panics.
    pub panics: bool,
}

impl State {
    fn entry(&self, key: &str) -> Option<Vec<u8>> {
        let live = self.entries.get(key).filter(|(_, expiry)| Instant::now() < *expiry);
        live.map(|(bytes, _)| bytes.clone())
    }

    fn stamp(&self) -> Option<Stamp> {
        self.head.as_ref().map(|(stamp, _)| *stamp)
    }
}

impl FakeStore {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    fn call(&self, writes: bool) -> Result<MutexGuard<'_, State>, Error> {
        let state = self.state();
        let fails = state.is_down || writes && state.is_read_only;
        if fails { Err(Error::unavailable("the store failed")) } else { Ok(state) }
    }
}

impl Cache for FakeStore {}

#[async_trait]
impl Store for FakeStore {
    fn shards(&self) -> usize {
        1
    }

    async fn connect(&self) -> Result<(), Error> {
        self.call(false).map(drop)
    }

    async fn read(&self, _: Shard, key: &str) -> Result<(Option<Stamp>, Option<Vec<u8>>), Error> {
        self.call(false).map(|state| (state.stamp(), state.entry(key)))
    }

    async fn swap(&self, _: Shard, swaps: &[Swap<'_>]) -> Result<Vec<bool>, Error> {
        let mut state = self.call(true)?;
        let swap = |&Swap { generation, key, expected, new }: &Swap<'_>| {
            let is_as_expected = state.stamp().is_some_and(|stamp| stamp.generation == generation)
                && state.entry(key).as_deref() == expected;
            if is_as_expected {
                let (bytes, lifetime) = new.unwrap_or_default();
                state.entries.insert(key.into(), (bytes.into(), Instant::now() + lifetime));
            }
            is_as_expected
        };
        Ok(swaps.iter().map(swap).collect())
    }

    async fn put(
        &self,
        _: Shard,
        keys: &[String],
        bytes: &[u8],
        lifetime: Duration,
    ) -> Result<(), Error> {
        let entry = (bytes.to_vec(), Instant::now() + lifetime);
        self.call(true)?.entries.extend(keys.iter().map(|key| (key.clone(), entry.clone())));
        Ok(())
    }

    async fn head(&self, _: Shard) -> Result<(Option<Stamp>, Option<Cursor>), Error> {
        Ok(self.call(false)?.head.clone().unzip())
    }

    async fn advance(
        &self,
        _: Shard,
        from: Stamp,
        to: &Cursor,
        keys: &[&str],
    ) -> Result<(), Error> {
        let panics = std::mem::take(&mut self.state().panics);
        assert!(!panics, "the store was told to panic");
        let takes = self.state().advance_takes;
        sleep(takes).await;
        let mut state = self.call(true)?;
        state.entries.retain(|key, _| !keys.contains(&key.as_str()));
        if !from.position.has_reached(to.position()) {
            state.head = Some((from.moved_to(to), to.clone()));
        }
        Ok(())
    }

    async fn reset(&self, _: Shard, _: Option<Generation>, to: &Cursor) -> Result<(), Error> {
        self.call(true)?.head = Some((Stamp::new_generation(to), to.clone()));
        Ok(())
    }
}
