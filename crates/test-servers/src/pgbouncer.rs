use std::{fs, net::TcpStream, process::Command};

use tempfile::TempDir;

use crate::process::{Process, free_port, server_dir, system_program, wait_for_server};

/// PgBouncer in transaction mode. It hands out its server connections in turn, so that nothing can
/// rely on getting the same one twice.
pub struct PgBouncer {
    _process: Process,
    _dir: TempDir,
    pub port: u16,
}

impl PgBouncer {
    pub async fn start(postgres_port: u16) -> Self {
        let program = system_program("pgbouncer", "--version");
        let (dir, port) = (server_dir(), free_port());
        let config = format!(
            "[databases]\npostgres = host=127.0.0.1 port={postgres_port} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n\
             server_login_retry = 1\n"
        );
        fs::write(dir.path().join("pgbouncer.ini"), config).unwrap();
        let process = Process::spawn_unprivileged(
            Command::new(program).arg("pgbouncer.ini"),
            "KILL",
            dir.path(),
        );
        wait_for_server(dir.path(), async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        Self { _process: process, _dir: dir, port }
    }
}
