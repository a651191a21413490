//! What all connections to one server share.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
};

use tokio::sync::Mutex;

use super::{address::Address, collation::Collations, journal::Journal, settled::SettledCheck};

#[derive(Clone)]
pub(crate) struct MySql(Arc<Shared>);

pub(crate) struct Shared {
    pub(super) address: Address,
    /// Whether the user was seen to have the right to read the binlog.
    pub(super) has_streamed: AtomicBool,
    /// How often the shared stream has found its place gone. No follower may go on past that.
    pub(super) lost_places: AtomicU64,
    pub(super) collations: Collations,
    pub(super) settled: SettledCheck,
    /// It outlives a connection, so that all guards go on over the next one's stream.
    pub(super) journal: Mutex<Option<Journal>>,
}

impl MySql {
    pub(super) fn new(address: Address) -> Self {
        Self(Arc::new(Shared {
            address,
            has_streamed: false.into(),
            lost_places: 0.into(),
            collations: Collations::default(),
            settled: SettledCheck::new(),
            journal: Mutex::default(),
        }))
    }
}

impl Deref for MySql {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}
