//! MySQL and MariaDB as a source. Their log is the binlog, so nothing is installed.
//!
//! ```text
//! poll ─┬ head: where does the binlog end now?
//!       └ journal ─ changes ─ stream ─ wire: read that far, and keep the guarded tables' keys
//! ```

mod address;
mod advice;
mod catalog;
mod changes;
mod collation;
mod column;
mod connection;
mod ddl_watch;
mod driver;
mod event;
mod followed;
mod head;
mod inspect;
mod journal;
mod layout;
mod login;
mod poll;
mod report;
mod rows;
mod scan;
mod server;
mod session;
mod settled;
mod shared;
mod statement;
mod stream;
mod tls;
mod tokens;
mod wire;

use std::{fmt, sync::Arc};

pub(super) use self::session::is_over_a_quota;
use self::{
    address::Address,
    connection::Connection,
    followed::Followed,
    inspect::{Inspection, Setup},
    shared::MySql,
};
use super::{
    Fault, Needs,
    handle::Handle,
    table::{Source, Table, ToTable},
    tables::{Tables, Watched},
    trial::{build_and_poll, in_time},
};
use crate::{Error, KeyKind, RowKey, key::Fold};

/// A MySQL or MariaDB database. All guards of its tables share one stream of the binlog and one
/// poll, so make one for each process and clone it.
///
/// ```no_run
/// # async fn example() -> Result<(), bloom_guard::Error> {
/// use bloom_guard::{Gate, MySqlDatabase};
///
/// let database = MySqlDatabase::connect("mysql://app:password@primary/shop").await?;
/// let products = Gate::<u64>::builder(database.table("products", "id")).start().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MySqlDatabase(Arc<Handle<MySql>>);

impl MySqlDatabase {
    /// The database at a `mysql://` URL, which must lead straight to the primary.
    ///
    /// It takes `ssl-mode`, `ssl-ca`, `ssl-cert`, `ssl-key` and `socket`, as sqlx does. This makes
    /// `ring` rustls's default provider, unless the process has one.
    ///
    /// A URL or a login that can never work is an error. An outage is not.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        let database = MySql::new(Address::parse(url)?);
        in_time(Connection::open(&database)).await.map(drop).or_else(Error::unless_outage)?;
        Ok(Self(Handle::new(database)))
    }

    /// `key_column` of `table`, in the URL's database. Names are taken as they are, without quotes.
    pub fn table(&self, table: &str, key_column: &str) -> MySqlTable {
        let setup = Setup { tables: Tables::new(table, key_column), swaps_uuids: false };
        MySqlTable { database: self.clone(), setup, needs: Needs::Rows }
    }
}

impl fmt::Debug for MySqlDatabase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The address holds the password.
        f.debug_struct("MySqlDatabase").finish_non_exhaustive()
    }
}

/// An InnoDB table whose keys a gate follows. [`MySqlDatabase::table`] makes one.
///
/// Text keys are equal if the column's collation holds them equal, so there is no `ignore_case`.
/// A read-through takes your own query as its loader:
///
/// ```no_run
/// # #[cfg(feature = "redis")]
/// # async fn example(gate: bloom_guard::Gate<u64>, pool: sqlx::MySqlPool, cache: bloom_guard::RedisCache)
/// # -> Result<(), bloom_guard::Error> {
/// let load = move |id: u64| {
///     let (pool, query) = (pool.clone(), "SELECT name FROM products WHERE id = ?");
///     async move { sqlx::query_scalar::<_, String>(query).bind(id).fetch_optional(&pool).await }
/// };
/// let names = gate.read_through(cache, load).start().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct MySqlTable {
    database: MySqlDatabase,
    setup: Setup,
    needs: Needs,
}

impl MySqlTable {
    /// Names the database of the table that was named last, in place of the URL's.
    #[must_use]
    pub fn schema(mut self, database: &str) -> Self {
        self.setup.tables.named_last().schema = Some(database.into());
        self
    }

    /// Adds a second or third column to the key of the table that was named last. The guard's key
    /// is then a tuple, in the same order. A row with NULL in any of them has no key.
    #[must_use]
    pub fn and_column(mut self, key_column: &str) -> Self {
        self.setup.tables.named_last().columns.push(key_column.into());
        self
    }

    /// Says that `BINARY(16)` keys are written by `UUID_TO_BIN(uuid, 1)`, which reorders their
    /// bytes. **Without this, all such rows get 404.**
    #[must_use]
    pub fn swapped_uuids(mut self) -> Self {
        self.setup.swaps_uuids = true;
        self
    }

    /// Names another table that the loader reads, and its column that holds the guarded key.
    /// A change there then invalidates that key's cached value too.
    #[must_use]
    pub fn joins(mut self, table: &str, key_column: &str) -> Self {
        self.setup.tables.joined.push(Watched::new(table, key_column));
        self
    }

    /// Names another table that the loader reads, whose `key_column` is what the guarded table's
    /// `column` holds. A change there then invalidates all rows that refer to it. Index `column`.
    #[must_use]
    pub fn refers_to(mut self, column: &str, table: &str, key_column: &str) -> Self {
        self.setup.tables.refer_to(column, table, key_column);
        self
    }

    /// Has the three checks below ask only for what a gate alone needs.
    #[must_use]
    pub fn keys_only(mut self) -> Self {
        self.needs = Needs::Keys;
        self
    }

    /// Checks the live set-up, as `bloom-guard doctor` does. An empty list means that a gate will
    /// close. To be sure of that, it scans the table's keys once, as a replica does.
    pub async fn diagnose(&self) -> Result<Vec<Fault>, Error> {
        let Inspection { layout, mut faults, .. } = self.inspect().await?;
        if let (Some(kinds), []) = (layout.kinds(), &faults[..])
            && let Err(error) = build_and_poll(self.to_table(), kinds, self.needs).await
        {
            let fix = "look for long transactions and DDL in SHOW PROCESSLIST, and try again";
            faults.push(Fault::new(format!("a replica would fail here, since {error}"), fix));
        }
        Ok(faults)
    }

    /// What lets a guard start but should be mended. A gate logs these when it starts.
    // Only the `bloom-guard` program needs this, so it is no part of the API.
    #[doc(hidden)]
    pub async fn warnings(&self) -> Result<Vec<Fault>, Error> {
        Ok(self.inspect().await?.warnings)
    }

    /// What each of the key's columns holds, for a program that learns its tables at run time. A
    /// set-up that can never work is an error, as at a gate's start.
    // Only the `bloom-guard` program needs this, so it is no part of the API.
    #[doc(hidden)]
    pub async fn key_kinds(&self) -> Result<Vec<KeyKind>, Error> {
        let kinds = self.inspect().await?.unless_faulty()?.layout.kinds();
        Ok(kinds.as_deref().unwrap_or_default().to_vec())
    }

    async fn inspect(&self) -> Result<Inspection, Error> {
        in_time(async {
            let mut connection = Connection::open(&self.database.0.database).await?;
            Inspection::run(&mut connection, &self.setup, None, self.needs).await
        })
        .await
    }
}

impl<K: RowKey> Source<K> for MySqlTable {}

impl ToTable for MySqlTable {
    fn to_table(&self) -> Table {
        let (guarded, followed) = (&self.setup.tables.guarded, Followed::new(self.setup.clone()));
        let database = self.database.0.database.address.database().unwrap_or_default();
        let identity = Some(format!("{guarded} in the MySQL database {database:?}"));
        let fold = Fold::learned(followed.folds.clone());
        let table = Table::new(&self.database.0, followed, &guarded.table, identity, &fold);
        Table { has_joins: !self.setup.tables.joined.is_empty(), ..table }
    }
}
