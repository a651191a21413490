//! Opens a connection for the binlog, with every kind of login that sqlx has for statements.

use rsa::{Oaep, PublicKey, pkcs8::DecodePublicKey};
use sha1::{Digest, Sha1};
use sha2::Sha256;
use sqlx::mysql::MySqlSslMode;
use tokio::net::TcpStream;

use super::{
    address::Address,
    tls,
    wire::{END, OK, StreamError, Wire, number, terminated},
};
use crate::Error;

/// Long passwords, protocol 4.1, a login that answers a nonce, and its method by name.
const CAPABILITIES: u32 = 0x1 | 0x200 | 0x8000 | 0x8_0000;
const TLS: u32 = 0x800;
const UTF8MB4: u8 = 45;
const NONCE_BYTES: usize = 20;
const NATIVE: &[u8] = b"mysql_native_password";
const CACHING_SHA2: &[u8] = b"caching_sha2_password";
const SHA256: &[u8] = b"sha256_password";
const MORE: u8 = 1;
/// No method takes more rounds than this.
const ROUNDS: usize = 6;

struct Login {
    password: Vec<u8>,
    nonce: Vec<u8>,
    is_encrypted: bool,
}

pub(super) async fn open(address: &Address) -> Result<Wire, StreamError> {
    let mut wire = connect(address).await?;
    let greeting = wire.receive().await?;
    let (offered, nonce, method) = parse_greeting(&greeting).ok_or_else(StreamError::malformed)?;
    let is_encrypted = match address.options.get_ssl_mode() {
        MySqlSslMode::Disabled => false,
        MySqlSslMode::Preferred => offered & TLS != 0,
        _ if offered & TLS == 0 => return Err(Error::setup("the server offers no TLS").into()),
        _ => true,
    };
    let capabilities = if is_encrypted { CAPABILITIES | TLS } else { CAPABILITIES };
    let head = [&capabilities.to_le_bytes()[..], &[0, 0, 0, 1, UTF8MB4], &[0; 23]].concat();
    if is_encrypted {
        wire.send(&head).await?;
        wire = wire.upgrade(|socket| tls::connect(address, socket)).await?;
    }

    let mut login = Login { password: address.password(), nonce, is_encrypted };
    // The server asks for another method if the account has one.
    let method = if method == CACHING_SHA2 { CACHING_SHA2 } else { NATIVE };
    let user = address.options.get_username().as_bytes();
    let proof = login.first_answer(method)?;
    wire.send(&[&head, user, &[0, proof.len() as u8], &proof, method, &[0]].concat()).await?;
    for _ in 0..ROUNDS {
        let answer = match &wire.receive().await?[..] {
            [OK, ..] => return Ok(wire),
            [END, rest @ ..] => login.switch(rest)?,
            // The server knew this password's hash, and says OK next.
            [MORE, 3] => continue,
            [MORE, 4] => login.password_or_ask_for_key(2),
            [MORE, public_key @ ..] => {
                login.encrypt(public_key).ok_or_else(StreamError::malformed)?
            }
            _ => break,
        };
        wire.send(&answer).await?;
    }
    Err(StreamError::malformed())
}

async fn connect(address: &Address) -> std::io::Result<Wire> {
    #[cfg(unix)]
    if let Some(path) = address.options.get_socket() {
        return Ok(Wire::new(tokio::net::UnixStream::connect(path).await?));
    }
    let socket = TcpStream::connect((address.host(), address.options.get_port())).await?;
    socket.set_nodelay(true)?;
    Ok(Wire::new(socket))
}

/// The server's capabilities, its nonce, and its usual method of login.
fn parse_greeting(mut greeting: &[u8]) -> Option<(u32, Vec<u8>, &[u8])> {
    let rest = &mut greeting;
    let _version = terminated(rest)?;
    let first = rest.split_off(..13)?.get(4..12)?;
    let capabilities = number(rest, 2)? as u32;
    let length = usize::from(rest.split_off(..16)?[5]);
    let second = rest.split_off(..length.saturating_sub(8).max(13))?;
    let nonce = [first, &second[..NONCE_BYTES - first.len()]].concat();
    Some((capabilities, nonce, terminated(rest).unwrap_or_default()))
}

impl Login {
    fn switch(&mut self, mut request: &[u8]) -> Result<Vec<u8>, StreamError> {
        let method = terminated(&mut request).ok_or_else(StreamError::malformed)?;
        self.nonce = request.iter().take(NONCE_BYTES).copied().collect();
        self.first_answer(method)
    }

    fn first_answer(&self, method: &[u8]) -> Result<Vec<u8>, StreamError> {
        let Self { password, nonce, .. } = self;
        Ok(match method {
            NATIVE | CACHING_SHA2 | SHA256 if password.is_empty() => Vec::new(),
            NATIVE => {
                let hash = Sha1::digest(password);
                xor(&hash, &Sha1::digest([nonce, &Sha1::digest(hash)[..]].concat()))
            }
            CACHING_SHA2 => {
                let hash = Sha256::digest(password);
                xor(&hash, &Sha256::digest([&Sha256::digest(hash)[..], nonce].concat()))
            }
            SHA256 => self.password_or_ask_for_key(1),
            _ => {
                return Err(StreamError::Other(Error::setup(format!(
                    "the account logs in by {}. Fix: give it a plain password",
                    method.escape_ascii()
                ))));
            }
        })
    }

    fn password_or_ask_for_key(&self, request: u8) -> Vec<u8> {
        if self.is_encrypted { self.terminated_password() } else { vec![request] }
    }

    fn encrypt(&self, public_key: &[u8]) -> Option<Vec<u8>> {
        let key = PublicKey::from_public_key_pem(str::from_utf8(public_key).ok()?).ok()?;
        let secret = xor(&self.terminated_password(), &self.nonce);
        key.encrypt(&mut rand::rng(), Oaep::<Sha1>::new(), &secret).ok()
    }

    fn terminated_password(&self) -> Vec<u8> {
        [&self.password[..], &[0]].concat()
    }
}

fn xor(bytes: &[u8], mask: &[u8]) -> Vec<u8> {
    bytes.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect()
}
