//! The tower layer and its extractor. Nothing here knows of SQL or Redis.

#[cfg(feature = "admin")]
pub(crate) mod admin;
mod found;
mod future;
mod guard;
mod layer;
mod rules;
mod service;

use axum::{
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
};

pub use self::{
    found::Found,
    future::ResponseFuture,
    guard::Guard,
    layer::{BloomGuard, NeedsRouteOrParam, Placed},
    service::BloomGuardService,
};
use crate::Error;

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")]).into_response()
    }
}
