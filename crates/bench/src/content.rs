//! The bytes that a benchmark writes, and the check of those that it reads.
//!
//! Data is one MiB of noise, repeated, so that making and checking it stay in the processor's cache. Every block starts
//! with a stamp of its file, offset and version instead: no two blocks are alike, and a misplaced or stale one is caught.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use bytes::{Bytes, BytesMut};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

pub const BLOCK_BYTES: usize = 4096;
/// Also the largest request. None may cross a multiple of it.
pub const NOISE_BYTES: usize = 1 << 20;
const STAMP_BYTES: usize = 16;

/// Where a run of blocks belongs.
#[derive(Clone, Copy)]
pub struct Position {
    pub file: u64,
    pub offset: u64,
}

impl Position {
    /// The version comes last.
    fn stamp(self, block: usize, version: u8) -> [u8; STAMP_BYTES] {
        let offset = self.offset + (block * BLOCK_BYTES) as u64;
        (u128::from(offset) << 64 | u128::from(self.file << 8) | u128::from(version)).to_be_bytes()
    }

    fn in_noise(self, bytes: usize) -> std::ops::Range<usize> {
        let start = (self.offset % NOISE_BYTES as u64) as usize;
        start..start + bytes
    }
}

pub struct Content {
    /// Leaves the rest of each block unread, for servers that are faster than a check of every byte.
    pub checks_stamps_only: bool,
    noise: Vec<u8>,
    /// Copies of the noise, stamped in place. Another is made only while sockets still hold all the others.
    copies: RefCell<Vec<Bytes>>,
}

impl Content {
    pub fn new() -> Self {
        let mut noise = vec![0; NOISE_BYTES];
        // A fixed seed and generator let a later run check a file that was kept.
        Xoshiro256PlusPlus::seed_from_u64(0).fill_bytes(&mut noise);
        Self { checks_stamps_only: false, noise, copies: RefCell::default() }
    }

    /// One block for each version.
    pub fn make(&self, position: Position, versions: impl ExactSizeIterator<Item = u8>) -> Bytes {
        let mut copies = self.copies.borrow_mut();
        let mut copy = match copies.iter().rposition(Bytes::is_unique) {
            Some(free) => BytesMut::from(copies.swap_remove(free)),
            // Splitting gives it a reference count for good, which saves an allocation at each freeze.
            None => BytesMut::from(&self.noise[..]).split(),
        };
        let range = position.in_noise(versions.len() * BLOCK_BYTES);
        for (index, (block, version)) in copy[range.clone()].chunks_mut(BLOCK_BYTES).zip(versions).enumerate() {
            block[..STAMP_BYTES].copy_from_slice(&position.stamp(index, version));
        }
        copies.push_mut(copy.freeze()).slice(range)
    }

    /// A version of `None` accepts any.
    pub fn check(
        &self,
        position: Position,
        versions: impl ExactSizeIterator<Item = Option<u8>>,
        data: &[u8],
    ) -> Result<()> {
        let (offset, bytes) = (position.offset, versions.len() * BLOCK_BYTES);
        ensure!(data.len() == bytes, "a read of {bytes} bytes at {offset} gave {}", data.len());
        let blocks = data.chunks(BLOCK_BYTES).zip(self.noise[position.in_noise(bytes)].chunks(BLOCK_BYTES));
        for (index, ((block, noise), version)) in blocks.zip(versions).enumerate() {
            let (stamp, body) = block.split_at(STAMP_BYTES);
            ensure!(
                stamp == position.stamp(index, version.unwrap_or(stamp[STAMP_BYTES - 1]))
                    && (self.checks_stamps_only || body == &noise[STAMP_BYTES..]),
                "the server returned wrong data: the block at {} is not what was last written there",
                offset + (index * BLOCK_BYTES) as u64
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: Position = Position { file: 7, offset: 5 << 20 };

    fn passes(content: &Content, position: Position, versions: [Option<u8>; 2], data: &[u8]) -> bool {
        content.check(position, versions.into_iter(), data).is_ok()
    }

    #[test]
    fn misplaced_stale_and_short_data_are_caught() {
        let (content, versions) = (Content::new(), [Some(1), Some(2)]);
        let data = content.make(HERE, [1, 2].into_iter());
        assert!(passes(&content, HERE, versions, &data));
        assert!(passes(&Content::new(), HERE, [None, None], &data));
        assert!(!passes(&content, Position { offset: 6 << 20, ..HERE }, versions, &data));
        assert!(!passes(&content, Position { file: 8, ..HERE }, versions, &data));
        assert!(!passes(&content, HERE, [Some(1), Some(3)], &data));
        assert!(!passes(&content, HERE, versions, &data[..BLOCK_BYTES]));
    }

    #[test]
    fn a_flipped_bit_in_any_byte_is_caught() {
        let content = Content::new();
        let mut data = content.make(HERE, [1, 1].into_iter()).to_vec();
        for index in 0..data.len() {
            data[index] ^= 1;
            assert!(!passes(&content, HERE, [Some(1); 2], &data), "byte {index}");
            data[index] ^= 1;
        }
    }

    #[test]
    fn data_that_waits_for_a_socket_is_not_stamped_over() {
        let content = Content::new();
        let waiting = content.make(HERE, [1, 1].into_iter());
        (2..9).for_each(|version| drop(content.make(HERE, [version; 2].into_iter())));
        assert!(passes(&content, HERE, [Some(1); 2], &waiting));
        assert_eq!(content.copies.borrow().len(), 2);
    }
}
