//! What a gate says of itself: its status, and the metrics that follow it.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::shared::Shared;
use crate::{GateState, Status, controls::Controls};

pub(super) fn status(shared: &Shared, controls: &Controls) -> Status {
    let evidence = shared.freshness.latest();
    let view = &evidence.view;
    let telemetry = &controls.telemetry;
    let (gate, cause) = if evidence.is_overdue() {
        (GateState::Unreachable, Some("the change log is slow to answer".to_owned()))
    } else {
        (view.condition.state(), view.condition.cause())
    };
    Status {
        name: controls.name().to_owned(),
        mode: controls.mode(),
        ready: view.has_served,
        gate,
        cause,
        lag_seconds: evidence.age().map(|age| age.as_secs_f64()),
        filter: view.filter.as_ref().map(|filter| filter.status(&shared.settings)),
        observed_false_positive_rate: telemetry.observed_rate(),
        builds: view.builds,
        build_error: view.build_error.as_ref().map(ToString::to_string),
        restarts: shared.restarts.count() + shared.table.restarts.count(),
        cache: None,
        cache_cause: None,
        local_cache_bytes: None,
        local_hits: telemetry.local_hits.get(),
        requests: telemetry.requests(),
        lookups: telemetry.lookups.get(),
        shadow_would_reject: telemetry.would_reject.get(),
        shadow_disagreements: telemetry.disagreements.get(),
    }
}

pub(super) async fn keep_metrics_current(shared: Arc<Shared>, controls: Arc<Controls>) {
    let mut was_capped = false;
    loop {
        let status = status(&shared, &controls);
        controls.telemetry.report_gate(&status);

        let capped = status.filter.filter(|filter| filter.capped);
        if let Some(filter) = capped.as_ref().filter(|_| !was_capped) {
            tracing::warn!(
                guard = controls.name(),
                false_positive_rate = filter.estimated_false_positive_rate,
                "the filter is at `max_filter_bytes`, and lets more absent keys pass as it fills",
            );
        }
        was_capped = capped.is_some();

        if status.ready {
            sleep(Duration::from_secs(1)).await;
        } else {
            // Report the first filter as soon as it serves.
            let served = shared.freshness.until(|view| view.has_served);
            tokio::time::timeout(Duration::from_secs(1), served).await.ok();
        }
    }
}
