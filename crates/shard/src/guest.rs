//! Reading a range on a node that does not own its shard: the owner gives pointers, and the guest reads the replicas.
//!
//! The pointers say what the range held at one moment, and name only acknowledged bytes, which never change. So the
//! guest caches by address, and needs no word of later writes. The owner keeps nothing alive for it: if the bytes are
//! gone by then, the guest has no answer and must ask again.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weft_fabric::{Address, ExtentMark, ShardId};

use crate::cache::{Claim, Found, Purpose, Shelf, UNCOPIED_BYTES_MIN};
use crate::entry::Entry;
use crate::fetch::push_zeros;
use crate::key::Span;
use crate::load::{Read, SCATTERED_READS_MIN, pointer};
use crate::pointer::{BLOCK_BYTES, CHUNK_BYTES};
use crate::resources::Resources;
use crate::{Chunks, Engine, Error, IO_BYTES_MAX, Key, View, record};

/// Bounds the owner's reply to some 16 KiB. One for each block of a MiB fits.
const PIECES_MAX: usize = CHUNK_BYTES / BLOCK_BYTES;
/// Of what lies ahead, pointers come with one read for this much: more than it takes, so that the lead grows.
const AHEAD_BYTES_MAX: u64 = 2 << 20;

/// Where the bytes of a range are stored, and their checksums.
#[derive(Serialize, Deserialize)]
pub struct Pointers {
    start: u128,
    bytes: u32,
    extents: Vec<ExtentMark>,
    /// As in a journal record. Between them are holes.
    pieces: Vec<u8>,
}

impl View<'_> {
    /// For [`Engine::fetch`] on any node. `None` if only the owner can read the range, since a change to it is not
    /// durable yet, or if the owner does it better, since it is scattered. At most [`IO_BYTES_MAX`].
    pub fn point(&mut self, from: Key, bytes: u32) -> Result<Option<Pointers>, Error> {
        assert!(bytes as usize <= IO_BYTES_MAX);
        self.point_at(from.span(bytes.into()))
    }

    /// For [`Engine::prefetch`], with what [`Engine::foresee`] gave. The reader will meet any error itself.
    pub fn point_ahead(&mut self, from: Key, bytes: u64) -> Vec<Pointers> {
        let chunks = from.span(bytes.min(IO_BYTES_MAX as u64)).split(CHUNK_BYTES);
        chunks.filter_map(|chunk| self.point_at(chunk).ok()?).collect()
    }

    fn point_at(&mut self, span: Span) -> Result<Option<Pointers>, Error> {
        if self.is_pending(span) {
            return Ok(None);
        }
        let pieces: Vec<_> = self.pieces(span)?.into_iter().map(|(piece, _)| piece).collect();
        if pieces.len() > PIECES_MAX {
            return Ok(None);
        }
        let mut reads = Read::gather(pieces.iter().enumerate().map(|(index, piece)| Read::of(index, piece)).collect());
        if reads.len() >= SCATTERED_READS_MIN {
            return Ok(None);
        }
        reads.dedup_by_key(|read| read.address.extent);
        let extents =
            reads.iter().map(|read| self.shard().owner.mark(read.address.extent)).collect::<Result<_, _>>()?;
        Ok(Some(Pointers { start: span.start, bytes: span.count() as u32, extents, pieces: record::encode(0, pieces) }))
    }
}

impl Pointers {
    fn span(&self) -> Span {
        Key(self.start).span(self.bytes.into())
    }

    /// `None` if the range is a hole.
    fn trail(&self) -> Option<Span> {
        Some(trail(self.extents.first()?.id.shard, self.span()))
    }

    fn pieces(&self) -> Option<Vec<Entry>> {
        let (_, pieces) = record::decode(&self.pieces, Address::default()).ok()?;
        let is_inside = |piece: &Entry| piece.pointer().is_some() && piece.span.and(self.span()) == piece.span;
        pieces.iter().all(is_inside).then_some(pieces)
    }

    fn extent(&self, address: Address) -> Option<ExtentMark> {
        self.extents.iter().copied().find(|mark| mark.id.sequence == address.extent)
    }

    /// Where a piece's stored bytes are in the cache.
    fn shelved(&self, piece: &Entry) -> Option<Span> {
        let stored = pointer(piece).stored;
        let start = u128::from(self.extent(stored.address)?.salt) << 64 | u128::from(stored.address.offset);
        Some(Span { start, end: start + u128::from(stored.bytes) })
    }
}

/// Keeps the readers of different shards apart.
fn trail(shard: ShardId, span: Span) -> Span {
    let mask = u128::from(shard.0 >> 1) << 64;
    Span { start: span.start ^ mask, end: span.end ^ mask }
}

impl Engine {
    /// Notes a read that is about to ask for pointers, and gives the offsets that are worth loading ahead of it.
    pub fn foresee(&self, shard: ShardId, from: Key, bytes: u32) -> Range<u64> {
        let (span, bytes_max) = (from.span(bytes.into()), self.resources.ahead_room_bytes().min(AHEAD_BYTES_MAX));
        match self.guest_trails.lock().follow(trail(shard, span), false, bytes_max) {
            // Whole chunks, so that no later read finds a piece cached in two halves.
            Some((ahead, _)) if !ahead.is_empty() => {
                let ahead = ahead.widened(CHUNK_BYTES);
                Key(ahead.start).offset()..Key(ahead.end).offset()
            }
            _ => 0..0,
        }
    }

    /// Exactly the bytes of the range, with zeros for holes. `None` on any trouble, which is the owner's to judge.
    pub async fn fetch(&self, pointers: &Pointers) -> Option<Chunks> {
        let (span, pieces) = (pointers.span(), pointers.pieces()?);
        let (found, wanted) = self.resources.look_up(pointers, &pieces, Purpose::Read)?;
        if !wanted.is_empty() {
            self.guest_trails.lock().note_miss(pointers.trail()?);
            // Its own claims come first, so that two readers cannot wait for each other.
            Box::pin(self.resources.bring(pointers, &pieces, wanted)).await;
        }
        let (mut chunks, mut position) = (Chunks::new(), span.start);
        for (piece, found) in pieces.iter().zip(found) {
            let stored = match found {
                Found::Held(stored) => stored,
                Found::Coming(coming) => coming.wait().await?,
            };
            push_zeros(&mut chunks, (piece.span.start - position) as usize);
            chunks.push(pointer(piece).stored.unpack(piece.span, stored).ok()?);
            position = piece.span.end;
        }
        push_zeros(&mut chunks, (span.end - position) as usize);
        self.resources.statistics.lock().direct_reads += 1;
        Some(chunks)
    }

    /// Brings the range into the cache in the background.
    pub fn prefetch(&self, pointers: Pointers) {
        let (Some(pieces), Some(trail)) = (pointers.pieces(), pointers.trail()) else { return };
        let purpose = self.resources.purpose(&self.guest_trails, Shelf::Foreign, trail);
        let found = self.resources.look_up(&pointers, &pieces, purpose);
        let Some((_, wanted)) = found.filter(|(_, wanted)| !wanted.is_empty()) else { return };
        let (resources, bytes) = (Arc::clone(&self.resources), pointers.bytes.into());
        resources.reading_ahead_bytes.replace(0, bytes);
        self.resources.world.spawn(Box::pin(async move {
            resources.bring(&pointers, &pieces, wanted).await;
            resources.reading_ahead_bytes.replace(bytes, 0);
        }));
    }
}

/// The pieces that a reader must bring itself, by their numbers and in that order.
type Wanted = Vec<(usize, Claim)>;

impl Resources {
    /// The stored bytes of each piece. Those that are claimed come once the claim is fulfilled.
    fn look_up(&self, pointers: &Pointers, pieces: &[Entry], purpose: Purpose) -> Option<(Vec<Found>, Wanted)> {
        let (mut found, mut wanted) = (Vec::with_capacity(pieces.len()), Wanted::new());
        for (index, piece) in pieces.iter().enumerate() {
            let span = pointers.shelved(piece)?;
            found.push(self.data.whole(Shelf::Foreign, span, purpose).unwrap_or_else(|| {
                let claim = self.data.claim(Shelf::Foreign, span, purpose);
                let coming = claim.coming(span);
                wanted.push((index, claim));
                Found::Coming(coming)
            }));
        }
        Some((found, wanted))
    }

    /// Fulfils the claims for which some replica has right bytes, and drops the others.
    async fn bring(&self, pointers: &Pointers, pieces: &[Entry], wanted: Wanted) {
        self.trim_cache();
        let reads = Read::gather(wanted.iter().map(|&(index, _)| Read::of(index, &pieces[index])).collect());
        let copies = join_all(reads.iter().map(|read| self.read_verified(pointers, pieces, read))).await;
        for (index, claim) in wanted {
            if let Some((read, Some(copy))) = reads.iter().zip(&copies).find(|(read, _)| read.pieces.contains(&index)) {
                let stored = copy.slice(read.range_of(&pieces[index]));
                // A slice would pin the whole buffer, which nobody counts once its neighbours are evicted.
                let is_alone = read.pieces.len() == 1 && stored.len() >= UNCOPIED_BYTES_MIN;
                claim.fulfil(if is_alone { stored } else { Bytes::copy_from_slice(&stored) });
            }
        }
    }

    async fn read_verified(&self, pointers: &Pointers, pieces: &[Entry], read: &Read) -> Option<Bytes> {
        let is_right = |copy: &[u8]| {
            let mut pieces = read.pieces.iter().map(|&index| &pieces[index]);
            pieces.all(|piece| pointer(piece).verifies(piece.span, &copy[read.range_of(piece)]))
        };
        self.fabric.read_as_guest(pointers.extent(read.address)?, read.address.offset, read.bytes, is_right).await
    }
}
