//! Passwords, TLS, Sentinel and Cluster.

use std::{cell::RefCell, time::Duration};

use bloom_guard::{CacheState, Error, PgLoader, PgTable, RedisCache};
use sqlx::PgPool;
use test_servers::{Certificates, Postgres, Redis, free_port};

use crate::*;

async fn replica_on(world: &World, cache: RedisCache) -> Result<Replica, Error> {
    let loader = PgLoader::new(world.net().pool(), BY_ID);
    let read_through = started(world.builder()).await.read_through(cache, loader);
    read_through.cache_deadline(Duration::from_millis(500)).start().await
}

async fn assert_caches_and_invalidates(world: &World, replica: &Replica, id: i64) {
    until_cached(replica, id).await;
    world.rename(id, "changed").await;
    replica.catch_up().await.unwrap();
    assert_name(replica, id, "changed").await;
    world.leave_placeholder(replica, id).await;
    world.insert(id).await;
    assert_name(replica, id, "new").await;
}

#[tokio::test]
async fn one_node_with_a_password_and_tls() {
    let (world, certificates, tls_port) =
        (World::servers().await, Certificates::generate(), free_port());
    let redis =
        Redis::start_with(&format!("requirepass sesame\n{}", certificates.redis_config(tls_port)))
            .await;
    redis.run("ACL SETUSER app on >open ~items:* +mget +mset +set +del +evalsha +script|load +ping +select").await;
    let cache = |login: &str| {
        RedisCache::new(&format!("rediss://{login}localhost:{tls_port}/3"), "items").unwrap()
    };
    let trusting = |login| cache(login).root_certificates(certificates.root_pem());

    assert_caches_and_invalidates(
        &world,
        &replica_on(&world, trusting("app:open@")).await.unwrap(),
        7,
    )
    .await;
    redis.run("ACL SETUSER reader on >open ~items:* +mget +ping +select").await;
    for login in [":wrong@", "", "reader:open@"] {
        assert_setup_error(replica_on(&world, trusting(login)).await, &["credentials"]);
    }
    assert_setup_error(replica_on(&world, cache(":sesame@")).await, &["certificate"]);
}

#[tokio::test]
async fn postgres_over_tls() {
    let certificates = Certificates::generate();
    let postgres = Postgres::start_with_tls(&certificates).await;
    postgres.run(ITEMS).await;
    let table = |options: String| {
        PgTable::new(
            PgPool::connect_lazy(&format!("{}?{options}", postgres.url())).unwrap(),
            "items",
            "id",
        )
    };
    let verified =
        table(format!("sslmode=verify-full&sslrootcert={}", certificates.root().display()));
    verified.install().await.unwrap();
    let gate = started(builder(verified)).await;
    postgres.run("INSERT INTO items VALUES (500, '')").await;
    assert_survives(&gate, 500).await;
    assert_setup_error(
        builder::<i64>(table("sslmode=disable".into())).start().await,
        &["pg_hba.conf"],
    );
    assert_setup_error(
        builder::<i64>(table("sslmode=verify-full".into())).start().await,
        &["certificate"],
    );
}

#[tokio::test]
async fn a_sentinel_failover_with_passwords_and_tls() {
    let (world, certificates) = (World::servers().await, Certificates::generate());
    let [primary_port, standby_port, sentinel_port] = [(); 3].map(|()| free_port());
    let secure = |port| format!("{}tls-replication yes\n", certificates.redis_config(port));
    let data = "requirepass data\nmasterauth data\nrepl-diskless-sync-delay 0\n";
    let mut primary = Redis::start_with(&format!("{}{data}", secure(primary_port))).await;
    let standby = Redis::start_with(&format!(
        "{}{data}replicaof 127.0.0.1 {primary_port}",
        secure(standby_port)
    ))
    .await;
    eventually("it replicates", async || {
        primary.query::<String>("INFO replication").await.contains("state=online")
    })
    .await;
    let sentinel = Redis::start_with(&format!(
        "{}requirepass watch\nsentinel monitor Cache 127.0.0.1 {primary_port} 1\nsentinel auth-pass Cache data\n\
         sentinel down-after-milliseconds Cache 500\nsentinel failover-timeout Cache 1000",
        secure(sentinel_port),
    ))
    .await;
    eventually("the sentinel knows the standby", async || {
        format!("{:?}", sentinel.query::<redis::Value>("SENTINEL REPLICAS Cache").await)
            .contains("\"ok\"")
    })
    .await;

    // The first sentinel on the list is gone.
    let sentinels =
        [free_port(), sentinel_port].map(|port| format!("rediss://:watch@127.0.0.1:{port}"));
    let cache = |sentinels: &[String], name: &str| {
        let cache =
            RedisCache::sentinel(sentinels, &format!("rediss://:data@{name}"), "items").unwrap();
        cache.root_certificates(certificates.root_pem())
    };
    assert_setup_error(
        replica_on(&world, cache(&sentinels[1..], "typo")).await,
        &["no service \"typo\""],
    );
    let replica = replica_on(&world, cache(&sentinels, "Cache")).await.unwrap();
    assert_caches_and_invalidates(&world, &replica, 6).await;
    until_cached(&replica, 7).await;
    world.leave_placeholder(&replica, 8).await;
    eventually("the standby has both", async || {
        standby.query::<Vec<String>>("KEYS items:*:[78]").await.len() == 2
    })
    .await;

    primary.kill();
    world.rename(7, "changed").await;
    world.insert(8).await;
    until_cache(&replica, CacheState::Down).await;
    eventually("it has failed over", async || {
        assert_name(&replica, 8, "new").await;
        assert_name(&replica, 7, "changed").await;
        replica.status().cache() == Some(CacheState::Synced)
    })
    .await;
    assert!(standby.query::<String>("INFO replication").await.contains("role:master"));
    assert_name(&replica, 7, "changed").await;
    assert_caches_and_invalidates(&world, &replica, 9).await;
}

#[tokio::test]
async fn a_cluster_spreads_entries_and_survives_the_loss_of_a_node() {
    let world = World::servers().await;
    let mut nodes = Redis::start_cluster(|| "requirepass sesame".into()).await;
    // Braces in the prefix must not draw everything to one slot.
    let cache = || RedisCache::cluster([nodes[0].url()], "{shop}{}:items").unwrap();
    let (a, b) =
        (replica_on(&world, cache()).await.unwrap(), replica_on(&world, cache()).await.unwrap());
    for id in 1..=100 {
        until_cached(&a, id).await;
    }
    for node in &nodes {
        assert!(node.query::<u32>("DBSIZE").await > 25);
    }
    assert_caches_and_invalidates(&world, &b, 7).await;

    nodes[2].run("SAVE").await;
    nodes[2].kill();
    until_cache(&a, CacheState::Down).await;
    world.run("UPDATE items SET name = 'changed'").await;
    assert!(a.catch_up().await.is_err(), "the lost node still holds old values");
    for id in 1..=100 {
        eventually("it is changed", async || name_of(&a, id).await.unwrap() == "changed").await;
    }
    let lookups = a.status().lookups();
    for id in (1..=100).chain(1..=100) {
        assert_name(&a, id, "changed").await;
    }
    assert!(a.status().lookups() - lookups < 130, "the other nodes still cache");

    nodes[2].resume().await;
    for replica in [&a, &b] {
        until_cache(replica, CacheState::Synced).await;
        for id in 1..=100 {
            assert_name(replica, id, "changed").await;
        }
    }
}

#[tokio::test]
async fn a_cluster_over_tls_takes_keys_with_braces() {
    let (world, certificates, ports) =
        (World::servers().await, Certificates::generate(), RefCell::new(Vec::new()));
    let _nodes = Redis::start_cluster(|| {
        let port = free_port();
        ports.borrow_mut().push(port);
        format!("{}tls-cluster yes\nrequirepass sesame", certificates.redis_config(port))
    })
    .await;
    let slugs = ["{}", "{a}", "}{", "a{b}c{d}", "{", ".stamp", "*"].map(String::from);
    world.run("CREATE TABLE links (slug text, visits int DEFAULT 0)").await;
    world.run(&format!("INSERT INTO links SELECT unnest(ARRAY['{}'])", slugs.join("', '"))).await;
    let url = format!("rediss://:sesame@127.0.0.1:{}", ports.borrow()[0]);
    let cache =
        RedisCache::cluster([url], "links").unwrap().root_certificates(certificates.root_pem());
    let loader =
        PgLoader::<(i32,)>::new(world.net().pool(), "SELECT visits FROM links WHERE slug = $1");
    let gate = started::<String>(world.install("links", "slug", None).await).await;
    let links = gate.read_through(cache, loader).cache_deadline(PATIENT).start().await.unwrap();

    for visits in 0..2 {
        for slug in slugs.iter().chain(&slugs) {
            assert_eq!(links.get(slug).await.unwrap().unwrap().0, visits, "{slug}");
        }
        world.run("UPDATE links SET visits = 1").await;
        links.catch_up().await.unwrap();
    }
    assert_eq!(links.status().lookups(), 2 * slugs.len() as u64, "{:?}", links.status());
}
