//! A diagnosis: the inspection, the log's health, and a trial of all that a replica does.

use std::time::Duration;

use super::{Scanner, Schedule, TableHandle, in_time};
use crate::{Error, KeyKinds, source::driver::*};

const DEADLINE: Duration = Duration::from_secs(10);
/// Each attempt waits a few seconds for a slot.
const SCAN_ATTEMPTS: usize = 4;

impl TableHandle {
    pub(crate) async fn inspect(&self) -> Result<(Findings, Option<KeyKinds>), Error> {
        in_time(DEADLINE, self.access.inspect(self.description.needs)).await
    }

    /// What the key's columns hold, if a gate can follow them.
    pub(crate) async fn key_kinds(&self) -> Result<KeyKinds, Error> {
        let (findings, kinds) = in_time(DEADLINE, self.access.inspect(Needs::Keys)).await?;
        findings.unless_faulty(kinds)
    }

    pub(crate) async fn diagnose(&self) -> Result<Vec<Fault>, Error> {
        let (Findings { mut faults, .. }, kinds) = self.inspect().await?;
        let trials = async {
            faults.extend(in_time(DEADLINE, self.access.diagnose_log()).await?);
            match kinds {
                Some(kinds) if faults.is_empty() => self.build_and_poll(kinds).await,
                _ => Ok(()),
            }
        };
        // After a fault, a trial's error would only say the same less clearly.
        if let (Err(error), []) = (trials.await, &faults[..]) {
            let fix = match error.is_setup() {
                true => "grant what it lacks, or run the output of `bloom-guard sql` again",
                false => "look for long transactions and DDL on the server, and try again",
            };
            faults.push(Fault::new(format!("a replica would fail here, since {error}"), fix));
        }
        Ok(faults)
    }

    async fn build_and_poll(&self, kinds: KeyKinds) -> Result<(), Error> {
        let subscribe =
            |needs| self.access.clone().subscribe(Interest { kinds, needs }, Schedule::default());
        let gate = subscribe(Needs::Keys);
        let mut cache = subscribe(self.description.needs);
        let scanned = self.scan(kinds).await?;
        let (head, _) = cache.head().await?;
        for (mut subscription, cursor) in [(gate, scanned), (cache, head)] {
            let polled = subscription.next(&cursor, u32::MAX.into(), &mut |_, _| {}).await?;
            polled.map_err(|loss| Error::unavailable(format!("during its build, {loss}")))?;
        }
        Ok(())
    }

    async fn scan(&self, kinds: KeyKinds) -> Result<Cursor, Error> {
        let mut scanner = Scanner::new(self.clone(), kinds);
        for _ in 0..SCAN_ATTEMPTS {
            if let Some(scan) = scanner.begin().await? {
                return Ok(scan.read(|_| {}).await?.0);
            }
        }
        Err(Error::unavailable("other replicas' scans have taken every slot"))
    }
}
