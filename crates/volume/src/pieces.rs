//! Cutting a long request into pieces, and the one outcome of them all.

use futures_util::{StreamExt, stream};
use tokio::task::yield_now;

use crate::{Attachment, Error, PIECE_BYTES, REQUEST_BYTES_MAX};

/// How a piece can fail: [`Error`], or what a protocol makes of it.
pub trait PieceError: From<Error> {
    /// Whether the connection must be closed without an answer.
    fn is_ended(&self) -> bool;
}

impl PieceError for Error {
    fn is_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

/// The first error, unless one ends the connection. That piece may yet land, so no other failure may be reported.
pub fn merge<E: PieceError>(outcomes: impl IntoIterator<Item = Result<(), E>>) -> Result<(), E> {
    outcomes.into_iter().filter_map(Result::err).min_by_key(|error| !error.is_ended()).map_or(Ok(()), Err)
}

impl Attachment {
    /// The start of each piece within the range, and its length. The whole is checked first, so none is written in vain.
    pub fn pieces(
        &self,
        offset: u64,
        bytes: u64,
        bytes_max: u64,
    ) -> Result<impl Iterator<Item = (u64, u32)> + use<>, Error> {
        if bytes > bytes_max {
            return Err(Error::TooLarge);
        } else if offset.saturating_add(bytes) > self.listing.description().size_bytes {
            return Err(Error::OutOfRange);
        }
        let piece = move |done: u64| (done, (bytes - done).min(PIECE_BYTES.into()) as u32);
        Ok((0..bytes).step_by(PIECE_BYTES as usize).map(piece))
    }

    /// Runs `work` for each of [`Self::pieces`], `at_once` at a time. It waits for all, so that none lands after a
    /// failure was reported.
    pub async fn in_pieces<E: PieceError, F: Future<Output = Result<(), E>>>(
        &self,
        offset: u64,
        bytes: u32,
        at_once: usize,
        work: impl Fn(u64, u32) -> F,
    ) -> Result<(), E> {
        let pieces = self.pieces(offset, bytes.into(), REQUEST_BYTES_MAX.into())?.map(|(done, bytes)| {
            let piece = work(done, bytes);
            async move {
                let outcome = piece.await;
                // Or a cached read would hold the core for all its pieces.
                yield_now().await;
                outcome
            }
        });
        merge(stream::iter(pieces).buffer_unordered(at_once).collect::<Vec<_>>().await)
    }
}
