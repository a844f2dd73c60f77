//! A request's buffers. Each descriptor is read once, so a guest that changes it later changes nothing.

use std::ops::Range;

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use crate::error::{Broken, Closed};
use crate::limits::CHAIN_DESCRIPTORS_MAX;
use crate::memory::{Log, Memory};

pub const DESCRIPTOR_BYTES: usize = 16;

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

pub struct Descriptor {
    address: u64,
    bytes: usize,
    flags: u16,
    next: u16,
}

impl Descriptor {
    pub fn decode(bytes: [u8; DESCRIPTOR_BYTES]) -> Self {
        let mut bytes = &bytes[..];
        let (address, length) = (bytes.get_u64_le(), bytes.get_u32_le() as usize);
        Self { address, bytes: length, flags: bytes.get_u16_le(), next: bytes.get_u16_le() }
    }

    /// A descriptor of the indirect table that this one points to.
    fn entry(&self, number: u16, memory: &Memory) -> Result<Self, Broken> {
        let at = usize::from(number) * DESCRIPTOR_BYTES;
        if at >= self.bytes {
            return Err(Broken::Number);
        }
        self.address.checked_add(at as u64).and_then(|at| memory.read(at)).map(Self::decode).ok_or(Broken::Outside)
    }
}

/// The buffers of one direction, as one run of bytes: where a guest cuts them means nothing.
#[derive(Default)]
pub struct Buffers {
    /// Guest addresses and lengths.
    segments: SmallVec<[(u64, usize); 2]>,
    pub bytes: usize,
}

pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    /// Its last byte is the status, which is in memory.
    pub writable: Buffers,
    /// Whether all other bytes are too.
    pub is_in_memory: bool,
}

impl Chain {
    /// `direct` gives a descriptor of the ring's own table.
    pub fn walk(
        head: u16,
        direct: impl Fn(u16) -> Result<Descriptor, Broken>,
        memory: &Memory,
    ) -> Result<Self, Broken> {
        let mut chain = Self { head, readable: Buffers::default(), writable: Buffers::default(), is_in_memory: true };
        let (mut descriptor, mut table) = (direct(head)?, None);
        for _ in 0..CHAIN_DESCRIPTORS_MAX {
            if descriptor.flags & INDIRECT != 0 {
                let first = descriptor.entry(0, memory)?;
                let is_odd = !descriptor.bytes.is_multiple_of(DESCRIPTOR_BYTES);
                if is_odd || table.is_some() || descriptor.flags & NEXT != 0 || first.flags & INDIRECT != 0 {
                    return Err(Broken::Indirect);
                }
                table = Some(std::mem::replace(&mut descriptor, first));
            }
            chain.push(&descriptor, memory)?;
            if descriptor.flags & NEXT == 0 {
                let &(address, bytes) = chain.writable.segments.last().ok_or(Broken::NoStatus)?;
                let status = address.checked_add(bytes as u64 - 1).filter(|&status| memory.contains(status, 1));
                return status.map(|_| chain).ok_or(Broken::Outside);
            }
            descriptor = match &table {
                Some(table) => table.entry(descriptor.next, memory)?,
                None => direct(descriptor.next)?,
            };
        }
        Err(Broken::Endless)
    }

    fn push(&mut self, &Descriptor { address, bytes, flags, .. }: &Descriptor, memory: &Memory) -> Result<(), Broken> {
        let buffers = match flags & WRITE {
            0 if self.writable.bytes > 0 => return Err(Broken::Order),
            0 => &mut self.readable,
            _ => &mut self.writable,
        };
        if bytes > 0 {
            buffers.segments.push((address, bytes));
            buffers.bytes += bytes;
            self.is_in_memory &= memory.contains(address, bytes);
        }
        Ok(())
    }

    /// What its lists take of the node's memory, at most.
    pub fn list_bytes(&self) -> usize {
        (self.readable.segments.capacity() + self.writable.segments.capacity()) * size_of::<(u64, usize)>()
    }
}

impl Buffers {
    /// The guest addresses and lengths of a range of the run.
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (u64, usize)> {
        let mut end = 0;
        self.segments.iter().filter_map(move |&(address, bytes)| {
            let start = end;
            end += bytes;
            let (from, to) = (range.start.max(start), range.end.min(end));
            (from < to).then(|| (address.wrapping_add((from - start) as u64), to - from))
        })
    }

    /// `buffer` must have room for the range.
    pub fn copy_out(&self, memory: &Memory, range: Range<usize>, buffer: &mut impl BufMut) {
        for (address, bytes) in self.parts(range) {
            memory.visit(address, bytes, |mapping, at, bytes| mapping.append_to(at, bytes, buffer));
        }
    }

    pub fn copy_in(&self, memory: &Memory, start: usize, mut data: &[u8]) {
        for (address, bytes) in self.parts(start..start + data.len()) {
            memory.visit(address, bytes, |mapping, at, bytes| {
                mapping.write(at, &data[..bytes]);
                data.advance(bytes);
            });
        }
    }

    pub fn mark(&self, log: &Log, range: Range<usize>) -> Result<(), Closed> {
        self.parts(range).try_for_each(|(address, bytes)| log.mark(address, bytes))
    }
}
