//! One split virtqueue, from the device's side: taking requests, showing answers, and when to wake whom.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::chain::{DESCRIPTOR_BYTES, Descriptor};
use crate::error::{Broken, Closed};
use crate::inflight::{Record, Records};
use crate::memory::{Log, Memory, Place};
use crate::wire::Addresses;

/// The available and the used ring each have flags, an index, their entries, and then the other side's event index.
const FLAGS_AT: usize = 0;
const INDEX_AT: usize = 2;
const ENTRIES_AT: usize = 4;
const EVENT_BYTES: usize = 2;
const AVAILABLE_ENTRY_BYTES: usize = 2;
const USED_ENTRY_BYTES: usize = 8;
/// The only flag of both: its writer does not want to be woken.
const QUIET: u16 = 1;

/// What the front end says of a ring before it starts.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// A power of two, or zero until it is set.
    pub size: u16,
    pub addresses: Addresses,
    /// The index of the next request in the available ring.
    pub base: u16,
}

struct Parts {
    descriptors: Place,
    available: Place,
    used: Place,
}

pub struct Ring {
    layout: Layout,
    parts: Parts,
    has_event_index: bool,
    /// With the guest address of the used ring.
    log: Option<(Log, u64)>,
    record: Option<Record>,
    /// Requests that an earlier connection took and did not answer. They come first.
    resumed: VecDeque<u16>,
    /// Requests that were taken and are not in the used ring, oldest first, with the written bytes of finished ones.
    taken: VecDeque<(u16, Option<u32>)>,
    keeps_order: bool,
    next_available: u16,
    /// The guest's index when it was last read.
    available: u16,
    next_used: u16,
    /// The used index that the guest can see.
    shown: u16,
}

impl Layout {
    /// The offset of the event index, in a ring with such entries.
    fn event_at(&self, entry_bytes: usize) -> usize {
        ENTRIES_AT + usize::from(self.size) * entry_bytes
    }

    fn entry_at(&self, index: u16, entry_bytes: usize) -> usize {
        ENTRIES_AT + usize::from(index & (self.size - 1)) * entry_bytes
    }

    fn find(&self, memory: &Memory) -> Option<Parts> {
        let ring = |address, entry_bytes| memory.place(address, self.event_at(entry_bytes) + EVENT_BYTES);
        Some(Parts {
            descriptors: memory.place(self.addresses.descriptors, usize::from(self.size) * DESCRIPTOR_BYTES)?,
            available: ring(self.addresses.available, AVAILABLE_ENTRY_BYTES)?,
            used: ring(self.addresses.used, USED_ENTRY_BYTES)?,
        })
    }
}

impl Place {
    fn load(&self, at: usize) -> u16 {
        self.mapping.load(self.at + at)
    }
}

impl Ring {
    pub fn open(
        queue: u16,
        layout: Layout,
        memory: &Memory,
        records: Option<&Records>,
        has_event_index: bool,
    ) -> Result<Self, Closed> {
        if layout.size == 0 {
            return Err(Closed::RingSize);
        }
        let parts = layout.find(memory).ok_or(Closed::RingAddress)?;
        let used = parts.used.load(INDEX_AT);
        let (record, resumed) = records.map(|records| records.recover(queue, layout.size, used)).transpose()?.unzip();
        let resumed = VecDeque::from(resumed.unwrap_or_default());
        // A front end that has lost its back end can only guess the base.
        let next = if record.is_none() { layout.base } else { used.wrapping_add(resumed.len() as u16) };
        let (next_available, available, next_used, shown) = (next, next, used, used);
        Ok(Self {
            layout,
            parts,
            has_event_index,
            log: None,
            record,
            resumed,
            taken: VecDeque::new(),
            keeps_order: false,
            next_available,
            available,
            next_used,
            shown,
        })
    }

    /// While the ring's region is missing, as in the middle of a change, the old mapping serves.
    pub fn follow(&mut self, memory: &Memory, log: Option<(Log, u64)>) -> Result<(), Closed> {
        if let Some(parts) = self.layout.find(memory) {
            self.parts = parts;
        }
        self.log = log;
        // An earlier process may have died between a write and its mark.
        self.mark(0, self.layout.event_at(USED_ENTRY_BYTES) + EVENT_BYTES)
    }

    /// For a migration. If this process dies, the destination gets the used index as its base, and no record. That is
    /// exact only while no answer has overtaken another. What was overtaken earlier is the first to be answered.
    pub fn keep_order(&mut self, keeps_order: bool) -> Result<(), Closed> {
        self.keeps_order = keeps_order;
        if keeps_order {
            return Ok(());
        }
        (0..self.taken.len()).rev().try_for_each(|index| self.publish(index).map(drop))
    }

    pub fn unanswered(&self) -> usize {
        self.taken.len()
    }

    pub fn base(&self) -> u16 {
        self.next_available
    }

    pub fn has_resumed(&self) -> bool {
        !self.resumed.is_empty()
    }

    pub fn descriptor(&self, number: u16) -> Result<Descriptor, Broken> {
        let Place { mapping, at } = &self.parts.descriptors;
        let read = || Descriptor::decode(mapping.read(at + usize::from(number) * DESCRIPTOR_BYTES));
        (number < self.layout.size).then(read).ok_or(Broken::Number)
    }

    /// The first descriptor of the next request, which stays the next until [`Self::take`].
    pub fn peek(&mut self) -> Result<Option<u16>, Broken> {
        if let Some(&head) = self.resumed.front() {
            return Ok(Some(head));
        } else if self.available == self.next_available {
            self.available = self.parts.available.load(INDEX_AT);
        }
        match self.available.wrapping_sub(self.next_available) {
            0 => Ok(None),
            count if count > self.layout.size => Err(Broken::Overrun),
            _ => Ok(Some(self.parts.available.load(self.layout.entry_at(self.next_available, AVAILABLE_ENTRY_BYTES)))),
        }
    }

    pub fn take(&mut self, head: u16) {
        self.taken.push_back((head, None));
        if self.resumed.pop_front().is_none() {
            self.record.iter_mut().for_each(|record| record.take(head));
            self.next_available = self.next_available.wrapping_add(1);
        }
    }

    /// The guest sees it after [`Self::show`], unless it waits for an older request.
    pub fn answer(&mut self, head: u16, written_bytes: u32) -> Result<(), Closed> {
        let index =
            self.taken.iter().rposition(|&taken| taken == (head, None)).expect("only what was taken is answered");
        self.taken[index].1 = Some(written_bytes);
        if !self.keeps_order {
            return self.publish(index).map(drop);
        }
        while self.publish(0)? {}
        Ok(())
    }

    /// Moves a request to the used ring if it is finished, and says whether it was.
    fn publish(&mut self, index: usize) -> Result<bool, Closed> {
        let Some(&(head, Some(written_bytes))) = self.taken.get(index) else { return Ok(false) };
        self.taken.remove(index);
        let (used, at) = (&self.parts.used, self.layout.entry_at(self.next_used, USED_ENTRY_BYTES));
        used.mapping.write(used.at + at, &(u64::from(written_bytes) << 32 | u64::from(head)).to_le_bytes());
        self.record.iter().for_each(|record| record.answer(head));
        self.next_used = self.next_used.wrapping_add(1);
        self.mark(at, USED_ENTRY_BYTES).map(|()| true)
    }

    pub fn unshown(&self) -> u16 {
        self.next_used.wrapping_sub(self.shown)
    }

    /// Says whether the guest wants an interrupt for these answers.
    pub fn show(&mut self) -> Result<bool, Closed> {
        let count = self.unshown();
        if count == 0 {
            return Ok(false);
        }
        self.store(INDEX_AT, self.next_used)?;
        self.record.iter().for_each(|record| record.strike_off(self.next_used));
        let before = std::mem::replace(&mut self.shown, self.next_used);
        // The guest says what it waits for and then looks at the index. One of the two sides sees the other's write.
        fence(SeqCst);
        Ok(match self.has_event_index {
            true => self.parts.available.load(self.layout.event_at(AVAILABLE_ENTRY_BYTES)).wrapping_sub(before) < count,
            false => self.parts.available.load(FLAGS_AT) & QUIET == 0,
        })
    }

    /// A request that came just before this brings no kick, so the ring must be looked at once more.
    pub fn ask_for_kick(&self) -> Result<(), Closed> {
        match self.has_event_index {
            true => self.store(self.layout.event_at(USED_ENTRY_BYTES), self.next_available)?,
            false => self.store(FLAGS_AT, 0)?,
        }
        fence(SeqCst);
        Ok(())
    }

    /// An event index asks for one kick only, so it needs no change.
    pub fn decline_kicks(&self) -> Result<(), Closed> {
        if self.has_event_index { Ok(()) } else { self.store(FLAGS_AT, QUIET) }
    }

    fn store(&self, at: usize, value: u16) -> Result<(), Closed> {
        self.parts.used.mapping.store(self.parts.used.at + at, value);
        self.mark(at, size_of::<u16>())
    }

    fn mark(&self, at: usize, bytes: usize) -> Result<(), Closed> {
        self.log.as_ref().map_or(Ok(()), |(log, address)| log.mark(address.saturating_add(at as u64), bytes))
    }
}
