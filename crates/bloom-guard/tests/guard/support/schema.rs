//! The versions of the SQL schema that today's library must work on.

use bloom_guard::{Gate, PgSetup, PgTable};
use test_servers::Postgres;

use super::{builder, started};

/// What the release installed for the demo's table. A test pins its checksum.
pub(crate) const RELEASED_SQL: &str =
    include_str!("../../../../../migrations/0002_bloom_guard.sql");

pub(crate) const SCHEMA_2_SQL: &str =
    include_str!("../../../../../migrations/0003_bloom_guard.sql");

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Schema {
    V1,
    Current,
}

impl Schema {
    pub(crate) const ALL: [Self; 2] = [Self::V1, Self::Current];

    /// What the release of this version prints for `bloom-guard sql`.
    pub(crate) fn install_sql(
        self,
        table: &str,
        column: &str,
        join: Option<(&str, &str)>,
    ) -> String {
        if self == Self::Current {
            return setup(table, column, join).install_sql().unwrap();
        }
        let mut sql = RELEASED_SQL.split_once("SELECT bloom_guard.watch(").unwrap().0.to_owned();
        for (table, column) in [(table, column)].into_iter().chain(join) {
            let table = table.replace('"', "\"\"");
            sql += &format!("SELECT bloom_guard.watch($t$\"{table}\"$t$, $t${column}$t$, true);");
        }
        sql
    }

    /// What the release adds to that for `--role`.
    pub(crate) fn released_grant(role: &str, table: &str) -> String {
        format!(
            "GRANT USAGE ON SCHEMA bloom_guard TO {role};
             GRANT EXECUTE ON FUNCTION bloom_guard.coverage, bloom_guard.renew_epoch, bloom_guard.head,
                 bloom_guard.poll, bloom_guard.prune, bloom_guard.log_health TO {role};
             GRANT SELECT ON {table} TO {role};"
        )
    }

    pub(crate) async fn install(
        self,
        postgres: &Postgres,
        table: &str,
        column: &str,
        join: Option<(&str, &str)>,
    ) -> PgSetup {
        postgres.run(&self.install_sql(table, column, join)).await;
        setup(table, column, join)
    }

    /// A gate on `items.id`, once `create` has made that table.
    pub(crate) async fn gate_on(self, postgres: &Postgres, create: &str) -> (PgTable, Gate<i64>) {
        postgres.run(create).await;
        let setup = self.install(postgres, "items", "id", None).await;
        let table = PgTable::with_setup(postgres.pool(), setup);
        (table.clone(), started(builder(table)).await)
    }
}

fn setup(table: &str, column: &str, join: Option<(&str, &str)>) -> PgSetup {
    join.into_iter().fold(PgSetup::new(table, column), |setup, (t, c)| setup.joins(t, c))
}
