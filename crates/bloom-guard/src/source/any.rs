//! A database whose kind is known only at run time.

use super::Database;
use crate::Error;

/// Whichever database a URL names, for a program that learns that from its configuration.
/// [`AnyKey`](crate::AnyKey) has an example.
pub type AnyDatabase = Database<()>;

impl AnyDatabase {
    /// Connects as `PgDatabase::connect` or `MySqlDatabase::connect` does, by the URL's scheme.
    pub async fn connect(url: &str) -> Result<Self, Error> {
        match url.split_once("://").unwrap_or_default().0 {
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Ok(crate::PgDatabase::connect(url).await?.into_any()),
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => Ok(crate::MySqlDatabase::connect(url).await?.into_any()),
            _ => Err(Error::setup(
                "the database URL is malformed. Fix: it must begin with postgres:// or mysql://, \
                 and the feature of that name must be on",
            )),
        }
    }
}
