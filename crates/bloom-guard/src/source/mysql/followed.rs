//! A guard's tables, and what it has learned of them.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use arc_swap::{ArcSwap, ArcSwapOption};

use super::{
    collation::Folds,
    connection::Connection,
    head::{Head, Place},
    inspect::{Inspection, Setup},
    layout::Layout,
    shared::MySql,
};
use crate::{
    Error, Fault,
    source::{Cursor, Interest, Lost, Needs},
};

#[derive(Clone)]
pub(crate) struct Followed {
    setup: Setup,
    pub(super) folds: Arc<Folds>,
    /// The layout that its cache saw last.
    pub(super) for_cache: Arc<ArcSwapOption<Layout>>,
}

pub(crate) struct Checked {
    pub(super) table: Followed,
    pub(super) interest: Interest,
    pub(super) layout: ArcSwap<Layout>,
    pub(super) lost_places: u64,
    pub(super) server: String,
}

impl Followed {
    pub(super) fn new(setup: Setup) -> Self {
        Self { setup, folds: Arc::default(), for_cache: Arc::default() }
    }

    /// A layout is good for a place that was read before it, unless DDL follows that place.
    pub(super) async fn check(
        &self,
        connection: &mut Connection,
        Interest { kinds, needs }: Interest,
    ) -> Result<(Arc<Layout>, Vec<Fault>), Error> {
        let inspection = Inspection::run(connection, &self.setup, Some(kinds), needs).await?;
        let Inspection { layout, warnings, .. } = inspection.unless_faulty()?;
        self.folds.learn(&mut connection.session, &connection.database.collations, &layout).await?;
        let layout = Arc::new(layout);
        if needs == Needs::Rows {
            self.for_cache.store(Some(layout.clone()));
        }
        Ok((layout, warnings))
    }
}

impl Checked {
    /// Where a follower of this table goes on from.
    pub(super) fn place_of(
        &self,
        since: &Cursor,
        head: &Head,
        database: &MySql,
    ) -> Result<Place, Lost> {
        if self.lost_places != database.lost_places.load(Relaxed) {
            return Err(Lost::Epoch);
        }
        head.place_of(since, &self.layout.load())
    }

    pub(super) async fn renew(&self, connection: &mut Connection) -> Result<(), Error> {
        self.layout.store(self.table.check(connection, self.interest).await?.0);
        Ok(())
    }
}
