//! One table's gate, and how its keys are read from a path or from a Redis client's item.

use std::sync::OnceLock;

use anyhow::ensure;
use bloom_guard::{
    AdminRouter, AnyDatabase, AnyKey, Error, ErrorKind, Gate, GateBuilder, KeyKind, Mode, Verdict,
};
use metrics::{Counter, counter, gauge};
use tokio::sync::watch;

use super::{
    config::GuardConfig,
    route::{KeyTexts, is_plain},
};

pub(super) struct Guard {
    config: GuardConfig,
    gate: OnceLock<Gate<AnyKey>>,
    /// Why it has not started.
    failure: watch::Sender<Option<Error>>,
    odd_spellings: Counter,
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
        Self { config, gate: OnceLock::new(), failure: watch::Sender::new(None), odd_spellings }
    }

    pub(super) fn name(&self) -> &str {
        &self.config.name
    }

    pub(super) fn line(&self) -> usize {
        self.config.line
    }

    pub(super) async fn start(&self, database: &AnyDatabase) -> anyhow::Result<()> {
        let GuardConfig { name, table, tuning, pattern, .. } = &self.config;
        let mut gate = Gate::builder(database.table_with_setup(table.clone()));
        gate = gate.name(name).mode(tuning.mode).max_staleness(tuning.max_staleness);
        gate = tuning.key_set.into_iter().fold(gate, GateBuilder::key_set);
        gate = tuning.false_positive_rate.into_iter().fold(gate, GateBuilder::false_positive_rate);
        let gate =
            tuning.snapshot_path.iter().fold(gate, GateBuilder::snapshot_path).start().await?;
        ensure!(
            pattern.is_none() || gate.key_kinds().contains(&KeyKind::Text),
            "`pattern` is for text, and this key has none. Fix: leave it out",
        );
        self.gate.get_or_init(|| gate);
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
        Some(match self.gate.get() {
            Some(gate) => page.with(gate),
            None => page.with_unstarted(self.name(), &self.failure()?),
        })
    }

    pub(super) async fn shutdown(&self) {
        if let Some(gate) = self.gate.get() {
            gate.shutdown().await;
        }
    }

    /// The key that each of the guard's routes finds in a path.
    pub(super) fn keys_in<'a>(&self, path: &'a str) -> impl Iterator<Item = KeyTexts<'a>> {
        self.config.routes.iter().filter_map(move |route| route.key_in(path))
    }

    pub(super) async fn check_segments(&self, key: KeyTexts<'_>) -> Answer {
        let GuardConfig { except, pattern, strict, tuning, .. } = &self.config;
        let Some(gate) = self.gate.get() else { return Answer::Pass };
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
        let kinds = gate.key_kinds();
        if key.iter().zip(kinds).all(is_usual)
            && let Some(key) = gate.parse_key(&key[..kinds.len()])
            && let [verdict] = gate.check_many(&[key]).await[..]
        {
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
        let Some(gate) = self.gate.get() else { return vec![Answer::Pass; items.len()] };
        let mut keys = Vec::with_capacity(items.len());
        let is_key = |item: &&[u8]| self.key_of(gate, item).map(|key| keys.push(key));
        let are_keys: Vec<_> = items.iter().map(is_key).collect();
        self.odd_spellings.increment((items.len() - keys.len()) as u64);
        let mut verdicts = gate.check_many(&keys).await.into_iter().map(Answer::from);
        are_keys
            .iter()
            .map(|is| is.and_then(|()| verdicts.next()).unwrap_or(Answer::Pass))
            .collect()
    }

    /// With more parts than columns there is no key, since any of them might hold the separator.
    fn key_of(&self, gate: &Gate<AnyKey>, item: &[u8]) -> Option<AnyKey> {
        let item = str::from_utf8(item).ok()?;
        match gate.key_kinds().len() {
            1 => gate.parse_key(&[item]),
            count => {
                gate.parse_key(&item.splitn(count + 1, self.config.separator).collect::<Vec<_>>())
            }
        }
    }
}
