//! Today's demo beside the released one.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
};

use serde_json::Value;
use test_servers::{Postgres, Redis, assert_keeps_released_flags, eventually, released_program};

use crate::replica::{Environment, Replica, command};

async fn start_released(environment: Environment<'_>) -> Replica {
    let replica = Replica::spawn_through(command(released_program("product-lookup"), environment));
    replica.ready().await;
    replica
}

#[test]
fn flags_variables_and_defaults_stay() {
    assert_keeps_released_flags(env!("CARGO_BIN_EXE_product-lookup"), &["", "serve", "seed"]);
}

/// The path and the type of each field.
fn fields(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Object(map) => {
            map.iter().flat_map(|(k, v)| fields(v, &format!("{path}/{k}"))).collect()
        }
        Value::Number(_) => vec![format!("{path}: a number")],
        word_or_flag => vec![format!("{path}: {word_or_flag}")],
    }
}

/// All that a script or a dashboard could rely on.
async fn surface(replica: &Replica) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    let lamp = r#"{"id":7,"name":"lamp","price_cents":5}"#;
    for method in ["POST", "GET", "HEAD", "PUT", "PATCH", "DELETE"] {
        for path in ["/products", "/products/7", "/products/8", "/products/x", "/health"] {
            let answer = replica.public(&format!("{method} {path} {lamp}")).await;
            if answer.0 != 405 {
                seen.insert(format!("{method} {path}: {answer:?}"));
            }
        }
    }
    seen.extend(fields(&replica.status().await, "status"));
    let metrics = async || replica.admin("GET /metrics").await.1;
    eventually("the filter is reported", async || metrics().await.contains("filter_keys")).await;
    for line in metrics().await.lines() {
        let without_value = line.rsplit_once("} ").map_or(line, |(series, _)| series);
        seen.insert(without_value.into());
    }
    for request in ["GET /", "GET /status", "GET /ready", "POST /rebuild"] {
        seen.insert(format!("{request}: {}", replica.admin(request).await.0));
    }
    seen
}

#[tokio::test]
async fn routes_status_fields_and_metric_names_stay() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let environment = [("DATABASE_URL", postgres.url()), ("REDIS_URL", redis.url())];
    let then = surface(&start_released(&environment).await).await;
    let now = surface(&Replica::start(&environment).await).await;
    let lost: Vec<_> = then.difference(&now).collect();
    assert!(then.len() > 100 && lost.is_empty(), "{lost:#?} of {}", then.len());
}

async fn assert_follow_writes(replicas: &[&Replica], postgres: &Postgres, ids: &AtomicI64) {
    let id = ids.fetch_add(3, Relaxed);
    for replica in replicas {
        assert_ne!(replica.public(&format!("GET /products/{id}")).await.0, 200);
    }
    let insert =
        format!("INSERT INTO products SELECT n, 'new', 1 FROM generate_series({id}, {id} + 2) n");
    postgres.run(&insert).await;
    for (replica, id) in replicas.iter().zip(id..) {
        assert_eq!(
            replica.public(&format!("GET /products/{id}")).await.0,
            200,
            "{}",
            replica.log()
        );
    }
    postgres.run(&format!("UPDATE products SET name = 'changed' WHERE id >= {id}")).await;
    for (replica, id) in replicas.iter().zip(id..) {
        let request = format!("GET /products/{id}");
        eventually("it is seen", async || replica.public(&request).await.1.contains("changed"))
            .await;
    }
}

#[tokio::test]
async fn a_released_replica_works_before_during_and_after_the_upgrade() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let environment = [("DATABASE_URL", postgres.url()), ("REDIS_URL", redis.url())];
    let version = async || postgres.number("SELECT version::int8 FROM bloom_guard.state").await;
    let (old, ids) = (start_released(&environment).await, AtomicI64::new(1));
    assert_follow_writes(&[&old], &postgres, &ids).await;
    assert_eq!(version().await, 1);

    // Today's demo upgrades the schema when it starts.
    let is_upgraded = AtomicBool::new(false);
    let upgrade = async {
        let new = Replica::start(&environment).await;
        is_upgraded.store(true, Relaxed);
        new
    };
    let write = async {
        while !is_upgraded.load(Relaxed) {
            assert_follow_writes(&[&old], &postgres, &ids).await;
        }
    };
    let (new, ()) = tokio::join!(upgrade, write);
    assert_eq!(version().await, 3);

    let restarted = start_released(&environment).await;
    let replicas = [&old, &new, &restarted];
    for replica in replicas {
        eventually("it has settled", async || {
            let status = replica.status().await;
            status["gate"] == "closed" && status["cache"] == "synced"
        })
        .await;
    }
    let generation = async || redis.query::<String>("GETRANGE products:v1:{18}.stamp 0 15").await;
    let shared = generation().await;
    for _ in 0..5 {
        assert_follow_writes(&replicas, &postgres, &ids).await;
    }
    // Each keeps what it has cached, and none discards the others' entries.
    for id in 1..=3 {
        let request = format!("GET /products/{id}");
        for loader in [&old, &new] {
            loader.public(&request).await;
        }
        for replica in replicas {
            let before = replica.status().await["lookups"].clone();
            assert_eq!(replica.public(&request).await.0, 200);
            assert_eq!(replica.status().await["lookups"], before);
        }
    }
    assert_eq!(generation().await, shared);
}
