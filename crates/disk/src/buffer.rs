//! Memory that direct I/O accepts.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes, BytesMut};

use crate::SECTOR_BYTES;

/// Whether `bytes` starts on a sector boundary in memory and holds whole sectors.
pub fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(SECTOR_BYTES) && bytes.len().is_multiple_of(SECTOR_BYTES)
}

/// A sector-aligned buffer of fixed capacity, filled from the front through [`BufMut`].
pub struct Buffer {
    /// Cut from an ordinary allocation, so that the last holder of the frozen bytes can change them without a copy.
    bytes: BytesMut,
    capacity: usize,
}

impl Buffer {
    /// Rounds `bytes` up to whole sectors.
    pub fn with_capacity(bytes: usize) -> Self {
        let capacity = bytes.max(1).next_multiple_of(SECTOR_BYTES);
        let mut whole = BytesMut::with_capacity(capacity + SECTOR_BYTES - 1);
        Self { bytes: whole.split_off(whole.as_ptr().addr().wrapping_neg() % SECTOR_BYTES), capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Fills the rest of the current sector with zeros.
    pub fn pad(&mut self) {
        self.put_bytes(0, self.len().next_multiple_of(SECTOR_BYTES) - self.len());
    }

    pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        let spare_bytes = self.remaining_mut();
        &mut self.bytes.spare_capacity_mut()[..spare_bytes]
    }

    /// The filled part, without a copy.
    pub fn freeze(self) -> Bytes {
        self.bytes.freeze()
    }
}

// SAFETY: `chunk_mut` gives exactly the unfilled part, and `advance_mut` never passes the capacity.
unsafe impl BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.capacity - self.len()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(count <= self.remaining_mut());
        // SAFETY: the caller has filled so many bytes.
        unsafe { self.bytes.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::uninit(self.spare_capacity_mut())
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_holder_changes_frozen_bytes_where_they_are() {
        let mut buffer = Buffer::with_capacity(SECTOR_BYTES + 1);
        buffer.put_bytes(7, buffer.remaining_mut());
        let (address, frozen) = (buffer.as_ptr(), buffer.freeze());
        assert!(is_aligned(&frozen) && frozen.len() == 2 * SECTOR_BYTES);
        assert_ne!(BytesMut::from(frozen.clone()).as_ptr(), address);
        assert_eq!(BytesMut::from(frozen).as_ptr(), address);
    }
}
