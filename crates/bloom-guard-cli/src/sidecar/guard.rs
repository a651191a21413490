//! One table's gate, and how its keys are read from a path or from a Redis client's item.

use std::sync::OnceLock;

use anyhow::ensure;
use bloom_guard::{AdminRouter, Error, ErrorKind, KeyKind, Mode, Verdict};
use metrics::{Counter, counter, gauge};
use tokio::sync::watch;

use super::{
    config::GuardConfig,
    key::{self, AnyGate},
    route::{Spelled, is_plain},
};
use crate::database::Database;

pub(super) struct Guard {
    config: GuardConfig,
    started: OnceLock<Started>,
    /// Why it has not started.
    failure: watch::Sender<Option<Error>>,
    odd_spellings: Counter,
}

struct Started {
    gate: Box<dyn AnyGate>,
    kinds: Vec<KeyKind>,
}

/// From the most lenient to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Answer {
    Pass,
    /// It passes only because of shadow mode.
    WouldRefuse,
    Refuse,
}

impl From<Verdict> for Answer {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Absent => Self::Refuse,
            Verdict::AbsentInShadow => Self::WouldRefuse,
            _ => Self::Pass,
        }
    }
}

impl Guard {
    pub(super) fn new(config: GuardConfig) -> Self {
        let odd_spellings =
            counter!("bloom_guard_odd_spellings_total", "guard" => config.name.clone());
        Self { config, started: OnceLock::new(), failure: watch::Sender::new(None), odd_spellings }
    }

    pub(super) fn name(&self) -> &str {
        &self.config.name
    }

    pub(super) fn line(&self) -> usize {
        self.config.line
    }

    pub(super) async fn start(&self, database: &Database) -> anyhow::Result<()> {
        let table = database.table(&self.config.spec)?;
        let kinds = table.key_kinds().await?;
        ensure!(
            self.config.pattern.is_none() || kinds.contains(&KeyKind::Text),
            "`pattern` is for text, and this key has none. Fix: leave it out",
        );
        let gate = key::start(table, &kinds, self.name(), &self.config.tuning).await?;
        self.started.get_or_init(|| Started { gate, kinds });
        self.failure.send_replace(None);
        Ok(())
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.borrow().clone()
    }

    /// The alert for an open gate covers it too. The gate takes the metric over once it starts.
    pub(super) fn note_failure(&self, error: Error) {
        let is_broken = error.kind() == ErrorKind::Setup;
        for (state, is) in [("closed", false), ("broken", is_broken), ("unreachable", !is_broken)] {
            gauge!("bloom_guard_gate_state", "guard" => self.name().to_owned(), "state" => state)
                .set(u8::from(is));
        }
        self.failure.send_replace(Some(error));
    }

    /// `None` until it has tried to start.
    pub(super) fn add_to(&self, page: AdminRouter) -> Option<AdminRouter> {
        Some(match self.started.get() {
            Some(started) => started.gate.add_to(page),
            None => page.with_unstarted(self.name(), &self.failure()?),
        })
    }

    pub(super) async fn shutdown(&self) {
        if let Some(started) = self.started.get() {
            started.gate.shutdown().await;
        }
    }

    /// The key that each of the guard's routes finds in a path.
    pub(super) fn keys_in<'a>(&self, path: &'a str) -> impl Iterator<Item = Spelled<'a>> {
        self.config.routes.iter().filter_map(move |route| route.key_in(path))
    }

    pub(super) async fn check_segments(&self, key: Spelled<'_>) -> Answer {
        let GuardConfig { except, pattern, strict, tuning, .. } = &self.config;
        let Some(Started { gate, kinds }) = self.started.get() else { return Answer::Pass };
        // Some routers ignore case.
        if key.iter().any(|part| except.iter().any(|word| word.eq_ignore_ascii_case(part))) {
            return Answer::Pass;
        }
        // Whatever the pattern says, the application would decode or resolve these.
        let is_literal = |part: &str| !part.contains('%') && !matches!(part, "." | "..");
        let is_usual = |(part, kind): (&&str, &KeyKind)| match pattern {
            _ if *kind != KeyKind::Text => true,
            Some(pattern) => is_literal(part) && pattern.is_match(part),
            None => is_plain(part),
        };
        let usual = key.iter().zip(kinds).all(is_usual).then_some(key);
        let verdicts = gate.check(&mut [usual].into_iter());
        if let [Some(verdict)] = verdicts.await[..] {
            return verdict.into();
        }
        self.odd_spellings.increment(1);
        match tuning.mode {
            Mode::Enforce if *strict => Answer::Refuse,
            Mode::Shadow if *strict => Answer::WouldRefuse,
            _ => Answer::Pass,
        }
    }

    /// An answer for each item, in their order.
    pub(super) async fn check_items(&self, items: &[&[u8]]) -> Vec<Answer> {
        let Some(Started { gate, kinds }) = self.started.get() else {
            return vec![Answer::Pass; items.len()];
        };
        let verdicts = gate.check(&mut items.iter().map(|item| self.parts_of(item, kinds.len())));
        let verdicts = verdicts.await;
        self.odd_spellings
            .increment(verdicts.iter().filter(|verdict| verdict.is_none()).count() as u64);
        verdicts.into_iter().map(|verdict| verdict.map_or(Answer::Pass, Answer::from)).collect()
    }

    fn parts_of<'a>(&self, item: &'a [u8], count: usize) -> Option<Spelled<'a>> {
        let item = str::from_utf8(item).ok()?;
        if count == 1 {
            return Some([item, "", ""]);
        }
        let (mut key, mut parts) = (Spelled::default(), item.split(self.config.separator));
        for place in &mut key[..count] {
            *place = parts.next()?;
        }
        // With more parts than columns, there is no telling which of them holds the separator.
        parts.next().is_none().then_some(key)
    }
}
