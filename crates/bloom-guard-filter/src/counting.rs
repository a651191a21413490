use std::{fmt, iter};

use crate::{
    ClassicSizing, SizeError,
    hash::{KeyHash, random_seed},
    memory::reserve,
};

/// A counter that reaches this has lost count, and stays here.
const SATURATED: u8 = 0xf;

/// A Bloom filter of four-bit counters, so that keys can be removed.
///
/// A counter that overflows stays at its maximum for good. That can leave a removed key
/// behind as a false positive, but never loses a key that is still in the set.
///
/// ```
/// let mut blocked = bloom_guard_filter::CountingFilter::new(10_000, 0.001)?;
/// blocked.insert("203.0.113.7");
/// assert!(blocked.contains("203.0.113.7"));
/// blocked.remove("203.0.113.7");
/// assert!(!blocked.contains("203.0.113.7"));
/// # Ok::<(), bloom_guard_filter::SizeError>(())
/// ```
#[derive(Clone)]
pub struct CountingFilter {
    counter_pairs: Vec<u8>,
    hashes: u32,
    seed: u64,
}

impl CountingFilter {
    /// An empty filter that lets `rate` of absent keys pass while it holds `keys` keys.
    pub fn new(keys: u64, rate: f64) -> Result<Self, SizeError> {
        Self::with_seed(keys, rate, random_seed())
    }

    /// An empty filter whose false positives are repeatable, also for whoever knows the seed.
    pub fn with_seed(keys: u64, rate: f64, seed: u64) -> Result<Self, SizeError> {
        let sizing = ClassicSizing::new(keys, rate)?;
        let pairs = sizing.bits().div_ceil(2);
        let mut counter_pairs = reserve(pairs)?;
        counter_pairs.resize(pairs as usize, 0);
        Ok(Self { counter_pairs, hashes: sizing.hashes(), seed })
    }

    /// Adds a key. A key that was added twice must be removed twice.
    pub fn insert(&mut self, key: impl AsRef<[u8]>) {
        for counter in self.counters_of(key.as_ref()) {
            if self.count(counter) < SATURATED {
                self.counter_pairs[counter.pair] += 1 << counter.shift;
            }
        }
    }

    /// `false` if the key is not in the set. `true` if it is, or is a false positive.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> bool {
        self.counters_of(key.as_ref()).all(|counter| self.count(counter) > 0)
    }

    /// Removes a key, or returns `false` if it is certainly absent.
    ///
    /// Remove only keys that you inserted. Removing a false positive takes counts from other
    /// keys, which may then be reported absent.
    pub fn remove(&mut self, key: impl AsRef<[u8]>) -> bool {
        if !self.contains(&key) {
            return false;
        }
        for counter in self.counters_of(key.as_ref()) {
            if (1..SATURATED).contains(&self.count(counter)) {
                self.counter_pairs[counter.pair] -= 1 << counter.shift;
            }
        }
        true
    }

    /// The filter's memory.
    pub fn bytes(&self) -> u64 {
        self.counter_pairs.len() as u64
    }

    fn count(&self, counter: Counter) -> u8 {
        (self.counter_pairs[counter.pair] >> counter.shift) & SATURATED
    }

    fn counters_of(&self, key: &[u8]) -> impl Iterator<Item = Counter> + use<> {
        let pairs = self.counter_pairs.len();
        iter::successors(Some(KeyHash::new(key, self.seed)), |hash| Some(hash.next()))
            .take(self.hashes as usize)
            .map(move |hash| Counter { pair: hash.index(pairs), shift: hash.remix() as u8 & 4 })
    }
}

/// The low (`shift` 0) or high (`shift` 4) half of a byte.
#[derive(Clone, Copy)]
struct Counter {
    pair: usize,
    shift: u8,
}

impl fmt::Debug for CountingFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CountingFilter").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}
