//! The task that makes filters, from a snapshot or a scan, while the old one serves.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bloom_guard_filter::SizeError;
use futures_util::FutureExt;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{
    follower::BuildResult,
    rebuild_policy::RebuildPolicy,
    set_builder::SetBuilder,
    shared::Shared,
    snapshot,
    tracked::{History, TrackedSet},
    view::Condition,
};
use crate::{
    Error, ErrorKind,
    controls::Controls,
    source::{Loss, Scanner, Subscription},
    timing::{Backoff, Throttle, jitter},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After scans that fail, the database is left alone for up to this many times their length.
const MAX_PAUSE_FACTOR: u32 = 10;
/// How long the log must be free of writes that keep costing the filter, before the next scan.
const FIRST_CALM: Duration = Duration::from_secs(1);
const LONGEST_CALM: Duration = Duration::from_secs(60);

pub(super) struct Rebuilder {
    shared: Arc<Shared>,
    controls: Arc<Controls>,
    scanner: Scanner,
    /// It brings a new filter up to date, while the follower's own keeps the old one so.
    subscription: Box<dyn Subscription>,
    to_follower: mpsc::Sender<BuildResult>,
    /// When the attempt that is under way got its scan.
    scan_began: Option<Instant>,
    policy: RebuildPolicy,
    may_resume: bool,
    /// When such a write last cost a filter, and the calm that the next loss calls for.
    last_loss: Option<(Instant, Duration)>,
    failure_log: Throttle,
}

impl Rebuilder {
    pub(super) fn new(
        shared: Arc<Shared>,
        controls: Arc<Controls>,
        subscription: Box<dyn Subscription>,
        to_follower: mpsc::Sender<BuildResult>,
    ) -> Self {
        Self {
            scanner: Scanner::new(shared.table.clone(), shared.format.kinds),
            may_resume: shared.settings.snapshot_path.is_some(),
            failure_log: Throttle::default(),
            policy: RebuildPolicy::default(),
            scan_began: None,
            last_loss: None,
            shared,
            controls,
            subscription,
            to_follower,
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let reason = self.next_reason().await;
            let condition = self.shared.freshness.latest().view.condition.clone();
            if let Condition::Rebuilding(lost) = condition {
                self.wait_for_calm(lost).await;
            }
            let filter = self.build_until_it_works(reason).await;
            let was_scanned = !filter.from_snapshot;
            let builds = self.shared.freshness.latest().view.builds;
            self.hand_over(Ok(filter)).await;
            self.shared.freshness.until(|view| view.builds > builds).await;
            if was_scanned {
                snapshot::save(&self.shared).await;
            }
        }
    }

    /// A scan is in vain while writes keep coming that the log can't tell of.
    async fn wait_for_calm(&mut self, lost: Loss) {
        if !lost.may_recur() {
            return;
        }
        let recent = self.last_loss.filter(|(at, _)| at.elapsed() < LONGEST_CALM);
        let calm = recent.map_or(Duration::ZERO, |(_, calm)| calm);
        while !calm.is_zero() && self.is_lost_within(calm).await {}
        self.last_loss = Some((Instant::now(), (calm * 2).clamp(FIRST_CALM, LONGEST_CALM)));
    }

    async fn is_lost_within(&mut self, time: Duration) -> bool {
        let Ok((cursor, _)) = self.subscription.head().await else { return false };
        sleep(time).await;
        self.subscription.demand().ask_urgently();
        let polled = self.subscription.next(&cursor, u32::MAX.into(), &mut |_, _| {}).await;
        matches!(polled, Ok(Err(lost)) if lost.may_recur())
    }

    async fn next_reason(&mut self) -> &'static str {
        let schedule = self.shared.settings.rebuild_every.map(jitter);
        loop {
            if let Some(reason) = self.need(schedule) {
                return reason;
            }
            if timeout(CHECK_INTERVAL, self.shared.rebuild_requested.notified()).await.is_ok() {
                return "it was asked for";
            }
        }
    }

    fn need(&mut self, schedule: Option<Duration>) -> Option<&'static str> {
        let evidence = self.shared.freshness.latest();
        let Some(filter) = evidence.view.followed() else {
            return Some("no filter is current");
        };
        let age = filter.history.built_at.elapsed().unwrap_or_default();
        let is_due = schedule.is_some_and(|every| age >= every);
        let false_positives = self.controls.telemetry.false_positives.get();
        self.policy
            .reason(filter, &self.shared.settings, false_positives)
            .or(is_due.then_some("it was scheduled"))
    }

    async fn build_until_it_works(&mut self, reason: &'static str) -> TrackedSet {
        let shared = self.shared.clone();
        let controls = self.controls.clone();
        let guard = controls.name();
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));
        let mut failures = 0;
        loop {
            let started = Instant::now();
            self.scan_began = None;
            match shared.restarts.catch("the task that builds", self.build()).await.flatten() {
                Ok(filter) => {
                    let status = filter.status(&shared.settings);
                    let keys = status.keys;
                    let bytes = status.bytes;
                    let took = started.elapsed();
                    let result = if filter.from_snapshot { "resumed" } else { "scanned" };
                    tracing::info!(
                        guard,
                        reason,
                        result,
                        keys,
                        bytes,
                        ?took,
                        "a new filter is ready"
                    );
                    controls.telemetry.built(result);
                    return filter;
                }
                Err(error) => {
                    if self.failure_log.allows() {
                        tracing::warn!(guard, reason, cause = %error, "a build failed, and is retried");
                    }
                    controls.telemetry.built("failed");
                    // The longer an attempt kept the database busy, the longer it is left alone.
                    let busy = self.scan_began.take().map_or(Duration::ZERO, |at| at.elapsed());
                    failures = MAX_PAUSE_FACTOR.min(failures + u32::from(!busy.is_zero()));
                    let pause = backoff.next().max(busy * failures);
                    self.hand_over(Err(error)).await;
                    sleep(pause).await;
                }
            }
        }
    }

    async fn build(&mut self) -> Result<TrackedSet, Error> {
        if self.may_resume {
            let resumed = snapshot::resume(&self.shared, &mut *self.subscription).await?;
            self.may_resume = false;
            if let Some(filter) = resumed {
                return Ok(filter);
            }
        }
        let mut filter = self.scan().await?;
        if filter.is_fuller_than(1.0, filter.filtered(), &self.shared.settings) {
            // A source that can't count its keys in advance has counted them now.
            drop(filter);
            filter = self.scan().await?;
        }
        // Catching up here keeps the follower's first poll short, so that no request waits for it.
        self.subscription.demand().ask_urgently();
        match filter.apply_next_poll(&mut *self.subscription, &self.shared.format).await {
            // The follower is going to find the same, and report it as the gate's state.
            Ok(Err(lost)) if lost.may_recur() && !self.has_filter() => Ok(filter),
            Ok(Err(lost)) => Err(Error::unavailable(format!("during the build, {lost}"))),
            // The scan is still good, and the follower will poll again.
            Ok(Ok(_)) | Err(_) => Ok(filter),
        }
    }

    fn has_filter(&self) -> bool {
        self.shared.freshness.latest().view.followed().is_some()
    }

    async fn scan(&mut self) -> Result<TrackedSet, Error> {
        let wait_log = Throttle::default();
        let scan = loop {
            // Whoever has asked so far is served by this scan.
            self.shared.rebuild_requested.notified().now_or_never();
            if let Some(scan) = self.scanner.begin().await? {
                break scan;
            }
            if wait_log.allows() {
                let guard = self.controls.name();
                tracing::info!(guard, "a build waits for other replicas' scans");
            }
        };
        self.scan_began = Some(Instant::now());
        let Shared { settings, format, .. } = &*self.shared;
        let no_memory = |error: SizeError| Error::wrapping(ErrorKind::Unavailable, "", error);
        let mut builder =
            SetBuilder::new(settings, format.kinds, scan.expected()).map_err(no_memory)?;
        let mut folded = Ok(());
        let mut filled = Ok(());
        let on_key = |key: &[u8]| {
            if folded.is_ok() && filled.is_ok() {
                folded = format.with_scanned(key, |key| filled = builder.push(key));
            }
        };
        let (cursor, keys) = scan.read(on_key).await?;
        folded.map_err(|_| Error::setup(Loss::Fold.to_string()))?;
        let set = filled.and_then(|()| builder.finish()).map_err(no_memory)?;
        let history = History { cursor, keys, deleted: 0, built_at: SystemTime::now() };
        Ok(TrackedSet { set: Arc::new(set), history, from_snapshot: false })
    }

    async fn hand_over(&mut self, built: BuildResult) {
        // The follower is gone only when this task is being ended too.
        self.to_follower.send(built).await.ok();
        self.shared.freshness.wake_follower();
    }
}
