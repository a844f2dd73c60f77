//! Those who wait for memory. Newcomers join one by one, so a crowd that will stall hardly delays the clients at work.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Mutex, MutexGuard};

#[derive(Default)]
pub struct Line {
    /// Held by the one newcomer that has joined.
    turnstile: Mutex<()>,
    wanted_bytes: AtomicUsize,
}

/// Dropping it leaves the line.
pub struct Place<'a> {
    line: &'a Line,
    bytes: usize,
    turn: Option<MutexGuard<'a, ()>>,
}

impl Line {
    /// What all wait for, the newcomers included.
    pub fn wanted_bytes(&self) -> usize {
        self.wanted_bytes.load(SeqCst)
    }

    pub async fn join(&self, bytes: usize, newcomer: bool) -> Place<'_> {
        self.wanted_bytes.fetch_add(bytes, SeqCst);
        let mut place = Place { line: self, bytes, turn: None };
        if newcomer {
            place.turn = Some(self.turnstile.lock().await);
        }
        place
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.wanted_bytes.fetch_sub(self.bytes, SeqCst);
    }
}
