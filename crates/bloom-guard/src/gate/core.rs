//! What a gate's handles and tasks share, whatever the key's type.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};

use super::{builder::Settings, follower::GateView};
use crate::{
    GateState, KeyKind, Mode, Status,
    freshness::{Freshness, Pace},
    limit::Limit,
    source::{Link, Needs, SharedBackend},
    telemetry::Telemetry,
};

pub(crate) struct Core {
    pub(super) backend: SharedBackend,
    pub(super) kind: KeyKind,
    pub(super) settings: Settings,
    pub(super) freshness: Freshness<GateView>,
    pub(super) rebuild_requested: Notify,
    /// Held while the snapshot is read or written.
    pub(super) disk: Arc<Mutex<()>>,
    mode: AtomicU8,
    pub limit: Limit,
    pub telemetry: Telemetry,
}

impl Core {
    pub(super) fn new(backend: SharedBackend, kind: KeyKind, settings: Settings) -> Self {
        Self {
            freshness: Freshness::new(settings.pace, GateView::default()),
            rebuild_requested: Notify::new(),
            disk: Arc::default(),
            mode: AtomicU8::new(settings.mode as u8),
            limit: Limit::new(settings.max_lookups, settings.max_queued, settings.lookup_deadline),
            telemetry: Telemetry::new(settings.name.clone()),
            backend,
            kind,
            settings,
        }
    }

    pub fn name(&self) -> &str {
        &self.telemetry.name
    }

    pub fn pace(&self) -> Pace {
        self.freshness.pace
    }

    pub fn link(&self, needs: Needs) -> Link {
        Link::new(self.backend.clone(), self.kind, needs)
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        Mode::from_repr(self.mode.load(Relaxed)).unwrap_or_default()
    }

    pub(super) fn set_mode(&self, mode: Mode) {
        if self.mode.swap(mode as u8, Relaxed) != mode as u8 {
            tracing::info!(guard = self.name(), ?mode, "the mode changed");
        }
    }

    /// Waits until the filter has every key committed so far. `false` if it may still refuse one.
    pub async fn catch_up(&self) -> bool {
        if self.pace().max_staleness.is_zero() {
            return true;
        }
        let now = Instant::now();
        let evidence = self.freshness.wait(now, Duration::ZERO).await;
        evidence.is_fresh(now, Duration::ZERO) || evidence.age().is_none()
    }

    pub fn status(&self) -> Status {
        let evidence = self.freshness.latest();
        let (view, telemetry) = (&evidence.view, &self.telemetry);
        let (gate, cause) = if evidence.is_overdue() {
            (GateState::Unreachable, Some("the change log is slow to answer".to_owned()))
        } else {
            (view.condition.state(), view.condition.cause())
        };
        Status {
            name: self.name().to_owned(),
            mode: self.mode(),
            ready: view.has_served,
            gate,
            cause,
            lag_seconds: evidence.age().map(|age| age.as_secs_f64()),
            filter: view.filter.as_ref().map(|filter| filter.status(&self.settings)),
            observed_false_positive_rate: telemetry.observed_rate(),
            builds: view.builds,
            build_error: view.build_error.as_ref().map(ToString::to_string),
            cache: None,
            cache_cause: None,
            requests: telemetry.requests(),
            lookups: telemetry.lookups.get(),
            shadow_would_reject: telemetry.would_reject.get(),
            shadow_disagreements: telemetry.disagreements.get(),
        }
    }
}
