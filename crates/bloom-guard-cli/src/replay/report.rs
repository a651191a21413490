//! Counting answers, and showing them.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use comfy_table::{CellAlignment, Table, presets::NOTHING};
use hdrhistogram::Histogram;
use indicatif::HumanCount;
use reqwest::StatusCode;
use serde::Serialize;

use super::{skipped::BadLines, step::Class};

/// One run against one target. This is what `--json` prints.
#[derive(Default, Serialize)]
pub struct Report {
    pub target: String,
    pub traffic: String,
    pub wanted_rate: u32,
    pub rate: f64,
    pub kept_rate: bool,
    pub real: ClassReport,
    pub attack: ClassReport,
    pub other_routes: ClassReport,
    pub created: u64,
    pub failed_creates: u64,
    pub false_404s: u64,
    pub first_false_404: Option<String>,
    pub lookups: Option<u64>,
    pub file: Option<FileReport>,
}

#[derive(Default, Serialize)]
pub struct ClassReport {
    pub requests: u64,
    pub statuses: BTreeMap<u16, u64>,
    pub unanswered: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

#[derive(Default, Serialize)]
pub struct FileReport {
    pub requests: u64,
    pub other_methods: u64,
    #[serde(flatten)]
    pub skipped: BadLines,
    pub read_to_the_end: bool,
}

pub(super) struct Tally {
    real: ClassTally,
    attack: ClassTally,
    other_routes: ClassTally,
    pub created: u64,
    pub failed_creates: u64,
    false_404s: u64,
    first_false_404: Option<String>,
}

#[derive(Clone)]
struct ClassTally {
    microseconds: Histogram<u64>,
    statuses: BTreeMap<u16, u64>,
}

impl Tally {
    pub(super) fn new() -> anyhow::Result<Self> {
        let real = ClassTally { microseconds: Histogram::new(3)?, statuses: BTreeMap::new() };
        let attack = real.clone();
        let other_routes = real.clone();
        Ok(Self {
            real,
            attack,
            other_routes,
            created: 0,
            failed_creates: 0,
            false_404s: 0,
            first_false_404: None,
        })
    }

    pub(super) fn record(
        &mut self,
        class: Class,
        path: &str,
        status: Option<StatusCode>,
        latency: Duration,
    ) {
        let tally = match class {
            Class::Real => &mut self.real,
            Class::Attack | Class::HotKey => &mut self.attack,
            Class::OtherRoute => &mut self.other_routes,
        };
        // The histogram grows to fit any value.
        tally.microseconds.record(latency.as_micros() as u64).ok();
        if let Some(status) = status {
            *tally.statuses.entry(status.as_u16()).or_default() += 1;
        }
        if matches!(class, Class::Real | Class::HotKey) && status == Some(StatusCode::NOT_FOUND) {
            self.false_404s += 1;
            self.first_false_404.get_or_insert_with(|| path.into());
        }
    }

    pub(super) fn report(&self) -> Report {
        Report {
            real: self.real.report(),
            attack: self.attack.report(),
            other_routes: self.other_routes.report(),
            created: self.created,
            failed_creates: self.failed_creates,
            false_404s: self.false_404s,
            first_false_404: self.first_false_404.clone(),
            ..Report::default()
        }
    }
}

impl ClassTally {
    fn report(&self) -> ClassReport {
        let requests = self.microseconds.len();
        let quantile =
            |q| (requests > 0).then(|| self.microseconds.value_at_quantile(q) as f64 / 1e3);
        ClassReport {
            requests,
            statuses: self.statuses.clone(),
            unanswered: requests - self.statuses.values().sum::<u64>(),
            p50_ms: quantile(0.5),
            p99_ms: quantile(0.99),
        }
    }
}

impl ClassReport {
    fn statuses(&self) -> String {
        let answered =
            self.statuses.iter().map(|(status, &n)| format!("{} × {status}", HumanCount(n)));
        let unanswered =
            (self.unanswered > 0).then(|| format!("{} unanswered", HumanCount(self.unanswered)));
        answered.chain(unanswered).collect::<Vec<_>>().join("\n")
    }
}

impl Report {
    /// If real ids were asked for and none was served, "no false 404" would prove nothing.
    pub fn why_inconclusive(&self) -> Option<String> {
        let is_served = self.real.statuses.range(200..300).next().is_some();
        let (likeliest, _) = self.real.statuses.iter().max_by_key(|(_, count)| **count).unzip();
        let cause = match likeliest {
            _ if is_served || self.real.requests == 0 => return None,
            Some(300..400) => "The target redirects them. Fix: give the URL that it redirects to",
            Some(401 | 403 | 407) => "The target wants a login",
            Some(400..500) => "Fix: check the target's path, and that these ids exist there",
            _ => "The target is failing",
        };
        let got = self.real.statuses().replace('\n', ", ");
        Some(format!("no real id got a 2xx, so this run proves nothing. They got {got}. {cause}"))
    }

    /// What a reader must know besides the figures.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.kept_rate {
            notes.push(format!(
                "could not keep the rate of {} a second: the target, the connections or this \
                 machine fell behind. Latencies include that wait",
                self.wanted_rate,
            ));
        }
        if let Some(path) = &self.first_false_404 {
            notes.push(format!("answered 404 for {path:?}, which should exist"));
        }
        if self.failed_creates > 0 {
            notes.push(format!("{} creates failed", self.failed_creates));
        }
        if let Some(file) = &self.file {
            notes.extend(file.skipped.note());
            if self.other_routes.requests == file.requests {
                notes.push(
                    "no path in the file is on the target's route, so none was checked".into(),
                );
            } else if self.real.requests == 0 {
                notes.push("no request is known to be for a real id, so no 404 could count as false. Fix: add --real".into());
            }
            if file.other_methods > 0 {
                notes.push(format!(
                    "lines skipped for not being GET or HEAD: {}",
                    file.other_methods
                ));
            }
            if !file.read_to_the_end {
                notes.push("the time ran out before the end of the file".into());
            }
        }
        notes.into_iter().map(|note| format!("{}: {note}.", self.target)).collect()
    }
}

pub fn side_by_side(reports: &[Report]) -> String {
    let row = |label, cell: &dyn Fn(&Report) -> String| (label, reports.iter().map(cell).collect());
    let count = |n: u64| HumanCount(n).to_string();
    let mut rows = vec![
        row("sent a second", &|r| count(r.rate.round() as u64)),
        row("real: statuses", &|r| r.real.statuses()),
        row("real: p50", &|r| milliseconds(r.real.p50_ms)),
        row("real: p99", &|r| milliseconds(r.real.p99_ms)),
        row("attack: statuses", &|r| r.attack.statuses()),
        row("attack: p50", &|r| milliseconds(r.attack.p50_ms)),
        row("attack: p99", &|r| milliseconds(r.attack.p99_ms)),
        row("created and read back", &|r| count(r.created)),
        row("database lookups", &|r| r.lookups.map_or("-".into(), count)),
        row("false 404s", &|r| count(r.false_404s)),
    ];
    if reports.iter().any(|report| report.other_routes.requests > 0) {
        rows.push(row("other routes: statuses", &|r| r.other_routes.statuses()));
    }
    let title = reports.first().map_or("", |report| &report.traffic);
    let mut text = format!("{}\n", table(title, reports.iter().map(|r| &*r.target), rows));
    for note in reports.iter().flat_map(Report::notes) {
        writeln!(text, "{note}").ok();
    }
    text
}

pub fn milliseconds(value: Option<f64>) -> String {
    value.map_or("-".into(), |ms| format!("{ms:.2} ms"))
}

/// Labels on the left, and figures aligned to the right.
pub fn table<'a>(
    title: &'a str,
    columns: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = (&'a str, Vec<String>)>,
) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_style(comfy_table::TableComponent::HeaderLines, '─');
    table.set_header([title].into_iter().chain(columns));
    for (label, cells) in rows {
        table.add_row([label.to_owned()].into_iter().chain(cells));
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.set_style(comfy_table::TableComponent::MiddleHeaderIntersections, '─').trim_fmt()
}
