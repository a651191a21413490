//! What happens when the cache has no value: confirm a placeholder, wait for another replica's
//! load, or load and fill.

use std::{fmt::Display, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::Instrument;

use super::{Inner, flights::Landing};
use crate::{
    Error, ErrorKind, Key, Mode, Outcome,
    cache::{Claim, Confirmation, Lease, Seen, Slot},
    limit::{Permit, Share},
    timing::Backoff,
};

pub(super) struct Flight<K, V> {
    inner: Arc<Inner<K, V>>,
    key: K,
    text: String,
    share: Share,
    began: Instant,
    /// A guard that is not enforcing neither trusts placeholders nor leaves any.
    uses_placeholders: bool,
}

impl<K, V> Flight<K, V>
where
    K: Key,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    pub fn new(inner: Arc<Inner<K, V>>, key: K, share: Share) -> Self {
        let (text, began) = (key.column().to_string(), Instant::now());
        let uses_placeholders = inner.gate.core().mode() == Mode::Enforce;
        Self { inner, key, text, share, began, uses_placeholders }
    }

    pub async fn run(self, mut seen: Seen<V>) -> Result<Landing<V>, Error> {
        let cache = &self.inner.cache;
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(25));
        let mut read_at = self.began;
        while self.began.elapsed() <= cache.lifetimes.lease {
            match seen {
                Seen::Value(value) => {
                    let answer = (Some(Arc::new(value)), Outcome::Cache);
                    return Ok(Landing { answer, as_of: read_at });
                }
                Seen::Placeholder(slot) if self.uses_placeholders => {
                    match cache.confirm(&slot, self.began).await {
                        Confirmation::Absent => {
                            let answer = (None, Outcome::Placeholder);
                            return Ok(Landing { answer, as_of: self.began });
                        }
                        Confirmation::Outdated => {}
                        Confirmation::Unverifiable => {
                            return self.load_uncached(Share::Suspect).await;
                        }
                    }
                }
                Seen::Placeholder(slot) | Seen::Miss(slot) => {
                    if let Some(landing) = self.load_into(slot).await? {
                        return Ok(landing);
                    }
                }
                Seen::Leased => sleep(backoff.next()).await,
                Seen::Bypassed => break,
            }
            read_at = Instant::now();
            seen = cache.read(&self.text).await;
        }
        self.load_uncached(self.share).await
    }

    async fn load_uncached(&self, share: Share) -> Result<Landing<V>, Error> {
        let (permit, by) = self.admit(share).await?;
        self.load(permit, by).await
    }

    /// `None` if someone else got to the slot first.
    async fn load_into(&self, slot: Slot) -> Result<Option<Landing<V>>, Error> {
        // The permit comes first, so that a request which is shed writes nothing.
        let (permit, by) = self.admit(self.share).await?;
        match self.inner.cache.claim(&self.text, slot).await {
            Claim::Granted(lease) => self.store(lease, self.load(permit, by).await).await.map(Some),
            Claim::Failed => self.load(permit, by).await.map(Some),
            Claim::Contended => Ok(None),
        }
    }

    async fn store(
        &self,
        lease: Lease,
        loaded: Result<Landing<V>, Error>,
    ) -> Result<Landing<V>, Error> {
        let cache = &self.inner.cache;
        // A flood of suspects would fill the cache with placeholders that nobody asks for again.
        let keeps_absence = self.uses_placeholders && self.share == Share::Full;
        match loaded {
            Ok(mut landing) if landing.answer.0.is_some() || keeps_absence => {
                let filled_at = Instant::now();
                let row = landing.answer.0.as_deref();
                // If the lease stood, the value is as good as one read from the cache just now.
                if cache.fill(&self.text, lease, row).await && row.is_some() {
                    landing.as_of = filled_at;
                }
                Ok(landing)
            }
            unstored => {
                cache.release(&self.text, lease).await;
                unstored
            }
        }
    }

    async fn admit(&self, share: Share) -> Result<(Permit, Instant), Error> {
        let limit = &self.inner.gate.core().limit;
        let by = Instant::now() + limit.deadline;
        Ok((limit.admit(share, by).await?, by))
    }

    /// The query is a task that owns the permit. So a query that is given up on still counts until
    /// it ends, and a panic ends no more than that task.
    async fn load(&self, permit: Permit, by: Instant) -> Result<Landing<V>, Error> {
        let (inner, key, sent_at) = (self.inner.clone(), self.key.clone(), Instant::now());
        let deadline = inner.gate.core().limit.deadline;
        let timed_out = move |_| Error::timed_out("the loader", deadline);
        let query = async move {
            let (core, _permit) = (inner.gate.core(), permit);
            core.telemetry.lookups.add();
            let loaded = timeout(core.limit.abandon_after(), inner.loader.load(key)).await;
            core.telemetry.lookup_duration.record(sent_at.elapsed());
            loaded.map_err(timed_out)?.map_err(loader_failed)
        };
        let ended =
            timeout_at(by, tokio::spawn(query.in_current_span())).await.map_err(timed_out)?;
        let row = ended.map_err(loader_failed)??;
        Ok(Landing { answer: (row.map(Arc::new), Outcome::Database), as_of: sent_at })
    }
}

fn loader_failed(cause: impl Display) -> Error {
    Error::new(ErrorKind::Loader, format!("the loader failed: {cause}"))
}
