//! Keys of two or three columns.

use axum::{Router, http::StatusCode, routing::get};
use bloom_guard::{BestEffortFeed, BloomGuard, Found, PgSetup, PgTable};
use uuid::Uuid;

use crate::*;

on_each_database!(
    the_scan_the_log_and_a_request_spell_a_key_alike,
    three_columns_of_each_kind_make_one_key,
    each_tenant_gets_its_own_row_and_its_own_changes,
    parts_of_the_wrong_kind_or_number_are_refused_at_start,
    a_snapshot_is_only_for_the_same_columns,
);

const PROJECTS: &str =
    "CREATE TABLE projects (org bigint, slug text, title text, UNIQUE (org, slug));
    INSERT INTO projects VALUES (1, 'café', 'first'), (2, 'café', 'second'), (3, NULL, 'no key')";

fn project(org: i64, slug: &str) -> (i64, String) {
    (org, slug.to_owned())
}

async fn the_scan_the_log_and_a_request_spell_a_key_alike(world: World) {
    let parts = ["", "a", "/", "a/b", "~", "~0", "~1", "'\"\\", "%s", "é ", "b/c"];
    let pairs = |tag: &'static str| {
        parts.map(|a| parts.map(|b| (a.to_owned(), format!("{b}{tag}")))).concat()
    };
    let insert = async |pairs: &[(String, String)]| {
        let row = |(a, b): &(String, String)| {
            format!("('{}', '{}')", a.replace('\'', "''"), b.replace('\'', "''"))
        };
        let rows: Vec<_> = pairs.iter().map(row).collect();
        world.run(&format!("INSERT INTO pairs VALUES {}", rows.join(", "))).await;
    };
    world.run("CREATE TABLE pairs (a text, b text); INSERT INTO pairs VALUES ('x/y', 'z'), ('n', NULL)").await;
    insert(&pairs("")).await;
    let gate = started(installed!(world, "pairs", "a", and_column("b"))).await;
    // Postgres logs a small statement and a large one in different ways.
    insert(&pairs("1")).await;
    insert(&[pairs("2"), pairs("3")].concat()).await;
    world.run("UPDATE pairs SET b = replace(b, '3', '4')").await;

    for key in ["", "1", "2", "4"].map(pairs).concat() {
        assert!(!is_refused(&gate, &key).await, "{key:?}");
    }
    for (a, b) in [("x", "y/z"), ("x~1y", "z"), ("n", ""), ("z", "x/y")] {
        assert!(is_refused(&gate, &(a.to_owned(), b.to_owned())).await, "{a:?} {b:?}");
    }
    assert_eq!(gate.status().builds(), 1);
}

async fn three_columns_of_each_kind_make_one_key(world: World) {
    let (column, prefix) = world.uuid_column();
    let id = Uuid::from_u128(0x0123_4567_89ab_cdef_fedc_ba98_7654_3210);
    let insert = |n| format!("INSERT INTO files VALUES ({prefix}'{}', {n}, 'a')", id.simple());
    world
        .run(&format!("CREATE TABLE files (owner {column}, n int, name text); {}", insert(-1)))
        .await;
    let gate = installed!(world, "files", "owner", and_column("n"), and_column("name"));
    let gate = started::<(Uuid, i32, String)>(gate).await;
    world.run(&insert(2)).await;
    let guard = BloomGuard::new(&gate)
        .route("/{owner}/{n}/{name}")
        .route_params("/v2/{x}/{name}/{n}/{owner}", &["owner", "n", "name"]);
    let app = Router::new()
        .route("/{owner}/{n}/{name}", get(async || ()))
        .route("/v2/{x}/{name}/{n}/{owner}", get(async || ()))
        .layer(guard);
    for (n, status) in [("-1", 200), ("002", 200), ("1", 404)] {
        assert_eq!(send(&app, &format!("GET /{}/{n}/a", id.simple())).await.0, status, "{n}");
        assert_eq!(send(&app, &format!("GET /v2/x/a/{n}/{id}")).await.0, status, "{n}");
    }
}

async fn each_tenant_gets_its_own_row_and_its_own_changes(world: World) {
    world.run(PROJECTS).await;
    world.run("CREATE TABLE notes (org bigint, project text, note text)").await;
    let gate = installed!(
        world,
        "projects",
        "org",
        and_column("slug"),
        joins("notes", "org"),
        and_column("project")
    );
    let query = "SELECT coalesce(note, title) FROM projects p
                   LEFT JOIN notes n ON (n.org, project) = (p.org, slug)
                  WHERE p.org = CAST($1 AS bigint) AND slug = $2";
    let titles = world
        .texts(&started(gate).await, query, |(org, slug): (i64, String)| {
            vec![org.to_string(), slug]
        })
        .await;
    let show = get(async |Found((title,)): Found<(String,)>| title);
    let guard = BloomGuard::new(&titles)
        .route("/{org}/{slug}")
        .route_with("/{slug}", |slug: String, request| {
            Some((request.uri.query()?.parse().ok()?, slug))
        });
    let app =
        Router::new().route("/{org}/{slug}", show.clone()).route("/{slug}", show).layer(guard);
    let both =
        async || [send(&app, "GET /1/caf%C3%A9").await.1, send(&app, "GET /caf%C3%A9?2").await.1];

    assert_eq!([both().await, both().await], [["first", "second"]; 2]);
    world.run("UPDATE projects SET title = 'new' WHERE org = 2").await;
    titles.catch_up().await.unwrap();
    assert_eq!(both().await, ["first", "new"]);
    world.run("INSERT INTO notes VALUES (1, 'café', 'noted')").await;
    titles.catch_up().await.unwrap();
    assert_eq!(both().await, ["noted", "new"]);

    let long = format!("GET /1/{}", "x".repeat(1025));
    for (request, status, body) in [
        ("GET /3/caf%C3%A9", 404, ""),
        ("GET /1/a%00b", 400, "NUL"),
        (&long, 400, "longer than 1024 bytes"),
        ("GET /one/a", 400, "malformed"),
        ("GET /caf%C3%A9", 400, "missing"),
    ] {
        let answer = send(&app, request).await;
        assert!(answer.0 == status && answer.1.contains(body), "{request}: {answer:?}");
    }
    assert_eq!(titles.status().lookups(), 4);
}

async fn parts_of_the_wrong_kind_or_number_are_refused_at_start(world: World) {
    world.run(PROJECTS).await;
    let swapped: bloom_guard::GateBuilder<(String, i64)> =
        installed!(world, "projects", "org", and_column("slug"));
    assert_setup_error(swapped.start().await, &["projects", "org", "slug", "Fix"]);
    let short: bloom_guard::GateBuilder<i64> =
        installed!(world, "projects", "org", and_column("slug"));
    assert_setup_error(short.start().await, &["the guard's key is an integer"]);
}

async fn a_snapshot_is_only_for_the_same_columns(world: World) {
    let dir = tempfile::tempdir().unwrap();
    world.run(PROJECTS).await;
    let path = dir.path().join("projects");
    for (column, is_resumed) in [("slug", false), ("slug", true), ("title", false)] {
        let gate = installed!(world, "projects", "org", and_column(column));
        let gate = started(gate.snapshot_path(&path)).await;
        assert_eq!(gate.status().filter().unwrap().is_from_snapshot(), is_resumed);
        assert_eq!(is_refused(&gate, &project(1, "café")).await, column == "title");
        gate.shutdown().await;
    }
}

#[tokio::test]
async fn ddl_on_any_of_the_columns_is_noticed_and_row_triggers_log_the_same() {
    let world = World::servers().await;
    world
        .run(
            "CREATE TABLE projects (org bigint, slug text, title text) PARTITION BY LIST (org);
             CREATE TABLE rest PARTITION OF projects DEFAULT; INSERT INTO projects VALUES (1, 'a/b', 't')",
        )
        .await;
    let setup = PgSetup::new("projects", "org").and_column("slug").keys_only();
    let table = PgTable::with_setup(world.net().pool(), setup);
    table.install().await.unwrap();
    let gate = started(builder(table.clone())).await;
    assert_eq!(diagnosis(&table).await, "");

    world.run("UPDATE projects SET slug = 'c~d'").await;
    world
        .run(
            "CREATE TABLE two (LIKE projects); INSERT INTO two VALUES (2, 'e/f');
               ALTER TABLE projects ATTACH PARTITION two FOR VALUES IN (2)",
        )
        .await;
    assert!(
        !is_refused(&gate, &project(1, "c~d")).await
            && !is_refused(&gate, &project(2, "e/f")).await
    );
    assert_eq!(gate.status().builds(), 1);

    world
        .run("ALTER TABLE projects RENAME slug TO old; ALTER TABLE projects RENAME title TO slug")
        .await;
    assert!(!is_refused(&gate, &project(1, "t")).await);
    until_refused(&gate, &project(1, "absent")).await;
    world.run("UPDATE projects SET slug = 'u'").await;
    assert!(!is_refused(&gate, &project(1, "u")).await);

    table.uninstall().await.unwrap();
    let ours = "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'projects'::regclass";
    assert_eq!(world.net().postgres.number(ours).await, 0);
}

#[tokio::test]
async fn a_role_sees_the_keys_only_if_it_may_read_every_column() {
    let world = World::servers().await;
    let postgres = &world.net().postgres;
    world.run(&format!("{PROJECTS}; CREATE ROLE app LOGIN")).await;
    let setup = PgSetup::new("projects", "org").and_column("slug").runtime_role("app");
    postgres.run(&setup.install_sql().unwrap()).await;
    let gate = started(builder(PgTable::with_setup(postgres.pool_as("app"), setup))).await;
    world.run("INSERT INTO projects VALUES (4, 'seen')").await;
    assert!(!is_refused(&gate, &project(4, "seen")).await);
    assert_eq!(gate.status().builds(), 1);

    let may_see = "SELECT count(*) FROM bloom_guard.follow(
        '{2}', '{NULL}', '{t}', '{3:3:}', 100, false) WHERE detail = '4/seen'";
    for (rights, count) in [("org, slug", 1), ("org", 0)] {
        world
            .run(&format!(
                "REVOKE ALL ON projects FROM app; GRANT SELECT ({rights}) ON projects TO app"
            ))
            .await;
        let seen: i64 =
            sqlx::query_scalar(may_see).fetch_one(&postgres.pool_as("app")).await.unwrap();
        assert_eq!(seen, count, "{rights}");
    }
}

#[tokio::test]
async fn a_feed_takes_them_too() {
    let keys = || futures_util::stream::iter([Ok::<_, std::io::Error>(project(1, "A/b"))]);
    let feed = BestEffortFeed::new("projects", keys);
    let gate = started(builder(feed.clone())).await;
    feed.insert(&project(2, "c"));
    let app = Router::new()
        .route("/{a}/{b}", get(async || ()))
        .layer(BloomGuard::new(&gate).route("/{a}/{b}"));
    for (path, status) in
        [("/1/A%2Fb", StatusCode::OK), ("/2/c", StatusCode::OK), ("/1/c", StatusCode::NOT_FOUND)]
    {
        assert_eq!(send(&app, &format!("GET {path}")).await.0, status, "{path}");
    }
}

#[test]
fn a_set_up_with_the_wrong_number_of_columns_is_refused() {
    let pair = || PgSetup::new("t", "a").and_column("b");
    assert_setup_error(pair().and_column("c").and_column("d").install_sql(), &["at most 3"]);
    assert_setup_error(pair().and_column("a").install_sql(), &["twice"]);
    assert_setup_error(pair().joins("u", "a").install_sql(), &["needs 2", "and_column"]);
}

#[tokio::test]
async fn parameters_of_one_name_count_in_their_order() {
    let table = bloom_guard::MemoryTable::new("projects");
    table.insert((1_i64, 8_i64), ());
    let gate = started(builder(table)).await;
    let app = Router::new()
        .nest("/orgs/{id}", Router::new().route("/projects/{id}", get(async || ())))
        .layer(BloomGuard::new(&gate).route("/orgs/{id}/projects/{id}"));
    assert_eq!(send(&app, "GET /orgs/1/projects/8").await.0, StatusCode::OK);
    assert_eq!(send(&app, "GET /orgs/8/projects/1").await.0, StatusCode::NOT_FOUND);
}
