//! Each way for a cache to go wrong, with its events put in order by hand.

use std::time::Duration;

use bloom_guard::{CacheState, GateState, Outcome, PgLoader, PgTable};
use test_servers::Flow;

use crate::{postgres_writes::PARTITIONED, *};

on_each_backend!(
    a_slow_absent_that_lands_after_an_insert_is_not_stored,
    a_slow_old_value_that_lands_after_an_update_is_not_stored,
    a_request_that_joins_a_load_begun_before_the_commit_finds_the_row,
    a_writer_that_joins_a_load_begun_before_its_update_reads_its_update,
    a_load_that_a_new_generation_overtook_answers_no_later_request,
    sub_second_lifetimes_expire,
);

async fn a_slow_absent_that_lands_after_an_insert_is_not_stored(world: World) {
    let replica = world.replica().await;
    world.delete(7).await;
    replica.catch_up().await.unwrap();
    world.brake.apply();
    let slow = get_later(&replica, 7);
    world.brake.until_holding(1).await;

    world.insert(7).await;
    replica.catch_up().await.unwrap();
    world.brake.release();
    assert_eq!(slow.await.unwrap().unwrap(), None);
    assert_name(&replica, 7, "new").await;
}

async fn a_slow_old_value_that_lands_after_an_update_is_not_stored(world: World) {
    let replica = world.replica().await;
    world.brake.apply();
    let slow = get_later(&replica, 7);
    world.brake.until_holding(1).await;

    world.rename(7, "changed").await;
    replica.catch_up().await.unwrap();
    world.brake.release();
    assert_eq!(slow.await.unwrap().unwrap().unwrap().name, "old");
    assert_name(&replica, 7, "changed").await;
}

/// Returns what a request gets that joins a load which `change` has outdated.
async fn join_an_outdated_load(
    world: &World,
    replica: &Replica,
    change: impl Future,
) -> Option<String> {
    world.brake.apply();
    let first = get_later(replica, 7);
    world.brake.until_holding(1).await;
    change.await;

    let late = get_later(replica, 7);
    // Another key's load is behind it on the same connection to the cache.
    let marker = get_later(replica, 8);
    world.brake.until_holding(2).await;
    world.brake.release();
    let (_, late, _) = tokio::try_join!(first, late, marker).unwrap();
    late.unwrap().map(|item| item.name.clone())
}

async fn a_request_that_joins_a_load_begun_before_the_commit_finds_the_row(world: World) {
    // With no idle poll, nothing invalidates the lease, so even its placeholder is stored.
    let replica = world.replica_with(world.builder().idle_poll(NEVER)).await;
    world.delete(7).await;
    replica.catch_up().await.unwrap();
    assert_eq!(join_an_outdated_load(&world, &replica, world.insert(7)).await.unwrap(), "new");
}

async fn a_writer_that_joins_a_load_begun_before_its_update_reads_its_update(world: World) {
    let replica = world.replica().await;
    let update = async {
        world.rename(7, "changed").await;
        replica.catch_up().await.unwrap();
    };
    assert_eq!(join_an_outdated_load(&world, &replica, update).await.unwrap(), "changed");
}

async fn a_load_that_a_new_generation_overtook_answers_no_later_request(world: World) {
    world.insert_range(101, 21_000).await;
    let replica = world.replica().await;
    let update = async {
        world.run("UPDATE items SET name = 'changed'; ALTER TABLE items ADD note text").await;
        replica.catch_up().await.unwrap();
    };
    assert_eq!(join_an_outdated_load(&world, &replica, update).await.unwrap(), "changed");
}

async fn sub_second_lifetimes_expire(world: World) {
    let brief = Duration::from_millis(200);
    let gate = started(world.builder()).await;
    world.delete(8).await;
    let replica = world
        .read_through(&gate, BY_ID)
        .value_ttl(brief)
        .placeholder_ttl(brief)
        .start()
        .await
        .unwrap();
    for (id, hit) in [(7, Outcome::Cache), (8, Outcome::Placeholder)] {
        eventually("it is cached", async || {
            replica.get(&id).await.is_ok() && replica.status().requests(hit) > 0
        })
        .await;
        let before = replica.status().lookups();
        eventually("it has expired", async || {
            replica.get(&id).await.is_ok() && replica.status().lookups() > before
        })
        .await;
    }
}

/// A replica that syncs only when a request needs it, with item 7 cached and a placeholder for 8.
async fn primed(world: &World) -> Replica {
    let replica = world.replica_with(world.builder().idle_poll(NEVER)).await;
    world.leave_placeholder(&replica, 8).await;
    until_cached(&replica, 7).await;
    replica
}

async fn change_7_and_insert_8(world: &World) {
    world.rename(7, "changed").await;
    world.insert(8).await;
}

async fn assert_changes_are_seen(replica: &Replica) {
    assert_name(replica, 8, "new").await;
    replica.catch_up().await.unwrap();
    assert_name(replica, 7, "changed").await;
    until_cached(replica, 7).await;
    assert_name(replica, 7, "changed").await;
}

#[tokio::test]
async fn the_stamp_or_the_cursor_evicted_or_garbled() {
    let accidents =
        ["DEL STEM.stamp", "DEL STEM.cursor", "SET STEM.stamp garbage", "SET STEM.cursor {}"];
    for accident in accidents {
        let world = World::servers().await;
        let replica = primed(&world).await;
        change_7_and_insert_8(&world).await;
        let redis = &world.net().redis;
        redis.run(&accident.replace("STEM", &redis.stem("items").await)).await;
        assert_changes_are_seen(&replica).await;
    }
}

#[tokio::test]
async fn redis_flushed_during_a_load() {
    let world = World::servers().await;
    let replica = world.replica().await;
    world.delete(8).await;
    replica.catch_up().await.unwrap();
    world.brake.apply();
    let slow = [get_later(&replica, 7), get_later(&replica, 8)];
    world.brake.until_holding(2).await;

    change_7_and_insert_8(&world).await;
    world.net().redis.run("FLUSHALL").await;
    replica.catch_up().await.unwrap();
    world.brake.release();
    futures_util::future::join_all(slow).await;
    assert_changes_are_seen(&replica).await;
}

#[tokio::test]
async fn redis_back_from_an_older_dump() {
    let mut world = World::servers().await;
    let replica = world.replica().await;
    world.leave_placeholder(&replica, 8).await;
    until_cached(&replica, 7).await;
    until_cached(&replica, 9).await;
    world.net().redis.run("SAVE").await;
    change_7_and_insert_8(&world).await;
    assert_changes_are_seen(&replica).await;

    world.net_mut().redis.kill();
    until_cache(&replica, CacheState::Down).await;
    world.net_mut().redis.resume().await;
    until_cache(&replica, CacheState::Synced).await;
    let lookups = replica.status().lookups();
    assert_name(&replica, 9, "old").await;
    assert_eq!(replica.status().lookups(), lookups, "what did not change is still cached");
    assert_changes_are_seen(&replica).await;
}

/// As after a failover to a lagging replica, behind a proxy that hides it.
#[tokio::test]
async fn redis_rolled_back_without_a_dropped_connection() {
    let world = World::servers().await;
    let (replica, redis) = (primed(&world).await, &world.net().redis);
    let keys: Vec<String> = redis.query("KEYS *").await;
    for key in &keys {
        redis.run(&format!("COPY {key} saved:{key}")).await;
    }
    change_7_and_insert_8(&world).await;
    replica.catch_up().await.unwrap();
    for key in &keys {
        redis.run(&format!("RENAME saved:{key} {key}")).await;
    }
    assert_name(&replica, 7, "changed").await;
    assert_changes_are_seen(&replica).await;
}

#[tokio::test]
async fn an_update_while_no_replica_ran() {
    let world = World::servers().await;
    primed(&world).await.shutdown().await;
    change_7_and_insert_8(&world).await;
    let replica = world.replica().await;
    assert_name(&replica, 7, "changed").await;
    assert_changes_are_seen(&replica).await;
}

#[tokio::test]
async fn an_update_that_was_pruned_while_no_replica_ran() {
    let world = World::servers().await;
    primed(&world).await.shutdown().await;
    change_7_and_insert_8(&world).await;
    world.run("UPDATE bloom_guard.state SET retention = '0'").await;
    for _ in 0..3 {
        world.run("SELECT bloom_guard.prune()").await;
    }
    assert_eq!(world.net().postgres.number("SELECT count(*) FROM bloom_guard.log").await, 0);
    world.run("UPDATE bloom_guard.state SET retention = '1 hour'").await;
    assert_changes_are_seen(&world.replica().await).await;
}

#[tokio::test]
async fn a_large_backlog_is_deleted_key_by_key() {
    let world = World::servers().await;
    let replica = primed(&world).await;
    until_cached(&replica, 9).await;
    world.insert_range(1000, 26_000).await;
    change_7_and_insert_8(&world).await;
    assert_changes_are_seen(&replica).await;
    let lookups = replica.status().lookups();
    assert_name(&replica, 9, "old").await;
    assert_eq!(replica.status().lookups(), lookups);
}

/// Some hosted servers take at most 3,999 arguments.
#[tokio::test]
async fn no_command_has_thousands_of_arguments() {
    let world = World::servers().await;
    let (replica, redis) = (primed(&world).await, &world.net().redis);
    redis.run("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 10000").await;
    world.insert_range(1000, 16_000).await;
    change_7_and_insert_8(&world).await;
    assert_changes_are_seen(&replica).await;

    let log = format!("{:?}", redis.query::<redis::Value>("SLOWLOG GET 10000").await);
    let more = |entry: &str| entry.split_once(" more arguments")?.0.parse::<usize>().ok();
    let most = log.split("... (").filter_map(more).max().unwrap();
    assert!(most + 32 < 3_999, "{most}");
}

#[tokio::test]
async fn a_truncate_of_the_table_or_of_one_partition() {
    for (schema, table) in [(ITEMS, "items"), (PARTITIONED, "low")] {
        let world = World::servers().await;
        world.run(&format!("DROP TABLE items; {schema}")).await;
        let replica = world.replica_with(world.install("items", "id", None).await).await;
        until_cached(&replica, 7).await;
        world.run(&format!("TRUNCATE {table}")).await;
        replica.catch_up().await.unwrap();
        assert_eq!(name_of(&replica, 7).await, None);
        until_refused(replica.gate(), &7).await;
    }
}

#[tokio::test]
async fn broken_triggers_bypass_the_cache_and_their_repair_clears_it() {
    let world = World::servers().await;
    let replica = world.replica().await;
    world.leave_placeholder(&replica, 8).await;
    until_cached(&replica, 7).await;
    world.run("ALTER TABLE items DISABLE TRIGGER ALL").await;
    change_7_and_insert_8(&world).await;
    assert_name(&replica, 8, "new").await;
    until_cache(&replica, CacheState::Bypassed).await;
    assert_name(&replica, 7, "changed").await;

    world.net().table().install().await.unwrap();
    until_cache(&replica, CacheState::Synced).await;
    until_gate(replica.gate(), GateState::Closed).await;
    assert_changes_are_seen(&replica).await;
}

#[tokio::test]
async fn two_value_versions_on_one_redis() {
    let world = World::servers().await;
    let old = world.replica().await;
    let loader = PgLoader::<(String,)>::new(
        world.net().pool(),
        "SELECT upper(name) FROM items WHERE id = $1",
    );
    let new = old.gate().read_through(world.net().cache("items"), loader).start().await.unwrap();
    until_cached(&old, 7).await;
    assert_eq!(new.get(&7).await.unwrap().unwrap().0, "OLD");

    world.rename(7, "changed").await;
    tokio::try_join!(old.catch_up(), new.catch_up()).unwrap();
    assert_eq!(new.get(&7).await.unwrap().unwrap().0, "CHANGED");
    assert_name(&old, 7, "changed").await;
}

#[tokio::test]
async fn an_entry_that_does_not_decode_is_a_miss_and_is_replaced() {
    let world = World::servers().await;
    let (replica, redis) = (primed(&world).await, &world.net().redis);
    let entry = redis.stem("items").await + ":7";
    let good: String = redis.query(&format!("GET {entry}")).await;
    let generation = &good[..16];
    let commands = [
        "garbage",
        "",
        &format!("{generation}v{{\"sku\":7}}"),
        &format!("{generation}vnull"),
        &good[..30],
    ]
    .map(|content| format!("SET {entry} {content}"));
    for command in commands.into_iter().chain([format!("LPUSH {entry} list")]) {
        redis.run(&format!("DEL {entry}")).await;
        redis.run(&command).await;
        assert_name(&replica, 7, "old").await;
        assert_eq!(redis.query::<String>(&format!("GET {entry}")).await, good, "{command}");
    }
}

#[tokio::test]
async fn a_placeholder_is_not_trusted_while_the_log_does_not_answer() {
    let world = World::servers().await;
    let to_log = test_servers::Proxy::to(world.net().postgres.port).await;
    let pool =
        sqlx::PgPool::connect_lazy(&test_servers::Postgres::url_for("postgres", to_log.port))
            .unwrap();
    let replica = world.replica_with(builder(PgTable::new(pool, "items", "id"))).await;
    world.leave_placeholder(&replica, 8).await;
    to_log.set(Flow::Refused);
    world.insert(8).await;
    assert_name(&replica, 8, "new").await;
}

#[tokio::test]
async fn a_scan_cut_off_half_way_is_never_used() {
    let world = World::servers().await;
    let gate = started(world.builder().min_capacity(100_000)).await;
    world.insert_range(1000, 50_000).await;
    assert_survives(&gate, 50_000).await;

    world.net().to_postgres.limit_replies(400_000);
    gate.rebuild();
    eventually("the build has failed", async || gate.status().build_error().is_some()).await;
    assert_survives(&gate, 50_000).await;
    assert_eq!(gate.status().builds(), 1);

    world.net().to_postgres.limit_replies(usize::MAX);
    eventually("the retry has worked", async || gate.status().builds() == 2).await;
    assert_survives(&gate, 50_000).await;
    assert_eq!(gate.status().build_error(), None);
}

#[tokio::test]
async fn ddl_that_changes_a_columns_values_clears_the_cache_and_spares_the_filter() {
    let world = World::servers().await;
    let replica = world.replica().await;
    world.run("ALTER TABLE items ADD COLUMN next text DEFAULT 'swapped'").await;
    let changes = [
        ("ALTER TABLE items ALTER name TYPE text USING upper(name)", "OLD"),
        (
            "ALTER TABLE items RENAME name TO former; ALTER TABLE items RENAME next TO name",
            "swapped",
        ),
    ];
    for (ddl, name) in changes {
        replica.catch_up().await.unwrap();
        until_cached(&replica, 7).await;
        world.run(ddl).await;
        replica.catch_up().await.unwrap();
        assert_name(&replica, 7, name).await;
    }
    assert!(is_refused(replica.gate(), &500).await);
    assert_eq!(replica.status().builds(), 1);
}

#[tokio::test]
async fn values_that_do_not_survive_the_cache_are_served_with_a_warning() {
    let world = World::embedded().await;
    let gate = started(world.builder().name("misfits")).await;
    let cache = || bloom_guard::MemoryCache::new(8 << 20);
    let nan = async |_: i64| Ok::<_, std::io::Error>(Some(f64::NAN));
    let huge = async |_: i64| Ok::<_, std::io::Error>(Some("x".repeat(2 << 20)));
    let nan = gate.read_through(cache(), nan).start().await.unwrap();
    let huge = gate.read_through(cache(), huge).start().await.unwrap();
    for _ in 0..2 {
        assert!(nan.get(&7).await.unwrap().unwrap().is_nan());
        assert_eq!(huge.get(&7).await.unwrap().unwrap().len(), 2 << 20);
    }
    let log = logs_of("misfits");
    assert!(log.contains("does not decode") && log.contains("1 MiB"), "{log}");
}
