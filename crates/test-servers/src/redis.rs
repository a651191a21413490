use std::{env, fs, net::TcpStream, process::Command};

use redis::{Client, FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::{
    eventually,
    process::{Process, free_port, run, wait_for_server},
};

pub struct Redis {
    process: Option<Process>,
    dir: TempDir,
    password: Option<String>,
    is_sentinel: bool,
    pub port: u16,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with("").await
    }

    /// `config` is lines of `redis.conf`, or of `sentinel.conf`.
    pub async fn start_with(config: &str) -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
        let is_sentinel = config.contains("sentinel monitor");
        let no_saving = if is_sentinel { "" } else { "save \"\"" };
        let file =
            format!("bind 127.0.0.1\nport {port}\ndir {:?}\n{no_saving}\n{config}\n", dir.path());
        fs::write(dir.path().join("redis.conf"), file).unwrap();
        let password = config.lines().find_map(|line| line.trim().strip_prefix("requirepass "));
        let password = password.map(String::from);
        let mut server = Self { process: None, dir, password, is_sentinel, port };
        server.resume().await;
        server
    }

    pub fn process_id(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Three primaries, each with a third of the slots.
    pub async fn start_cluster(config: impl Fn() -> String) -> Vec<Self> {
        let mut nodes: Vec<Self> = Vec::new();
        for slots in [0..5461, 5461..10_922, 10_922..16_384] {
            let common = "cluster-enabled yes\ncluster-require-full-coverage no";
            let node = Self::start_with(&format!("{common}\n{}", config())).await;
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" "))).await;
            nodes.push(node);
        }
        for other in &nodes[1..] {
            let own_line: String = other.query("CLUSTER NODES").await;
            let bus = own_line.split(['@', ' ', ',']).nth(2).unwrap();
            let port = bus.parse::<u16>().unwrap() - 10_000;
            nodes[0].run(&format!("CLUSTER MEET 127.0.0.1 {port}")).await;
        }
        for node in &nodes {
            eventually("the cluster has formed", async || {
                let info: String = node.query("CLUSTER INFO").await;
                info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
            })
            .await;
        }
        nodes
    }

    /// Starts again, from the last dump if there is one. `REDIS_SERVER` names another program.
    pub async fn resume(&mut self) {
        let program = env::var("REDIS_SERVER").unwrap_or("redis-server".into());
        run(Command::new(&program).arg("--version"));
        let mut command = Command::new(program);
        command
            .arg(self.dir.path().join("redis.conf"))
            .args(self.is_sentinel.then_some("--sentinel"));
        self.process = Some(Process::spawn(&command, "KILL", &self.dir.path().join("log")));
        wait_for_server(self.dir.path(), async || {
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
                && self.try_query::<()>("PING").await.is_ok()
        })
        .await;
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn url(&self) -> String {
        let login = self.password.as_ref().map(|password| format!(":{password}@"));
        format!("redis://{}127.0.0.1:{}", login.unwrap_or_default(), self.port)
    }

    /// What the keys of the one cache with this prefix begin with, on a single node.
    pub async fn stem(&self, prefix: &str) -> String {
        let stamps: Vec<String> = self.query(&format!("KEYS {prefix}:*.stamp")).await;
        assert_eq!(stamps.len(), 1, "{stamps:?}");
        stamps[0].replace(".stamp", "")
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn run(&self, command: &str) {
        self.query(command).await
    }

    pub async fn query<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_query(command).await.unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub async fn try_query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = Client::open(self.url())?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::Cmd::new()
            .arg(command.split(' ').collect::<Vec<_>>())
            .query_async(&mut connection)
            .await
    }
}
