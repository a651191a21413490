//! A text file's lines, however it was saved, in bounded memory.

use std::io::{BufRead, BufReader, Read};

use anyhow::ensure;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::replay::BadLine;

pub(super) const MAX_LINE_BYTES: usize = 64 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

pub(super) struct Lines {
    reader: Box<dyn BufRead>,
    number: u64,
}

pub(super) struct Line {
    pub number: u64,
    /// Never blank.
    pub text: String,
    pub is_cut: bool,
}

impl Line {
    pub(super) fn is_comment(&self) -> bool {
        self.text.trim_start().starts_with('#')
    }

    pub(super) fn unreadable(&self, cause: &'static str) -> BadLine {
        BadLine { line: self.number, text: self.text.trim().chars().take(100).collect(), cause }
    }
}

impl Lines {
    pub(super) fn new(bytes: Box<dyn Read>) -> anyhow::Result<Self> {
        let mut bytes = BufReader::new(bytes);
        let unpacked: Box<dyn Read> = match bytes.fill_buf()?.starts_with(GZIP_MAGIC) {
            true => Box::new(MultiGzDecoder::new(bytes)),
            false => Box::new(bytes),
        };
        let text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unpacked);
        Ok(Self { reader: Box::new(BufReader::new(text)), number: 0 })
    }

    /// Skips blank lines.
    pub(super) fn next(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            let mut bytes = Vec::new();
            let len =
                (&mut self.reader).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut bytes)?;
            if len == 0 {
                return Ok(None);
            }
            self.number += 1;
            ensure!(
                self.number > 1 || bytes.ends_with(b"\n") || !bytes.trim_ascii().contains(&b'\r'),
                "its lines end with CR alone. Fix: save it with LF or CRLF"
            );
            let is_cut = len == MAX_LINE_BYTES && !bytes.ends_with(b"\n");
            if is_cut {
                self.reader.skip_until(b'\n')?;
            }
            let text = String::from_utf8_lossy(&bytes);
            // Files that were joined keep their byte-order marks.
            let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            if !text.trim().is_empty() {
                return Ok(Some(Line { number: self.number, text: text.into(), is_cut }));
            }
        }
    }
}
