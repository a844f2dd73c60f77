//! Where a range of data is stored, and how to check and unpack it.
//!
//! Plain data has a checksum for each block, so a pointer can be cut without reading anything. Blocks end where the
//! object's offset is a multiple of 4 KiB. Compressed data is one frame with one checksum.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use weft_fabric::{Address, checksum};

use crate::Error;
use crate::key::Span;

pub(crate) const BLOCK_BYTES: usize = 4 << 10;
pub(crate) const FRAME_BYTES: usize = 64 << 10;
/// No pointer crosses a multiple of this.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;
const CHECKSUM_BYTES: usize = 4;
/// What a pointer takes of its append's summary. Counting it keeps an extent of tiny ranges from looking empty.
const SUMMARY_BYTES: u64 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Codec {
    Plain,
    Lz4 { plain_bytes: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub address: Address,
    pub bytes: u32,
    /// Unpacked bytes that come before the pointer's range.
    pub skip: u32,
    pub codec: Codec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    pub stored: Stored,
    /// Little-endian, one after another.
    pub checksums: SmallVec<[u8; 16]>,
}

impl Pointer {
    /// For `bytes`, which hold exactly `span` and will be stored at `address`.
    pub fn new(span: Span, address: Address, codec: Codec, bytes: &[u8]) -> Self {
        let stored = Stored { address, bytes: bytes.len() as u32, skip: 0, codec };
        let mut pointer =
            Self { stored, checksums: SmallVec::with_capacity(bytes.len() / BLOCK_BYTES * CHECKSUM_BYTES) };
        for unit in stored.units(span) {
            pointer.checksums.extend_from_slice(&checksum(&bytes[unit]).to_le_bytes());
        }
        pointer
    }

    /// The pointer for `part` of its `span`.
    pub fn clipped(&self, span: Span, part: Span) -> Self {
        let whole = self.stored.unpacked_span(span);
        if self.stored.codec != Codec::Plain {
            let stored = Stored { skip: (part.start - whole.start) as u32, ..self.stored };
            return Self { stored, checksums: self.checksums.clone() };
        }
        let blocks = part.widened(BLOCK_BYTES);
        let kept = blocks.and(whole);
        let checksums = blocks.within(whole.widened(BLOCK_BYTES).start);
        let per_checksum = BLOCK_BYTES / CHECKSUM_BYTES;
        let stored = Stored {
            address: self.stored.address.plus((kept.start - whole.start) as u32),
            bytes: kept.count() as u32,
            skip: (part.start - kept.start) as u32,
            codec: Codec::Plain,
        };
        let checksums =
            SmallVec::from_slice(&self.checksums[checksums.start / per_checksum..checksums.end / per_checksum]);
        Self { stored, checksums }
    }

    /// Each checksummed part of the stored bytes, with its checksum.
    pub fn units(&self, span: Span) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.stored.units(span).zip(self.checksums.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)))
    }

    pub fn verifies(&self, span: Span, stored: &[u8]) -> bool {
        self.units(span).all(|(unit, expected)| checksum(&stored[unit]) == expected)
    }

    /// Whether a pointer that was read from a disk agrees with itself, so that using it cannot go out of bounds.
    pub fn is_consistent(&self, span: Span) -> bool {
        let (length, skip) = (span.end - span.start, u128::from(self.stored.skip));
        let fits = skip <= span.start && skip + length <= self.stored.unpacked_bytes().min(CHUNK_BYTES as u32).into();
        let units = || match self.stored.codec {
            Codec::Plain => self.stored.unpacked_span(span).widened(BLOCK_BYTES).count() as usize / BLOCK_BYTES,
            Codec::Lz4 { .. } => 1,
        };
        fits && self.checksums.len() == units() * CHECKSUM_BYTES
    }
}

impl Stored {
    fn unpacked_bytes(self) -> u32 {
        match self.codec {
            Codec::Plain => self.bytes,
            Codec::Lz4 { plain_bytes } => plain_bytes,
        }
    }

    fn unpacked_span(self, span: Span) -> Span {
        let start = span.start - u128::from(self.skip);
        Span { start, end: start + u128::from(self.unpacked_bytes()) }
    }

    fn units(self, span: Span) -> impl Iterator<Item = Range<usize>> {
        let total = self.bytes as usize;
        let mut start = 0;
        let mut end = match self.codec {
            Codec::Plain => BLOCK_BYTES - self.unpacked_span(span).start as usize % BLOCK_BYTES,
            Codec::Lz4 { .. } => total,
        };
        std::iter::from_fn(move || {
            let unit = start..end.min(total);
            (start, end) = (end, end + BLOCK_BYTES);
            (!unit.is_empty()).then_some(unit)
        })
    }

    /// How much of its extent the pointer keeps alive. Never 0.
    pub fn live_bytes(self, span: Span) -> u64 {
        (span.count() * u64::from(self.bytes)).div_ceil(self.unpacked_bytes().into()) + SUMMARY_BYTES
    }

    /// The bytes of `span`, given the verified `stored` bytes.
    pub fn unpack(self, span: Span, stored: Bytes) -> Result<Bytes, Error> {
        let unpacked = match self.codec {
            Codec::Plain => stored,
            Codec::Lz4 { plain_bytes } => lz4_flex::block::decompress(&stored, FRAME_BYTES.min(plain_bytes as usize))
                .ok()
                .filter(|plain| plain.len() == plain_bytes as usize)
                .ok_or_else(|| Error::Damaged(format!("the frame at {} does not unpack", self.address)))?
                .into(),
        };
        Ok(unpacked.slice(span.within(self.unpacked_span(span).start)))
    }
}
