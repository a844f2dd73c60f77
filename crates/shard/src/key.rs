//! Positions in a shard's one ordered map.

use std::fmt;

const OBJECT_BITS: u32 = 56;

/// Ordered by space, object and offset. A key holds an item, or one byte of an object's data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) u128);

impl Key {
    /// `object` must be below 2^56.
    pub const fn new(space: u8, object: u64, offset: u64) -> Self {
        assert!(object >> OBJECT_BITS == 0);
        Self((((space as u64) << OBJECT_BITS | object) as u128) << 64 | offset as u128)
    }

    pub const fn space(self) -> u8 {
        (self.0 >> (64 + OBJECT_BITS)) as u8
    }

    pub const fn object(self) -> u64 {
        (self.0 >> 64) as u64 & ((1 << OBJECT_BITS) - 1)
    }

    pub const fn offset(self) -> u64 {
        self.0 as u64
    }

    /// `count` keys from this one, or as many as its object has left.
    pub(crate) fn span(self, count: u64) -> Span {
        Span { start: self.0, end: self.0 + u128::from(count.min(u64::MAX - self.offset())) }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}/{}", self.space(), self.object(), self.offset())
    }
}

/// The keys from `start` up to, and without, `end`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub start: u128,
    pub end: u128,
}

impl Span {
    pub const ALL: Self = Self { start: 0, end: u128::MAX };

    pub fn is_empty(self) -> bool {
        self.start >= self.end
    }

    /// For spans within one object.
    pub fn count(self) -> u64 {
        (self.end - self.start) as u64
    }

    pub fn and(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    pub fn from(self, start: u128) -> Self {
        Self { start: self.start.max(start), ..self }
    }

    pub fn until(self, end: u128) -> Self {
        Self { end: self.end.min(end), ..self }
    }

    /// The span cut at each multiple of `grain`, which is a power of two.
    pub fn split(mut self, grain: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let piece = self.until((self.start | (grain as u128 - 1)) + 1);
            self.start = piece.end;
            (!piece.is_empty()).then_some(piece)
        })
    }

    /// The span grown to multiples of `grain`, which is a power of two.
    pub fn widened(self, grain: usize) -> Self {
        let mask = grain as u128 - 1;
        Self { start: self.start & !mask, end: (self.end + mask) & !mask }
    }

    /// Where the span lies in a buffer whose first byte has the key `origin`.
    pub fn within(self, origin: u128) -> std::ops::Range<usize> {
        (self.start - origin) as usize..(self.end - origin) as usize
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}..{:?}", Key(self.start), Key(self.end))
    }
}
