//! How long an old value can be served, with no help from the user.

use std::time::Duration;

use axum::{Router, http::StatusCode, routing::get};
use bloom_guard::{BloomGuard, CacheState, Found};
use futures_util::future::BoxFuture;
use sqlx::PgPool;
use test_servers::Flow;

use crate::*;

/// Its writes are plain SQL, and it polls only when a request asks.
async fn shop(world: &World) -> (Replica, [Router; 2]) {
    let replica = world.replica_with(world.builder().idle_poll(NEVER)).await;
    let pool = world.net().postgres.pool();
    let run = |sql: &'static str| {
        let pool = pool.clone();
        move || -> BoxFuture<'static, ()> {
            let pool = pool.clone();
            Box::pin(async move { _ = sqlx::raw_sql(sql).execute(&pool).await.unwrap() })
        }
    };
    let rename = run("UPDATE items SET name = name || '+' WHERE id = 7");
    let writes = Router::new()
        .route("/items/{id}", axum::routing::put(rename.clone()))
        .route("/items/{id}", axum::routing::delete(run("DELETE FROM items WHERE id = 7")))
        .route("/rename", axum::routing::post(rename));
    let reads = Router::new().route("/items/{id}", get(async |Found(item): Found<Item>| item.name));
    let layer = BloomGuard::new(&replica).route("/items/{id}");
    let of_the_gate = BloomGuard::new(replica.gate()).route("/items/{id}");
    let apart = reads.clone().layer(layer.clone()).merge(writes.clone().layer(of_the_gate));
    (replica, [reads.merge(writes).layer(layer), apart])
}

#[tokio::test]
async fn a_write_that_passed_the_layer_is_seen_by_the_next_read_on_any_replica() {
    let world = World::servers().await;
    let ((_, writers), (reader, _)) = (shop(&world).await, shop(&world).await);
    let mut name = String::from("old");
    for app in &writers {
        for write in ["PUT /items/7", "POST /rename"] {
            until_cached(&reader, 7).await;
            send(app, write).await;
            name.push('+');
            assert_name(&reader, 7, &name).await;
            assert_eq!(send(app, "GET /items/7").await.1, name);
        }
    }
    send(&writers[0], "DELETE /items/7").await;
    assert_eq!(send(&writers[0], "GET /items/7").await.0, StatusCode::NOT_FOUND);
}

#[tokio::test]
async fn so_is_one_to_the_routes_own_key_while_the_log_does_not_answer() {
    let world = World::servers().await;
    let ((writer, [app, _]), (reader, _)) = (shop(&world).await, shop(&world).await);
    until_cached(&reader, 7).await;
    world.net().to_postgres.set(Flow::Refused);
    assert!(writer.catch_up().await.is_err());
    send(&app, "PUT /items/7").await;
    world.net().to_postgres.set(Flow::Open);
    assert_name(&reader, 7, "old+").await;
}

#[tokio::test]
async fn a_loader_on_a_lagging_standby_costs_seconds() {
    let world = World::servers().await;
    let (net, gate) = (world.net(), started(world.builder()).await);
    let mut standby = net.postgres.backup(true);
    standby.resume().await;
    let pool: PgPool = standby.pool();
    let load = move |id: i64| {
        let pool = pool.clone();
        async move { sqlx::query_as::<_, Item>(BY_ID).bind(id).fetch_optional(&pool).await }
    };
    let replica = gate.read_through(net.cache("items"), load).local_cache(1 << 20);
    let replica = replica.cache_deadline(PATIENT).start().await.unwrap();

    standby.run("SELECT pg_wal_replay_pause()").await;
    let is_paused = "SELECT (pg_get_wal_replay_pause_state() = 'paused')::int::int8";
    eventually("it is paused", async || standby.number(is_paused).await == 1).await;
    world.rename(7, "changed").await;
    world.insert(500).await;
    replica.catch_up().await.unwrap();
    for _ in 0..3 {
        assert_name(&replica, 7, "old").await;
        assert_eq!(name_of(&replica, 500).await, None);
    }
    standby.run("SELECT pg_wal_replay_resume()").await;
    let has_it = "SELECT count(*) FROM items WHERE id = 500";
    eventually("it has replayed", async || standby.number(has_it).await == 1).await;
    assert_name(&replica, 500, "new").await;
    eventually("the update is seen", async || name_of(&replica, 7).await.unwrap() == "changed")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_that_a_stuck_replica_left_far_behind_is_not_served() {
    let world = World::servers().await;
    world.insert_range(101, 30_000).await;
    let net = world.net();
    let link = test_servers::Proxy::to(net.redis.port).await;
    let cache = bloom_guard::RedisCache::new(&format!("redis://127.0.0.1:{}", link.port), "items");
    let start = async |cache| -> Replica {
        let gate = started(world.builder().idle_poll(NEVER)).await;
        let replica = gate.read_through(cache, bloom_guard::PgLoader::new(net.pool(), BY_ID));
        replica.cache_deadline(PATIENT).start().await.unwrap()
    };
    let (stuck, other) = (start(cache.unwrap()).await, start(net.cache("items")).await);
    until_cached(&other, 7).await;

    // It claims the job, and never hears back from its first deletion.
    link.hold_replies_after(Some("batches."));
    world.run("UPDATE items SET name = 'changed' WHERE id > 100").await;
    world.rename(7, "changed").await;
    let catching_up = async { tokio::join!(stuck.catch_up(), std::future::pending::<()>()) };
    let watch = async {
        eventually("it deletes", async || link.held() > 0).await;
        link.set(Flow::Stalled);
        let claim: Vec<String> = net.redis.query("KEYS *catch-up").await;
        let left_ms: u64 = net.redis.query(&format!("PTTL {}", claim[0])).await;
        assert!(Duration::from_millis(left_ms) <= Duration::from_secs(2), "{left_ms}");

        // However long the claim stands, the other replica stops serving what is behind.
        net.redis.run(&format!("SET {} held PX 600000", claim[0])).await;
        tokio::select! {
            caught_up = other.catch_up() => panic!("{caught_up:?}, though nobody has deleted the keys"),
            () = until_cache(&other, CacheState::Lagging) => {}
        }
        assert_name(&other, 7, "changed").await;
        net.redis.run(&format!("DEL {}", claim[0])).await;
        until_cache(&other, CacheState::Synced).await;
        until_cached(&other, 7).await;
        assert_name(&other, 7, "changed").await;
    };
    tokio::select! { _ = catching_up => {}, () = watch => {} }
}
