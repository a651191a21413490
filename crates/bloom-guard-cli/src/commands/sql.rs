use std::io::Write;

use bloom_guard::PgSetup;

use super::Finding;

#[derive(clap::Args)]
pub struct Sql {
    #[command(flatten)]
    tables: Tables,
    /// The role that the service connects as. It is granted what a guard needs.
    #[arg(long)]
    role: Option<String>,
    /// Print the SQL that removes the triggers instead.
    #[arg(long)]
    uninstall: bool,
}

/// Names are taken as they are, without quotes or case folding.
#[derive(clap::Args)]
pub struct Tables {
    /// The table to guard.
    #[arg(long)]
    table: String,
    /// Its key column.
    #[arg(long, default_value = "id")]
    key: String,
    /// The schema of every table named here [default: by the search_path].
    #[arg(long)]
    schema: Option<String>,
    /// Another table that the loader reads, and its column that holds the key. May be repeated.
    #[arg(long, num_args = 2, value_names = ["TABLE", "COLUMN"], conflicts_with = "keys_only")]
    join: Vec<String>,
    /// For a gate alone: updates that leave the key as it is are not logged.
    #[arg(long)]
    keys_only: bool,
}

impl Tables {
    pub fn setup(&self) -> PgSetup {
        let in_schema = |setup: PgSetup| self.schema.iter().fold(setup, |setup, s| setup.schema(s));
        let mut setup = in_schema(PgSetup::new(&self.table, &self.key));
        for [table, column] in self.join.as_chunks().0 {
            setup = in_schema(setup.joins(table, column));
        }
        if self.keys_only { setup.keys_only() } else { setup }
    }
}

impl Sql {
    pub fn run(self, out: &mut impl Write) -> anyhow::Result<Finding> {
        let setup = self.role.iter().fold(self.tables.setup(), |setup, r| setup.runtime_role(r));
        let sql = if self.uninstall { setup.uninstall_sql()? } else { setup.install_sql()? };
        out.write_all(sql.as_bytes())?;
        Ok(Finding::Nothing)
    }
}
