//! One cache line of the filter. A key sets one bit in each of its eight words.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::hash::KeyHash;

pub(crate) const WORDS: usize = 8;
pub(crate) const BYTES: u64 = size_of::<Block>() as u64;

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Block([AtomicU64; WORDS]);

impl Block {
    pub(crate) fn from_words(words: [u64; WORDS]) -> Self {
        Self(words.map(AtomicU64::new))
    }

    pub(crate) fn words(&self) -> [u64; WORDS] {
        self.0.each_ref().map(|word| word.load(Relaxed))
    }

    #[inline]
    pub(crate) fn contains(&self, hash: KeyHash) -> bool {
        let positions = hash.remix();
        let bit = |word: usize| self.0[word].load(Relaxed) >> position(positions, word);
        // Fifteen of sixteen absent keys leave at this one, well-predicted branch.
        bit(0) & bit(1) & bit(2) & bit(3) & 1 == 1 && bit(4) & bit(5) & bit(6) & bit(7) & 1 == 1
    }

    #[inline]
    pub(crate) fn insert(&self, hash: KeyHash) {
        let positions = hash.remix();
        for (index, word) in self.0.iter().enumerate() {
            word.fetch_or(1 << position(positions, index), Relaxed);
        }
    }

    #[inline]
    pub(crate) fn insert_unshared(&mut self, hash: KeyHash) {
        let positions = hash.remix();
        for (index, word) in self.0.iter_mut().enumerate() {
            *word.get_mut() |= 1 << position(positions, index);
        }
    }

    /// Reads one word, which pulls the block into the CPU's cache.
    #[inline]
    pub(crate) fn touch(&self) -> u64 {
        self.0[0].load(Relaxed)
    }
}

#[inline]
fn position(positions: u64, word: usize) -> u64 {
    (positions >> (6 * word)) & 63
}
