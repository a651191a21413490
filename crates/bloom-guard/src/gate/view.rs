//! What a gate's follower publishes.

use super::tracked::TrackedSet;
use crate::{Error, GateState, freshness::View, key::PackedKeys, source::Loss};

#[derive(Clone, Default)]
pub(super) struct GateView {
    pub condition: Condition,
    /// Evidence while the gate is closed, and a hint otherwise.
    pub filter: Option<TrackedSet>,
    /// True if polls can still bring that filter up to date.
    pub is_followed: bool,
    pub has_served: bool,
    pub builds: u64,
    pub build_error: Option<Error>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum Condition {
    #[default]
    Starting,
    Closed,
    Failing(Error),
    Rebuilding(Loss),
    Stopped,
}

impl Condition {
    pub(super) fn state(&self) -> GateState {
        match self {
            Self::Starting => GateState::Starting,
            Self::Closed => GateState::Closed,
            Self::Failing(error) if error.is_setup() => GateState::Broken,
            Self::Failing(_) => GateState::Unreachable,
            Self::Rebuilding(_) => GateState::Rebuilding,
            Self::Stopped => GateState::Stopped,
        }
    }

    pub(super) fn cause(&self) -> Option<String> {
        match self {
            Self::Failing(error) => Some(error.to_string()),
            Self::Rebuilding(lost) => Some(lost.to_string()),
            Self::Starting | Self::Closed | Self::Stopped => None,
        }
    }
}

impl GateView {
    #[inline]
    pub(super) fn knows(&self, key: &[u8]) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.set.contains(key))
    }

    pub(super) fn knows_many(&self, keys: &PackedKeys) -> Vec<bool> {
        let known = self.filter.as_ref().map(|filter| filter.set.contains_many(keys));
        known.unwrap_or_else(|| vec![false; keys.len()])
    }

    pub(super) fn is_past_starting(&self) -> bool {
        self.has_served || self.condition == Condition::Stopped
    }

    pub(super) fn followed(&self) -> Option<&TrackedSet> {
        self.filter.as_ref().filter(|_| self.is_followed)
    }
}

impl View for GateView {
    fn stopped(&self) -> Self {
        Self { condition: Condition::Stopped, ..self.clone() }
    }
}
