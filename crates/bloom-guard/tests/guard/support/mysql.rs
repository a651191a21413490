//! A world on MySQL or MariaDB.

use bloom_guard::{MySqlDatabase, RedisCache};
use sqlx::{AssertSqlSafe, FromRow, MySqlPool, mysql::MySqlRow};
use test_servers::{Flavor, MySql, Proxy, Redis};

/// Replicas reach both servers through the proxies. The test's own writes go direct.
pub(crate) struct MySqlServers {
    pub server: MySql,
    pub redis: Redis,
    pub to_server: Proxy,
    pub direct: MySqlPool,
    to_redis: Proxy,
    /// Connecting is async, and asking for a gate's builder is not.
    unused_handles: std::sync::Mutex<Vec<MySqlDatabase>>,
}

impl MySqlServers {
    pub(crate) async fn start(flavor: Flavor, settings: &[&str]) -> Self {
        let (server, redis) = tokio::join!(MySql::start(flavor, settings), Redis::start());
        let (to_server, to_redis) = tokio::join!(Proxy::to(server.port), Proxy::to(redis.port));
        let url = MySql::url_for("app", to_server.port);
        let handles = (0..20).map(|_| MySqlDatabase::connect(&url));
        let handles = futures_util::future::try_join_all(handles).await.unwrap();
        let (direct, unused_handles) = (server.pool(), handles.into());
        Self { server, redis, to_server, to_redis, direct, unused_handles }
    }

    /// A handle that shares nothing with any other, as another process would have.
    pub(crate) fn database(&self) -> MySqlDatabase {
        self.unused_handles.lock().unwrap().pop().unwrap()
    }

    /// The same without TLS, for a test whose proxy looks for a statement.
    pub(crate) async fn readable_database(&self) -> MySqlDatabase {
        let url = MySql::url_for("app", self.to_server.port);
        MySqlDatabase::connect(&format!("{url}?ssl-mode=disabled")).await.unwrap()
    }

    pub(crate) fn cache(&self, prefix: &str) -> RedisCache {
        RedisCache::new(&format!("redis://127.0.0.1:{}", self.to_redis.port), prefix).unwrap()
    }

    pub(crate) fn pool(&self) -> MySqlPool {
        MySqlPool::connect_lazy(&MySql::url_for("app", self.to_server.port)).unwrap()
    }

    /// Rewrites the SQL that the suites share with Postgres and SQLite.
    pub(crate) fn dialect(sql: &str) -> AssertSqlSafe<String> {
        let insert_first = |statement: &str| match statement.split_once("INSERT INTO ") {
            Some((with, rest)) if with.contains("WITH") => {
                let (table, select) = rest.split_once(' ').unwrap();
                format!("INSERT INTO {table} {with} {select}")
            }
            _ => statement.into(),
        };
        let sql = sql.split(';').map(insert_first).collect::<Vec<_>>().join(";");
        let changes = [
            (" text", " varchar(100)"),
            ("AS bigint", "AS signed"),
            (" REFERENCES categories", ""),
            ("$1", "?"),
            ("$2", "?"),
        ];
        AssertSqlSafe(changes.iter().fold(sql, |sql, (from, to)| sql.replace(from, to)))
    }

    pub(crate) async fn fetch<V>(
        pool: MySqlPool,
        query: &str,
        parts: Vec<String>,
    ) -> sqlx::Result<Option<V>>
    where
        V: for<'r> FromRow<'r, MySqlRow> + Send + Unpin,
    {
        let query = sqlx::query_as(Self::dialect(query));
        parts.into_iter().fold(query, |query, part| query.bind(part)).fetch_optional(&pool).await
    }
}
