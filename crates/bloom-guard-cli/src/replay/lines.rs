//! A text file's lines, however it was saved, in bounded memory.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

const MAX_LINE_BYTES: u64 = 64 << 10;

pub(super) struct Lines {
    reader: BufReader<DecodeReaderBytes<File, Vec<u8>>>,
    pub path: PathBuf,
    number: u64,
}

pub(super) struct Line {
    pub number: u64,
    /// Trimmed, and never empty.
    pub text: String,
    /// False for a line that is too long, or is not text.
    pub is_intact: bool,
}

impl Line {
    /// The line as one id or path, which a spreadsheet may have quoted.
    pub fn as_word(&self) -> Option<&str> {
        let word = self.text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let word = word.unwrap_or(&self.text).trim();
        let is_word = !word.is_empty()
            && !word.contains(|c: char| c.is_whitespace() || c.is_control() || c == '"');
        (self.is_intact && is_word).then_some(word)
    }

    /// The line as one id, and not as JSON or a row of several columns.
    pub fn as_id(&self) -> Option<&str> {
        self.as_word().filter(|word| !word.contains([',', ';', '{']))
    }

    pub fn excerpt(&self) -> String {
        self.text.chars().take(100).collect()
    }
}

impl Lines {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file =
            File::open(path).with_context(|| format!("{} can't be opened", path.display()))?;
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Ok(Self { reader: BufReader::new(text), path: path.into(), number: 0 })
    }

    /// Skips blank lines and `#` comments.
    pub fn next(&mut self) -> anyhow::Result<Option<Line>> {
        self.read().with_context(|| format!("{} can't be read", self.path.display()))
    }

    fn read(&mut self) -> anyhow::Result<Option<Line>> {
        loop {
            let mut bytes = Vec::new();
            let len = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
            if len == 0 {
                return Ok(None);
            }
            self.number += 1;
            ensure!(
                self.number > 1 || bytes.ends_with(b"\n") || !bytes.trim_ascii().contains(&b'\r'),
                "its lines end with CR alone. Fix: save it with LF or CRLF"
            );
            let is_cut = len as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n");
            if is_cut {
                self.reader.skip_until(b'\n')?;
            }
            let text = String::from_utf8_lossy(&bytes);
            let text = text.trim();
            if !text.is_empty() && !text.starts_with('#') {
                let is_intact = !is_cut && !text.contains(char::REPLACEMENT_CHARACTER);
                return Ok(Some(Line { number: self.number, text: text.into(), is_intact }));
            }
        }
    }
}
