//! What a closure sees of a shard while it holds the lock, and how it asks for changes.

use std::ops::{ControlFlow, Deref, DerefMut, Range};

use smallvec::SmallVec;

use crate::entry::{Entry, Item, Value};

use crate::in_flight::{InFlight, Token};
use crate::index::{Child, Overlay, Pager, Scan};
use crate::journal::Outcome;
use crate::key::Span;
use crate::shard::State;
use crate::{Error, ITEM_BYTES_MAX, Key, Prepared, Shard};

pub struct View<'a> {
    overlays: SmallVec<[&'a Overlay; 4]>,
    /// For the first overlays, which are not durable yet.
    outcomes: SmallVec<[&'a Outcome; 2]>,
    trees: &'a [Child],
    in_flight: &'a InFlight,
    pub(crate) pager: Pager<'a>,
    /// The newest layer that anything was seen in.
    newest_seen: usize,
}

impl<'a> View<'a> {
    pub(crate) fn new(state: &'a State, sees_pending: bool, pager: Pager<'a>) -> Self {
        let (mut overlays, mut outcomes) = (SmallVec::<[&Overlay; 4]>::new(), SmallVec::new());
        for batch in state.journal.pending().filter(|_| sees_pending) {
            overlays.push(&batch.overlay);
            outcomes.push(&batch.outcome);
        }
        overlays.push(&state.recent.overlay);
        overlays.extend(state.frozen.as_ref().map(|frozen| &frozen.overlay));
        Self { overlays, outcomes, trees: &state.trees, in_flight: &state.in_flight, pager, newest_seen: usize::MAX }
    }

    /// What must be durable before anyone learns what this view has shown.
    pub(crate) fn dependency(&self) -> Option<Outcome> {
        self.outcomes.get(self.newest_seen).map(|&outcome| outcome.clone())
    }

    pub fn shard(&self) -> &'a Shard {
        self.pager.shard
    }

    pub(crate) fn token(&self) -> Token {
        self.in_flight.token()
    }

    /// Whether a batch that this view sees, and that is not durable yet, changes any of `span`.
    pub(crate) fn is_pending(&self, span: Span) -> bool {
        let mut pending = self.overlays.iter().take(self.outcomes.len());
        pending.any(|overlay| overlay.at_or_after(span.start).is_some_and(|entry| entry.span.start < span.end))
    }

    /// Visits all but holes, each with its batch if that is not durable yet.
    pub(crate) fn visit(
        &mut self,
        span: Span,
        mut visit: impl FnMut(Entry, Option<&Outcome>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut scan = Scan::new(&self.overlays, self.trees, span);
        while let Some((entry, layer)) = scan.next(&mut self.pager)? {
            self.newest_seen = self.newest_seen.min(layer);
            match entry.value {
                Value::Hole => {}
                Value::Lost => return Err(Error::Damaged(format!("the index has no good copy for {:?}", entry.span))),
                _ if visit(entry, self.outcomes.get(layer).copied()).is_break() => break,
                _ => {}
            }
        }
        Ok(())
    }

    fn first(&mut self, span: Span) -> Result<Option<Entry>, Error> {
        let mut first = None;
        self.visit(span, |entry, _| {
            first = Some(entry);
            ControlFlow::Break(())
        })?;
        Ok(first)
    }

    /// Pages that several calls miss are loaded together, so a caller with many keys should ask for all before it
    /// returns the first error.
    pub fn get(&mut self, key: Key) -> Result<Option<Item>, Error> {
        Ok(self
            .first(key.span(1))?
            .and_then(|entry| if let Value::Item(item) = entry.value { Some(item) } else { None }))
    }

    /// Visits the items among `count` keys in order. The lock is held meanwhile, so stop after some thousands.
    pub fn scan(
        &mut self,
        from: Key,
        count: u64,
        mut visit: impl FnMut(Key, &[u8]) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.visit(from.span(count), |entry, _| match &entry.value {
            Value::Item(item) => visit(Key(entry.span.start), item),
            _ => ControlFlow::Continue(()),
        })
    }

    /// How many of `count` bytes are not holes. It reads the index of all of them.
    pub fn mapped_bytes(&mut self, from: Key, count: u64) -> Result<u64, Error> {
        let mut bytes = 0;
        self.visit(from.span(count), |entry, _| {
            bytes += entry.span.count();
            ControlFlow::Continue(())
        })?;
        Ok(bytes)
    }

    /// Visits the offsets of each piece of data among `count` bytes, in order. Like [`View::scan`], it holds the lock.
    pub fn mapped(
        &mut self,
        from: Key,
        count: u64,
        mut visit: impl FnMut(Range<u64>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.visit(from.span(count), |entry, _| visit(Key(entry.span.start).offset()..Key(entry.span.end).offset()))
    }

    /// The first of `count` bytes that is not a hole.
    pub fn next_data(&mut self, from: Key, count: u64) -> Result<Option<Key>, Error> {
        Ok(self.first(from.span(count))?.map(|entry| Key(entry.span.start)))
    }

    /// The first key at or after `from` that holds anything, in any object or space.
    pub fn next_key(&mut self, from: Key) -> Result<Option<Key>, Error> {
        Ok(self.first(Span::ALL.from(from.0))?.map(|entry| Key(entry.span.start)))
    }
}

pub(crate) enum Change {
    Set(Span, Value),
    Write(Prepared),
    /// Data at a new address. It keeps its generation.
    Move(Entry),
}

/// A view, and changes that apply in order if the closure succeeds. The view does not show them.
pub struct Transaction<'a> {
    pub(crate) view: View<'a>,
    pub(crate) changes: &'a mut Vec<Change>,
    /// Why nothing may be added.
    pub(crate) refusal: Option<Error>,
}

impl Transaction<'_> {
    /// At most [`ITEM_BYTES_MAX`].
    pub fn put(&mut self, key: Key, item: &[u8]) -> Result<(), Error> {
        assert!(item.len() <= ITEM_BYTES_MAX && key.offset() < u64::MAX);
        self.add(Change::Set(key.span(1), Value::Item(Item::from_slice(item))))
    }

    pub fn write(&mut self, data: &Prepared) -> Result<(), Error> {
        if data.entries.is_empty() { Ok(()) } else { self.add(Change::Write(data.clone())) }
    }

    /// Removes whatever `count` keys hold, in constant time.
    pub fn erase(&mut self, from: Key, count: u64) {
        let span = from.span(count);
        self.changes.extend((!span.is_empty()).then_some(Change::Set(span, Value::Hole)));
    }

    fn add(&mut self, change: Change) -> Result<(), Error> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        self.changes.push(change);
        Ok(())
    }
}

impl<'a> Deref for Transaction<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        &self.view
    }
}

impl<'a> DerefMut for Transaction<'a> {
    fn deref_mut(&mut self) -> &mut View<'a> {
        &mut self.view
    }
}
