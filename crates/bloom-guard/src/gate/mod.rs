//! The gate: a set of all the table's keys, kept current by a follower and replaced by a rebuilder.

mod builder;
mod decision;
mod follower;
mod handle;
mod key_set;
mod rebuild;
mod rebuild_policy;
mod report;
mod set_builder;
mod settings;
mod shared;
mod snapshot;
mod tracked;
mod view;

pub(crate) use self::decision::Decision;
#[cfg(feature = "fuzz")]
pub use self::snapshot::fuzz_snapshot;
pub use self::{
    builder::GateBuilder,
    handle::{Gate, Verdict},
};
