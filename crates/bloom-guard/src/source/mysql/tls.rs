//! TLS for the binlog's connection. It trusts what sqlx trusts under the same `ssl-mode`.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use sqlx::mysql::MySqlSslMode;
use tokio::task::spawn_blocking;
use tokio_rustls::TlsConnector;

use super::{
    address::Address,
    wire::{Socket, StreamError},
};
use crate::{BoxError, Error, ErrorKind, server_url};

pub(super) async fn connect(
    address: &Address,
    socket: Box<dyn Socket>,
) -> Result<impl Socket + use<>, StreamError> {
    let mode = address.options.get_ssl_mode();
    let files = ["sslca", "sslcert", "sslkey"].map(|name| address.file(name));
    let name = address.parameter("tlssniservername").unwrap_or_else(|| address.host().into());
    let prepare =
        async { Ok((spawn_blocking(move || config(mode, files)).await??, name.try_into()?)) };
    let (config, name) = prepare.await.map_err(|cause: BoxError| {
        Error::wrapping(ErrorKind::Setup, "the URL's settings for TLS can't be used: ", cause)
    })?;
    Ok(TlsConnector::from(Arc::new(config)).connect(name, socket).await?)
}

fn config(
    mode: MySqlSslMode,
    [authority, certificate, key]: [Option<PathBuf>; 3],
) -> Result<ClientConfig, BoxError> {
    let read = |path| CertificateDer::pem_file_iter(path)?.collect::<Result<Vec<_>, _>>();
    let mut roots = None;
    if matches!(mode, MySqlSslMode::VerifyCa | MySqlSslMode::VerifyIdentity) {
        let roots = roots.insert(RootCertStore::empty());
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(authority.map(read).transpose()?.unwrap_or_default());
    }
    let provider = server_url::tls_provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    let checks_name = matches!(mode, MySqlSslMode::VerifyIdentity);
    let verifier = Arc::new(Verifier { roots, checks_name, algorithms });
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier);
    Ok(match certificate.zip(key) {
        Some((chain, key)) => {
            builder.with_client_auth_cert(read(chain)?, PrivateKeyDer::from_pem_file(key)?)?
        }
        None => builder.with_no_client_auth(),
    })
}

#[derive(Debug)]
struct Verifier {
    /// `None` if the mode takes any certificate.
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod on_a_server {
    use test_servers::{Certificates, Flavor, MySql};

    use super::{super::login, *};

    /// sqlx connects first, so no guard gets this far with a certificate that is wrong.
    #[tokio::test]
    async fn each_mode_checks_as_much_as_it_says() {
        let own = Certificates::generate();
        let other = Certificates::generate();
        let server = MySql::start_with_tls(Flavor::MariaDb, &own).await;
        for (mode, authority, name, is_taken) in [
            ("required", &other, "elsewhere", true),
            ("verify_ca", &own, "elsewhere", true),
            ("verify_ca", &other, "localhost", false),
            ("verify_identity", &own, "localhost", true),
            ("verify_identity", &own, "elsewhere", false),
        ] {
            let url = server.url();
            let root = authority.root();
            let url = format!(
                "{url}?ssl-mode={mode}&ssl-ca={}&tls-sni-servername={name}",
                root.display()
            );
            let opened = login::open(&Address::parse(&url).unwrap()).await.map_err(Error::from);
            assert_eq!(
                opened.err().map(|error| error.is_setup()),
                (!is_taken).then_some(true),
                "{url}"
            );
        }
    }
}
