//! The parts of the `bloom-guard` program that the demo shares. This is not a stable API.

pub mod prometheus;
pub mod replay;
pub mod signal;
