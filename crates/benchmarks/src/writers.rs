//! What the triggers cost writers.

use std::{fs, time::Instant};

use anyhow::{Context, ensure};
use bloom_guard::PgSetup;
use test_servers::Postgres;

use crate::table::Table;

const BARE: &str = "no triggers";
const KEYS: &str = "keys only";
const ROWS: &str = "with updates";
const INSERT: &str = "INSERT INTO items (name, price) VALUES ('Item', 1)";
const UPDATE: &str = "\\set id random(1, 300000)\nUPDATE items SET price = 2 WHERE id = :id";

pub(crate) async fn run(rounds: u8) -> anyhow::Result<()> {
    let postgres =
        Postgres::start_with(&["shared_buffers=1GB", "max_wal_size=4GB", "fsync=on"]).await;
    let setup = PgSetup::new("items", "id");
    let installs = [
        (BARE, String::new()),
        (KEYS, setup.clone().keys_only().install_sql()?),
        (ROWS, setup.install_sql()?),
    ];
    let mut table = Table::new("rows written a second");
    for _ in 0..rounds {
        for (column, install) in &installs {
            postgres
                .run(&format!(
                    "DROP SCHEMA IF EXISTS bloom_guard CASCADE; DROP TABLE IF EXISTS items;
                     CREATE TABLE items (id bigserial PRIMARY KEY, name text, price bigint); {install}"
                ))
                .await;
            for (name, statement) in [
                (
                    "INSERT",
                    "INSERT INTO items (name, price) SELECT 'Item', generate_series(1, 300000)",
                ),
                ("UPDATE", "UPDATE items SET price = 0"),
            ] {
                postgres.run("CHECKPOINT").await;
                let started = Instant::now();
                postgres.run(statement).await;
                let rate = 3e5 / started.elapsed().as_secs_f64();
                table.add(&format!("300,000 in one {name}"), column, rate);
            }
            postgres.run("VACUUM ANALYZE").await;
            postgres.run("CHECKPOINT").await;
            for commit in ["on", "off"] {
                for (name, script) in [("INSERT", INSERT), ("UPDATE", UPDATE)] {
                    let row = format!("single {name}s, `synchronous_commit` {commit}");
                    table.add(&row, column, pgbench(&postgres, script, commit)?);
                }
            }
        }
    }
    table.add_ratio("with updates / none", ROWS, BARE);
    println!("{table}");
    Ok(())
}

fn pgbench(postgres: &Postgres, script: &str, synchronous_commit: &str) -> anyhow::Result<f64> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, format!("{script};\n"))?;
    let output = postgres
        .tool("pgbench", "/".as_ref())
        .env("PGOPTIONS", format!("-c synchronous_commit={synchronous_commit}"))
        .args(["--no-vacuum", "--protocol=prepared", "--client=4", "--time=2", "--file=-"])
        .arg("postgres")
        .stdin(file.reopen()?)
        .output()?;
    ensure!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
    let report = String::from_utf8(output.stdout)?;
    let rate = report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next());
    Ok(rate.context("pgbench gave no rate")?.parse()?)
}
