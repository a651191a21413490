//! What a cache backend does. It knows bytes and stamps, and nothing of leases or placeholders.

use std::{fmt, time::Duration};

use async_trait::async_trait;

use crate::{
    Error,
    source::{Cursor, Position},
};

/// Where a read-through keeps its entries: a `RedisCache` or a `MemoryCache`. This trait is sealed.
#[diagnostic::on_unimplemented(
    note = "pass `RedisCache::new(url, prefix)?` (feature `redis`) or `MemoryCache::new(bytes)`"
)]
#[expect(private_bounds, reason = "the private bound seals it")]
pub trait Cache: Store {}

/// Each call is atomic within its shard.
#[async_trait]
pub(crate) trait Store: Send + Sync + 'static {
    fn shards(&self) -> usize;

    /// True if other guards, or other processes, may use it too. If not, it needs no namespaces.
    fn is_shared(&self) -> bool {
        false
    }

    /// All later calls are about this namespace's shards.
    fn enter(&self, _: Namespace) {}

    /// Keeps a text under a namespace's name, whichever has been entered.
    async fn set_note(&self, _: Namespace, _text: &str, _lifetime: Duration) -> Result<(), Error> {
        Ok(())
    }

    async fn note(&self, _: Namespace) -> Result<Option<Vec<u8>>, Error> {
        Ok(None)
    }

    /// Replaces the connection, or keeps the old one if that fails.
    async fn connect(&self) -> Result<(), Error>;

    /// An entry, and the shard's stamp at the same instant.
    async fn read(
        &self,
        shard: Shard,
        key: &str,
    ) -> Result<(Option<Stamp>, Option<Vec<u8>>), Error>;

    /// Several entries, and a stamp that is no newer than any of them.
    async fn read_many(
        &self,
        shard: Shard,
        keys: &[&str],
    ) -> Result<(Option<Stamp>, Vec<Option<Vec<u8>>>), Error> {
        // An entry is at least as current as a stamp that was read before it.
        let stamp = self.head(shard).await?.0;
        let mut entries = Vec::new();
        for key in keys {
            entries.push(self.read(shard, key).await?.1);
        }
        Ok((stamp, entries))
    }

    /// Says of each whether it was made.
    async fn swap(&self, shard: Shard, swaps: &[Swap<'_>]) -> Result<Vec<bool>, Error>;

    /// Gives all these keys the same content, even if the store is full.
    async fn put(
        &self,
        shard: Shard,
        keys: &[String],
        bytes: &[u8],
        lifetime: Duration,
    ) -> Result<(), Error>;

    async fn head(&self, shard: Shard) -> Result<(Option<Stamp>, Option<Cursor>), Error>;

    /// Deletes `keys` and moves to `to`, if the shard is in `from`'s generation, at or after
    /// `from`, and before `to`. It must fail if the shard takes no writes.
    async fn advance(
        &self,
        shard: Shard,
        from: Stamp,
        to: &Cursor,
        keys: &[&str],
    ) -> Result<(), Error>;

    /// Starts a new generation at `to`, unless someone else has started one since `seen`.
    async fn reset(&self, shard: Shard, seen: Option<Generation>, to: &Cursor)
    -> Result<(), Error>;
}

/// Replaces an entry, or deletes it, if it is still `expected` and its shard is still in this
/// generation.
#[derive(Clone, Copy)]
pub(crate) struct Swap<'a> {
    pub generation: Generation,
    pub key: &'a str,
    pub expected: Option<&'a [u8]>,
    pub new: Option<(&'a [u8], Duration)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shard(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Namespace(pub u64);

/// Entries carry one. Starting a new one discards them all, without finding them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(pub u64);

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Says that a shard's entries of this generation reflect every change up to this position.
///
/// That holds in every state that the shard has ever been in, so also in an older dump or on a
/// promoted replica.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub generation: Generation,
    pub position: Position,
}

impl Stamp {
    pub(crate) fn new_generation(at: &Cursor) -> Self {
        Self { generation: Generation(rand::random()), position: at.position() }
    }

    pub(crate) fn moved_to(self, cursor: &Cursor) -> Self {
        Self { position: cursor.position(), ..self }
    }
}
