//! The task that deletes changed keys from the cache. It is also the breaker's probe.
//!
//! Its cursor lives in the cache, beside the entries. So a restart, an older dump, or a time with
//! no replica running replays what was missed.

use std::{sync::Arc, time::Duration};

use ahash::AHashSet;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::{
    MAX_KEY_BYTES, SyncedCache,
    store::{Shard, Stamp},
};
use crate::{
    CacheState, Error,
    freshness::{Follower, View},
    source::{Change, Cursor, Link, Polled, Position},
};

/// Deleting more keys at once would stall Redis, so a new generation is started instead.
const MAX_BACKLOG: u64 = 20_000;
const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct CacheView {
    pub usable: Usable,
    pub state: CacheState,
    pub cause: Option<Error>,
    pub has_stepped: bool,
}

/// Which entries may be used.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Usable {
    /// Those of a shard that has reached this position. Nothing had changed past it.
    At(Position),
    /// Any value, but no placeholder: the log does not answer.
    ValuesOnly,
    Nothing,
}

impl Default for CacheView {
    fn default() -> Self {
        Self {
            usable: Usable::Nothing,
            state: CacheState::Bypassed,
            cause: None,
            has_stepped: false,
        }
    }
}

impl View for CacheView {
    fn is_complete(&self) -> bool {
        matches!(self.usable, Usable::At(_))
    }

    fn stopped(&self) -> Self {
        Self { has_stepped: true, ..Self::default() }
    }
}

/// Where a shard stands.
struct Head {
    shard: Shard,
    stamp: Option<Stamp>,
    cursor: Option<Cursor>,
}

/// What brings shards up to date.
struct Update {
    to: Cursor,
    /// Where the changes begin, and their keys. `None` if they are not all known.
    changes: Option<(Position, AHashSet<String>)>,
}

pub(crate) struct CacheFollower {
    cache: Arc<SyncedCache>,
    link: Link,
    connected_at: Instant,
    cache_error: Option<Error>,
}

impl CacheFollower {
    /// Fails if the cache refuses the connection for good, as for a wrong password.
    pub async fn connect(cache: Arc<SyncedCache>, link: Link) -> Result<Self, Error> {
        let cache_error = cache.shards.slowly(cache.shards.store.connect()).await.err();
        cache_error.clone().map_or(Ok(()), Error::unless_outage)?;
        Ok(Self { cache, link, connected_at: Instant::now(), cache_error })
    }

    pub async fn run(self) {
        let cache = self.cache.clone();
        cache.freshness.follow(&cache.guard, self).await;
    }

    /// A connection that hangs, or leads to a former primary, does not mend by itself.
    async fn reconnect(&mut self) {
        let shards = &self.cache.shards;
        if self.cache_error.is_some() && self.connected_at.elapsed() >= RECONNECT_INTERVAL {
            if let Err(error) = shards.slowly(shards.store.connect()).await {
                self.cache_error = Some(error);
            }
            self.connected_at = Instant::now();
        }
    }

    fn trip(&mut self, shard: Shard, error: Error) {
        self.cache.shards.set_tripped(shard, true);
        self.cache_error.get_or_insert(error);
    }

    async fn read_heads(&mut self) -> Vec<Head> {
        let shards = &self.cache.shards;
        let reads = shards.all().map(async |s| (s, shards.quickly(shards.store.head(s)).await));
        let mut heads = Vec::new();
        for (shard, read) in join_all(reads).await {
            match read {
                Ok((stamp, cursor)) => {
                    // Either may have been evicted without the other.
                    let cursor =
                        cursor.filter(|c| stamp.is_some_and(|s| s.position == c.position()));
                    heads.push(Head { shard, stamp, cursor });
                }
                Err(error) => self.trip(shard, error),
            }
        }
        heads
    }

    /// Brings these shards up to date with one poll, from the oldest of their cursors.
    async fn sync(&mut self, heads: &[Head]) -> Result<Position, Error> {
        let since = heads.iter().filter_map(|head| head.cursor.as_ref());
        let update = self.fetch(since.min_by_key(|cursor| cursor.position().sequence)).await?;
        let results = join_all(heads.iter().map(|head| apply(&self.cache, head, &update))).await;
        for (head, result) in heads.iter().zip(results) {
            match result {
                Ok(()) => self.cache.shards.set_tripped(head.shard, false),
                Err(error) => self.trip(head.shard, error),
            }
        }
        Ok(match update.changes {
            // Other tables' commits move the cursor too, and must not outdate a placeholder.
            Some((since, keys)) if keys.is_empty() => since,
            _ => update.to.position(),
        })
    }

    async fn fetch(&mut self, since: Option<&Cursor>) -> Result<Update, Error> {
        if let Some(since) = since {
            let (mut keys, mut truncated) = (AHashSet::new(), false);
            let collect = |change: Change<'_>| match change {
                Change::Inserted(key) | Change::Updated(key) | Change::Deleted(key) => {
                    if key.len() <= MAX_KEY_BYTES {
                        keys.insert(key.to_owned());
                    }
                }
                Change::Truncated => truncated = true,
            };
            match self.link.poll(since, MAX_BACKLOG, collect).await? {
                Polled::UpTo(to) => {
                    let changes = (!truncated).then_some((since.position(), keys));
                    return Ok(Update { to, changes });
                }
                Polled::Lost(cause) => {
                    let to = self.link.head().await?;
                    tracing::info!(guard = self.cache.guard, %cause, "the cache starts afresh");
                    return Ok(Update { to, changes: None });
                }
            }
        }
        Ok(Update { to: self.link.head().await?, changes: None })
    }

    async fn sync_all(&mut self) -> Result<Option<Position>, Error> {
        let heads = self.read_heads().await;
        // Shards that are back from an outage go apart, so that their backlog harms no others.
        let (returning, healthy): (Vec<_>, Vec<_>) =
            heads.into_iter().partition(|head| self.cache.shards.is_tripped(head.shard));
        let mut position = None;
        for heads in [&healthy, &returning].into_iter().filter(|heads| !heads.is_empty()) {
            match self.sync(heads).await {
                Ok(reached) => position = position.or(Some(reached)),
                Err(error) => {
                    // With the database down, even values that may lag are worth serving.
                    for head in returning.iter().filter(|_| !error.is_setup()) {
                        self.cache.shards.set_tripped(head.shard, false);
                    }
                    return Err(error);
                }
            }
        }
        Ok(position)
    }
}

async fn apply(cache: &SyncedCache, head: &Head, update: &Update) -> Result<(), Error> {
    let (shards, to) = (&cache.shards, &update.to);
    match (head.stamp, &head.cursor, &update.changes) {
        (Some(stamp), Some(_), Some((since, keys))) if stamp.position.has_reached(*since) => {
            let keys: Vec<&str> =
                keys.iter().map(|key| &**key).filter(|key| shards.of(key) == head.shard).collect();
            shards.slowly(shards.store.advance(head.shard, stamp, to, &keys)).await
        }
        _ => {
            let seen = head.stamp.map(|stamp| stamp.generation);
            shards.slowly(shards.store.reset(head.shard, seen, to)).await
        }
    }
}

impl Follower for CacheFollower {
    type View = CacheView;

    async fn step(&mut self) -> CacheView {
        self.reconnect().await;
        let first_error = self.cache_error.take();
        let synced = self.sync_all().await;
        if self.cache_error.is_some() {
            // What went wrong first says more than the "not connected" that follows.
            self.cache_error = first_error.or(self.cache_error.take());
        }

        let (usable, state, cause) = match (synced, self.cache_error.clone()) {
            (Err(error), _) if error.is_setup() => {
                (Usable::Nothing, CacheState::Bypassed, Some(error))
            }
            (Err(error), _) => (Usable::ValuesOnly, CacheState::Lagging, Some(error)),
            (Ok(position), None) => {
                (position.map_or(Usable::Nothing, Usable::At), CacheState::Synced, None)
            }
            (Ok(position), error) => {
                (position.map_or(Usable::Nothing, Usable::At), CacheState::Down, error)
            }
        };
        if state != self.cache.freshness.latest().view.state {
            match &cause {
                Some(cause) => {
                    tracing::warn!(guard = self.cache.guard, ?state, %cause, "the cache is out of step")
                }
                None => {
                    tracing::info!(
                        guard = self.cache.guard,
                        "the cache is in step with the change log"
                    )
                }
            }
        }
        CacheView { usable, state, cause, has_stepped: true }
    }
}
