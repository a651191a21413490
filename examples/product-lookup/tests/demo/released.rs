//! What the released demo showed to scripts and stored, from fixtures that it has written.

use std::collections::BTreeSet;

use serde_json::Value;
use test_servers::{Postgres, Redis, assert_keeps_flags, eventually};

use crate::replica::{Replica, seed};

#[test]
fn flags_variables_and_defaults_stay() {
    assert_keeps_flags(env!("CARGO_BIN_EXE_product-lookup"), include_str!("released-flags.tsv"));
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
    let environment =
        [("DATABASE_URL", postgres.url()), ("REDIS_URL", redis.url()), ("KEY_SET", "bloom".into())];
    let now = surface(&Replica::start(&environment).await).await;
    let then = include_str!("released-surface.txt").lines();
    let lost: Vec<_> = then.clone().filter(|line| !now.contains(*line)).collect();
    assert!(then.count() > 100 && lost.is_empty(), "{lost:#?}");
}

#[tokio::test]
async fn a_new_database_and_each_earlier_one_end_up_on_the_current_schema() {
    let table = include_str!("../../../../migrations/0001_products.sql");
    let schema_1 = include_str!("../../../../crates/bloom-guard/tests/fixtures/schema-1.sql");
    let schema_2 = include_str!("../../../../crates/bloom-guard/tests/fixtures/schema-2.sql");
    for earlier in [&[][..], &[table, schema_1], &[table, schema_1, schema_2]] {
        let postgres = Postgres::start().await;
        let environment = [("DATABASE_URL", postgres.url())];
        for migration in earlier {
            postgres.run(migration).await;
        }
        if earlier.is_empty() {
            seed(&environment, 0);
        }
        postgres.run("INSERT INTO products VALUES (7, 'kept', 1)").await;
        let replica = Replica::start(&environment).await;
        assert_eq!(postgres.number("SELECT version::int8 FROM bloom_guard.state").await, 3);
        assert!(replica.public("GET /products/7").await.1.contains("kept"));
        assert_eq!(replica.public("GET /products/8").await.0, 404);
        postgres.run("INSERT INTO products VALUES (8, 'new', 1)").await;
        assert_eq!(replica.public("GET /products/8").await.0, 200);
    }
}
