//! What a disk holds, and what a power loss may make of it: no more is kept than [`weft_disk::Disk`] promises.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use weft_disk::{Buffer, SECTOR_BYTES};

use crate::SimWorld;

const SECTOR: u64 = SECTOR_BYTES as u64;
/// The unit that hardware writes whole.
const GRAIN_BYTES: usize = 512;
const ZEROS: Bytes = Bytes::from_static(&[0; SECTOR_BYTES]);

/// The values that something may have after a power loss, each with the number of the change that gave it. The first
/// is durable, and the last is what reads see.
struct Versions<T>(Vec<(u64, T)>);

impl<T: Clone> Versions<T> {
    fn durable(value: T) -> Self {
        Self(vec![(0, value)])
    }

    fn newest(&self) -> &T {
        &self.0[self.0.len() - 1].1
    }

    fn flush(&mut self, change: u64) {
        self.0.drain(..self.0.partition_point(|&(made_by, _)| made_by <= change).saturating_sub(1));
    }

    fn survivor(&self, loss: Loss, world: &SimWorld) -> T {
        match loss.strikes(world) {
            true => self.0[world.within(0..(self.0.len() as u64 - 1).max(1)) as usize].1.clone(),
            false => self.newest().clone(),
        }
    }
}

/// How many in a thousand unflushed changes are lost. Losing very few is what finds missing checks.
#[derive(Clone, Copy)]
struct Loss(u64);

impl Loss {
    fn choose(world: &SimWorld) -> Self {
        Self(world.pick(&[0, 10, 100, 500, 1000, 1000]))
    }

    fn strikes(self, world: &SimWorld) -> bool {
        world.within(0..1000) < self.0
    }
}

pub(crate) struct Contents {
    /// Sectors that were never written are absent.
    sectors: BTreeMap<u64, Versions<Bytes>>,
    unflushed: BTreeSet<u64>,
    length: Versions<u64>,
    pub last_change: u64,
}

pub(crate) type SharedContents = Arc<Mutex<Contents>>;

impl Default for Contents {
    fn default() -> Self {
        Self { sectors: BTreeMap::new(), unflushed: BTreeSet::new(), length: Versions::durable(0), last_change: 0 }
    }
}

impl Contents {
    pub fn length(&self) -> u64 {
        *self.length.newest()
    }

    pub fn read(&self, offset: u64, bytes: usize) -> Bytes {
        let mut buffer = Buffer::with_capacity(bytes);
        for sector in offset / SECTOR..self.length().min(offset + bytes as u64) / SECTOR {
            buffer.put_slice(self.sectors.get(&sector).map_or(&[0; SECTOR_BYTES], |versions| versions.newest()));
        }
        buffer.freeze()
    }

    pub fn write(&mut self, offset: u64, sectors: &[Bytes]) {
        self.last_change += 1;
        for (sector, bytes) in (offset / SECTOR..).zip(sectors) {
            self.set(sector, bytes.clone());
        }
        let end = offset + sectors.len() as u64 * SECTOR;
        if end > self.length() {
            self.length.0.push((self.last_change, end));
        }
    }

    fn set(&mut self, sector: u64, bytes: Bytes) {
        self.sectors.entry(sector).or_insert_with(|| Versions::durable(ZEROS)).0.push((self.last_change, bytes));
        self.unflushed.insert(sector);
    }

    pub fn resize(&mut self, bytes: u64) {
        assert!(bytes.is_multiple_of(SECTOR));
        self.last_change += 1;
        self.length.0.push((self.last_change, bytes));
        for sector in self.sectors.range(bytes / SECTOR..).map(|(&sector, _)| sector).collect::<Vec<_>>() {
            self.set(sector, ZEROS);
        }
    }

    /// Makes one range durable as `change` left it, with as much of the length as reading it needs.
    pub fn flush_range(&mut self, offset: u64, end: u64, change: u64) {
        self.sectors.range_mut(offset / SECTOR..end / SECTOR).for_each(|(_, versions)| versions.flush(change));
        for (_, length) in self.length.0.iter_mut().filter(|(made_by, _)| *made_by < change) {
            *length = end.max(*length);
        }
    }

    pub fn flush(&mut self, change: u64) {
        self.length.flush(change);
        self.unflushed.retain(|sector| {
            let versions = self.sectors.get_mut(sector).expect("it was written");
            versions.flush(change);
            versions.0.len() > 1
        });
    }

    fn lose_power(&mut self, world: &SimWorld) {
        let (loss, tears) = (Loss::choose(world), world.one_in(2));
        for sector in std::mem::take(&mut self.unflushed) {
            let versions = self.sectors.get_mut(&sector).expect("it was written");
            let grain = |start| versions.survivor(loss, world).slice(start..start + GRAIN_BYTES);
            let torn = || (0..SECTOR_BYTES).step_by(GRAIN_BYTES).map(grain).collect::<Vec<_>>().concat().into();
            *versions = Versions::durable(if tears { torn() } else { versions.survivor(loss, world) });
        }
        self.length = Versions::durable(self.length.survivor(loss, world));
        self.sectors.split_off(&(self.length() / SECTOR));
    }
}

/// A file's new name, or its removal.
type Naming = (SharedContents, Option<String>);

#[derive(Default)]
pub(crate) struct Medium {
    pub files: BTreeMap<String, SharedContents>,
    durable_files: BTreeMap<String, SharedContents>,
    unflushed: BTreeMap<u64, Naming>,
    pub last_change: u64,
}

fn apply(files: &mut BTreeMap<String, SharedContents>, (file, name): Naming) {
    files.retain(|_, other| !Arc::ptr_eq(other, &file));
    files.extend(name.map(|name| (name, file)));
}

impl Medium {
    pub fn used_bytes(&self) -> u64 {
        self.files.values().map(|file| file.lock().length()).sum()
    }

    pub fn name(&mut self, file: SharedContents, name: Option<String>) {
        apply(&mut self.files, (file.clone(), name.clone()));
        self.last_change += 1;
        self.unflushed.insert(self.last_change, (file, name));
    }

    pub fn flush(&mut self, change: u64) {
        for (_, naming) in self.unflushed.extract_if(..=change, |_, _| true) {
            apply(&mut self.durable_files, naming);
        }
    }

    pub fn lose_power(&mut self, world: &SimWorld) {
        let loss = Loss::choose(world);
        self.unflushed.retain(|_, _| !loss.strikes(world));
        self.flush(u64::MAX);
        self.files = self.durable_files.clone();
        self.files.values().for_each(|file| file.lock().lose_power(world));
    }

    /// Flips a bit of a sector that holds something, half the time near its start, where headers are.
    pub fn flip_bit(&self, world: &SimWorld, is_exposed: impl Fn(&str) -> bool) {
        let mut written = Vec::new();
        for (_, file) in self.files.iter().filter(|(name, _)| is_exposed(name)) {
            let sectors = &file.lock().sectors;
            let mut used: Vec<_> = sectors.keys().copied().collect();
            used.retain(|sector| *sectors[sector].newest() != ZEROS);
            written.extend((!used.is_empty()).then_some((file, used)));
        }
        let (file, used) = world.pick(&written);
        let bit = world.within(0..8 * world.pick(&[64, SECTOR])) as usize;
        for (_, version) in &mut file.lock().sectors.get_mut(&world.pick(&used)).expect("it was written").0 {
            let mut bytes = version.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            *version = bytes.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a file of two sectors holds after each of many power losses, one byte per grain.
    fn outcomes(prepare: impl Fn(&mut Contents)) -> BTreeSet<Vec<u8>> {
        let outcome = |seed| {
            let mut file = Contents::default();
            file.write(0, &[vec![1; SECTOR_BYTES].into(), vec![1; SECTOR_BYTES].into()]);
            file.flush(file.last_change);
            file.write(0, &[vec![2; SECTOR_BYTES].into(), vec![2; SECTOR_BYTES].into()]);
            prepare(&mut file);
            file.lose_power(&SimWorld::new(seed));
            file.read(0, 2 * SECTOR_BYTES).iter().step_by(GRAIN_BYTES).copied().collect()
        };
        (0..500).map(outcome).collect()
    }

    #[test]
    fn an_unflushed_write_may_be_kept_dropped_torn_or_reordered() {
        let outcomes = outcomes(|_| ());
        assert!(outcomes.contains(&vec![1; 16]) && outcomes.contains(&vec![2; 16]));
        assert!(outcomes.contains(&[[1; 8], [2; 8]].concat()));
        assert!(outcomes.iter().any(|grains| grains[0] != grains[1]));
    }

    #[test]
    fn a_flush_keeps_what_it_covers_and_no_more() {
        assert_eq!(outcomes(|file| file.flush(file.last_change)), [vec![2; 16]].into());
        let partly = outcomes(|file| file.flush_range(0, SECTOR, file.last_change));
        assert!(partly.iter().all(|grains| grains[..8] == [2; 8]) && partly.iter().any(|grains| grains[8] == 1));
    }
}
