//! An ordinary day: routine jobs and accidents under steady real traffic, against the guard and
//! against plain cache-aside.

use std::{ops::RangeInclusive, process::Command, time::Duration};

use anyhow::ensure;
use futures_util::future::join;
use sqlx::AssertSqlSafe;
use test_servers::{Postgres, Process, Proxy, Redis, eventually, free_port};
use tokio::{
    task::JoinSet,
    time::{interval, sleep, timeout},
};

use crate::{
    load::{self, Load, Traffic},
    programs::Programs,
    table::Table,
};

const PLAIN: &str = "cache-aside";
const GUARD: &str = "bloom-guard";
const POPULAR: RangeInclusive<u64> = 1..=3_000;
const PURGED: RangeInclusive<u64> = 425_001..=500_000;
const RATE: u32 = 600;
/// A request that takes longer counts as not served.
const PATIENCE: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);

const PRODUCTS: &str = "
    CREATE TABLE products (id bigint PRIMARY KEY, name text NOT NULL, price_cents bigint NOT NULL)
        PARTITION BY RANGE (id);
    CREATE TABLE first PARTITION OF products FOR VALUES FROM (0) TO (1000000);
    INSERT INTO products SELECT n, 'Product', 1 FROM generate_series(1, 500000) n;
    CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app; GRANT CREATE ON DATABASE postgres TO app;
    ALTER TABLE products OWNER TO app; ALTER TABLE first OWNER TO app";

pub(crate) async fn run(rounds: u8) -> anyhow::Result<()> {
    let program = Programs::build()?.demo;
    let mut table = Table::new("real requests served, %");
    for _ in 0..rounds {
        for (column, protection) in [(PLAIN, "none"), (GUARD, "guard")] {
            Day::start(&program, protection)
                .await
                .play(&mut |phase, served| table.add(phase, column, served))
                .await?;
        }
    }
    println!("{table}");
    Ok(())
}

struct Day<'a> {
    program: &'a str,
    protection: &'a str,
    postgres: Postgres,
    redis: Redis,
    to_postgres: Proxy,
}

impl<'a> Day<'a> {
    async fn start(program: &'a str, protection: &'a str) -> Self {
        let postgres = Postgres::start_with(&["shared_buffers=512MB", "max_wal_size=4GB"]).await;
        postgres.run(PRODUCTS).await;
        postgres.run("VACUUM ANALYZE").await;
        let to_postgres = Proxy::to(postgres.port).await;
        Self { program, protection, postgres, redis: Redis::start().await, to_postgres }
    }

    /// A new replica, once it says that it is ready.
    async fn replica(&self) -> (Process, u16) {
        let (port, admin, mut serve) = (free_port(), free_port(), Command::new(self.program));
        serve.args(["serve", "--protection", self.protection, "--redis-url", &self.redis.url()]);
        serve.args(["--database-url", &Postgres::url_for("app", self.to_postgres.port)]);
        serve.args([
            "--listen",
            &format!("127.0.0.1:{port}"),
            "--admin-listen",
            &format!("127.0.0.1:{admin}"),
        ]);
        let process = Process::spawn(&serve, "KILL", "/dev/null".as_ref());
        eventually("it is ready", async || load::status(admin, "/ready").await.ok() == Some(200))
            .await;
        (process, port)
    }

    async fn sql(&self, sql: &str) {
        self.postgres.run(sql).await;
    }

    async fn play(mut self, record: &mut dyn FnMut(&str, f64)) -> anyhow::Result<()> {
        let (old, port) = self.replica().await;
        self.to_postgres.delay(SECOND / 50);
        record(
            "a cold cache, Postgres 20 ms away: first 15 s",
            during(port, sleep(SECOND * 13)).await,
        );
        record("the same, from then on", during(port, sleep(SECOND * 2)).await);
        self.to_postgres.delay(SECOND / 20);
        record("Postgres 50 ms away", during(port, sleep(SECOND)).await);
        self.to_postgres.delay(Duration::ZERO);

        let update = "UPDATE products SET price_cents = 2 WHERE id > 100000";
        record("400,000 other rows are updated", during(port, self.sql(update)).await);
        let partitions = async {
            for n in 1..=10 {
                let bounds = format!("FROM ({n}000000) TO ({}000000)", n + 1);
                self.sql(&format!(
                    "CREATE TABLE part_{n} PARTITION OF products FOR VALUES {bounds}"
                ))
                .await;
                sleep(SECOND / 5).await;
            }
        };
        record("ten partitions are created", during(port, partitions).await);
        let purge = async {
            self.sql(&format!("DELETE FROM products WHERE id >= {}", PURGED.start())).await;
            requests(port, PURGED, 2000, sleep(SECOND * 4)).await
        };
        record("15% are purged, and flooded", during(port, purge).await);
        let import =
            "INSERT INTO products SELECT n, 'New', 1 FROM generate_series(1000000, 1299999) n";
        let flood = requests(port, 1 << 30..=1 << 40, 2000, self.sql(import));
        record("an import during a flood", during(port, flood).await);
        let churn = async {
            for _ in 0..20 {
                self.sql(
                    "INSERT INTO products SELECT n, '', 1 FROM generate_series(600000, 600999) n",
                )
                .await;
                self.sql("DELETE FROM products WHERE id BETWEEN 600000 AND 600999").await;
            }
        };
        record("rows come and go", during(port, churn).await);

        let mut new = None;
        let beside = during(port, async { new = Some(self.replica().await) }).await;
        let Some((_new, port)) = new else { anyhow::bail!("the new replica did not start") };
        let after = during(port, async { old.stop("TERM") }).await;
        record("a deploy", beside.min(after));
        // This empties the guard's cache, so the phase lasts until that is warm again.
        let migration =
            "ALTER TABLE products ADD note text; CREATE INDEX ON products (price_cents)";
        record(
            "a migration adds a column and an index",
            during(port, join(self.sql(migration), sleep(SECOND * 25))).await,
        );

        let full = async {
            self.sql("ALTER ROLE app CONNECTION LIMIT 0").await;
            self.sql("UPDATE products SET price_cents = 3 WHERE id BETWEEN 100000 AND 110000")
                .await;
        };
        record("Postgres takes no more connections", during(port, full).await);
        self.sql("ALTER ROLE app CONNECTION LIMIT -1").await;
        let read_only = format!("REPLICAOF 127.0.0.1 {}", free_port());
        let read_only = join(self.redis.run(&read_only), sleep(SECOND * 3));
        record("Redis turns read-only", during(port, read_only).await);
        self.redis.run("REPLICAOF NO ONE").await;

        let uninstall = async {
            let _reader = self.postgres.run("BEGIN; SELECT count(*) FROM products").await;
            let sql = bloom_guard::PgSetup::new("products", "id").uninstall_sql();
            sqlx::raw_sql(AssertSqlSafe(sql.unwrap_or_default()))
                .execute(&self.postgres.pool())
                .await
                .is_err()
        };
        let mut gave_up = false;
        record(
            "the uninstall meets a slow reader",
            during(port, async { gave_up = uninstall.await }).await,
        );
        ensure!(gave_up, "the uninstall went through");
        record("8,000 clients connect", during(port, connect_many(port)).await);

        let restart = async {
            self.postgres.stop();
            self.postgres.resume().await;
        };
        let flood = requests(port, 1 << 30..=1 << 40, 2000, join(restart, sleep(SECOND * 3)));
        record("Postgres restarts during a flood", during(port, flood).await);
        Ok(())
    }
}

/// The share of real requests that are served while `event` runs, and for two seconds more.
async fn during(port: u16, event: impl Future) -> f64 {
    let event = async {
        event.await;
        sleep(SECOND * 2).await;
    };
    requests(port, POPULAR, RATE, event).await
}

/// Asks for random ids at a fixed rate until `end`, and returns the percentage that got 200.
async fn requests(port: u16, ids: RangeInclusive<u64>, rate: u32, end: impl Future) -> f64 {
    let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
    // A task of its own keeps the rate while an event blocks this one.
    let sender = tokio::spawn(async move {
        let (mut ticks, mut sent) = (interval(SECOND / rate), JoinSet::new());
        while stopped.try_recv().is_err() {
            ticks.tick().await;
            let path = format!("/products/{}", rand::random_range(ids.clone()));
            sent.spawn(async move {
                matches!(timeout(PATIENCE, load::status(port, &path)).await, Ok(Ok(200)))
            });
        }
        let answers = sent.join_all().await;
        answers.iter().filter(|served| **served).count() as f64 * 100.0 / answers.len() as f64
    });
    end.await;
    stop.send(()).ok();
    sender.await.unwrap_or_default()
}

/// Each asks for cached rows in a loop.
async fn connect_many(port: u16) {
    let load =
        Load { traffic: Traffic::Real, rate: None, connections: 8_000, duration: SECOND * 2 };
    if let Err(error) = load.send(port).await {
        eprintln!("One of the 8,000 clients failed: {error}");
    }
}
