//! Moves the store's shards along the log. It trips the breaker of a shard that fails, and is the
//! only one to reset it.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    marks::{self, Change, MarkBudget},
    shards::Shards,
    store::{Generation, Shard, Stamp, Swap},
    update::Update,
};
use crate::{Error, source::Cursor, timing::Backoff};

/// No key with NUL is cached, so this is no entry's name.
const CLAIM_KEY: &str = "\0catch-up";
/// Its holder renews it. If that one dies, another replica takes over after this long.
const CLAIM_LIFETIME: Duration = Duration::from_secs(2);

/// The right to delete a large batch. Fifty replicas that each did so would stall the store.
pub(super) struct BacklogClaim {
    shards: Arc<Shards>,
    shard: Shard,
    generation: Generation,
    token: Vec<u8>,
}

impl BacklogClaim {
    /// Runs `work` while it keeps the claim, and then gives the claim up.
    pub(super) async fn hold_for<T>(self, work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                sleep(CLAIM_LIFETIME / 4).await;
                self.swap(Some(&self.token), Some(&self.token)).await.ok();
            }
        };
        let done = tokio::select! { done = work => done, never = renew => never };
        self.swap(Some(&self.token), None).await.ok();
        done
    }

    async fn swap(&self, expected: Option<&[u8]>, new: Option<&[u8]>) -> Result<Vec<bool>, Error> {
        let new = new.map(|token| (token, CLAIM_LIFETIME));
        let swap = [Swap { generation: self.generation, key: CLAIM_KEY, expected, new }];
        self.shards.for_upkeep(self.shards.store.swap(self.shard, &swap)).await
    }
}

/// Which marks go before a deletion.
#[derive(Clone, Copy, PartialEq)]
enum Marking {
    Off,
    EachKey,
    WholeShard,
}

/// Where a shard stands.
pub(super) struct Head {
    shard: Shard,
    stamp: Option<Stamp>,
    /// `None` unless it is the stamp's own.
    pub cursor: Option<Cursor>,
}

impl Head {
    pub(super) fn is_served_by(&self, update: &Update) -> bool {
        self.stamp
            .is_some_and(|stamp| self.cursor.is_some() && update.suffices_from(stamp.position))
    }
}

pub(super) struct Writer {
    shards: Arc<Shards>,
    /// The first since all shards last worked. It says more than the "not connected" that follows.
    error: Option<Error>,
    retry_at: Instant,
    backoff: Backoff,
    /// `None` if the loader does not lag, and so needs no marks.
    marks: Option<MarkBudget>,
    /// A row that is deleted from a joined table can make a value appear.
    has_joins: bool,
}

impl Writer {
    /// Fails if the store refuses the connection for good, as for a wrong password.
    pub(super) async fn connect(
        shards: Arc<Shards>,
        leaves_marks: bool,
        has_joins: bool,
    ) -> Result<Self, Error> {
        let error = shards.for_upkeep(shards.store.connect()).await.err();
        error.clone().map_or(Ok(()), Error::unless_outage)?;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let retry_at = Instant::now() + error.as_ref().map_or(Duration::ZERO, |_| backoff.next());
        let marks = leaves_marks.then(MarkBudget::new);
        Ok(Self { shards, error, retry_at, backoff, marks, has_joins })
    }

    /// What is wrong, while a shard is tripped.
    pub(super) fn error(&mut self) -> Option<Error> {
        if self.is_any_tripped() {
            return self
                .error
                .clone()
                .or(Some(Error::unavailable("reads of the cache have failed")));
        }
        self.backoff.reset();
        self.error = None;
        None
    }

    fn is_any_tripped(&self) -> bool {
        self.shards.all().any(|shard| self.shards.is_tripped(shard))
    }

    /// True if a shard is tripped, and it is time to try it again.
    pub(super) fn has_retry(&self) -> bool {
        Instant::now() >= self.retry_at && self.is_any_tripped()
    }

    /// The heads of the shards that answer. A tripped one is asked only now and then.
    pub(super) async fn read_heads(&mut self) -> Vec<Head> {
        let shards = self.shards.clone();
        let is_retry = self.has_retry();
        if is_retry {
            // A connection that hangs, or leads to a former primary, does not mend by itself.
            if self.error.is_some()
                && let Err(error) = shards.for_upkeep(shards.store.connect()).await
            {
                self.error = Some(error);
            }
            self.retry_at = Instant::now() + self.backoff.next();
        }
        let wanted = shards.all().filter(|shard| is_retry || !shards.is_tripped(*shard));
        let reads = wanted.map(async |shard| (shard, read_head(&shards, shard).await));
        let heads = join_all(reads).await.into_iter();
        heads
            .filter_map(|(shard, head)| head.map_err(|error| self.trip(shard, error)).ok())
            .collect()
    }

    /// Deletes the update's keys where they are all that a shard lacks, and otherwise everything.
    pub(super) async fn apply(&mut self, heads: &[Head], update: &Update) {
        let count = update.changes.as_ref().map_or(0, |(_, keys)| keys.len());
        let marking = match self.marks.as_mut().map(|budget| budget.spend(count)) {
            None => Marking::Off,
            Some(true) => Marking::EachKey,
            Some(false) => Marking::WholeShard,
        };
        let writes = heads.iter().map(|head| self.write(head, update, marking));
        for (head, result) in heads.iter().zip(join_all(writes).await) {
            match result {
                Ok(()) => self.shards.set_tripped(head.shard, false),
                Err(error) => self.trip(head.shard, error),
            }
        }
    }

    /// Waits for the claim, or returns `None` once whoever had it has moved the shard.
    pub(super) async fn claim_backlog(&self, head: &Head) -> Option<BacklogClaim> {
        let shards = &self.shards;
        let shard = head.shard;
        let generation = head.stamp?.generation;
        let token = rand::random::<u128>().to_string().into_bytes();
        let claim = BacklogClaim { shards: shards.clone(), shard, generation, token };
        loop {
            // A store that is full takes no claim, but it still takes deletions.
            if claim.swap(None, Some(&claim.token)).await != Ok(vec![false]) {
                return Some(claim);
            }
            sleep(Duration::from_millis(50)).await;
            let (stamp, _) = shards.for_upkeep(shards.store.head(shard)).await.ok()?;
            if stamp != head.stamp {
                return None;
            }
        }
    }

    async fn write(&self, head: &Head, update: &Update, marking: Marking) -> Result<(), Error> {
        let shards = &*self.shards;
        let shard = head.shard;
        let (Some(stamp), Some((_, changed)), true) =
            (head.stamp, &update.changes, head.is_served_by(update))
        else {
            if marking != Marking::Off {
                marks::leave(shards, shard, Change::Unknown, None).await?;
            }
            let seen = head.stamp.map(|stamp| stamp.generation);
            return shards.for_upkeep(shards.store.reset(shard, seen, &update.to)).await;
        };
        // Another replica may have deleted these already.
        let is_done = stamp.position.has_reached(update.to.position());
        let is_due = |key: &&str| !is_done && shards.of(key) == shard;
        let keys: Vec<&str> = changed.iter().filter(is_due).collect();
        match marking {
            Marking::EachKey => {
                // A key with both kinds of change ends up with the second mark.
                for change in [Change::Delete, Change::Write] {
                    let keys: Vec<_> = changed.with(change).filter(is_due).collect();
                    let change = if self.has_joins { Change::Write } else { change };
                    marks::leave(shards, shard, change, Some(&keys)).await?;
                }
            }
            Marking::WholeShard if !keys.is_empty() => {
                marks::leave(shards, shard, Change::Write, None).await?;
            }
            Marking::WholeShard | Marking::Off => {}
        }
        shards.for_deleting(keys.len(), shards.store.advance(shard, stamp, &update.to, &keys)).await
    }

    /// Puts shards to use as they are.
    pub(super) fn admit(&self, heads: &[Head]) {
        heads.iter().for_each(|head| self.shards.set_tripped(head.shard, false));
    }

    fn trip(&mut self, shard: Shard, error: Error) {
        self.shards.set_tripped(shard, true);
        self.error.get_or_insert(error);
    }
}

async fn read_head(shards: &Shards, shard: Shard) -> Result<Head, Error> {
    let (stamp, cursor) = shards.for_request(shard, shards.store.head(shard)).await?;
    // Either may have been evicted without the other.
    let cursor = cursor.filter(|c| stamp.is_some_and(|stamp| stamp.position == c.position()));
    if let (true, Some(stamp), Some(cursor)) = (shards.is_tripped(shard), stamp, &cursor) {
        // A shard that takes no writes is not worth reading the log for.
        shards.for_request(shard, shards.store.advance(shard, stamp, cursor, &[])).await?;
    }
    Ok(Head { shard, stamp, cursor })
}
