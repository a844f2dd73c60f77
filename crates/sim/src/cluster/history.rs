//! What clients were told about one register, and whether a single copy that changes in an instant could have said it.
//!
//! No value is written twice, which makes the test exact and quick (Gibbons and Korach, "Testing shared memories"):
//! a value's write and reads must follow one another without a break, so two values must not each come before the other.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

/// Moments are numbered in the order in which they are noted.
pub(super) struct History {
    moment: u64,
    values: BTreeMap<u64, Span>,
}

/// Of a value's write and reads.
struct Span {
    first_end: u64,
    last_start: u64,
}

impl History {
    /// The register holds 0.
    pub fn new() -> Self {
        Self { moment: 0, values: [(0, Span { first_end: 0, last_start: 0 })].into() }
    }

    pub fn now(&mut self) -> u64 {
        self.moment += 1;
        self.moment
    }

    /// Gives the value to write. Until [`History::end`], that may happen at any time or never.
    pub fn begin_write(&mut self) -> u64 {
        let now = self.now();
        self.values.insert(now, Span { first_end: u64::MAX, last_start: now });
        now
    }

    /// Notes the answer to a read or write of `value`, and fails if no order of events explains all answers so far.
    pub fn end(&mut self, started: u64, value: u64) -> Result<()> {
        let now = self.now();
        let Some(span) = self.values.get_mut(&value) else { bail!("not linearizable: {value} was never written") };
        (span.first_end, span.last_start) = (span.first_end.min(now), span.last_start.max(started));
        let Span { first_end, last_start } = *span;
        for (&other, span) in self.values.iter().filter(|(other, _)| **other != value) {
            let is_crossed = first_end < span.last_start && span.first_end < last_start;
            ensure!(!is_crossed, "not linearizable: the register held {value} both before and after {other}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(history: &mut History, value: u64) -> bool {
        let started = history.now();
        history.end(started, value).is_ok()
    }

    #[test]
    fn a_read_that_starts_after_a_write_has_ended_must_see_it() {
        let mut history = History::new();
        let (early, value) = (history.now(), history.begin_write());
        history.end(value, value).unwrap();
        assert!(history.end(early, 0).is_ok() && read(&mut history, value));
        assert!(!read(&mut history, 0));
    }

    #[test]
    fn unanswered_writes_happen_at_any_time_but_once() {
        let mut history = History::new();
        let (first, second) = (history.begin_write(), history.begin_write());
        assert!([0, second, second, first].into_iter().all(|value| read(&mut history, value)));
        assert!(!read(&mut history, second));
    }

    #[test]
    fn a_value_that_nobody_wrote_is_noticed() {
        assert!(!read(&mut History::new(), 7));
    }
}
