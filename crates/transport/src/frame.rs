//! Messages as a stream of bytes.
//!
//! A frame is the call's id (8 bytes), its kind (1), the lengths of head and body (4 each), all big-endian, and then
//! the head and the body. Lengths are checked before anything is allocated.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};
use weft_disk::Buffer;

use crate::{BODY_BYTES_MAX, HEAD_BYTES_MAX, Message, Service};

pub const HEADER_BYTES: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request(Service),
    Reply,
    /// In place of a reply: the service has no handler.
    NotServed,
    /// In place of a reply that is over the limits.
    ReplyTooLarge,
}

/// A kind's code on the wire is its place here.
const KINDS: [Kind; 9] = [
    Kind::Reply,
    Kind::NotServed,
    Kind::ReplyTooLarge,
    Kind::Request(Service::Fabric),
    Kind::Request(Service::Nfs),
    Kind::Request(Service::Admin),
    Kind::Request(Service::Addresses),
    Kind::Request(Service::Parts),
    Kind::Request(Service::Volumes),
];

#[derive(Debug)]
pub struct Frame {
    pub id: u64,
    pub kind: Kind,
    pub message: Message,
}

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("a frame of the unknown kind {0}")]
    Kind(u8),
    #[error("a head of {0} bytes and a body of {1}, where the limits are {HEAD_BYTES_MAX} and {BODY_BYTES_MAX}")]
    TooLarge(usize, usize),
}

fn check_sizes(head_bytes: usize, body_bytes: usize) -> Result<(), Malformed> {
    let fits = head_bytes <= HEAD_BYTES_MAX && body_bytes <= BODY_BYTES_MAX;
    if fits { Ok(()) } else { Err(Malformed::TooLarge(head_bytes, body_bytes)) }
}

impl Message {
    fn body_bytes(&self) -> usize {
        self.body.iter().map(Bytes::len).sum()
    }

    pub(crate) fn total_bytes(&self) -> usize {
        self.head.len() + self.body_bytes()
    }

    pub(crate) fn check_size(&self) -> Result<(), Malformed> {
        check_sizes(self.head.len(), self.body_bytes())
    }
}

#[derive(Default)]
pub struct Encoder {
    /// What is left of the frame that was begun last.
    parts: VecDeque<Bytes>,
}

impl Encoder {
    /// Adds up to `room` bytes, which must be enough for a header. Asks for a frame only when it can begin it.
    pub fn fill(&mut self, output: &mut Vec<u8>, mut room: usize, mut next: impl FnMut() -> Option<Frame>) {
        loop {
            while let Some(part) = self.parts.front_mut() {
                if part.len() > room {
                    output.extend_from_slice(&part[..room]);
                    return part.advance(room);
                }
                output.extend_from_slice(part);
                room -= part.len();
                self.parts.pop_front();
            }
            let Some(rest) = room.checked_sub(HEADER_BYTES) else { return };
            let Some(Frame { id, kind, message }) = next() else { return };
            room = rest;
            output.put_u64(id);
            output.put_u8(KINDS.iter().position(|&known| known == kind).expect("every kind is listed") as u8);
            output.put_u32(message.head.len() as u32);
            output.put_u32(message.body_bytes() as u32);
            self.parts.push_back(message.head);
            self.parts.extend(message.body);
        }
    }
}

#[derive(Default)]
pub struct Decoder {
    header: Vec<u8>,
    arriving: Option<Arriving>,
}

impl Decoder {
    /// Takes bytes from `input` until a frame is whole or none are left. An error is the end of the stream.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, Malformed> {
        let arriving = match &mut self.arriving {
            Some(arriving) => arriving,
            None if !top_up(&mut self.header, HEADER_BYTES, input) => return Ok(None),
            None => {
                let arriving = Arriving::new(&self.header)?;
                self.header.clear();
                self.arriving.insert(arriving)
            }
        };
        let is_whole = top_up(&mut arriving.head, arriving.head_bytes, input)
            && arriving.body.as_mut().is_none_or(|body| top_up(body, arriving.body_bytes, input));
        Ok(self.arriving.take_if(|_| is_whole).map(|Arriving { id, kind, head, body, .. }| {
            let message = Message { head: head.into(), body: body.into_iter().map(Buffer::freeze).collect() };
            Frame { id, kind, message }
        }))
    }
}

struct Arriving {
    id: u64,
    kind: Kind,
    head: Vec<u8>,
    head_bytes: usize,
    body: Option<Buffer>,
    body_bytes: usize,
}

impl Arriving {
    fn new(mut header: &[u8]) -> Result<Self, Malformed> {
        let (id, code) = (header.get_u64(), header.get_u8());
        let kind = *KINDS.get(usize::from(code)).ok_or(Malformed::Kind(code))?;
        let (head_bytes, body_bytes) = (header.get_u32() as usize, header.get_u32() as usize);
        check_sizes(head_bytes, body_bytes)?;
        let body = (body_bytes > 0).then(|| Buffer::with_capacity(body_bytes));
        Ok(Self { id, kind, head: Vec::with_capacity(head_bytes), head_bytes, body, body_bytes })
    }
}

/// Moves bytes from `input` until `buffer` holds `bytes`, and says whether it does.
fn top_up(buffer: &mut (impl BufMut + AsRef<[u8]>), bytes: usize, input: &mut &[u8]) -> bool {
    let missing = bytes - buffer.as_ref().len();
    let (taken, rest) = input.split_at(missing.min(input.len()));
    buffer.put_slice(taken);
    *input = rest;
    taken.len() == missing
}
