//! Throwaway servers on free loopback ports, for tests and benchmarks.
//!
//! Each ends when it is dropped, or when the process that started it dies. Anything that goes
//! wrong here panics, a missing server included.
#![allow(missing_docs, clippy::unwrap_used)]

mod pgbouncer;
mod postgres;
mod process;
mod proxy;
mod redis;
mod tls;

use std::time::{Duration, Instant};

pub use self::{
    pgbouncer::PgBouncer,
    postgres::Postgres,
    process::{Process, free_port},
    proxy::{Flow, Proxy},
    redis::Redis,
    tls::Certificates,
};

/// Waits for a condition. The deadline is only there so that a failing test ends.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
