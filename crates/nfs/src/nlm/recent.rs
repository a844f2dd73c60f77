//! A map that forgets its oldest entries.

use std::collections::BTreeMap;

use crate::limits::LOCK_MEMORIES_MAX;

/// Keeps at least the last half of [`LOCK_MEMORIES_MAX`] entries.
pub struct Recent<T> {
    new: BTreeMap<u64, T>,
    old: BTreeMap<u64, T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { new: BTreeMap::new(), old: BTreeMap::new() }
    }
}

impl<T: Copy> Recent<T> {
    pub fn get(&self, key: u64) -> Option<T> {
        self.new.get(&key).or_else(|| self.old.get(&key)).copied()
    }

    pub fn insert(&mut self, key: u64, value: T) {
        if self.new.len() == LOCK_MEMORIES_MAX / 2 {
            self.old = std::mem::take(&mut self.new);
        }
        self.new.insert(key, value);
    }
}
