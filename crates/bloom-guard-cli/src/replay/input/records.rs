//! Lines split into cells, as in CSV or in the tables that psql and mysql print.

use std::{collections::VecDeque, sync::LazyLock};

use csv_core::{ReadRecordResult, ReaderBuilder};
use regex_lite::Regex;

use super::{
    layout,
    lines::{Line, Lines, MAX_LINE_BYTES},
    log,
};

/// How many of a file's first lines decide its layout.
pub(super) const SAMPLE: usize = 200;
const MAX_COLUMNS: usize = 1024;
const UNKNOWN_FORMAT: &str = "it is in a format that the replay does not know. Fix: give it a common, \
    combined, JSON or AWS load balancer log, or a list of paths or ids, as text or gzipped";

/// What psql and mysql print below a table, and Excel's note of its delimiter.
static FOOTER: LazyLock<Regex> =
    LazyLock::new(|| log::regex(r"^(\(\d+ \S+\)|\d+ rows? in set.*|sep=.)$"));

pub(super) struct Record {
    pub line: Line,
    /// Trimmed, and without the empty ones at the end.
    pub cells: Vec<String>,
    /// A line of dashes came before it.
    pub is_under_rule: bool,
}

pub(super) struct Records {
    lines: Lines,
    unread: VecDeque<Line>,
    csv: Option<csv_core::Reader>,
    /// mysql draws one at both ends of each line.
    has_border: bool,
    buffer: Vec<u8>,
    ends: Vec<usize>,
}

impl Records {
    pub(super) fn new(mut lines: Lines) -> anyhow::Result<Self> {
        let mut unread = VecDeque::new();
        while unread.len() < SAMPLE
            && let Some(line) = lines.next()?
        {
            unread.push_back(line);
        }
        Ok(Self {
            lines,
            unread,
            csv: None,
            has_border: false,
            buffer: vec![0; MAX_LINE_BYTES],
            ends: vec![0; MAX_COLUMNS],
        })
    }

    /// An error for a file that is neither a log that is known, nor a list, nor a table.
    pub(super) fn is_log(&self) -> anyhow::Result<bool> {
        let is_log = self.sample().any(|text| matches!(log::parse(text), Some(Ok(_))));
        let is_binary = |line: &Line| line.text.contains(|c: char| c.is_control() && c != '\t');
        let is_unknown = self.unread.front().is_some_and(is_binary)
            || self.unread.iter().any(|line| log::is_unknown_format(&line.text));
        anyhow::ensure!(is_log || !is_unknown, UNKNOWN_FORMAT);
        Ok(is_log)
    }

    fn sample(&self) -> impl Iterator<Item = &str> {
        self.unread.iter().filter(|line| !line.is_comment()).map(|line| &*line.text)
    }

    pub(super) fn has_columns(&self) -> bool {
        self.csv.is_some()
    }

    pub(super) fn find_delimiter(&mut self, is_column_given: bool) {
        let (drawn, texts): (Vec<_>, Vec<_>) =
            self.sample().partition(|text| is_rule(text) || is_footer(text));
        let delimiter = layout::delimiter(&texts, is_column_given || !drawn.is_empty());
        self.has_border = texts.iter().all(|text| text.starts_with('|'));
        // psql quotes nothing, so a quote there is the cell's own.
        let reader =
            |char: char| ReaderBuilder::new().delimiter(char as u8).quoting(char != '|').build();
        self.csv = delimiter.map(reader);
    }

    pub(super) fn next(&mut self) -> anyhow::Result<Option<Record>> {
        let mut is_under_rule = false;
        while let Some(line) = self.next_line()? {
            if line.is_comment() || is_rule(&line.text) || is_footer(&line.text) {
                is_under_rule = is_rule(&line.text);
                continue;
            }
            let mut cells = self.split(&line)?;
            while cells.pop_if(|cell| cell.is_empty()).is_some() {}
            if !cells.is_empty() || line.is_cut {
                return Ok(Some(Record { line, cells, is_under_rule }));
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> anyhow::Result<Option<Line>> {
        self.unread.pop_front().map_or_else(|| self.lines.next(), |line| Ok(Some(line)))
    }

    /// A quoted cell may go on in the next lines.
    fn split(&mut self, line: &Line) -> anyhow::Result<Vec<String>> {
        let mut text = match &self.csv {
            None => return Ok(vec![tidy(&line.text)]),
            Some(_) if self.has_border => {
                line.text.strip_prefix('|').unwrap_or(&line.text).to_owned()
            }
            Some(_) => line.text.clone(),
        };
        let mut written = 0;
        let mut count = 0;
        while let Some(csv) = &mut self.csv {
            text.push('\n');
            let (result, _, bytes, cells) = csv.read_record(
                text.as_bytes(),
                &mut self.buffer[written..],
                &mut self.ends[count..],
            );
            (written, count) = (written + bytes, count + cells);
            match result {
                ReadRecordResult::Record => break,
                ReadRecordResult::InputEmpty => match self.next_line()? {
                    Some(next) => text = next.text,
                    None => anyhow::bail!("line {} has a quote that is never closed", line.number),
                },
                _ => anyhow::bail!(
                    "the row on line {} is longer than 64 KiB, or has a quote that is never closed",
                    line.number
                ),
            }
        }
        let ends = &self.ends[..count];
        let cell = |(&start, &end): (&usize, &usize)| {
            tidy(&String::from_utf8_lossy(&self.buffer[start..end]))
        };
        Ok([0].iter().chain(ends).zip(ends).map(cell).collect())
    }
}

/// Takes off spaces, and the quotes that a spreadsheet may have added.
fn tidy(cell: &str) -> String {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell).trim().into()
}

fn is_rule(text: &str) -> bool {
    text.contains("--") && text.chars().all(|c| "-+|: ".contains(c))
}

fn is_footer(text: &str) -> bool {
    text.contains([' ', '=']) && FOOTER.is_match(text.trim())
}
