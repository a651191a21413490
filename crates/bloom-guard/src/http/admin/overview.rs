use std::{fmt, future::ready, sync::Arc};

use axum::{Json, Router, http::header::CACHE_CONTROL, routing::get};
use serde::Serialize;

use super::{
    respond::{page, readiness},
    single::admin_router,
};
use crate::{Error, Guard, RowKey, Status};

const PAGE: &str = concat!(include_str!("head.html"), include_str!("overview.html"));

/// One router and one page for all guards of a process.
///
/// **It has no authentication.** Serve it on loopback or a private port, or behind your own.
///
/// | route | answer |
/// |---|---|
/// | `GET /` | a page with a line for each guard |
/// | `GET /status` | `ready`, and `guards`: each one's [`Status`], with its `path` |
/// | `GET /ready` | 200 once every guard's first filter serves, and 503 until then |
/// | `/guards/NAME/…` | that guard's own [`admin_router`] |
///
/// In that path, any character of the name but letters, digits, `_` and `-` is a `-`. A second
/// guard of the same name gets `NAME-2`.
///
/// ```no_run
/// # async fn example(products: bloom_guard::Gate<i64>, users: bloom_guard::Gate<String>) -> std::io::Result<()> {
/// let admin = bloom_guard::AdminRouter::new().with(&products).with(&users).into_router();
/// axum::serve(tokio::net::TcpListener::bind("127.0.0.1:3001").await?, admin).await
/// # }
/// ```
#[derive(Default)]
#[must_use = "call `.into_router()` to get the router"]
pub struct AdminRouter {
    guards: Vec<Listing>,
    routes: Router,
}

struct Listing {
    path: String,
    status: Box<dyn Fn() -> Status + Send + Sync>,
    is_awaited: bool,
}

#[derive(Serialize)]
struct Overview {
    ready: bool,
    guards: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    path: String,
    #[serde(flatten)]
    status: Status,
}

impl AdminRouter {
    /// A router with no guard yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a gate or a read-through.
    pub fn with<K: RowKey>(mut self, guard: &impl Guard<K>) -> Self {
        let path = self.free_path(guard.front_gate().controls().name());
        self.routes = self.routes.nest(&format!("/{path}"), admin_router(guard));
        let guard = guard.clone();
        self.guards.push(Listing {
            path,
            status: Box::new(move || guard.full_status()),
            is_awaited: true,
        });
        self
    }

    /// Adds a line for a guard whose `start()` has failed, with the cause. If that is a fault of its
    /// set-up, `/ready` does not wait for it, since the other guards work without it.
    pub fn with_unstarted(mut self, name: &str, error: &Error) -> Self {
        let path = self.free_path(name);
        let status = Status::unstarted(name, error);
        self.guards.push(Listing {
            path,
            status: Box::new(move || status.clone()),
            is_awaited: !error.is_setup(),
        });
        self
    }

    /// The routes, to serve or to nest in your own router.
    pub fn into_router(self) -> Router {
        let guards = Arc::new(self.guards);
        let status = {
            let guards = guards.clone();
            move || ready(([(CACHE_CONTROL, "no-store")], Json(overview(&guards))))
        };
        (self.routes)
            .route("/", get(async || page(PAGE)))
            .route("/status", get(status))
            .route("/ready", get(move || ready(readiness(overview(&guards).ready))))
    }

    fn free_path(&self, name: &str) -> String {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let mut path = format!("guards/{name}");
        let mut number = 1;
        while name.is_empty() && number == 1 || self.guards.iter().any(|other| other.path == path) {
            number += 1;
            path = format!("guards/{name}-{number}");
        }
        path
    }
}

fn overview(guards: &[Listing]) -> Overview {
    let line = |guard: &Listing| Line { path: guard.path.clone(), status: (guard.status)() };
    let lines: Vec<Line> = guards.iter().map(line).collect();
    let ready =
        guards.iter().zip(&lines).all(|(guard, line)| line.status.ready || !guard.is_awaited);
    Overview { ready, guards: lines }
}

impl fmt::Debug for AdminRouter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.guards.iter().map(|guard| &guard.path)).finish()
    }
}
