//! Noticing sequential readers, and loading what they will ask for next.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::cache::{Purpose, Shelf};
use crate::key::Span;
use crate::pointer::CHUNK_BYTES;
use crate::resources::Resources;
use crate::{Error, Key, Shard};

/// Readers that can be told apart in one shard.
const TRAILS: usize = 256;
/// A client's requests overtake each other, so one counts as sequential within this many lengths of the furthest.
const DISORDER_MAX: u128 = 32;
/// One of a client's connections may fall further behind still, so a trail that is read ahead outlives a few.
const STRAYS_MAX: u32 = 8;
const SEQUENTIAL_READS_MIN: u64 = 4;
const AHEAD_BYTES_MAX: u64 = 16 << 20;
/// This much at the start of a sequential read is cached like any other data.
const KEPT_BYTES: u64 = 16 << 20;
/// Requests that were overtaken may still come for this much before the furthest.
const BEHIND_BYTES: u128 = 16 << 20;
/// Of the cache, the part that may be on its way in for read-ahead.
const CACHE_FRACTION_MAX: u64 = 8;

#[derive(Default)]
pub(crate) struct Trails(Vec<Trail>);

#[derive(Clone, Copy, Default)]
struct Trail {
    furthest: u128,
    requested: u128,
    /// From here on the read is a long one.
    kept: u128,
    /// The chunks before this are left behind.
    passed: u128,
    read_bytes: u64,
    /// Reads in a row that were somewhere else.
    strays: u32,
    /// A reader that finds everything in the cache needs no help.
    has_missed: bool,
}

impl Trails {
    fn trail(&mut self, span: Span, has_missed: bool) -> Option<&mut Trail> {
        if self.0.is_empty() && has_missed {
            self.0.resize(TRAILS, Trail::default());
        }
        // Readers of one large object get different trails while they are in different 4 GiB of it.
        self.0.get_mut(
            ((span.start >> 64) as usize).wrapping_add(((span.start >> 32) as usize).wrapping_mul(97)) % TRAILS,
        )
    }

    /// For a read that was noted before it looked into the cache.
    pub fn note_miss(&mut self, span: Span) {
        self.trail(span, true).into_iter().for_each(|trail| trail.has_missed = true);
    }

    /// Notes a read. If it is sequential, gives what to load ahead, up to `bytes_max`, and what is newly left behind.
    pub fn follow(&mut self, span: Span, has_missed: bool, bytes_max: u64) -> Option<(Span, Span)> {
        let trail = self.trail(span, has_missed)?;
        let is_stray = trail.furthest.abs_diff(span.start) > DISORDER_MAX * (span.end - span.start);
        trail.strays = if is_stray { trail.strays + 1 } else { 0 };
        if is_stray && trail.requested > 0 && trail.strays <= STRAYS_MAX {
            return None;
        } else if is_stray || trail.read_bytes == 0 {
            let kept = Key(span.start).span(KEPT_BYTES).widened(CHUNK_BYTES).end;
            *trail = Trail { kept, passed: kept, ..Trail::default() };
        }
        trail.furthest = trail.furthest.max(span.end);
        trail.read_bytes += span.count();
        trail.has_missed |= has_missed;
        if trail.read_bytes < SEQUENTIAL_READS_MIN * span.count() {
            return None;
        }
        if !trail.has_missed {
            return Some((span.until(0), span.until(0)));
        }
        let end = chunk_start(trail.furthest.saturating_sub(BEHIND_BYTES));
        let behind = Span { start: trail.passed, end };
        trail.passed = trail.passed.max(end);
        let window_bytes = AHEAD_BYTES_MAX.min(2 * trail.read_bytes);
        let ahead = Key(trail.furthest).span(window_bytes).from(trail.requested);
        let ahead = ahead.until(ahead.start + u128::from(bytes_max));
        // A long read asks for each chunk once, so that its passes can be counted.
        let ahead = ahead.until(chunk_start(ahead.end).max(trail.kept));
        // In steps that are worth a request.
        if ahead.is_empty() || ahead.count() < (window_bytes / 2).min(CHUNK_BYTES as u64) {
            return Some((ahead.until(0), behind));
        }
        trail.requested = ahead.end;
        Some((ahead, behind))
    }
}

fn chunk_start(key: u128) -> u128 {
    key & !(CHUNK_BYTES as u128 - 1)
}

impl Resources {
    /// For a chunk that is read ahead. A single long pass neither takes memory nor pushes anything out.
    pub fn purpose(&self, trails: &Mutex<Trails>, shelf: Shelf, chunk: Span) -> Purpose {
        let is_long = trails.lock().trail(chunk, false).is_some_and(|trail| chunk.start >= trail.kept);
        let is_passing = is_long && self.data.is_first_pass(shelf, chunk, self.config.cache_bytes());
        if is_passing { Purpose::Pass } else { Purpose::Background }
    }

    /// How much more may be read ahead now.
    pub fn ahead_room_bytes(&self) -> u64 {
        (self.config.cache_bytes() / CACHE_FRACTION_MAX).saturating_sub(self.reading_ahead_bytes.get())
    }
}

impl Shard {
    /// Notes a read, and says whether it is sequential.
    pub(crate) fn read_ahead(self: &Arc<Self>, span: Span, has_missed: bool) -> bool {
        let (resources, bytes_max) = (&self.resources, self.resources.ahead_room_bytes());
        let Some((ahead, behind)) = self.trails.lock().follow(span, has_missed, bytes_max) else { return false };
        let shelf = Shelf::Objects(self.instance);
        if !behind.is_empty() {
            resources.data.leave(shelf, behind);
        }
        for span in ahead.split(CHUNK_BYTES) {
            let (shard, purpose) = (self.clone(), resources.purpose(&self.trails, shelf, span));
            resources.reading_ahead_bytes.replace(0, span.count());
            self.world().spawn(Box::pin(async move {
                // The reader will meet any error itself.
                let _ = shard.prefetch(span, purpose).await;
                shard.resources.reading_ahead_bytes.replace(span.count(), 0);
            }));
        }
        true
    }

    async fn prefetch(&self, span: Span, purpose: Purpose) -> Result<(), Error> {
        let mut located = self.read_durable(|view| view.locate_span(span, purpose)).await?;
        self.fulfil_claims(&mut located, true).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_read_asks_for_each_chunk_whole_and_once() {
        const STEP: u64 = 100_000;
        let (mut trails, mut chunks) = (Trails::default(), Vec::new());
        for offset in (0..4 * KEPT_BYTES).step_by(STEP as usize) {
            let followed = trails.follow(Key(offset.into()).span(STEP), true, 2 << 20);
            chunks.extend(followed.into_iter().flat_map(|(ahead, _)| ahead.split(CHUNK_BYTES)));
        }
        chunks.retain(|chunk| chunk.start >= KEPT_BYTES.into());
        let expected = Key(KEPT_BYTES.into()).span(4 * KEPT_BYTES).split(CHUNK_BYTES);
        assert_eq!(chunks, expected.collect::<Vec<_>>());
    }
}
