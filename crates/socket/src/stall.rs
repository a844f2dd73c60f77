//! Tells a slow peer from one that has stopped, without reading the clock for each request.

use std::time::Duration;

use crate::limits::{PROGRESS_BYTES, STALL_TICK};

/// One direction of a connection.
#[derive(Default)]
pub struct Stall {
    moved_bytes: usize,
    length: Duration,
}

impl Stall {
    pub fn moved(&mut self, bytes: usize) {
        self.moved_bytes += bytes;
        if self.moved_bytes >= PROGRESS_BYTES {
            self.end();
        }
    }

    pub fn end(&mut self) {
        *self = Self::default();
    }

    /// Counts one [`STALL_TICK`] if it was spent `waiting` for the peer, and gives the length of the stall.
    pub fn tick(&mut self, waiting: bool) -> Duration {
        self.length += STALL_TICK * u32::from(waiting);
        self.length
    }
}
