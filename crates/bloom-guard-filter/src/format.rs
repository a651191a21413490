//! A filter as bytes. Every field is a little-endian `u64`:
//!
//! ```text
//! "BGFILTER", version, seed, capacity, blocks, blocks per key
//! eight words for each block
//! xxh3 of all that came before
//! ```

use std::io::{self, Read, Write};

use xxhash_rust::xxh3::Xxh3Default;

use crate::{
    BloomFilter, SizeError, Sizing,
    block::{self, Block},
    memory::reserve,
};

const MAGIC: u64 = u64::from_le_bytes(*b"BGFILTER");
const VERSION: u64 = 1;
const BLOCKS_PER_CHUNK: usize = 1024;

/// Why bytes could not be read as a filter.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The bytes are something else.
    #[error("it is not a saved filter")]
    NotAFilter,
    /// The bytes come from a later release.
    #[error("it has format version {0}, and this release reads version {VERSION}")]
    Version(u64),
    /// The bytes end early, or the header claims more than the caller allowed.
    #[error("it is cut short")]
    CutShort,
    /// The bytes are not the ones that were written.
    #[error("it is damaged")]
    Damaged,
    /// There is no memory for the filter.
    #[error(transparent)]
    Size(#[from] SizeError),
    /// The reader failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutShort,
            _ => Self::Io(error),
        }
    }
}

impl BloomFilter {
    /// Saves the filter with a format version and a checksum. Every later release can read it.
    ///
    /// Other threads may insert meanwhile; their keys may or may not be saved.
    pub fn write_to(&self, mut writer: impl Write) -> io::Result<()> {
        let mut checksum = Xxh3Default::new();
        let mut write = |bytes: &[u8]| {
            checksum.update(bytes);
            writer.write_all(bytes)
        };
        let Sizing { capacity, blocks, .. } = self.sizing;
        let blocks_per_key = self.sizing.blocks_per_key().into();
        let header = [MAGIC, VERSION, self.seed, capacity, blocks, blocks_per_key];
        write(header.map(u64::to_le_bytes).as_flattened())?;
        for chunk in self.blocks.chunks(BLOCKS_PER_CHUNK) {
            let chunk: Vec<_> = chunk.iter().map(|b| b.words().map(u64::to_le_bytes)).collect();
            write(chunk.as_flattened().as_flattened())?;
        }
        writer.write_all(&checksum.digest().to_le_bytes())
    }

    /// Opens a saved filter from a reader that holds `len` bytes, such as a file of that length.
    /// A header that claims more than that allocates nothing.
    ///
    /// ```
    /// use bloom_guard_filter::{BloomFilter, Sizing};
    ///
    /// let filter = BloomFilter::new(Sizing::new(100, 0.01)?)?;
    /// filter.insert("kept");
    /// let mut saved = Vec::new();
    /// filter.write_to(&mut saved)?;
    ///
    /// let reopened = BloomFilter::read_from(&saved[..], saved.len() as u64)?;
    /// assert!(reopened.contains("kept"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read_from(mut reader: impl Read, len: u64) -> Result<Self, ReadError> {
        let mut checksum = Xxh3Default::new();
        let mut read = |bytes: &mut [u8]| reader.read_exact(bytes).map(|()| checksum.update(bytes));

        let mut header = [[0; 8]; 6];
        read(header.as_flattened_mut())?;
        let [magic, version, seed, capacity, block_count, blocks_per_key] =
            header.map(u64::from_le_bytes);
        if magic != MAGIC {
            return Err(ReadError::NotAFilter);
        }
        if version != VERSION {
            return Err(ReadError::Version(version));
        }
        if capacity == 0 || block_count == 0 || !(1..=2).contains(&blocks_per_key) {
            return Err(ReadError::Damaged);
        }
        let sizing =
            Sizing { capacity, blocks: block_count, two_blocks_per_key: blocks_per_key == 2 };
        if sizing.bytes() > len {
            return Err(ReadError::CutShort);
        }

        let mut blocks = reserve(block_count)?;
        let mut buffer = vec![[[0; 8]; block::WORDS]; BLOCKS_PER_CHUNK];
        while let left @ 1.. = block_count as usize - blocks.len() {
            let chunk = &mut buffer[..left.min(BLOCKS_PER_CHUNK)];
            read(chunk.as_flattened_mut().as_flattened_mut())?;
            blocks.extend(chunk.iter().map(|b| Block::from_words(b.map(u64::from_le_bytes))));
        }

        let mut stored = [0; 8];
        reader.read_exact(&mut stored)?;
        if u64::from_le_bytes(stored) != checksum.digest() {
            return Err(ReadError::Damaged);
        }
        Ok(Self { blocks, sizing, seed })
    }
}
