//! Holds a program's command line against what the release's had.

use std::process::Command;

use crate::process::run;

/// Each line of `released` is a subcommand, a tab, and a flag, a variable or a default of its help.
pub fn assert_keeps_flags(program: &str, released: &str) {
    assert!(!released.is_empty());
    for (subcommand, promise) in released.lines().map(|line| line.split_once('\t').unwrap()) {
        let help = run(Command::new(program).args(subcommand.split_whitespace()).arg("--help"));
        let mut promises = help.split_whitespace().chain(help.split(['[', ']', '=']));
        assert!(promises.any(|own| own == promise), "{subcommand:?} has lost {promise:?}");
    }
}
