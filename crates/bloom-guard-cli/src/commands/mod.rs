pub mod doctor;
pub mod plan;
pub mod replay;
pub mod sql;

/// What a command that ran to its end has found.
pub enum Finding {
    Nothing,
    Fault,
}
