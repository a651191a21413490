//! What a cache's follower publishes.

use crate::{CacheState, Error, freshness::View, source::Position};

#[derive(Clone)]
pub(crate) struct CacheView {
    pub usable: UsableEntries,
    pub state: CacheState,
    pub cause: Option<Error>,
    pub has_stepped: bool,
}

/// Which entries may be used.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UsableEntries {
    /// Those of a shard that has reached this position. Nothing had changed past it.
    At(Position),
    /// Any value of this lineage, but no placeholder: the log does not answer.
    ValuesOf(u64),
    Nothing,
}

impl CacheView {
    /// From the position of the log's last change, and from what is wrong with the store. The lineage
    /// is the last that was known.
    pub(crate) fn new(
        log: Result<Position, Error>,
        lineage: Option<u64>,
        store_error: Option<Error>,
    ) -> Self {
        let (usable, state, cause) = match (log, store_error) {
            (Err(error), _) if error.is_setup() => {
                (UsableEntries::Nothing, CacheState::Bypassed, Some(error))
            }
            (Err(error), _) => {
                let usable = lineage.map_or(UsableEntries::Nothing, UsableEntries::ValuesOf);
                (usable, CacheState::Lagging, Some(error))
            }
            (Ok(position), None) => (UsableEntries::At(position), CacheState::Synced, None),
            (Ok(position), error) => (UsableEntries::At(position), CacheState::Down, error),
        };
        Self { usable, state, cause, has_stepped: true }
    }
}

impl Default for CacheView {
    fn default() -> Self {
        Self {
            usable: UsableEntries::Nothing,
            state: CacheState::Bypassed,
            cause: None,
            has_stepped: false,
        }
    }
}

impl View for CacheView {
    fn stopped(&self) -> Self {
        Self { has_stepped: true, ..Self::default() }
    }
}
