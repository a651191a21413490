use std::io::Write;

use bloom_guard::AnyDatabase;

use super::{Finding, tables::Tables};

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// The URL that the service uses, so that its role's rights are the ones checked.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
    #[command(flatten)]
    tables: Tables,
}

impl Doctor {
    #[tokio::main(flavor = "current_thread")]
    pub(crate) async fn run(self, out: &mut impl Write) -> anyhow::Result<Finding> {
        let setups = self.tables.setups()?;
        let database = AnyDatabase::connect(&self.database_url).await?;
        let mut finding = Finding::Nothing;
        for (guard, setup) in setups {
            let label = guard.map(|name| format!("{name}: ")).unwrap_or_default();
            let table = database.table_with_setup(setup);
            for warning in table.warnings().await? {
                writeln!(out, "warning: {label}{}\n  fix: {}", warning.cause(), warning.fix())?;
            }
            let faults = table.diagnose().await?;
            for fault in &faults {
                writeln!(out, "fault: {label}{}\n  fix: {}", fault.cause(), fault.fix())?;
                finding = Finding::Fault;
            }
            if faults.is_empty() {
                writeln!(
                    out,
                    "ok: {label}server, rights, key, change log, and a trial scan and poll"
                )?;
            }
        }
        Ok(finding)
    }
}
