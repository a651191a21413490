//! Positions in a change log.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// A place in a source's log. Snapshots and caches store it, so its fields are a format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// Changes when the log's history is rewritten.
    pub epoch: String,
    /// Changes when rows may have bypassed the log.
    pub fingerprint: String,
    /// Grows with every commit, while the two above stay the same.
    pub sequence: u64,
    /// Whatever else the source needs to go on from here.
    pub bookmark: String,
    /// The lineage from before a change of the fingerprint that is known to have hidden nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<u64>,
}

impl Cursor {
    pub(crate) fn position(&self) -> Position {
        let own = || xxh3_64(format!("{}\n{}", self.epoch, self.fingerprint).as_bytes());
        Position { lineage: self.lineage.unwrap_or_else(own), sequence: self.sequence }
    }
}

/// Enough of a cursor to compare it with another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    pub lineage: u64,
    pub sequence: u64,
}

impl Position {
    /// True if every change up to `other` lies at or before this position.
    pub(crate) fn has_reached(self, other: Self) -> bool {
        self.lineage == other.lineage && self.sequence >= other.sequence
    }
}
