//! What MySQL and MariaDB can do to a reader of their binlog.

use std::time::Duration;

use bloom_guard::GateState;
use test_servers::{Flavor, Flow, MySql};

use crate::*;

on_mysql!(
    ordinary_writes_and_other_tables_ddl_cost_no_rebuild,
    a_build_has_a_prepared_insert_and_a_row_whose_delete_is_rolled_back,
    a_row_that_is_logged_but_not_yet_readable_is_not_cached_as_it_was,
    an_open_transaction_holds_up_no_read,
    a_write_that_is_logged_as_text_is_noticed,
    ddl_is_noticed_and_the_keys_place_is_read_again,
    a_row_that_is_logged_without_its_key_is_noticed,
    a_replace_that_resets_the_key_without_logging_it_is_noticed,
    compressed_rows_are_noticed,
    a_reset_that_ends_in_the_same_place_is_noticed,
    a_scan_gives_way_to_ddl,
    a_crash_or_a_purge_costs_a_scan_and_a_cut_does_not,
    a_primary_that_is_demoted_refuses_nothing,
    a_stream_that_stalls_opens_the_gate,
    an_unlogged_write_is_unknown_until_the_next_rebuild,
    every_type_of_column_can_come_before_the_key,
);

async fn gate(world: &World) -> bloom_guard::Gate<i64> {
    started(world.builder()).await
}

async fn ordinary_writes_and_other_tables_ddl_cost_no_rebuild(world: World) {
    world.run("CREATE TABLE others (id bigint); CREATE DATABASE elsewhere; CREATE TABLE elsewhere.items (id int)").await;
    world.run("CREATE TRIGGER copy AFTER INSERT ON others FOR EACH ROW INSERT INTO items VALUES (NEW.id, '')").await;
    // Two readers with one server id would evict each other.
    let gates = [gate(&world).await, gate(&world).await];
    for (id, sql) in (500..).zip([
        "REPLACE INTO items VALUES (ID, '')",
        "INSERT INTO items VALUES (1, '') ON DUPLICATE KEY UPDATE id = ID",
        "INSERT INTO others VALUES (ID)",
        "BEGIN; SAVEPOINT a; INSERT INTO items VALUES (-5, ''); ROLLBACK TO a; INSERT INTO items VALUES (ID, ''); COMMIT",
        "XA START 'a'; INSERT INTO items VALUES (ID, ''); XA END 'a'; XA PREPARE 'a'; XA COMMIT 'a'",
        "FLUSH BINARY LOGS; INSERT INTO items VALUES (ID, ''); FLUSH BINARY LOGS",
        "SET GLOBAL binlog_checksum = NONE; INSERT INTO items VALUES (ID, ''); FLUSH BINARY LOGS",
        "SET GLOBAL binlog_row_metadata = FULL; INSERT INTO items VALUES (ID, '')",
        "ANALYZE TABLE items; GRANT SELECT ON items TO app@localhost; ALTER TABLE others ADD x int; INSERT INTO items VALUES (ID, '')",
        "CREATE INDEX by_name ON items (name); CREATE TABLE copy SELECT * FROM items; INSERT INTO items VALUES (ID, '')",
        "USE elsewhere; INSERT INTO items VALUES (-1); TRUNCATE items; INSERT INTO shop.items VALUES (ID, '')",
    ]) {
        world.my().server.run(&sql.replace("ID", &id.to_string())).await;
        for gate in &gates {
            assert!(!is_refused(gate, &id).await && is_refused(gate, &-1).await, "{sql}");
            assert_eq!(gate.status().builds(), 1, "{sql}");
        }
    }
}

async fn a_build_has_a_prepared_insert_and_a_row_whose_delete_is_rolled_back(world: World) {
    let server = &world.my().server;
    let mut prepared = server
        .run("XA START 'a'; INSERT INTO items VALUES (500, 'new'); XA END 'a'; XA PREPARE 'a'")
        .await;
    let mut deleting = server.run("BEGIN; DELETE FROM items WHERE id = 7").await;
    let gate = gate(&world).await;
    sqlx::raw_sql("XA COMMIT 'a'").execute(&mut prepared).await.unwrap();
    sqlx::raw_sql("ROLLBACK").execute(&mut deleting).await.unwrap();
    assert!(!is_refused(&gate, &500).await && !is_refused(&gate, &7).await);
    assert!(is_refused(&gate, &501).await);
    assert_eq!((gate.status().builds(), gate.status().filter().unwrap().keys()), (1, 100));
}

/// The loader is a plain query. The row is found through a second index, which its writer does not touch.
async fn a_row_that_is_logged_but_not_yet_readable_is_not_cached_as_it_was(world: World) {
    let server = &world.my().server;
    world
        .run(
            "CREATE TABLE users (id int PRIMARY KEY, name text UNIQUE, bio text, team int, INDEX (team));
             CREATE TABLE teams (id int PRIMARY KEY, name text); CREATE TABLE notes (owner text PRIMARY KEY, note text);
             INSERT INTO users VALUES (1, 'own', 'old', NULL), (2, 'joined', '', NULL), (3, 'referring', '', 1);
             INSERT INTO teams VALUES (1, 'old'); INSERT INTO notes VALUES ('joined', 'old')",
        )
        .await;
    let gate = installed!(
        world,
        "users",
        "name",
        joins("notes", "owner"),
        refers_to("team", "teams", "id")
    );
    let query =
        "SELECT coalesce(note, teams.name, bio) FROM users LEFT JOIN teams ON teams.id = team
                   LEFT JOIN notes ON owner = users.name WHERE users.name = $1";
    let users = world.texts(&started(gate).await, query, |name: String| vec![name]).await;
    let (hold, release) = match server.flavor {
        Flavor::MySql => (
            "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so';
             SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = ON",
            "SET GLOBAL rpl_semi_sync_source_enabled = OFF",
        ),
        Flavor::MariaDb => (
            "SET GLOBAL rpl_semi_sync_master_timeout = 600000, GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC,
                 GLOBAL rpl_semi_sync_master_enabled = ON",
            "SET GLOBAL rpl_semi_sync_master_enabled = OFF",
        ),
    };
    let writes = "UPDATE users SET bio = 'V' WHERE id = 1; UPDATE notes SET note = 'V'; UPDATE teams SET name = 'V';
                  INSERT INTO users (id, name, bio) VALUES (LENGTH('V') + 10, 'V', 'V')";
    let read = async |new: &str| {
        users.catch_up().await.unwrap();
        let mut texts = Vec::new();
        for name in ["own", "joined", "referring", new] {
            texts.push(text_of(&users, name.to_owned()).await.unwrap_or("-".into()));
        }
        texts.join(" ")
    };

    let xa = format!("XA START 'a'; {}; XA END 'a'; XA PREPARE 'a'", writes.replace("'V'", "'xa'"));
    let mut prepared = server.run(&xa).await;
    assert_eq!(read("xa").await, "old old old -");
    sqlx::raw_sql("XA COMMIT 'a'").execute(&mut prepared).await.unwrap();
    assert_eq!(read("xa").await, "xa xa xa xa");

    server.run(hold).await;
    let commit = format!("BEGIN; {}; COMMIT", writes.replace("'V'", "'semi'"));
    tokio::join!(server.run(&commit), async {
        eventually("it is logged", async || !is_refused(users.gate(), &"semi".to_owned()).await)
            .await;
        assert_eq!(read("semi").await, "xa xa xa -");
        server.run(release).await;
    });
    assert_eq!(read("semi").await, "semi semi semi semi");
    let lookups = users.status().lookups();
    assert_eq!((&*read("semi").await, users.status().lookups()), ("semi semi semi semi", lookups));
}

async fn an_open_transaction_holds_up_no_read(world: World) {
    let replica = world.replica().await;
    let commit = world.begin("UPDATE items SET name = 'changed' WHERE id = 7").await;
    assert_name(&replica, 7, "old").await;
    until_cached(&replica, 8).await;
    commit.await;
    assert_name(&replica, 7, "changed").await;
    until_cached(&replica, 7).await;
}

async fn a_write_that_is_logged_as_text_is_noticed(world: World) {
    world.run("CREATE TABLE others (id bigint)").await;
    world.run("CREATE TRIGGER copy AFTER INSERT ON others FOR EACH ROW REPLACE INTO items VALUES (NEW.id, 'copied')").await;
    let replica = world.replica().await;
    until_cached(&replica, 7).await;
    world
        .my()
        .server
        .run("SET binlog_format = STATEMENT; /* BEGIN */ INSERT INTO others VALUES (500), (7)")
        .await;
    assert_survives(replica.gate(), 500).await;
    eventually("the update is seen", async || name_of(&replica, 7).await.unwrap() == "copied")
        .await;
}

async fn ddl_is_noticed_and_the_keys_place_is_read_again(world: World) {
    let gate = gate(&world).await;
    let copy = "CREATE TABLE copy LIKE items; INSERT INTO copy (id, name) VALUES (ID, '')";
    for (id, sql) in (500..).zip([
        "ALTER TABLE items ADD first bigint DEFAULT 0 FIRST; INSERT INTO items (id, name) VALUES (ID, '')".into(),
        "ALTER TABLE items MODIFY id bigint FIRST; INSERT INTO items (id, name) VALUES (ID, '')".into(),
        format!("{copy}; rename /* gh-ost */ table `shop`.`items` to `shop`.`old`, `shop`.`copy` to `shop`.`items`"),
        "/* a comment */ TRUNCATE items; INSERT INTO items (id, name) VALUES (ID, '')".into(),
        format!("{copy}; ALTER TABLE copy PARTITION BY HASH (id) PARTITIONS 1; USE mysql;
                 ALTER TABLE shop.copy EXCHANGE PARTITION p0 WITH TABLE shop.items"),
        "DROP DATABASE shop; CREATE DATABASE shop; CREATE TABLE shop.items SELECT 'a' AS name, ID AS id".into(),
    ]) {
        world.my().server.run(&sql.replace("ID", &id.to_string())).await;
        assert_survives(&gate, id).await;
        let builds = gate.status().builds();
        world.my().server.run(&format!("INSERT INTO items (id, name) VALUES ({id}0, '')")).await;
        assert!(!is_refused(&gate, &(id * 10)).await && is_refused(&gate, &-1).await, "{sql}");
        assert_eq!(gate.status().builds(), builds, "{sql}");
    }
    world.my().server.run("ALTER TABLE items DROP id").await;
    until_gate(&gate, GateState::Broken).await;
}

/// MySQL has no such names.
#[tokio::test]
async fn a_swap_is_noticed_if_its_names_begin_with_a_dot() {
    let world = World::on_mysql(Flavor::MariaDb, &[]).await;
    let gate = gate(&world).await;
    let swap = "CREATE TABLE copy LIKE items; INSERT INTO copy VALUES (500, '');
                RENAME TABLE copy TO next, .items TO old, next TO .items";
    world.my().server.run(swap).await;
    assert_survives(&gate, 500).await;
}

async fn a_row_that_is_logged_without_its_key_is_noticed(world: World) {
    world
        .run(
            "CREATE TABLE codes (id int PRIMARY KEY, code bigint DEFAULT 500 UNIQUE, name text, next bigint AS (code + 1) STORED);
             INSERT INTO codes (id, code, name) VALUES (1, 7, 'old'), (2, 8, 'old')",
        )
        .await;
    world.run("CREATE TRIGGER move BEFORE UPDATE ON codes FOR EACH ROW SET NEW.code = IF(NEW.name = 'moved', 600, NEW.code)").await;
    let gate = started(installed!(world, "codes", "code")).await;
    let generated = started(installed!(world, "codes", "next")).await;
    let names = world
        .texts(&gate, "SELECT name FROM codes WHERE code = $1", |code: i64| vec![code.to_string()])
        .await;
    let run = async |sql: &str| {
        drop(world.my().server.run(&format!("SET binlog_row_image = MINIMAL; {sql}")).await)
    };
    run("UPDATE codes SET name = 'moved' WHERE id = 2").await;
    assert_survives(&gate, 600).await;
    assert_survives(&generated, 601).await;
    run("INSERT INTO codes (id) VALUES (3)").await;
    assert_survives(&gate, 500).await;
    assert_survives(&generated, 501).await;
    world.run("CREATE TABLE bare (code bigint DEFAULT 700)").await;
    let bare = started(installed!(world, "bare", "code")).await;
    run("INSERT INTO bare VALUES ()").await;
    assert_survives(&bare, 700).await;

    world.run("DROP TRIGGER move").await;
    for (sql, name) in [
        ("UPDATE codes SET name = 'new' WHERE id = 1", Some("new")),
        ("DELETE FROM codes WHERE id = 1", None),
    ] {
        names.catch_up().await.unwrap();
        assert!(text_of(&names, 7).await.is_some());
        run(sql).await;
        names.catch_up().await.unwrap();
        assert_eq!(text_of(&names, 7).await.as_deref(), name);
    }
}

async fn a_replace_that_resets_the_key_without_logging_it_is_noticed(world: World) {
    let server = &world.my().server;
    world.run("CREATE TABLE codes (id int PRIMARY KEY, code bigint DEFAULT 500, name text); INSERT INTO codes VALUES (1, 7, '')").await;
    let (codes, items) = (started(installed!(world, "codes", "code")).await, gate(&world).await);
    server
        .run("SET binlog_row_image = MINIMAL; REPLACE INTO codes (id, name) VALUES (1, 'new')")
        .await;
    assert_survives(&codes, 500).await;

    world.run("CREATE TABLE users (id bigint AUTO_INCREMENT PRIMARY KEY, name text UNIQUE); INSERT INTO users VALUES (7, 'a')").await;
    let users = started(installed!(world, "users", "id")).await;
    server.run("SET binlog_row_image = MINIMAL; REPLACE INTO users (name) VALUES ('a')").await;
    assert_survives(&users, 8).await;

    // With no other unique index, only a row of the same key can be replaced.
    server.run("SET binlog_row_image = MINIMAL; UPDATE items SET name = 'new'").await;
    assert!(is_refused(&items, &500).await);
}

async fn compressed_rows_are_noticed(world: World) {
    let gate = gate(&world).await;
    let insert = "INSERT INTO items VALUES (500, REPEAT('a', 100))";
    let sql = match world.my().server.flavor {
        Flavor::MySql => format!("SET binlog_transaction_compression = ON; {insert}"),
        Flavor::MariaDb => format!(
            "SET GLOBAL log_bin_compress_min_len = 10, GLOBAL log_bin_compress = ON; {insert}; SET GLOBAL log_bin_compress = OFF"
        ),
    };
    world.my().server.run(&sql).await;
    assert_survives(&gate, 500).await;
    assert_eq!(gate.status().builds(), 2);
}

async fn a_reset_that_ends_in_the_same_place_is_noticed(world: World) {
    let (server, dir) = (&world.my().server, tempfile::tempdir().unwrap());
    let reset_and_insert =
        |id| format!("{}; INSERT INTO items VALUES ({id}, '')", server.reset_sql());
    server.run(&reset_and_insert(500)).await;
    let saving = || world.builder().snapshot_path(dir.path().join("items"));
    started(saving()).await.shutdown().await;
    let running = gate(&world).await;
    server.run(&reset_and_insert(501)).await;
    assert_survives(&running, 501).await;
    assert_survives(&started(saving()).await, 501).await;
}

/// MySQL counts a reset as soon as it begins to wait for other sessions.
#[tokio::test]
#[ignore = "it needs MySQL"]
async fn a_reset_that_waits_is_noticed_again_when_it_happens() {
    let world = World::on_mysql(Flavor::MySql, &[]).await;
    let server = &world.my().server;
    let reset_and_insert =
        |id| format!("{}; INSERT INTO items VALUES ({id}, '')", server.reset_sql());
    server.run(&format!("CREATE TABLE others (id int); {}", reset_and_insert(500))).await;
    let (holder, resets) =
        (server.run("LOCK TABLES others WRITE").await, server.status("Com_reset").await);
    let again = reset_and_insert(501);
    let (_, gates) = tokio::join!(server.run(&again), async {
        eventually("it is counted", async || server.status("Com_reset").await > resets).await;
        let table = world.my().database().table("items", "id");
        let quiet = || started::<i64>(builder(table.clone()).idle_poll(NEVER));
        let gates = [quiet().await, quiet().await];
        drop(holder);
        gates
    });
    world.insert(502).await;
    for gate in &gates {
        assert_survives(gate, 502).await;
        assert_survives(gate, 501).await;
    }
}

/// Every query on the table would queue behind that DDL.
async fn a_scan_gives_way_to_ddl(world: World) {
    let servers = world.my();
    world.run("CREATE TABLE long_keys (id varchar(1000)); INSERT INTO long_keys SELECT CONCAT(a.id, b.id, REPEAT('a', 990)) FROM items a, items b, (SELECT id FROM items LIMIT 4) c").await;
    // The server can't finish a scan that nobody reads.
    servers.to_server.hold_replies_after(Some("READ UNCOMMITTED"));
    let table = servers.readable_database().await.table("long_keys", "id");
    let gate = builder::<String>(table).start().await.unwrap();
    let scans = "SELECT info FROM information_schema.processlist WHERE user = 'app' AND info LIKE '%long_keys` guarded'";
    eventually("it scans", async || !servers.server.column(scans, 0).await.is_empty()).await;
    servers.server.run("SET lock_wait_timeout = 8; ALTER TABLE long_keys ADD note int").await;
    servers.to_server.hold_replies_after(None);
    until_refused(&gate, &"absent".to_owned()).await;
}

async fn a_crash_or_a_purge_costs_a_scan_and_a_cut_does_not(mut world: World) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("items");
    started(world.builder().snapshot_path(&path)).await.shutdown().await;
    world.insert(500).await;
    eventually("the binlog is purged", async || world.my().server.purge().await).await;
    let gate = started(world.builder().snapshot_path(&path)).await;
    assert!(!gate.status().filter().unwrap().is_from_snapshot());
    assert_survives(&gate, 500).await;

    world.my().to_server.cut();
    world.run("FLUSH BINARY LOGS; INSERT INTO items VALUES (501, '')").await;
    assert_survives(&gate, 501).await;
    assert_eq!(gate.status().builds(), 1);

    world.my_mut().server.crash();
    world.my_mut().server.resume().await;
    world.insert(502).await;
    assert_survives(&gate, 502).await;
    assert_eq!(gate.status().builds(), 2);
}

async fn a_primary_that_is_demoted_refuses_nothing(world: World) {
    let old = world.my();
    let new = MySql::start(old.server.flavor, &[]).await;
    new.run("CREATE TABLE items (id bigint PRIMARY KEY, name varchar(100) NOT NULL)").await;
    let gate = gate(&world).await;
    old.server.run("SET GLOBAL read_only = ON").await;
    until_gate(&gate, GateState::Broken).await;
    assert!(gate.status().cause().unwrap().contains("read-only"));
    new.run("INSERT INTO items VALUES (500, '')").await;
    old.to_server.redirect(new.port);
    assert_survives(&gate, 500).await;
}

/// So does a large transaction on another table, which takes a while to read past.
async fn a_stream_that_stalls_opens_the_gate(world: World) {
    let gate = started(world.builder().evidence_deadline(Duration::from_millis(250))).await;
    world.my().to_server.set(Flow::Stalled);
    world.insert(500).await;
    assert_eq!(gate.check(&500).await, bloom_guard::Verdict::Unverified);
    world.my().to_server.set(Flow::Open);
    world.run("CREATE TABLE others (data longblob); INSERT INTO others SELECT REPEAT('a', 1000000) FROM items LIMIT 30").await;
    world.insert(501).await;
    assert_survives(&gate, 501).await;
    assert_survives(&gate, 500).await;
    assert_eq!(gate.status().builds(), 1);
}

/// This is where the promise ends.
async fn an_unlogged_write_is_unknown_until_the_next_rebuild(world: World) {
    let gate = gate(&world).await;
    world.my().server.run("SET sql_log_bin = 0; INSERT INTO items VALUES (500, '')").await;
    assert!(is_refused(&gate, &500).await);
    rebuilt(&gate).await;
    assert!(!is_refused(&gate, &500).await);
}

async fn every_type_of_column_can_come_before_the_key(world: World) {
    let server = &world.my().server;
    let columns = [
        ("tinyint unsigned", "255"),
        ("mediumint", "-8388608"),
        ("decimal(65, 30)", "-1.5"),
        ("decimal(4, 4)", "0"),
        ("float", "1e30"),
        ("double", "-1e300"),
        ("bit(13)", "5"),
        ("year", "0"),
        ("date", "'0000-00-00'"),
        ("time", "'-838:59:59'"),
        ("time(1)", "'-00:00:01.5'"),
        ("time(4)", "'-01:00:00.0001'"),
        ("time(6)", "'-01:00:00.000001'"),
        ("datetime(3)", "'0000-00-00'"),
        ("timestamp(6) NULL", "NOW()"),
        ("char(255)", "'é'"),
        ("varchar(300)", "''"),
        ("tinyblob", "X'00'"),
        ("longtext", "'a'"),
        ("enum('a', 'b')", "'b'"),
        ("set('a', 'b')", "'a,b'"),
        ("json", r#"'{"a": [1, 2.5, null, "b"]}'"#),
        ("point", "POINT(1, 2)"),
        ("int", "NULL"),
        ("decimal(12, 5)", "1"),
        ("decimal(17, 8)", "1"),
        ("bit(8)", "1"),
        ("char(3)", "''"),
        ("varbinary(255)", "'a'"),
    ];
    let definitions: String =
        columns.iter().enumerate().map(|(n, (kind, _))| format!("c{n} {kind}, ")).collect();
    let values: String = columns.iter().map(|(_, value)| format!("{value}, ")).collect();
    let (hidden, more) = match server.flavor {
        Flavor::MySql => (
            "SET sql_generate_invisible_primary_key = ON, GLOBAL show_gipk_in_create_table_and_information_schema = OFF;",
            "INDEX ((id + 1))",
        ),
        Flavor::MariaDb => ("", "UNIQUE (c18, id)"),
    };
    server.run(&format!("{hidden} CREATE TABLE wide ({definitions} v int AS (id + 1) VIRTUAL, w int INVISIBLE, id bigint, {more})")).await;
    let gate = started::<i64>(installed!(world, "wide", "id")).await;
    server.run(&format!("INSERT INTO wide VALUES ({values} DEFAULT, 500)")).await;
    assert!(!is_refused(&gate, &500).await);
    let partly = if server.flavor == Flavor::MySql {
        "SET binlog_row_value_options = PARTIAL_JSON;"
    } else {
        ""
    };
    server
        .run(&format!("{partly} UPDATE wide SET c21 = JSON_SET(c21, '$.a[0]', 3), id = 501"))
        .await;
    assert!(!is_refused(&gate, &501).await && is_refused(&gate, &502).await);
    assert_eq!(gate.status().builds(), 1);
}
