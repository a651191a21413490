//! SQLite as a [`Database`].

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, SqliteConnection, SqlitePool, sqlite::SqliteRow};

use super::{
    advice,
    poll::{Checked, LAST_SEQ, SCHEMA_VERSION, cursor, poll_one, poll_with_references},
    scan::{AllKeys, all_keys},
    triggers::Triggers,
};
use crate::{
    Error, KeyKinds,
    source::{
        change::{Interest, Needs, Polled},
        cursor::Cursor,
        database::{BegunScan, Connection, Database, OnChange, Read},
        sql::{identifier, own_connection},
        tables::{Tables, Watched},
    },
};

const PRUNE_BATCH: u64 = 20_000;

/// Rows come from another thread. With sqlx's 50 at a time, a scan would keep queueing behind a flood.
const ROW_BUFFER: usize = 4096;

pub(crate) struct Sqlite(pub(super) SqlitePool);

impl Sqlite {
    pub(super) async fn open(&self) -> Result<SqliteConnection, Error> {
        own_connection(&self.0, |options| options.row_buffer_size(ROW_BUFFER)).await
    }
}

#[async_trait]
impl Database for Sqlite {
    type Connection = LogReader;

    async fn connect(&self) -> Result<LogReader, Error> {
        self.open().await.map(LogReader)
    }

    /// A file is no server that comes back, and its path says nothing to another machine.
    fn address(&self) -> String {
        rand::random::<u64>().to_string()
    }
}

pub(crate) struct LogReader(SqliteConnection);

impl LogReader {
    async fn run(&mut self, sql: &'static str) -> Result<(), Error> {
        sqlx::query(sql).execute(&mut self.0).await?;
        Ok(())
    }

    /// Other machines may have a file at the same path, but none that was made in the same instant.
    async fn file(&mut self) -> Result<String, Error> {
        let path = sqlx::query_scalar("SELECT file FROM pragma_database_list WHERE name = 'main'");
        let path: String = path.fetch_one(&mut self.0).await?;
        Ok(match std::fs::metadata(&path).and_then(|file| file.created()) {
            Ok(created) => format!("{path} {created:?}"),
            Err(_) => rand::random::<u64>().to_string(),
        })
    }

    async fn last_entry(&mut self) -> Result<Option<SqliteRow>, Error> {
        let sql = format!(
            "SELECT seq, nonce, {SCHEMA_VERSION} AS version FROM bloom_guard_log WHERE seq = {LAST_SEQ}"
        );
        Ok(sqlx::query(AssertSqlSafe(sql)).fetch_all(&mut self.0).await?.pop())
    }

    /// Opens a read transaction in which the set-up is whole, and returns its cursor.
    async fn begin(
        &mut self,
        tables: &Tables,
        interest: Interest,
    ) -> Result<(Checked, Cursor), Error> {
        self.check(tables, interest).await?;
        if self.last_entry().await?.is_none() {
            // A cursor is an entry, so there has to be one.
            self.run("INSERT INTO bloom_guard_log (source, op) VALUES ('', '')").await?;
        }
        self.run("BEGIN").await?;
        let last = self.last_entry().await?.ok_or(sqlx::Error::RowNotFound)?;
        Ok((self.check(tables, interest).await?.0, cursor(&last)?))
    }
}

#[async_trait]
impl Connection for LogReader {
    type Table = Tables;
    type Checked = Checked;

    async fn check(
        &mut self,
        tables: &Tables,
        interest: Interest,
    ) -> Result<(Checked, Vec<String>), Error> {
        tables.validate()?;
        let (mut sources, mut references, mut warnings) = (Vec::new(), Vec::new(), Vec::new());
        for watched in tables.watched(interest.needs) {
            let mut kinds = interest.kinds;
            if let Some(column) = &watched.referred_by {
                let referring = Watched {
                    referred_by: Some(column.clone()),
                    ..tables.guarded.with_column(column)
                };
                kinds = Triggers::of(tables, &referring).key_kinds(&mut self.0).await?;
                // Without the first condition, every poll would read a table that has no index.
                let changed = "SELECT key FROM bloom_guard_log WHERE seq > ?1 AND source = ?2";
                let (all, column) = (all_keys(tables, interest.kinds), identifier(column));
                let query = format!("{all} AND EXISTS ({changed}) AND {column} IN ({changed})");
                references.push((watched.to_string(), query));
            } else {
                sources.push(watched.to_string());
            }
            warnings.extend(Triggers::of(tables, watched).inspect(&mut self.0, kinds).await?);
        }
        if interest.needs == Needs::Rows {
            warnings.extend(advice::for_read_through(&mut self.0, tables).await?);
        }
        Ok((Checked { sources, references, interest, file: self.file().await? }, warnings))
    }

    fn origin(Checked { file, sources, references, .. }: &Checked) -> String {
        serde_json::json!([file, sources, references]).to_string()
    }

    async fn head(
        &mut self,
        tables: &Tables,
        interest: Interest,
    ) -> Result<(Checked, Cursor), Error> {
        let head = self.begin(tables, interest).await?;
        self.run("COMMIT").await?;
        Ok(head)
    }

    async fn poll(
        &mut self,
        reads: &[Read<'_, Checked>],
        on_change: OnChange<'_>,
    ) -> Result<Vec<Polled>, Error> {
        let mut polled = Vec::new();
        for (index, read) in reads.iter().enumerate() {
            let on_change = |op, key: &str| on_change(index, op, key);
            polled.push(match read.table.references.is_empty() {
                true => poll_one(&mut self.0, read, on_change).await?,
                false => poll_with_references(&mut self.0, read, on_change).await?,
            });
        }
        Ok(polled)
    }

    async fn begin_scan(
        mut self,
        tables: &Tables,
        kinds: KeyKinds,
    ) -> Result<Option<BegunScan>, Error> {
        let (_, cursor) = self.begin(tables, Interest { kinds, needs: Needs::Keys }).await?;
        let (kind, query) = (kinds.as_one(), all_keys(tables, kinds));
        let count = AssertSqlSafe(format!("SELECT count(*) FROM ({query})"));
        let count = sqlx::query_scalar(count).fetch_one(&mut self.0).await?;
        let keys = Box::new(AllKeys { connection: self.0, query, kind });
        Ok(Some(BegunScan { cursor, count, keys }))
    }

    /// Keeps the newest of the old entries, since an idle follower's cursor points at it.
    async fn prune(&mut self) -> Result<Duration, Error> {
        let pruned = sqlx::query(
            "DELETE FROM bloom_guard_log WHERE seq < (
                 SELECT max(seq) FROM (SELECT seq, logged_at FROM bloom_guard_log ORDER BY seq LIMIT ?)
                  WHERE logged_at < datetime('now', '-1 hour'))",
        )
        .bind(PRUNE_BATCH as i64 + 1)
        .execute(&mut self.0)
        .await?;
        Ok(Duration::from_secs(if pruned.rows_affected() == PRUNE_BATCH { 0 } else { 60 }))
    }
}
