//! A source that the user feeds by hand. Its log is a ring in memory.

use std::{
    collections::VecDeque,
    fmt,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tokio::task::coop::consume_budget;

use super::{
    Backend, Change, Cursor, Lost, Needs, OnChange, OnKey, Polled, ScanStart, Session, Source,
};
use crate::{BoxError, Error, Key, KeyKind, key::Canonical, sync::lock};

type AllKeys<K> = dyn Fn() -> BoxStream<'static, Result<K, BoxError>> + Send + Sync;

/// Keys from any database or message queue, fed to a gate by hand.
///
/// **The promise is weaker than a table's.** The gate knows only what this process is told. A row
/// gets 404 from its commit until [`insert`](Self::insert) is called here, or, if that message is
/// lost, until the next scheduled rebuild.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{BestEffortFeed, Gate, Verdict};
/// use futures_util::stream;
///
/// let feed = BestEffortFeed::new("orders", || stream::iter([Ok::<i64, std::io::Error>(1), Ok(2)]));
/// let gate = Gate::builder(feed.clone()).start().await?;
/// gate.ready().await;
///
/// feed.insert(&3); // From your own write, or your queue consumer.
/// assert_eq!(gate.check(&3).await, Verdict::MaybePresent);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct BestEffortFeed<K> {
    name: Arc<str>,
    all_keys: Arc<AllKeys<K>>,
    ring: Arc<Mutex<Ring>>,
}

struct Ring {
    recent: VecDeque<Arc<str>>,
    capacity: usize,
    /// How many keys were ever inserted, which is the log's sequence number.
    inserted: u64,
    /// The last scan's count, plus the inserts since.
    expected_keys: u64,
}

impl Ring {
    fn head(&self) -> Cursor {
        Cursor { sequence: self.inserted, ..Cursor::default() }
    }
}

impl<K: Key> BestEffortFeed<K> {
    /// Each build calls `all_keys`. Its stream must hold every row committed before that call, and
    /// must yield an error rather than end early.
    pub fn new<S, E>(name: &str, all_keys: impl Fn() -> S + Send + Sync + 'static) -> Self
    where
        S: Stream<Item = Result<K, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let ring =
            Ring { recent: VecDeque::new(), capacity: 250_000, inserted: 0, expected_keys: 0 };
        Self {
            name: name.into(),
            all_keys: Arc::new(move || all_keys().map_err(Into::into).boxed()),
            ring: Arc::new(Mutex::new(ring)),
        }
    }

    /// How many recent inserts to remember. The default is 250,000. A build that is outrun by
    /// more inserts than this is done again.
    #[must_use]
    pub fn backlog(self, inserts: usize) -> Self {
        lock(&self.ring).capacity = inserts;
        self
    }

    /// Tells the gate of a key. Call it after the row's commit, so that no rebuild can miss it.
    pub fn insert(&self, key: &K) {
        let text = key.column().to_string().into();
        let mut ring = lock(&self.ring);
        ring.recent.push_back(text);
        if ring.recent.len() > ring.capacity {
            ring.recent.pop_front();
        }
        ring.inserted += 1;
        ring.expected_keys += 1;
    }
}

impl<K> fmt::Debug for BestEffortFeed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BestEffortFeed").field("name", &self.name).finish_non_exhaustive()
    }
}

impl<K: Key> Source<K> for BestEffortFeed<K> {}

#[async_trait]
impl<K: Key> Backend for BestEffortFeed<K> {
    fn name(&self) -> &str {
        &self.name
    }

    fn identity(&self) -> Option<String> {
        None
    }

    async fn connect(&self, _: KeyKind, needs: Needs) -> Result<Box<dyn Session>, Error> {
        match needs {
            Needs::Keys => Ok(Box::new(self.clone())),
            Needs::Rows => Err(Error::setup(
                "a `BestEffortFeed` hears of no updates, so it can't keep a cache right. \
                 Fix: use the gate alone",
            )),
        }
    }
}

#[async_trait]
impl<K: Key> Session for BestEffortFeed<K> {
    async fn head(&mut self) -> Result<Cursor, Error> {
        Ok(lock(&self.ring).head())
    }

    async fn poll(
        &mut self,
        since: &Cursor,
        _limit: u64,
        on_change: OnChange<'_>,
    ) -> Result<Polled, Error> {
        let ring = lock(&self.ring);
        let unseen = (ring.inserted - since.sequence) as usize;
        let Some(first) = ring.recent.len().checked_sub(unseen) else {
            return Ok(Polled::Lost(Lost::Backlog));
        };
        ring.recent.range(first..).for_each(|key| on_change(Change::Inserted(key)));
        Ok(Polled::UpTo(ring.head()))
    }

    async fn begin_scan(&mut self) -> Result<Option<ScanStart>, Error> {
        let ring = lock(&self.ring);
        Ok(Some(ScanStart { cursor: ring.head(), keys: ring.expected_keys }))
    }

    async fn scan(&mut self, on_key: OnKey<'_>) -> Result<(), Error> {
        let count_keys = async {
            let (mut keys, mut count) = ((self.all_keys)(), 0);
            while let Some(key) = keys.try_next().await? {
                on_key(key.column().canonical().as_ref());
                count += 1;
                consume_budget().await;
            }
            Ok::<_, BoxError>(count)
        };
        // A panic in the user's stream must not end the task that rebuilds.
        let count = (AssertUnwindSafe(count_keys).catch_unwind().await)
            .unwrap_or_else(|_| Err("it panicked".into()))
            .map_err(|cause| Error::unavailable(format!("the stream of keys failed: {cause}")))?;
        lock(&self.ring).expected_keys = count;
        Ok(())
    }

    async fn prune(&mut self) -> Result<Duration, Error> {
        Ok(Duration::from_secs(24 * 3600))
    }
}
