//! A blocklist with removal: `cargo run -p bloom-guard-filter --example blocklist`.
//!
//! The filter answers for almost every allowed host, so the slow, exact list is rarely asked.

use std::collections::HashSet;

use bloom_guard_filter::{CountingFilter, SizeError};

struct Blocklist {
    filter: CountingFilter,
    /// Stands in for a database table.
    exact: HashSet<String>,
}

impl Blocklist {
    fn block(&mut self, host: &str) {
        if self.exact.insert(host.to_owned()) {
            self.filter.insert(host);
        }
    }

    fn unblock(&mut self, host: &str) {
        // Only a key that really is in the set may be removed from the filter.
        if self.exact.remove(host) {
            self.filter.remove(host);
        }
    }

    fn is_blocked(&self, host: &str) -> bool {
        self.filter.contains(host) && self.exact.contains(host)
    }
}

fn main() -> Result<(), SizeError> {
    let mut list = Blocklist { filter: CountingFilter::new(10_000, 0.001)?, exact: HashSet::new() };
    for n in 0..10_000 {
        list.block(&format!("spam-{n}.example"));
    }
    list.unblock("spam-7.example");

    for host in ["spam-6.example", "spam-7.example", "docs.example"] {
        println!("{host}: {}", if list.is_blocked(host) { "blocked" } else { "allowed" });
    }
    Ok(())
}
