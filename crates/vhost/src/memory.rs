//! A guest's memory as a table of regions, and the log in which a migration learns of the pages that we write.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::error::Closed;
use crate::limits::{GUEST_BYTES_MAX, REGIONS_MAX, REMOVAL_GRACE};
use crate::mapping::{Loss, Mapping};
use crate::wire::Region;

const LOG_PAGE_BYTES: u64 = 4096;

/// A request keeps the table that it began with, and so its regions stay mapped.
#[derive(Clone, Default)]
pub struct Memory {
    /// In the order of their guest addresses, without overlap.
    regions: Vec<(Region, Arc<Mapping>)>,
    /// Until then, a region that was removed may be about to return.
    pub unsettled_until: Option<Instant>,
    pub loss: Loss,
}

/// A place in a mapping.
pub struct Place {
    pub mapping: Arc<Mapping>,
    pub at: usize,
}

impl Memory {
    pub fn clear(&mut self) {
        self.regions.clear();
    }

    pub fn add(&mut self, region: Region, file: &OwnedFd) -> Result<(), Closed> {
        let total_bytes = self.regions.iter().fold(region.bytes, |sum, (other, _)| sum.saturating_add(other.bytes));
        if self.regions.len() == REGIONS_MAX || total_bytes > GUEST_BYTES_MAX {
            return Err(Closed::GuestTooLarge);
        }
        let end = region.guest_address.checked_add(region.bytes).filter(|_| region.bytes > 0).ok_or(Closed::Region)?;
        let index = self.first_ending_after(region.guest_address);
        if self.regions.get(index).is_some_and(|(next, _)| next.guest_address < end) {
            return Err(Closed::Region);
        }
        self.regions.insert(index, (region, Mapping::new(file, region.file_offset, region.bytes, &self.loss)?.into()));
        Ok(())
    }

    pub fn remove(&mut self, region: Region) -> Result<(), Closed> {
        let is_meant = |other: &Region| Region { file_offset: other.file_offset, ..region } == *other;
        self.regions.remove(self.regions.iter().position(|(other, _)| is_meant(other)).ok_or(Closed::Region)?);
        self.unsettled_until = Some(Instant::now() + REMOVAL_GRACE);
        Ok(())
    }

    /// Finds a part of a ring, which the front end names by its own address for it.
    pub fn place(&self, user_address: u64, bytes: usize) -> Option<Place> {
        self.regions.iter().find_map(|(region, mapping)| {
            let at = user_address.checked_sub(region.user_address)?;
            (at.checked_add(bytes as u64)? <= region.bytes && mapping.is_aligned(at as usize))
                .then(|| Place { mapping: mapping.clone(), at: at as usize })
        })
    }

    /// Calls `visit` with the offset and length of the range in each mapping. Says whether all of it is memory.
    #[inline]
    pub fn visit(&self, mut address: u64, mut bytes: usize, mut visit: impl FnMut(&Mapping, usize, usize)) -> bool {
        for (region, mapping) in &self.regions[self.first_ending_after(address)..] {
            let Some(at) = address.checked_sub(region.guest_address).filter(|_| bytes > 0) else { break };
            let part = bytes.min(mapping.bytes() - at as usize);
            visit(mapping, at as usize, part);
            (address, bytes) = (address + part as u64, bytes - part);
        }
        bytes == 0
    }

    pub fn contains(&self, address: u64, bytes: usize) -> bool {
        self.visit(address, bytes, |_, _, _| ())
    }

    pub fn read<const BYTES: usize>(&self, address: u64) -> Option<[u8; BYTES]> {
        let mut array = [0; BYTES];
        let mut room = &mut array[..];
        self.visit(address, BYTES, |mapping, at, bytes| mapping.append_to(at, bytes, &mut room)).then_some(array)
    }

    fn first_ending_after(&self, address: u64) -> usize {
        self.regions.partition_point(|(region, _)| region.guest_address + region.bytes <= address)
    }
}

/// One bit for each page of guest addresses. A page is marked after it is written, since the front end clears the bit
/// before it copies the page.
#[derive(Clone)]
pub struct Log(pub Arc<Mapping>);

impl Log {
    pub fn mark(&self, address: u64, bytes: usize) -> Result<(), Closed> {
        let Some(rest) = bytes.checked_sub(1) else { return Ok(()) };
        let (first, last) = (address / LOG_PAGE_BYTES, address.saturating_add(rest as u64) / LOG_PAGE_BYTES);
        if last / 8 >= self.0.bytes() as u64 {
            return Err(Closed::ShortLog);
        }
        (first..=last).for_each(|page| self.0.set_bits((page / 8) as usize, 1 << (page % 8)));
        Ok(())
    }
}
