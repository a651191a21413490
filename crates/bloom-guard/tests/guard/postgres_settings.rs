//! Settings of the server, the database and the session that a guard must work under.

use std::time::Duration;

use bloom_guard::{GateState, PgSetup, PgTable};
use sqlx::{AssertSqlSafe, PgPool};
use test_servers::{PgBouncer, Postgres};

use crate::*;

const SCANS: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'";

#[tokio::test]
async fn polls_abort_no_serializable_writer() {
    for is_pooled in [false, true] {
        let postgres = Postgres::start_with(&["default_transaction_isolation=serializable"]).await;
        postgres.run(&format!("{ITEMS} CREATE TABLE stock AS SELECT 1 AS count")).await;
        Schema::Current.install(&postgres, "items").await;
        let bouncer = PgBouncer::start(postgres.port).await;
        let port = if is_pooled { bouncer.port } else { postgres.port };
        let pool = PgPool::connect_lazy(&Postgres::url_for("postgres", port)).unwrap();
        let gate = started(builder(PgTable::new(pool.clone(), "items", "id"))).await;
        for id in 500..505 {
            let mut writer = postgres.run("BEGIN; SELECT * FROM stock").await;
            postgres.run("UPDATE stock SET count = count + 1").await;
            assert!(is_refused(&gate, &id).await);
            let insert = format!("INSERT INTO items VALUES ({id}, ''); COMMIT");
            sqlx::raw_sql(AssertSqlSafe(insert)).execute(&mut writer).await.unwrap();
            assert!(!is_refused(&gate, &id).await);
        }
        let options = (*pool.connect_options()).clone().extra_float_digits(None);
        let pool = PgPool::connect_lazy_with(options);
        let isolation = sqlx::raw_sql("SHOW transaction_isolation").fetch_one(&pool).await.unwrap();
        assert_eq!(sqlx::Row::get::<&str, _>(&isolation, 0), "serializable", "nothing leaks");
    }
}

#[tokio::test]
async fn a_gate_closes_and_prunes_under_unusual_defaults() {
    let settings = [
        "default_transaction_read_only = on",
        "quote_all_identifiers = on",
        "standard_conforming_strings = off",
        "search_path = public",
        "default_transaction_isolation = 'repeatable read'",
    ];
    let mut postgres = Postgres::start().await;
    postgres.run(&format!("{ITEMS} CREATE TABLE links AS SELECT 'a' AS slug")).await;
    let defaults = settings.map(|setting| format!("ALTER ROLE app SET {setting};")).concat();
    postgres.run(&format!("CREATE ROLE app LOGIN SUPERUSER; {defaults}")).await;
    let table = PgTable::new(postgres.pool_as("app"), "links", "slug");
    table.install().await.unwrap();
    postgres.crash();
    postgres.resume().await;

    postgres.run("UPDATE bloom_guard.state SET retention = '1 second'").await;
    let gate = started::<String>(builder(table.clone())).await;
    postgres.run("INSERT INTO links VALUES ('b')").await;
    assert!(!is_refused(&gate, &"b".into()).await && is_refused(&gate, &"c".into()).await);
    eventually("it has pruned", async || postgres.number(LOGGED_KEYS).await == 0).await;
    assert_eq!(diagnosis(&table).await, "");
}

#[tokio::test]
#[ignore = "it needs Postgres 17"]
async fn a_scan_outlasts_the_transaction_timeout() {
    let postgres = Postgres::start_17().await;
    postgres.run(ITEMS).await;
    let table = PgTable::new(postgres.pool(), "items", "id");
    table.install().await.unwrap();
    postgres.run("ALTER ROLE postgres SET transaction_timeout = '400ms'").await;
    // The scan waits for this lock, which stands in for a large table.
    let mut lock = postgres.run("SET transaction_timeout = 0; BEGIN; LOCK items").await;
    let gate = builder::<i64>(table).start().await.unwrap();
    let slow = "SELECT count(*) FROM pg_stat_activity
                 WHERE wait_event = 'relation' AND xact_start < now() - interval '800 ms'";
    eventually("the scan has outlasted it", async || postgres.number(slow).await > 0).await;
    sqlx::raw_sql("COMMIT").execute(&mut lock).await.unwrap();
    assert_survives(&gate, 7).await;
}

#[tokio::test]
async fn the_doctor_finds_what_only_a_scan_or_a_poll_runs_into() {
    let postgres = Postgres::start().await;
    postgres.run(&format!("{ITEMS} CREATE ROLE app LOGIN")).await;
    let setup = PgSetup::new("items", "id").runtime_role("app");
    postgres.run(&setup.install_sql().unwrap()).await;
    let table = PgTable::with_setup(postgres.pool_as("app"), setup);
    assert_eq!(diagnosis(&table).await, "");

    let lock = postgres.run("BEGIN; LOCK items").await;
    assert!(diagnosis(&table).await.contains("lock timeout"));
    drop(lock);
    postgres
        .run("REVOKE EXECUTE ON FUNCTION pg_try_advisory_xact_lock(int, int) FROM PUBLIC")
        .await;
    assert!(diagnosis(&table).await.contains("pg_try_advisory_xact_lock"));
}

#[tokio::test]
async fn a_scan_whose_first_key_is_slow_gets_more_time() {
    let world = World::servers_with(&["shared_preload_libraries=pg_stat_statements"]).await;
    world.run("CREATE EXTENSION pg_stat_statements").await;
    let (proxy, too_long) = (&world.net().to_postgres, Duration::from_secs(31));
    proxy.hold_replies_after(Some("COPY ("));
    let gate = world.builder().start().await.unwrap();
    eventually("a scan waits for its first key", async || proxy.held() == 1).await;
    skip(too_long).await;
    eventually("it was given up", async || gate.status().build_error().is_some()).await;

    // A failed build rests for as long as it took.
    skip(too_long).await;
    eventually("the next scan waits", async || proxy.held() == 2).await;
    skip(too_long).await;
    proxy.hold_replies_after(None);
    gate.ready().await;
    let scans = "SELECT sum(calls)::int8 FROM pg_stat_statements WHERE query LIKE '%COPY (%'";
    assert_eq!(world.net().postgres.number(scans).await, 2);
}

/// Moves the guard's clock on, and lets its timers fire.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Postgres can tell a frozen client only on Linux.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_replica_that_freezes_in_mid_scan_loses_its_lock_and_its_slot() {
    let world = World::servers().await;
    world.run("CREATE TABLE links AS SELECT repeat('x', 1000) || n AS slug FROM generate_series(1, 40000) n").await;
    let (builder, net) = (world.install::<String>("links", "slug", None).await, world.net());
    net.to_postgres.hold_replies_after(Some("COPY ("));
    let _gate = builder.start().await.unwrap();
    let sending = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'";
    eventually("the server can't send", async || net.postgres.number(sending).await == 1).await;
    // A frozen process closes no connection either.
    net.to_postgres.silence();
    assert_eq!(net.postgres.number(SCANS).await, 1);
    eventually("the server has given up", async || net.postgres.number(sending).await == 0).await;
}

#[tokio::test]
async fn the_installers_encoding_and_keys_that_are_not_utf_8_do_no_harm() {
    let postgres = Postgres::start().await;
    for (encoding, bad_byte) in [("SQL_ASCII", "ff"), ("WIN1252", "81")] {
        let name = encoding.to_lowercase();
        postgres
            .run(&format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'"))
            .await;
        let pool = postgres.pool_on(&name);
        let insert = |good: &str| {
            let bad = format!("convert_from('\\x61{bad_byte}', '{encoding}')");
            AssertSqlSafe(format!("INSERT INTO links VALUES ({bad}), ('{good}')"))
        };
        sqlx::raw_sql("CREATE TABLE links (clé text)").execute(&pool).await.unwrap();
        sqlx::raw_sql(insert("café")).execute(&pool).await.unwrap();
        let table = PgTable::new(pool.clone(), "links", "clé");
        table.install().await.unwrap();
        let gate = started::<String>(builder(table)).await;
        sqlx::raw_sql(insert("thé")).execute(&pool).await.unwrap();
        for (key, is_absent) in [("café", false), ("thé", false), ("a", true)] {
            assert_eq!(is_refused(&gate, &key.into()).await, is_absent, "{key} in {encoding}");
        }
    }

    postgres.run("CREATE TABLE items (clé int)").await;
    let install = PgSetup::new("items", "clé").install_sql().unwrap();
    // The statement is parsed whole, and then runs under the other encoding.
    postgres.run(&format!("SET client_encoding = 'LATIN1'; {install}")).await;
    let gate = builder::<i32>(PgTable::new(postgres.pool(), "items", "clé")).start().await;
    until_gate(&gate.unwrap(), GateState::Closed).await;
}

#[tokio::test]
async fn a_publication_of_all_tables_carries_nothing_of_the_guards() {
    let (publisher, subscriber) =
        tokio::join!(Postgres::start_with(&["wal_level=logical"]), Postgres::start());
    let tables =
        "CREATE TABLE items (id bigint PRIMARY KEY); CREATE TABLE shops (id int PRIMARY KEY)";
    publisher.run(&format!("{tables}; CREATE PUBLICATION everything FOR ALL TABLES")).await;
    subscriber.run(tables).await;
    let url = publisher.url();
    subscriber
        .run(&format!("CREATE SUBSCRIPTION s CONNECTION '{url}' PUBLICATION everything"))
        .await;

    let [items, shops] = ["items", "shops"].map(|name| PgTable::new(publisher.pool(), name, "id"));
    items.install().await.unwrap();
    shops.install().await.unwrap();
    shops.uninstall().await.unwrap();
    let _gate = started::<i64>(builder(items).name("published")).await;
    publisher.run("INSERT INTO items VALUES (1); SELECT bloom_guard.prune()").await;
    publisher.run("INSERT INTO items VALUES (2)").await;
    let rows = "SELECT count(*) FROM items";
    eventually("the rows arrive", async || subscriber.number(rows).await == 2).await;
    assert!(logs_of("published").contains("new subscriber"));
}
