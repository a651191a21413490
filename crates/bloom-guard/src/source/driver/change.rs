//! What a follower asks of a change log, and what it is told.

use super::cursor::Cursor;
use crate::KeyKinds;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Interest {
    pub kinds: KeyKinds,
    pub needs: Needs,
}

/// Which changes a follower must hear of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    /// Keys that come and go: the gate.
    Keys,
    /// Updates and joined tables too: the cache.
    Rows,
}

/// What happened to a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Insert,
    Update,
    Delete,
    /// It concerns every key, and names none.
    Truncate,
}

impl Op {
    pub(crate) fn from_log(letter: &str) -> Self {
        match letter {
            "u" => Self::Update,
            "d" => Self::Delete,
            "t" => Self::Truncate,
            // Also the safe reading of an operation that a later release may add.
            _ => Self::Insert,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PollResult {
    UpTo(Cursor),
    /// Changes may have been missed, so the follower must start afresh.
    Lost(Loss),
    /// The work would hold up a shared poll, so the follower needs a poll of its own.
    Deferred,
}

impl From<Result<Cursor, Loss>> for PollResult {
    fn from(result: Result<Cursor, Loss>) -> Self {
        result.map_or_else(Self::Lost, Self::UpTo)
    }
}

/// Why a follower may have missed changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Loss {
    #[error("the database restarted, failed over or is another one, or its log was edited")]
    Epoch,
    #[error("the table, its triggers or the log were altered")]
    Schema,
    #[error("the log no longer reaches back that far")]
    Pruned,
    #[error("too many changes came at once")]
    Backlog,
    #[error("a write was logged as SQL text. Fix: let every writer use binlog_format=ROW")]
    Statement,
    #[error(
        "the log has an entry that can't be read. Fix: let every writer log full rows, uncompressed"
    )]
    Unreadable,
    #[error("a row of more than 16 MiB was written")]
    TooLarge,
    #[error("the guard's fold panicked on a stored key. Fix: make it take any text")]
    Fold,
}

impl Loss {
    /// True if an ordinary write can cause it, so that it may come again at any moment.
    pub(crate) fn may_recur(self) -> bool {
        matches!(self, Self::Statement | Self::Unreadable | Self::TooLarge)
    }
}
