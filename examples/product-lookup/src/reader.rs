use std::sync::Arc;

use crate::{baseline::CacheAside, guarded::Products};

/// Whatever answers reads.
#[derive(Clone)]
pub enum Reader {
    Guarded(Products),
    Baseline(Arc<CacheAside>),
}

impl Reader {
    /// The guard needs to be told nothing: it hears of every write from the database.
    pub async fn after_write(&self, id: i64) {
        if let Self::Baseline(baseline) = self {
            baseline.forget(id).await;
        }
    }

    pub fn lookups(&self) -> u64 {
        match self {
            Self::Guarded(products) => products.status().lookups(),
            Self::Baseline(baseline) => baseline.lookups(),
        }
    }
}
