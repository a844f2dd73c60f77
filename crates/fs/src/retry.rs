//! The results of recent changes, so that a request that is sent again does not run again.
//!
//! Each has a numbered slot in the index, written in the transaction of its change; this table mirrors those slots.
//! When it is full, the client that has most loses its oldest, so a busy client cannot push out a quiet one.
//! A client's writes count as a client of their own, since they come far faster than its other changes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::limits::{RETRIES_MAX, RETRIES_MIN, RETRY_LIFETIME};

/// The same for a request and its retries, across connections and restarts, and different for all others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// A hash of who sent it.
    #[serde(with = "postcard::fixint::le")]
    pub client: u64,
    /// A hash of its number and arguments.
    #[serde(with = "postcard::fixint::le")]
    pub hash: u64,
}

impl Request {
    /// For a write, whose `hash` need not cover its payload.
    pub(crate) fn of_write(self, fingerprint: u64) -> Self {
        Self { client: !self.client, hash: self.hash ^ fingerprint }
    }
}

/// What the tables of a node's shares may hold together.
pub struct RetryMemory {
    slots: AtomicUsize,
    slots_max: usize,
}

impl RetryMemory {
    pub fn new(bytes: u64) -> Self {
        /// With its places in the hash table and in a queue.
        const SLOT_BYTES: usize = size_of::<Slot>() + 16;
        Self { slots: AtomicUsize::new(0), slots_max: bytes as usize / SLOT_BYTES }
    }
}

impl Default for RetryMemory {
    fn default() -> Self {
        Self::new(u64::MAX)
    }
}

/// The item in a slot.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Remembered {
    request: Request,
    /// Slots are reused, so only this tells which is older.
    order: u64,
    /// An inode number or a count of bytes.
    result: u64,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    request: Request,
    result: u64,
    /// In uptime. 0 in a free slot.
    expiry_seconds: u64,
}

#[derive(Default)]
pub(crate) struct Retries {
    slots: Vec<Slot>,
    /// Highest first, so that the end of `slots` falls out of use when there is little to remember.
    free: Vec<u32>,
    /// The slots in use, by request. It holds only their numbers, so that it stays in the processor's cache.
    used: HashTable<u32>,
    hasher: RandomState,
    /// Each client's slots, oldest first. None is empty.
    queues: BTreeMap<u64, VecDeque<u32>>,
    /// Each queue's length and client.
    lengths: BTreeSet<(usize, u64)>,
    next_order: u64,
    memory: Arc<RetryMemory>,
}

impl Drop for Retries {
    fn drop(&mut self) {
        self.memory.slots.fetch_sub(self.used.len(), Relaxed);
    }
}

impl Retries {
    /// From the stored items. Each starts a new lifetime.
    pub fn restore(mut items: Vec<(u64, Remembered)>, uptime: Duration, memory: Arc<RetryMemory>) -> Self {
        let mut retries = Self::default();
        retries.memory = memory;
        items.sort_unstable_by_key(|(_, item)| item.order);
        for (slot, item) in items {
            if slot < RETRIES_MAX as u64 && retries.result(item.request).is_none() {
                retries.push(slot as u32, item, uptime);
                retries.memory.slots.fetch_add(1, Relaxed);
            }
        }
        retries.collect_free();
        retries
    }

    pub fn result(&self, request: Request) -> Option<u64> {
        let slot =
            self.used.find(self.hasher.hash_one(request), |&slot| self.slots[slot as usize].request == request)?;
        Some(self.slots[*slot as usize].result)
    }

    /// For a request that has no result yet. Changes nothing unless `store` succeeds in writing the slot.
    pub fn remember(
        &mut self,
        request: Request,
        result: u64,
        uptime: Duration,
        store: impl FnOnce(u64, &Remembered) -> Result<()>,
    ) -> Result<()> {
        let has_memory = self.memory.slots.load(Relaxed) < self.memory.slots_max;
        let is_full = self.used.len() >= if has_memory { RETRIES_MAX } else { RETRIES_MIN };
        let victim = self.lengths.last().filter(|_| is_full).map(|&(_, client)| client);
        let slot = match victim {
            Some(client) => self.queues[&client][0],
            None => self.free.last().copied().unwrap_or(self.slots.len() as u32),
        };
        let item = Remembered { request, order: self.next_order, result };
        store(slot.into(), &item)?;
        match victim {
            Some(client) => self.pop(client),
            None => {
                self.free.pop();
                self.memory.slots.fetch_add(1, Relaxed);
            }
        }
        self.push(slot, item, uptime);
        Ok(())
    }

    /// Slots and their clients, each client's oldest first.
    fn expired(&self, uptime: Duration) -> impl Iterator<Item = (u32, u64)> {
        let has_expired = move |slot: &&u32| self.slots[**slot as usize].expiry_seconds < uptime.as_secs();
        self.queues
            .iter()
            .flat_map(move |(&client, queue)| queue.iter().take_while(has_expired).map(move |&slot| (slot, client)))
    }

    pub fn has_expired(&self, uptime: Duration) -> bool {
        self.expired(uptime).next().is_some()
    }

    /// Forgets up to `count_max` expired requests, and gives their slots in order.
    pub fn expire(&mut self, uptime: Duration, count_max: usize) -> Vec<u64> {
        let mut expired: Vec<_> = self.expired(uptime).take(count_max).collect();
        expired.sort_unstable();
        expired.iter().for_each(|&(_, client)| self.pop(client));
        self.memory.slots.fetch_sub(expired.len(), Relaxed);
        self.collect_free();
        expired.into_iter().map(|(slot, _)| slot.into()).collect()
    }

    /// Also gives back the memory that is not needed.
    fn collect_free(&mut self) {
        let Self { slots, free, used, hasher, queues, .. } = self;
        slots.truncate(slots.iter().rposition(Slot::is_used).map_or(0, |last| last + 1));
        *free = (0..slots.len() as u32).rev().filter(|&slot| !slots[slot as usize].is_used()).collect();
        slots.shrink_to(2 * slots.len());
        used.shrink_to(2 * used.len(), |&slot| hasher.hash_one(slots[slot as usize].request));
        queues.values_mut().for_each(|queue| queue.shrink_to(2 * queue.len()));
    }

    fn push(&mut self, slot: u32, Remembered { request, order, result }: Remembered, uptime: Duration) {
        self.slots.resize(self.slots.len().max(slot as usize + 1), Slot::default());
        self.slots[slot as usize] = Slot { request, result, expiry_seconds: (uptime + RETRY_LIFETIME).as_secs() };
        let hash = |&slot: &u32| self.hasher.hash_one(self.slots[slot as usize].request);
        self.used.insert_unique(hash(&slot), slot, hash);
        let queue = self.queues.entry(request.client).or_default();
        self.lengths.remove(&(queue.len(), request.client));
        queue.push_back(slot);
        self.lengths.insert((queue.len(), request.client));
        self.next_order = order.wrapping_add(1);
    }

    fn pop(&mut self, client: u64) {
        let queue = self.queues.get_mut(&client).expect("the client has a queue");
        self.lengths.remove(&(queue.len(), client));
        let oldest = queue.pop_front().expect("no queue is empty");
        if queue.is_empty() {
            self.queues.remove(&client);
        } else {
            self.lengths.insert((queue.len(), client));
        }
        let hash = self.hasher.hash_one(std::mem::take(&mut self.slots[oldest as usize]).request);
        self.used.find_entry(hash, |&slot| slot == oldest).expect("a queued slot is in use").remove();
    }
}

impl Slot {
    fn is_used(&self) -> bool {
        self.expiry_seconds != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    /// A table with the index that it mirrors.
    #[derive(Default)]
    struct Mirrored(Retries, BTreeMap<u64, Remembered>);

    impl Mirrored {
        fn remember(&mut self, client: u64, hashes: std::ops::Range<u64>, uptime: Duration) {
            for hash in hashes {
                let store = |slot, item: &Remembered| {
                    self.1.insert(slot, *item);
                    Ok(())
                };
                self.0.remember(Request { client, hash }, hash, uptime, store).unwrap();
            }
            assert_eq!(self.0.used.len(), self.1.len());
        }

        fn restart(&mut self) {
            self.0 = Retries::restore(self.1.clone().into_iter().collect(), Duration::ZERO, self.0.memory.clone());
        }

        fn knows(&self, client: u64, hash: u64) -> bool {
            self.0.result(Request { client, hash }) == Some(hash)
        }
    }

    #[test]
    fn a_busy_client_pushes_out_only_its_own_oldest_also_after_a_restart() {
        let (mut table, full) = (Mirrored::default(), RETRIES_MAX as u64);
        table.remember(1, 0..10, Duration::ZERO);
        table.remember(2, 0..full + 100, Duration::ZERO);
        table.restart();
        table.remember(3, 0..5, Duration::ZERO);
        assert!(table.knows(1, 0) && table.knows(3, 0) && table.knows(2, 115) && !table.knows(2, 114));
        assert_eq!(table.1.len(), RETRIES_MAX);
    }

    #[test]
    fn writes_push_out_only_writes() {
        let mut table = Mirrored::default();
        table.remember(1, 0..10, Duration::ZERO);
        table.remember(Request { client: 1, hash: 0 }.of_write(0).client, 0..2 * RETRIES_MAX as u64, Duration::ZERO);
        assert!(table.knows(1, 0));
    }

    #[test]
    fn tables_share_their_memory_down_to_a_minimum_and_give_it_back() {
        let memory = Arc::new(RetryMemory { slots: AtomicUsize::new(0), slots_max: 10_000 });
        let filled = || {
            let mut table = Mirrored(Retries::restore(Vec::new(), Duration::ZERO, memory.clone()), BTreeMap::new());
            table.remember(1, 0..20_000, Duration::ZERO);
            table.restart();
            table
        };
        let (first, mut second) = (filled(), filled());
        assert_eq!([first.1.len(), second.1.len()], [10_000, RETRIES_MIN]);
        drop(first);
        second.0.expire(RETRY_LIFETIME * 2, RETRIES_MAX);
        assert_eq!(filled().1.len(), 10_000);
    }

    #[test]
    fn expired_slots_are_used_again_and_memory_is_returned() {
        let mut table = Mirrored::default();
        table.remember(1, 0..100, Duration::ZERO);
        table.remember(2, 0..100, RETRY_LIFETIME);
        assert!(!table.0.has_expired(RETRY_LIFETIME));
        for slot in table.0.expire(RETRY_LIFETIME * 2, 1000) {
            table.1.remove(&slot);
        }
        assert!(!table.knows(1, 99) && table.knows(2, 0));
        table.remember(3, 0..50, RETRY_LIFETIME * 2);
        table.restart();
        table.remember(4, 0..51, Duration::ZERO);
        assert!(table.1.keys().copied().eq(0..201));
        table.0.expire(RETRY_LIFETIME * 2, 1000);
        assert_eq!(table.0.used.capacity() + table.0.slots.capacity() + table.0.free.capacity(), 0);
    }

    #[test]
    fn a_request_that_was_not_stored_is_not_remembered() {
        let (mut retries, request) = (Retries::default(), Request { client: 1, hash: 2 });
        assert_eq!(retries.remember(request, 3, Duration::ZERO, |_, _| Err(Error::NoSpace)), Err(Error::NoSpace));
        assert_eq!(retries.result(request), None);
    }
}
