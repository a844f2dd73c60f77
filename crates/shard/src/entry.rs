//! The one kind of thing that journal, overlays and trees hold: a value for a span of keys.
//!
//! An item spans one key, data spans its bytes, and a hole spans whatever it erases. A newer entry hides exactly the
//! part of an older one that it covers.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Error;
use crate::key::Span;
use crate::pointer::{Pointer, Stored};

pub type Item = SmallVec<[u8; 48]>;

/// Counts a shard's snapshots. Each value carries the one in which it was written.
pub(crate) type Generation = u32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Hole,
    Item(Item),
    Data(Pointer),
    /// The index page that knew has no good copy.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub span: Span,
    pub generation: Generation,
    pub value: Value,
}

/// Stored after the span's length and the generation, and before an item's bytes or a pointer's checksums.
#[derive(Serialize, Deserialize)]
enum Shape {
    Hole,
    Item,
    Data(Stored),
    Lost,
}

impl Entry {
    pub fn pointer(&self) -> Option<&Pointer> {
        if let Value::Data(pointer) = &self.value { Some(pointer) } else { None }
    }

    pub fn pointer_mut(&mut self) -> Option<&mut Pointer> {
        if let Value::Data(pointer) = &mut self.value { Some(pointer) } else { None }
    }

    /// The part that lies in `bounds`, which must overlap it.
    pub fn clipped(&self, bounds: Span) -> Self {
        let span = self.span.and(bounds);
        assert!(!span.is_empty());
        let value = match &self.value {
            Value::Data(pointer) if span != self.span => Value::Data(pointer.clipped(self.span, span)),
            other => other.clone(),
        };
        Self { span, generation: self.generation, value }
    }

    pub fn into_clipped(self, bounds: Span) -> Self {
        if self.span.and(bounds) == self.span { self } else { self.clipped(bounds) }
    }

    fn tail(&self) -> &[u8] {
        match &self.value {
            Value::Item(item) => item,
            Value::Data(pointer) => &pointer.checksums,
            Value::Hole | Value::Lost => &[],
        }
    }

    /// About what it takes in a page or a journal record.
    pub fn encoded_bytes(&self) -> u64 {
        self.tail().len() as u64 + if self.pointer().is_some() { 32 } else { 12 }
    }

    /// About what it takes in an overlay, whose nodes are two thirds full.
    pub fn memory_bytes(&self) -> u64 {
        let spilled = if self.tail().len() > 16 { self.tail().len() } else { 0 };
        ((size_of::<Self>() + size_of::<u128>()) * 3 / 2 + spilled) as u64
    }

    /// Appends all but the span's start. The reader must be told the encoding's length.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let shape = match &self.value {
            Value::Hole => Shape::Hole,
            Value::Item(_) => Shape::Item,
            Value::Data(pointer) => Shape::Data(pointer.stored),
            Value::Lost => Shape::Lost,
        };
        put(&(self.span.end - self.span.start, self.generation, shape), out);
        out.extend_from_slice(self.tail());
    }

    /// Decodes no more than the span.
    pub fn decode_span(start: u128, encoded: &[u8]) -> Result<Span, Error> {
        Ok(Span { start, end: start.saturating_add(postcard::take_from_bytes(encoded)?.0) })
    }

    pub fn decode(start: u128, encoded: &[u8]) -> Result<Self, Error> {
        let ((length, generation, shape), tail) = postcard::take_from_bytes(encoded)?;
        let span = Span { start, end: start.saturating_add(length) };
        let value = match shape {
            Shape::Hole => Value::Hole,
            Shape::Item => Value::Item(Item::from_slice(tail)),
            Shape::Data(stored) => Value::Data(Pointer { stored, checksums: SmallVec::from_slice(tail) }),
            Shape::Lost => Value::Lost,
        };
        if span.is_empty() || matches!(&value, Value::Data(pointer) if !pointer.is_consistent(span)) {
            return Err(Error::Damaged(format!("the stored entry for {span:?} contradicts itself")));
        }
        Ok(Self { span, generation, value })
    }
}

/// Appends a few numbers in postcard's format.
pub(crate) fn put(fields: &impl Serialize, out: &mut Vec<u8>) {
    out.extend_from_slice(postcard::to_slice(fields, &mut [0; 80]).expect("a few numbers fit"));
}
