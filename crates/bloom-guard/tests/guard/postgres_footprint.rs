//! What is installed in Postgres takes nothing from the application.

use bloom_guard::{PgSetup, PgTable};
use test_servers::Postgres;

use crate::{postgres_writes::PARTITIONED, *};

const LOG_ROWS: &str = "SELECT count(*) FROM bloom_guard.log";

async fn install(postgres: &Postgres, setup: &PgSetup) {
    postgres.run(&setup.install_sql().unwrap()).await;
}

#[tokio::test]
async fn a_migration_may_widen_the_key_under_keys_only_triggers() {
    let postgres = Postgres::start().await;
    postgres
        .run(
            "CREATE TABLE plain (id int, name varchar(50), note text);
             CREATE TABLE split (LIKE plain) PARTITION BY LIST (note);
             CREATE TABLE rest PARTITION OF split DEFAULT",
        )
        .await;
    for table in ["plain", "split"] {
        let [ids, names] = ["id", "name"].map(|key| PgSetup::new(table, key).keys_only());
        install(&postgres, &ids).await;
        install(&postgres, &names).await;
        let gate = started(builder(PgTable::with_setup(postgres.pool(), ids))).await;
        let mut writer = postgres
            .run(&format!("INSERT INTO {table} VALUES (1, 'a'); UPDATE {table} SET id = 2"))
            .await;
        let widen = format!(
            "ALTER TABLE {table} ALTER id TYPE bigint, ALTER name TYPE varchar(100);
             UPDATE {table} SET id = 5000000000"
        );
        sqlx::raw_sql(sqlx::AssertSqlSafe(widen)).execute(&mut writer).await.unwrap();
        assert_survives(&gate, 5_000_000_000).await;

        let logged = postgres.number(LOG_ROWS).await;
        postgres.run(&format!("UPDATE {table} SET note = 'no key has changed'")).await;
        assert_eq!(postgres.number(LOG_ROWS).await, logged);
        postgres.run(&format!("UPDATE {table} SET id = 7")).await;
        assert_survives(&gate, 7).await;
    }
}

#[tokio::test]
async fn a_role_that_could_dump_the_database_still_can_and_no_other_sees_the_log() {
    let postgres = Postgres::start().await;
    postgres
        .run(&format!(
            "{ITEMS} CREATE TABLE shops (id int); CREATE ROLE backup LOGIN; CREATE ROLE clerk;
             GRANT SELECT ON ALL TABLES IN SCHEMA public TO backup; GRANT SELECT ON shops TO clerk"
        ))
        .await;
    let dumps = || {
        let mut dump = postgres.tool("pg_dump", &std::env::temp_dir());
        dump.args(["-U", "backup", "postgres"]).output().unwrap().status.success()
    };
    let readers = "SELECT count(*) FROM pg_roles WHERE rolname IN ('backup', 'clerk')
                      AND has_table_privilege(oid, 'bloom_guard.log', 'SELECT')";
    assert!(dumps());
    install(&postgres, &PgSetup::new("items", "id")).await;
    assert!(dumps());
    assert_eq!(postgres.number(readers).await, 1);

    postgres.run("CREATE TABLE secrets (id int)").await;
    install(&postgres, &PgSetup::new("secrets", "id")).await;
    assert_eq!(postgres.number(readers).await, 0);
}

#[tokio::test]
async fn a_gate_gets_and_needs_only_its_keys_columns_and_the_uninstall_takes_them_back() {
    for (create, had) in [(ITEMS, 0), (PARTITIONED, 0), (ITEMS, 1)] {
        let postgres = Postgres::start().await;
        postgres.run(&format!("{create}; CREATE ROLE app LOGIN")).await;
        if had == 1 {
            postgres.run("GRANT SELECT (id) ON items TO app").await;
        }
        let readable = "SELECT count(*) FROM unnest('{id,name}'::text[]) name
                         WHERE has_column_privilege('app', 'items', name, 'SELECT')";
        let setup = PgSetup::new("items", "id").runtime_role("app");
        install(&postgres, &setup).await;
        assert_eq!(postgres.number(readable).await, 1);

        let table = PgTable::with_setup(postgres.pool_as("app"), setup.clone());
        assert_eq!(diagnosis(&table).await, "");
        let gate = started(builder(table)).await;
        postgres.run("INSERT INTO items VALUES (500, '')").await;
        assert_survives(&gate, 500).await;
        assert_setup_error(cached(&gate, postgres.pool_as("app")).await, &["permission", "Fix"]);

        postgres.run(&PgSetup::new("items", "id").uninstall_sql().unwrap()).await;
        assert_eq!(postgres.number(readable).await, had);
    }
}

#[tokio::test]
async fn writers_bound_the_log_while_no_replica_runs() {
    let postgres = Postgres::start().await;
    postgres.run(ITEMS).await;
    install(&postgres, &PgSetup::new("items", "id")).await;
    postgres.run("UPDATE bloom_guard.state SET retention = '0'").await;
    let one_by_one = "DO 'BEGIN FOR n IN 1..6000 LOOP
        UPDATE items SET name = n WHERE id = n % 100 + 1; COMMIT; END LOOP; END'";
    let mut writer = postgres.run("SET synchronous_commit = off").await;
    for isolation in ["read committed", "serializable"] {
        let set = format!("SET default_transaction_isolation = '{isolation}'");
        sqlx::raw_sql(sqlx::AssertSqlSafe(set)).execute(&mut writer).await.unwrap();
        sqlx::raw_sql(one_by_one).execute(&mut writer).await.unwrap();
        assert!(postgres.number(LOG_ROWS).await < 3000, "{isolation}");
    }

    // A crash empties the table that says what is old.
    postgres.run("DELETE FROM bloom_guard.epoch; TRUNCATE bloom_guard.log").await;
    postgres.run("INSERT INTO items SELECT n, '' FROM generate_series(101, 20000) n").await;
    for _ in 0..8 {
        postgres.run("UPDATE items SET name = 'in bulk'").await;
    }
    assert!(postgres.number(LOGGED_KEYS).await <= 60_000);
}

#[tokio::test]
async fn a_writer_that_prunes_holds_up_no_other_and_hides_no_row() {
    let (world, dir) = (World::servers().await, tempfile::tempdir().unwrap());
    let postgres = &world.net().postgres;
    let saving = || world.builder().snapshot_path(dir.path().join("items"));
    started(saving()).await.shutdown().await;
    world.run("UPDATE bloom_guard.state SET retention = '0'").await;
    for first in [1000, 2000, 3000] {
        world.insert_range(first, first + 500).await;
    }
    let bulk =
        |first| format!("INSERT INTO items SELECT {first} + n, '' FROM generate_series(1, 500) n");
    let open = postgres.run(&format!("BEGIN; {}", bulk(4000))).await;
    postgres.run(&format!("SET statement_timeout = '10s'; {}", bulk(5000))).await;
    drop(open);
    world.run("UPDATE bloom_guard.state SET retention = '1 hour'").await;
    assert_survives(&started(saving()).await, 1000).await;
}

#[tokio::test]
async fn polls_do_not_read_an_open_transactions_log_rows() {
    let postgres = Postgres::start().await;
    let (_, gate) = gate_on(&postgres, ITEMS).await;
    let _import = postgres
        .run("BEGIN; DO 'BEGIN FOR n IN 1000..6000 LOOP INSERT INTO items VALUES (n, n); END LOOP; END'")
        .await;
    // With no later commit the transaction lies past the snapshot's end, and with one inside it.
    for commit in ["SELECT 1", "SELECT pg_current_xact_id()"] {
        postgres.run(commit).await;
        assert!(is_refused(&gate, &1000).await);
        let read = "SELECT pg_stat_get_xact_tuples_returned('bloom_guard.log_source_xid_idx'::regclass)
                      FROM (SELECT count(*) FROM bloom_guard.follow(
                          '{1}', '{NULL}', '{false}', ARRAY[pg_current_snapshot()], 100, false)) poll";
        assert!(postgres.number(read).await < 100, "{commit}");
    }
}

#[tokio::test]
async fn a_row_type_that_does_not_fit_the_query_fails_the_start() {
    let postgres = Postgres::start().await;
    let (_, gate) =
        gate_on(&postgres, "CREATE TABLE items (id serial PRIMARY KEY, name text)").await;
    assert_setup_error(cached(&gate, postgres.pool()).await, &["\"id\"", "i64", "INT4", "Fix"]);
    let start = async |query: &'static str| {
        let loader = bloom_guard::PgLoader::<Item>::new(postgres.pool(), query);
        gate.read_through(bloom_guard::MemoryCache::new(1 << 20), loader).start().await
    };
    assert_setup_error(start("SELECT id::int8 FROM items WHERE id = $1").await, &["name", "Fix"]);
    assert_setup_error(
        start("SELECT id::int8, now() AS name FROM items WHERE id = $1").await,
        &["TIMESTAMPTZ"],
    );
    start("SELECT id::int8, name, point(1, 2) FROM items WHERE id = $1").await.unwrap();
}
