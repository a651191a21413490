//! The tower layer and its extractor. Nothing here knows of SQL or Redis.

#[cfg(feature = "admin")]
pub(crate) mod admin;
mod found;
mod future;
mod guard;
mod layer;
mod responses;
mod rules;
mod service;
mod writes;

pub use self::{
    found::Found,
    future::ResponseFuture,
    guard::Guard,
    layer::{BloomGuard, NeedsRouteOrParam, Placed},
    service::BloomGuardService,
};
