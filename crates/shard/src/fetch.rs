//! Reading a range of an object: finding it under the shard's lock, and then getting what is not cached.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::cache::{Claim, Coming, Found, Purpose, Shelf, UNCOPIED_BYTES_MIN};
use crate::entry::Entry;
use crate::in_flight::Token;
use crate::journal::Outcome;
use crate::key::Span;
use crate::pointer::{Codec, FRAME_BYTES};
use crate::{Error, IO_BYTES_MAX, Key, Shard, View, record};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub type Chunks = SmallVec<[Bytes; 2]>;

/// What a range held at one moment. It stays readable for as long as this exists.
pub struct Located {
    span: Span,
    /// In order. Between them are holes.
    parts: SmallVec<[(Span, Part); 1]>,
    _token: Option<Token>,
}

enum Part {
    Ready(Bytes),
    Wanted(Box<Wanted>),
}

struct Wanted {
    /// Adjacent pointers. The outer ones may reach beyond the part.
    pieces: Vec<Entry>,
    source: Source,
}

enum Source {
    /// This reader reads them, and fills the cache.
    Claimed(Claim),
    /// Another reader does.
    Coming(Coming),
    /// The one piece is in a batch that is not durable yet.
    Pending(Outcome),
    Uncached,
}

impl View<'_> {
    /// For [`Shard::fetch`]. At most [`IO_BYTES_MAX`].
    pub fn locate(&mut self, from: Key, bytes: u32) -> Result<Located, Error> {
        assert!(bytes as usize <= IO_BYTES_MAX);
        self.locate_span(from.span(bytes.into()), Purpose::Read)
    }

    pub(crate) fn locate_span(&mut self, span: Span, purpose: Purpose) -> Result<Located, Error> {
        let mut located = Located { span, parts: SmallVec::new(), _token: None };
        if self.is_pending(located.span) {
            for (piece, outcome) in self.pieces(located.span)? {
                self.want(&mut located, piece.span, vec![piece], outcome.map_or(Source::Uncached, Source::Pending));
            }
            return Ok(located);
        }
        let (cache, shelf) = (&self.shard().resources.data, Shelf::Objects(self.shard().instance));
        let mut rest = located.span;
        while !rest.is_empty() {
            let first = cache.first(shelf, rest, purpose);
            let gap = rest.until(first.as_ref().map_or(rest.end, |(span, _)| span.start));
            if !gap.is_empty() {
                let pieces = self.whole_frames(gap)?;
                for run in pieces.chunk_by(|piece, next| piece.span.end == next.span.start) {
                    let claim = Source::Claimed(cache.claim(shelf, joined(run), purpose));
                    self.want(&mut located, joined(run).and(gap), run.to_vec(), claim);
                }
            }
            let Some((span, found)) = first else { break };
            match found {
                Found::Held(bytes) => located.parts.push((span, Part::Ready(bytes))),
                Found::Coming(coming) => {
                    // In case the other reader fails.
                    let pieces = self.pieces(span)?.into_iter().map(|(piece, _)| piece).collect();
                    self.want(&mut located, span, pieces, Source::Coming(coming));
                }
            }
            rest.start = span.end;
        }
        Ok(located)
    }

    fn want(&self, located: &mut Located, span: Span, pieces: Vec<Entry>, source: Source) {
        located._token.get_or_insert_with(|| self.token());
        located.parts.push((span, Part::Wanted(Box::new(Wanted { pieces, source }))));
    }

    /// The data in `span`, each piece with its batch if that is not durable yet.
    pub(crate) fn pieces(&mut self, span: Span) -> Result<Vec<(Entry, Option<Outcome>)>, Error> {
        let mut pieces = Vec::new();
        self.visit(span, |entry, outcome| {
            pieces.extend(entry.pointer().is_some().then(|| (entry, outcome.cloned())));
            ControlFlow::Continue(())
        })?;
        Ok(pieces)
    }

    /// The data in `span`, and what else is live of compressed frames at its ends, since they are unpacked anyway.
    fn whole_frames(&mut self, span: Span) -> Result<Vec<Entry>, Error> {
        let mut pieces: Vec<_> = self.pieces(span)?.into_iter().map(|(piece, _)| piece).collect();
        for piece in &mut pieces {
            let is_cut = (piece.span.start == span.start || piece.span.end == span.end)
                && piece.span != piece.span.widened(FRAME_BYTES);
            if is_cut && piece.pointer().is_some_and(|pointer| pointer.stored.codec != Codec::Plain) {
                // After a miss this runs again, and a lost neighbour is not this reader's concern.
                let neighbours = self.pieces(piece.span.widened(FRAME_BYTES)).unwrap_or_default();
                if let Some((wider, _)) =
                    neighbours.into_iter().find(|(wider, _)| wider.span.and(piece.span) == piece.span)
                {
                    *piece = wider;
                }
            }
        }
        Ok(pieces)
    }
}

pub(crate) fn joined(run: &[Entry]) -> Span {
    Span { start: run[0].span.start, end: run[run.len() - 1].span.end }
}

/// The bytes of adjacent pieces in one buffer that pins little else.
pub(crate) fn join(pieces: impl Iterator<Item = Result<Bytes, Error>>) -> Result<Bytes, Error> {
    // All are taken, even after an error, since the caller goes on with those that follow.
    let pieces = pieces.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(match &pieces[..] {
        [only] if only.len() >= UNCOPIED_BYTES_MIN => only.clone(),
        _ => pieces.concat().into(),
    })
}

impl Located {
    fn is_ready(&self) -> bool {
        self.parts.iter().all(|(_, part)| matches!(part, Part::Ready(_)))
    }
}

impl Shard {
    /// Exactly the bytes of the range, with zeros for holes. Sequential readers get read-ahead.
    pub async fn fetch(self: &Arc<Self>, mut located: Located) -> Result<Chunks, Error> {
        let is_sequential = self.read_ahead(located.span, !located.is_ready());
        if !located.is_ready() {
            Box::pin(self.complete(&mut located, is_sequential)).await?;
        }
        let (mut chunks, mut position) = (Chunks::new(), located.span.start);
        for (span, part) in located.parts {
            let Part::Ready(bytes) = part else { unreachable!("every part is complete") };
            push_zeros(&mut chunks, (span.start - position) as usize);
            chunks.push(bytes);
            position = span.end;
        }
        push_zeros(&mut chunks, (located.span.end - position) as usize);
        Ok(chunks)
    }

    /// Its own claims come first, so that two readers cannot wait for each other.
    async fn complete(&self, located: &mut Located, is_sequential: bool) -> Result<(), Error> {
        self.fulfil_claims(located, is_sequential).await?;
        for (_, part) in &mut located.parts {
            let Part::Wanted(wanted) = part else { continue };
            match std::mem::replace(&mut wanted.source, Source::Uncached) {
                Source::Coming(coming) => coming.wait().await.into_iter().for_each(|bytes| *part = Part::Ready(bytes)),
                Source::Pending(outcome) => {
                    record::resolve(&mut wanted.pieces[0], outcome.wait().await.as_ref().map_err(Error::clone)?);
                }
                Source::Claimed(_) | Source::Uncached => {}
            }
        }
        self.load_parts(located, is_sequential, |_| true).await
    }

    pub(crate) async fn fulfil_claims(&self, located: &mut Located, is_sequential: bool) -> Result<(), Error> {
        self.resources.trim_cache();
        self.load_parts(located, is_sequential, |source| matches!(source, Source::Claimed(_))).await
    }

    async fn load_parts(
        &self,
        located: &mut Located,
        is_sequential: bool,
        is_due: fn(&Source) -> bool,
    ) -> Result<(), Error> {
        let due = located.parts.iter().filter_map(|(_, part)| match part {
            Part::Wanted(wanted) if is_due(&wanted.source) => Some(&wanted.pieces),
            _ => None,
        });
        let pieces: Vec<_> = due.flatten().collect();
        if pieces.is_empty() {
            return Ok(());
        }
        self.note_misses(located.span, &pieces, is_sequential);
        let mut loaded = self.load(&pieces, is_sequential).await.into_iter();
        for (span, part) in &mut located.parts {
            let Part::Wanted(wanted) = part else { continue };
            if is_due(&wanted.source) {
                let bytes = join(loaded.by_ref().take(wanted.pieces.len()))?;
                let own = bytes.slice(span.within(wanted.pieces[0].span.start));
                if let Source::Claimed(claim) = std::mem::replace(&mut wanted.source, Source::Uncached) {
                    claim.fulfil(bytes);
                }
                *part = Part::Ready(own);
            }
        }
        Ok(())
    }
}

pub(crate) fn push_zeros(chunks: &mut Chunks, bytes: usize) {
    let chunk = |done: usize| Bytes::from_static(&ZEROS[..ZEROS.len().min(bytes - done)]);
    chunks.extend((0..bytes).step_by(ZEROS.len()).map(chunk));
}
