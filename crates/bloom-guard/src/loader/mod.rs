//! Reading one row from the database.

#[cfg(feature = "postgres")]
pub(crate) mod postgres;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};

use crate::{BoxError, Error};

/// Reads the value for a key: a `PgLoader`, or your own
/// `Fn(K) -> impl Future<Output = Result<Option<V>, E>>`. This trait is sealed.
///
/// It must read the primary, since its `None` becomes a 404. Its result must depend on nothing but
/// the key and the watched tables: not on the viewer, nor on the time.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't load a `{V}` by a `{K}`",
    note = "pass `PgLoader::<YourRow>::new(pool, query)` with `YourRow: sqlx::FromRow`, or \
            `move |key: {K}| async move {{ … }}` that returns `Result<Option<YourRow>, E>`"
)]
pub trait Loader<K, V>: Load<K, V> {}

pub trait Load<K, V>: Send + Sync + 'static {
    fn load(&self, key: K) -> BoxFuture<'_, Result<Option<V>, BoxError>>;

    /// Finds what would make every load fail or lie.
    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }
}

impl<K, V, F, R, E> Loader<K, V> for F
where
    F: Fn(K) -> R + Send + Sync + 'static,
    R: Future<Output = Result<Option<V>, E>> + Send + 'static,
    E: Into<BoxError> + 'static,
    V: 'static,
{
}

impl<K, V, F, R, E> Load<K, V> for F
where
    F: Fn(K) -> R + Send + Sync + 'static,
    R: Future<Output = Result<Option<V>, E>> + Send + 'static,
    E: Into<BoxError> + 'static,
    V: 'static,
{
    fn load(&self, key: K) -> BoxFuture<'_, Result<Option<V>, BoxError>> {
        self(key).map_err(Into::into).boxed()
    }
}
