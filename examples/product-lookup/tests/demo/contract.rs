//! The routes, settings, start and end of `serve`.

use std::{fs, path::Path, process::Command};

use test_servers::{Flavor, MySql, Postgres, Redis, eventually};

use crate::replica::{Environment, Replica, demo, seed};

async fn assert_serves_products(environment: Environment<'_>) {
    let replica = Replica::start(environment).await;
    assert_eq!(replica.public("GET /health").await.0, 200);
    assert_eq!(replica.admin("POST /rebuild").await.0, 202);
    assert_eq!(replica.status().await["ready"], true);
    assert_eq!(replica.public("GET /status").await.0, 404);

    let (code, lamp) = replica.public(r#"POST /products {"name":"lamp","price_cents":5}"#).await;
    assert_eq!(code, 201);
    let id = serde_json::from_str::<serde_json::Value>(&lamp).unwrap()["id"].as_i64().unwrap();
    let desk = format!(r#"{{"id":{id},"name":"desk","price_cents":9}}"#);
    let page = format!("[null,{lamp},{lamp}]");
    for (request, answer) in [
        (format!("GET /products/{id}"), (200, Some(&lamp))),
        (format!("GET /products/00{id}"), (200, Some(&lamp))),
        (format!("GET /products?ids=-1,{id}%2C{id}"), (200, Some(&page))),
        ("GET /products?ids=1,lamp".into(), (400, None)),
        (format!("GET /products?ids={}", "1,".repeat(501)), (400, None)),
        ("GET /products".into(), (400, None)),
        (format!("HEAD /products/{id}"), (200, None)),
        (format!("PATCH /products/{id}"), (405, None)),
        (format!("PUT /products/{id} {desk}"), (200, Some(&desk))),
        (format!("GET /products/{id}"), (200, Some(&desk))),
        (format!("POST /products {desk}"), (409, None)),
        (format!("DELETE /products/{id}"), (204, None)),
        (format!("GET /products/{id}"), (404, None)),
        (format!("DELETE /products/{id}"), (404, None)),
        (format!("PUT /products/{id} {desk}"), (404, None)),
        ("GET /products/123456789".into(), (404, None)),
        ("GET /products/lamp".into(), (400, None)),
        ("POST /products {}".into(), (422, None)),
    ] {
        let (code, body) = replica.public(&request).await;
        assert_eq!((code, answer.1.map(|_| &body)), answer, "{request} with {environment:?}");
    }
    assert!(replica.admin("GET /metrics").await.1.contains("bloom_guard_lookups_total"));
    assert!(replica.process.stop("TERM"));
}

fn sqlite_in(dir: &Path) -> (&'static str, String) {
    ("DATABASE_URL", format!("sqlite:{}/products.db", dir.display()))
}

#[tokio::test]
async fn every_protection_gives_the_same_answers_on_both_backends() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let dir = tempfile::tempdir().unwrap();
    for protection in ["guard", "placeholders", "none"] {
        let protection = ("PROTECTION", protection.to_owned());
        let servers =
            [("DATABASE_URL", postgres.url()), ("REDIS_URL", redis.url()), protection.clone()];
        assert_serves_products(&servers).await;
        assert_serves_products(&[sqlite_in(dir.path()), protection]).await;
    }
}

#[tokio::test]
async fn the_bloom_filter_and_the_local_tier_are_off_until_they_are_asked_for() {
    let (redis, dir) = (Redis::start().await, tempfile::tempdir().unwrap());
    let mut environment = vec![sqlite_in(dir.path()), ("REDIS_URL", redis.url())];
    seed(&environment, 10);
    for (key_set, local_hits) in [("exact", 0), ("bloom", 1)] {
        let replica = Replica::start(&environment).await;
        for _ in 0..2 {
            assert_eq!(replica.public("GET /products/7").await.0, 200);
        }
        let status = replica.status().await;
        assert!(
            status["filter"]["key_set"] == key_set && status["local_hits"] == local_hits,
            "{status}"
        );
        environment.extend([("KEY_SET", "bloom".into()), ("LOCAL_CACHE_BYTES", "100000".into())]);
    }
    assert_serves_products(&environment).await;
}

#[test]
fn a_password_that_breaks_its_url_gets_a_hint_and_is_not_printed() {
    for (name, scheme) in [("DATABASE_URL", "postgres"), ("REDIS_URL", "redis")] {
        for password in ["a#secret", "1#secret", "1/secret"] {
            let url = format!("{scheme}://localhost:{password}@127.0.0.1:1");
            let said = String::from_utf8(demo(&[(name, url)]).output().unwrap().stderr).unwrap();
            assert!(
                said.contains(name) && said.contains("percent-encode") && !said.contains("secret"),
                "{said}"
            );
        }
    }
}

test_servers::on_both_flavors!(
    mysql_and_mariadb_give_those_answers_too_and_may_be_down_at_the_start
);

async fn mysql_and_mariadb_give_those_answers_too_and_may_be_down_at_the_start(flavor: Flavor) {
    let mut mysql = MySql::start(flavor, &[]).await;
    let (url, redis) = (("DATABASE_URL", mysql.url()), Redis::start().await);
    mysql.crash();
    let early = Replica::spawn(std::slice::from_ref(&url));
    eventually("it listens", async || early.public("GET /products/1").await.0 == 503).await;
    mysql.resume().await;
    early.ready().await;
    let builds = early.status().await["builds"].clone();
    seed(std::slice::from_ref(&url), 50);
    assert_eq!(
        [early.public("GET /products/50").await.0, early.public("GET /products/51").await.0],
        [200, 404]
    );
    for protection in ["guard", "none"] {
        assert_serves_products(&[
            url.clone(),
            ("REDIS_URL", redis.url()),
            ("PROTECTION", protection.into()),
        ])
        .await;
    }
    assert!(builds.is_number() && early.status().await["builds"] == builds);
}

#[tokio::test]
async fn replicas_start_together_add_no_rows_and_find_what_is_seeded() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let dir = tempfile::tempdir().unwrap();
    let servers = [("DATABASE_URL", postgres.url()), ("REDIS_URL", redis.url())];
    for environment in [&servers[..], &[sqlite_in(dir.path())]] {
        let replicas = [(); 3].map(|()| Replica::spawn(environment));
        for replica in &replicas {
            replica.ready().await;
            assert_eq!(replica.public("GET /products/1").await.0, 404);
        }
        seed(environment, 50);
        for replica in &replicas {
            assert_eq!(replica.public("GET /products/50").await.0, 200);
            assert_eq!(replica.public("GET /products/51").await.0, 404);
        }
    }
}

#[tokio::test]
async fn it_starts_while_postgres_is_down() {
    let mut postgres = Postgres::start().await;
    postgres.stop();
    let replica = Replica::spawn(&[("DATABASE_URL", postgres.url())]);
    eventually("it listens", async || replica.public("GET /health").await.0 == 200).await;
    assert_eq!(replica.admin("GET /ready").await.0, 503);
    assert_eq!(replica.public("GET /products/1").await.0, 503);
    postgres.resume().await;
    replica.ready().await;
    assert_eq!(replica.public("GET /products/1").await.0, 404);
}

#[tokio::test]
async fn a_kill_or_a_failure_in_the_middle_of_a_save_leaves_the_snapshot_whole() {
    let (postgres, dir) = (Postgres::start().await, tempfile::tempdir().unwrap());
    let path = dir.path().join("products.snapshot");
    let environment =
        [("DATABASE_URL", postgres.url()), ("SNAPSHOT_PATH", path.display().to_string())];
    seed(&environment, 10);
    assert!(Replica::start(&environment).await.process.stop("TERM"));
    let saved = fs::read(&path).unwrap();

    // A write past this limit kills the process, or fails as on a full disk if that is ignored.
    for (signal, survives) in [("-", false), ("''", true)] {
        let mut limited = Command::new("sh");
        let script = format!("trap {signal} XFSZ; ulimit -c 0; ulimit -f 8; exec \"$0\" \"$@\"");
        limited.args(["-c", &script]).arg(demo(&[]).get_program()).envs(environment.clone());
        let replica = Replica::spawn_through(limited);
        replica.ready().await;
        assert_eq!(replica.status().await["filter"]["from_snapshot"], true);
        replica.admin("POST /rebuild").await;
        eventually("the save has gone wrong", async || match survives {
            true => replica.log().contains("the snapshot was not saved"),
            false => replica.public("GET /health").await.0 == 0,
        })
        .await;
        drop(replica);
        assert!(fs::read(&path).unwrap() == saved);
    }
}

#[tokio::test]
async fn sigterm_ends_a_replica_whose_migrations_wait_for_a_lock() {
    let postgres = Postgres::start().await;
    let environment = [("DATABASE_URL", postgres.url())];
    seed(&environment, 1);
    let _lock =
        postgres.run("SELECT pg_advisory_lock(hashtextextended('bloom_guard.install', 0))").await;
    let replica = Replica::spawn(&environment);
    eventually("it waits", async || {
        postgres.number("SELECT count(*) FROM pg_locks WHERE NOT granted").await > 0
    })
    .await;
    assert!(replica.process.stop("TERM"));
}

#[tokio::test]
async fn an_empty_postgres_that_comes_up_while_the_guard_starts_is_migrated() {
    let postgres = Postgres::start().await;
    let proxy = test_servers::Proxy::to(postgres.port).await;
    proxy.set(test_servers::Flow::Stalled);
    let replica = Replica::spawn(&[("DATABASE_URL", Postgres::url_for("postgres", proxy.port))]);
    eventually("the migrations are put off", async || replica.log().contains("migrations wait"))
        .await;
    proxy.set(test_servers::Flow::Open);
    replica.ready().await;
}
