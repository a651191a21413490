//! Recorded traffic: access logs in the common or combined format, and lists of paths or ids.

use std::path::Path;

use anyhow::bail;
use reqwest::Method;

use super::{
    Class, Ids, Step, Target,
    lines::{Line, Lines},
    report::{FileReport, Unreadable},
    target::Template,
};

pub(super) struct Recording<'a> {
    lines: Lines,
    target: &'a Target,
    template: Option<Template>,
    real: Option<&'a Ids>,
    report: FileReport,
}

enum Entry<'a> {
    Logged { method: &'a str, path: String, status: u16 },
    Path(String),
    Id(&'a str),
}

impl<'a> Recording<'a> {
    pub fn open(path: &Path, target: &'a Target, real: Option<&'a Ids>) -> anyhow::Result<Self> {
        let (lines, template) = (Lines::open(path)?, target.template().ok());
        Ok(Self { lines, target, template, real, report: FileReport::default() })
    }

    pub fn next(&mut self) -> anyhow::Result<Option<Step>> {
        while let Some(line) = self.lines.next()? {
            let (method, path, succeeded) = match parse(&line) {
                Some(Entry::Logged { method: name @ ("GET" | "HEAD"), path, status }) => {
                    let method = if name == "GET" { Method::GET } else { Method::HEAD };
                    (method, path, matches!(status, 200..=299 | 304))
                }
                Some(Entry::Logged { .. }) => {
                    self.report.other_methods += 1;
                    continue;
                }
                Some(Entry::Path(path)) => (Method::GET, path, false),
                Some(Entry::Id(id)) => (Method::GET, self.target.template()?.path(id), false),
                None => {
                    self.report.unreadable += 1;
                    let first = || Unreadable { line: line.number, text: line.excerpt() };
                    self.report.first_unreadable.get_or_insert_with(first);
                    continue;
                }
            };
            self.report.requests += 1;
            let class = if succeeded || self.is_real(&path) { Class::Real } else { Class::Attack };
            return Ok(Some(Step::Read { method, path, class }));
        }
        self.report.read_to_the_end = true;
        Ok(None)
    }

    fn is_real(&self, path: &str) -> bool {
        let id = self.template.as_ref().and_then(|template| template.id_in(path));
        id.zip(self.real).is_some_and(|(id, real)| real.contains(&id))
    }

    pub fn finish(mut self) -> anyhow::Result<FileReport> {
        // The time may have run out exactly at the last line.
        self.report.read_to_the_end |= self.lines.next()?.is_none();
        let file = self.lines.path.display();
        match (self.report.requests, &self.report.first_unreadable) {
            (0, Some(Unreadable { line, text })) => {
                bail!(
                    "{file} has no log line, path or id that can be read; line {line} is {text:?}"
                )
            }
            (0, None) => bail!("{file} has no GET or HEAD request"),
            _ => Ok(self.report),
        }
    }
}

fn parse(line: &Line) -> Option<Entry<'_>> {
    match line.as_word() {
        Some(word) if word.contains('/') => path_of(word).map(Entry::Path),
        Some(_) => line.as_id().map(Entry::Id),
        None => parse_log_line(&line.text),
    }
}

/// `… [time] "METHOD path HTTP/1.1" status …`. Stray bytes in the fields around don't matter.
fn parse_log_line(text: &str) -> Option<Entry<'_>> {
    let (before, request) = text.split_once('"')?;
    before.trim_end().strip_suffix(']')?;
    let mut words = request.split_whitespace();
    let (method, target, protocol, status) =
        (words.next()?, words.next()?, words.next()?, words.next()?);
    let is_request = method.bytes().all(|byte| byte.is_ascii_uppercase())
        && protocol.starts_with("HTTP/")
        && protocol.ends_with('"')
        && !target.contains(char::REPLACEMENT_CHARACTER);
    // Both servers log odd bytes as `\xHH`, and Apache a quote as `\"`.
    let target = target.replace(r"\\", "%5C").replace("\\\"", "%22").replace(r"\x", "%");
    let path = if matches!(method, "GET" | "HEAD") { path_of(&target)? } else { target };
    is_request.then_some(Entry::Logged { method, path, status: status.parse().ok()? })
}

/// Drops a URL's host.
fn path_of(target: &str) -> Option<String> {
    if target.starts_with('/') {
        return Some(target.into());
    }
    let rest = target.strip_prefix("http://").or(target.strip_prefix("https://"))?;
    Some(rest.find('/').map_or("/", |start| &rest[start..]).into())
}
