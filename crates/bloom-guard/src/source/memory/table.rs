//! A table in memory, for the user's tests.

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, Mutex},
};

use futures_util::{future::BoxFuture, stream};

use crate::{
    BestEffortFeed, Loader, RowKey, Source,
    key::{KeyFormat, spell},
    loader::{Load, Row},
    source::{Op, TableHandle, ToHandle},
    sync::lock,
};

/// A table in memory, to test a guarded router with no server. It is both a gate's source and a
/// read-through's loader, and clones share their rows. It suits a few thousand of them.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, MemoryCache, MemoryTable};
///
/// let table = MemoryTable::<i64, String>::new("products");
/// let gate = Gate::builder(table.clone()).start().await?;
/// let products = gate.read_through(MemoryCache::new(1 << 20), table.clone()).start().await?;
///
/// table.insert(7, "Kettle".into());
/// assert!(products.get(&7).await?.is_some() && products.get(&8).await?.is_none());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryTable<K, V = ()> {
    rows: Arc<Mutex<Vec<(K, V)>>>,
    feed: BestEffortFeed<K>,
}

impl<K: RowKey, V: Clone + Send + Sync + 'static> MemoryTable<K, V> {
    /// An empty table. Its name is the guard's.
    pub fn new(name: &str) -> Self {
        let rows = Arc::<Mutex<Vec<(K, V)>>>::default();
        let scanned = rows.clone();
        let mut feed = BestEffortFeed::new(name, move || {
            let keys: Vec<_> = lock(&scanned).iter().map(|(key, _)| Ok(key.clone())).collect();
            stream::iter::<Vec<Result<K, Infallible>>>(keys)
        });
        feed.logs_updates = true;
        Self { rows, feed }
    }

    /// Holds keys equal that differ only in case.
    #[must_use]
    pub fn ignore_case(mut self) -> Self {
        self.feed.fold.ignores_case = true;
        self
    }

    /// Holds keys equal for which `fold` gives the same text, after `ignore_case` if that is set.
    #[must_use]
    pub fn fold(
        mut self,
        name: &str,
        fold: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.feed.fold.set_own(name, fold);
        self
    }

    /// Adds a row, or replaces it. A cached value follows as it would a database's: within an idle
    /// poll, or at [`catch_up`](crate::ReadThrough::catch_up).
    pub fn insert(&self, key: K, value: V) {
        self.write(&key.clone(), Some((key, value)));
    }

    /// Deletes a row, if it is there.
    pub fn remove(&self, key: &K) {
        self.write(key, None);
    }

    fn write(&self, key: &K, row: Option<(K, V)>) {
        let mut rows = lock(&self.rows);
        let folded = self.folded(key);
        let replaced = rows.extract_if(.., |(other, _)| self.folded(other) == folded).count();
        let op = match &row {
            Some(_) if replaced == 0 => Op::Insert,
            Some(_) => Op::Update,
            None => Op::Delete,
        };
        rows.extend(row);
        self.feed.log(op, key);
    }

    fn folded(&self, key: &K) -> String {
        let format = KeyFormat { kinds: key.kinds(), fold: self.feed.fold.clone() };
        format.folded(&spell(key)).into_owned()
    }
}

impl<K, V> fmt::Debug for MemoryTable<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryTable").field("rows", &lock(&self.rows).len()).finish_non_exhaustive()
    }
}

impl<K: RowKey, V: Send + 'static> Source<K> for MemoryTable<K, V> {}

impl<K: RowKey, V: Send + 'static> ToHandle for MemoryTable<K, V> {
    fn to_handle(&self) -> TableHandle {
        self.feed.to_handle()
    }
}

impl<K: RowKey, V: Clone + Send + Sync + 'static> Loader<K, V> for MemoryTable<K, V> {}

impl<K: RowKey, V: Clone + Send + Sync + 'static> Load<K, V> for MemoryTable<K, V> {
    fn may_lag(&self) -> bool {
        false
    }

    fn load(&self, key: K) -> BoxFuture<'_, Row<V>> {
        let rows = lock(&self.rows);
        let folded = self.folded(&key);
        let row = rows.iter().find(|(key, _)| self.folded(key) == folded);
        Box::pin(std::future::ready(Ok(row.map(|(_, value)| value.clone()))))
    }
}
