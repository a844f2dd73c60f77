//! The results of recent changes, so that a request that is sent again does not run again.
//!
//! Each has a numbered slot in the index, written in the transaction of its change; this table mirrors those slots.
//! When it is full, the client that has most loses its oldest, so a busy client cannot push out a quiet one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::limits::{RETRIES_MAX, RETRY_LIFETIME};

/// The same for a request and its retries, across connections and restarts, and different for all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// A hash of who sent it.
    #[serde(with = "postcard::fixint::le")]
    pub client: u64,
    /// A hash of its number and arguments.
    #[serde(with = "postcard::fixint::le")]
    pub hash: u64,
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

struct Queued {
    hash: u64,
    slot: u32,
    expiry_seconds: u32,
}

#[derive(Default)]
pub(crate) struct Retries {
    results: HashMap<Request, u64>,
    /// By client, oldest first. None is empty.
    queues: BTreeMap<u64, VecDeque<Queued>>,
    /// Each queue's length and client.
    lengths: BTreeSet<(usize, u64)>,
    /// With the slots in use, these are all numbers from 0 up to some end.
    free_slots: Vec<u32>,
    next_order: u64,
}

impl Retries {
    /// From the stored items. Each starts a new lifetime.
    pub fn restore(mut items: Vec<(u64, Remembered)>, uptime: Duration) -> Self {
        let (mut retries, mut is_used) = (Self::default(), Vec::new());
        items.sort_unstable_by_key(|(_, item)| item.order);
        for (slot, item) in items {
            if slot < RETRIES_MAX as u64 && retries.result(item.request).is_none() {
                is_used.resize(is_used.len().max(slot as usize + 1), false);
                is_used[slot as usize] = true;
                retries.push(slot as u32, item, uptime);
            }
        }
        retries.free_slots.extend((0..is_used.len() as u32).rev().filter(|&slot| !is_used[slot as usize]));
        retries
    }

    pub fn result(&self, request: Request) -> Option<u64> {
        self.results.get(&request).copied()
    }

    /// For a request that has no result yet. Changes nothing unless `store` succeeds in writing the slot.
    pub fn remember(
        &mut self,
        request: Request,
        result: u64,
        uptime: Duration,
        store: impl FnOnce(u64, &Remembered) -> Result<()>,
    ) -> Result<()> {
        let victim = self.lengths.last().filter(|_| self.results.len() == RETRIES_MAX).map(|&(_, client)| client);
        let slot = match victim {
            Some(client) => self.queues[&client][0].slot,
            None => self.free_slots.last().copied().unwrap_or(self.results.len() as u32),
        };
        let item = Remembered { request, order: self.next_order, result };
        store(slot.into(), &item)?;
        match victim {
            Some(client) => self.pop(client),
            None => drop(self.free_slots.pop()),
        }
        self.push(slot, item, uptime);
        Ok(())
    }

    pub fn has_expired(&self, uptime: Duration) -> bool {
        self.queues.values().any(|queue| queue[0].has_expired(uptime))
    }

    /// Forgets up to `count_max` expired requests, and gives their slots in order.
    pub fn expire(&mut self, uptime: Duration, count_max: usize) -> Vec<u64> {
        let expired = self.queues.iter().flat_map(|(&client, queue)| {
            queue.iter().take_while(|queued| queued.has_expired(uptime)).map(move |queued| (queued.slot, client))
        });
        let mut expired: Vec<_> = expired.take(count_max).collect();
        expired.sort_unstable();
        for &(slot, client) in expired.iter().rev() {
            self.pop(client);
            self.free_slots.push(slot);
        }
        if self.results.is_empty() {
            *self = Self::default();
        }
        self.results.shrink_to(self.results.len() * 2);
        expired.into_iter().map(|(slot, _)| slot.into()).collect()
    }

    fn push(&mut self, slot: u32, Remembered { request, order, result }: Remembered, uptime: Duration) {
        let queue = self.queues.entry(request.client).or_default();
        self.lengths.remove(&(queue.len(), request.client));
        queue.push_back(Queued {
            hash: request.hash,
            slot,
            expiry_seconds: (uptime + RETRY_LIFETIME).as_secs() as u32,
        });
        self.lengths.insert((queue.len(), request.client));
        self.results.insert(request, result);
        self.next_order = order.wrapping_add(1);
    }

    fn pop(&mut self, client: u64) {
        let queue = self.queues.get_mut(&client).expect("the client has a queue");
        self.lengths.remove(&(queue.len(), client));
        let oldest = queue.pop_front().expect("no queue is empty");
        self.results.remove(&Request { client, hash: oldest.hash });
        if queue.is_empty() {
            self.queues.remove(&client);
            return;
        }
        self.lengths.insert((queue.len(), client));
        if queue.len() < queue.capacity() / 4 {
            queue.shrink_to(queue.len() * 2);
        }
    }
}

impl Queued {
    fn has_expired(&self, uptime: Duration) -> bool {
        u64::from(self.expiry_seconds) < uptime.as_secs()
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
            assert_eq!(self.0.results.len(), self.1.len());
        }

        fn restart(&mut self) {
            self.0 = Retries::restore(self.1.clone().into_iter().collect(), Duration::ZERO);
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
        assert_eq!(table.0.results.capacity() + table.0.free_slots.capacity(), 0);
    }

    #[test]
    fn a_request_that_was_not_stored_is_not_remembered() {
        let (mut retries, request) = (Retries::default(), Request { client: 1, hash: 2 });
        assert_eq!(retries.remember(request, 3, Duration::ZERO, |_, _| Err(Error::NoSpace)), Err(Error::NoSpace));
        assert_eq!(retries.result(request), None);
    }
}
