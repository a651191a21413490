//! The library's tests, against real servers. They are one binary, to keep the build quick.
#![allow(clippy::unwrap_used)]

/// Runs each `async fn(World)` twice: on Postgres with Redis, and on SQLite with the memory cache.
macro_rules! on_both_backends {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn servers() {
                super::$test(crate::World::servers().await).await;
            }

            #[tokio::test]
            async fn embedded() {
                super::$test(crate::World::embedded().await).await;
            }
        }
    )+};
}

mod adoption;
mod cache_races;
mod chaos;
mod http;
mod keys;
mod lifecycle;
mod outages;
mod overload;
mod postgres_accidents;
mod postgres_setup;
mod postgres_writes;
mod promise;
mod redis_deployments;
mod snapshots;
mod sqlite;
mod support;

use support::*;
