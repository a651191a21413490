//! The versions of the SQL schema that an install must upgrade.

use bloom_guard::PgSetup;
use test_servers::Postgres;

/// What each release installed for the demo's table. A test pins their checksums.
pub(crate) const SCHEMA_1_SQL: &str = include_str!("../../fixtures/schema-1.sql");
pub(crate) const SCHEMA_2_SQL: &str = include_str!("../../fixtures/schema-2.sql");

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Schema {
    V1,
    V2,
    Current,
}

impl Schema {
    pub(crate) const EARLIER: [Self; 2] = [Self::V1, Self::V2];
    pub(crate) const ALL: [Self; 3] = [Self::V1, Self::V2, Self::Current];

    /// What the release of this version prints for `bloom-guard sql`.
    pub(crate) fn install_sql(self, table: &str) -> String {
        let released = match self {
            Self::V1 => SCHEMA_1_SQL,
            Self::V2 => SCHEMA_2_SQL,
            Self::Current => return PgSetup::new(table, "id").install_sql().unwrap(),
        };
        released.replace(r#""products""#, &format!("\"{table}\""))
    }

    /// What version 1 adds to that for `--role`.
    pub(crate) fn grant(role: &str, table: &str) -> String {
        format!(
            "GRANT USAGE ON SCHEMA bloom_guard TO {role};
             GRANT EXECUTE ON FUNCTION bloom_guard.coverage, bloom_guard.renew_epoch, bloom_guard.head,
                 bloom_guard.poll, bloom_guard.prune, bloom_guard.log_health TO {role};
             GRANT SELECT ON {table} TO {role};"
        )
    }

    /// Installs the triggers for the table's `id`.
    pub(crate) async fn install(self, postgres: &Postgres, table: &str) {
        postgres.run(&self.install_sql(table)).await;
    }
}
