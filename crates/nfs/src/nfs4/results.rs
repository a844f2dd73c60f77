//! The reply to a compound while it grows. Lengths and statuses are filled in when they are known.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::limits::REPLY_HEAD_BYTES;
use crate::wire::{Chunks, Decoder, Malformed, Sink, Xdr};

/// Up to here, what is shared is copied instead.
const COPY_BYTES_MAX: usize = 256;

pub struct Results {
    bytes: Vec<u8>,
    /// Each with the position in `bytes` before which it belongs.
    payloads: SmallVec<[(usize, Chunks); 1]>,
    payload_bytes: usize,
}

/// A place in the results that no payload begins at.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Results {
    pub fn new() -> Self {
        Self { bytes: Vec::with_capacity(REPLY_HEAD_BYTES), payloads: SmallVec::new(), payload_bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() + self.payload_bytes
    }

    #[inline]
    pub fn add(&mut self, value: &impl Xdr) {
        value.encode(self);
    }

    /// Adds a word of zero.
    pub fn blank(&mut self) -> Mark {
        self.add(&0u32);
        Mark(self.bytes.len() - 4)
    }

    pub fn fill(&mut self, Mark(at): Mark, word: &impl Xdr) {
        word.encode(&mut Overwrite(&mut self.bytes[at..at + 4]));
    }

    /// What follows a blank, which must hold no payload.
    pub fn after(&self, Mark(at): Mark) -> &[u8] {
        &self.bytes[at + 4..]
    }

    pub fn cut_after(&mut self, Mark(at): Mark) {
        self.bytes.truncate(at + 4);
        while self.payloads.last().is_some_and(|(position, _)| *position > at)
            && let Some((_, chunks)) = self.payloads.pop()
        {
            self.payload_bytes -= chunks.iter().map(Bytes::len).sum::<usize>();
        }
    }

    pub fn copy(&self) -> Box<[u8]> {
        let mut copy = Vec::with_capacity(self.len());
        self.encode(&mut copy);
        copy.into()
    }
}

struct Overwrite<'a>(&'a mut [u8]);

impl Sink for Overwrite<'_> {
    fn put(&mut self, bytes: &[u8]) {
        self.0.copy_from_slice(bytes);
    }
}

impl Sink for Results {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes.put(bytes);
    }

    fn share(&mut self, chunks: &[Bytes]) {
        let bytes: usize = chunks.iter().map(Bytes::len).sum();
        if bytes <= COPY_BYTES_MAX {
            return self.bytes.share(chunks);
        }
        self.payloads.push((self.bytes.len(), chunks.into()));
        self.payload_bytes += bytes;
    }
}

impl Xdr for Results {
    fn encode(&self, sink: &mut impl Sink) {
        let mut from = 0;
        for (position, chunks) in &self.payloads {
            sink.put(&self.bytes[std::mem::replace(&mut from, *position)..*position]);
            sink.share(chunks);
        }
        sink.put(&self.bytes[from..]);
    }

    /// Takes all that is left.
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self { bytes: input.rest().to_vec(), ..Self::new() })
    }
}
