//! Redis and Postgres fail, and come back.

use std::time::Duration;

use bloom_guard::{CacheState, GateBuilder, GateState, PgLoader};
use test_servers::{Flow, free_port};

use crate::*;

#[derive(Debug, Clone, Copy)]
enum RedisFault {
    Hangs,
    Refuses,
    ReadOnly,
    Full,
}

impl RedisFault {
    async fn begin(self, world: &World) {
        let net = world.net();
        match self {
            Self::Hangs => net.to_redis.set(Flow::Stalled),
            Self::Refuses => net.to_redis.set(Flow::Refused),
            Self::ReadOnly => net.redis.run(&format!("REPLICAOF 127.0.0.1 {}", free_port())).await,
            Self::Full => net.redis.run("CONFIG SET maxmemory 1").await,
        }
    }

    async fn end(self, world: &World) {
        let net = world.net();
        match self {
            Self::Hangs | Self::Refuses => net.to_redis.set(Flow::Open),
            Self::ReadOnly => net.redis.run("REPLICAOF NO ONE").await,
            Self::Full => net.redis.run("CONFIG SET maxmemory 0").await,
        }
    }
}

async fn ride_out(fault: RedisFault) {
    let world = World::servers().await;
    let early = world.hasty_replica(world.builder()).await;
    until_gate(early.gate(), GateState::Closed).await;
    world.leave_placeholder(&early, 8).await;
    until_cached(&early, 7).await;
    until_cached(&early, 9).await;

    fault.begin(&world).await;
    let late = world.hasty_replica(world.builder()).await;
    world.rename(7, "changed").await;
    world.insert(8).await;
    for replica in [&early, &late] {
        assert_name(replica, 8, "new").await;
        assert_name(replica, 50, "old").await;
        eventually("the update is seen", async || name_of(replica, 7).await.unwrap() == "changed")
            .await;
        until_refused(replica.gate(), &-1).await;
        let can_delete = matches!(fault, RedisFault::Full);
        eventually("it knows", async || replica.catch_up().await.is_ok() == can_delete).await;
    }

    fault.end(&world).await;
    for replica in [&early, &late] {
        until_cached(replica, 7).await;
        assert_name(replica, 7, "changed").await;
        assert_name(replica, 8, "new").await;
        assert_eq!((replica.status().gate(), replica.status().builds()), (GateState::Closed, 1));
    }
}

#[tokio::test]
async fn redis_hangs() {
    ride_out(RedisFault::Hangs).await;
}

#[tokio::test]
async fn redis_refuses() {
    ride_out(RedisFault::Refuses).await;
}

#[tokio::test]
async fn redis_turns_read_only() {
    ride_out(RedisFault::ReadOnly).await;
}

#[tokio::test]
async fn redis_is_full() {
    ride_out(RedisFault::Full).await;
}

#[tokio::test]
async fn an_open_breaker_spares_requests_the_timeout() {
    let world = World::servers().await;
    let replica = world.hasty_replica(world.builder()).await;
    RedisFault::Hangs.begin(&world).await;
    until_cache(&replica, CacheState::Down).await;

    // A request that skips the cache reaches the loader without any timer firing.
    let request = get_later(&replica, 7);
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }
    assert_eq!(replica.status().lookups(), 1);
    assert!(request.await.unwrap().unwrap().is_some());
}

#[tokio::test]
async fn a_cache_hit_is_one_redis_command() {
    let world = World::servers().await;
    let replica = world.replica_with(world.builder().idle_poll(NEVER)).await;
    until_cached(&replica, 7).await;
    world.net().redis.run("CONFIG RESETSTAT").await;
    for _ in 0..100 {
        assert_name(&replica, 7, "old").await;
    }
    let stats: String = world.net().redis.query("INFO commandstats").await;
    assert!(stats.contains("cmdstat_mget:calls=100,") && !stats.contains("eval"), "{stats}");
}

fn impatient(world: &World) -> GateBuilder<i64> {
    world
        .builder()
        .evidence_deadline(Duration::from_millis(250))
        .lookup_deadline(Duration::from_millis(300))
}

async fn with_pg_loader(world: &World) -> Replica {
    let gate = impatient(world).start().await.unwrap();
    let loader = PgLoader::new(world.net().pool(), BY_ID);
    gate.read_through(world.net().cache("items"), loader)
        .cache_deadline(PATIENT)
        .start()
        .await
        .unwrap()
}

async fn ride_out_postgres(fault: Flow) {
    let world = World::servers().await;
    let early = with_pg_loader(&world).await;
    until_gate(early.gate(), GateState::Closed).await;
    until_cached(&early, 7).await;
    world.delete(8).await;
    eventually("8 is absent", async || early.get(&8).await == Ok(None)).await;

    world.net().to_postgres.set(fault);
    world.insert(8).await;
    world.insert(500).await;
    let late = with_pg_loader(&world).await;
    for replica in [&early, &late] {
        assert_name(replica, 7, "old").await;
        for id in [8, 9, 500, -1] {
            assert!(replica.get(&id).await.is_err(), "{id}");
        }
    }

    world.net().to_postgres.set(Flow::Open);
    for replica in [&early, &late] {
        until_refused(replica.gate(), &-1).await;
        for id in [8, 9, 500] {
            eventually("it is served", async || {
                replica.get(&id).await.inspect(|row| assert!(row.is_some())).is_ok()
            })
            .await;
        }
    }
}

#[tokio::test]
async fn postgres_hangs() {
    ride_out_postgres(Flow::Stalled).await;
}

#[tokio::test]
async fn postgres_is_down() {
    ride_out_postgres(Flow::Refused).await;
}

#[tokio::test]
async fn half_open_connections_stall_no_follower_for_good() {
    let world = World::servers().await;
    let replica = world.hasty_replica(impatient(&world)).await;
    until_gate(replica.gate(), GateState::Closed).await;
    world.net().to_postgres.silence();
    world.net().to_redis.silence();
    world.insert(500).await;
    assert_survives(replica.gate(), 500).await;
    eventually("the cache follows again", async || {
        replica.catch_up().await.is_ok() && replica.status().cache() == Some(CacheState::Synced)
    })
    .await;
}

#[tokio::test]
async fn a_pool_full_of_half_open_connections_recovers() {
    let world = World::servers().await;
    let options =
        sqlx::postgres::PgPoolOptions::new().max_connections(1).test_before_acquire(false);
    let pool = options.connect_lazy_with((*world.net().pool().connect_options()).clone());
    let gate = started(impatient(&world)).await;
    let read_through =
        gate.read_through(world.net().cache("items"), PgLoader::new(pool.clone(), BY_ID));
    let replica: Replica = read_through.start().await.unwrap();
    until_cached(&replica, 7).await;
    eventually("the connection is idle", async || pool.num_idle() == 1).await;
    world.net().to_postgres.silence();
    replica.get(&8).await.unwrap_err();
    until_cached(&replica, 8).await;
}
