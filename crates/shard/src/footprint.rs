//! What one shard takes of what the node's shards share, and what it reads from other nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::entry::Entry;
use crate::key::Span;
use crate::load::pointer;
use crate::resources::{Gauge, Resources};
use crate::{Intent, Shard};

/// A shard may hold this many times what it leaves free of a budget. So one alone gets seven eighths, floods get equal
/// parts, and there is room left for a shard that holds little.
const HELD_PER_FREE_BYTE: u64 = 7;
/// Backups and copies read at least this much at once, in whatever order.
const LARGE_READ_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub(crate) struct Footprint {
    pub dirty_bytes: Gauge,
    pub backlog: Gauge,
    remote_bytes: AtomicU64,
}

impl Resources {
    /// Whether a change must wait until earlier ones are durable, or are in a checkpoint.
    pub fn is_behind(&self, own: &Footprint, intent: Intent) -> bool {
        let is_over = |own: &Gauge, all: &Gauge, limit: u64, more: u64| {
            let (held, free) = (own.get(), limit.saturating_sub(all.get()));
            free == 0 || (held > 0 && held + more > HELD_PER_FREE_BYTE * free.saturating_sub(more))
        };
        // A write that counted in full might never find room beside its own shard's small ones.
        let bytes = if let Intent::Add { bytes } = intent { bytes.min(self.config.dirty_bytes / 4) } else { 0 };
        is_over(&own.dirty_bytes, &self.dirty_bytes, self.config.dirty_bytes, bytes)
            || is_over(&own.backlog, &self.backlog, 2 * self.config.overlay_bytes, 0)
    }
}

impl Shard {
    /// Of objects, the bytes that have been read, or read ahead, from other nodes' disks since the last call.
    pub fn take_remote_bytes(&self) -> u64 {
        self.footprint.remote_bytes.swap(0, Ordering::Relaxed)
    }

    pub(crate) fn replace_dirty_bytes(&self, before: u64, after: u64) {
        self.footprint.dirty_bytes.replace(before, after);
        self.resources.dirty_bytes.replace(before, after);
    }

    /// For pieces that a client needs for `span`, and the cache lacks.
    pub(crate) fn note_misses(&self, span: Span, pieces: &[&Entry], is_sequential: bool) {
        if !self.resources.fabric.is_clustered() {
            return;
        }
        let is_small_and_random = !is_sequential && span.count() < LARGE_READ_BYTES;
        let extent_of = |piece: &Entry| pointer(piece).stored.address.extent;
        for run in pieces.chunk_by(|piece, next| extent_of(piece) == extent_of(next)) {
            let stored_bytes = run.iter().map(|piece| pointer(piece).stored.bytes).sum();
            let extent = self.owner.extent(extent_of(run[0]));
            if extent.is_ok_and(|extent| extent.note_read(stored_bytes, is_small_and_random)) {
                let bytes =
                    run.iter().map(|piece| piece.span.and(span)).filter(|it| !it.is_empty()).map(|it| it.count());
                self.footprint.remote_bytes.fetch_add(bytes.sum(), Ordering::Relaxed);
            }
        }
    }
}
