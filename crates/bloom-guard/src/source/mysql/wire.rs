//! MySQL's packets. A payload is read piece by piece, so that one of any size can be skipped.
//!
//! sqlx can't ask for the binlog, and the drivers that can hold each event in memory whole.

use std::io;

use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::{Error, source::driver::sql::OVER_A_QUOTA};

/// A packet of this length is followed by more of the same payload.
const FULL_PACKET: usize = 0xff_ffff;
const BUFFER_BYTES: usize = 64 << 10;
const NO_SUCH_PLACE: u16 = 1236;
const COM_QUERY: u8 = 3;
pub(super) const OK: u8 = 0;
pub(super) const END: u8 = 0xfe;
pub(super) const ERROR: u8 = 0xff;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

pub(super) struct Wire {
    socket: BufReader<Box<dyn Socket>>,
    sequence: u8,
    /// What is unread of the current packet, and whether its payload goes on in another.
    left: usize,
    goes_on: bool,
}

pub(super) enum StreamError {
    /// The binlog was purged or reset.
    PositionIsGone,
    Other(Error),
}

impl Wire {
    pub(super) fn new(socket: impl Socket + 'static) -> Self {
        let socket = BufReader::with_capacity(BUFFER_BYTES, Box::new(socket) as Box<dyn Socket>);
        Self { socket, sequence: 0, left: 0, goes_on: false }
    }

    /// Goes on over a socket that is made from this one.
    pub(super) async fn upgrade<S: Socket + 'static, F: Future<Output = Result<S, StreamError>>>(
        self,
        wrap: impl FnOnce(Box<dyn Socket>) -> F,
    ) -> Result<Self, StreamError> {
        Ok(Self { sequence: self.sequence, ..Self::new(wrap(self.socket.into_inner()).await?) })
    }

    pub(super) async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        let [a, b, c, _] = (payload.len() as u32).to_le_bytes();
        self.socket.write_all(&[&[a, b, c, self.sequence], payload].concat()).await?;
        self.sequence = self.sequence.wrapping_add(1);
        self.socket.flush().await
    }

    pub(super) async fn command(&mut self, command: u8, arguments: &[u8]) -> io::Result<()> {
        self.sequence = 0;
        self.send(&[&[command], arguments].concat()).await
    }

    /// Runs a statement, and returns the first value of its last row.
    pub(super) async fn query(&mut self, sql: &str) -> Result<Option<Vec<u8>>, StreamError> {
        self.command(COM_QUERY, sql.as_bytes()).await?;
        if self.receive().await?.first() == Some(&OK) {
            return Ok(None);
        }
        // The columns' descriptions come first, and then the rows. Each list has an end.
        let mut last = Vec::new();
        let mut ends = 0;
        while ends < 2 {
            match self.receive().await? {
                payload if payload.first() == Some(&END) => ends += 1,
                row if ends == 1 => last = row,
                _ => {}
            }
        }
        Ok(counted(&mut &last[..]).map(Into::into))
    }

    /// A payload that is known to be small.
    pub(super) async fn receive(&mut self) -> Result<Vec<u8>, StreamError> {
        let mut payload = Vec::new();
        self.begin(&mut payload, BUFFER_BYTES).await?;
        while self.skip_some().await? {}
        Ok(payload)
    }

    /// Reads up to `length` bytes of the next payload. The server's error is an error.
    pub(super) async fn begin(
        &mut self,
        into: &mut Vec<u8>,
        length: usize,
    ) -> Result<(), StreamError> {
        self.goes_on = true;
        self.read(into, length).await?;
        if into.first() != Some(&ERROR) {
            return Ok(());
        }
        self.read(into, BUFFER_BYTES).await?;
        Err(refusal(into))
    }

    /// Appends up to `length` more bytes of the payload.
    pub(super) async fn read(&mut self, into: &mut Vec<u8>, mut length: usize) -> io::Result<()> {
        while length > 0 && self.has_more().await? {
            let start = into.len();
            let now = length.min(self.left);
            into.resize(start + now, 0);
            self.socket.read_exact(&mut into[start..]).await?;
            self.left -= now;
            length -= now;
        }
        Ok(())
    }

    /// Drops as much of the payload as has come. `false` once there is none left.
    pub(super) async fn skip_some(&mut self) -> io::Result<bool> {
        if !self.has_more().await? {
            return Ok(false);
        }
        let now = self.socket.fill_buf().await?.len().min(self.left);
        self.socket.consume(now);
        self.left -= now;
        if now == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(true) }
    }

    /// Between payloads: what has come of the next, without waiting.
    pub(super) fn peek(&mut self) -> io::Result<&[u8]> {
        let come = self.socket.fill_buf().now_or_never().transpose()?;
        Ok(come.and_then(|bytes| bytes.get(4..)).unwrap_or_default())
    }

    async fn has_more(&mut self) -> io::Result<bool> {
        if self.left == 0 && self.goes_on {
            let header = self.socket.read_u32_le().await?;
            self.left = header as usize & FULL_PACKET;
            self.goes_on = self.left == FULL_PACKET;
            self.sequence = ((header >> 24) as u8).wrapping_add(1);
        }
        Ok(self.left > 0)
    }
}

pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// Takes a number of this many bytes off the front.
pub(super) fn number(bytes: &mut &[u8], width: usize) -> Option<u64> {
    bytes.split_off(..width).map(little_endian)
}

/// Takes a number whose first byte says how wide it is.
pub(super) fn packed(bytes: &mut &[u8]) -> Option<usize> {
    let wide = match *bytes.split_off_first()? {
        small @ ..=250 => small.into(),
        252 => number(bytes, 2)?,
        253 => number(bytes, 3)?,
        254 => number(bytes, 8)?,
        _ => return None,
    };
    wide.try_into().ok()
}

/// Bytes that follow their count.
pub(super) fn counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = packed(bytes)?;
    bytes.split_off(..length)
}

/// Bytes that a NUL ends.
pub(super) fn terminated<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = bytes.iter().position(|byte| *byte == 0)?;
    bytes.split_off(..=length).map(|text| &text[..length])
}

fn refusal(payload: &[u8]) -> StreamError {
    let code = payload.get(1..3).map_or(0, little_endian) as u16;
    let text = String::from_utf8_lossy(payload.get(3..).unwrap_or_default());
    let with_state = text.strip_prefix('#').and_then(|text| text.split_at_checked(5));
    let (state, message) = with_state.unwrap_or(("", &text));
    let is_for_good = ["28", "42"].iter().any(|class| state.starts_with(class));
    StreamError::Other(match code {
        NO_SUCH_PLACE => return StreamError::PositionIsGone,
        _ if is_for_good && !OVER_A_QUOTA.contains(&code) => {
            Error::setup(format!("the binlog can't be read: {message}"))
        }
        _ => Error::unavailable(format!("the binlog's stream failed: {message}")),
    })
}

impl StreamError {
    pub(super) fn malformed() -> Self {
        Self::Other(Error::unavailable("the server sent something that is not understood here"))
    }
}

impl From<io::Error> for StreamError {
    fn from(error: io::Error) -> Self {
        let described = Error::from_network(format!("the binlog's stream failed: {error}"));
        Self::Other(described.caused_by(error))
    }
}

impl From<Error> for StreamError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<StreamError> for Error {
    fn from(broken: StreamError) -> Self {
        match broken {
            StreamError::PositionIsGone => Self::unavailable("the binlog was purged or reset"),
            StreamError::Other(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_payload_of_any_length_is_skipped_whole() {
        for length in [0, 1, FULL_PACKET - 1, FULL_PACKET, FULL_PACKET + 1] {
            let mut bytes = Vec::new();
            for start in (0..=length).step_by(FULL_PACKET) {
                let packet = FULL_PACKET.min(length - start);
                bytes.extend((packet as u32).to_le_bytes());
                bytes.resize(bytes.len() + packet, 7);
            }
            bytes.extend(b"\x04\0\0\0next");
            let mut wire = Wire::new(io::Cursor::new(bytes));
            assert_eq!(wire.receive().await.ok().unwrap().len(), length.min(BUFFER_BYTES));
            assert_eq!(wire.receive().await.ok().unwrap(), b"next");
        }
    }
}
