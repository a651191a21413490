use std::sync::Arc;

use axum::http::Extensions;
use serde::{Serialize, de::DeserializeOwned};

use super::found::{KeyedRequest, RequestedRow};
use crate::{Gate, ReadThrough, RowKey};

/// A [`Gate`] or a [`ReadThrough`] with keys of type `K`. This trait is sealed.
#[diagnostic::on_unimplemented(
    note = "pass a reference to a `Gate` or a `ReadThrough`; a builder needs `.start().await?` first"
)]
#[expect(private_bounds, reason = "the private bound seals it")]
pub trait Guard<K>: Sealed<K> {}

/// Leaves what [`Found`](crate::Found) needs in a request's extensions.
pub(crate) type Attach<K> = Arc<dyn Fn(&mut Extensions, KeyedRequest<K>) + Send + Sync>;

pub(crate) trait Sealed<K>: Clone + Send + Sync + 'static {
    fn front_gate(&self) -> &Gate<K>;

    fn full_status(&self) -> crate::Status;

    fn attach(&self) -> Option<Attach<K>>;
}

impl<K: RowKey> Guard<K> for Gate<K> {}

impl<K: RowKey> Sealed<K> for Gate<K> {
    fn front_gate(&self) -> &Self {
        self
    }

    fn full_status(&self) -> crate::Status {
        self.status()
    }

    fn attach(&self) -> Option<Attach<K>> {
        None
    }
}

impl<K: RowKey, V: Serialize + DeserializeOwned + Send + Sync + 'static> Guard<K>
    for ReadThrough<K, V>
{
}

impl<K: RowKey, V: Serialize + DeserializeOwned + Send + Sync + 'static> Sealed<K>
    for ReadThrough<K, V>
{
    fn front_gate(&self) -> &Gate<K> {
        self.gate()
    }

    fn full_status(&self) -> crate::Status {
        self.status()
    }

    fn attach(&self) -> Option<Attach<K>> {
        let read_through = self.clone();
        Some(Arc::new(move |extensions, request| {
            // An outer guard with the same type of value may have found its key.
            if request.key.is_some() || extensions.get::<RequestedRow<V>>().is_none() {
                extensions.insert(RequestedRow::new(&read_through, request));
            }
        }))
    }
}
