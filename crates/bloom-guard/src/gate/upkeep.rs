//! A gate's periodic chores.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{Core, snapshot};
use crate::{source::Needs, timing::jitter};

pub(super) async fn prune_log(core: Arc<Core>) {
    /// Keeps pruning out of the way of a start from a snapshot.
    const FIRST_PAUSE: Duration = Duration::from_millis(500);
    const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
    const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(60);

    sleep(FIRST_PAUSE).await;
    let mut link = core.link(Needs::Keys);
    loop {
        let pause = link.prune().await.unwrap_or_else(|cause| {
            tracing::warn!(guard = core.name(), %cause, "the change log was not pruned");
            PAUSE_AFTER_FAILURE
        });
        if pause > Duration::from_secs(1) {
            link.disconnect();
        }
        sleep(jitter(pause.max(SHORTEST_PAUSE))).await;
    }
}

pub(super) async fn save_snapshots(core: Arc<Core>) {
    loop {
        sleep(jitter(core.settings.snapshot_every)).await;
        snapshot::save(&core).await;
    }
}

pub(super) async fn report_metrics(core: Arc<Core>) {
    let mut was_capped = false;
    loop {
        let status = core.status();
        core.telemetry.report_gate(&status);

        let capped = status.filter.filter(|filter| filter.capped);
        if let Some(filter) = capped.as_ref().filter(|_| !was_capped) {
            tracing::warn!(
                guard = core.name(),
                false_positive_rate = filter.estimated_false_positive_rate,
                "the filter is at `max_filter_bytes`, and lets more absent keys pass as it fills",
            );
        }
        was_capped = capped.is_some();

        if status.ready {
            sleep(Duration::from_secs(1)).await;
        } else {
            // Report the first filter as soon as it serves.
            let served = core.freshness.until(|view| view.has_served);
            tokio::time::timeout(Duration::from_secs(1), served).await.ok();
        }
    }
}
