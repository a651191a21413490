//! The inside of the `bloom-guard` program, which the demo shares. It is not a stable API.

#[doc(hidden)]
pub mod replay;
