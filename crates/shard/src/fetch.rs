//! Turning pointers into bytes: from the cache if possible, else from a disk, verified.
//!
//! Misses that lie close together in an extent are read at once. Whatever fails its checksum is read again block by
//! block from every copy, so damage costs only the blocks that have no good copy.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::iter;
use smallvec::SmallVec;
use weft_fabric::{Address, checksum};

use crate::cache::{Claim, Coming, Found, Held, Place};
use crate::entry::Entry;
use crate::in_flight::Token;
use crate::journal::Outcome;
use crate::key::Span;
use crate::pointer::{CHUNK_BYTES, Codec, Pointer};
use crate::{Error, Shard, record};

/// Reading through a gap of this size costs no more than another request.
const GAP_BYTES_MAX: u32 = 32 << 10;
const READ_BYTES_MAX: u32 = 2 << 20;
const READS_AT_ONCE: usize = 256;
/// A sequential read that needs this many requests has met data that was written at random.
const SCATTERED_READS_MIN: usize = 16;
/// Then the neighbourhood of each piece is read, if all of it fits the cache: the reader will come to the rest.
const NEIGHBOURHOOD_BYTES: u32 = 512 << 10;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub type Chunks = SmallVec<[Bytes; 2]>;

/// Where a range's data was at one moment. It stays readable for as long as this exists.
pub struct Located {
    pub(crate) span: Span,
    /// The data in the range, in order.
    pub(crate) pieces: SmallVec<[Entry; 1]>,
    /// The pieces that are not durable yet.
    pub(crate) pending: Vec<(usize, Outcome)>,
    pub(crate) _token: Token,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reader {
    Random,
    Sequential,
    /// Leaves the cache as it is.
    Cleaner,
}

/// How far a piece has got.
pub(crate) enum Progress {
    Unpacked(Bytes),
    Stored(Bytes),
    Coming(Coming),
    Missing,
    /// What was read is wrong, or nothing could be.
    Suspect,
}

/// One request to a disk, for some of the pieces.
struct Read {
    address: Address,
    bytes: u32,
    pieces: SmallVec<[usize; 1]>,
    /// Whether those pieces cover all of it.
    is_dense: bool,
}

fn pointer(piece: &Entry) -> &Pointer {
    piece.pointer().expect("only data is fetched")
}

impl Shard {
    /// Exactly the bytes of the range, with zeros for holes. Sequential readers get read-ahead.
    pub async fn fetch(self: &Arc<Self>, mut located: Located) -> Result<Chunks, Error> {
        for (index, outcome) in std::mem::take(&mut located.pending) {
            record::resolve(&mut located.pieces[index], outcome.wait().await.as_ref().map_err(Error::clone)?);
        }
        let mut progress = self.look_up(&located.pieces);
        let is_cached = progress.iter().all(Progress::is_done);
        let reader = self.read_ahead(located.span, !is_cached);
        if !is_cached {
            Box::pin(self.load(&located.pieces, &mut progress, reader)).await?;
        }
        let (mut chunks, mut position) = (Chunks::new(), located.span.start);
        for (piece, progress) in located.pieces.iter().zip(progress) {
            push_zeros(&mut chunks, (piece.span.start - position) as usize);
            chunks.push(self.unpack(piece, progress, reader)?);
            position = piece.span.end;
        }
        push_zeros(&mut chunks, (located.span.end - position) as usize);
        Ok(chunks)
    }

    pub(crate) fn place(&self, address: Address) -> Place {
        Place::new(self.instance, address)
    }

    pub(crate) fn look_up(&self, pieces: &[Entry]) -> SmallVec<[Progress; 1]> {
        let look_up = |piece: &Entry| {
            let stored = pointer(piece).stored;
            let (cache, place) = (&self.resources.data, self.place(stored.address));
            if stored.codec != Codec::Plain
                && let Some(unpacked) = cache.find_unpacked(place)
            {
                return Progress::Unpacked(unpacked);
            }
            match cache.find(place, stored.bytes) {
                Some(Found::Held(held)) => self.accept(piece, held),
                Some(Found::Coming(coming)) => Progress::Coming(coming),
                None => Progress::Missing,
            }
        };
        pieces.iter().map(look_up).collect()
    }

    fn accept(&self, piece: &Entry, held: Held) -> Progress {
        if held.is_verified || pointer(piece).verifies(piece.span, &held.bytes) {
            return Progress::Stored(held.bytes);
        }
        let stored = pointer(piece).stored;
        self.resources.data.reject(self.place(stored.address), stored.bytes);
        Progress::Suspect
    }

    /// The piece's own bytes, once it is loaded.
    pub(crate) fn unpack(&self, piece: &Entry, progress: Progress, reader: Reader) -> Result<Bytes, Error> {
        let stored = pointer(piece).stored;
        let unpacked = match progress {
            Progress::Unpacked(unpacked) => unpacked,
            Progress::Stored(bytes) => {
                let unpacked = stored.unpack(bytes)?;
                // Otherwise each small read would unpack the whole frame again.
                if stored.codec != Codec::Plain
                    && reader != Reader::Cleaner
                    && piece.span.count() <= unpacked.len() as u64 / 2
                {
                    self.resources.data.insert_unpacked(self.place(stored.address), unpacked.clone());
                    self.resources.trim_cache();
                }
                unpacked
            }
            _ => return Err(Error::Damaged(format!("the data at {} could not be read", stored.address))),
        };
        Ok(stored.trim(piece.span, unpacked))
    }

    /// Completes every piece that can be read, and gives the first error.
    pub(crate) async fn load(&self, pieces: &[Entry], progress: &mut [Progress], reader: Reader) -> Result<(), Error> {
        let mut reads = plan(pieces, progress);
        if reader == Reader::Sequential && reads.len() >= SCATTERED_READS_MIN {
            self.note_fragmented(pieces[0].span.widened(CHUNK_BYTES).start);
            self.widen(&mut reads);
        }
        let claim = |read: &Read| {
            (reader != Reader::Cleaner).then(|| self.resources.data.claim(self.place(read.address), read.bytes))
        };
        let claimed: SmallVec<[_; 1]> = reads.iter().map(|read| (read, claim(read))).collect();
        self.resources.trim_cache();
        let mut results =
            iter(claimed).map(|(read, claim)| self.read_pieces(read, claim, pieces)).buffer_unordered(READS_AT_ONCE);
        while let Some(result) = results.next().await {
            result.into_iter().for_each(|(index, bytes)| progress[index] = Progress::Stored(bytes));
        }
        let mut outcome = Ok(());
        for (piece, progress) in pieces.iter().zip(progress) {
            if matches!(progress, Progress::Coming(_))
                && let Progress::Coming(coming) = std::mem::replace(progress, Progress::Suspect)
                && let Some(held) = coming.wait().await
            {
                *progress = self.accept(piece, held);
            }
            if !progress.is_done() {
                match Box::pin(self.read_carefully(piece)).await {
                    Ok(bytes) => *progress = Progress::Stored(bytes),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
        }
        outcome
    }

    fn widen(&self, reads: &mut Vec<Read>) {
        let extents: BTreeSet<_> = reads.iter().map(|read| read.address.extent).collect();
        let status = |sequence| self.owner.extent(sequence).ok().map(|extent| extent.status());
        let total_bytes: u64 =
            extents.iter().filter_map(|&sequence| status(sequence)).map(|status| u64::from(status.file_bytes)).sum();
        // With each piece in an extent of its own, there is no telling how many more extents there are.
        if total_bytes > self.resources.data_cache_bytes() * 3 / 4 || extents.len() > reads.len() / 2 {
            return;
        }
        for read in reads.iter_mut() {
            if let Some(status) = status(read.address.extent).filter(|status| status.is_sealed) {
                let end =
                    (read.address.offset + read.bytes).next_multiple_of(NEIGHBOURHOOD_BYTES).min(status.file_bytes);
                read.address.offset -= read.address.offset % NEIGHBOURHOOD_BYTES;
                (read.bytes, read.is_dense) = (end - read.address.offset, false);
            }
        }
        reads.dedup_by(|next, read| read.absorb(next, 0));
    }

    /// Gives the stored bytes of those pieces that verify.
    async fn read_pieces(
        &self,
        read: &Read,
        claim: Option<Claim<'_>>,
        pieces: &[Entry],
    ) -> SmallVec<[(usize, Bytes); 1]> {
        let Ok(extent) = self.owner.extent(read.address.extent) else { return SmallVec::new() };
        let Some(bytes) = extent.read_unverified(read.address.offset, read.bytes).await else { return SmallVec::new() };
        let verified = read.pieces.iter().filter_map(|&index| {
            let (piece, stored) = (&pieces[index], pointer(&pieces[index]).stored);
            let start = (stored.address.offset - read.address.offset) as usize;
            let part = bytes.slice(start..start + stored.bytes as usize);
            pointer(piece).verifies(piece.span, &part).then_some((index, part))
        });
        let verified: SmallVec<_> = verified.collect();
        if let Some(claim) = claim.filter(|_| verified.len() == read.pieces.len()) {
            claim.fulfil(Held { bytes, is_verified: read.is_dense });
        }
        verified
    }

    async fn read_carefully(&self, piece: &Entry) -> Result<Bytes, Error> {
        let address = pointer(piece).stored.address;
        let (extent, mut stored) = (self.owner.extent(address.extent)?, Vec::new());
        if let Some(bytes) = extent.read_unverified(address.offset, pointer(piece).stored.bytes).await {
            stored = bytes.to_vec();
        }
        stored.resize(pointer(piece).stored.bytes as usize, 0);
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

impl Progress {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Unpacked(_) | Self::Stored(_))
    }
}

impl Read {
    /// Takes over a read that does not start before this one, if it is near enough.
    fn absorb(&mut self, next: &Self, gap_bytes_max: u32) -> bool {
        let (end, next_end) = (self.address.offset + self.bytes, next.address.offset + next.bytes);
        let is_near = next.address.extent == self.address.extent && next.address.offset <= end + gap_bytes_max;
        let is_absorbed = is_near && (next_end <= end || next_end - self.address.offset <= READ_BYTES_MAX);
        if is_absorbed {
            self.is_dense &= next.is_dense && next.address.offset <= end;
            self.bytes = end.max(next_end) - self.address.offset;
            self.pieces.extend_from_slice(&next.pieces);
        }
        is_absorbed
    }
}

fn plan(pieces: &[Entry], progress: &[Progress]) -> Vec<Read> {
    let missing = pieces.iter().enumerate().filter(|&(index, _)| matches!(progress[index], Progress::Missing));
    let mut reads: Vec<_> = missing
        .map(|(index, piece)| {
            let stored = pointer(piece).stored;
            Read { address: stored.address, bytes: stored.bytes, pieces: SmallVec::from_buf([index]), is_dense: true }
        })
        .collect();
    reads.sort_unstable_by_key(|read| read.address);
    reads.dedup_by(|next, read| read.absorb(next, GAP_BYTES_MAX));
    reads
}

fn push_zeros(chunks: &mut Chunks, bytes: usize) {
    chunks.extend(
        (0..bytes).step_by(ZEROS.len()).map(|done| Bytes::from_static(&ZEROS[..ZEROS.len().min(bytes - done)])),
    );
}
