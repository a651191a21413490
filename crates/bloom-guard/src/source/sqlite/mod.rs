//! SQLite as a source. It has one writer at a time, so a row number is enough of a cursor.

mod advice;
mod connection;
mod expression;
mod poll;
mod scan;
mod triggers;

use std::{fmt, sync::Arc};

use sqlx::{Connection, SqlitePool};

use self::{connection::Sqlite, triggers::Triggers};
use super::{
    change::Needs,
    handle::Handle,
    table::{Source, Table, ToTable},
    tables::{Tables, Watched},
};
use crate::{Error, RowKey};

/// A SQLite database. All guards of its tables share one connection and one poll.
///
/// ```no_run
/// # async fn example(pool: sqlx::SqlitePool) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, SqliteDatabase};
///
/// let database = SqliteDatabase::new(pool);
/// let products = Gate::<i64>::builder(database.table("products", "id")).start().await?;
/// let users = Gate::<String>::builder(database.table("users", "name")).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteDatabase(Arc<Handle<Sqlite>>);

impl SqliteDatabase {
    /// The database that `pool` opens. The guard uses the pool's settings, but not its connections.
    pub fn new(pool: SqlitePool) -> Self {
        Self(Handle::new(Sqlite(pool)))
    }

    /// `key_column` of `table`. Names are taken as they are, without quotes.
    pub fn table(&self, table: &str, key_column: &str) -> SqliteTable {
        SqliteTable { database: self.clone(), tables: Tables::new(table, key_column) }
    }
}

impl fmt::Debug for SqliteDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteDatabase").finish_non_exhaustive()
    }
}

/// A SQLite table whose keys a gate follows, with the same promise as on Postgres.
///
/// Use WAL mode, so that polls and writers don't wait for each other. Integer keys need an
/// `INTEGER` column, text keys a `TEXT` one, and uuids a `BLOB`, as sqlx stores them.
///
/// ```no_run
/// # async fn example(pool: sqlx::SqlitePool) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, SqliteTable};
///
/// let table = SqliteTable::new(pool, "products", "id");
/// table.install().await?;
/// let gate = Gate::<i64>::builder(table).start().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct SqliteTable {
    database: SqliteDatabase,
    tables: Tables,
}

impl SqliteTable {
    /// Follows `key_column` of `table`. Names are taken as they are, without quotes.
    pub fn new(pool: SqlitePool, table: &str, key_column: &str) -> Self {
        SqliteDatabase::new(pool).table(table, key_column)
    }

    /// Names another table that the loader reads, and its column that holds the guarded key.
    /// A change there then invalidates that key's cached value too.
    #[must_use]
    pub fn joins(mut self, table: &str, key_column: &str) -> Self {
        self.tables.joined.push(Watched::new(table, key_column));
        self
    }

    /// Adds a second or third column to the key of the table that was named last. The guard's key
    /// is then a tuple, in the same order. A row with NULL in any of them has no key.
    #[must_use]
    pub fn and_column(mut self, key_column: &str) -> Self {
        self.tables.named_last().columns.push(key_column.into());
        self
    }

    /// Holds keys equal that differ only in case, as `lower(column)` and `COLLATE NOCASE` do.
    #[must_use]
    pub fn ignore_case(mut self) -> Self {
        self.tables.fold.ignores_case = true;
        self
    }

    /// Holds keys equal for which `fold` gives the same text, after `ignore_case` if that is set.
    ///
    /// **It must give the same text for all spellings that your query holds equal**, or the others
    /// get a false 404. Snapshots and caches go by `name`, so change that whenever the fold changes.
    #[must_use]
    pub fn fold(
        mut self,
        name: &str,
        fold: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.tables.fold.set_own(name, fold);
        self
    }

    /// Names another table that the loader reads, whose `key_column` is what the guarded table's
    /// `column` holds. A change there then invalidates all rows that refer to it. Index `column`.
    #[must_use]
    pub fn refers_to(mut self, column: &str, table: &str, key_column: &str) -> Self {
        self.tables.refer_to(column, table, key_column);
        self
    }

    /// Creates or repairs the log and the triggers. It is safe to call at every start.
    ///
    /// Call it after any migration that adds a trigger to the table, so that ours run first.
    pub async fn install(&self) -> Result<(), Error> {
        self.tables.validate()?;
        let mut connection = self.database.0.database.open().await?;
        let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
        for watched in self.tables.watched(Needs::Rows) {
            Triggers::of(&self.tables, watched).install(&mut transaction).await?;
        }
        Ok(transaction.commit().await?)
    }
}

impl<K: RowKey> Source<K> for SqliteTable {}

impl ToTable for SqliteTable {
    fn to_table(&self) -> Table {
        let Tables { guarded, joined, fold } = &self.tables;
        let identity = Some(format!("{guarded} in SQLite"));
        let table =
            Table::new(&self.database.0, self.tables.clone(), &guarded.table, identity, fold);
        Table { has_joins: !joined.is_empty(), ..table }
    }
}
