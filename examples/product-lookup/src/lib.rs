//! A product service, with and without bloom-guard. `guarded.rs` is the part to copy.
#![allow(missing_docs)]

pub mod baseline;
pub mod database;
pub mod guarded;
pub mod prometheus;
pub mod routes;
pub mod service;
pub mod tour;
