//! The data cache: stretches of extents, in the buffers in which they were written or read.
//!
//! Stored bytes never change, so nothing here can be stale. A stretch that is being read is listed too, so that it is
//! read once. Eviction is by the clock algorithm.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::SetOnce;
use weft_disk::SECTOR_BYTES;
use weft_fabric::{Address, Sequence};

/// A stretch's place in the map and the queue, and the header of its buffer.
const STRETCH_OVERHEAD_BYTES: u64 = 320;
/// An unpacked frame is listed under its address with the offset's top bit set.
const UNPACKED: u128 = 1 << 31;

/// An address of one shard instance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(u128);

impl Place {
    pub fn new(instance: u32, address: Address) -> Self {
        Self(u128::from(instance) << 96 | u128::from(address.extent.0) << 32 | u128::from(address.offset))
    }

    fn plus(self, bytes: u32) -> Self {
        Self(self.0 + u128::from(bytes))
    }
}

#[derive(Clone)]
pub(crate) struct Held {
    pub bytes: Bytes,
    /// If not, each user must check its part.
    pub is_verified: bool,
}

/// `None` if the read failed or was given up.
type Arrival = Arc<SetOnce<Option<Held>>>;

pub(crate) enum Found {
    Held(Held),
    Coming(Coming),
}

pub(crate) struct Coming {
    arrival: Arrival,
    range: std::ops::Range<usize>,
}

impl Coming {
    pub async fn wait(self) -> Option<Held> {
        self.arrival.wait().await.as_ref().map(|held| held.slice(self.range))
    }
}

impl Held {
    fn slice(&self, range: std::ops::Range<usize>) -> Self {
        Self { bytes: self.bytes.slice(range), is_verified: self.is_verified }
    }
}

enum Content {
    Held(Held),
    Coming(Arrival),
}

struct Stretch {
    content: Content,
    /// How far it reaches in its extent.
    bytes: u32,
    weight: u32,
    /// Tells it from earlier ones at its place, which may still be in the queue.
    stamp: u32,
    was_used: AtomicBool,
}

#[derive(Default)]
pub(crate) struct DataCache(RwLock<Stretches>);

#[derive(Default)]
struct Stretches {
    /// None lies inside another, so the last that starts at or before a place reaches furthest.
    by_place: BTreeMap<Place, Stretch>,
    queue: VecDeque<(Place, u32)>,
    weight: u64,
    stamp: u32,
}

/// The right and duty to read a stretch that others may wait for.
pub(crate) struct Claim<'a> {
    cache: &'a DataCache,
    place: Place,
    stamp: Option<u32>,
    arrival: Arrival,
}

impl DataCache {
    pub fn find(&self, place: Place, bytes: u32) -> Option<Found> {
        let stretches = self.0.read();
        let (start, stretch) = stretches.covering(place, bytes)?;
        stretch.was_used.store(true, Ordering::Relaxed);
        let skipped = (place.0 - start.0) as usize;
        let range = skipped..skipped + bytes as usize;
        Some(match &stretch.content {
            Content::Held(held) => Found::Held(held.slice(range)),
            Content::Coming(arrival) => Found::Coming(Coming { arrival: arrival.clone(), range }),
        })
    }

    pub fn insert(&self, place: Place, bytes: Bytes) {
        let length = bytes.len() as u32;
        if length > 0 {
            let weight = sectors_pinned(bytes.as_ptr().addr(), length);
            self.0.write().insert(place, length, weight, Content::Held(Held { bytes, is_verified: true }));
        }
    }

    pub fn find_unpacked(&self, frame: Place) -> Option<Bytes> {
        let stretches = self.0.read();
        let stretch = stretches.by_place.get(&Place(frame.0 | UNPACKED))?;
        stretch.was_used.store(true, Ordering::Relaxed);
        if let Content::Held(held) = &stretch.content { Some(held.bytes.clone()) } else { None }
    }

    pub fn insert_unpacked(&self, frame: Place, bytes: Bytes) {
        self.0.write().insert(
            Place(frame.0 | UNPACKED),
            1,
            bytes.len() as u32,
            Content::Held(Held { bytes, is_verified: true }),
        );
    }

    pub fn claim(&self, place: Place, bytes: u32) -> Claim<'_> {
        let arrival = Arrival::default();
        let weight = sectors_pinned(place.0 as usize, bytes);
        let stamp = self.0.write().insert(place, bytes, weight, Content::Coming(arrival.clone()));
        Claim { cache: self, place, stamp, arrival }
    }

    /// Forgets a stretch that turned out to be wrong.
    pub fn reject(&self, place: Place, bytes: u32) {
        let mut stretches = self.0.write();
        if let Some((start, _)) = stretches.covering(place, bytes) {
            stretches.remove(start);
        }
    }

    /// Forgets the shard instance's extents from `first` to `last`.
    pub fn forget(&self, instance: u32, first: Sequence, last: Sequence) {
        let place = |extent, offset| Place::new(instance, Address { extent, offset });
        let _forgotten = self.0.write().remove_all(place(first, 0)..=place(last, u32::MAX), |_, _| true);
    }

    pub fn trim(&self, weight_max: u64) {
        let stretches = &mut *self.0.write();
        while stretches.weight > weight_max
            && let Some((place, stamp)) = stretches.queue.pop_front()
        {
            match stretches.by_place.get(&place).filter(|stretch| stretch.stamp == stamp) {
                Some(stretch) if stretch.was_used.swap(false, Ordering::Relaxed) => {
                    stretches.queue.push_back((place, stamp))
                }
                Some(_) => stretches.remove(place),
                None => {}
            }
        }
    }
}

fn sectors_pinned(start: usize, bytes: u32) -> u32 {
    (start % SECTOR_BYTES + bytes as usize).next_multiple_of(SECTOR_BYTES) as u32
}

impl Stretches {
    fn covering(&self, place: Place, bytes: u32) -> Option<(Place, &Stretch)> {
        let (&start, stretch) = self.by_place.range(..=place).next_back()?;
        (start.plus(stretch.bytes) >= place.plus(bytes)).then_some((start, stretch))
    }

    /// Gives the new stretch's stamp, unless another covers it.
    fn insert(&mut self, place: Place, bytes: u32, weight: u32, content: Content) -> Option<u32> {
        if self.covering(place, bytes).is_some() {
            return None;
        }
        let end = place.plus(bytes);
        self.remove_all(place..end, |start, stretch| start.plus(stretch.bytes) <= end);
        self.stamp = self.stamp.wrapping_add(1);
        self.weight += u64::from(weight) + STRETCH_OVERHEAD_BYTES;
        self.by_place
            .insert(place, Stretch { content, bytes, weight, stamp: self.stamp, was_used: AtomicBool::new(false) });
        if self.queue.len() > 2 * self.by_place.len() + 1024 {
            self.queue.retain(|(place, stamp)| self.by_place.get(place).is_some_and(|stretch| stretch.stamp == *stamp));
        }
        self.queue.push_back((place, self.stamp));
        Some(self.stamp)
    }

    fn remove(&mut self, place: Place) {
        if let Some(stretch) = self.by_place.remove(&place) {
            self.weight -= u64::from(stretch.weight) + STRETCH_OVERHEAD_BYTES;
        }
    }

    /// Gives the stretches, so that their memory can be freed after the lock.
    fn remove_all(
        &mut self,
        range: impl std::ops::RangeBounds<Place>,
        wanted: impl Fn(Place, &Stretch) -> bool,
    ) -> Vec<Stretch> {
        let removed = self.by_place.extract_if(range, |&start, stretch| wanted(start, stretch));
        let removed: Vec<_> = removed.map(|(_, stretch)| stretch).collect();
        self.weight -= removed.iter().map(|stretch| u64::from(stretch.weight) + STRETCH_OVERHEAD_BYTES).sum::<u64>();
        removed
    }
}

impl Claim<'_> {
    pub fn fulfil(self, held: Held) {
        let _ = self.arrival.set(Some(held));
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = self.arrival.set(None);
        let mut stretches = self.cache.0.write();
        if let Some(stretch) =
            stretches.by_place.get_mut(&self.place).filter(|stretch| Some(stretch.stamp) == self.stamp)
        {
            match self.arrival.get() {
                Some(Some(held)) => stretch.content = Content::Held(held.clone()),
                _ => stretches.remove(self.place),
            }
        }
    }
}
