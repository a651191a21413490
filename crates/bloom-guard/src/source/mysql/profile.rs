//! What a follower has learned of its tables.

use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use super::{
    connection::Server,
    head::{BinlogPosition, Head},
    layout::Layout,
};
use crate::source::driver::*;

pub(super) struct Profile {
    pub description: Description,
    pub interest: Interest,
    /// It is good for a position that was read before it, unless DDL follows that position.
    pub layout: ArcSwap<Layout>,
    pub lost_places: u64,
    pub server: String,
}

impl Profile {
    /// Where a follower of this table goes on from.
    pub(super) fn place_of(
        &self,
        since: &Cursor,
        head: &Head,
        server: &Server,
    ) -> Result<BinlogPosition, Loss> {
        if self.lost_places != server.lost_places.load(Relaxed) {
            return Err(Loss::Epoch);
        }
        head.place_of(since, &self.layout.load())
    }
}
