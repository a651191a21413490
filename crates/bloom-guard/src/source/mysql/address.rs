//! Where the server is. sqlx runs statements there, and `login` opens the binlog's connections.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use sqlx::{ConnectOptions, mysql::MySqlConnectOptions};
use url::Url;

use crate::{Error, server_url};

pub(super) struct Address {
    pub options: MySqlConnectOptions,
    /// sqlx does not give back the password and the files that it has read from this.
    url: Url,
}

impl Address {
    pub(super) fn parse(url: &str) -> Result<Self, Error> {
        server_url::install_tls_provider();
        let example = "mysql://user:password@host:3306/database?ssl-mode=required";
        server_url::parse(url, "database", example, Self::try_parse)
    }

    fn try_parse(url: &str) -> Option<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "mysql" | "mariadb"))?;
        Some(Self { options: MySqlConnectOptions::from_url(&url).ok()?, url })
    }

    pub(super) fn database(&self) -> Option<&str> {
        self.options.get_database()
    }

    /// An IPv6 address comes without its brackets.
    pub(super) fn host(&self) -> &str {
        self.options.get_host().trim_matches(['[', ']'])
    }

    pub(super) fn password(&self) -> Vec<u8> {
        percent_decode_str(self.url.password().unwrap_or_default()).collect()
    }

    /// `name` is written without hyphens, and the URL may have them.
    pub(super) fn parameter(&self, name: &str) -> Option<String> {
        let named = self.url.query_pairs().filter(|(key, _)| key.replace('-', "") == name);
        named.last().map(|(_, value)| value.into())
    }

    pub(super) fn file(&self, parameter: &str) -> Option<PathBuf> {
        self.parameter(parameter).map(Into::into)
    }
}
