//! From the released schema to today's.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use bloom_guard::{PgSetup, PgTable};
use test_servers::{Flow, Postgres};

use crate::{postgres_writes::PARTITIONED, *};

const VERSION: &str = "SELECT version::int8 FROM bloom_guard.state";

#[tokio::test]
async fn on_the_released_schema_a_start_says_what_is_missing() {
    let world = World::on_schema(Schema::V1).await;
    started(world.builder().name("not-upgraded")).await;
    let log = logs_of("not-upgraded");
    assert!(log.contains("WARN") && log.contains("schema 1") && log.contains("Fix"), "{log}");
}

#[tokio::test]
async fn an_upgrade_keeps_the_filter_the_snapshot_the_cache_and_the_retention() {
    let (world, dir) = (World::on_schema(Schema::V1).await, tempfile::tempdir().unwrap());
    let (net, path) = (world.net(), dir.path().join("snapshot"));
    world
        .run("CREATE TABLE shops (id int); UPDATE bloom_guard.state SET retention = '3 hours'")
        .await;
    started(world.builder().snapshot_path(&path)).await.shutdown().await;
    let replica = world.replica().await;
    until_cached(&replica, 7).await;
    until_cached(&replica, 8).await;

    net.to_postgres.set(Flow::Refused);
    world.insert(500).await;
    world.rename(7, "changed").await;
    // The first install upgrades what all tables share, and the second this table's triggers.
    for (table, id) in [("shops", 501), ("items", 502)] {
        Schema::Current.install(&net.postgres, table, "id", None).await;
        world.insert(id).await;
    }
    net.to_postgres.set(Flow::Open);

    let restarted = started(world.builder().snapshot_path(&path)).await;
    assert!(restarted.status().filter().unwrap().is_from_snapshot());
    for id in 500..=502 {
        assert_survives(&restarted, id).await;
        assert_survives(replica.gate(), id).await;
    }
    eventually("it is in step", async || replica.catch_up().await.is_ok()).await;
    let lookups = replica.status().lookups();
    assert_name(&replica, 7, "changed").await;
    assert_name(&replica, 8, "old").await;
    assert_eq!((replica.status().builds(), replica.status().lookups() - lookups), (1, 1));
    let kept = "SELECT version::int8 FROM bloom_guard.state WHERE retention = '3 hours'";
    assert_eq!(net.postgres.number(kept).await, 3);
}

#[tokio::test]
async fn an_upgrade_hides_nothing_that_a_replica_has_missed() {
    let missed = [
        "ALTER TABLE items DISABLE TRIGGER ALL; INSERT INTO items VALUES (500, '')",
        "INSERT INTO items VALUES (500, ''); TRUNCATE bloom_guard.log",
        "INSERT INTO items VALUES (500, ''); DROP TABLE bloom_guard.log",
        // More than the upgrade carries over follows the row.
        "INSERT INTO items VALUES (500, ''); COMMIT;
         INSERT INTO bloom_guard.log (source, op, key) SELECT 1, 'u', '1' FROM generate_series(1, 200000)",
    ];
    for accident in missed {
        let world = World::on_schema(Schema::V1).await;
        let (gate, net) = (started(world.builder()).await, world.net());
        net.to_postgres.set(Flow::Refused);
        world.run(accident).await;
        Schema::Current.install(&net.postgres, "items", "id", None).await;
        net.to_postgres.set(Flow::Open);
        assert_survives(&gate, 500).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_under_writes_waits_for_a_long_transaction_and_lets_others_pass() {
    for create in [ITEMS, PARTITIONED] {
        let postgres = Postgres::start().await;
        let (table, gate) = Schema::V1.gate_on(&postgres, create).await;
        let mut slow = postgres.run("BEGIN; INSERT INTO items VALUES (200, '')").await;
        let (last, is_done) = (AtomicI64::new(200), AtomicBool::new(false));
        let upgrade = async {
            table.install().await.unwrap();
            is_done.store(true, Relaxed);
        };
        let write = async {
            while !is_done.load(Relaxed) {
                let id = last.load(Relaxed) + 1;
                postgres.run(&format!("INSERT INTO items VALUES ({id}, '')")).await;
                assert!(!is_refused(&gate, &id).await);
                last.store(id, Relaxed);
            }
        };
        let commit_late = async {
            until_waiting_for_locks(&postgres, 1).await;
            let before = last.load(Relaxed);
            eventually("writes get past it", async || last.load(Relaxed) > before + 5).await;
            assert!(!is_done.load(Relaxed));
            sqlx::raw_sql("COMMIT").execute(&mut slow).await.unwrap();
        };
        tokio::join!(upgrade, write, commit_late);
        for id in 200..=last.load(Relaxed) {
            assert_survives(&gate, id).await;
        }
        assert_eq!(postgres.number(VERSION).await, 3);
    }
}

#[tokio::test]
async fn an_upgrade_from_an_old_snapshot_loses_no_row() {
    let world = World::on_schema(Schema::V1).await;
    let (gate, net) = (started(world.builder()).await, world.net());
    net.to_postgres.set(Flow::Refused);
    let mut migrator = net.postgres.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    world.insert(500).await;
    let upgrade = PgSetup::new("items", "id").install_sql().unwrap() + "COMMIT";
    sqlx::raw_sql(sqlx::AssertSqlSafe(upgrade)).execute(&mut migrator).await.unwrap();
    net.to_postgres.set(Flow::Open);
    assert_survives(&gate, 500).await;
}

#[tokio::test]
async fn the_released_install_sql_still_runs_and_undoes_nothing() {
    let postgres = Postgres::start().await;
    let (_, gate) = gate_on(&postgres, ITEMS).await;
    postgres.run("CREATE TABLE shops (id int); CREATE ROLE app LOGIN").await;
    for table in ["items", "shops"] {
        Schema::V1.install(&postgres, table, "id", None).await;
    }
    postgres.run(&Schema::released_grant("app", "shops")).await;
    let shops = started(builder(PgTable::new(postgres.pool_as("app"), "shops", "id"))).await;
    postgres.run("INSERT INTO items VALUES (500, ''); INSERT INTO shops VALUES (501)").await;
    assert_survives(&gate, 500).await;
    assert_survives(&shops, 501).await;
    assert_eq!((gate.status().builds(), postgres.number(VERSION).await), (1, 3));
}

#[tokio::test]
async fn a_role_that_could_dump_the_schema_still_can() {
    let postgres = Postgres::start().await;
    let (table, _gate) = Schema::V1.gate_on(&postgres, ITEMS).await;
    postgres
        .run("CREATE ROLE backup; GRANT SELECT ON ALL TABLES IN SCHEMA bloom_guard TO backup")
        .await;
    table.install().await.unwrap();
    let readable = "SELECT count(*) FROM pg_class WHERE relnamespace = 'bloom_guard'::regnamespace
                       AND relkind = 'r' AND has_table_privilege('backup', oid, 'SELECT')";
    assert_eq!(postgres.number(readable).await, 4);
}

/// The upgrade holds one table and waits for the other, whose writer then wants the first.
#[tokio::test]
async fn an_install_gives_way_before_postgres_would_call_a_writer_deadlocked() {
    let postgres = Postgres::start().await;
    postgres.run(&format!("{ITEMS} CREATE TABLE labels (item bigint)")).await;
    Schema::V1.install(&postgres, "items", "id", None).await;
    let table =
        PgTable::with_setup(postgres.pool(), PgSetup::new("items", "id").joins("labels", "item"));
    let mut writer = postgres.run("BEGIN; ANALYZE labels").await;
    let write = async {
        until_waiting_for_locks(&postgres, 1).await;
        let insert = "SET LOCAL lock_timeout = '950ms'; INSERT INTO items VALUES (500, ''); COMMIT";
        sqlx::raw_sql(insert).execute(&mut writer).await.unwrap();
    };
    tokio::join!(table.install(), write).0.unwrap();
    let deadlocks = "SELECT sum(deadlocks)::int8 FROM pg_stat_database";
    assert_eq!(postgres.number(deadlocks).await, 0);
}

#[tokio::test]
async fn an_upgrade_from_schema_2_keeps_the_filter_and_the_cache_and_frees_the_keys_type() {
    for keys_only in [false, true] {
        let postgres = Postgres::start().await;
        let mut released = schema::SCHEMA_2_SQL.replace(r#""products""#, r#""items""#);
        let mut setup = PgSetup::new("items", "id");
        if keys_only {
            released =
                released.replace("ARRAY['id']::name[], true);", "ARRAY['id']::name[], false);");
            setup = setup.keys_only();
        }
        postgres.run(&format!("{ITEMS} {released}")).await;
        let table = PgTable::with_setup(postgres.pool(), setup);
        let gate = started(builder(table.clone()).name("on-schema-2")).await;
        assert!(logs_of("on-schema-2").contains("schema 2"));
        let replica = cached(&gate, postgres.pool()).await.ok();
        assert_eq!(replica.is_none(), keys_only);
        if let Some(replica) = &replica {
            until_cached(replica, 7).await;
        }

        table.install().await.unwrap();
        // A replica of that release may run its own install at its next start.
        postgres.run(&format!("{released} UPDATE items SET id = 500 WHERE id = 1")).await;
        assert_survives(&gate, 500).await;
        assert_eq!((gate.status().builds(), postgres.number(VERSION).await), (1, 3));
        if let Some(replica) = &replica {
            replica.catch_up().await.unwrap();
            assert_name(replica, 7, "old").await;
            assert_eq!(replica.status().lookups(), 1);
        }
        postgres.run("ALTER TABLE items ALTER id TYPE int").await;
    }
}
