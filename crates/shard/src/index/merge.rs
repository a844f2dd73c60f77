//! Merging runs into the base tree, copy-on-write. Only leaves that a run touches are read and written again.
//!
//! This is the one place where data is counted: an extent's live bytes are what the base tree points to.

use std::collections::{BTreeSet, VecDeque};

use weft_fabric::Sequence;

use super::{Child, Ledger, Page, Pager, Pins, Scan, TreeWriter};
use crate::entry::{Entry, Generation, Value};
use crate::key::Span;
use crate::pointer::CHUNK_BYTES;
use crate::{Error, Shard};

/// Read from the runs ahead of the merge, which tells what leaves to load side by side.
const UPDATES_AHEAD: usize = 512;
const LEAVES_AHEAD: usize = 32;
/// A chunk that has got this many pointers in one merge is worth sorting.
const FRAGMENTS_MIN: usize = 16;

/// Gives the new base tree. It has no page in the `evacuated` extents.
pub(crate) async fn merge(
    shard: &Shard,
    base: Option<Child>,
    runs: &[Child],
    evacuated: &BTreeSet<Sequence>,
) -> Result<(Option<Child>, Ledger), Error> {
    let (mut run_pins, mut base_pins) = (Pins::default(), Pins::default());
    let updates = Updates {
        scan: Scan::new(&[], runs, Span::ALL),
        pager: Pager::new(shard, &mut run_pins),
        ahead: VecDeque::new(),
        has_ended: false,
    };
    let mut merger = Merger {
        shard,
        updates,
        evacuated,
        writer: TreeWriter::new(shard),
        pager: Pager::new(shard, &mut base_pins),
        chunk: (0, 0),
    };
    match base {
        Some(root) => merger.rewrite(root, Span::ALL).await?,
        None => merger.merge_leaf(None, Span::ALL, 0).await?,
    }
    merger.writer.finish().await
}

struct Updates<'a> {
    scan: Scan<'a>,
    pager: Pager<'a>,
    ahead: VecDeque<Entry>,
    has_ended: bool,
}

impl Updates<'_> {
    /// Whether the next update begins before `end`.
    async fn reach_below(&mut self, end: u128) -> Result<bool, Error> {
        if self.ahead.len() < UPDATES_AHEAD / 2 {
            self.pager.release_pages();
            while !self.has_ended && self.ahead.len() < UPDATES_AHEAD {
                match self.scan.next(&mut self.pager) {
                    // Merged, it would erase all that the damaged page might have covered.
                    Ok(Some((Entry { value: Value::Lost, .. }, _))) => {
                        return Err(self
                            .pager
                            .shard
                            .fail(Error::Damaged("a recent index page has no good copy".into())));
                    }
                    Ok(Some((entry, _))) => self.ahead.push_back(entry),
                    Ok(None) => self.has_ended = true,
                    Err(Error::Miss) => Box::pin(self.pager.load_missed()).await,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(self.ahead.front().is_some_and(|next| next.span.start < end))
    }

    /// The part of the next update that lies before `end`.
    fn take_below(&mut self, end: u128) -> Entry {
        let next = self.ahead.pop_front().expect("an update reaches below the end");
        if next.span.end > end {
            self.ahead.push_front(next.clipped(Span::ALL.from(end)));
        }
        next.into_clipped(Span::ALL.until(end))
    }

    fn are_known_in(&self, bounds: Span) -> bool {
        let index = self.ahead.partition_point(|update| update.span.end <= bounds.start);
        self.ahead.get(index).is_some_and(|update| update.span.start < bounds.end)
    }
}

struct Merger<'a> {
    shard: &'a Shard,
    updates: Updates<'a>,
    evacuated: &'a BTreeSet<Sequence>,
    writer: TreeWriter<'a>,
    pager: Pager<'a>,
    /// The start of the chunk being written, and how many new pointers it has.
    chunk: (u128, usize),
}

impl Merger<'_> {
    async fn rewrite(&mut self, child: Child, bounds: Span) -> Result<(), Error> {
        let page = self.pager.fetch(child, bounds).await?;
        self.writer.ledger.retire(child);
        if page.is_leaf() {
            return self.merge_leaf(Some(&page), bounds, child.generation).await;
        }
        for index in 0..page.count() {
            let (child, owned) = page.child(index, bounds)?;
            if !self.updates.reach_below(owned.end).await? && !self.may_hold_evacuated(child) {
                self.writer.keep(page.key(index), child);
                continue;
            }
            if matches!(self.pager.get(child, owned), Err(Error::Miss)) {
                self.pager.release_pages();
                for index in (index + 1..page.count()).take(LEAVES_AHEAD) {
                    let (next, owned) = page.child(index, bounds)?;
                    if self.updates.are_known_in(owned) || self.may_hold_evacuated(next) {
                        // A miss joins the load that is due.
                        let _ = self.pager.get(next, owned);
                    }
                }
                self.pager.load_missed().await;
            }
            Box::pin(self.rewrite(child, owned)).await?;
        }
        Ok(())
    }

    fn may_hold_evacuated(&self, child: Child) -> bool {
        if child.level == 0 { self.evacuated.contains(&child.address.extent) } else { !self.evacuated.is_empty() }
    }

    async fn merge_leaf(&mut self, leaf: Option<&Page>, bounds: Span, generation: Generation) -> Result<(), Error> {
        let mut olds = Olds { leaf, generation, next: 0, rest: None };
        while self.updates.reach_below(bounds.end).await? {
            let update = self.updates.take_below(bounds.end);
            while let Some(old) = olds.take_below(update.span, &mut self.writer)? {
                if old.span.start < update.span.start {
                    self.add(&old.clipped(Span::ALL.until(update.span.start)));
                }
                olds.rest = (old.span.end > update.span.end).then(|| old.clipped(Span::ALL.from(update.span.end)));
            }
            if update.value != Value::Hole {
                self.add(&update);
            }
            self.writer.breathe().await?;
        }
        while let Some(rest) = olds.take_below(Span::ALL.from(u128::MAX), &mut self.writer)? {
            self.add(&rest);
        }
        self.writer.breathe().await
    }

    fn add(&mut self, entry: &Entry) {
        self.writer.ledger.count(entry, 1);
        self.writer.push(entry);
        // Compressed data has a pointer for each frame, however it was written.
        if entry.pointer().is_some() && entry.span.count() < (CHUNK_BYTES / FRAGMENTS_MIN / 2) as u64 {
            let chunk = entry.span.widened(CHUNK_BYTES).start;
            self.chunk = (chunk, if self.chunk.0 == chunk { self.chunk.1 + 1 } else { 1 });
            if self.chunk.1 == FRAGMENTS_MIN {
                self.shard.fragmented.lock().note(chunk);
            }
        }
    }
}

/// The entries of an old leaf that have not been dealt with.
struct Olds<'a> {
    leaf: Option<&'a Page>,
    generation: Generation,
    next: usize,
    /// What an update left of an entry. It is not counted as live at the moment.
    rest: Option<Entry>,
}

impl Olds<'_> {
    /// The next entry that starts before the end of `span`, no longer counted as live. Entries that are whole and end
    /// before `span` are copied to `writer` instead.
    fn take_below(&mut self, span: Span, writer: &mut TreeWriter<'_>) -> Result<Option<Entry>, Error> {
        if self.rest.is_some() {
            return Ok(self.rest.take_if(|rest| rest.span.start < span.end));
        }
        let Some(leaf) = self.leaf else { return Ok(None) };
        while self.next < leaf.count() && leaf.key(self.next) < span.end {
            let index = self.next;
            self.next += 1;
            let is_followed_before = self.next < leaf.count() && leaf.key(self.next) <= span.start;
            if !is_followed_before && leaf.span(index)?.end > span.start {
                let old = leaf.entry(index)?;
                writer.ledger.count(&old, -1);
                return Ok(Some(old));
            }
            writer.copy(leaf, index, self.generation);
        }
        Ok(None)
    }
}
