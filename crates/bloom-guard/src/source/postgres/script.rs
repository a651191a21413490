//! The SQL that installs and removes a set-up. Its parts are the files in `sql/`, in which `@name@`
//! stands for another part or for a value.

use std::time::Duration;

use super::{
    expression::{array, key_name, literal},
    setup::PgSetup,
};
use crate::{
    Error,
    key::Fold,
    source::{change::Needs, sql::identifier, tables::Watched},
};

const RUNTIME_FUNCTIONS: &str = "bloom_guard.coverage, bloom_guard.renew_epoch, bloom_guard.head,
    bloom_guard.poll, bloom_guard.prune, bloom_guard.log_health";

/// How long a script tries for its locks, and how long it may hold up others in one attempt.
struct LockWaits {
    in_all: Duration,
    at_once: Duration,
}

const INSTALL: LockWaits =
    LockWaits { in_all: Duration::from_secs(30), at_once: Duration::from_millis(800) };
/// An uninstall holds up readers too, and nothing is harmed if it is put off.
const UNINSTALL: LockWaits =
    LockWaits { in_all: Duration::from_secs(4), at_once: Duration::from_millis(200) };

impl PgSetup {
    /// SQL that installs, upgrades or repairs this set-up. It is one statement, so it does all of
    /// that or nothing. It takes no lock on a table whose triggers are already right.
    pub fn install_sql(&self) -> Result<String, Error> {
        self.validate()?;
        let tables: Vec<_> = self.tables.watched(self.needs).map(Watched::qualified).collect();
        let mut work = expand(include_str!("sql/schema.sql"), &[("named", &tables.join(", "))]);
        let updates = self.needs == Needs::Rows;
        let guarded = &self.tables.guarded;
        let key =
            |watched: &Watched| format!("{}, {}", literal(&watched.qualified()), key_name(watched));
        let kind = |watched: &Watched, fold: &Fold| {
            let (table, columns) = (literal(&watched.qualified()), array(&watched.columns, "name"));
            format!(
                "bloom_guard.key_kind({table}, {columns}, {}, {})",
                fold.ignores_case,
                fold.has_own()
            )
        };
        for watched in self.tables.watched(self.needs) {
            let (fold, columns) = (self.tables.fold_of(watched), array(&watched.columns, "name"));
            work += &format!("\nPERFORM {};", kind(watched, &fold));
            work += &format!(
                "\nPERFORM bloom_guard.watch_key({}, {columns}, {updates});",
                key(watched)
            );
        }
        for joined in self.tables.watched(self.needs).skip(1) {
            let fold = self.tables.fold_of(joined);
            let held = joined.referred_by.as_ref().map(|column| guarded.with_column(column));
            let held = held.as_ref().unwrap_or(guarded);
            work += &format!(
                "\nIF {} <> {} THEN RAISE datatype_mismatch USING MESSAGE = {}; END IF;",
                kind(joined, &fold),
                kind(held, &fold),
                literal(&format!(
                    "{joined} holds another kind of key than {held}. \
                     Fix: name the columns that hold the same values"
                )),
            );
            if joined.referred_by.is_none() {
                work += &format!("\nPERFORM bloom_guard.link({}, {});", key(joined), key(guarded));
            }
        }
        if let Some(role) = &self.runtime_role {
            let mut grant = |watched: &Watched| {
                let (table, role) = (literal(&watched.qualified()), literal(role));
                let columns = array(&watched.columns, "name");
                work +=
                    &format!("\nPERFORM bloom_guard.grant_columns({table}, {columns}, {role});");
            };
            grant(guarded);
            for referred in &self.tables.joined {
                if let Some(column) = &referred.referred_by {
                    grant(referred);
                    grant(&guarded.with_column(column));
                }
            }
            let role = identifier(role);
            work += &format!(
                "\nGRANT USAGE ON SCHEMA bloom_guard TO {role};\n\
                 GRANT EXECUTE ON FUNCTION {RUNTIME_FUNCTIONS} TO {role};\n\
                 PERFORM bloom_guard.secure();"
            );
        }
        Ok(statement(&work, INSTALL))
    }

    /// SQL that removes this set-up's triggers, and the `bloom_guard` schema if no others are left.
    pub fn uninstall_sql(&self) -> Result<String, Error> {
        self.validate()?;
        let mut unwatch = String::new();
        for watched in self.tables.watched(self.needs) {
            let schemas = match &watched.schema {
                Some(schema) => format!("ARRAY[{}::name]", literal(schema)),
                None => "current_schemas(false)".into(),
            };
            let names = [
                ("qualified", &*literal(&watched.qualified())),
                ("table", &literal(&watched.table)),
                ("column", &key_name(watched)),
                ("schemas", &schemas),
                ("label", &literal(&watched.to_string())),
            ];
            unwatch += &expand(include_str!("sql/unwatch.sql"), &names);
        }
        let work = expand(include_str!("sql/uninstall.sql"), &[("unwatch", &unwatch)]);
        Ok(statement(&work, UNINSTALL))
    }
}

fn statement(work: &str, waits: LockWaits) -> String {
    let values = [
        ("work", work),
        ("total_wait", &format!("{} seconds", waits.in_all.as_secs())),
        ("longest_wait", &waits.at_once.as_millis().to_string()),
    ];
    let body = expand(include_str!("sql/retry_locks.sql"), &values);
    // The quote around the block must not occur in a name inside it.
    let mut quote = String::from("$bloom_guard$");
    while body.contains(&quote) {
        quote.insert(1, '_');
    }
    format!("DO {quote}\n{body}{quote};\n")
}

/// Values are not looked into, so a user's name may hold `@`.
pub(super) fn expand(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split('@');
    let mut sql = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match (values.iter().find(|(name, _)| *name == piece), part(piece)) {
            (Some((_, value)), _) => sql += value,
            (None, Some(part)) => sql += &expand(part, values),
            (None, None) => sql += piece,
        }
    }
    sql
}

fn part(name: &str) -> Option<&'static str> {
    Some(match name {
        "fingerprint" => include_str!("sql/fingerprint.sql"),
        "follow" => include_str!("sql/follow.sql"),
        "grants" => include_str!("sql/grants.sql"),
        "helpers" => include_str!("sql/helpers.sql"),
        "key" => include_str!("sql/key.sql"),
        "logger" => include_str!("sql/logger.sql"),
        "missing" => include_str!("sql/missing.sql"),
        "stale" => include_str!("sql/stale.sql"),
        "tables" => include_str!("sql/tables.sql"),
        "upkeep" => include_str!("sql/upkeep.sql"),
        "watch" => include_str!("sql/watch.sql"),
        _ => return None,
    })
}
