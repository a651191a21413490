//! `/check`: a proxy asks whether a request may pass.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header::CACHE_CONTROL},
    response::{IntoResponse, Response},
    routing::any,
};
use metrics::{Counter, counter};

use super::{
    guard::{Answer, Guard},
    throttle::{Throttle, WARNING_GAP},
};

const LOG_GAP: Duration = Duration::from_millis(100);

struct ForwardAuth {
    guards: Arc<[Guard]>,
    unguarded: Counter,
    shadow_log: Throttle,
    mistake_log: Throttle,
}

pub(super) fn router(guards: Arc<[Guard]>) -> Router {
    let check = |refusal| {
        any(async move |State(this): State<Arc<ForwardAuth>>, request: Request| {
            respond(this.answer(&request.into_parts().0.headers).await, refusal)
        })
    };
    Router::new()
        .route("/check", check(StatusCode::NOT_FOUND))
        .route("/check/403", check(StatusCode::FORBIDDEN))
        // A 404 here would have a proxy with a mistyped address refuse every request.
        .fallback((StatusCode::NOT_IMPLEMENTED, "ask /check or /check/403\n"))
        .with_state(Arc::new(ForwardAuth {
            guards,
            unguarded: counter!("bloom_guard_unguarded_requests_total"),
            shadow_log: Throttle::default(),
            mistake_log: Throttle::default(),
        }))
}

fn respond(answer: Answer, refusal: StatusCode) -> Response {
    match answer {
        Answer::Pass => StatusCode::NO_CONTENT.into_response(),
        Answer::WouldRefuse => {
            (StatusCode::NO_CONTENT, [("bloom-guard", "would-refuse")]).into_response()
        }
        Answer::Refuse => (refusal, [(CACHE_CONTROL, "no-store")]).into_response(),
    }
}

impl ForwardAuth {
    async fn answer(&self, headers: &HeaderMap) -> Answer {
        let method = only(headers, "x-forwarded-method");
        let uri = only(headers, "x-forwarded-uri");
        if (method.is_none() || uri.is_none()) && self.mistake_log.allows(WARNING_GAP) {
            tracing::warn!(
                "a request passes unchecked. Fix: have the proxy set X-Forwarded-Method and \
                 X-Forwarded-Uri, once each"
            );
        }
        let path = match (method, uri) {
            (Some(b"GET" | b"HEAD"), Some(uri)) => uri.split(|byte| *byte == b'?').next(),
            _ => None,
        };
        let answer = match path.map(String::from_utf8_lossy) {
            Some(path) => self.ask_guards(&path).await,
            None => None,
        };
        answer.unwrap_or_else(|| {
            self.unguarded.increment(1);
            Answer::Pass
        })
    }

    /// Where several routes match, as for an id and an alias, any of them may find the row.
    async fn ask_guards(&self, path: &str) -> Option<Answer> {
        let mut mildest: Option<Answer> = None;
        for guard in &*self.guards {
            for key in guard.keys_in(path) {
                let answer = guard.check_segments(key).await;
                mildest = Some(mildest.map_or(answer, |other| other.min(answer)));
            }
        }
        if mildest == Some(Answer::WouldRefuse) && self.shadow_log.allows(LOG_GAP) {
            tracing::info!(path, "shadow mode would refuse this");
        }
        mildest
    }
}

/// With a second value, there is no telling which one is the proxy's.
fn only<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    let mut values = headers.get_all(name).into_iter();
    values.next().filter(|_| values.next().is_none()).map(|value| value.as_bytes())
}
