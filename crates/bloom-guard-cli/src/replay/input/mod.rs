//! Users' files: access logs, and lists or tables of paths or ids.
//!
//! ```text
//! file or standard input ─ lines ─ records of cells ─ rows, each a request or an id
//! ```

mod file;
mod layout;
mod lines;
mod log;
mod real_ids;
mod recording;
mod records;
mod rows;

pub use self::file::{Flag, Input};
pub(super) use self::recording::Recording;
