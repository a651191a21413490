use std::{io::Write, path::PathBuf, time::Duration};

use anyhow::ensure;
use bloom_guard_cli::replay::{self, Flag, Ids, Input, Load, Report, Scenario, Target, Traffic};

use super::{Finding, plan::parse_rate};

#[derive(clap::Args)]
pub(crate) struct Replay {
    /// Your service, as in http://127.0.0.1:3000/products/{id}. Put NAME= in front to label it.
    /// Several are tested in turn, and shown side by side.
    #[arg(required = true, value_name = "[NAME=]URL")]
    targets: Vec<String>,
    /// Ids that exist: a range such as 1..1000 (both ends included), or a list or table in a file.
    /// - is standard input.
    #[arg(long, value_name = "RANGE|FILE", required_unless_present = "recorded")]
    real: Option<String>,
    /// Which column of that file has the ids, if it is not obvious.
    #[arg(long, value_name = "NAME|NUMBER", requires = "real")]
    real_column: Option<String>,
    /// The attacks to run, one after the other.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "random")]
    scenario: Vec<Scenario>,
    /// Replay this access log, or list or table of paths or ids, instead of a scenario. It may be
    /// gzipped, and - is standard input.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["scenario", "create", "real_share", "seed"])]
    recorded: Option<PathBuf>,
    /// Which column of that file has the paths or ids, if it is not obvious.
    #[arg(long, value_name = "NAME|NUMBER", requires = "recorded")]
    recorded_column: Option<String>,
    /// Create rows during the attack, and read each straight back. This body is POSTed to the URL
    /// without its /{id}, which must answer with JSON that has an "id". Without this option,
    /// nothing is written.
    #[arg(long, value_name = "JSON")]
    create: Option<String>,
    /// The share of requests that are for real ids.
    #[arg(long, value_parser = parse_rate, default_value = "10%")]
    real_share: f64,
    /// Requests a second.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    /// How long to send, for each target and scenario. At most a day.
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The most requests in flight.
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    connections: u16,
    /// The same seed sends the same requests.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A target's Prometheus endpoint, for its database lookups. Give one for each target, in order.
    #[arg(long, value_name = "URL")]
    metrics: Vec<String>,
    /// Wait until this URL answers with a 2xx before anything is sent. It may be given several times.
    #[arg(long, value_name = "URL")]
    wait_for: Vec<reqwest::Url>,
    /// How long to wait for those URLs.
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    wait_at_most: Duration,
    /// Print JSON instead of tables.
    #[arg(long)]
    json: bool,
}

impl Replay {
    pub(crate) fn run(self, out: &mut impl Write) -> anyhow::Result<Finding> {
        ensure!(
            (Duration::from_millis(1)..=Duration::from_secs(24 * 3600)).contains(&self.duration),
            "--duration must be from 1ms to a day"
        );
        let targets = self.targets()?;
        let all_traffic = self.traffic()?;
        let load = Load { rate: self.rate, duration: self.duration, connections: self.connections };
        replay::wait_until_ready(&self.wait_for, self.wait_at_most)?;

        let mut all_reports = Vec::new();
        for traffic in &all_traffic {
            let run = |target| replay::run(target, traffic, load);
            let reports: Vec<Report> = targets.iter().map(run).collect::<Result<_, _>>()?;
            if !self.json {
                writeln!(out, "{}", replay::side_by_side(&reports))?;
            }
            all_reports.extend(reports);
        }
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&all_reports)?)?;
        }
        let mut is_clean = all_reports.iter().all(|report| report.false_404s == 0);
        for report in &all_reports {
            if let Some(why) = report.why_inconclusive() {
                eprintln!("error: {}: {why}.", report.target);
                is_clean = false;
            }
        }
        Ok(if is_clean { Finding::Nothing } else { Finding::Fault })
    }

    fn targets(&self) -> anyhow::Result<Vec<Target>> {
        ensure!(
            self.metrics.is_empty() || self.metrics.len() == self.targets.len(),
            "give --metrics once for each target, or not at all"
        );
        let metrics = |index: usize| self.metrics.get(index).map(String::as_str);
        self.targets.iter().enumerate().map(|(i, text)| Target::parse(text, metrics(i))).collect()
    }

    fn traffic(&self) -> anyhow::Result<Vec<Traffic>> {
        let recorded = self
            .recorded
            .as_ref()
            .map(|path| Input::new(path, self.recorded_column.clone(), Flag::Recorded));
        ensure!(
            self.real.as_deref() != Some("-")
                || !recorded.as_ref().is_some_and(Input::is_standard_input),
            "only one of --real and --recorded can be standard input"
        );
        let real = self.real.as_deref().map(|real| Ids::parse(real, self.real_column.clone()));
        match (recorded, real.transpose()?) {
            (Some(file), real) if self.targets.len() > 1 => {
                Ok(vec![Traffic::Recorded { file: file.for_several_readings()?, real }])
            }
            (Some(file), real) => Ok(vec![Traffic::Recorded { file, real }]),
            (None, None) => anyhow::bail!("a scenario needs --real"),
            (None, Some(real)) => {
                let attack = |&scenario| {
                    let real = real.clone();
                    let create = self.create.clone();
                    let mix = replay::Mix {
                        scenario,
                        real,
                        real_share: self.real_share,
                        create,
                        seed: self.seed,
                    };
                    mix.check().map(|()| Traffic::Generated(mix))
                };
                self.scenario.iter().map(attack).collect()
            }
        }
    }
}
