//! The kinds of event in a binlog.

use std::sync::Arc;

use super::{
    rows::{RowsFormat, TableMap},
    statement::Statement,
    wire::number,
};
use crate::source::driver::*;

pub(super) const HEADER_BYTES: usize = 19;
/// A reader that does not know the event's kind may pass over it.
const IGNORABLE: u64 = 0x80;

/// An event, read as far as all guards need it.
pub(super) enum Event {
    Nothing,
    Statement(Statement),
    Rows(Arc<TableMap>, Result<(RowsFormat, Vec<u8>), Loss>),
    /// It may have changed any table.
    Unreadable(Loss),
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub kind: Kind,
    /// With its checksum, if it has one.
    pub body_bytes: usize,
    /// The low bits of its end's offset in the file, or 0.
    pub end: u32,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// It says nothing of rows.
    Bookkeeping,
    Heartbeat,
    /// A file begins with one, which says whether its events have checksums.
    Format,
    Rotation,
    Statement,
    /// It gives a table a number, for the rows that follow.
    TableMap,
    /// The format is `None` if they are compressed.
    Rows(Option<RowsFormat>),
    Unreadable(Loss),
}

impl Header {
    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        let [_time, code, _server, size, end, flags] =
            [4, 1, 4, 4, 4, 2].map(|width| number(&mut bytes, width));
        let kind = Kind::new(code? as u8, flags? & IGNORABLE != 0);
        Some(Self {
            kind,
            body_bytes: (size? as usize).checked_sub(HEADER_BYTES)?,
            end: end? as u32,
        })
    }
}

impl Kind {
    fn new(code: u8, is_ignorable: bool) -> Self {
        let rows = |first: u8, has_extra| {
            let op = [Op::Insert, Op::Update, Op::Delete][usize::from(code - first)];
            Self::Rows(Some(RowsFormat { op, has_extra, is_partial: false }))
        };
        match code {
            2 => Self::Statement,
            4 => Self::Rotation,
            15 => Self::Format,
            19 => Self::TableMap,
            23..=25 => rows(23, false),
            30..=32 => rows(30, true),
            39 => {
                Self::Rows(Some(RowsFormat { op: Op::Update, has_extra: true, is_partial: true }))
            }
            27 | 41 => Self::Heartbeat,
            // A server's stop, a statement's variables, commits, comments, and transactions' ids.
            3 | 5 | 13 | 14 | 16 | 28 | 29 | 33..=38 | 42 => Self::Bookkeeping,
            // MariaDB's comments, checkpoints, transactions' ids and start of encryption.
            160..=164 => Self::Bookkeeping,
            166..=171 => Self::Rows(None),
            // The parts of a LOAD DATA that is logged as text.
            9 | 11 | 17 | 18 => Self::Unreadable(Loss::Statement),
            // 40 is a compressed transaction, which may hold any table's rows.
            _ if is_ignorable && code != 40 => Self::Bookkeeping,
            _ => Self::Unreadable(Loss::Unreadable),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Aurora has written events of kind 100.
    #[test]
    fn an_unknown_event_is_passed_over_only_if_it_says_that_it_may_be() {
        let kind = |flags| {
            Header::parse(&[0, 0, 0, 0, 100, 1, 0, 0, 0, 30, 0, 0, 0, 9, 9, 0, 0, flags, 0])
        };
        assert_eq!(kind(0x80).unwrap().kind, Kind::Bookkeeping);
        assert_eq!(kind(0).unwrap().kind, Kind::Unreadable(Loss::Unreadable));
    }
}
