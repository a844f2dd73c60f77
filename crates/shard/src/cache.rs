//! The data cache: stretches of bytes, in the buffers in which they were written or read.
//!
//! Objects are cached by key, unpacked and verified. A shard looks here, and reports each acknowledged change, under
//! its own lock, so the cache always agrees with its index. An overwrite reuses the memory of what it replaces. A
//! stretch that is being read is listed too, so that it is read once. Eviction is by the clock algorithm.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::ops::{Bound, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytes::{Bytes, BytesMut};
use foldhash::fast::FixedState;
use parking_lot::RwLock;
use tokio::sync::SetOnce;
use weft_disk::is_aligned;

use crate::key::Span;
use crate::pointer::CHUNK_BYTES;

/// A stretch's place in the map and the queue, and the header of its buffer.
const STRETCH_OVERHEAD_BYTES: u64 = 256;
/// A shorter slice is copied, since it is likely to pin a much larger buffer.
pub(crate) const UNCOPIED_BYTES_MIN: usize = 64 << 10;

/// Whose bytes they are. The number is a shard's instance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Shelf {
    Objects(u32),
    /// Parts of extents as they are stored, unverified, by address.
    Extents(u32),
    /// Parts of other owners' extents as they are stored, verified, by salt and offset.
    Foreign,
}

/// Why bytes are looked up or brought in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Read,
    Background,
    /// Ahead of a long read, to be kept only until it has come by. The next bytes then reuse the memory.
    Pass,
}

/// `None` if the read failed or was given up.
type Arrival = Arc<SetOnce<Option<Bytes>>>;

pub(crate) enum Found {
    Held(Bytes),
    Coming(Coming),
}

pub(crate) struct Coming {
    arrival: Arrival,
    range: Range<usize>,
}

impl Coming {
    pub async fn wait(self) -> Option<Bytes> {
        self.arrival.wait().await.as_ref().map(|bytes| bytes.slice(self.range))
    }
}

enum Content {
    Held(Bytes),
    Coming(Arrival),
}

struct Stretch {
    content: Content,
    bytes: u32,
    /// Tells it from earlier ones at its place, which may still be in the queue.
    stamp: u32,
    was_used: AtomicBool,
    /// What its reader has yet to take, if it came for a [`Purpose::Pass`]. Else 0.
    passing_bytes: AtomicU32,
}

/// A shelf, and the end of a stretch on it.
type Place = (Shelf, u128);

#[derive(Clone, Default)]
pub(crate) struct DataCache(Arc<RwLock<Stretches>>);

#[derive(Default)]
struct Stretches {
    /// They may overlap, but none lies inside another. So their starts are in order too.
    by_end: BTreeMap<Place, Stretch>,
    queue: VecDeque<(Place, u32)>,
    weight: u64,
    stamp: u32,
    /// Hashes of the chunks that streamed through lately, each in the slot that it picks.
    passed: Vec<u64>,
}

/// The right and duty to read a stretch that others may wait for. It is not kept if it was overwritten meanwhile.
pub(crate) struct Claim {
    cache: DataCache,
    place: Place,
    stamp: Option<u32>,
    arrival: Arrival,
}

impl DataCache {
    /// The first part of `span` that is cached.
    pub fn first(&self, shelf: Shelf, span: Span, purpose: Purpose) -> Option<(Span, Found)> {
        self.take(shelf, span, purpose, |stretches| stretches.overlapping(shelf, span).next())
    }

    /// All of `span`, if one stretch has it.
    pub fn whole(&self, shelf: Shelf, span: Span, purpose: Purpose) -> Option<Found> {
        self.take(shelf, span, purpose, |stretches| stretches.covering(shelf, span)).map(|(_, found)| found)
    }

    fn take(
        &self,
        shelf: Shelf,
        span: Span,
        purpose: Purpose,
        find: impl FnOnce(&Stretches) -> Option<(Span, &Stretch)>,
    ) -> Option<(Span, Found)> {
        let stretches = self.0.read();
        let (whole, stretch) = find(&stretches)?;
        let (part, found) = (whole.and(span), stretch.part(whole, span));
        if purpose == Purpose::Read && stretch.is_spent_after(part.count() as u32) {
            drop(stretches);
            self.0.write().remove((shelf, whole.end));
        }
        Some((part, found))
    }

    pub fn claim(&self, shelf: Shelf, span: Span, purpose: Purpose) -> Claim {
        let (arrival, mut stretches) = (Arrival::default(), self.0.write());
        let (is_new, is_passing) = (stretches.covering(shelf, span).is_none(), purpose == Purpose::Pass);
        let stamp = is_new.then(|| stretches.insert(shelf, span, Content::Coming(arrival.clone()), is_passing));
        Claim { cache: self.clone(), place: (shelf, span.end), stamp, arrival }
    }

    /// Takes in new contents, in order. `None` says only that the old ones are gone.
    pub fn update(&self, shelf: Shelf, changes: impl IntoIterator<Item = (Span, Option<Bytes>)>) {
        let mut stretches = self.0.write();
        for (span, data) in changes {
            stretches.update(shelf, span, data);
        }
    }

    /// Notes that a long read is about to pass `chunk`, and says whether that is the first time within about
    /// `weight_max` bytes.
    pub fn is_first_pass(&self, shelf: Shelf, chunk: Span, weight_max: u64) -> bool {
        let stretches = &mut *self.0.write();
        if stretches.passed.is_empty() {
            stretches.passed.resize(4 * (weight_max as usize).div_ceil(CHUNK_BYTES).max(1), 0);
        }
        // Neighbouring chunks take neighbouring slots, so that those of one file do not collide.
        let hash = FixedState::default()
            .hash_one((shelf, chunk.start >> 64))
            .wrapping_add(chunk.start as u64 / CHUNK_BYTES as u64);
        let slot = hash as usize % stretches.passed.len();
        std::mem::replace(&mut stretches.passed[slot], hash) != hash
    }

    /// Drops what a long read has skipped.
    pub fn leave(&self, shelf: Shelf, span: Span) {
        self.0.write().remove_inside(shelf, span, |stretch| stretch.passing_bytes.load(Ordering::Relaxed) > 0);
    }

    pub fn trim(&self, weight_max: u64) {
        let stretches = &mut *self.0.write();
        while stretches.weight > weight_max
            && let Some((place, stamp)) = stretches.queue.pop_front()
        {
            match stretches.by_end.get(&place).filter(|stretch| stretch.stamp == stamp) {
                Some(stretch) if stretch.was_used.swap(false, Ordering::Relaxed) => {
                    stretches.queue.push_back((place, stamp))
                }
                Some(_) => stretches.remove(place),
                None => {}
            }
        }
    }
}

impl Stretch {
    fn span(&self, end: u128) -> Span {
        Span { start: end - u128::from(self.bytes), end }
    }

    /// With the eighth by which the allocator may round it up.
    fn weight(&self) -> u64 {
        u64::from(self.bytes + self.bytes / 8) + STRETCH_OVERHEAD_BYTES
    }

    fn is_spent_after(&self, taken_bytes: u32) -> bool {
        let less = |left: u32| (left > 0).then(|| left.saturating_sub(taken_bytes));
        self.passing_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, less).is_ok_and(|left| left <= taken_bytes)
    }

    fn part(&self, whole: Span, wanted: Span) -> Found {
        self.was_used.store(true, Ordering::Relaxed);
        let range = whole.and(wanted).within(whole.start);
        match &self.content {
            Content::Held(bytes) => Found::Held(bytes.slice(range)),
            Content::Coming(arrival) => Found::Coming(Coming { arrival: arrival.clone(), range }),
        }
    }
}

impl Stretches {
    fn overlapping(&self, shelf: Shelf, span: Span) -> impl Iterator<Item = (Span, &Stretch)> {
        let later = self.by_end.range((Bound::Excluded((shelf, span.start)), Bound::Unbounded));
        later.map_while(move |(&(other, end), stretch)| {
            Some((stretch.span(end), stretch)).filter(|(whole, _)| other == shelf && whole.start < span.end)
        })
    }

    fn covering(&self, shelf: Shelf, span: Span) -> Option<(Span, &Stretch)> {
        self.overlapping(shelf, span.from(span.end - 1)).next().filter(|(whole, _)| whole.start <= span.start)
    }

    fn update(&mut self, shelf: Shelf, span: Span, data: Option<Bytes>) {
        let is_adopted = data.as_ref().is_some_and(|data| data.len() >= UNCOPIED_BYTES_MIN && is_aligned(data));
        let (mut gone, mut is_covered) = (Vec::new(), false);
        for (&place, stretch) in self.by_end.range_mut((Bound::Excluded((shelf, span.start)), Bound::Unbounded)) {
            let whole = stretch.span(place.1);
            if place.0 != shelf || whole.start >= span.end {
                break;
            }
            let shared = whole.and(span);
            match (&mut stretch.content, &data) {
                (Content::Held(held), Some(data)) if shared != whole || (whole == span && !is_adopted) => {
                    // This copies the stretch if a reader still has part of it.
                    let mut owned = BytesMut::from(std::mem::take(held));
                    owned[shared.within(whole.start)].copy_from_slice(&data[shared.within(span.start)]);
                    *held = owned.freeze();
                    is_covered |= shared == span;
                }
                _ => gone.push(place),
            }
        }
        gone.into_iter().for_each(|place| self.remove(place));
        if let Some(data) = data.filter(|_| !is_covered) {
            self.insert(
                shelf,
                span,
                Content::Held(if is_adopted { data } else { Bytes::copy_from_slice(&data) }),
                false,
            );
        }
    }

    /// No stretch may cover `span`. Gives the new one's stamp.
    fn insert(&mut self, shelf: Shelf, span: Span, content: Content, is_passing: bool) -> u32 {
        self.remove_inside(shelf, span, |_| true);
        self.stamp = self.stamp.wrapping_add(1);
        let stretch = Stretch {
            content,
            bytes: span.count() as u32,
            stamp: self.stamp,
            was_used: AtomicBool::new(false),
            passing_bytes: AtomicU32::new(if is_passing { span.count() as u32 } else { 0 }),
        };
        self.weight += stretch.weight();
        assert!(self.by_end.insert((shelf, span.end), stretch).is_none());
        if self.queue.len() > self.by_end.len() * 3 / 2 + 1024 {
            self.queue.retain(|(place, stamp)| self.by_end.get(place).is_some_and(|stretch| stretch.stamp == *stamp));
        }
        self.queue.push_back(((shelf, span.end), self.stamp));
        self.stamp
    }

    fn remove_inside(&mut self, shelf: Shelf, span: Span, is_unwanted: fn(&Stretch) -> bool) {
        let inside =
            self.overlapping(shelf, span).filter(|(whole, stretch)| whole.and(span) == *whole && is_unwanted(stretch));
        for end in inside.map(|(whole, _)| whole.end).collect::<Vec<_>>() {
            self.remove((shelf, end));
        }
    }

    fn remove(&mut self, place: Place) {
        self.weight -= self.by_end.remove(&place).map_or(0, |stretch| stretch.weight());
    }
}

impl Claim {
    /// What the claim on `span` will bring, whether or not the cache keeps it.
    pub fn coming(&self, span: Span) -> Coming {
        Coming { arrival: self.arrival.clone(), range: span.within(span.start) }
    }

    pub fn fulfil(self, bytes: Bytes) {
        let _ = self.arrival.set(Some(bytes));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.arrival.set(None);
        let mut stretches = self.cache.0.write();
        if let Some(stretch) = stretches.by_end.get_mut(&self.place).filter(|stretch| Some(stretch.stamp) == self.stamp)
        {
            match self.arrival.get() {
                Some(Some(bytes)) => stretch.content = Content::Held(bytes.clone()),
                _ => stretches.remove(self.place),
            }
        }
    }
}
