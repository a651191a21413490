//! What connecting by a URL has in common, for every kind of server.

use crate::Error;

/// Neither the URL nor its parser's complaint gets into the error, since they may hold a password.
pub(crate) fn parse<T>(
    url: &str,
    server: &str,
    example: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, Error> {
    (!has_split_password(url)).then(|| parse(url)).flatten().ok_or_else(|| {
        Error::setup(format!(
            "the {server} URL is malformed. Fix: write it as in {example}, and percent-encode any \
             `#`, `/` or `?` in the password, as %23, %2F or %3F"
        ))
    })
}

/// `user:12/34@host` is a valid URL, whose host is `user` and whose path has half the password.
fn has_split_password(url: &str) -> bool {
    let rest = url.split_once("://").map_or("", |(_, rest)| rest);
    let (login, after) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let is_in_query =
        |before: &str| before.split_once('?').is_some_and(|(_, query)| query.contains('='));
    login.contains(':') && after.split_once('@').is_some_and(|(before, _)| !is_in_query(before))
}

/// The drivers panic if the process has no default provider. One that it has is kept.
#[cfg(any(feature = "mysql", feature = "redis-tls"))]
pub(crate) fn install_tls_provider() {
    tls_provider().install_default().ok();
}

#[cfg(any(feature = "mysql", feature = "redis-tls"))]
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs no CMake")]
pub(crate) fn tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
