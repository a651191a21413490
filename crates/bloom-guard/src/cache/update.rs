//! The keys that changed in a stretch of the log.

use std::iter;

use super::{key::MAX_KEY_BYTES, marks::Change};
use crate::{
    Error,
    key::KeyFormat,
    source::{Cursor, Loss, Op, PollTime, Position, Subscription},
};

/// Every replica deletes up to this many keys itself. More are left to one of them.
pub(super) const SMALL: u64 = 20_000;
pub(super) const LARGE: u64 = 10_000_000;
/// Past this, or past `LARGE` keys, a new generation is cheaper than the deletions.
const MAX_BYTES: usize = 128 << 20;

pub(super) struct Update {
    pub to: Cursor,
    pub time: PollTime,
    /// Where the changes begin, and their keys. `None` if they are not all known.
    pub changes: Option<(Position, KeyList)>,
}

/// Millions of keys in three allocations.
#[derive(Default)]
pub(super) struct KeyList {
    text: String,
    ends: Vec<u32>,
    changes: Vec<Change>,
}

impl KeyList {
    /// `false` if the list is full.
    fn push(&mut self, key: &str, change: Change) -> bool {
        let has_room = self.text.len() < MAX_BYTES;
        if has_room && key.len() <= MAX_KEY_BYTES {
            self.text += key;
            self.ends.push(self.text.len() as u32);
            self.changes.push(change);
        }
        has_room
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn with(&self, wanted: Change) -> impl Iterator<Item = &str> {
        let all = self.iter().zip(&self.changes);
        all.filter(move |(_, change)| **change == wanted).map(|(key, _)| key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        let starts = iter::once(&0).chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.text[start as usize..end as usize])
    }
}

impl Update {
    /// Waits for the subscription's next poll.
    pub(super) async fn read(
        subscription: &mut dyn Subscription,
        format: &KeyFormat,
        since: &Cursor,
        limit: u64,
    ) -> Result<Result<Self, Loss>, Error> {
        let mut keys = KeyList::default();
        let mut are_all_known = true;
        let mut collect = |op: Op, key: &str| {
            let change = if op == Op::Delete { Change::Delete } else { Change::Write };
            are_all_known &= op != Op::Truncate
                && format.folded_stored(key).is_ok_and(|key| keys.push(&key, change));
        };
        let polled = subscription.next(since, limit, &mut collect).await?;
        let changes = are_all_known.then_some((since.position(), keys));
        Ok(polled.map(|(to, time)| Self { to, time, changes }))
    }

    /// This moment, with nothing known of what came before.
    pub(super) async fn afresh(subscription: &mut dyn Subscription) -> Result<Self, Error> {
        let (to, time) = subscription.head().await?;
        Ok(Self { to, time, changes: None })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.as_ref().is_some_and(|(_, keys)| keys.ends.is_empty())
    }

    /// True if these changes are all that something at `position` lacks.
    pub(super) fn suffices_from(&self, position: Position) -> bool {
        self.changes.as_ref().is_some_and(|(from, _)| position.has_reached(*from))
    }
}
