//! Where keys come from: a scan of all of them, and a log of what changed since.
//!
//! ```text
//! Table ─┬ Subscription ─┬ poller: one connection and one poll for a whole database
//!        │               └ spare connections: checks, backlogs and pruning
//!        └ Scanner ─ Scan: queued, each on a connection of its own
//! ```
//!
//! A kind of database implements the two traits in `database.rs`, and gets all the rest.

mod best_effort;
mod change;
mod cursor;
mod database;
mod deadline;
#[cfg(test)]
pub(crate) mod fake;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod fault;
mod handle;
mod managed;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
mod pacing;
mod poller;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod scanner;
mod spares;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
mod subscription;
mod table;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod tables;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod trial;

#[cfg(any(feature = "mysql", feature = "postgres"))]
pub use self::fault::Fault;
#[cfg(feature = "postgres")]
pub(crate) use self::sql::{identifier, sql_state};
pub use self::{best_effort::BestEffortFeed, table::Source};
pub(crate) use self::{
    change::{Interest, Lost, Needs, Op, Polled},
    cursor::{Cursor, Position},
    pacing::{Demand, LINGER, Schedule},
    scanner::{ScanSize, Scanner},
    subscription::{PollTime, Subscription},
    table::{Table, ToTable},
};
