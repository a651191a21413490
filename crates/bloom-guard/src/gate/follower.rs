//! The task that owns the gate's state. It polls the log, and takes over new filters.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{sync::mpsc, task::spawn_blocking, time::sleep};

use super::{
    key_set::Set,
    shared::Shared,
    tracked::TrackedSet,
    view::{Condition, GateView},
};
use crate::{
    Error,
    freshness::Follower,
    source::{PollTime, Subscription},
};

pub(super) type BuildResult = Result<TrackedSet, Error>;

pub(super) struct GateFollower {
    shared: Arc<Shared>,
    subscription: Box<dyn Subscription>,
    from_rebuilder: mpsc::Receiver<BuildResult>,
    view: GateView,
}

impl GateFollower {
    pub(super) fn new(
        shared: Arc<Shared>,
        subscription: Box<dyn Subscription>,
        from_rebuilder: mpsc::Receiver<BuildResult>,
    ) -> Self {
        Self { shared, subscription, from_rebuilder, view: GateView::default() }
    }

    pub(super) async fn run(self) {
        let shared = self.shared.clone();
        shared.freshness.follow(&shared.settings.name, &shared.restarts, self).await;
    }

    /// Nobody sees a new filter before the poll that follows, in the same step.
    fn take_over(&mut self, built: BuildResult) {
        match built {
            Ok(filter) => {
                self.shared.freshness.wake_follower();
                if let Some(old) = self.view.filter.replace(filter) {
                    tokio::spawn(free_off_the_request_path(old.set));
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
        let guard = &self.shared.settings.name;
        let state = condition.state();
        if state != self.view.condition.state() {
            match condition.cause() {
                Some(cause) => tracing::warn!(guard, ?state, cause, "the gate is open"),
                None => tracing::info!(guard, "the gate is closed: it knows which keys are absent"),
            }
        }
        self.view.has_served |= condition == Condition::Closed;
        self.view.condition = condition;
    }
}

impl Follower for GateFollower {
    type View = GateView;

    async fn step(&mut self) -> (GateView, Option<PollTime>) {
        let built = match self.view.is_followed {
            true => self.from_rebuilder.try_recv().ok(),
            // The rebuilder is gone only when this task is being ended too.
            false => match self.from_rebuilder.recv().await {
                None => pending().await,
                built => built,
            },
        };
        built.into_iter().for_each(|built| self.take_over(built));

        let mut polled_at = None;
        if self.view.is_followed
            && let Some(filter) = &mut self.view.filter
        {
            match filter.apply_next_poll(&mut *self.subscription, &self.shared.format).await {
                Ok(Ok(time)) => {
                    polled_at = Some(time);
                    self.enter(Condition::Closed);
                }
                Ok(Err(lost)) => {
                    self.view.is_followed = false;
                    self.enter(Condition::Rebuilding(lost));
                }
                Err(error) => self.enter(Condition::Failing(error)),
            }
        }
        (self.view.clone(), polled_at)
    }

    /// A filter's cursor moves only at the end of a poll, so the filter is still good.
    fn start_over(&mut self, cause: Error) -> GateView {
        self.enter(Condition::Failing(cause));
        self.view.clone()
    }
}

/// Unmapping a large filter takes milliseconds, which the last request to use it must not pay.
async fn free_off_the_request_path(set: Arc<Set>) {
    while Arc::strong_count(&set) > 1 {
        sleep(Duration::from_millis(10)).await;
    }
    spawn_blocking(move || drop(set));
}
