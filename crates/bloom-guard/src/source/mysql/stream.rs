//! Reads the binlog as a replica does, and keeps count of its place. It holds only the events that
//! may concern a guard, one at a time.

use std::{collections::HashMap, sync::Arc};

use super::{
    address::Address,
    event::{Event, HEADER_BYTES, Header, Kind},
    head::{BinlogPosition, Head, instance_sql},
    login,
    rows::TableMap,
    session::Flavor,
    statement::Statement,
    wire::{ERROR, OK, StreamError, Wire, little_endian},
};
use crate::{Error, source::driver::*};

/// The server notices that a reader has gone only when it sends something. MariaDB ends the stream
/// at an XA transaction unless the reader says that it knows its events.
const AS_A_READER: &str = "SET autocommit = 1, sql_select_limit = 10, sql_big_selects = 1,
    @mariadb_slave_capability = 4,
    @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000,
    @master_binlog_checksum = @@global.binlog_checksum, @source_binlog_checksum = @@global.binlog_checksum";
const COM_BINLOG_DUMP: u8 = 0x12;
/// An event holds at least one whole row. A larger one is skipped, at the price of a rebuild.
const MAX_EVENT_BYTES: usize = 16 << 20;
const CHECKSUM_BYTES: usize = 4;
/// An event of rows begins with its table's number, and with flags.
const TABLE_ID_BYTES: usize = 6;
const ENDS_STATEMENT: u8 = 1;

/// Where a stream ends.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// It waits for more. Once it is dropped, it keeps a connection of the server's for seconds.
    Endless = 0,
    /// Where the binlog ends when the server gets there.
    ToTheEnd = 1,
}

pub(super) struct Stream {
    wire: Wire,
    /// Every event before it has been returned.
    pub place: BinlogPosition,
    /// True if this file's events end in a checksum. `None` until the file has said.
    has_checksums: Option<bool>,
    /// The tables of the statement that is being read, by number. `None` for one that nobody follows.
    tables: HashMap<u64, Option<Arc<TableMap>>>,
    slice: TimeSlice,
}

impl Stream {
    pub(super) async fn open(
        address: &Address,
        flavor: Flavor,
        head: &Head,
        place: BinlogPosition,
        reach: Reach,
    ) -> Result<Self, StreamError> {
        // The request has no room for a place past 4 GiB.
        let offset = u32::try_from(place.offset).map_err(|_| StreamError::PositionIsGone)?;
        let mut wire = login::open(address).await?;
        wire.query(AS_A_READER).await?;
        if wire.query(&instance_sql(flavor)).await?.as_deref() != Some(head.run.as_bytes()) {
            return Err(StreamError::Other(Error::unavailable(
                "two connections have reached different servers. If that lasts, let the URL lead straight to the primary",
            )));
        }

        // Two readers with one id would evict each other.
        let id = rand::random_range(1 << 24..u32::MAX).to_le_bytes();
        let flags = (reach as u16).to_le_bytes();
        let file = head.file_name(place);
        let request = [&offset.to_le_bytes()[..], &flags, &id, file.as_bytes()].concat();
        wire.command(COM_BINLOG_DUMP, &request).await?;
        // The first event only repeats the request. It shows that the role may read the binlog.
        wire.receive().await?;
        Ok(Self {
            wire,
            place,
            has_checksums: None,
            tables: HashMap::new(),
            slice: TimeSlice::begin(),
        })
    }

    /// The next event, and the place before it. `is_followed` is asked of a table's database and name.
    pub(super) async fn next(
        &mut self,
        is_followed: impl Fn(&str, &str) -> bool,
        progress: &Progress,
    ) -> Result<(BinlogPosition, Event), StreamError> {
        let before = self.place;
        let mut bytes = Vec::new();
        self.wire.begin(&mut bytes, 1 + HEADER_BYTES).await?;
        let ended = || Error::unavailable("the server ended the binlog's stream");
        let header = bytes.strip_prefix(&[OK]).and_then(Header::parse).ok_or_else(ended)?;
        let event = self.read_body(header, is_followed).await?;
        while self.wire.skip_some().await? {
            // A heartbeat is no progress, since it comes while nothing is read.
            if header.kind != Kind::Heartbeat {
                progress.note();
            }
            self.slice.after_batch().await;
        }
        if !matches!(header.kind, Kind::Rotation | Kind::Heartbeat) && header.end != 0 {
            // An event says where it ends in only 32 bits. One from the file's start may come again.
            let length = header.end.wrapping_sub(self.place.offset as u32) as i32;
            self.place.offset += u64::try_from(length).unwrap_or(0);
            progress.note();
        }
        self.slice.after_batch().await;
        Ok((before, event))
    }

    /// Takes the heartbeats that have come, so that they don't pile up, and any error behind them.
    pub(super) async fn drain(&mut self) -> Result<(), StreamError> {
        loop {
            match self.wire.peek()? {
                [ERROR, ..] => {}
                [OK, header @ ..]
                    if Header::parse(header).is_some_and(|h| h.kind == Kind::Heartbeat) => {}
                _ => return Ok(()),
            }
            self.wire.receive().await?;
        }
    }

    /// Reads as much of an event as is needed.
    async fn read_body(
        &mut self,
        header: Header,
        is_followed: impl Fn(&str, &str) -> bool,
    ) -> Result<Event, StreamError> {
        let checksum = if self.has_checksums == Some(true) { CHECKSUM_BYTES } else { 0 };
        let length = header.body_bytes.saturating_sub(checksum);
        let mut body = Vec::new();
        match header.kind {
            Kind::Bookkeeping | Kind::Heartbeat => return Ok(Event::Nothing),
            Kind::Unreadable(lost) => return Ok(Event::Unreadable(lost)),
            Kind::Rows(format) => {
                self.wire.read(&mut body, TABLE_ID_BYTES + 2).await?;
                let (id, flags) =
                    body.split_at_checked(TABLE_ID_BYTES).ok_or_else(StreamError::malformed)?;
                let table = self.tables.get(&little_endian(id)).cloned();
                if flags.first().is_some_and(|flags| flags & ENDS_STATEMENT != 0) {
                    self.tables.clear();
                }
                let Some(table) = table else { return Ok(Event::Unreadable(Loss::Unreadable)) };
                let Some(table) = table else { return Ok(Event::Nothing) };
                if length > MAX_EVENT_BYTES {
                    return Ok(Event::Rows(table, Err(Loss::TooLarge)));
                }
                let mut rows = Vec::new();
                self.wire.read(&mut rows, length.saturating_sub(body.len())).await?;
                return Ok(Event::Rows(
                    table,
                    format.map(|format| (format, rows)).ok_or(Loss::Unreadable),
                ));
            }
            _ if length > MAX_EVENT_BYTES => return Ok(Event::Unreadable(Loss::TooLarge)),
            Kind::Format => self.wire.read(&mut body, header.body_bytes).await?,
            Kind::Rotation | Kind::TableMap | Kind::Statement => {
                self.wire.read(&mut body, length).await?
            }
        }
        let understood = match header.kind {
            Kind::Statement => {
                let statement = Statement::parse(&body).map(Event::Statement);
                return Ok(statement.unwrap_or(Event::Unreadable(Loss::Unreadable)));
            }
            Kind::Format => {
                self.has_checksums = body.iter().rev().nth(CHECKSUM_BYTES).map(|kind| *kind == 1);
                self.has_checksums.is_some()
            }
            Kind::Rotation => rotation(&body).map(|place| self.place = place).is_some(),
            _ => body.split_at_checked(TABLE_ID_BYTES).is_some_and(|(id, rest)| {
                let table = TableMap::parse(rest, is_followed);
                table
                    .map(|table| self.tables.insert(little_endian(id), table.map(Arc::new)))
                    .is_some()
            }),
        };
        if understood { Ok(Event::Nothing) } else { Err(StreamError::malformed()) }
    }
}

fn rotation(body: &[u8]) -> Option<BinlogPosition> {
    let (offset, file_name) = body.split_at_checked(8)?;
    Some(BinlogPosition::new(str::from_utf8(file_name).ok()?, little_endian(offset))?.1)
}
