//! Puts the service together, under the chosen protection.

use std::{io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    http::StatusCode,
    routing::{get, post},
    serve::ListenerExt,
};
pub use bloom_guard_cli::signal::stop_signal;
use tokio::{net::TcpListener, sync::oneshot};

use crate::{
    baseline::{self, CacheAside},
    database::Database,
    guarded,
    reader::Reader,
    routes,
    settings::{Protection, Settings},
};

const DRAIN_DEADLINE: Duration = Duration::from_secs(3);

pub struct Service {
    pub public: Router,
    pub admin: Router,
    pub reader: Reader,
}

impl Service {
    /// Every cache key begins with `prefix`.
    pub async fn start(
        database: &Database,
        settings: &Settings,
        prefix: &str,
    ) -> anyhow::Result<Self> {
        let (public, admin, reader) = if settings.protection == Protection::Guard {
            let products = guarded::start(database, settings, prefix).await?;
            let reader = Reader::Guarded(products.clone());
            let public = guarded::routes(&products, routes::writes(database, &reader));
            (public, bloom_guard::admin_router(&products), reader)
        } else {
            let keeps_placeholders = settings.protection == Protection::Placeholders;
            let redis_url = settings.redis_url.as_deref();
            let baseline =
                Arc::new(CacheAside::new(database, redis_url, prefix, keeps_placeholders)?);
            let reader = Reader::Baseline(baseline.clone());
            let public = baseline::reads(&baseline).merge(routes::writes(database, &reader));
            (public, baseline_admin(baseline), reader)
        };
        Ok(Self { public: public.route("/health", get(async || "ok\n")), admin, reader })
    }

    pub async fn shutdown(self) {
        if let Reader::Guarded(products) = self.reader {
            products.shutdown().await;
        }
    }
}

fn baseline_admin(baseline: Arc<CacheAside>) -> Router {
    const NO_GUARD: &str = "this replica runs without the guard, and has no filter\n";
    let status =
        async move || Json(serde_json::json!({ "ready": true, "lookups": baseline.lookups() }));
    Router::new()
        .route("/", get(async || NO_GUARD))
        .route("/ready", get(async || "ready\n"))
        .route("/status", get(status))
        .route("/rebuild", post(async || (StatusCode::ACCEPTED, NO_GUARD)))
}

/// Serves until `stop`, and then lets running requests finish, for a while.
pub async fn serve_until(
    listener: TcpListener,
    router: Router,
    stop: impl Future,
) -> io::Result<()> {
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let (drain, draining) = oneshot::channel::<()>();
    let server =
        axum::serve(listener, router).with_graceful_shutdown(async { drop(draining.await) });
    let deadline = async {
        stop.await;
        drop(drain);
        tokio::time::sleep(DRAIN_DEADLINE).await;
    };
    tokio::select! {
        served = server => served,
        () = deadline => Ok(()),
    }
}
