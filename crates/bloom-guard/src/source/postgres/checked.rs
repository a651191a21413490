//! A set-up that has passed its inspection, and cursors for it.

use std::sync::Mutex;

use sqlx::Row;

use super::{
    connection::{Connection, ONE_SNAPSHOT},
    expression::oid_sql,
    inspect::{Inspection, Logged, Schema},
    setup::PgSetup,
    snapshot::cursor,
};
use crate::{
    Error,
    source::{
        change::{Interest, Needs},
        cursor::Cursor,
    },
};

pub(crate) struct Checked {
    pub(super) setup: PgSetup,
    pub(super) interest: Interest,
    pub(super) sources: Vec<Logged>,
    pub(super) updates: bool,
    pub(super) schema: Schema,
    pub(super) is_utf8: bool,
    pub(super) database: String,
    /// The last fingerprint that was seen to be this table's.
    pub(super) own_fingerprint: Mutex<String>,
}

impl Checked {
    pub(super) async fn new(
        connection: &mut Connection,
        setup: &PgSetup,
        interest: Interest,
    ) -> Result<(Self, Vec<String>), Error> {
        let Interest { kinds, needs } = interest;
        let Inspection { sources, schema, is_utf8, database, warnings, .. } =
            Inspection::run(connection, setup, Some(kinds), needs).await?.unless_faulty()?;
        let (updates, own_fingerprint) = (needs == Needs::Rows, Mutex::default());
        let checked = Self {
            setup: setup.clone(),
            interest,
            sources,
            updates,
            schema,
            is_utf8,
            database,
            own_fingerprint,
        };
        Ok((checked, warnings.iter().map(ToString::to_string).collect()))
    }

    /// The fingerprint shows a change, not a set-up that was already broken. So a cursor is only
    /// handed out with an inspection under the same snapshot: call this after [`begin_snapshot`].
    pub(super) async fn with_cursor(
        connection: &mut Connection,
        setup: &PgSetup,
        interest: Interest,
    ) -> Result<(Self, Cursor), Error> {
        let (checked, _) = Self::new(connection, setup, interest).await?;
        let head = format!("SELECT * FROM bloom_guard.head({})", checked.arguments());
        let head = connection.row(&head).await?;
        let (snapshot, epoch, fingerprint) = (head.try_get(0)?, head.try_get(1)?, head.try_get(2)?);
        Ok((checked, cursor(snapshot, epoch, fingerprint)?))
    }

    pub(super) fn has_references(&self) -> bool {
        self.sources.iter().any(|source| source.reference.is_some())
    }

    /// The first three arguments of `bloom_guard.head` and `bloom_guard.poll`.
    pub(super) fn arguments(&self) -> String {
        let (ids, tables): (Vec<i32>, Vec<&str>) =
            self.sources.iter().map(|source| (source.id, &*source.table)).unzip();
        format!("ARRAY{ids:?}, ARRAY[{}], {}", tables.join(", "), self.updates)
    }
}

/// Begins a transaction with one snapshot, which its first query takes.
pub(super) async fn begin_snapshot(
    connection: &mut Connection,
    setup: &PgSetup,
    interest: Interest,
) -> Result<(), Error> {
    if let Err(error) = connection.transaction("SELECT bloom_guard.renew_epoch()").await {
        return Err(explained(error, connection, setup, interest).await);
    }
    let begin = connection.begin(ONE_SNAPSHOT);
    connection.rows(&begin).await.map(drop)
}

/// The same, with the guarded table locked against DDL. Says whether the snapshot can read it: a table
/// that was rewritten between the snapshot and the lock would read as empty.
///
/// `LOCK` would come before the snapshot, but it takes the right to read every column.
pub(super) async fn begin_snapshot_of_table(
    connection: &mut Connection,
    setup: &PgSetup,
    interest: Interest,
) -> Result<bool, Error> {
    let guarded = &setup.tables.guarded;
    let touch = format!("SELECT {} FROM {} LIMIT 0", guarded.column_list(), guarded.qualified());
    let is_readable = format!(
        "WITH RECURSIVE family (member) AS (
             SELECT {} UNION ALL SELECT inhrelid FROM family JOIN pg_inherits ON inhparent = member)
         SELECT bool_and(relfilenode IS NOT DISTINCT FROM coalesce(pg_relation_filenode(member), 0))
           FROM family LEFT JOIN pg_class ON oid = member",
        oid_sql(guarded),
    );
    let locked = async {
        // Any wait for DDL ends here, so that the snapshot seldom comes before it.
        connection.transaction(&touch).await?;
        begin_snapshot(connection, setup, interest).await?;
        // With row security off, a policy that would hide rows is an error.
        connection.rows("SET LOCAL row_security = off").await?;
        connection.select(&touch).await?;
        Ok(connection.row(&is_readable).await?.try_get(0)?)
    };
    match locked.await {
        Err(error) => Err(explained(error, connection, setup, interest).await),
        locked => locked,
    }
}

/// The inspection's account of an error, if it has one, since that names the fix.
async fn explained(
    error: Error,
    connection: &mut Connection,
    setup: &PgSetup,
    interest: Interest,
) -> Error {
    if error.is_setup() && connection.roll_back().await.is_ok() {
        return match Checked::new(connection, setup, interest).await {
            Err(found) if found.is_setup() => found.caused_by(error),
            checked => checked.err().unwrap_or(error),
        };
    }
    error
}
