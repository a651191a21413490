//! Routes for operators.

use axum::{
    Json, Router,
    http::{
        HeaderMap, StatusCode,
        header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN},
    },
    response::Html,
    routing::{get, post},
};

use crate::{Guard, Key};

const PAGE: &str = include_str!("status.html");
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'";

/// A router with a guard's status page and controls.
///
/// **It has no authentication.** Serve it on loopback or a private port, or behind your own.
///
/// | route | answer |
/// |---|---|
/// | `GET /` | the status page |
/// | `GET /status` | [`Status`](crate::Status) as JSON |
/// | `GET /ready` | 200 once the first filter serves, and 503 until then |
/// | `POST /rebuild` | 202, or 403 for a browser's request from another site |
///
/// ```no_run
/// # async fn example(gate: bloom_guard::Gate<i64>) -> std::io::Result<()> {
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:3001").await?;
/// axum::serve(listener, bloom_guard::admin_router(&gate)).await
/// # }
/// ```
pub fn admin_router<K: Key>(guard: &impl Guard<K>) -> Router {
    let (guard, gate) = (guard.clone(), guard.front_gate().clone());
    let status =
        move || std::future::ready(([(CACHE_CONTROL, "no-store")], Json(guard.full_status())));
    let ready = {
        let gate = gate.clone();
        async move || match gate.status().is_ready() {
            true => (StatusCode::OK, "ready\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "the first filter is not serving yet\n"),
        }
    };
    let rebuild = async move |headers: HeaderMap| {
        if is_cross_site(&headers) {
            return (StatusCode::FORBIDDEN, "a page from another site may not do this\n");
        }
        gate.rebuild();
        (StatusCode::ACCEPTED, "a rebuild is on its way\n")
    };
    Router::new()
        .route("/", get(async || ([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(PAGE))))
        .route("/status", get(status))
        .route("/ready", get(ready))
        .route("/rebuild", post(rebuild))
}

/// Browsers say where a request comes from, in one of two headers. Other clients send neither.
fn is_cross_site(headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site != "same-origin" && site != "none";
    }
    headers.get(ORIGIN).is_some_and(|origin| {
        let host = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        host.zip(headers.get(HOST)).is_none_or(|((_, theirs), ours)| ours != theirs)
    })
}
