//! Reading what pointers point to from the disks, verified and unpacked.
//!
//! Pieces that lie close together in an extent are read at once. Whatever fails its checksum is read again block by
//! block from every copy, so damage costs only the blocks that have no good copy.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::iter;
use weft_fabric::{Address, checksum};

use crate::cache::{Claim, Coming, Found, Purpose, Shelf};
use crate::entry::Entry;
use crate::key::Span;
use crate::pointer::Pointer;
use crate::{Error, Shard};

/// Reading through a gap of this size costs no more than another request.
const GAP_BYTES_MAX: u32 = 32 << 10;
const READ_BYTES_MAX: u32 = 2 << 20;
const READS_AT_ONCE: usize = 256;
/// A sequential read that needs this many requests has met data that was written at random.
pub(crate) const SCATTERED_READS_MIN: usize = 16;
/// Then the neighbourhood of each piece is read, if all of it fits the cache: the reader will come to the rest.
const NEIGHBOURHOOD_BYTES: u32 = 512 << 10;

/// One request to a disk, for some of the pieces.
pub(crate) struct Read {
    pub address: Address,
    pub bytes: u32,
    pub pieces: Vec<usize>,
    is_widened: bool,
}

pub(crate) fn pointer(piece: &Entry) -> &Pointer {
    piece.pointer().expect("only data is loaded")
}

/// Where stored bytes are on the cache's shelf of extents.
fn shelved(address: Address, bytes: u32) -> Span {
    let start = u128::from(address.extent.0) << 32 | u128::from(address.offset);
    Span { start, end: start + u128::from(bytes) }
}

impl Shard {
    /// The bytes of each piece.
    pub(crate) async fn load(&self, pieces: &[&Entry], is_sequential: bool) -> Vec<Result<Bytes, Error>> {
        let (cache, shelf) = (&self.resources.data, Shelf::Extents(self.instance));
        let (mut stored, mut reads) = (vec![None; pieces.len()], Vec::new());
        let mut awaited: Vec<(usize, Coming)> = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            let (address, bytes) = (pointer(piece).stored.address, pointer(piece).stored.bytes);
            match is_sequential.then(|| cache.whole(shelf, shelved(address, bytes), Purpose::Read)).flatten() {
                Some(Found::Held(bytes)) => stored[index] = Some(bytes),
                Some(Found::Coming(coming)) => awaited.push((index, coming)),
                None => reads.push(Read::of(index, piece)),
            }
        }
        let from_shelf = pieces.len() - reads.len();
        let mut reads = Read::gather(reads);
        if is_sequential && reads.len() + from_shelf >= SCATTERED_READS_MIN {
            self.fragmented.lock().note(pieces[0].span.start);
            self.widen(&mut reads, pieces);
        }

        let claim = |read: &Read| {
            read.is_widened.then(|| cache.claim(shelf, shelved(read.address, read.bytes), Purpose::Background))
        };
        let claimed: Vec<_> = reads.iter().map(|read| (read, claim(read))).collect();
        let mut results = iter(claimed)
            .map(async |(read, claim)| (read, self.read_once(read, claim).await))
            .buffer_unordered(READS_AT_ONCE);
        while let Some((read, bytes)) = results.next().await {
            for &index in &read.pieces {
                stored[index] = bytes.as_ref().map(|bytes| bytes.slice(read.range_of(pieces[index])));
            }
        }
        for (index, coming) in awaited {
            stored[index] = coming.wait().await;
        }

        let mut loaded = Vec::with_capacity(pieces.len());
        for (piece, stored) in pieces.iter().zip(stored) {
            let verified = match stored {
                Some(stored) if pointer(piece).verifies(piece.span, &stored) => Ok(stored),
                suspect => Box::pin(self.read_carefully(piece, suspect)).await,
            };
            loaded.push(verified.and_then(|stored| pointer(piece).stored.unpack(piece.span, stored)));
        }
        loaded
    }

    fn widen(&self, reads: &mut Vec<Read>, pieces: &[&Entry]) {
        let extents: BTreeSet<_> = pieces.iter().map(|piece| pointer(piece).stored.address.extent).collect();
        let status = |sequence| self.owner.extent(sequence).ok().map(|extent| extent.status());
        let total_bytes: u64 =
            extents.iter().filter_map(|&sequence| status(sequence)).map(|status| u64::from(status.file_bytes)).sum();
        // With each piece in an extent of its own, there is no telling how many more extents there are.
        if total_bytes > self.resources.data_cache_bytes() * 3 / 4 || extents.len() > pieces.len() / 2 {
            return;
        }
        for read in reads.iter_mut() {
            if let Some(status) = status(read.address.extent).filter(|status| status.is_sealed) {
                let end =
                    (read.address.offset + read.bytes).next_multiple_of(NEIGHBOURHOOD_BYTES).min(status.file_bytes);
                read.address.offset -= read.address.offset % NEIGHBOURHOOD_BYTES;
                (read.bytes, read.is_widened) = (end - read.address.offset, true);
            }
        }
        reads.dedup_by(|next, read| read.absorb(next, 0));
    }

    async fn read_once(&self, read: &Read, claim: Option<Claim>) -> Option<Bytes> {
        if claim.is_some() {
            self.resources.trim_cache();
        }
        let bytes =
            self.owner.extent(read.address.extent).ok()?.read_unverified(read.address.offset, read.bytes).await?;
        claim.into_iter().for_each(|claim| claim.fulfil(bytes.clone()));
        Some(bytes)
    }

    async fn read_carefully(&self, piece: &Entry, suspect: Option<Bytes>) -> Result<Bytes, Error> {
        let (address, bytes) = (pointer(piece).stored.address, pointer(piece).stored.bytes);
        let extent = self.owner.extent(address.extent)?;
        let Some(mut stored) = suspect.map(Vec::from) else {
            // All at once, from whichever disk answers, unless it takes several to make a right whole.
            return match extent.read(address.offset, bytes, |stored| pointer(piece).verifies(piece.span, stored)).await
            {
                Err(_) if pointer(piece).units(piece.span).count() > 1 => {
                    Box::pin(self.read_carefully(piece, Some(vec![0; bytes as usize].into()))).await
                }
                whole => Ok(whole?),
            };
        };
        for (unit, expected) in pointer(piece).units(piece.span) {
            if checksum(&stored[unit.clone()]) != expected {
                let right = extent
                    .read(address.offset + unit.start as u32, unit.len() as u32, |bytes| checksum(bytes) == expected);
                stored[unit].copy_from_slice(&right.await?);
            }
        }
        Ok(stored.into())
    }
}

impl Read {
    /// For the piece with this number alone.
    pub fn of(index: usize, piece: &Entry) -> Self {
        let stored = pointer(piece).stored;
        Self { address: stored.address, bytes: stored.bytes, pieces: vec![index], is_widened: false }
    }

    /// As few as give the same, in the order of their addresses.
    pub fn gather(mut reads: Vec<Self>) -> Vec<Self> {
        reads.sort_unstable_by_key(|read| read.address);
        reads.dedup_by(|next, read| read.absorb(next, GAP_BYTES_MAX));
        reads
    }

    /// Where one of its pieces lies in what it gives.
    pub fn range_of(&self, piece: &Entry) -> Range<usize> {
        let stored = pointer(piece).stored;
        let start = (stored.address.offset - self.address.offset) as usize;
        start..start + stored.bytes as usize
    }

    /// Takes over a read that does not start before this one, if it is near enough.
    fn absorb(&mut self, next: &Self, gap_bytes_max: u32) -> bool {
        let (end, next_end) = (self.address.offset + self.bytes, next.address.offset + next.bytes);
        let is_near = next.address.extent == self.address.extent && next.address.offset <= end + gap_bytes_max;
        let is_absorbed = is_near && (next_end <= end || next_end - self.address.offset <= READ_BYTES_MAX);
        if is_absorbed {
            self.bytes = end.max(next_end) - self.address.offset;
            self.pieces.extend_from_slice(&next.pieces);
        }
        is_absorbed
    }
}
