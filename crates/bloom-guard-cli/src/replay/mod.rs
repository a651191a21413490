//! Sends attack traffic or recorded traffic at a fixed rate, and reports what came back.
#![allow(missing_docs)]
#![cfg_attr(not(feature = "program"), allow(dead_code))]

mod client;
mod ids;
#[cfg(feature = "program")]
mod input;
mod report;
mod scenario;
mod skipped;
mod step;
mod target;

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::{runtime::Runtime, sync::Semaphore, time::timeout_at};

#[cfg(feature = "program")]
pub use self::input::{Flag, Input};
use self::{client::Client, scenario::Generator, step::Step};
pub use self::{
    client::wait_until_ready,
    ids::Ids,
    report::{ClassReport, FileReport, Report, milliseconds, side_by_side, table},
    scenario::{Mix, Scenario},
    skipped::{BadLine, BadLines},
    target::Target,
};

#[derive(Clone, Copy)]
pub struct Load {
    pub rate: u32,
    pub duration: Duration,
    pub connections: u16,
}

pub enum Traffic {
    Generated(Mix),
    #[cfg(feature = "program")]
    Recorded {
        file: Input,
        real: Option<Ids>,
    },
}

/// Blocks until the traffic has been sent and answered.
pub fn run(target: &Target, traffic: &Traffic, load: Load) -> anyhow::Result<Report> {
    let runtime = Runtime::new()?;
    let client = Arc::new(Client::new(target)?);
    runtime.block_on(client.check_reachable())?;
    match traffic {
        Traffic::Generated(mix) => {
            let mut generator =
                runtime.block_on(Generator::prepare(mix, load.rate, client.clone()))?;
            pace(&runtime, &client, mix.scenario.name(), load, || Ok(Some(generator.next())))
        }
        #[cfg(feature = "program")]
        Traffic::Recorded { file, real } => {
            let mut recording = input::Recording::open(file, target, real.as_ref())?;
            let report = pace(&runtime, &client, "recorded".into(), load, || recording.next())?;
            Ok(Report { file: Some(recording.finish()?), ..report })
        }
    }
}

/// An open loop: each step has its appointed time, and its latency counts from then, however late
/// it is sent. The pacing is on this thread, since tokio's timers round up to a millisecond.
fn pace(
    runtime: &Runtime,
    client: &Arc<Client>,
    traffic: String,
    load: Load,
    mut next_step: impl FnMut() -> anyhow::Result<Option<Step>>,
) -> anyhow::Result<Report> {
    /// Steps that are due by the end may still be sent this late.
    const GRACE: Duration = Duration::from_millis(250);

    let planned = (load.duration.as_secs_f64() * f64::from(load.rate)).ceil() as u64;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos} requests")?;
    let label = format!("{}: {traffic}", client.target.name);
    let progress = ProgressBar::new(planned).with_style(style).with_message(label.clone());
    if progress.is_hidden() {
        eprintln!("{label}, {} a second for {:?}", load.rate, load.duration);
    }

    let lookups_before = runtime.block_on(client.lookups())?;
    let connections = Arc::new(Semaphore::new(load.connections.into()));
    let start = Instant::now();
    let end = start + load.duration + GRACE;
    let mut sent = 0;
    let mut kept_rate = true;
    while sent < planned
        && let Some(step) = next_step()?
    {
        let due = start + Duration::from_secs_f64(sent as f64 / f64::from(load.rate));
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let free = runtime
            .block_on(async { timeout_at(end.into(), connections.clone().acquire_owned()).await });
        let Some(connection) = free.ok().filter(|_| Instant::now() < end) else {
            kept_rate = false;
            break;
        };
        kept_rate &= due.elapsed() <= GRACE;
        let client = client.clone();
        runtime.spawn(async move {
            client.send(step, due).await;
            drop(connection);
        });
        sent += 1;
        progress.inc(1);
    }
    let seconds = start.elapsed().as_secs_f64();
    // Each request has a deadline, so this ends.
    drop(runtime.block_on(connections.acquire_many(load.connections.into()))?);
    progress.finish_and_clear();

    let lookups = runtime.block_on(client.lookups()).ok().flatten().zip(lookups_before);
    Ok(Report {
        target: client.target.name.clone(),
        traffic,
        wanted_rate: load.rate,
        rate: sent as f64 / seconds,
        kept_rate,
        lookups: lookups.and_then(|(after, before)| after.checked_sub(before)),
        ..client.tally().report()
    })
}
