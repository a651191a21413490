//! The gate: a filter of all keys, kept current by a follower and replaced by a rebuilder.

mod builder;
mod core;
mod follower;
mod rebuild;
mod snapshot;
mod tracked;
mod upkeep;

use std::{fmt, sync::Arc};

use tokio::time::Instant;

pub use self::builder::GateBuilder;
pub(crate) use self::core::Core;
use self::follower::GateView;
use crate::{
    Key, Mode, Outcome, Source, Status, freshness::Evidence, key::Canonical, limit::Share,
    sync::Tasks,
};

type Validator<K> = Box<dyn Fn(&K) -> bool + Send + Sync>;

/// Knows which keys are certainly absent from a table.
///
/// Put it in front of routes with [`BloomGuard`](crate::BloomGuard), call [`check`](Self::check)
/// yourself, or add a cache with [`read_through`](Self::read_through). Clones share one gate, and
/// dropping the last one ends its tasks.
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, PgTable, Verdict};
///
/// let orders = Gate::<i64>::builder(PgTable::new(pool, "orders", "id")).start().await?;
/// if orders.check(&42).await == Verdict::Absent {
///     println!("no need to ask the database");
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gate<K>(Arc<Inner<K>>);

struct Inner<K> {
    core: Arc<Core>,
    validator: Option<Validator<K>>,
    tasks: Tasks,
}

/// What [`Gate::check`] knows of a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub enum Verdict {
    /// No row with this key was committed before the call, or the validator refused it.
    Absent,
    /// The row probably exists, or the gate is not enforcing. Look it up.
    MaybePresent,
    /// The gate is open. Look it up, but mind that a flood would get this far too.
    Unverified,
}

/// A verdict, with what the rest of the way needs to know about it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Refused,
    /// The filter has the key.
    Known,
    /// The gate is open, and its last filter does not have the key.
    Suspect,
    /// The gate is open, and has no filter yet.
    Blind,
    /// It would have been refused, but for shadow mode.
    Shadowed,
    /// The guard is not enforcing.
    Waved,
}

/// What the gate can say without waiting.
#[derive(Clone, Copy)]
pub(crate) enum FirstLook {
    Decided(Decision),
    /// The filter lacks the key, but its evidence is too old for this arrival.
    NeedsPoll(Instant),
}

impl Decision {
    pub(crate) fn share(self) -> Share {
        if self == Self::Suspect { Share::Suspect } else { Share::Full }
    }
}

impl<K: Key> Gate<K> {
    /// Begins to set up a gate over `source`.
    pub fn builder(source: impl Source<K>) -> GateBuilder<K> {
        GateBuilder::new(Arc::new(source))
    }

    /// Says whether `key` is certainly absent. For a key that the filter lacks, this waits for the
    /// next poll of the change log, a few milliseconds, unless `max_staleness` allows otherwise.
    pub async fn check(&self, key: &K) -> Verdict {
        let verdict = match self.decide(key).await {
            Decision::Refused => return Verdict::Absent,
            Decision::Suspect | Decision::Blind => Verdict::Unverified,
            Decision::Known | Decision::Shadowed | Decision::Waved => Verdict::MaybePresent,
        };
        self.core().telemetry.ended(Outcome::Passed);
        verdict
    }

    /// Waits until the first filter serves, or the gate is shut down. Until then the gate is open.
    pub async fn ready(&self) {
        self.core().freshness.until(GateView::is_past_starting).await;
    }

    /// The gate's state and counts.
    pub fn status(&self) -> Status {
        self.core().status()
    }

    /// Switches between off, shadow and enforce, at once and in this process only.
    pub fn set_mode(&self, mode: Mode) {
        self.core().set_mode(mode);
    }

    /// Asks for a new filter, which is built while the old one serves. Overlapping requests merge.
    pub fn rebuild(&self) {
        self.core().rebuild_requested.notify_one();
    }

    /// Ends the gate's tasks and saves its snapshot, if it has a path. The gate is open afterwards.
    pub async fn shutdown(&self) {
        self.0.tasks.shutdown().await;
        self.core().freshness.stop();
        snapshot::save(self.core()).await;
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub(crate) async fn decide(&self, key: &K) -> Decision {
        self.settle(key, self.first_look(key)).await
    }

    #[inline]
    pub(crate) fn first_look(&self, key: &K) -> FirstLook {
        let core = self.core();
        if core.mode() == Mode::Off {
            return FirstLook::Decided(Decision::Waved);
        }
        if self.0.validator.as_ref().is_some_and(|is_valid| !is_valid(key)) {
            return FirstLook::Decided(self.refuse(Outcome::Invalid));
        }
        let evidence = core.freshness.latest();
        if evidence.view.knows(key.column().canonical().as_ref()) {
            return FirstLook::Decided(Decision::Known);
        }
        // Later than the request's real arrival, which only makes the rule stricter.
        let arrival = Instant::now();
        if evidence.is_worth_waiting_on() && !self.is_fresh(&evidence, arrival) {
            return FirstLook::NeedsPoll(arrival);
        }
        FirstLook::Decided(self.decide_unknown(&evidence, arrival))
    }

    pub(crate) async fn settle(&self, key: &K, look: FirstLook) -> Decision {
        let arrival = match look {
            FirstLook::Decided(decision) => return decision,
            FirstLook::NeedsPoll(arrival) => arrival,
        };
        let freshness = &self.core().freshness;
        let evidence = freshness.wait(arrival, freshness.pace.max_staleness).await;
        if evidence.view.knows(key.column().canonical().as_ref()) {
            return Decision::Known;
        }
        self.decide_unknown(&evidence, arrival)
    }

    #[inline]
    fn decide_unknown(&self, evidence: &Evidence<GateView>, arrival: Instant) -> Decision {
        if self.is_fresh(evidence, arrival) {
            self.refuse(Outcome::Gate)
        } else if self.core().mode() != Mode::Enforce {
            Decision::Waved
        } else if evidence.view.filter.is_some() {
            Decision::Suspect
        } else {
            Decision::Blind
        }
    }

    #[inline]
    fn is_fresh(&self, evidence: &Evidence<GateView>, arrival: Instant) -> bool {
        evidence.is_fresh(arrival, self.core().freshness.pace.max_staleness)
    }

    #[inline]
    fn refuse(&self, outcome: Outcome) -> Decision {
        let core = self.core();
        if core.mode() == Mode::Enforce {
            core.telemetry.ended(outcome);
            Decision::Refused
        } else {
            core.telemetry.would_reject.add();
            Decision::Shadowed
        }
    }
}

impl<K> fmt::Debug for Gate<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("name", &self.0.core.name()).finish_non_exhaustive()
    }
}
