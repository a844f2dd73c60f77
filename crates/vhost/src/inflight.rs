//! The record of requests in flight, in memory that the front end keeps while Weft restarts.
//!
//! It has the layout that the vhost-user specification suggests. Requests are recorded in the order of the available
//! ring, and struck off only after the guest can see their answers. So wherever the process dies, each request that was
//! taken is either answered or on record, and the next one in the ring is found by counting them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use crate::error::Closed;
use crate::limits::QUEUES_MAX;
use crate::mapping::{Loss, Mapping};
use crate::wire::Inflight;

const VERSION: u16 = 1;
/// Queues run on different cores, so they share no cache line.
const QUEUE_ALIGNMENT: usize = 64;

/// The offsets of a queue's fields, and then those of the entry for each descriptor.
const VERSION_AT: usize = 8;
const SIZE_AT: usize = 10;
const LAST_ANSWERED_AT: usize = 12;
const USED_AT: usize = 14;
const ENTRIES_AT: usize = 16;
const ENTRY_BYTES: usize = 16;
const IN_FLIGHT_AT: usize = 0;
const ANSWERED_BEFORE_AT: usize = 6;
const ORDER_AT: usize = 8;

/// The records of all queues.
pub struct Records {
    mapping: Arc<Mapping>,
    layout: Inflight,
}

pub struct Record {
    mapping: Arc<Mapping>,
    start: usize,
    size: u16,
    next_order: u64,
}

fn queue_bytes(layout: &Inflight) -> usize {
    (ENTRIES_AT + usize::from(layout.queue_size) * ENTRY_BYTES).next_multiple_of(QUEUE_ALIGNMENT)
}

fn total_bytes(layout: &Inflight) -> Result<u64, Closed> {
    let is_valid = (1..=QUEUES_MAX).contains(&layout.queues);
    is_valid.then(|| u64::from(layout.queues) * queue_bytes(layout) as u64).ok_or(Closed::NoSuchQueue)
}

impl Records {
    /// An empty file, which the front end will hand back.
    pub fn create(layout: Inflight) -> Result<(Inflight, OwnedFd), Closed> {
        let layout = Inflight { bytes: total_bytes(&layout)?, file_offset: 0, ..layout };
        let file = memfd_create("weft-inflight", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, layout.bytes)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((layout, file))
    }

    pub fn open(layout: Inflight, file: &OwnedFd, loss: &Loss) -> Result<Self, Closed> {
        let bytes = total_bytes(&layout)?;
        let mapping = Arc::new(Mapping::new(file, layout.file_offset, bytes, loss)?);
        if layout.bytes >= bytes && mapping.is_aligned(0) { Ok(Self { mapping, layout }) } else { Err(Closed::Record) }
    }

    /// The record of a ring whose used index is `used`, and the requests on it, oldest first.
    pub fn recover(&self, queue: u16, size: u16, used: u16) -> Result<(Record, Vec<u16>), Closed> {
        if queue >= self.layout.queues || size > self.layout.queue_size {
            return Err(Closed::RingSize);
        }
        let (mapping, start) = (self.mapping.clone(), usize::from(queue) * queue_bytes(&self.layout));
        match mapping.load(start + VERSION_AT) {
            0 => {
                mapping.store(start + SIZE_AT, self.layout.queue_size);
                mapping.store(start + USED_AT, used);
                mapping.store(start + VERSION_AT, VERSION);
            }
            VERSION if mapping.load(start + SIZE_AT) == self.layout.queue_size => {}
            _ => return Err(Closed::Record),
        }
        let mut record = Record { mapping, start, size, next_order: 0 };
        record.strike_off(used);
        let order = |head| u64::from_le_bytes(record.mapping.read(record.entry(head) + ORDER_AT));
        let is_in_flight = |&head: &u16| record.mapping.load(record.entry(head) + IN_FLIGHT_AT) != 0;
        let mut heads: Vec<_> = (0..size).filter(is_in_flight).collect();
        heads.sort_by_cached_key(|&head| order(head));
        record.next_order = heads.last().map_or(0, |&newest| order(newest).wrapping_add(1));
        Ok((record, heads))
    }
}

impl Record {
    pub fn take(&mut self, head: u16) {
        self.mapping.write(self.entry(head) + ORDER_AT, &self.next_order.to_le_bytes());
        self.mapping.store(self.entry(head) + IN_FLIGHT_AT, 1);
        self.next_order = self.next_order.wrapping_add(1);
    }

    /// Adds it to the list of the latest answers, before the guest can see it.
    pub fn answer(&self, head: u16) {
        self.mapping.store(self.entry(head) + ANSWERED_BEFORE_AT, self.mapping.load(self.start + LAST_ANSWERED_AT));
        self.mapping.store(self.start + LAST_ANSWERED_AT, head);
    }

    /// After the ring's used index has become `used`. If it is interrupted, it can be done again.
    pub fn strike_off(&self, used: u16) {
        let mut head = self.mapping.load(self.start + LAST_ANSWERED_AT);
        for _ in 0..used.wrapping_sub(self.mapping.load(self.start + USED_AT)).min(self.size) {
            self.mapping.store(self.entry(head) + IN_FLIGHT_AT, 0);
            head = self.mapping.load(self.entry(head) + ANSWERED_BEFORE_AT);
        }
        self.mapping.store(self.start + USED_AT, used);
    }

    /// The front end can write here too, so no number is trusted to be in range.
    fn entry(&self, head: u16) -> usize {
        self.start + ENTRIES_AT + usize::from(head & (self.size - 1)) * ENTRY_BYTES
    }
}
