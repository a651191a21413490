//! Every way of writing a row that the triggers log. None may cost a rebuild.

use bloom_guard::{Gate, GateState, PgSetup, PgTable};
use test_servers::{PgBouncer, Postgres};

use crate::*;

pub(crate) const PARTITIONED: &str = "
    CREATE TABLE items (id bigint PRIMARY KEY, name text NOT NULL) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (1000);
    CREATE TABLE high PARTITION OF items FOR VALUES FROM (1000) TO (3000) PARTITION BY RANGE (id);
    CREATE TABLE high_a PARTITION OF high FOR VALUES FROM (1000) TO (2000);
    INSERT INTO items SELECT n, 'old' FROM generate_series(1, 100) n;";

/// Each statement makes its id exist, and the gate knows at once from the log alone.
async fn assert_logged(postgres: &Postgres, gate: &Gate<i64>, writes: &[(i64, &str)]) {
    let builds = gate.status().builds();
    for &(id, sql) in writes {
        assert!(is_refused(gate, &id).await, "before {sql}");
        postgres.run(sql).await;
        assert!(!is_refused(gate, &id).await && is_refused(gate, &-1).await, "after {sql}");
    }
    assert_eq!(gate.status().builds(), builds);
}

/// MERGE came with Postgres 15.
async fn has_merge(postgres: &Postgres) -> bool {
    postgres.number("SELECT current_setting('server_version_num')::int8").await >= 15_00_00
}

#[tokio::test]
async fn every_kind_of_statement_is_logged_with_updates_and_with_keys_only() {
    for setup in [PgSetup::new("items", "id"), PgSetup::new("items", "id").keys_only()] {
        let postgres = Postgres::start_with(&["max_prepared_transactions=2"]).await;
        postgres.run(ITEMS).await;
        postgres
            .run(
                "CREATE TABLE parents (id bigint PRIMARY KEY);
                 CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id = 508; RETURN NEW; END';
                 CREATE TRIGGER move BEFORE UPDATE ON items FOR EACH ROW WHEN (NEW.name = 'move') EXECUTE FUNCTION move();
                 INSERT INTO parents SELECT generate_series(1, 600);
                 ALTER TABLE items ADD FOREIGN KEY (id) REFERENCES parents ON UPDATE CASCADE;
                 CREATE ROLE writer; GRANT INSERT ON items TO writer",
            )
            .await;
        let table = PgTable::with_setup(postgres.pool(), setup);
        table.install().await.unwrap();
        let gate = started(builder(table)).await;
        postgres.run("BEGIN; INSERT INTO items VALUES (503, ''); PREPARE TRANSACTION 'p'").await;

        let writes = [
            (500, "INSERT INTO items VALUES (500, '') ON CONFLICT (id) DO UPDATE SET name = 'x'"),
            (501, "INSERT INTO items VALUES (1, '') ON CONFLICT (id) DO UPDATE SET id = 501"),
            (
                502,
                "BEGIN; SAVEPOINT a; INSERT INTO items VALUES (599, ''); ROLLBACK TO a;
                   SAVEPOINT b; INSERT INTO items VALUES (502, ''); RELEASE b; COMMIT",
            ),
            (503, "COMMIT PREPARED 'p'"),
            (504, "UPDATE items SET id = 504 WHERE id = 2"),
            (705, "UPDATE parents SET id = 705 WHERE id = 3"),
            (506, "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO items VALUES (506, ''); COMMIT"),
            (507, "SET session_replication_role = replica; INSERT INTO items VALUES (507, '')"),
            (508, "UPDATE items SET name = 'move' WHERE id = 4"),
            (509, "SET ROLE writer; INSERT INTO items VALUES (509, '')"),
            (510, "SET search_path = ''; INSERT INTO public.items VALUES (510, '')"),
        ];
        assert_logged(&postgres, &gate, &writes).await;
        assert!(is_refused(&gate, &599).await);
        if has_merge(&postgres).await {
            let merge = "MERGE INTO items USING (VALUES (511)) new (id) ON items.id = new.id
                         WHEN NOT MATCHED THEN INSERT VALUES (new.id, '')";
            assert_logged(&postgres, &gate, &[(511, merge)]).await;
        }

        let mut connection = postgres.run("SELECT").await;
        let mut copy = connection.copy_in_raw("COPY items FROM STDIN").await.unwrap();
        copy.send(&b"512\tcopied\n"[..]).await.unwrap();
        copy.finish().await.unwrap();
        assert!(!is_refused(&gate, &512).await);
    }
}

#[tokio::test]
async fn writes_to_partitions_are_logged() {
    let postgres = Postgres::start().await;
    let (_, gate) = gate_on(&postgres, PARTITIONED).await;
    let writes = [
        (500, "INSERT INTO items VALUES (500, '')"),
        (501, "INSERT INTO low VALUES (501, '')"),
        (1500, "SET session_replication_role = replica; INSERT INTO high_a VALUES (1500, '')"),
        (1501, "UPDATE items SET id = 1501 WHERE id = 1"),
    ];
    assert_logged(&postgres, &gate, &writes).await;
    if has_merge(&postgres).await {
        let merge = "MERGE INTO items USING (VALUES (2)) old (id) ON items.id = old.id
                     WHEN MATCHED THEN UPDATE SET id = 1502";
        assert_logged(&postgres, &gate, &[(1502, merge)]).await;
    }

    postgres.run("CREATE TABLE high_b PARTITION OF high FOR VALUES FROM (2000) TO (3000)").await;
    until_refused(&gate, &-1).await;
    assert_logged(&postgres, &gate, &[(2500, "INSERT INTO high_b VALUES (2500, '')")]).await;
}

#[tokio::test]
async fn rows_that_come_by_logical_replication_are_logged() {
    let (publisher, subscriber) =
        (Postgres::start_with(&["wal_level=logical"]).await, Postgres::start().await);
    publisher.run(&format!("{ITEMS} CREATE PUBLICATION items FOR TABLE items")).await;
    let (_, gate) =
        gate_on(&subscriber, "CREATE TABLE items (id bigint PRIMARY KEY, name text)").await;
    let subscribe =
        format!("CREATE SUBSCRIPTION items CONNECTION '{}' PUBLICATION items", publisher.url());
    subscriber.run(&subscribe).await;
    let until_rows = async |rows: i64| {
        eventually("rows arrive", async || {
            subscriber.number("SELECT count(*) FROM items").await == rows
        })
        .await;
    };

    until_rows(100).await;
    publisher.run("INSERT INTO items VALUES (500, '')").await;
    until_rows(101).await;
    assert!(
        !is_refused(&gate, &100).await
            && !is_refused(&gate, &500).await
            && is_refused(&gate, &-1).await
    );
    assert_eq!(gate.status().builds(), 1);
}

#[tokio::test]
async fn routine_maintenance_costs_no_rebuild() {
    let postgres = Postgres::start().await;
    let (table, gate) = gate_on(&postgres, ITEMS).await;
    let chores = [
        "VACUUM FULL items",
        "ANALYZE",
        "ALTER TABLE items ADD COLUMN note text",
        "CREATE INDEX ON items (name)",
        "GRANT SELECT ON items TO PUBLIC",
    ];
    for chore in chores {
        postgres.run(chore).await;
        assert!(is_refused(&gate, &-1).await, "{chore}");
    }
    table.install().await.unwrap();
    assert_logged(&postgres, &gate, &[(500, "INSERT INTO items VALUES (500, '')")]).await;
    assert_eq!(gate.status().builds(), 1);
}

#[tokio::test]
async fn a_guard_works_through_pgbouncer_and_notices_a_crash_behind_it() {
    let mut postgres = Postgres::start().await;
    postgres.run(ITEMS).await;
    let bouncer = PgBouncer::start(postgres.port).await;
    let pool = sqlx::PgPool::connect_lazy(&Postgres::url_for("postgres", bouncer.port)).unwrap();
    let table = PgTable::new(pool.clone(), "items", "id");
    table.install().await.unwrap();
    let gates = [started::<i64>(builder(table.clone())).await, started(builder(table)).await];
    // PgBouncer turns away the user's own pool too, and that is a loader's.
    assert_setup_error(cached(&gates[0], pool).await, &["extra_float_digits(None)"]);
    for id in 500..550 {
        postgres.run(&format!("INSERT INTO items VALUES ({id}, '')")).await;
        gates[0].rebuild();
        for gate in &gates {
            assert!(!is_refused(gate, &id).await && is_refused(gate, &-id).await);
            assert_eq!(gate.status().gate(), GateState::Closed);
        }
    }

    postgres.crash();
    postgres.resume().await;
    postgres.run("INSERT INTO items VALUES (600, '')").await;
    assert_survives(&gates[1], 600).await;
    assert!(gates[1].status().builds() > 1);
}

/// The cascade updates the moved row a second time, so its new key is also among the old ones.
#[tokio::test]
async fn a_key_that_one_statement_moves_and_then_updates_is_logged_as_new() {
    let postgres = Postgres::start().await;
    let tree = "CREATE TABLE items (id bigint PRIMARY KEY, parent bigint REFERENCES items ON UPDATE CASCADE);
                INSERT INTO items VALUES (1, NULL), (2, 1)";
    let (_, gate) = gate_on(&postgres, tree).await;
    assert_logged(&postgres, &gate, &[(502, "UPDATE items SET id = id + 500")]).await;
}

#[tokio::test]
async fn bulk_writes_are_logged_in_arrays_of_bounded_length() {
    let postgres = Postgres::start().await;
    let (_, gate) = gate_on(&postgres, ITEMS).await;
    let writes = [
        (5999, "INSERT INTO items SELECT n, '' FROM generate_series(1000, 5999) n"),
        (6999, "UPDATE items SET id = id + 1000 WHERE id >= 5700"),
        (
            7999,
            "WITH gone AS (DELETE FROM items WHERE id >= 6700 RETURNING id)
                INSERT INTO items SELECT id + 1000, '' FROM gone",
        ),
    ];
    assert_logged(&postgres, &gate, &writes).await;
    if has_merge(&postgres).await {
        let merge = "WITH other AS (INSERT INTO items VALUES (600, ''))
                     MERGE INTO items USING (VALUES (601)) new (id) ON false
                     WHEN NOT MATCHED THEN INSERT VALUES (new.id, '')";
        assert_logged(&postgres, &gate, &[(601, merge)]).await;
    }
    let longest = "SELECT coalesce(max(cardinality(keys)), 1)::int8 FROM bloom_guard.log";
    assert!(postgres.number(longest).await <= 200);
    assert_eq!(gate.status().filter().unwrap().keys() / 100, 57);
}

#[tokio::test]
async fn a_table_that_is_or_becomes_a_partition_is_followed_through_its_parent() {
    let postgres = Postgres::start().await;
    let (table, gate) = gate_on(&postgres, ITEMS).await;
    postgres
        .run(
            "CREATE TABLE parent (LIKE items) PARTITION BY RANGE (id);
             ALTER TABLE parent ATTACH PARTITION items DEFAULT; INSERT INTO parent VALUES (500, '');
             ALTER TABLE parent DETACH PARTITION items",
        )
        .await;
    assert_survives(&gate, 500).await;

    postgres.run("ALTER TABLE parent ATTACH PARTITION items DEFAULT").await;
    postgres.run("INSERT INTO parent VALUES (501, '')").await;
    assert!(!is_refused(&gate, &501).await);
    table.install().await.unwrap();
    assert_survives(&gate, 501).await;
    assert_logged(&postgres, &gate, &[(502, "INSERT INTO parent VALUES (502, '')")]).await;
}
