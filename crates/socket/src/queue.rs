//! Bytes that wait for a socket.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes};

/// Up to here a copy is cheaper than another part in a vectored write, and it does not pin a large cache buffer.
const COPY_BYTES_MAX: usize = 16 << 10;

/// A queue of bytes, read through [`Buf`]. Small values are copied into one buffer, large payloads are only shared.
#[derive(Default)]
pub struct SendQueue {
    buffer: Vec<u8>,
    /// How much of `buffer` has been read.
    sent: usize,
    /// Each payload, and the position in `buffer` before which it belongs.
    payloads: VecDeque<(usize, Bytes)>,
    payload_bytes: usize,
}

impl SendQueue {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { buffer: Vec::with_capacity(bytes), ..Self::default() }
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Appends the chunks, without a copy if together they are large.
    pub fn share(&mut self, chunks: &[Bytes]) {
        let bytes: usize = chunks.iter().map(Bytes::len).sum();
        if bytes <= COPY_BYTES_MAX {
            return chunks.iter().for_each(|chunk| self.put(chunk));
        }
        self.payloads.extend(chunks.iter().map(|chunk| (self.buffer.len(), chunk.clone())));
        self.payload_bytes += bytes;
    }

    /// The size of the buffer, used or not.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// Frees the buffer's unused part, if that is most of it.
    pub fn shrink(&mut self) {
        if self.buffer.len() - self.sent >= self.capacity() / 2 {
            return;
        }
        self.buffer = self.buffer[self.sent..].to_vec();
        self.payloads.iter_mut().for_each(|(position, _)| *position -= self.sent);
        self.sent = 0;
    }

    /// What precedes the first shared payload, and the rest. Nothing is copied.
    pub fn into_parts(self) -> (Bytes, Vec<Bytes>) {
        let (mut buffer, mut rest) = (Bytes::from(self.buffer), Vec::new());
        for (position, payload) in self.payloads.into_iter().rev() {
            rest.extend([buffer.split_off(position), payload].into_iter().filter(|part| !part.is_empty()));
        }
        rest.reverse();
        buffer.advance(self.sent);
        (buffer, rest)
    }

    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut from = self.sent;
        let tail = &self.buffer[self.payloads.back().map_or(from, |(position, _)| *position)..];
        let pairs = self.payloads.iter().flat_map(move |(position, payload)| {
            [&self.buffer[std::mem::replace(&mut from, *position)..*position], payload]
        });
        pairs.chain([tail]).filter(|part| !part.is_empty())
    }
}

impl Buf for SendQueue {
    fn remaining(&self) -> usize {
        self.buffer.len() - self.sent + self.payload_bytes
    }

    fn chunk(&self) -> &[u8] {
        self.parts().next().unwrap_or_default()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices.iter_mut().zip(self.parts()).map(|(slice, part)| *slice = IoSlice::new(part)).count()
    }

    fn advance(&mut self, mut count: usize) {
        assert!(count <= self.remaining());
        while let Some((position, payload)) = self.payloads.front_mut()
            && count >= *position - self.sent
        {
            count -= *position - self.sent;
            self.sent = *position;
            let taken = count.min(payload.len());
            payload.advance(taken);
            self.payload_bytes -= taken;
            count -= taken;
            if !payload.is_empty() {
                break;
            }
            self.payloads.pop_front();
        }
        self.sent += count;
        if !self.has_remaining() {
            self.buffer.clear();
            self.sent = 0;
        }
    }
}

/// A payload that keeps something, such as a permit, until the socket has taken it.
pub struct Leased<T> {
    data: Bytes,
    _lease: T,
}

impl<T: Send + 'static> Leased<T> {
    pub fn attach(data: &mut Bytes, lease: T) {
        *data = Bytes::from_owner(Self { data: std::mem::take(data), _lease: lease });
    }
}

impl<T> AsRef<[u8]> for Leased<T> {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
