//! The task that owns the gate's state. It polls the log, and takes over new filters.

use std::{sync::Arc, time::Duration};

use bloom_guard_filter::BloomFilter;
use tokio::{sync::mpsc, task::spawn_blocking, time::sleep};

use super::{Core, tracked::Tracked};
use crate::{
    Error, GateState,
    freshness::{Follower, View},
    source::{Link, Lost, Needs},
};

#[derive(Clone, Default)]
pub(super) struct GateView {
    pub condition: Condition,
    /// Evidence while the gate is closed, and a hint otherwise.
    pub filter: Option<Tracked>,
    /// Whether polls can still bring that filter up to date.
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
    Rebuilding(Lost),
    Stopped,
}

impl Condition {
    pub fn state(&self) -> GateState {
        match self {
            Self::Starting => GateState::Starting,
            Self::Closed => GateState::Closed,
            Self::Failing(error) if error.is_setup() => GateState::Broken,
            Self::Failing(_) => GateState::Unreachable,
            Self::Rebuilding(_) => GateState::Rebuilding,
            Self::Stopped => GateState::Stopped,
        }
    }

    pub fn cause(&self) -> Option<String> {
        match self {
            Self::Failing(error) => Some(error.to_string()),
            Self::Rebuilding(lost) => Some(lost.to_string()),
            Self::Starting | Self::Closed | Self::Stopped => None,
        }
    }
}

impl GateView {
    #[inline]
    pub fn knows(&self, key: &[u8]) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.bits.contains(key))
    }

    pub fn is_past_starting(&self) -> bool {
        self.has_served || self.condition == Condition::Stopped
    }

    pub fn followed(&self) -> Option<&Tracked> {
        self.filter.as_ref().filter(|_| self.is_followed)
    }
}

impl View for GateView {
    fn is_complete(&self) -> bool {
        self.condition == Condition::Closed
    }

    fn stopped(&self) -> Self {
        Self { condition: Condition::Stopped, ..self.clone() }
    }
}

/// A new filter comes with the link that built it, so that a start needs only one connection.
pub(super) type Built = Result<(Tracked, Link), Error>;

pub(super) struct GateFollower {
    core: Arc<Core>,
    link: Link,
    from_rebuilder: mpsc::Receiver<Built>,
    view: GateView,
}

impl GateFollower {
    pub fn new(core: Arc<Core>, from_rebuilder: mpsc::Receiver<Built>) -> Self {
        Self { link: core.link(Needs::Keys), core, from_rebuilder, view: GateView::default() }
    }

    pub async fn run(self) {
        let core = self.core.clone();
        core.freshness.follow(core.name(), self).await;
    }

    /// Nobody sees a new filter before the poll that follows, in the same step.
    fn take_over(&mut self, built: Built) {
        match built {
            Ok((filter, link)) => {
                self.link = link;
                if let Some(old) = self.view.filter.replace(filter) {
                    tokio::spawn(free_off_the_request_path(old.bits));
                }
                self.view.is_followed = true;
                self.view.builds += 1;
                self.view.build_error = None;
            }
            Err(error) => {
                if !self.view.is_followed {
                    self.enter(Condition::Failing(error.clone()));
                }
                self.view.build_error = Some(error);
            }
        }
    }

    fn enter(&mut self, condition: Condition) {
        let (guard, state) = (self.core.name(), condition.state());
        if state != self.view.condition.state() {
            match condition.cause() {
                Some(cause) => tracing::warn!(guard, ?state, cause, "the gate is open"),
                None => tracing::info!(guard, "the gate is closed, and refuses absent keys"),
            }
        }
        self.view.has_served |= condition == Condition::Closed;
        self.view.condition = condition;
    }
}

impl Follower for GateFollower {
    type View = GateView;

    async fn step(&mut self) -> GateView {
        if let Ok(built) = self.from_rebuilder.try_recv() {
            self.take_over(built);
        }
        if self.view.is_followed
            && let Some(filter) = &mut self.view.filter
        {
            match filter.catch_up(&mut self.link, self.core.kind).await {
                Ok(None) => self.enter(Condition::Closed),
                Ok(Some(lost)) => {
                    self.view.is_followed = false;
                    self.enter(Condition::Rebuilding(lost));
                }
                Err(error) => self.enter(Condition::Failing(error)),
            }
        }
        self.view.clone()
    }
}

/// Unmapping a large filter takes milliseconds, which the last request to use it must not pay.
async fn free_off_the_request_path(bits: Arc<BloomFilter>) {
    while Arc::strong_count(&bits) > 1 {
        sleep(Duration::from_millis(10)).await;
    }
    spawn_blocking(move || drop(bits));
}
