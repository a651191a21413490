//! One follower's view of a table's change log.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{
    change::{Interest, Lost, Op, Polled},
    cursor::Cursor,
    database::{CheckedOf, Connection, Database, Read, TableOf},
    handle::Running,
    pacing::{Demand, Schedule},
    poller::{Batch, PollRequest},
};
use crate::{Error, timing::Backoff};

const RECHECK: Duration = Duration::from_secs(60);

/// When a poll started. It holds every change that was logged by then.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PollTime {
    pub started: Instant,
    /// Whether it also made sure that no row has bypassed the log.
    pub is_verified: bool,
}

impl PollTime {
    fn verified(started: Instant) -> Self {
        Self { started, is_verified: true }
    }
}

pub(crate) type OnChange<'a> = &'a mut (dyn FnMut(Op, &str) + Send);

/// After an error, the next call first waits a while.
#[async_trait]
pub(crate) trait Subscription: Send {
    /// Where requests ask for this subscription's next poll.
    fn demand(&self) -> &Arc<Demand>;

    /// Fails with a set-up error, or returns warnings, each with its fix.
    async fn check(&mut self) -> Result<Vec<String>, Error>;

    /// See [`Connection::origin`]. It is known once a call has given a cursor.
    fn origin(&self) -> Option<String>;

    /// A cursor for this moment.
    async fn head(&mut self) -> Result<(Cursor, PollTime), Error>;

    /// Waits for the next poll, and reports the changes after `since`, in any order. That poll
    /// comes at once, and verifies, unless `since` is where the last call ended.
    async fn next(
        &mut self,
        since: &Cursor,
        limit: u64,
        on_change: OnChange<'_>,
    ) -> Result<(Polled, PollTime), Error>;
}

impl dyn Subscription {
    /// Fails if the set-up can never work. Logs and returns its warnings, but for those `known`.
    pub(crate) async fn check_at_start(
        &mut self,
        guard: &str,
        known: &[String],
    ) -> Result<Vec<String>, Error> {
        let checked = self.check().await;
        let mut warnings = checked.or_else(|error| error.unless_outage().map(|()| Vec::new()))?;
        warnings.retain(|warning| !known.contains(warning));
        warnings.iter().for_each(|warning| tracing::warn!(guard, "{warning}"));
        Ok(warnings)
    }
}

pub(super) struct Subscribed<D: Database> {
    running: Arc<Running<D>>,
    table: Arc<TableOf<D>>,
    interest: Interest,
    schedule: Schedule,
    demand: Arc<Demand>,
    checked: Option<Arc<CheckedOf<D>>>,
    checked_at: Instant,
    /// Where the last call ended.
    at: Option<Cursor>,
    verified_at: Instant,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

impl<D: Database> Subscribed<D> {
    pub(super) fn new(
        running: Arc<Running<D>>,
        table: Arc<TableOf<D>>,
        interest: Interest,
        schedule: Schedule,
    ) -> Self {
        Self {
            demand: Arc::new(Demand::new(running.asked.clone())),
            running,
            table,
            interest,
            schedule,
            checked: None,
            checked_at: Instant::now(),
            at: None,
            verified_at: Instant::now(),
            retry_at: None,
            backoff: Backoff::new(Duration::from_millis(20), Duration::from_secs(1)),
        }
    }

    async fn read(
        &mut self,
        since: &Cursor,
        limit: u64,
        on_change: OnChange<'_>,
    ) -> Result<(Polled, PollTime), Error> {
        let table = self.checked().await?;
        match self.read_shared(table, since).await {
            // With time to itself, a source can read more, and look into what has changed.
            Ok(Batch { polled: Polled::Lost(lost), .. })
                if lost == Lost::Backlog || lost == Lost::Schema => {}
            Ok(Batch { changes, polled, started, is_verified }) => {
                changes.iter().for_each(|(op, key)| on_change(*op, key));
                return Ok((polled, PollTime { started, is_verified }));
            }
            // The cause may lie with another table of the same poll.
            Err(error) if error.is_setup() => self.checked = None,
            Err(error) => return Err(error),
        }
        let table = self.checked().await?;
        let mut connection = self.running.spares.borrow().await?;
        let read = Read {
            table: &*table,
            since,
            limit,
            #[cfg(any(test, feature = "postgres"))]
            verifies: true,
            #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
            is_shared: false,
        };
        let started = Instant::now();
        let mut polled = connection.poll(&[read], &mut |_, op, key| on_change(op, key)).await?;
        Ok((polled.pop().unwrap_or(Polled::Lost(Lost::Epoch)), PollTime::verified(started)))
    }

    async fn read_shared(
        &mut self,
        table: Arc<CheckedOf<D>>,
        since: &Cursor,
    ) -> Result<Batch, Error> {
        if self.at.as_ref() != Some(since) {
            self.demand.ask_urgently();
        }
        let (reply, batch) = oneshot::channel();
        let request = PollRequest {
            table,
            since: since.clone(),
            schedule: self.schedule,
            demand: self.demand.clone(),
            sent_at: Instant::now(),
            verify_after: self.verified_at + self.schedule.verify_every,
            reply,
        };
        self.running.requests.send(request).ok();
        batch.await.unwrap_or_else(|_| Err(Error::unavailable("the task that polls has ended")))
    }

    async fn checked(&mut self) -> Result<Arc<CheckedOf<D>>, Error> {
        let Some(checked) = self.checked.clone() else { return Ok(self.inspect().await?.0) };
        if D::Connection::may_improve(&checked) && self.checked_at.elapsed() >= RECHECK {
            return Ok(self.inspect().await.map_or(checked, |(better, _)| better));
        }
        Ok(checked)
    }

    async fn inspect(&mut self) -> Result<(Arc<CheckedOf<D>>, Vec<String>), Error> {
        self.checked_at = Instant::now();
        let mut connection = self.running.spares.borrow().await?;
        let (checked, warnings) = connection.check(&self.table, self.interest).await?;
        Ok((self.checked.insert(Arc::new(checked)).clone(), warnings))
    }

    async fn pause_after_error(&mut self) {
        if let Some(retry_at) = self.retry_at.take() {
            sleep_until(retry_at).await;
        }
    }

    fn note_success(&mut self, at: Option<&Cursor>, time: PollTime) {
        self.backoff.reset();
        self.at = at.cloned();
        if time.is_verified {
            self.verified_at = time.started;
        }
    }

    fn note_error(&mut self, error: &Error) {
        (self.at, self.retry_at) = (None, Some(Instant::now() + self.backoff.next()));
        self.checked.take_if(|_| error.is_setup());
    }
}

#[async_trait]
impl<D: Database> Subscription for Subscribed<D> {
    fn demand(&self) -> &Arc<Demand> {
        &self.demand
    }

    async fn check(&mut self) -> Result<Vec<String>, Error> {
        Ok(self.inspect().await?.1)
    }

    fn origin(&self) -> Option<String> {
        self.checked.as_deref().map(D::Connection::origin)
    }

    async fn head(&mut self) -> Result<(Cursor, PollTime), Error> {
        self.pause_after_error().await;
        let time = PollTime::verified(Instant::now());
        let head =
            async { self.running.spares.borrow().await?.head(&self.table, self.interest).await };
        let (checked, cursor) = head.await.inspect_err(|error| self.note_error(error))?;
        self.checked = Some(Arc::new(checked));
        self.note_success(Some(&cursor), time);
        Ok((cursor, time))
    }

    async fn next(
        &mut self,
        since: &Cursor,
        limit: u64,
        on_change: OnChange<'_>,
    ) -> Result<(Polled, PollTime), Error> {
        self.pause_after_error().await;
        let read = self.read(since, limit, on_change).await;
        let (polled, time) = read.inspect_err(|error| self.note_error(error))?;
        match &polled {
            Polled::UpTo(cursor) => self.note_success(Some(cursor), time),
            Polled::Lost(_) => {
                self.note_success(None, time);
                // What the check has learned of the set-up may be out of date too.
                self.checked = None;
            }
        }
        Ok((polled, time))
    }
}
