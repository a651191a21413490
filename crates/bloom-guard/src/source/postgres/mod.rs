//! Postgres as a source. The log, its triggers and the poll are in `sql/`.

mod advice;
mod case_check;
mod checked;
mod connection;
mod ddl_watch;
mod doctor;
mod driver;
mod expression;
mod inspect;
mod partitions;
mod poll;
mod references;
mod scan;
mod script;
mod setup;
mod snapshot;

use std::{fmt, sync::Arc};

use sqlx::PgPool;

pub(crate) use self::connection::{Connection, ON_PRIMARY};
use self::driver::{Followed, Postgres};
pub use self::setup::PgSetup;
use super::{
    Fault,
    handle::Handle,
    table::{Source, Table, ToTable},
    tables::Tables,
};
use crate::{Error, KeyKind, RowKey, server_url};

/// A Postgres database. All guards of its tables share one connection and one poll, so make one
/// for each process and clone it.
///
/// ```no_run
/// # async fn example(url: &str) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, PgDatabase};
///
/// let database = PgDatabase::connect(url).await?;
/// let products = Gate::<i64>::builder(database.table("products", "id")).start().await?;
/// let users = Gate::<String>::builder(database.table("users", "name")).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PgDatabase(Arc<Handle<Postgres>>);

impl PgDatabase {
    /// The database at a `postgres://` URL, which must lead to the primary. Your crate needs no
    /// sqlx of its own. TLS needs the feature `postgres-tls`.
    ///
    /// A URL or a login that can never work is an error. An outage is not.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let is_postgres = matches!(url.split_once("://"), Some(("postgres" | "postgresql", _)));
        let example = "postgres://user:password@host:5432/database";
        let connect = |url: &str| PgPool::connect_lazy(url).ok().filter(|_| is_postgres);
        let pool = server_url::parse(url, "database", example, connect)?;
        match Connection::open(&pool).await {
            Ok(connection) => connection.close().await,
            Err(error) => error.unless_outage()?,
        }
        Ok(Self::new(pool))
    }

    /// The database that `pool` leads to, which must be the primary. The guard opens connections
    /// of its own with the pool's settings, so a busy pool never delays it.
    pub fn new(pool: PgPool) -> Self {
        Self(Handle::new(Postgres(pool)))
    }

    /// `key_column` of `table`. Names are taken as they are, without quotes or case folding, and
    /// the table is found through the connection's `search_path`.
    pub fn table(&self, table: &str, key_column: &str) -> PgTable {
        self.table_with_setup(PgSetup::new(table, key_column))
    }

    /// A table with more to say about it, such as its schema or the tables it joins.
    pub fn table_with_setup(&self, setup: PgSetup) -> PgTable {
        PgTable { database: self.clone(), followed: Followed { setup, concurrent_scans: 2 } }
    }

    fn pool(&self) -> &PgPool {
        &self.0.database.0
    }
}

impl fmt::Debug for PgDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The pool's options hold the password.
        f.debug_struct("PgDatabase").finish_non_exhaustive()
    }
}

/// A Postgres table whose keys a gate follows.
///
/// To guard several tables, take them from one [`PgDatabase`].
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, PgTable};
///
/// let table = PgTable::new(pool, "products", "id");
/// table.install().await?; // Or run the output of `bloom-guard sql` as a migration.
/// let gate = Gate::<i64>::builder(table).start().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct PgTable {
    database: PgDatabase,
    followed: Followed,
}

impl PgTable {
    /// Short for `PgDatabase::new(pool).table(table, key_column)`.
    pub fn new(pool: PgPool, table: &str, key_column: &str) -> Self {
        PgDatabase::new(pool).table(table, key_column)
    }

    /// Short for `PgDatabase::new(pool).table_with_setup(setup)`.
    pub fn with_setup(pool: PgPool, setup: PgSetup) -> Self {
        PgDatabase::new(pool).table_with_setup(setup)
    }

    /// See [`PgSetup::and_column`].
    #[must_use]
    pub fn and_column(self, key_column: &str) -> Self {
        self.change_setup(|setup| setup.and_column(key_column))
    }

    /// See [`PgSetup::ignore_case`].
    #[must_use]
    pub fn ignore_case(self) -> Self {
        self.change_setup(PgSetup::ignore_case)
    }

    /// See [`PgSetup::fold`].
    #[must_use]
    pub fn fold(self, name: &str, fold: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.change_setup(|setup| setup.fold(name, fold))
    }

    /// How many replicas may scan this table at once. The default is 2, so that a fleet does not
    /// stampede after a failover.
    #[must_use]
    pub fn concurrent_scans(mut self, scans: u16) -> Self {
        self.followed.concurrent_scans = scans;
        self
    }

    /// Runs [`PgSetup::install_sql`], as the table's owner. It is safe to call at every start, and
    /// from several replicas at once.
    pub async fn install(&self) -> Result<(), Error> {
        self.run(&self.followed.setup.install_sql()?).await
    }

    /// Runs [`PgSetup::uninstall_sql`], as the table's owner.
    pub async fn uninstall(&self) -> Result<(), Error> {
        self.run(&self.followed.setup.uninstall_sql()?).await
    }

    /// Checks the live set-up, as `bloom-guard doctor` does. An empty list means that a gate will
    /// close. To be sure of that, it scans the table's keys once, as a replica does.
    ///
    /// Unless the set-up is [`keys_only`](PgSetup::keys_only), it must also suit a read-through.
    pub async fn diagnose(&self) -> Result<Vec<Fault>, Error> {
        doctor::diagnose(self.database.pool(), &self.followed.setup, self.to_table()).await
    }

    /// What lets a guard start but should be mended, such as an old version of the SQL schema.
    /// A gate logs these when it starts.
    // Only the `bloom-guard` program needs this, so it is no part of the API.
    #[doc(hidden)]
    pub async fn warnings(&self) -> Result<Vec<Fault>, Error> {
        Ok(doctor::inspect(self.database.pool(), &self.followed.setup).await?.1.warnings)
    }

    /// What each of the key's columns holds, for a program that learns its tables at run time. A
    /// set-up that can never work is an error, as at a gate's start.
    // Only the `bloom-guard` program needs this, so it is no part of the API.
    #[doc(hidden)]
    pub async fn key_kinds(&self) -> Result<Vec<KeyKind>, Error> {
        let (_, inspection) = doctor::inspect(self.database.pool(), &self.followed.setup).await?;
        Ok(inspection.unless_faulty()?.kinds.as_deref().unwrap_or_default().to_vec())
    }

    fn change_setup(mut self, change: impl FnOnce(PgSetup) -> PgSetup) -> Self {
        self.followed.setup = change(self.followed.setup);
        self
    }

    async fn run(&self, script: &str) -> Result<(), Error> {
        Connection::open(self.database.pool()).await?.transaction(script).await.map(drop)
    }
}

impl<K: RowKey> Source<K> for PgTable {}

impl ToTable for PgTable {
    fn to_table(&self) -> Table {
        let Tables { guarded, joined, fold } = &self.followed.setup.tables;
        let options = self.database.pool().connect_options();
        let database = options.get_database().unwrap_or(options.get_username());
        let identity = Some(format!("{guarded} in the Postgres database {database:?}"));
        let table =
            Table::new(&self.database.0, self.followed.clone(), &guarded.table, identity, fold);
        Table { has_joins: !joined.is_empty(), ..table }
    }
}
