//! The chunks that the cleaner should sort when it has time. Merges and sequential readers report them.

use std::collections::BTreeSet;

use crate::pointer::CHUNK_BYTES;

/// Hints beyond 64 GiB of data are dropped. Readers give them again.
const CHUNKS_MAX: usize = 1 << 16;
/// How many series of adjacent chunks a checkpoint keeps.
const SERIES_MAX: usize = 128;
const CHUNK: u128 = CHUNK_BYTES as u128;

#[derive(Default)]
pub(crate) struct Fragmented(BTreeSet<u128>);

impl Fragmented {
    pub fn from_series(series: &[(u128, u32)]) -> Self {
        let chunks =
            series.iter().flat_map(|&(first, count)| (0..count).map(move |index| first + u128::from(index) * CHUNK));
        Self(chunks.take(CHUNKS_MAX).collect())
    }

    pub fn series(&self) -> Vec<(u128, u32)> {
        let mut series: Vec<(u128, u32)> = Vec::new();
        for &chunk in &self.0 {
            let is_full = series.len() == SERIES_MAX;
            match series.last_mut() {
                Some((first, count)) if *first + u128::from(*count) * CHUNK == chunk => *count += 1,
                _ if is_full => break,
                _ => series.push((chunk, 1)),
            }
        }
        series
    }

    /// Notes the chunk that holds `key`.
    pub fn note(&mut self, key: u128) {
        if self.0.len() < CHUNKS_MAX {
            self.0.insert(key - key % CHUNK);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The starts of the first `count`.
    pub fn take(&mut self, count: usize) -> Vec<u128> {
        std::iter::from_fn(|| self.0.pop_first()).take(count).collect()
    }
}
