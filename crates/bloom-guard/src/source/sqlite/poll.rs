//! Reads the log from a cursor on.

use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Row, SqliteConnection, sqlite::SqliteRow};
use uuid::Uuid;

use super::expression::is_key;
use crate::{Error, KeyKind, source::driver::*};

/// The last number handed out. If the log ends before it, someone has deleted entries. A statement
/// that fails half way keeps its entries, but leaves `sqlite_sequence` behind.
pub(super) const LAST_SEQ: &str = "(SELECT max(seq) FROM (
    SELECT seq FROM sqlite_sequence WHERE name = 'bloom_guard_log'
    UNION ALL SELECT max(seq) FROM bloom_guard_log))";
/// Counts every change to the schema, and so to the triggers.
pub(super) const SCHEMA_VERSION: &str =
    "(SELECT CAST(schema_version AS TEXT) FROM pragma_schema_version)";

pub(crate) struct Profile {
    /// The tables that hold the guard's keys, as the log spells them.
    pub(super) sources: Vec<String>,
    /// Each table that the guarded one refers to, and a query for the keys of the rows that refer
    /// to what its log entries name.
    pub(super) references: Vec<(String, String)>,
    pub(super) interest: Interest,
    pub(super) file: String,
}

/// The schema's version costs nothing to read, so every poll verifies.
pub(super) async fn poll_one(
    connection: &mut SqliteConnection,
    Read { table, since, limit, is_shared, .. }: &Read<'_, Profile>,
    mut on_change: impl FnMut(Op, &str),
) -> Result<PollResult, Error> {
    let kind = table.interest.kinds.as_one();
    let needs = table.interest.needs;
    let sql = format!(
        "SELECT seq, nonce, {SCHEMA_VERSION} AS version, {LAST_SEQ} AS last, source, op,
                    CASE WHEN {} THEN key END AS key
               FROM bloom_guard_log WHERE seq >= ? ORDER BY seq",
        is_key(kind, "key"),
    );
    let mut rows =
        sqlx::query(AssertSqlSafe(sql)).bind(since.sequence as i64).fetch(&mut *connection);

    // The first row is the cursor's own entry.
    let Some(mut last) = rows.try_next().await? else {
        return Ok(PollResult::Lost(Loss::Epoch));
    };
    match cursor(&last)? {
        own if own.sequence != since.sequence => return Ok(PollResult::Lost(Loss::Pruned)),
        own if own.bookmark != since.bookmark => return Ok(PollResult::Lost(Loss::Epoch)),
        own if own.fingerprint != since.fingerprint => return Ok(PollResult::Lost(Loss::Schema)),
        _ => {}
    }

    let mut entries = 0;
    let mut changes = 0;
    let mut slice = TimeSlice::begin();
    while let Some(row) = rows.try_next().await? {
        entries += 1;
        let (source, op): (&str, _) = (row.try_get("source")?, Op::from_log(row.try_get("op")?));
        if table.sources.iter().any(|watched| watched == source)
            && (needs == Needs::Rows || op != Op::Update)
            && let Some(key) = key_text(kind, &row)?
        {
            changes += 1;
            on_change(op, &key);
        }
        // All tables share one sequence, so the others' entries take time to read too.
        if *is_shared && entries > *limit {
            return Ok(PollResult::Deferred);
        } else if changes > *limit {
            return Ok(PollResult::Lost(Loss::Backlog));
        }
        last = row;
        slice.after_row().await;
    }
    let has_gaps = since.sequence + entries != last.try_get::<u64, _>("last")?;
    Ok(if has_gaps { PollResult::Lost(Loss::Epoch) } else { PollResult::UpTo(cursor(&last)?) })
}

/// A poll, and under the same snapshot the rows that refer to one that it has seen change.
pub(super) async fn poll_with_references(
    connection: &mut SqliteConnection,
    read: &Read<'_, Profile>,
    mut on_change: impl FnMut(Op, &str),
) -> Result<PollResult, Error> {
    sqlx::query("BEGIN").execute(&mut *connection).await?;
    let mut polled = poll_one(connection, read, &mut on_change).await?;
    let kind = read.table.interest.kinds.as_one();
    let mut count = 0;
    let mut slice = TimeSlice::begin();
    for (source, query) in &read.table.references {
        let query = sqlx::query(AssertSqlSafe(&**query)).bind(read.since.sequence as i64);
        let mut rows = query.bind(source).fetch(&mut *connection);
        while matches!(polled, PollResult::UpTo(_))
            && let Some(row) = rows.try_next().await?
        {
            key_text(kind, &row)?.inspect(|key| on_change(Op::Update, key));
            count += 1;
            if count > read.limit {
                polled = PollResult::Lost(Loss::Backlog);
            }
            slice.after_row().await;
        }
    }
    sqlx::query("COMMIT").execute(&mut *connection).await?;
    Ok(polled)
}

pub(super) fn cursor(entry: &SqliteRow) -> Result<Cursor, Error> {
    Ok(Cursor {
        epoch: String::new(),
        fingerprint: entry.try_get("version")?,
        sequence: entry.try_get("seq")?,
        bookmark: entry.try_get::<i64, _>("nonce")?.to_string(),
        lineage: None,
    })
}

fn key_text(kind: KeyKind, entry: &SqliteRow) -> Result<Option<String>, Error> {
    Ok(match kind {
        KeyKind::Uuid => {
            entry.try_get_unchecked::<Option<Uuid>, _>("key")?.map(|id| id.to_string())
        }
        // Text that is not UTF-8 equals no key either.
        KeyKind::Integer | KeyKind::Text => entry
            .try_get_unchecked::<Option<Vec<u8>>, _>("key")?
            .and_then(|bytes| String::from_utf8(bytes).ok()),
    })
}
