//! Everything that can be wrong with a set-up, each with its fix.

use std::{fmt, time::Duration};

use sqlx::{PgConnection, Row, postgres::PgRow};
use tokio::time::timeout;

use super::{
    install::{PgSetup, Watched, literal},
    session::rows,
};
use crate::{
    Error, KeyKind,
    source::{Needs, sql::identifier},
};

const INSTALL: &str = "run the output of `bloom-guard sql`, or call `PgTable::install`, \
                       as the table's owner";
const DIAGNOSIS_DEADLINE: Duration = Duration::from_secs(10);
/// A running replica prunes every minute.
const PRUNING_GRACE_SECONDS: f64 = 600.0;
const LARGE_LOG_BYTES: i64 = 10 << 30;

/// Something that keeps a guard from working, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    cause: String,
    fix: String,
}

impl Fault {
    /// What is wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. Fix: {}", self.cause, self.fix)
    }
}

/// The ids under which a healthy set-up's tables are logged, in the order of
/// [`PgSetup::watched`].
pub(super) async fn source_ids(
    connection: &mut PgConnection,
    setup: &PgSetup,
    kind: KeyKind,
    needs: Needs,
) -> Result<Vec<i32>, Error> {
    let mut inspection = Inspection::new(connection, Some(kind), needs);
    inspection.check(setup).await?;
    if inspection.faults.is_empty() {
        return Ok(inspection.source_ids);
    }
    let faults: Vec<_> = inspection.faults.iter().map(Fault::to_string).collect();
    Err(Error::setup(faults.join(". Also, ")))
}

pub(super) async fn diagnose(
    connection: &mut PgConnection,
    setup: &PgSetup,
) -> Result<Vec<Fault>, Error> {
    let mut inspection = Inspection::new(connection, None, setup.needs);
    let checks = async {
        inspection.check(setup).await?;
        if inspection.source_ids.is_empty() { Ok(()) } else { inspection.check_log().await }
    };
    timeout(DIAGNOSIS_DEADLINE, checks)
        .await
        .map_err(|_| Error::timed_out("the database", DIAGNOSIS_DEADLINE))??;
    Ok(inspection.faults)
}

struct Inspection<'a> {
    connection: &'a mut PgConnection,
    /// Unless the caller knows it, the first key column decides.
    kind: Option<KeyKind>,
    needs: Needs,
    faults: Vec<Fault>,
    source_ids: Vec<i32>,
}

/// A row of `facts.sql`.
struct Facts(PgRow);

impl Facts {
    fn flag(&self, name: &str) -> Result<Option<bool>, Error> {
        Ok(self.0.try_get(name)?)
    }

    fn is(&self, name: &str) -> Result<bool, Error> {
        Ok(self.flag(name)? == Some(true))
    }

    fn text(&self, name: &str) -> Result<Option<&str>, Error> {
        Ok(self.0.try_get(name)?)
    }

    fn role(&self) -> Result<String, Error> {
        Ok(identifier(self.0.try_get("role")?))
    }
}

impl<'a> Inspection<'a> {
    fn new(connection: &'a mut PgConnection, kind: Option<KeyKind>, needs: Needs) -> Self {
        Self { connection, kind, needs, faults: Vec::new(), source_ids: Vec::new() }
    }

    fn fault(&mut self, cause: impl Into<String>, fix: impl Into<String>) {
        let fault = Fault { cause: cause.into(), fix: fix.into() };
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }

    async fn check(&mut self, setup: &PgSetup) -> Result<(), Error> {
        setup.validate()?;
        for (index, watched) in setup.watched(self.needs).enumerate() {
            let facts = self.facts(watched).await?;
            let usable_server = self.check_server(&facts)?;
            if self.check_table(watched, &facts)? && self.check_column(watched, &facts)? {
                self.check_visibility(watched, &facts, index == 0)?;
                if usable_server {
                    self.check_triggers(watched).await?;
                }
            }
        }
        Ok(())
    }

    async fn facts(&mut self, watched: &Watched) -> Result<Facts, Error> {
        let sql = format!(
            "WITH wanted (table_oid, column_name) AS (SELECT {}, {}::name)\n{}",
            watched.oid_sql(),
            literal(&watched.column),
            include_str!("facts.sql"),
        );
        let row = rows(self.connection, sql).await?.pop();
        Ok(Facts(row.ok_or(sqlx::Error::RowNotFound)?))
    }

    fn check_server(&mut self, facts: &Facts) -> Result<bool, Error> {
        if facts.is("standby")? {
            self.fault(
                "the database is a standby, which may lack the newest rows",
                "connect to the primary",
            );
        } else if facts.0.try_get::<i32, _>("server_version")? < 14_00_00 {
            self.fault("the server is older than Postgres 14", "upgrade it");
        } else if facts.flag("may_follow")?.is_none() {
            self.fault("bloom-guard's SQL is not installed in this database", INSTALL);
        } else if !facts.is("may_follow")? {
            self.fault(
                format!("the role {} may not read the change log", facts.role()?),
                format!("run the output of `bloom-guard sql` with `--role {}`", facts.role()?),
            );
        } else {
            return Ok(true);
        }
        Ok(false)
    }

    fn check_table(&mut self, watched: &Watched, facts: &Facts) -> Result<bool, Error> {
        let table = watched.qualified();
        match facts.text("table_kind")? {
            None => self.fault(
                format!("there is no table {table}"),
                "check its name and case, and give its schema apart from its name",
            ),
            Some("r") if facts.is("has_heirs")? => self.fault(
                format!("{table} has inheritance children, whose rows its triggers don't see"),
                "use declarative partitioning",
            ),
            Some("p") if facts.is("has_foreign_partitions")? => self.fault(
                format!("{table} has a foreign partition, whose rows its triggers don't see"),
                "detach that partition",
            ),
            Some("r" | "p") => return Ok(true),
            Some(_) => self.fault(
                format!("{table} is a view or a foreign table, whose rows no trigger sees"),
                "guard the table that holds the rows, and query the view in the loader",
            ),
        }
        Ok(false)
    }

    fn check_column(&mut self, watched: &Watched, facts: &Facts) -> Result<bool, Error> {
        const USE_ANOTHER: &str = "use an integer, uuid, text or varchar column as the key";
        let Some(type_name) = facts.text("column_type")? else {
            self.fault(format!("there is no column {watched}"), "check its name and case");
            return Ok(false);
        };
        let found = match type_name {
            "smallint" | "integer" | "bigint" => KeyKind::Integer,
            "uuid" => KeyKind::Uuid,
            "text" | "character varying" => KeyKind::Text,
            _ => {
                let cause = format!(
                    "{watched} has type {type_name}, where other spellings of a key match its row"
                );
                self.fault(cause, USE_ANOTHER);
                return Ok(false);
            }
        };
        let wanted = *self.kind.get_or_insert(found);
        if found != wanted {
            self.fault(
                format!("{watched} has type {type_name}, but the guard's key is {wanted}"),
                format!("use a key that is {found}, or another column"),
            );
        }
        if facts.is("has_loose_collation")? {
            self.fault(
                format!("{watched} has a nondeterministic collation, so other spellings match"),
                "give the column a deterministic collation",
            );
        }
        if facts.is("is_virtual")? {
            self.fault(
                format!("{watched} is a virtual column, which triggers can't read"),
                "make it a stored column",
            );
        }
        Ok(true)
    }

    fn check_visibility(
        &mut self,
        watched: &Watched,
        facts: &Facts,
        is_scanned: bool,
    ) -> Result<(), Error> {
        let (table, role) = (watched.qualified(), facts.role()?);
        if is_scanned && !facts.is("may_select")? {
            self.fault(
                format!("the role {role} may not read {table}"),
                format!("GRANT SELECT ON {table} TO {role}"),
            );
        }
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

    async fn check_triggers(&mut self, watched: &Watched) -> Result<(), Error> {
        let (table, column) = (watched.oid_sql(), literal(&watched.column));
        let sql = format!("SELECT source, logs FROM bloom_guard.coverage({table}, {column})");
        let Some(row) = rows(self.connection, sql).await?.pop() else {
            self.fault(format!("the triggers for {watched} are not installed"), INSTALL);
            return Ok(());
        };
        self.source_ids.push(row.try_get("source")?);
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

    async fn check_log(&mut self) -> Result<(), Error> {
        for row in rows(self.connection, "SELECT * FROM bloom_guard.log_health()".into()).await? {
            let bytes: i64 = row.try_get("bytes")?;
            let overdue: Option<f64> = row.try_get("overdue_seconds")?;
            let size = format!("the change log takes {} MiB", bytes >> 20);
            if let Some(overdue) = overdue.filter(|&seconds| seconds > PRUNING_GRACE_SECONDS) {
                self.fault(
                    format!("{size}, and pruning is {:.0} minutes overdue", overdue / 60.0),
                    "start a replica, schedule `SELECT bloom_guard.prune()`, or uninstall",
                );
            } else if bytes > LARGE_LOG_BYTES {
                self.fault(
                    size,
                    "shorten `bloom_guard.state.retention`, and see that the log is vacuumed",
                );
            }
        }
        Ok(())
    }
}
