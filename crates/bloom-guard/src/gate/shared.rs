//! What a gate's handles and tasks share.

use std::sync::Arc;

use tokio::sync::{Mutex, Notify};

use super::{settings::Settings, view::GateView};
use crate::{freshness::Freshness, key::KeyFormat, restarts::Restarts, source::TableHandle};

pub(super) struct Shared {
    pub table: TableHandle,
    pub format: KeyFormat,
    pub settings: Settings,
    pub freshness: Freshness<GateView>,
    pub rebuild_requested: Notify,
    pub restarts: Restarts,
    /// Held while the snapshot is read or written.
    pub disk: Arc<Mutex<()>>,
}
