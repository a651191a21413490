//! A set-up that has passed its inspection, and cursors for it.

use sqlx::Row;

use super::{
    Session, connection::ONE_SNAPSHOT, expression::oid_sql, references::Reference, snapshot::cursor,
};
use crate::{Error, source::driver::*};

pub(crate) struct Profile {
    pub(super) description: Description,
    pub(super) interest: Interest,
    /// The guarded table comes first.
    pub(super) sources: Vec<LogSource>,
    pub(super) is_utf8: bool,
    /// Tells this database from every other. Only a cache needs it.
    pub(super) database: String,
}

/// A table whose triggers are installed.
pub(super) struct LogSource {
    /// Its id in the log.
    pub id: i32,
    /// An expression for the table that has its name.
    pub table: String,
    /// Set if its keys are its own, and not the guard's.
    pub reference: Option<Reference>,
}

impl Profile {
    /// The fingerprint shows a change, not a set-up that was already broken. So a cursor is only
    /// handed out with an inspection under the same snapshot: call this after [`begin_snapshot`].
    pub(super) async fn with_cursor(
        connection: &mut Session,
        table: &Description,
        interest: Interest,
    ) -> Result<(Self, Cursor), Error> {
        let (profile, _) = connection.check(table, interest).await?;
        let (ids, tables): (Vec<i32>, Vec<&str>) =
            profile.sources.iter().map(|source| (source.id, &*source.table)).unzip();
        let tables = tables.join(", ");
        let updates = interest.needs == Needs::Rows;
        let head =
            format!("SELECT * FROM bloom_guard.head(ARRAY{ids:?}, ARRAY[{tables}], {updates})");
        let head = connection.row(&head).await?;
        Ok((profile, cursor(head.try_get(0)?, head.try_get(1)?, head.try_get(2)?)?))
    }
}

/// Begins a transaction with one snapshot, which its first query takes.
pub(super) async fn begin_snapshot(
    connection: &mut Session,
    table: &Description,
    interest: Interest,
) -> Result<(), Error> {
    if let Err(error) = connection.transaction("SELECT bloom_guard.renew_epoch()").await {
        return Err(explained(error, connection, table, interest).await);
    }
    let begin = connection.begin(ONE_SNAPSHOT);
    connection.rows(&begin).await.map(drop)
}

/// Like `begin_snapshot`, with the guarded table locked against DDL. True if the snapshot can read it: a table
/// that was rewritten between the snapshot and the lock would read as empty.
///
/// `LOCK` would come before the snapshot, but it takes the right to read every column.
pub(super) async fn begin_snapshot_of_table(
    connection: &mut Session,
    table: &Description,
    interest: Interest,
) -> Result<bool, Error> {
    let guarded = &table.guarded;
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
        begin_snapshot(connection, table, interest).await?;
        // With row security off, a policy that would hide rows is an error.
        connection.rows("SET LOCAL row_security = off").await?;
        connection.select(&touch).await?;
        Ok(connection.row(&is_readable).await?.try_get(0)?)
    };
    match locked.await {
        Err(error) => Err(explained(error, connection, table, interest).await),
        locked => locked,
    }
}

/// The inspection's account of an error, if it has one, since that names the fix.
async fn explained(
    error: Error,
    connection: &mut Session,
    table: &Description,
    interest: Interest,
) -> Error {
    if error.is_setup() && connection.roll_back().await.is_ok() {
        return match connection.check(table, interest).await {
            Err(found) if found.is_setup() => found.caused_by(error),
            profile => profile.err().unwrap_or(error),
        };
    }
    error
}
