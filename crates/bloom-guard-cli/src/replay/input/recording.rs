//! Recorded traffic: what to send for each row of a log or a list, and what to expect of it.

use anyhow::bail;
use reqwest::Method;

use super::{
    Input,
    log::Request,
    rows::{Row, Rows},
};
use crate::replay::{
    FileReport, Ids, Target,
    step::{Class, Step},
    target::Template,
};

pub(crate) struct Recording<'a> {
    input: &'a Input,
    rows: Rows<'a>,
    target: &'a Target,
    template: Option<Template>,
    real: Option<&'a Ids>,
    report: FileReport,
}

impl<'a> Recording<'a> {
    pub(crate) fn open(
        input: &'a Input,
        target: &'a Target,
        real: Option<&'a Ids>,
    ) -> anyhow::Result<Self> {
        let rows = Rows::open(input)?;
        let template = target.template().ok();
        Ok(Self { input, rows, target, template, real, report: FileReport::default() })
    }

    pub(crate) fn next(&mut self) -> anyhow::Result<Option<Step>> {
        while let Some(row) = self.rows.next()? {
            let request = match row {
                Row::Request(request) => request,
                Row::Id(id) => {
                    Request { method: None, path: self.target.template()?.path(&id), status: None }
                }
                Row::Blank(line) | Row::Bad(line) => {
                    self.report.skipped.add(line);
                    continue;
                }
            };
            let method = match request.method.as_deref().map(str::to_ascii_uppercase).as_deref() {
                None | Some("GET") => Method::GET,
                Some("HEAD") => Method::HEAD,
                Some(_) => {
                    self.report.other_methods += 1;
                    continue;
                }
            };
            self.report.requests += 1;
            return Ok(Some(Step::Read {
                method,
                class: self.class_of(&request),
                path: request.path,
            }));
        }
        self.report.read_to_the_end = true;
        Ok(None)
    }

    fn class_of(&self, Request { method, path, status }: &Request) -> Class {
        let is_listed = match self.template.as_ref().map(|template| template.id_in(path)) {
            Some(Some(id)) => self.real.is_some_and(|real| real.contains(&id)),
            Some(None) => return Class::OtherRoute,
            // A target with no `{id}` stands for the whole site.
            None => false,
        };
        // With no method, the success may be that of a DELETE.
        let was_found = method.is_some() && matches!(status, Some(200..=299 | 304));
        if is_listed || was_found { Class::Real } else { Class::Attack }
    }

    pub(crate) fn finish(mut self) -> anyhow::Result<FileReport> {
        // The time may have run out exactly at the last line.
        self.report.read_to_the_end = self.report.read_to_the_end || self.rows.next()?.is_none();
        let input = self.input;
        match (self.report.requests, &self.report.skipped.first_unreadable) {
            (0, Some(first)) => {
                bail!(
                    "{input} has no log line, path or id that can be read. It begins with {first}"
                )
            }
            (0, None) => bail!("{input} has no GET or HEAD request"),
            _ => Ok(self.report),
        }
    }
}
