//! The work on a write that needs no lock: zero blocks become holes, frames are compressed, and all is checksummed.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytes::Bytes;
use smallvec::SmallVec;
use weft_fabric::{Address, Sequence};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::entry::{Entry, Value};
use crate::key::Span;
use crate::pointer::{BLOCK_BYTES, CHUNK_BYTES, Codec, FRAME_BYTES, Pointer};
use crate::{IO_BYTES_MAX, Key, Shard};

const COMPRESSED_BYTES_MIN: usize = 256;
/// A frame stays plain unless compressing saves one part in this many.
const SAVED_FRACTION_MIN: usize = 8;
/// Frames left plain, unseen, after one that looked compressible and was not.
const FRAMES_SKIPPED_AFTER_FAILURE: u32 = 3;
/// After this many such frames in a row, over all of a shard's writes, only a part of them is tried until one shrinks.
const FAILURES_MAX: u32 = 16;
const TRIED_FRACTION: u32 = 16;
const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 16;
/// The samples of random data hold 162 different byte values, give or take 5. A quarter of zeros brings that to 135.
const DISTINCT_BYTES_MAX: usize = 144;

/// A write that is ready for [`crate::Transaction::write`].
#[derive(Clone)]
pub struct Prepared {
    /// In order and without gaps. Their addresses are offsets into `stored`.
    pub(crate) entries: SmallVec<[Entry; 1]>,
    pub(crate) stored: Bytes,
    pub(crate) plain: Bytes,
}

/// The frames that have looked compressible since one last was.
#[derive(Default)]
pub(crate) struct Failures(AtomicU32);

impl Shard {
    /// `data` may be up to [`IO_BYTES_MAX`] long. If none of it shrinks, it is not copied.
    pub fn prepare(&self, from: Key, data: Bytes) -> Prepared {
        assert!(data.len() <= IO_BYTES_MAX);
        Prepared::pack(from.span(data.len() as u64), data, true, &self.compression_failures)
    }
}

impl Failures {
    /// Counts a frame as failed, and says whether it is worth trying.
    fn admit(&self) -> bool {
        let count = self.0.fetch_add(1, Relaxed);
        count < FAILURES_MAX || count.is_multiple_of(TRIED_FRACTION)
    }
}

impl Prepared {
    /// The bytes that are not holes.
    pub fn mapped_bytes(&self) -> u64 {
        self.entries.iter().filter(|entry| entry.pointer().is_some()).map(|entry| entry.span.count()).sum()
    }

    /// Tells different contents apart, as well as their checksums do, without another pass over them.
    pub fn fingerprint(&self) -> u64 {
        self.entries.iter().fold(0, |hash, entry| {
            xxh3_64_with_seed(entry.pointer().map_or(&[], |pointer| &pointer.checksums), hash ^ entry.span.end as u64)
        })
    }

    pub(crate) fn pack(span: Span, data: Bytes, makes_holes: bool, failures: &Failures) -> Self {
        let mut packer = Packer {
            data: &data,
            origin: span.start,
            plain_from: span.start,
            entries: SmallVec::new(),
            packed: None,
            skipped: 0,
            failures,
        };
        for frame in span.split(FRAME_BYTES) {
            let mut rest = frame;
            for block in frame.split(BLOCK_BYTES).filter(|_| makes_holes) {
                if data[block.within(span.start)] == [0; BLOCK_BYTES] {
                    packer.try_compress(rest.until(block.start));
                    packer.add_hole(block);
                    rest.start = block.end;
                }
            }
            packer.try_compress(rest);
        }
        packer.add_plain(span.end);
        let Packer { entries, packed, .. } = packer;
        Self { entries, stored: packed.map_or_else(|| data.clone(), Bytes::from), plain: data }
    }
}

struct Packer<'a> {
    data: &'a [u8],
    origin: u128,
    /// Where the data begins that has no entry yet.
    plain_from: u128,
    entries: SmallVec<[Entry; 1]>,
    /// The bytes to store, from the moment that they differ from `data`.
    packed: Option<Vec<u8>>,
    skipped: u32,
    failures: &'a Failures,
}

impl Packer<'_> {
    fn add_plain(&mut self, end: u128) {
        for span in (Span { start: self.plain_from, end }).split(CHUNK_BYTES) {
            self.add(span, Codec::Plain, &self.data[span.within(self.origin)]);
        }
    }

    /// Ends the plain data before `span`, which will be stored differently.
    fn diverge(&mut self, span: Span) {
        self.add_plain(span.start);
        self.packed.get_or_insert_with(|| self.data[..span.within(self.origin).start].to_vec());
    }

    fn add_hole(&mut self, span: Span) {
        self.diverge(span);
        match self.entries.last_mut() {
            Some(last) if last.value == Value::Hole => last.span.end = span.end,
            _ => self.entries.push(Entry { span, generation: 0, value: Value::Hole }),
        }
        self.plain_from = span.end;
    }

    fn try_compress(&mut self, span: Span) {
        let plain = &self.data[span.within(self.origin)];
        if self.skipped > 0 {
            self.skipped -= 1;
        } else if plain.len() >= COMPRESSED_BYTES_MIN && looks_compressible(plain) && self.failures.admit() {
            let compressed = lz4_flex::block::compress(plain);
            if compressed.len() <= plain.len() - plain.len() / SAVED_FRACTION_MIN {
                self.failures.0.store(0, Relaxed);
                self.diverge(span);
                self.add(span, Codec::Lz4 { plain_bytes: plain.len() as u32 }, &compressed);
            } else {
                self.skipped = FRAMES_SKIPPED_AFTER_FAILURE;
            }
        }
    }

    fn add(&mut self, span: Span, codec: Codec, bytes: &[u8]) {
        let offset = self.packed.as_ref().map_or(span.within(self.origin).start, Vec::len) as u32;
        if let Some(packed) = &mut self.packed {
            packed.extend_from_slice(bytes);
        }
        let pointer = Pointer::new(span, Address { extent: Sequence::default(), offset }, codec, bytes);
        self.entries.push(Entry { span, generation: 0, value: Value::Data(pointer) });
        self.plain_from = span.end;
    }
}

/// A guess that costs a hundredth of trying.
fn looks_compressible(data: &[u8]) -> bool {
    let stride = data.len() / SAMPLES;
    let mut is_seen = [0u8; 256];
    for sample in 0..SAMPLES {
        // Each from another part of its stride, so that data made of fixed-size records shows all its sides.
        let start = sample * stride + sample * 0x9e3 % (stride - SAMPLE_BYTES + 1);
        data[start..][..SAMPLE_BYTES].iter().for_each(|&byte| is_seen[usize::from(byte)] = 1);
    }
    is_seen.iter().map(|&seen| usize::from(seen)).sum::<usize>() <= DISTINCT_BYTES_MAX
}
