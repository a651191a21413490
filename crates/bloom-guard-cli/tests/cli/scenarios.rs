//! `replay` with made-up attacks.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use test_servers::free_port;

use crate::{
    Run, bloom_guard,
    shop::{Flaw, Shop},
};

/// Sends up to 400 requests, in order.
fn replay(shop: &Shop, arguments: &str) -> Run {
    let load = "--real 1..100 --rate 200 --duration 2s --connections 1 --json";
    bloom_guard(&format!("replay {} {load} {arguments}", shop.url()))
}

/// The report, and the ids past the real ones that were asked for.
fn attack(scenario: &str) -> (Value, Vec<i64>) {
    let shop = Shop::open(Flaw::None);
    let run = replay(&shop, &format!("--scenario {scenario}"));
    run.assert(0, &[]);
    let report = run.report();
    assert_eq!(report["real"]["statuses"], json!({ "200": report["real"]["requests"] }));
    let received = shop.received();
    assert!(scenario.contains("--create") || received.iter().all(|r| r.starts_with("GET ")));
    let ids = received.iter().filter_map(|r| r.strip_prefix("GET /items/")?.parse().ok());
    (report, ids.filter(|&id| id > 100).collect())
}

fn distinct(ids: &[i64]) -> usize {
    BTreeSet::from_iter(ids).len()
}

#[test]
fn random_ids_are_distinct_and_absent() {
    let (report, ids) = attack("random");
    assert_eq!(report["attack"]["statuses"], json!({ "404": distinct(&ids) }));
    assert!(!ids.is_sorted());
}

#[test]
fn repeated_ids_are_one_batch() {
    let (_, ids) = attack("repeated");
    assert!((50..=100).contains(&distinct(&ids)) && ids.len() > 100, "{ids:?}");
}

#[test]
fn an_enumeration_begins_past_the_real_ids() {
    let (_, ids) = attack("enumeration");
    assert_eq!(ids, (101..).take(ids.len().max(1)).collect::<Vec<_>>());
}

#[test]
fn deleted_ids_are_its_own_rows() {
    let (report, ids) = attack("deleted --create {}");
    let deleted = ids.iter().filter(|&&id| id <= 200).count();
    assert_eq!(report["attack"]["statuses"], json!({ "404": deleted }));
}

#[test]
fn malformed_ids_never_parse() {
    let (report, _) = attack("malformed");
    assert_eq!(report["attack"]["statuses"], json!({ "400": report["attack"]["requests"] }));
}

#[test]
fn premature_ids_are_asked_for_and_then_created() {
    let shop = Shop::open(Flaw::None);
    replay(&shop, "--scenario premature --create {}").assert(0, &[]);
    let received = shop.received();
    // The first create, of 101, comes before the attack, so the fifth is of 105.
    let mut creates = received.iter().enumerate().filter(|(_, r)| r.starts_with("POST"));
    let (fifth, _) = creates.nth(4).unwrap();
    assert!(received[..fifth].contains(&"GET /items/105".into()));
    assert_eq!(received[fifth + 1], "GET /items/105");
}

#[test]
fn a_stampede_is_on_one_real_id() {
    let shop = Shop::open(Flaw::None);
    let report = replay(&shop, "--scenario stampede --real-share 0").report();
    let received = shop.received();
    assert_eq!(report["attack"]["statuses"], json!({ "200": received.len() }));
    assert_eq!(BTreeSet::from_iter(received).len(), 1);
}

#[test]
fn a_seed_repeats_its_requests() {
    let shop = Shop::open(Flaw::None);
    let [first, again, other] = [5, 5, 6].map(|seed| {
        replay(&shop, &format!("--seed {seed}"));
        shop.received()[..50].to_vec()
    });
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn targets_stand_side_by_side_and_a_false_404_fails_the_run() {
    let (good, bad) = (Shop::open(Flaw::None), Shop::open(Flaw::MissesNewRows));
    let targets = format!("good={} bad={}", good.url(), bad.url());
    let run = bloom_guard(&format!(
        "replay {targets} --real 1..100 --rate 100 --duration 1s --create {{}}"
    ));
    run.assert(1, &["random good bad", "false 404s 0", "bad: answered 404 for \"/items/10"]);
    assert!(!run.out.contains("good: answered"));
}

#[test]
fn lookups_are_read_from_the_targets_metrics() {
    let shop = Shop::open(Flaw::None);
    let report = replay(&shop, &format!("--metrics {}/metrics", shop.origin)).report();
    assert_eq!(report["lookups"], shop.received().len());
}

#[test]
fn a_slow_target_shows_in_the_latency_and_in_a_note() {
    let shop = Shop::open(Flaw::Takes(Duration::from_millis(100)));
    let report = replay(&shop, "").report();
    assert_eq!(report["kept_rate"], false);
    assert!(report["attack"]["p99_ms"].as_f64().unwrap() > 1000.0, "the wait to be sent counts");
    let table =
        bloom_guard(&format!("replay {} --real 1..9 --duration 500ms --connections 1", shop.url()));
    table.assert(0, &["could not keep the rate of 1000 a second"]);
}

#[test]
fn mistakes_are_named() {
    let shop = Shop::open(Flaw::None);
    let (url, origin) = (shop.url(), &shop.origin);
    for (arguments, cause) in [
        ("--real 1..9".to_owned(), "required"),
        ("127.0.0.1/items/{id} --real 1..9".into(), "must begin with http://"),
        ("http://{id}.localhost/ --real 1..9".into(), "belongs in a target's path"),
        (format!("{origin}/items --real 1..9"), "needs {id} in it"),
        (format!("{url} --real 9..1"), "is empty"),
        (format!("{url} --real 1-9"), "no range like 1..1000"),
        (format!("{url} --real 1..9 --scenario deleted"), "needs --create"),
        (format!("{url} --real 1..9 --create nope"), "not JSON"),
        (format!("{url} --real 1..9 --duration 2days"), "to a day"),
        (
            format!("http://me:sesame@127.0.0.1:{}/{{id}} --real 1..9", free_port()),
            "does not answer",
        ),
    ] {
        let run = bloom_guard(&format!("replay {arguments}"));
        run.assert(2, &[cause]);
        assert!(!run.err.contains("sesame"));
    }
    assert_eq!(shop.received(), [""; 0]);
}
