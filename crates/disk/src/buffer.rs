//! Memory that direct I/O accepts.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use crate::SECTOR_BYTES;

/// Whether `bytes` starts on a sector boundary in memory and holds whole sectors.
pub fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(SECTOR_BYTES) && bytes.len().is_multiple_of(SECTOR_BYTES)
}

/// A sector-aligned buffer of fixed capacity, filled from the front through [`BufMut`].
pub struct Buffer {
    start: NonNull<u8>,
    filled: usize,
    capacity: usize,
}

// SAFETY: a buffer is the only owner of its allocation.
unsafe impl Send for Buffer {}

impl Buffer {
    /// Rounds `bytes` up to whole sectors.
    pub fn with_capacity(bytes: usize) -> Self {
        let capacity = bytes.max(1).next_multiple_of(SECTOR_BYTES);
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc::alloc(layout(capacity)) };
        let start = NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout(capacity)));
        Self { start, filled: 0, capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Fills the rest of the current sector with zeros.
    pub fn pad(&mut self) {
        self.put_bytes(0, self.filled.next_multiple_of(SECTOR_BYTES) - self.filled);
    }

    pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the range lies inside the allocation, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(self.filled).cast(), self.remaining_mut()) }
    }

    /// The filled part, without a copy.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

fn layout(capacity: usize) -> Layout {
    Layout::from_size_align(capacity, SECTOR_BYTES).expect("a buffer is far smaller than the address space")
}

// SAFETY: `chunk_mut` gives exactly the unfilled part, and `advance_mut` never passes the capacity.
unsafe impl BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.capacity - self.filled
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(count <= self.remaining_mut());
        self.filled += count;
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::uninit(self.spare_capacity_mut())
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the first `filled` bytes are initialised.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.filled) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the first `filled` bytes are initialised, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.filled) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: allocated in `with_capacity` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), layout(self.capacity)) }
    }
}
