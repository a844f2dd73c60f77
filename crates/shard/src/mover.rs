//! Copying live data to the cold stream, in the order of its keys.
//!
//! A key is repointed only if it still has the address that was copied, and keeps its generation. Nothing is freed
//! here: an extent is dropped only when a merge has counted it empty, so a mistake in this file cannot lose data.

use std::ops::ControlFlow;
use std::sync::Arc;

use weft_fabric::{Address, Sequence, Step};

use crate::cache::{Found, Purpose, Shelf};
use crate::entry::Entry;
use crate::fetch::{join, joined};
use crate::in_flight::Token;
use crate::key::Span;
use crate::pointer::{CHUNK_BYTES, FRAME_BYTES};
use crate::prepare::Failures;
use crate::record::{self, OWN_PAYLOAD};
use crate::statistics::Running;
use crate::view::Change;
use crate::{Answer, Error, Prepared, Shard, Transaction};

/// Bounds the memory of one move, and with it how long clients wait for the core.
const MOVE_BYTES_MAX: u64 = 4 << 20;
/// Handled under one hold of the shard's lock.
const SPANS_AT_ONCE: usize = 256;
/// Sorting must do away with this many pointers to be worth a chunk's copy.
const POINTERS_SAVED_MIN: usize = 8;

/// Live pieces, which stay readable while this exists.
struct Move {
    pieces: Vec<Entry>,
    _token: Token,
}

impl Shard {
    /// Moves what is live and readable out of a journal or data extent.
    pub(crate) async fn evacuate(self: &Arc<Self>, extent: Sequence) -> Result<(), Error> {
        let _running = Running::new(&self.resources.statistics, |statistics| &mut statistics.cleanings);
        let mut walk = self.owner.extent(extent)?.walk(0)?;
        let (mut spans, mut bytes) = (Vec::new(), 0);
        while let Some(step) = walk.next().await {
            let Step::Append(found) = step else { continue };
            for entry in record::decode(&found.summary, found.payload)?.1 {
                if entry.pointer().is_some_and(|pointer| pointer.stored.address.extent == extent) {
                    bytes += entry.span.count().max(256);
                    spans.push(entry.span);
                }
                if bytes >= self.move_bytes_max() {
                    bytes = 0;
                    self.move_spans(std::mem::take(&mut spans), extent).await?;
                }
            }
        }
        self.move_spans(spans, extent).await
    }

    fn move_bytes_max(&self) -> u64 {
        MOVE_BYTES_MAX.min(self.resources.config.dirty_bytes / 2)
    }

    async fn move_spans(self: &Arc<Self>, mut spans: Vec<Span>, extent: Sequence) -> Result<(), Error> {
        spans.sort_unstable();
        let spans = union(spans);
        let mut found = self.begin_move();
        for spans in spans.chunks(SPANS_AT_ONCE) {
            let live = self.read_durable(|view| {
                let mut live = Vec::new();
                for &span in spans {
                    // After a miss this runs again, and what the index has lost cannot be moved.
                    let _ = view.visit(span, |entry, _| {
                        live.extend(
                            entry
                                .pointer()
                                .is_some_and(|pointer| pointer.stored.address.extent == extent)
                                .then_some(entry),
                        );
                        ControlFlow::Continue(())
                    });
                }
                Ok(live)
            });
            found.pieces.append(&mut live.await?);
        }
        self.carry_out(found).await
    }

    /// Rewrites those of the chunks that are in many pieces. They must be in order.
    pub(crate) async fn sort_chunks(self: &Arc<Self>, chunks: &[u128]) -> Result<(), Error> {
        let mut found = self.begin_move();
        for &start in chunks {
            let chunk = Span { start, end: start + CHUNK_BYTES as u128 };
            let pieces: Vec<_> =
                self.read_durable(|view| view.pieces(chunk)).await?.into_iter().map(|(piece, _)| piece).collect();
            let frames: usize = pieces.chunk_by(can_join).map(|run| joined(run).split(FRAME_BYTES).count()).sum();
            if pieces.len() >= frames + POINTERS_SAVED_MIN {
                found.pieces.extend(pieces);
            }
        }
        self.carry_out(found).await
    }

    fn begin_move(&self) -> Move {
        Move { pieces: Vec::new(), _token: self.state.lock().in_flight.token() }
    }

    async fn carry_out(self: &Arc<Self>, Move { pieces, _token }: Move) -> Result<(), Error> {
        // The cache may be ahead of these pieces, but only where they will not be repointed.
        let shelf = Shelf::Objects(self.instance);
        let cached = |piece: &Entry| match self.resources.data.whole(shelf, piece.span, Purpose::Background) {
            Some(Found::Held(bytes)) => Some(bytes),
            _ => None,
        };
        let cached: Vec<_> = pieces.iter().map(cached).collect();
        let missing: Vec<_> =
            pieces.iter().zip(&cached).filter(|(_, cached)| cached.is_none()).map(|(piece, _)| piece).collect();
        let mut loaded = self.load(&missing, false).await.into_iter();
        // What has no good copy stays where it is, and goes on giving errors.
        let readable = pieces
            .into_iter()
            .zip(cached)
            .filter_map(|(piece, cached)| Some((piece, cached.or_else(|| loaded.next()?.ok())?)));
        let (old, parts): (Vec<_>, Vec<_>) = readable.unzip();
        let (mut new, mut payload, mut payload_bytes, mut parts) = (Vec::new(), Vec::new(), 0, parts.into_iter());
        for run in old.chunk_by(can_join) {
            let data = join(parts.by_ref().take(run.len()).map(Ok))?;
            // No new holes, since the shard's user counts the bytes that are mapped.
            let Prepared { entries, stored, .. } = Prepared::pack(joined(run), data, false, &Failures::default());
            for mut entry in entries {
                entry.generation = run[0].generation;
                record::resolve(&mut entry, &[Address { extent: OWN_PAYLOAD, offset: payload_bytes }]);
                new.push(entry);
            }
            payload_bytes += stored.len() as u32;
            payload.push(stored);
        }
        if new.is_empty() {
            return Ok(());
        }
        let appended = self.streams.cold.append(&record::encode(0, &new), &payload).await?;
        new.iter_mut().for_each(|entry| record::resolve(entry, &[appended.address]));

        let repoint =
            async |old| self.transact(None, Answer::WhenDurable, |transaction| repoint(transaction, old, &new)).await;
        // All are waited for even if one fails, since the token must outlast every batch that names the copy.
        futures_util::future::join_all(groups(&old).map(repoint)).await.into_iter().collect()
    }
}

fn can_join(piece: &Entry, next: &Entry) -> bool {
    piece.span.end == next.span.start
        && piece.generation == next.generation
        && !next.span.start.is_multiple_of(CHUNK_BYTES as u128)
}

/// About `SPANS_AT_ONCE` pieces each, without parting those that were joined.
fn groups(mut pieces: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    std::iter::from_fn(move || {
        let end = (SPANS_AT_ONCE..pieces.len()).find(|&index| !can_join(&pieces[index - 1], &pieces[index]));
        pieces.split_off(..end.unwrap_or(pieces.len())).filter(|group| !group.is_empty())
    })
}

/// Joins sorted spans that touch or overlap.
fn union(mut spans: Vec<Span>) -> Vec<Span> {
    spans.dedup_by(|next, span| {
        let touches = next.start <= span.end;
        span.end = if touches { span.end.max(next.end) } else { span.end };
        touches
    });
    spans
}

/// Gives the parts of `old` that have not changed since they were read their entries from `new`.
fn repoint(transaction: &mut Transaction<'_>, old: &[Entry], new: &[Entry]) -> Result<(), Error> {
    let mut unchanged = Vec::new();
    for old in old {
        // After a miss this runs again, and what the index has lost meanwhile stays lost.
        let _ = transaction.visit(old.span, |current, _| {
            unchanged.extend((current == old.clipped(current.span)).then_some(current.span));
            ControlFlow::Continue(())
        });
    }
    for span in union(unchanged) {
        let overlapping = new[new.partition_point(|entry| entry.span.end <= span.start)..]
            .iter()
            .take_while(|entry| entry.span.start < span.end);
        transaction.changes.extend(overlapping.map(|entry| Change::Move(entry.clipped(span))));
    }
    Ok(())
}
