//! Record marking (RFC 5531, section 11): cuts a byte stream into records.
//!
//! A record that arrives whole is a slice of the input. Any other is gathered in a buffer that the caller must first
//! allow. If it has one fragment its payload ends on a sector boundary there, so that a WRITE's can go to a disk without
//! another copy.

use bytes::{Buf, BufMut, Bytes};
use weft_disk::{Buffer, SECTOR_BYTES};

use super::rpc::{Call, Credentials, Procedure};
use super::{Encoder, Frame, Sink, Xdr};

const LAST_FRAGMENT: u32 = 1 << 31;
pub const MARKER_BYTES: usize = 4;
/// What may precede a payload, and follow it, if it is to be found.
const HEAD_BYTES_MAX: usize = 512;
const TAIL_BYTES_MAX: usize = 128;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record of {bytes} bytes or more is over the limit of {bytes_max}")]
pub struct Oversized {
    pub bytes: usize,
    pub bytes_max: usize,
}

/// Appends records, each of one fragment.
pub trait Records: Sink + Sized {
    fn call<P: Procedure>(&mut self, xid: u32, credentials: &Credentials, arguments: &P) {
        self.record(&Call::of::<P>(xid, credentials.clone()), arguments);
    }

    #[inline]
    fn record(&mut self, header: &impl Xdr, body: &impl Xdr) {
        (LAST_FRAGMENT | (header.encoded_bytes() + body.encoded_bytes()) as u32).encode(self);
        header.encode(self);
        body.encode(self);
    }
}

impl Records for Encoder {}

impl Sink for Encoder {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.put(bytes);
    }

    fn share(&mut self, chunks: &[Bytes]) {
        self.share(chunks);
    }
}

pub struct Framer {
    record_bytes_max: usize,
    /// The current fragment's marker, of which `marker_bytes` have arrived, or the previous one's if none has.
    marker: u32,
    marker_bytes: usize,
    /// The length of the record's earlier fragments.
    earlier_bytes: usize,
    /// Holds `padding_bytes`, and then the record so far.
    room: Option<Buffer>,
    padding_bytes: usize,
    /// What follows the payload.
    tail_bytes: usize,
}

impl Framer {
    pub fn new(record_bytes_max: usize) -> Self {
        Self {
            record_bytes_max,
            marker: LAST_FRAGMENT,
            marker_bytes: 0,
            earlier_bytes: 0,
            room: None,
            padding_bytes: 0,
            tail_bytes: 0,
        }
    }

    /// Takes bytes from the front of `input` until a record is complete. The stream cannot go on after an error.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Frame, Oversized> {
        loop {
            while self.marker_bytes < MARKER_BYTES {
                let Ok(byte) = input.try_get_u8() else { return Ok(Frame::NeedsInput) };
                self.marker = self.marker << 8 | u32::from(byte);
                self.marker_bytes += 1;
            }
            let (bytes, missing) = (self.announced_bytes(), self.missing_bytes());
            if bytes > self.record_bytes_max {
                return Err(Oversized { bytes, bytes_max: self.record_bytes_max });
            }
            let (last, arrived) = (self.is_last(), missing <= input.len());
            match &mut self.room {
                Some(room) => room.put((&mut *input).take(missing)),
                None if last && arrived => {
                    self.marker_bytes = 0;
                    return Ok(Frame::Record(input.split_to(missing)));
                }
                None if missing == 0 => {}
                None => {
                    self.tail_bytes = tail_bytes(input, bytes);
                    return Ok(Frame::NeedsRoom { bytes: self.room_bytes(), arrived });
                }
            }
            if !arrived {
                return Ok(Frame::NeedsInput);
            }
            self.marker_bytes = 0;
            self.earlier_bytes = if last { 0 } else { bytes };
            if let Some(room) = self.room.take_if(|_| last) {
                // A short record must not pin the room that was made for the longest.
                let short = room.len() + SECTOR_BYTES <= room.capacity();
                let record = room.freeze().split_off(self.padding_bytes);
                return Ok(Frame::Record(if short { Bytes::copy_from_slice(&record) } else { record }));
            }
        }
    }

    /// Answers [`Frame::NeedsRoom`].
    pub fn make_room(&mut self) {
        let mut room = Buffer::with_capacity(self.room_bytes());
        self.padding_bytes =
            if self.is_last() { self.tail_bytes.wrapping_sub(self.announced_bytes()) % SECTOR_BYTES } else { 0 };
        room.put_bytes(0, self.padding_bytes);
        self.room = Some(room);
    }

    /// Where the stream's next bytes belong, if at least `bytes_min` of a fragment are missing. After
    /// [`Frame::NeedsInput`], receiving into it saves a copy.
    pub fn gap(&mut self, bytes_min: usize) -> Option<impl BufMut> {
        let missing = (self.marker_bytes == MARKER_BYTES).then(|| self.missing_bytes())?;
        Some(self.room.as_mut().filter(|_| missing >= bytes_min)?.limit(missing))
    }

    /// Whether a record has begun and not ended.
    pub fn is_midway(&self) -> bool {
        self.marker_bytes > 0 || !self.is_last()
    }

    /// How much of the current record is in its buffer.
    pub fn gathered_bytes(&self) -> usize {
        self.room.as_ref().map_or(0, |room| room.len() - self.padding_bytes)
    }

    fn is_last(&self) -> bool {
        self.marker & LAST_FRAGMENT != 0
    }

    fn announced_bytes(&self) -> usize {
        self.earlier_bytes + (self.marker & !LAST_FRAGMENT) as usize
    }

    fn missing_bytes(&self) -> usize {
        self.announced_bytes() - self.gathered_bytes()
    }

    /// A record of unknown length gets room for the longest at once: growing would wait for memory while holding some.
    fn room_bytes(&self) -> usize {
        let whole = || (self.announced_bytes() - self.tail_bytes).next_multiple_of(SECTOR_BYTES) + self.tail_bytes;
        if self.is_last() { whole() } else { self.record_bytes_max }.next_multiple_of(SECTOR_BYTES)
    }
}

/// What follows the last word of `head` that could be the length of whole sectors which nearly end the record. A
/// wrong guess costs only a copy.
fn tail_bytes(head: &[u8], record_bytes: usize) -> usize {
    let words =
        head[..head.len().min(HEAD_BYTES_MAX)].as_chunks().0.iter().map(|&word| u32::from_be_bytes(word) as usize);
    let lengths = words.zip(1..).filter(|(bytes, _)| *bytes > 0 && bytes.is_multiple_of(SECTOR_BYTES));
    let tails = lengths.filter_map(|(bytes, words)| record_bytes.checked_sub(4 * words + bytes));
    tails.min().filter(|&bytes| bytes <= TAIL_BYTES_MAX).unwrap_or(0)
}
