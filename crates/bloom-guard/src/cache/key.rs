//! Where a key's entry is.

use crate::{
    KeyKind, RowKey,
    key::{KeyFormat, spell},
};

/// A longer key is gated and loaded, but not cached.
pub(super) const MAX_KEY_BYTES: usize = 1024;

/// All spellings of a key share one entry, so that one invalidation finds it. They may name
/// different rows, so it has a record for each.
#[derive(Clone)]
pub(crate) struct CacheKey {
    pub spelling: String,
    /// `None` if the fold changes nothing.
    folded: Option<String>,
    pub(super) has_fold: bool,
    is_fold_known: bool,
}

impl CacheKey {
    pub(crate) fn new(key: &impl RowKey, format: &KeyFormat) -> Self {
        let spelling = spell(key);
        let is_fold_known = format.fold.is_known();
        let folded = Some(format.folded(&spelling)).filter(|folded| *folded != spelling);
        let has_fold = !format.fold.is_none() && format.kinds.contains(&KeyKind::Text);
        Self { folded: folded.map(Into::into), spelling, has_fold, is_fold_known }
    }

    pub(crate) fn name(&self) -> &str {
        self.folded.as_ref().unwrap_or(&self.spelling)
    }

    pub(super) fn is_cacheable(&self) -> bool {
        self.is_fold_known && self.name().len() <= MAX_KEY_BYTES && !self.spelling.contains('\0')
    }
}
