//! A file's rows, each as a request or an id.

use std::collections::VecDeque;

use anyhow::Context;

use super::{
    Flag, Input,
    layout::{self, Columns},
    lines::Lines,
    log::{self, Request},
    records::{Record, Records, SAMPLE},
};
use crate::replay::BadLine;

pub(super) enum Row {
    Request(Request),
    /// One word that is no path.
    Id(String),
    /// It is empty where the others have their value.
    Blank(BadLine),
    Bad(BadLine),
}

pub(super) struct Rows<'a> {
    input: &'a Input,
    records: Records,
    /// What was read to find the layout.
    sample: VecDeque<Record>,
    columns: Columns,
}

impl<'a> Rows<'a> {
    pub(super) fn open(input: &'a Input) -> anyhow::Result<Self> {
        let lines = input.open()?;
        Self::start(input, lines).with_context(|| format!("{input} can't be read"))
    }

    fn start(input: &'a Input, bytes: Box<dyn std::io::Read>) -> anyhow::Result<Self> {
        let mut records = Records::new(Lines::new(bytes)?)?;
        let mut sample = VecDeque::new();
        let mut columns = Columns::default();
        if !records.is_log()? {
            records.find_delimiter(input.column.is_some());
            while sample.len() < SAMPLE
                && let Some(record) = records.next()?
            {
                sample.push_back(record);
            }
            let rows: Vec<_> = sample.iter().map(|record| &record.cells[..]).collect();
            let above_rule = sample.iter().take(3).skip(1).position(|record| record.is_under_rule);
            let header = above_rule.or_else(|| layout::header(&rows, input));
            let (names, data) =
                header.map_or((&[][..], &rows[..]), |at| (rows[at], &rows[at + 1..]));
            columns = Columns::find(names, data, input)?;
            if header.is_some() || columns.count > 1 {
                let name =
                    names.get(columns.wanted).map_or(String::new(), |name| format!(", {name:?}"));
                eprintln!("{input}: reading column {}{name}", columns.wanted + 1);
            }
            sample.drain(..header.map_or(0, |at| at + 1));
        }
        Ok(Self { input, records, sample, columns })
    }

    pub(super) fn next(&mut self) -> anyhow::Result<Option<Row>> {
        let record = match self.sample.pop_front() {
            None => self.records.next().with_context(|| format!("{} can't be read", self.input))?,
            record => record,
        };
        Ok(record.map(|record| self.interpret(&record)))
    }

    fn interpret(&self, Record { line, cells, .. }: &Record) -> Row {
        let cell = |column: usize| cells.get(column).filter(|cell| !cell.is_empty());
        let is_table = self.records.has_columns();
        if let Some(logged) = (!is_table).then(|| log::parse(&line.text)).flatten() {
            return logged.map_or_else(|cause| Row::Bad(line.unreadable(cause)), Row::Request);
        }
        let value = match cell(self.columns.wanted) {
            _ if line.is_cut => Err("is longer than 64 KiB"),
            _ if is_table && cells.len() > self.columns.count => {
                return Row::Blank(line.unreadable("has more columns than the header"));
            }
            None => return Row::Blank(line.unreadable("has nothing in that column")),
            Some(value) if is_table && !self.columns.has_text && layout::is_text(value) => {
                Err("is not like the others in its column")
            }
            Some(value) => self.interpret_value(value, is_table),
        };
        match value {
            Ok(Row::Request(request)) => Row::Request(Request {
                method: request.method.or(self.columns.method.and_then(cell).cloned()),
                status: self.columns.status.and_then(|column| cell(column)?.parse().ok()),
                path: request.path,
            }),
            Ok(row) => row,
            Err(cause) => Row::Bad(line.unreadable(cause)),
        }
    }

    fn interpret_value(&self, value: &str, is_cell: bool) -> Result<Row, &'static str> {
        if value.contains(|c: char| c == char::REPLACEMENT_CHARACTER || c.is_control() && c != '\t')
        {
            return Err("is not UTF-8 text");
        }
        let has_space = value.contains(char::is_whitespace);
        let may_be_path = self.input.flag == Flag::Recorded && value.contains('/');
        match Request::parse(value) {
            // Otherwise the space may part the path from other fields.
            Ok(request)
                if may_be_path && (is_cell || !request.path.contains(char::is_whitespace)) =>
            {
                Ok(Row::Request(request))
            }
            _ if has_space || value.contains([',', ';', '"', '{', '}', '[', ']', '`']) => {
                Err("is not one id or path, and in no log's format")
            }
            Err(cause) if may_be_path => Err(cause),
            _ if self.columns.are_whole => Ok(Row::Id(layout::without_zero_fraction(value).into())),
            _ => Ok(Row::Id(value.into())),
        }
    }
}
