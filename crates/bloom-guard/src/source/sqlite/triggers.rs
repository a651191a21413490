//! The log and its triggers: installing them, and checking that they are as installed.

use sqlx::{AssertSqlSafe, SqliteConnection};

use crate::{
    Error, KeyKind,
    source::sql::{identifier, refuse_nul},
};

/// A row's `nonce` tells it from the row with the same `seq` in a restored copy of the file.
const LOG: &str = "CREATE TABLE IF NOT EXISTS bloom_guard_log (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    nonce INTEGER NOT NULL DEFAULT (random()),
    logged_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
    source TEXT NOT NULL,
    op TEXT NOT NULL,
    key
)";

/// A table, and its column that holds the key.
#[derive(Debug, Clone)]
pub(super) struct Watched {
    pub table: String,
    pub column: String,
    /// Both names, as the log and error messages spell them.
    pub source: String,
}

impl Watched {
    pub fn new(table: &str, column: &str) -> Self {
        let source = format!("{}.{}", identifier(table), identifier(column));
        Self { table: table.into(), column: column.into(), source }
    }

    pub async fn install(&self, connection: &mut SqliteConnection) -> Result<(), Error> {
        self.declared_type(connection).await?;
        sqlx::query(LOG).execute(&mut *connection).await?;
        for (name, create) in self.broken_triggers(connection).await? {
            let sql = format!("DROP TRIGGER IF EXISTS {}; {create}", identifier(&name));
            sqlx::query(AssertSqlSafe(sql)).execute(&mut *connection).await?;
        }
        Ok(())
    }

    pub async fn inspect(
        &self,
        connection: &mut SqliteConnection,
        kind: KeyKind,
    ) -> Result<(), Error> {
        let source = &self.source;
        let declared = self.declared_type(connection).await?;
        if kind_of(&declared) != Some(kind) {
            return Err(Error::setup(format!(
                "{source} has type {declared:?}, but the guard's key is {kind}. \
                 Fix: use INTEGER for integers, TEXT for strings and BLOB for uuids"
            )));
        }
        // A compound SELECT's column keeps the collation of its first part.
        let (table, key) = (identifier(&self.table), identifier(&self.column));
        let spellings = format!(
            "SELECT count(*) FROM (SELECT {key} FROM {table} WHERE false
                                   UNION SELECT 'a' UNION SELECT 'A' UNION SELECT 'a ')"
        );
        let spellings: i64 =
            sqlx::query_scalar(AssertSqlSafe(spellings)).fetch_one(&mut *connection).await?;
        if spellings < 3 {
            return Err(Error::setup(format!(
                "{source} has a collation under which other spellings of a key match its row. \
                 Fix: use the BINARY collation"
            )));
        }
        if !self.broken_triggers(connection).await?.is_empty() {
            return Err(Error::setup(format!(
                "a trigger for {source} is missing or changed. Fix: call `SqliteTable::install`"
            )));
        }
        Ok(())
    }

    async fn declared_type(&self, connection: &mut SqliteConnection) -> Result<String, Error> {
        refuse_nul(&self.table)?;
        refuse_nul(&self.column)?;
        sqlx::query_scalar("SELECT type FROM pragma_table_xinfo(?) WHERE name = ? COLLATE NOCASE")
            .bind(&self.table)
            .bind(&self.column)
            .fetch_optional(connection)
            .await?
            .ok_or_else(|| {
                Error::setup(format!("there is no column {}. Fix: check both names", self.source))
            })
    }

    /// The name and definition of each trigger that is not in the database, word for word.
    async fn broken_triggers(
        &self,
        connection: &mut SqliteConnection,
    ) -> Result<Vec<(String, String)>, Error> {
        let installed: Vec<String> =
            sqlx::query_scalar("SELECT sql FROM sqlite_master WHERE type = 'trigger'")
                .fetch_all(connection)
                .await?;
        Ok(self.triggers().into_iter().filter(|(_, sql)| !installed.contains(sql)).collect())
    }

    fn triggers(&self) -> [(String, String); 3] {
        let (table, key) = (identifier(&self.table), identifier(&self.column));
        let source = self.source.replace('\'', "''");
        let log = |op: &str, row: &str, when: &str| {
            format!(
                "INSERT INTO bloom_guard_log (source, op, key) \
                 SELECT '{source}', '{op}', {row}.{key} WHERE {when};"
            )
        };
        let (kept, changed) =
            (format!("OLD.{key} IS NEW.{key}"), format!("OLD.{key} IS NOT NEW.{key}"));
        let update = [log("u", "NEW", &kept), log("d", "OLD", &changed), log("i", "NEW", &changed)];
        [
            ("INSERT", log("i", "NEW", "1")),
            ("UPDATE", update.join(" ")),
            ("DELETE", log("d", "OLD", "1")),
        ]
        .map(|(event, body)| {
            let name = format!("bloom_guard {} {event}", self.source);
            let create = format!(
                "CREATE TRIGGER {} AFTER {event} ON {table} BEGIN {body} END",
                identifier(&name)
            );
            (name, create)
        })
    }
}

/// SQLite's rules for a column's affinity, in their order.
fn kind_of(declared: &str) -> Option<KeyKind> {
    let declared = declared.to_ascii_uppercase();
    let rules = [
        ("INT", KeyKind::Integer),
        ("CHAR", KeyKind::Text),
        ("CLOB", KeyKind::Text),
        ("TEXT", KeyKind::Text),
        ("BLOB", KeyKind::Uuid),
    ];
    rules.into_iter().find(|(word, _)| declared.contains(word)).map(|(_, kind)| kind)
}
