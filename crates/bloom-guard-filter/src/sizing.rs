//! How much memory a number of keys needs at a false-positive rate.

use std::f64::consts::LN_2;

use crate::block;

/// Below this, the 64-bit hash itself would start to limit the rate.
const MIN_RATE: f64 = 1e-9;
/// Below this, two blocks a key take less memory than one.
const MIN_ONE_BLOCK_RATE: f64 = 1e-4;

/// Why a filter of the requested size can't be made.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeError {
    /// The expected number of keys was zero.
    #[error("a filter must be sized for at least one key")]
    NoKeys,
    /// The false-positive rate was out of range, or not a number.
    #[error("the false-positive rate must be at least {MIN_RATE:e} and below 1, but is {0}")]
    Rate(f64),
    /// The filter would take more than 64 GiB, or more than the allocator would give.
    #[error("there is no memory for a filter of {0} bytes")]
    Memory(u64),
}

/// The dimensions of a [`BloomFilter`](crate::BloomFilter).
///
/// ```
/// let sizing = bloom_guard_filter::Sizing::new(1_000_000, 0.001)?;
/// assert!(sizing.bytes() < 2_000_000);
/// assert!(sizing.rate_at(5_000_000) > 0.5); // An overfilled filter stops working.
/// # Ok::<(), bloom_guard_filter::SizeError>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sizing {
    pub(crate) capacity: u64,
    pub(crate) blocks: u64,
    pub(crate) two_blocks_per_key: bool,
}

impl Sizing {
    /// The smallest filter that lets `rate` of absent keys pass once it holds `keys` keys.
    pub fn new(keys: u64, rate: f64) -> Result<Self, SizeError> {
        validate(keys, rate)?;
        let two_blocks_per_key = rate < MIN_ONE_BLOCK_RATE;
        let keys_per_block =
            if two_blocks_per_key { load_for(rate.sqrt()) / 2.0 } else { load_for(rate) };
        Ok(Self {
            capacity: keys,
            blocks: (keys as f64 / keys_per_block).ceil() as u64,
            two_blocks_per_key,
        })
    }

    /// Shrinks to at most `bytes`, but at least 64. The capacity stays, so the rate rises.
    #[must_use]
    pub fn at_most(self, bytes: u64) -> Self {
        let blocks = self.blocks.min(bytes / block::BYTES).max(1);
        Self { blocks, ..self }
    }

    /// The number of keys that the filter was sized for.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The filter's memory.
    pub fn bytes(&self) -> u64 {
        self.blocks.saturating_mul(block::BYTES)
    }

    /// The number of bits that each key sets.
    pub fn hashes(&self) -> u32 {
        block::WORDS as u32 * self.blocks_per_key()
    }

    /// The expected false-positive rate with `keys` keys in the filter.
    pub fn rate_at(&self, keys: u64) -> f64 {
        let probes = self.blocks_per_key();
        block_rate(keys as f64 * f64::from(probes) / self.blocks as f64).powi(probes as i32)
    }

    pub(crate) fn blocks_per_key(&self) -> u32 {
        1 + u32::from(self.two_blocks_per_key)
    }
}

/// The dimensions of a textbook Bloom filter, whose bits may fall anywhere.
///
/// A [`CountingFilter`](crate::CountingFilter) has one counter for each of these bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClassicSizing {
    bits: u64,
    hashes: u32,
}

impl ClassicSizing {
    /// `m = −n ln p / ln² 2` bits, and `k = m / n · ln 2` hashes.
    pub fn new(keys: u64, rate: f64) -> Result<Self, SizeError> {
        validate(keys, rate)?;
        let bits_per_key = -rate.ln() / (LN_2 * LN_2);
        Ok(Self {
            bits: (keys as f64 * bits_per_key).ceil() as u64,
            hashes: ((bits_per_key * LN_2).round() as u32).max(1),
        })
    }

    /// The number of bits, `m`.
    pub fn bits(&self) -> u64 {
        self.bits
    }

    /// The number of bits that each key sets, `k`.
    pub fn hashes(&self) -> u32 {
        self.hashes
    }

    /// The expected false-positive rate with `keys` keys in the filter.
    pub fn rate_at(&self, keys: u64) -> f64 {
        let hashes = f64::from(self.hashes);
        (1.0 - (-hashes * keys as f64 / self.bits as f64).exp()).powf(hashes)
    }
}

fn validate(keys: u64, rate: f64) -> Result<(), SizeError> {
    if keys == 0 {
        return Err(SizeError::NoKeys);
    }
    if !(MIN_RATE..1.0).contains(&rate) {
        return Err(SizeError::Rate(rate));
    }
    Ok(())
}

/// The chance that an absent key passes a block, when blocks hold `load` keys on average.
///
/// A block with `i` keys passes `(1 − (63/64)^i)^8`, and `i` is Poisson. Expanding that power
/// turns the mean into nine terms. The classic formula ignores the crowded blocks, and is too low.
fn block_rate(load: f64) -> f64 {
    const BINOMIALS: [f64; 9] = [1., -8., 28., -56., 70., -56., 28., -8., 1.];
    let term = |(words, binomial): (i32, f64)| {
        binomial * (-load * (1.0 - (63.0_f64 / 64.0).powi(words))).exp()
    };
    (0..).zip(BINOMIALS).map(term).sum::<f64>().clamp(0.0, 1.0)
}

/// The inverse of [`block_rate`], by bisection.
fn load_for(rate: f64) -> f64 {
    let (mut low, mut high) = (0.0, 4096.0);
    for _ in 0..40 {
        let middle = (low + high) / 2.0;
        if block_rate(middle) > rate {
            high = middle;
        } else {
            low = middle;
        }
    }
    low
}
