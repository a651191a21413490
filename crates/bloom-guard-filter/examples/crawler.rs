//! URL de-duplication for a crawler: `cargo run -p bloom-guard-filter --example crawler`.
//!
//! A false positive skips a page that was never visited, which a crawler can afford.

use std::collections::VecDeque;

use bloom_guard_filter::{BloomFilter, SizeError, Sizing};

const PAGES: u64 = 200_000;

/// Stands in for fetching a page: a made-up site, whose pages link to each other in cycles.
fn links_on(page: u64) -> [u64; 3] {
    [(page + 1) % PAGES, (page * 7 + 3) % PAGES, page / 2]
}

fn main() -> Result<(), SizeError> {
    let seen = BloomFilter::new(Sizing::new(PAGES, 0.001)?)?;
    let mut frontier = VecDeque::from([0]);
    let (mut visited, mut skipped) = (0, 0);

    while let Some(page) = frontier.pop_front() {
        let url = format!("https://example.com/page/{page}");
        if seen.contains(&url) {
            skipped += 1;
            continue;
        }
        seen.insert(&url);
        visited += 1;
        frontier.extend(links_on(page));
    }

    let kib = seen.sizing().bytes() / 1024;
    println!("visited {visited} of {PAGES} pages and skipped {skipped} links, in {kib} KiB");
    Ok(())
}
