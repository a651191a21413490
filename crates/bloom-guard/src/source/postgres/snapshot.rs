//! Postgres's `pg_snapshot`, which is a cursor's bookmark.

use crate::{Error, source::driver::*};

/// It reads `xmin:xmax:running,…`. The transactions below `xmax` that are not running have ended.
pub(super) struct Snapshot {
    pub xmax: u64,
    running: u64,
}

impl Snapshot {
    /// `None` for all that Postgres would refuse. A cursor from a cache may hold anything, and must
    /// not fail a poll that others share.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let id = |id: &str| id.parse::<u64>().ok().filter(|id| *id as u32 != 0);
        let (xmin, rest) = text.split_once(':')?;
        let (xmax, running) = rest.split_once(':')?;
        let xmin = id(xmin)?;
        let xmax = id(xmax)?;
        let running: Vec<u64> = running.split_terminator(',').map(id).collect::<Option<_>>()?;
        let is_valid = xmin <= xmax
            && running.is_sorted_by(|a, b| a < b)
            && running.iter().all(|id| (xmin..xmax).contains(id));
        is_valid.then_some(Self { xmax, running: running.len() as u64 })
    }
}

/// The count of ended transactions only grows, so it puts cursors in order.
pub(super) fn cursor(snapshot: &str, epoch: &str, fingerprint: &str) -> Result<Cursor, Error> {
    let parsed = Snapshot::parse(snapshot);
    let Snapshot { xmax, running } =
        parsed.ok_or_else(|| Error::unavailable("the snapshot is malformed"))?;
    Ok(Cursor {
        epoch: epoch.into(),
        fingerprint: fingerprint.into(),
        sequence: xmax - running,
        bookmark: snapshot.into(),
        lineage: None,
    })
}

pub(super) fn moved(since: &Cursor, snapshot: &str) -> Result<Cursor, Error> {
    Ok(Cursor { lineage: since.lineage, ..cursor(snapshot, &since.epoch, &since.fingerprint)? })
}
