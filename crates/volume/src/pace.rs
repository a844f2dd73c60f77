//! A volume's rate limits. Each request is given the next free moment, so clients share a limit in the order they came.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::Settings;
use crate::limits::BURST;

#[derive(Default)]
pub struct Pace {
    operations: Meter,
    bytes: Meter,
}

#[derive(Default)]
struct Meter {
    per_second: Option<NonZeroU64>,
    free_from: Duration,
}

impl Pace {
    pub fn follow(&mut self, settings: &Settings) {
        for (meter, per_second) in [&mut self.operations, &mut self.bytes].into_iter().zip(settings.limits()) {
            if meter.per_second != per_second {
                *meter = Meter { per_second, free_from: Duration::ZERO };
            }
        }
    }

    pub fn is_limited(&self) -> bool {
        self.operations.per_second.or(self.bytes.per_second).is_some()
    }

    /// Books one request, and gives how long it must wait.
    pub fn book(&mut self, now: Duration, bytes: u64) -> Duration {
        self.operations.book(now, 1).max(self.bytes.book(now, bytes))
    }
}

impl Meter {
    fn book(&mut self, now: Duration, amount: u64) -> Duration {
        let Some(per_second) = self.per_second.filter(|_| amount > 0) else { return Duration::ZERO };
        let start = self.free_from.max(now.saturating_sub(BURST));
        self.free_from = start + Duration::from_secs_f64(amount as f64 / per_second.get() as f64);
        start.saturating_sub(now)
    }
}
