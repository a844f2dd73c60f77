//! Entries in memory that do not overlap.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::entry::Entry;
use crate::key::Span;

#[derive(Default)]
pub(crate) struct Overlay {
    /// By the end of their span, so that one search finds the entry at or after a key.
    entries: BTreeMap<u128, Entry>,
    memory_bytes: u64,
}

impl Overlay {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The entry that covers `key`, or else the next one.
    pub fn at_or_after(&self, key: u128) -> Option<&Entry> {
        self.entries.range((Bound::Excluded(key), Bound::Unbounded)).next().map(|(_, entry)| entry)
    }

    pub fn insert(&mut self, entry: Entry) {
        let span = entry.span;
        self.memory_bytes += entry.memory_bytes();
        while let Some((&end, old)) = self.entries.range_mut((Bound::Excluded(span.start), Bound::Unbounded)).next()
            && old.span.start < span.end
        {
            self.memory_bytes -= old.memory_bytes();
            if old.span == span {
                *old = entry;
                return;
            }
            let old = self.entries.remove(&end).expect("it was just found");
            for rest in [Span::ALL.until(span.start), Span::ALL.from(span.end)] {
                if !old.span.and(rest).is_empty() {
                    let rest = old.clipped(rest);
                    self.memory_bytes += rest.memory_bytes();
                    self.entries.insert(rest.span.end, rest);
                }
            }
        }
        self.entries.insert(span.end, entry);
    }
}
