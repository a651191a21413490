//! From a key to its bits. Saved filters depend on every step, so none of it may change.

use std::hash::{BuildHasher, RandomState};

/// 64 well-mixed bits that stand for a key.
#[derive(Clone, Copy, Default)]
pub(crate) struct KeyHash(u64);

impl KeyHash {
    /// xxh3 gives the same result on every CPU and in every version, which ahash does not.
    #[inline]
    pub(crate) fn new(key: &[u8], seed: u64) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(key, seed))
    }

    /// A position in `0..len`, taken from the high bits.
    #[inline]
    pub(crate) fn index(self, len: usize) -> usize {
        ((u128::from(self.0) * len as u128) >> 64) as usize
    }

    /// Bits that are independent of [`Self::index`]. Keys in one block share their high bits, so
    /// positions cut straight from the hash would collide more as the filter grows.
    #[inline]
    pub(crate) fn remix(self) -> u64 {
        fold(self.0, 0x9e37_79b9_7f4a_7c15)
    }

    /// The hash for the same key's next probe.
    #[inline]
    pub(crate) fn next(self) -> Self {
        Self(fold(self.0 ^ 0x2545_f491_4f6c_dd1d, 0xd6e8_feb8_6659_fd93))
    }
}

#[inline]
fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    (product >> 64) as u64 ^ product as u64
}

/// A secret seed keeps outsiders from computing which keys are false positives.
pub(crate) fn random_seed() -> u64 {
    RandomState::new().hash_one(())
}
