//! The tables and columns that one guard follows.

use super::case_check::CaseCheck;
use crate::{
    Error,
    source::{
        change::Needs,
        sql::refuse_nul,
        tables::{Tables, Watched},
    },
};

/// What is installed in Postgres for one guard. It needs no connection.
///
/// ```
/// let setup = bloom_guard::PgSetup::new("products", "id")
///     .schema("shop")
///     .joins("prices", "product_id")
///     .runtime_role("app");
/// println!("{}", setup.install_sql()?);
/// # Ok::<(), bloom_guard::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct PgSetup {
    pub(super) tables: Tables,
    pub(super) needs: Needs,
    pub(super) runtime_role: Option<String>,
    pub(super) case_check: CaseCheck,
}

impl PgSetup {
    /// The set-up for `key_column` of `table`, which may be any column that holds the key.
    pub fn new(table: &str, key_column: &str) -> Self {
        Self {
            tables: Tables::new(table, key_column),
            needs: Needs::Rows,
            runtime_role: None,
            case_check: CaseCheck::default(),
        }
    }

    /// Names the schema of the table that was named last, in place of the `search_path`.
    #[must_use]
    pub fn schema(mut self, schema: &str) -> Self {
        self.tables.named_last().schema = Some(schema.into());
        self
    }

    /// Adds a second or third column to the key of the table that was named last. The guard's key
    /// is then a tuple, in the same order. A row with NULL in any of them has no key.
    #[must_use]
    pub fn and_column(mut self, key_column: &str) -> Self {
        self.tables.named_last().columns.push(key_column.into());
        self
    }

    /// Holds keys equal that differ only in case, as `lower(column) = lower($1)` and `citext` do.
    #[must_use]
    pub fn ignore_case(mut self) -> Self {
        self.tables.fold.ignores_case = true;
        self
    }

    /// Holds keys equal for which `fold` gives the same text. It gets each text part of a key,
    /// after [`ignore_case`](Self::ignore_case) if that is set. That text is in lower case, with `σ`
    /// for `ς`, `i` for `ı`, and no combining dot above.
    ///
    /// **It must give the same text for all spellings that your query holds equal**, or the others
    /// get a false 404. Joining too many only costs lookups. Snapshots and caches go by `name`, so change
    /// that whenever the fold changes.
    ///
    /// ```
    /// let crates = bloom_guard::PgSetup::new("crates", "name")
    ///     .ignore_case()
    ///     .fold("dashes", |name| name.replace('-', "_"));
    /// ```
    #[must_use]
    pub fn fold(
        mut self,
        name: &str,
        fold: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.tables.fold.set_own(name, fold);
        self
    }

    /// Names another table that the loader reads, and its column that holds the guarded key.
    /// A change there then invalidates that key's cached value too.
    #[must_use]
    pub fn joins(mut self, table: &str, key_column: &str) -> Self {
        self.tables.joined.push(Watched::new(table, key_column));
        self
    }

    /// Names another table that the loader reads, whose `key_column` is what the guarded table's
    /// `column` holds. A change there then invalidates all rows that refer to it. Index `column`.
    ///
    /// ```
    /// let products = bloom_guard::PgSetup::new("products", "id").refers_to("category_id", "categories", "id");
    /// ```
    #[must_use]
    pub fn refers_to(mut self, column: &str, table: &str, key_column: &str) -> Self {
        self.tables.refer_to(column, table, key_column);
        self
    }

    /// Logs only keys that come and go, so that other updates cost nothing. That is enough for a
    /// gate alone, but not for a read-through.
    #[must_use]
    pub fn keys_only(mut self) -> Self {
        self.needs = Needs::Keys;
        self
    }

    /// Grants what a guard needs to the role that the service connects as: the schema's functions,
    /// and `SELECT` on the key's columns. The columns that a loader reads are yours to grant.
    #[must_use]
    pub fn runtime_role(mut self, role: &str) -> Self {
        self.runtime_role = Some(role.into());
        self
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.needs == Needs::Keys && !self.tables.joined.is_empty() {
            return Err(Error::setup(
                "a joined table is for a read-through, which needs updates logged. \
                 Fix: leave out either the join or keys-only",
            ));
        }
        self.tables.validate()?;
        self.runtime_role.as_deref().map_or(Ok(()), refuse_nul)
    }
}
