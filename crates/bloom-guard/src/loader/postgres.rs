use std::{
    fmt,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use sqlx::{
    AssertSqlSafe, Encode, Executor, FromRow, PgConnection, PgPool, Postgres, SqlSafeStr, SqlStr,
    Type, pool::PoolConnection, postgres::PgRow,
};
use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};

use super::{Load, Loader};
use crate::{BoxError, Error, Key, KeyKind, key::Canonical};

const CANCEL_DEADLINE: Duration = Duration::from_secs(10);

/// Loads a row from Postgres with one query, in which `$1` is the key.
///
/// Conditions such as `deleted_at IS NULL` belong in this query.
///
/// ```no_run
/// # fn example(pool: sqlx::PgPool) {
/// #[derive(sqlx::FromRow)]
/// struct Product { id: i64, name: String }
///
/// let query = "SELECT id, name FROM products WHERE id = $1 AND deleted_at IS NULL";
/// let loader = bloom_guard::PgLoader::<Product>::new(pool, query);
/// # }
/// ```
pub struct PgLoader<V> {
    pool: PgPool,
    query: SqlStr,
    /// The comment that the query begins with, by which it is found in `pg_stat_activity`.
    mark: Arc<str>,
    has_seen_primary: AtomicBool,
    value: PhantomData<fn() -> V>,
}

impl<V> PgLoader<V> {
    /// A loader on `pool`, which must lead to the primary.
    pub fn new(pool: PgPool, query: impl SqlSafeStr) -> Self {
        let mark: Arc<str> = format!("/* bloom-guard {:016x} */", rand::random::<u64>()).into();
        let query: Arc<str> = format!("{mark} {}", query.into_sql_str().as_str()).into();
        let query = AssertSqlSafe(query).into_sql_str();
        Self { pool, query, mark, has_seen_primary: AtomicBool::new(false), value: PhantomData }
    }

    async fn refuse_standby(&self, connection: &mut PgConnection) -> Result<(), Error> {
        let is_standby: bool =
            sqlx::query_scalar("SELECT pg_is_in_recovery()").fetch_one(connection).await?;
        self.has_seen_primary.store(!is_standby, Relaxed);
        if is_standby {
            return Err(Error::setup(
                "the loader reads a standby, which may lack the newest rows. \
                 Fix: give it a pool on the primary",
            ));
        }
        Ok(())
    }
}

impl<V> fmt::Debug for PgLoader<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The pool's options hold the password.
        f.debug_struct("PgLoader").field("query", &self.query.as_str()).finish_non_exhaustive()
    }
}

impl<K, V> Loader<K, V> for PgLoader<V>
where
    K: Key<Column: for<'q> Encode<'q, Postgres> + Type<Postgres>>,
    V: for<'r> FromRow<'r, PgRow> + Send + Unpin + 'static,
{
}

impl<K, V> Load<K, V> for PgLoader<V>
where
    K: Key<Column: for<'q> Encode<'q, Postgres> + Type<Postgres>>,
    V: for<'r> FromRow<'r, PgRow> + Send + Unpin + 'static,
{
    fn load(&self, key: K) -> BoxFuture<'_, Result<Option<V>, BoxError>> {
        Box::pin(async move {
            // Postgres can't store NUL in text, and would fail the query.
            if K::Column::KIND == KeyKind::Text && key.column().canonical().as_ref().contains(&0) {
                return Ok(None);
            }
            let mut running = Running { loader: self, connection: None, since: Instant::now() };
            let connection = running.connection.insert(self.pool.acquire().await?);
            running.since = Instant::now();
            let lookup = async {
                let query = sqlx::query_as(self.query.clone()).bind(key.column());
                let row = query.fetch_optional(&mut **connection).await?;
                // After a switchover the pool may lead to a standby, whose "absent" proves nothing.
                if row.is_none() || !self.has_seen_primary.load(Relaxed) {
                    self.refuse_standby(connection).await?;
                }
                Ok(row)
            };
            let row = lookup.await;
            running.connection = None;
            row
        })
    }

    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async {
            let mut connection = self.pool.acquire().await?;
            self.refuse_standby(&mut connection).await?;
            let key_type = [K::Column::type_info()];
            match connection.prepare_with(self.query.clone(), &key_type).await.map_err(Error::from)
            {
                Err(error) if error.is_setup() => Err(Error::setup(format!(
                    "{error}. Fix: correct the loader's query, in which `$1` is the key"
                ))),
                result => result.map(drop),
            }
        })
    }
}

/// A query in flight. If it is abandoned, its connection may be dead, and would keep its place in
/// the pool for good. Or the server may still be at work, and must be told to stop.
struct Running<'a, V> {
    loader: &'a PgLoader<V>,
    connection: Option<PoolConnection<Postgres>>,
    since: Instant,
}

impl<V> Drop for Running<'_, V> {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        drop(connection.detach());
        let cancel = sqlx::query(
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity
              WHERE starts_with(query, $1) AND state = 'active'
                AND query_start < now() - make_interval(secs => $2)",
        )
        .bind(self.loader.mark.to_string())
        .bind(self.since.elapsed().as_secs_f64() / 2.0);
        let pool = self.loader.pool.clone();
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(timeout(CANCEL_DEADLINE, async move {
                // The pool may be full of such queries.
                let mut connection = crate::source::own_connection(&pool).await?;
                Ok::<_, Error>(cancel.execute(&mut connection).await?)
            }));
        }
    }
}
