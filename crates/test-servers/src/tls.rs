use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::process::run;

/// A new authority, and its certificate for `localhost` and 127.0.0.1.
pub struct Certificates(TempDir);

impl Certificates {
    pub fn generate() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let script = "set -e
            key='-newkey rsa:2048 -nodes'
            echo 'subjectAltName = DNS:localhost, IP:127.0.0.1' > names
            openssl req -x509 $key -keyout root.key -out root.crt -subj /CN=root -days 2
            openssl req $key -keyout server.key -out server.csr -subj /CN=localhost
            openssl x509 -req -sha256 -in server.csr -CA root.crt -CAkey root.key -set_serial 1 \
                -extfile names -days 2 -out server.crt
            chmod 600 server.key";
        run(Command::new("sh").args(["-c", script]).current_dir(&dir));
        Self(dir)
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("root.crt")
    }

    pub fn root_pem(&self) -> Vec<u8> {
        fs::read(self.root()).unwrap()
    }

    pub fn server(&self) -> PathBuf {
        self.0.path().join("server.crt")
    }

    pub fn key(&self) -> PathBuf {
        self.0.path().join("server.key")
    }

    /// Lines of `redis.conf` that add TLS on `port`.
    pub fn redis_config(&self, port: u16) -> String {
        format!(
            "tls-port {port}\ntls-auth-clients no\ntls-cert-file {:?}\ntls-key-file {:?}\n\
             tls-ca-cert-file {:?}\n",
            self.server(),
            self.key(),
            self.root(),
        )
    }
}
