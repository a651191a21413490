//! The machinery that every kind of database gets.
//!
//! ```text
//! TableHandle ─┬ Subscription ─┬ poller: one connection and one poll for a whole database
//!              │               └ spares: connections for checks, backlogs and pruning
//!              └ Scanner: queued, each scan on a connection of its own
//! ```

mod connection;
mod deadline;
mod diagnosis;
mod handle;
mod pacing;
mod poller;
mod scanner;
mod spares;
mod subscription;

pub(crate) use self::{
    deadline::in_time,
    handle::{Engine, TableHandle, engine},
    pacing::{Demand, LINGER, Schedule},
    scanner::{ScanSize, Scanner},
    subscription::{PollTime, Subscription},
};
