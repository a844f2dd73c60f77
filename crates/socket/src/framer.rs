//! Cutting a byte stream into records, and the way to do so where a head of known size gives its payload's length.

use bytes::{Buf, BufMut, Bytes};
use weft_disk::Buffer;

use crate::Closed;
use crate::limits::PIECE_BYTES;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<R = Bytes> {
    Record(R),
    /// The input is used up.
    NeedsInput,
    /// Call [`Framer::make_room`], which allocates `bytes`. `arrived` says whether the input holds all that goes there.
    NeedsRoom {
        bytes: usize,
        arrived: bool,
    },
}

/// A record that arrives whole is a slice of the input. Any other is gathered in a buffer that the caller first allows.
pub trait Framer {
    /// As bytes, it is the memory that it holds.
    type Record: AsRef<[u8]>;

    /// Takes bytes from the front of `input` until a record is complete. The stream cannot go on after an error.
    fn next(&mut self, input: &mut Bytes) -> Result<Frame<Self::Record>, Closed>;

    /// Answers [`Frame::NeedsRoom`].
    fn make_room(&mut self);

    /// Where the stream's next bytes belong, if at least `bytes_min` are missing there. After [`Frame::NeedsInput`],
    /// receiving into it saves a copy.
    fn gap(&mut self, bytes_min: usize) -> Option<impl BufMut>;

    /// Whether a record has begun and not ended.
    fn is_midway(&self) -> bool;

    /// How much of the current record is in its buffer.
    fn gathered_bytes(&self) -> usize;
}

/// The heads of a protocol whose every message is a head and then a payload.
pub trait Heads {
    type Head: Clone;

    fn head_bytes(&self) -> usize;

    /// The head that exactly [`Heads::head_bytes`] stand for, and the length of what follows it.
    fn parse(&self, bytes: &[u8]) -> Result<(Self::Head, usize), Closed>;
}

/// A message, or one of the pieces of [`PIECE_BYTES`] in which a longer payload comes.
#[derive(Debug)]
pub struct Piece<H> {
    pub head: H,
    /// The place of `payload` in the whole.
    pub at: usize,
    /// Aligned for direct I/O and in a buffer of its own, unless it arrived in one read with its head.
    pub payload: Bytes,
}

impl<H> AsRef<[u8]> for Piece<H> {
    fn as_ref(&self) -> &[u8] {
        &self.payload
    }
}

pub struct HeadFramer<H: Heads> {
    heads: H,
    /// The start of a head that is split between reads.
    partial: Vec<u8>,
    /// The current message's head, and the length of its payload.
    message: Option<(H::Head, usize)>,
    /// How much of that payload went in earlier pieces.
    at: usize,
    room: Option<Buffer>,
}

impl<H: Heads> HeadFramer<H> {
    pub fn new(heads: H) -> Self {
        Self { heads, partial: Vec::new(), message: None, at: 0, room: None }
    }

    fn take_head(&mut self, input: &mut Bytes) -> Result<Option<(H::Head, usize)>, Closed> {
        let bytes = self.heads.head_bytes();
        if self.partial.is_empty() && input.len() >= bytes {
            let message = self.heads.parse(&input[..bytes])?;
            input.advance(bytes);
            return Ok(Some(message));
        }
        self.partial.put(input.take(bytes - self.partial.len()));
        (self.partial.len() == bytes).then(|| self.heads.parse(&std::mem::take(&mut self.partial))).transpose()
    }

    fn missing_bytes(&self) -> usize {
        self.message.as_ref().map_or(0, |(_, bytes)| (bytes - self.at).min(PIECE_BYTES) - self.gathered_bytes())
    }
}

impl<H: Heads> Framer for HeadFramer<H> {
    type Record = Piece<H::Head>;

    fn next(&mut self, input: &mut Bytes) -> Result<Frame<Self::Record>, Closed> {
        if self.message.is_none() {
            self.message = self.take_head(input)?;
        }
        let Some((head, bytes)) = &self.message else { return Ok(Frame::NeedsInput) };
        let missing = self.missing_bytes();
        let arrived = missing <= input.len();
        let payload = match self.room.take() {
            None if missing == 0 => Bytes::new(),
            None if arrived => input.split_to(missing),
            None => return Ok(Frame::NeedsRoom { bytes: missing, arrived }),
            Some(mut room) => {
                room.put(input.take(missing));
                if !arrived {
                    self.room = Some(room);
                    return Ok(Frame::NeedsInput);
                }
                room.freeze()
            }
        };
        let piece = Piece { head: head.clone(), at: self.at, payload };
        self.at += piece.payload.len();
        if self.at == *bytes {
            (self.message, self.at) = (None, 0);
        }
        Ok(Frame::Record(piece))
    }

    fn make_room(&mut self) {
        self.room = Some(Buffer::with_capacity(self.missing_bytes()));
    }

    fn gap(&mut self, bytes_min: usize) -> Option<impl BufMut> {
        let missing = self.missing_bytes();
        Some(self.room.as_mut().filter(|_| missing >= bytes_min)?.limit(missing))
    }

    fn is_midway(&self) -> bool {
        self.message.is_some() || !self.partial.is_empty()
    }

    fn gathered_bytes(&self) -> usize {
        self.room.as_ref().map_or(0, |room| room.len())
    }
}
