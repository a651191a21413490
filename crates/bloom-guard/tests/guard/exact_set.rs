//! The bitmap for serial ids: when it is chosen, and what it lets pass.

use std::{collections::BTreeMap, fs};

use bloom_guard::{Gate, KeySet, MemoryTable, RowKey, Verdict};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::*;

on_each_database!(
    no_absent_id_passes_and_outliers_are_found,
    a_flood_of_outliers_gives_a_bloom_filter,
    a_key_that_comes_and_goes_or_has_two_rows_is_never_lost,
);

fn key_set<K: RowKey>(gate: &Gate<K>) -> KeySet {
    gate.status().filter().unwrap().key_set()
}

async fn no_absent_id_passes_and_outliers_are_found(world: World) {
    world.insert_range(101, 20_000).await;
    world.run("DELETE FROM items WHERE id % 10 = 0").await;
    world.insert(i64::MAX).await;
    let gate = started(world.builder().key_set(KeySet::Auto).false_positive_rate(0.001)).await;
    assert_eq!(key_set(&gate), KeySet::Exact);
    let added = [-7, 20_010, 1 << 22, 1 << 50];
    for id in added {
        world.insert(id).await;
    }

    let ids: Vec<i64> = (-100..100_000).chain([1 << 22, 1 << 50, i64::MAX - 1, i64::MAX]).collect();
    for (id, verdict) in ids.iter().zip(gate.check_many(&ids).await) {
        let exists =
            (1..20_000).contains(id) && id % 10 != 0 || added.contains(id) || *id == i64::MAX;
        assert_eq!(verdict != Verdict::Absent, exists, "{id}");
    }
}

async fn a_flood_of_outliers_gives_a_bloom_filter(world: World) {
    let gate = started(world.builder().key_set(KeySet::Auto)).await;
    world
        .run(
            "INSERT INTO items SELECT (a.id * 30000 + b.id * 3 + c.id) * 1000000000, 'far'
                 FROM items a, items b, items c WHERE c.id <= 3",
        )
        .await;
    let far = |a: i64| (a * 30_000 + 4) * 1_000_000_000;
    for id in (1..=100).map(far) {
        assert!(!is_refused(&gate, &id).await);
    }
    eventually("it has changed its set", async || key_set(&gate) == KeySet::Bloom).await;
    assert_survives(&gate, far(100)).await;
}

/// Each poll brings several inserts and deletes of few keys, and gives them in any order.
async fn a_key_that_comes_and_goes_or_has_two_rows_is_never_lost(world: World) {
    world.run("CREATE TABLE tags (tag bigint, number bigint PRIMARY KEY)").await;
    let gate =
        started(world.install::<i64>("tags", "tag", None).await.key_set(KeySet::Exact)).await;
    let (keys, mut rows) = ([-1, 0, 1, 2, i64::MAX], BTreeMap::new());
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    for round in 0..40 {
        for _ in 0..5 {
            let (number, key) = (rng.random_range(0..8), keys[rng.random_range(0..keys.len())]);
            if rows.remove(&number).is_some() {
                world.run(&format!("DELETE FROM tags WHERE number = {number}")).await;
            } else {
                world.run(&format!("INSERT INTO tags VALUES ({key}, {number})")).await;
                rows.insert(number, key);
            }
        }
        let is_rebuilt = round % 8 == 7;
        if is_rebuilt {
            rebuilt(&gate).await;
        }
        for (key, verdict) in keys.iter().zip(gate.check_many(&keys).await) {
            let exists = rows.values().any(|other| other == key);
            // Until a rebuild, a deleted key may still pass.
            if exists || is_rebuilt {
                assert_eq!(verdict != Verdict::Absent, exists, "{key} in round {round}");
            }
        }
    }
}

#[tokio::test]
async fn it_is_the_default_whatever_else_is_set() {
    let plain = || Gate::<i64>::builder(MemoryTable::<i64>::new("items"));
    let gates = [
        (plain(), KeySet::Exact),
        (plain().key_set(KeySet::Bloom), KeySet::Bloom),
        (plain().false_positive_rate(0.001), KeySet::Exact),
        (plain().min_capacity(10_000), KeySet::Exact),
        (plain().max_filter_bytes(1 << 20), KeySet::Exact),
    ];
    for (number, (gate, wanted)) in gates.into_iter().enumerate() {
        assert_eq!(key_set(&started(gate).await), wanted, "gate {number}");
    }

    let texts = || Gate::<String>::builder(MemoryTable::<String>::new("names"));
    assert_eq!(key_set(&started(texts()).await), KeySet::Bloom);
    assert_setup_error(texts().key_set(KeySet::Exact).start().await, &["a `String`", "key_set"]);
}

#[tokio::test]
async fn a_snapshot_of_either_kind_opens_unless_the_other_is_insisted_on() {
    let (world, dir) = (World::embedded().await, tempfile::tempdir().unwrap());
    let path = dir.path().join("items.snapshot");
    world.insert(-5).await;
    let starts = [
        (KeySet::Bloom, KeySet::Bloom, false),
        (KeySet::Auto, KeySet::Bloom, true),
        (KeySet::Exact, KeySet::Exact, false),
        (KeySet::Auto, KeySet::Exact, true),
        (KeySet::Bloom, KeySet::Bloom, false),
    ];
    for (wanted, kind, is_resumed) in starts {
        let gate = started(world.builder().key_set(wanted).snapshot_path(&path)).await;
        let filter = gate.status().filter().unwrap().clone();
        assert_eq!((filter.key_set(), filter.is_from_snapshot()), (kind, is_resumed), "{wanted:?}");
        assert_survives(&gate, 7).await;
        assert_survives(&gate, -5).await;
        gate.shutdown().await;
        // The first release must not take an exact set's outliers for the whole table.
        assert_eq!(fs::read(&path).unwrap()[8], if kind == KeySet::Exact { 2 } else { 1 });
    }
}
