use crate::bloom_guard;

#[test]
fn the_classic_column_has_the_textbook_sizes() {
    for (arguments, hashes, memory) in [
        ("100k 1%", 7, "117.01 KiB"),
        ("1M 1%", 7, "1.14 MiB"),
        ("10M 1%", 7, "11.43 MiB"),
        ("10M 0.1%", 10, "17.14 MiB"),
        ("100M 0.1%", 10, "171.39 MiB"),
    ] {
        let rows = format!("hashes {hashes} 8 memory {memory}");
        bloom_guard(&format!("plan {arguments}")).assert(0, &[&rows]);
    }
}

#[test]
fn it_shows_the_swap_and_the_overfill() {
    let rows = [
        "bits per key 14.4 15.7",
        "swap 34.28 MiB",
        "at 2× overfill 5.72%",
        "at 5× overfill 73.1%",
    ];
    bloom_guard("plan 10M 0.1%").assert(0, &rows);
}

#[test]
fn every_spelling_gives_the_same_plan() {
    let plan = bloom_guard("plan 10M 0.1%").out;
    for arguments in ["10_000_000 0.001", "1e7 1e-3", "10000k .1%", "0.01G"] {
        assert_eq!(bloom_guard(&format!("plan {arguments}")).out, plan, "{arguments}");
    }
}

#[test]
fn nonsense_is_refused_with_what_to_write() {
    for keys in ["0", "-5", "1.5", "NaN", "inf", "1e30", "ten"] {
        bloom_guard(&format!("plan {keys}")).assert(2, &["as in 10M"]);
    }
    for rate in ["-1%", "200%", "NaN", "often"] {
        bloom_guard(&format!("plan 1M -- {rate}")).assert(2, &["as in 0.1%"]);
    }
    for rate in ["0", "100%", "1e-12"] {
        bloom_guard(&format!("plan 1M {rate}")).assert(2, &["must be at least 1e-9 and below 1"]);
    }
}
