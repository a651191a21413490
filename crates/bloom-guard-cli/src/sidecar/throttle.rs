//! Keeps what clients can cause from filling the log.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

pub(super) const WARNING_GAP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub(super) fn allows(&self, gap: Duration) -> bool {
        let Ok(mut last) = self.0.try_lock() else { return false };
        last.is_none_or(|last| last.elapsed() >= gap)
            .then(|| *last = Some(Instant::now()))
            .is_some()
    }
}
