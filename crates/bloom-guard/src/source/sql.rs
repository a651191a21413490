//! What the SQL sources share.

#[cfg(any(feature = "postgres", feature = "sqlite"))]
use std::time::Duration;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
use sqlx::{Connection, Database, Pool};

use crate::Error;

#[cfg(any(feature = "postgres", feature = "sqlite"))]
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);

#[cfg(any(feature = "postgres", feature = "sqlite"))]
type Options<DB> = <<DB as Database>::Connection as Connection>::Options;

/// A connection with the pool's options and `after_connect` hook, but outside its limit.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(super) async fn own_connection<DB: Database>(
    pool: &Pool<DB>,
    adjust: impl FnOnce(Options<DB>) -> Options<DB>,
) -> Result<DB::Connection, Error> {
    let options = pool.options().clone().min_connections(0).acquire_timeout(CONNECT_DEADLINE);
    let private = options.connect_lazy_with(adjust((*pool.connect_options()).clone()));
    match private.acquire().await {
        Ok(connection) => Ok(connection.detach()),
        Err(error @ sqlx::Error::PoolTimedOut) => Err(Error::unavailable(format!(
            "the database accepted no connection within {CONNECT_DEADLINE:?}"
        ))
        .caused_by(error)),
        Err(error) => Err(error.into()),
    }
}

/// The code with which the database refused a statement, if it did.
#[cfg(feature = "postgres")]
pub(crate) fn sql_state<T>(result: &sqlx::Result<T>) -> Option<std::borrow::Cow<'_, str>> {
    result.as_ref().err()?.as_database_error()?.code()
}

pub(crate) fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// NUL would end the statement, whatever the quoting.
pub(super) fn refuse_nul(name: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains('\0') {
        return Err(Error::setup(format!("{name:?} is no name: it is empty or holds NUL")));
    }
    Ok(())
}

impl From<sqlx::Error> for Error {
    /// Tells a fault that waiting won't mend from an outage.
    fn from(error: sqlx::Error) -> Self {
        // No such object or right, login refused, read-only, no such database or schema.
        const SETUP_STATES: [&str; 6] = ["42", "28", "0A", "25006", "3D", "3F"];
        const SQLITE_ERROR: &str = "1";
        let is_setup = |code: &str| {
            code == SQLITE_ERROR
                || code.len() == 5 && SETUP_STATES.iter().any(|state| code.starts_with(state))
        };
        #[cfg(feature = "mysql")]
        let is_setup = |code: &str| is_setup(code) && !super::mysql::is_over_a_quota(&error);
        let described = match &error {
            sqlx::Error::Database(cause) if cause.code().is_some_and(|code| is_setup(&code)) => {
                Self::setup(format!("the database refused: {}", cause.message()))
            }
            sqlx::Error::Database(cause) if cause.message().contains("startup parameter") => {
                Self::setup(format!(
                    "the pooler refused: {}. Fix: leave that out of the pool's options. sqlx sends \
                     one unless you call `extra_float_digits(None)` on them",
                    cause.message()
                ))
            }
            sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => Self::setup(error.to_string()),
            sqlx::Error::Database(cause) => {
                Self::unavailable(format!("the database failed: {}", cause.message()))
            }
            _ => Self::from_network(error.to_string()),
        };
        described.caused_by(error)
    }
}
