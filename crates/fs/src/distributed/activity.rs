//! How busy each top-level directory is. Only its owner's memory knows.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Member;
use crate::limits::{LOAD_WINDOW, METERS_MAX};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// The inode of a top-level directory, or of the top directory for the files in it.
    pub directory: u64,
    pub operations_per_second: f64,
}

#[derive(Default)]
pub(super) struct Meters {
    window: u128,
    /// Operations by directory, in the window before this one and in this one.
    counts: BTreeMap<u64, [u64; 2]>,
}

impl Meters {
    fn advance(&mut self, now: Duration) {
        let window = (now.as_millis() / LOAD_WINDOW.as_millis()).max(self.window);
        match window - std::mem::replace(&mut self.window, window) {
            0 => {}
            1 => self.counts.retain(|_, counts| {
                *counts = [counts[1], 0];
                counts[0] > 0
            }),
            _ => self.counts.clear(),
        }
    }
}

impl Member<'_> {
    pub fn note_operation(self, directory: u64) {
        let (now, mut meters) = (self.fs.shard().world().monotonic(), self.of.meters.lock());
        meters.advance(now);
        if meters.counts.len() < METERS_MAX || meters.counts.contains_key(&directory) {
            meters.counts.entry(directory).or_default()[1] += 1;
        }
    }

    pub(super) fn loads(self) -> Vec<Load> {
        let (now, mut meters) = (self.fs.shard().world().monotonic(), self.of.meters.lock());
        meters.advance(now);
        let seconds = LOAD_WINDOW.as_secs_f64() + now.as_secs_f64() % LOAD_WINDOW.as_secs_f64();
        let load = |(&directory, [last, present]): (_, &[u64; 2])| Load {
            directory,
            operations_per_second: (last + present) as f64 / seconds,
        };
        meters.counts.iter().map(load).collect()
    }
}
