//! A cache inside the process.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{
    bounded::{BoundedMap, Bytes, bounded_map},
    store::{Cache, Generation, Shard, Stamp, Store, Swap},
};
use crate::{Error, source::Cursor, sync::lock};

/// A cache inside the process, with the same promise as Redis. Each replica has its own.
///
/// ```
/// let cache = bloom_guard::MemoryCache::new(64 << 20);
/// ```
pub struct MemoryCache {
    /// Its lock also makes each call atomic.
    head: Mutex<Option<(Stamp, Cursor)>>,
    /// An expired entry stays until it is replaced or evicted.
    entries: BoundedMap<Item>,
}

#[derive(Clone)]
struct Item {
    bytes: Arc<[u8]>,
    expires_at: Instant,
}

impl Bytes for Item {
    fn bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl MemoryCache {
    /// A cache that holds about `max_bytes`, and evicts the least useful entries past that.
    pub fn new(max_bytes: u64) -> Self {
        Self { head: Mutex::new(None), entries: bounded_map(max_bytes) }
    }

    fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        self.entries
            .get(key)
            .filter(|stored| Instant::now() < stored.expires_at)
            .map(|stored| stored.bytes)
    }
}

impl fmt::Debug for MemoryCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryCache").field("entries", &self.entries.len()).finish()
    }
}

impl Cache for MemoryCache {}

#[async_trait]
impl Store for MemoryCache {
    fn shards(&self) -> usize {
        1
    }

    async fn connect(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn read(&self, _: Shard, key: &str) -> Result<(Option<Stamp>, Option<Vec<u8>>), Error> {
        // An entry is at least as current as a stamp read before it, so the lock can go.
        let stamp = lock(&self.head).as_ref().map(|(stamp, _)| *stamp);
        Ok((stamp, self.get(key).map(|bytes| bytes.to_vec())))
    }

    async fn swap(&self, _: Shard, swaps: &[Swap<'_>]) -> Result<Vec<bool>, Error> {
        let head = lock(&self.head);
        let swap = |&Swap { generation, key, expected, new }: &Swap<'_>| {
            if head.as_ref().is_none_or(|(stamp, _)| stamp.generation != generation)
                || self.get(key).as_deref() != expected
            {
                return false;
            }
            match new {
                Some((bytes, lifetime)) => {
                    let expires_at = Instant::now() + lifetime;
                    self.entries.insert(key.into(), Item { bytes: bytes.into(), expires_at });
                }
                None => _ = self.entries.remove(key),
            }
            true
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
        let stored = Item { bytes: bytes.into(), expires_at: Instant::now() + lifetime };
        keys.iter().for_each(|key| self.entries.insert(key.as_str().into(), stored.clone()));
        Ok(())
    }

    async fn head(&self, _: Shard) -> Result<(Option<Stamp>, Option<Cursor>), Error> {
        Ok(lock(&self.head).clone().unzip())
    }

    // This cache has one follower, so the conditions on `advance` and `reset` always hold.
    async fn advance(
        &self,
        _: Shard,
        from: Stamp,
        to: &Cursor,
        keys: &[&str],
    ) -> Result<(), Error> {
        let mut head = lock(&self.head);
        keys.iter().for_each(|key| _ = self.entries.remove(*key));
        *head = Some((from.moved_to(to), to.clone()));
        Ok(())
    }

    async fn reset(&self, _: Shard, _: Option<Generation>, to: &Cursor) -> Result<(), Error> {
        *lock(&self.head) = Some((Stamp::new_generation(to), to.clone()));
        self.entries.clear();
        Ok(())
    }
}
