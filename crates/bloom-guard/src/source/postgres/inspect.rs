//! What the catalog shows to be wrong with a set-up, each with its fix.

use sqlx::{Row, postgres::PgRow};

use super::{
    advice,
    connection::Connection,
    expression::{key_name, literal, oid_sql},
    references::Reference,
    script::expand,
    setup::PgSetup,
};
use crate::{
    Error, Fault, KeyKind, KeyKinds,
    key::Fold,
    source::{
        change::Needs,
        sql::identifier,
        tables::{Tables, Watched},
    },
};

pub(super) const INSTALL: &str = "run the output of `bloom-guard sql` as the table's owner. In Rust, \
                                  `PgTable::install` does the same";

/// A table whose triggers are installed.
pub(super) struct Logged {
    /// Its id in the log.
    pub id: i32,
    /// An expression for the table that has its name.
    pub table: String,
    /// Set if its keys are its own, and not the guard's.
    pub reference: Option<Reference>,
}

pub(super) struct Inspection {
    /// These keep a guard from working.
    pub faults: Vec<Fault>,
    /// These do not, but they put the promise or the database at risk.
    pub warnings: Vec<Fault>,
    /// The guarded table comes first.
    pub sources: Vec<Logged>,
    /// Unless the caller knows them, the guarded table decides.
    pub kinds: Option<KeyKinds>,
    pub schema: Schema,
    pub is_utf8: bool,
    /// Tells this database from every other. Only a cache needs it.
    pub database: String,
    needs: Needs,
    role: String,
    /// Those under which the server takes the key's lower case.
    collations: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Schema {
    V1,
    /// Version 2, for a role that has only what version 1's install SQL grants.
    V2WithOldGrants,
    V2,
}

impl Schema {
    fn of(server: &Facts) -> Result<Self, Error> {
        Ok(match (server.is("is_schema_1")?, server.is("may_share_polls")?) {
            (true, _) => Self::V1,
            (false, false) => Self::V2WithOldGrants,
            (false, true) => Self::V2,
        })
    }
}

/// A row of `server.sql` or `table.sql`.
struct Facts(PgRow);

impl Facts {
    fn is(&self, name: &str) -> Result<bool, Error> {
        Ok(self.0.try_get::<Option<bool>, _>(name)? == Some(true))
    }

    fn text(&self, name: &str) -> Result<Option<&str>, Error> {
        Ok(self.0.try_get(name)?)
    }

    fn kind(&self) -> Result<KeyKind, Error> {
        Ok(match self.text("kind")? {
            Some("integer") => KeyKind::Integer,
            Some("uuid") => KeyKind::Uuid,
            _ => KeyKind::Text,
        })
    }
}

impl Inspection {
    pub(super) async fn run(
        connection: &mut Connection,
        setup: &PgSetup,
        kinds: Option<KeyKinds>,
        needs: Needs,
    ) -> Result<Self, Error> {
        setup.validate()?;
        let server = Facts(connection.row(&expand(include_str!("sql/server.sql"), &[])).await?);
        let mut this = Self {
            faults: Vec::new(),
            warnings: warnings(&server)?,
            sources: Vec::new(),
            collations: Vec::new(),
            kinds,
            schema: Schema::of(&server)?,
            is_utf8: server.is("is_utf8")?,
            database: match needs {
                Needs::Rows => identify(connection, &server).await?,
                Needs::Keys => String::new(),
            },
            needs,
            role: identifier(server.0.try_get("role")?),
        };
        this.faults.extend(this.server_fault(&server)?);
        let (tables, is_usable) = (&setup.tables, this.faults.is_empty());
        for watched in tables.watched(needs) {
            let Some(kinds) = this.check_columns(connection, tables, watched).await? else {
                continue;
            };
            let reference = match &watched.referred_by {
                Some(column) => this.check_reference(connection, tables, column, kinds).await?,
                None => {
                    this.check_kinds(watched, kinds);
                    None
                }
            };
            if is_usable {
                this.check_triggers(connection, watched, reference).await?;
            }
        }
        if this.faults.is_empty() && tables.fold.ignores_case {
            let started_at = server.text("started_at")?.unwrap_or_default();
            this.faults
                .extend(setup.case_check.run(connection, started_at, &this.collations).await?);
        }
        if this.faults.is_empty()
            && tables.fold.is_none()
            && this.kinds.is_some_and(|kinds| kinds.contains(&KeyKind::Text))
        {
            this.warnings.extend(advice::for_exact_key(connection, &tables.guarded).await?);
        }
        if this.faults.is_empty() && needs == Needs::Rows {
            this.warnings.extend(advice::for_read_through(connection, tables).await?);
        }
        Ok(this)
    }

    pub(super) fn unless_faulty(self) -> Result<Self, Error> {
        if self.faults.is_empty() { Ok(self) } else { Err(Fault::as_error(&self.faults)) }
    }

    fn fault(&mut self, cause: impl Into<String>, fix: impl Into<String>) {
        self.faults.push(Fault::new(cause, fix));
    }

    fn server_fault(&self, server: &Facts) -> Result<Option<Fault>, Error> {
        let role = &self.role;
        Ok(Some(if server.is("standby")? {
            standby()
        } else if server.0.try_get::<i32, _>("server_version")? < 14_00_00 {
            Fault::new("the server is older than Postgres 14", "upgrade it")
        } else if !server.is("is_installed")? {
            Fault::new("bloom-guard's SQL is not installed in this database", INSTALL)
        } else if let Some(part) = server.text("missing")? {
            Fault::new(format!("{part} is missing or switched off"), INSTALL)
        } else if !server.is("may_follow")? {
            Fault::new(
                format!("the role {role} may not read the change log"),
                format!("run the output of `bloom-guard sql` with `--role {role}`"),
            )
        } else {
            return Ok(None);
        }))
    }

    /// `None` if no guard can follow one of them.
    async fn check_columns(
        &mut self,
        connection: &mut Connection,
        tables: &Tables,
        watched: &Watched,
    ) -> Result<Option<KeyKinds>, Error> {
        let (fold, mut kinds) = (tables.fold_of(watched), Vec::new());
        for column in &watched.columns {
            let Some(facts) = self.column(connection, &watched.with_column(column), &fold).await?
            else {
                return Ok(None);
            };
            if std::ptr::eq(watched, &tables.guarded) {
                self.check_right(&watched.with_column(column), &facts)?;
            }
            if kinds.is_empty() {
                self.check_visibility(watched, &facts)?;
            }
            kinds.push(facts.kind()?);
            if let Some(name) = facts.text("lower_collation")?.map(str::to_owned)
                && fold.ignores_case
                && !self.collations.contains(&name)
            {
                self.collations.push(name);
            }
        }
        Ok(KeyKinds::new(&kinds))
    }

    async fn column(
        &mut self,
        connection: &mut Connection,
        column: &Watched,
        fold: &Fold,
    ) -> Result<Option<Facts>, Error> {
        let facts = column_facts(connection, column, fold).await?;
        let Some((cause, fix)) = facts.text("cause")?.zip(facts.text("fix")?) else {
            return Ok(Some(facts));
        };
        self.fault(cause, fix);
        Ok(None)
    }

    fn check_kinds(&mut self, watched: &Watched, found: KeyKinds) {
        let wanted = *self.kinds.get_or_insert(found);
        if found != wanted {
            self.fault(
                format!("{watched} holds {found}, but the guard's key is {wanted}"),
                format!("use a key that is {found}, or other columns"),
            );
        }
    }

    async fn check_reference(
        &mut self,
        connection: &mut Connection,
        tables: &Tables,
        column: &str,
        referred: KeyKinds,
    ) -> Result<Option<Reference>, Error> {
        let (referring, kind) = (tables.guarded.with_column(column), referred.as_one());
        if self.schema != Schema::V2 {
            self.fault("`refers_to` needs bloom-guard's schema 2, and its grants", INSTALL);
        } else if let Some(facts) = self.column(connection, &referring, &Fold::default()).await? {
            self.check_right(&referring, &facts)?;
            if facts.kind()? != kind {
                self.fault(
                    format!("{referring} holds {}, but what it refers to is {kind}", facts.kind()?),
                    "name the referring column first, then the other table and its key column",
                );
            }
        }
        Ok(Some(Reference { column: column.into(), kind }))
    }

    fn check_right(&mut self, column: &Watched, facts: &Facts) -> Result<(), Error> {
        let (table, role) = (column.qualified(), &self.role);
        if !facts.is("may_select")? {
            let fix = format!("GRANT SELECT ({}) ON {table} TO {role}", column.column_list());
            self.fault(format!("the role {role} may not read {column}"), fix);
        }
        Ok(())
    }

    fn check_visibility(&mut self, watched: &Watched, facts: &Facts) -> Result<(), Error> {
        let (table, role) = (watched.qualified(), self.role.clone());
        if self.needs == Needs::Rows && facts.is("has_row_security")? {
            self.fault(
                format!("{table} has row-level security, and a cache would share its rows"),
                "use a gate alone (`--keys-only`), and load rows in your handlers",
            );
        } else if facts.is("hides_rows")? {
            self.fault(
                format!("row-level security may hide keys of {table} from the role {role}"),
                "give the gate a pool whose role has BYPASSRLS",
            );
        }
        Ok(())
    }

    async fn check_triggers(
        &mut self,
        connection: &mut Connection,
        watched: &Watched,
        reference: Option<Reference>,
    ) -> Result<(), Error> {
        let (table, column) = (oid_sql(watched), key_name(watched));
        let sql = format!("SELECT source, logs FROM bloom_guard.coverage({table}, {column})");
        let Some(row) = connection.select(&sql).await? else {
            self.fault(format!("the triggers for {watched} are not installed"), INSTALL);
            return Ok(());
        };
        self.sources.push(Logged { id: row.try_get("source")?, table, reference });
        match (row.try_get("logs")?, self.needs) {
            ("rows", _) | ("keys", Needs::Keys) => {}
            ("keys", Needs::Rows) => self.fault(
                format!("{watched} logs keys only, and a read-through needs its updates too"),
                "install it again without keys-only",
            ),
            _ => self.fault(
                format!("a trigger for {watched} is missing, changed or not enabled ALWAYS"),
                INSTALL,
            ),
        }
        Ok(())
    }
}

pub(super) fn standby() -> Fault {
    Fault::new(
        "the database is a standby, which may lack the newest rows",
        "connect to the primary",
    )
}

/// A cluster's id stays through restarts and failovers. A copy has it too, but seldom the same port.
async fn identify(connection: &mut Connection, server: &Facts) -> Result<String, Error> {
    let cluster = match server.is("may_identify")? {
        true => "(SELECT system_identifier FROM pg_control_system())",
        false => "extract(epoch FROM pg_postmaster_start_time())",
    };
    let sql =
        format!("SELECT concat_ws(' ', {cluster}, current_setting('port'), current_database())");
    Ok(connection.row(&sql).await?.try_get(0)?)
}

async fn column_facts(
    connection: &mut Connection,
    column: &Watched,
    fold: &Fold,
) -> Result<Facts, Error> {
    let sql = format!(
        "WITH wanted (table_oid, column_name, table_label, column_label, ignores_case, has_fold)
           AS (SELECT {}, {}::name, {}, {}, {}, {})\n{}",
        oid_sql(column),
        key_name(column),
        literal(&column.qualified()),
        literal(&column.to_string()),
        fold.ignores_case,
        fold.has_own(),
        expand(include_str!("sql/table.sql"), &[]),
    );
    Ok(Facts(connection.row(&sql).await?))
}

fn warnings(server: &Facts) -> Result<Vec<Fault>, Error> {
    let mut warnings = Vec::new();
    if server.is("is_schema_1")? {
        warnings.push(Fault::new(
            "the database has bloom-guard's schema 1. It can miss a row after the database is \
             swapped for a copy or its log is truncated, it lets any role that may use the schema \
             run code as the installer, and it makes polls and bulk writes dearer",
            INSTALL,
        ));
    } else if server.is("is_installed")? && server.is("is_before_3")? {
        warnings.push(Fault::new(
            "the database has bloom-guard's schema 2. Its log has no bound while no replica runs, \
             it can fail a backup or a change of the key's type, and a large open transaction \
             slows its polls",
            INSTALL,
        ));
    } else if let Some(function) = server.text("public_function")? {
        let cause = format!("every role may run bloom_guard.{function} with its owner's rights");
        warnings.push(Fault::new(cause, INSTALL));
    }
    if server.is("may_follow")? && Schema::of(server)? == Schema::V2WithOldGrants {
        warnings.push(Fault::new("this role's guards can't share a poll", INSTALL));
    }
    if let Some(publication) = server.text("publication")?.map(identifier) {
        warnings.push(Fault::new(
            format!(
                "the publication {publication} is FOR ALL TABLES, so a new subscriber needs \
                 bloom_guard.state and bloom_guard.sources, and one without them halts if you \
                 change the retention"
            ),
            "publish only your own tables, or give each subscriber the output of \
             `pg_dump --schema-only --schema bloom_guard`",
        ));
    }
    Ok(warnings)
}
