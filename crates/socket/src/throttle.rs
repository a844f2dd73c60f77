//! Keeps clients from flooding the log.

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::limits::LOG_INTERVAL;

/// For messages that a client can cause at will.
#[derive(Default)]
pub struct Throttle {
    logged: Mutex<Option<Instant>>,
}

impl Throttle {
    /// True at most once a second.
    pub fn may_log(&self) -> bool {
        let mut logged = self.logged.lock();
        let is_due = logged.is_none_or(|at| at.elapsed() >= LOG_INTERVAL);
        if is_due {
            *logged = Some(Instant::now());
        }
        is_due
    }
}
