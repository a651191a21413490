//! Sources inside the process: a feed that the user fills by hand, and a table for tests.

#[cfg(test)]
pub(crate) mod fake;
mod feed;
mod table;

pub use self::{feed::BestEffortFeed, table::MemoryTable};
