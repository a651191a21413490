//! The layer refuses absent keys, and changes no other answer.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{
    Router,
    body::Body,
    extract::Path,
    http::{Request, Response, StatusCode},
    middleware::{Next, from_fn},
    response::IntoResponse,
    routing::get,
};
use bloom_guard::{AdminRouter, BloomGuard, Found, Outcome, admin_router};
use tower::{Layer, ServiceExt, service_fn};

use crate::*;

on_each_backend!(the_layer_changes_no_status, the_404_is_the_same_from_every_stage);

async fn show(Found(item): Found<Item>) -> String {
    item.name
}

/// A handler that does its own loading.
async fn own(Path(id): Path<i64>) -> StatusCode {
    if (1..=100).contains(&id) { StatusCode::OK } else { StatusCode::NOT_FOUND }
}

async fn the_layer_changes_no_status(world: World) {
    let replica = world.replica().await;
    let app = |items: Router| {
        items
            .route("/users/{id}", get(async || "everyone exists"))
            .route("/items/new", get(async || "a form"))
            .nest("/other", Router::new().route("/items/{id}", get(async || "other items")))
    };
    let plain = || Router::new().route("/items/{id}", get(own).put(async || StatusCode::CREATED));
    let found = || Router::new().route("/items/{id}", get(show).put(async || StatusCode::CREATED));
    let alone = BloomGuard::new(replica.gate());
    let unguarded = app(plain());
    let guarded = [
        app(plain()).layer(alone.clone().route("/items/{id}")),
        app(plain().route_layer(alone.param("id"))),
        app(found()).layer(BloomGuard::new(&replica).route("/items/{id}")),
    ];

    let ids = "7 007 +7 %37 %2B7 -0 500 -500 7.0 7x 0x7 %207 %00 %FF 99999999999999999999 new 7/ 7/x 7?id=500";
    let paths = ids.split(' ').map(|id| format!("/items/{id}"));
    let elsewhere = ["/users/500", "/other/items/500", "/items", "/items/", "/"].map(String::from);
    for path in paths.chain(elsewhere) {
        for method in ["GET", "HEAD", "PUT", "POST", "OPTIONS"] {
            let request = format!("{method} {path}");
            let expected = send(&unguarded, &request).await.0;
            for (variant, app) in guarded.iter().enumerate() {
                assert_eq!(send(app, &request).await.0, expected, "{request} on variant {variant}");
            }
        }
    }
    // -0, 500 and -500, by GET and HEAD, on three variants.
    assert_eq!(replica.status().requests(Outcome::Gate), 3 * 2 * 3);
}

async fn the_404_is_the_same_from_every_stage(world: World) {
    let replica = world.replica_with(world.builder().validator(|id| *id != 13)).await;
    let layer = BloomGuard::new(&replica)
        .not_found(|id| (StatusCode::NOT_FOUND, format!("no item {id}")))
        .route("/items/{id}");
    let app = Router::new().route("/items/{id}", get(show)).layer(layer);
    world.delete(7).await;
    replica.catch_up().await.unwrap();

    let stages = [
        (13, Outcome::Invalid),
        (500, Outcome::Gate),
        (7, Outcome::Database),
        (7, Outcome::Placeholder),
    ];
    for (id, stage) in stages {
        let answer = send(&app, &format!("GET /items/{id}")).await;
        assert_eq!(answer, (StatusCode::NOT_FOUND, format!("no item {id}")));
        assert_eq!(replica.status().requests(stage), 1, "{stage:?}");
    }
}

#[tokio::test]
async fn nested_routers_are_guarded_from_inside_and_outside() {
    let world = World::embedded().await;
    let replica = world.replica().await;
    let guard = || BloomGuard::new(&replica);
    let items = || Router::new().route("/items/{id}", get(show));
    let nested = |prefix, inner| Router::new().nest(prefix, inner);
    let apps = [
        nested("/api/v1", items()).layer(guard().route("/api/v1/items/{id}")),
        nested("/api/v1", items().layer(guard().route("/items/{id}"))),
        nested("/api", nested("/v1", items().layer(guard().route("/items/{id}")))),
        nested("/api", nested("/v1", items()).layer(guard().route("/v1/items/{id}"))),
        nested("/api/v1", items().route_layer(guard().param("id"))),
        nested("/api/{version}", items())
            .layer(guard().route_param("/api/{version}/items/{id}", "id")),
        nested("/api/{id}", items().layer(guard().route("/items/{id}"))),
        Router::new().nest_service("/api/v1", items().route_layer(guard().param("id"))),
    ];
    for (count, app) in (1..).zip(&apps) {
        assert_eq!(
            send(app, "GET /api/v1/items/7").await,
            (StatusCode::OK, "old".into()),
            "{count}"
        );
        assert_eq!(send(app, "GET /api/v1/items/500").await.0, StatusCode::NOT_FOUND);
        assert_eq!(replica.status().requests(Outcome::Gate), count);
    }
}

#[tokio::test]
async fn a_parameter_in_the_prefix_is_not_taken_for_the_key() {
    let world = World::embedded().await;
    let items = Router::new()
        .route("/items", get(async || "all of this shop's items"))
        .route("/items/{id}", get(show))
        .route_layer(BloomGuard::new(&world.replica().await).param("id"));
    let prefix = "/shops/{id}";
    for app in
        [Router::new().nest(prefix, items.clone()), Router::new().nest_service(prefix, items)]
    {
        for (request, status) in [("500/items", 200), ("500/items/7", 200), ("7/items/500", 404)] {
            assert_eq!(send(&app, &format!("GET /shops/{request}")).await.0, status, "{request}");
        }
    }
}

#[tokio::test]
async fn found_answers_400_where_a_closure_finds_no_key() {
    let world = World::embedded().await;
    let guard = BloomGuard::new(&world.replica().await)
        .key_from(|request| request.uri.query()?.strip_prefix("id=")?.parse().ok());
    let app = Router::new().route("/item", get(show)).route("/", get(async || "")).layer(guard);
    for (uri, status) in [("/item?id=7", 200), ("/item?id=x", 400), ("/item", 400), ("/", 200)] {
        assert_eq!(send(&app, &format!("GET {uri}")).await.0, status, "{uri}");
    }
}

#[tokio::test]
async fn two_guards_share_a_router() {
    let world = World::embedded().await;
    world.run("CREATE TABLE shops (id bigint); INSERT INTO shops VALUES (500)").await;
    let (items, shops) =
        (world.replica().await, started::<i64>(world.install("shops", "id", None).await).await);
    let route = "/shops/{shop}/items/{item}";
    let app = Router::new()
        .route(route, get(show))
        .layer(BloomGuard::new(&items).route_param(route, "item"))
        .layer(BloomGuard::new(&shops).route_param(route, "shop"));
    assert_eq!(send(&app, "GET /shops/500/items/7").await.0, StatusCode::OK);
    assert_eq!(send(&app, "GET /shops/7/items/7").await.0, StatusCode::NOT_FOUND);
    assert_eq!(send(&app, "GET /shops/500/items/500").await.0, StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn a_closure_finds_the_key_on_a_plain_tower_service() {
    let world = World::embedded().await;
    let gate = started(world.builder()).await;
    let calls = Arc::new(AtomicUsize::new(0));
    let inner = service_fn({
        let calls = calls.clone();
        move |_: Request<()>| {
            calls.fetch_add(1, Relaxed);
            async { Ok::<_, Infallible>(Response::new(String::from("hello"))) }
        }
    });
    let service = BloomGuard::new(&gate)
        .key_from(|request| request.uri.query()?.strip_prefix("id=")?.parse().ok())
        .layer(inner);
    for (uri, status) in [("/?id=7", 200), ("/?id=500", 404), ("/?id=x", 200), ("/", 200)] {
        let response = service.clone().oneshot(Request::get(uri).body(()).unwrap()).await.unwrap();
        assert_eq!(response.status(), status, "{uri}");
    }
    assert_eq!(calls.load(Relaxed), 3);
}

#[tokio::test]
async fn inner_middleware_runs_before_any_lookup() {
    let world = World::embedded().await;
    let replica = world.replica().await;
    let deny = from_fn(async |_: Request<Body>, _: Next| StatusCode::UNAUTHORIZED.into_response());
    let app = Router::new()
        .route("/items/{id}", get(show))
        .layer(deny)
        .layer(BloomGuard::new(&replica).route("/items/{id}"));
    assert_eq!(send(&app, "GET /items/7").await.0, StatusCode::UNAUTHORIZED);
    assert_eq!(replica.status().lookups(), 0);
}

#[tokio::test]
async fn found_works_for_methods_that_are_not_gated() {
    let world = World::embedded().await;
    let app = Router::new()
        .route("/items/{id}", axum::routing::post(show))
        .layer(BloomGuard::new(&world.replica().await).route("/items/{id}"));
    assert_eq!(send(&app, "POST /items/7").await, (StatusCode::OK, "old".into()));
    assert_eq!(send(&app, "POST /items/500").await.0, StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn a_set_up_that_cannot_match_says_so() {
    let world = World::embedded().await;
    let replica = world.replica_with(world.builder().name("misplaced")).await;
    let guard = || BloomGuard::new(&replica);
    let items = || Router::new().route("/items/{id}", get(show));
    let mistakes = [
        (items().layer(guard().route("/items/{item}")), "if it is meant for \"/items/{id}\""),
        (items().route_layer(guard().param("item")), "has no parameter \"item\""),
        (
            Router::new().fallback_service(guard().route("/items/{id}").layer(items())),
            "sees no route",
        ),
    ];
    for (app, warning) in mistakes {
        let (status, body) = send(&app, "GET /items/7").await;
        assert_eq!(status, StatusCode::INTERNAL_SERVER_ERROR);
        assert_eq!(body, "", "the fix is for the log, and not for the client");
        assert!(logs_of("no guard covers").contains("Fix: add `.layer(BloomGuard::new"));
        assert!(logs_of("misplaced").contains(warning), "{warning}");
    }

    for (pattern, fix) in
        [("/items/:id", "/products/{id}"), ("/{a}/{b}", "route_param"), ("items/{id}", "`/`")]
    {
        let panic =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| guard().route(pattern)));
        assert!(panic.unwrap_err().downcast::<String>().unwrap().contains(fix));
    }
}

#[tokio::test]
async fn one_admin_router_serves_every_guard() {
    let world = World::servers().await;
    let replica = world.replica().await;
    let lock = world.begin("LOCK TABLE items").await;
    let twin = world.builder().start().await.unwrap();
    let odd = world.builder().name("{a}/../b").start().await.unwrap();
    let admin = AdminRouter::new().with(&replica).with(&twin).with(&odd).into_router();
    assert_eq!(send(&admin, "GET /ready").await.0, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(send(&admin, "GET /guards/items/ready").await.0, StatusCode::OK);
    lock.await;
    tokio::join!(twin.ready(), odd.ready());
    assert_eq!(send(&admin, "GET /ready").await.0, StatusCode::OK);

    assert_eq!(send(&admin, "POST /guards/items-2/rebuild").await.0, StatusCode::ACCEPTED);
    eventually("it has rebuilt", async || twin.status().builds() == 2).await;
    let status: serde_json::Value =
        serde_json::from_str(&send(&admin, "GET /status").await.1).unwrap();
    let line =
        |n: usize| ["path", "builds", "cache"].map(|field| status["guards"][n][field].to_string());
    assert_eq!(line(0), ["\"guards/items\"", "1", "\"synced\""]);
    assert_eq!(line(1), ["\"guards/items-2\"", "2", "null"]);
    assert_eq!(send(&admin, "GET /guards/-a-----b").await.0, StatusCode::OK);
}

#[tokio::test]
async fn the_admin_router_reports_and_rebuilds_but_not_for_other_sites() {
    let world = World::servers().await;
    let lock = world.begin("LOCK TABLE items").await;
    let gate = world.builder().start().await.unwrap();
    let admin = admin_router(&gate);
    assert_eq!(send(&admin, "GET /ready").await.0, StatusCode::SERVICE_UNAVAILABLE);
    lock.await;
    gate.ready().await;
    assert_eq!(send(&admin, "GET /ready").await.0, StatusCode::OK);

    let status: HashMap<String, serde_json::Value> =
        serde_json::from_str(&send(&admin, "GET /status").await.1).unwrap();
    assert_eq!((&status["gate"], &status["filter"]["keys"]), (&"closed".into(), &100.into()));

    let rebuild = async |name: &str, value: &str| {
        let request =
            Request::post("/rebuild").header("host", "127.0.0.1:3001").header(name, value);
        admin.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap().status()
    };
    assert_eq!(rebuild("sec-fetch-site", "cross-site").await, 403);
    assert_eq!(rebuild("sec-fetch-site", "same-site").await, 403);
    assert_eq!(rebuild("origin", "http://127.0.0.1:8080").await, 403);
    assert_eq!(rebuild("origin", "null").await, 403);
    assert_eq!(gate.status().builds(), 1);
    assert_eq!(rebuild("sec-fetch-site", "same-origin").await, 202);
    assert_eq!(rebuild("origin", "http://127.0.0.1:3001").await, 202);
    assert_eq!(rebuild("user-agent", "curl").await, 202);
    eventually("it has rebuilt", async || gate.status().builds() > 1).await;
}

#[tokio::test]
#[should_panic(expected = "Fix: use axum 0.8")]
async fn a_route_on_a_router_of_another_axum_is_refused() {
    let gate = started(builder(bloom_guard::MemoryTable::<i64>::new("items"))).await;
    let old =
        axum_0_7::Router::<()>::new().route("/items/:id", axum_0_7::routing::get(async || ()));
    let old = old.layer(BloomGuard::new(&gate).key_from(|_| None));
    drop(old.layer(BloomGuard::new(&gate).route("/items/{id}")));
}
