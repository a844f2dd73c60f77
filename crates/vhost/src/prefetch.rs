//! Asking the processor for data ahead of its use. A copy from the cache of volumes mostly waits for main memory.

use crate::limits::PREFETCH_BYTES;

const LINE_BYTES: usize = 64;

pub fn prefetch(data: &[u8]) {
    data[..data.len().min(PREFETCH_BYTES)].iter().step_by(LINE_BYTES).for_each(prefetch_line);
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn prefetch_line(byte: &u8) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has the instruction, and it is only a hint.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: &u8) {}
