//! The `bloom-guard` program, run as a user runs it.
#![allow(clippy::unwrap_used)]

mod formats;
mod plan;
mod recorded;
mod scenarios;
mod setup;
mod shop;
mod sidecar;

use std::process::Command;

#[derive(Debug)]
struct Run {
    code: i32,
    out: String,
    err: String,
}

impl Run {
    /// The first report of `replay --json`.
    #[track_caller]
    fn report(&self) -> serde_json::Value {
        let reports: serde_json::Result<serde_json::Value> = serde_json::from_str(&self.out);
        reports.unwrap_or_else(|_| panic!("{self:?}"))[0].clone()
    }

    /// Runs of spaces in the output count as one.
    #[track_caller]
    fn assert(&self, code: i32, phrases: &[&str]) {
        let words: Vec<_> =
            self.out.split_whitespace().chain(self.err.split_whitespace()).collect();
        let said = words.join(" ");
        assert_eq!(self.code, code, "{said}");
        for phrase in phrases {
            assert!(said.contains(phrase), "{phrase:?} in {said}");
        }
    }
}

/// `line` is split at spaces, and `more` is taken as it is.
fn bloom_guard_with(line: &str, more: &[&str]) -> Run {
    let output = Command::new(env!("CARGO_BIN_EXE_bloom-guard"))
        .args(line.split_whitespace())
        .args(more)
        .env_remove("DATABASE_URL")
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), out, err }
}

fn bloom_guard(line: &str) -> Run {
    bloom_guard_with(line, &[])
}

#[test]
fn the_released_flags_and_defaults_stay() {
    let released = include_str!("released-flags.tsv");
    test_servers::assert_keeps_flags(env!("CARGO_BIN_EXE_bloom-guard"), released);
}
