//! PDUs on a connection that is logged in: their framing in both directions, and the sequence numbers.

use std::cell::{Cell, RefCell};

use bytes::{Buf, Bytes};
use weft_socket::{Closed, Piece, SendQueue};

use crate::Parameters;
use crate::limits::{SEGMENT_BYTES_MAX, WINDOW};
use crate::wire::{DIGEST_BYTES, Digests, HEADER_BYTES, Header, Lengths, Malformed, Numbers};

/// Takes a basic header, and as much more as its digest has. So the data after it lands at the start of a buffer.
pub struct Heads(pub Digests);

#[derive(Clone)]
pub struct Head {
    pub header: [u8; HEADER_BYTES],
    /// The digest, unless there are further header segments.
    following: [u8; DIGEST_BYTES],
    lengths: Lengths,
}

impl weft_socket::Heads for Heads {
    type Head = Head;

    fn head_bytes(&self) -> usize {
        HEADER_BYTES + DIGEST_BYTES * usize::from(self.0.header)
    }

    fn parse(&self, bytes: &[u8]) -> Result<(Head, usize), Closed> {
        let (&header, following) = bytes.split_first_chunk().expect("a head holds a header");
        let lengths = self.0.lengths(&header);
        if lengths.head_bytes == bytes.len() {
            self.0.check_head(bytes).map_err(Closed::because)?;
        }
        if lengths.data_bytes > SEGMENT_BYTES_MAX as usize {
            return Err(Closed::because("a PDU is longer than MaxRecvDataSegmentLength"));
        }
        let following = following.try_into().unwrap_or_default();
        Ok((Head { header, following, lengths }, lengths.total_bytes() - bytes.len()))
    }
}

pub struct Link {
    pub output: RefCell<SendQueue>,
    pub parameters: Cell<Parameters>,
    numbers: Cell<Numbers>,
}

/// By the arithmetic of serial numbers, which wrap around.
pub fn is_before(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}

impl Link {
    pub fn new(parameters: Parameters, numbers: Numbers) -> Self {
        Self { output: RefCell::default(), parameters: parameters.into(), numbers: numbers.into() }
    }

    /// The PDU's data. Further header segments are passed over: only commands that a disk lacks need them.
    pub fn unwrap(&self, Piece { head, mut payload, .. }: Piece<Head>) -> Result<Bytes, Malformed> {
        let (digests, Lengths { data_bytes, tail_bytes, .. }) = (self.parameters.get().digests, head.lengths);
        let extra_bytes = payload.len() - data_bytes - tail_bytes;
        if extra_bytes > 0 {
            digests.check_head(&[&head.header[..], &head.following, &payload[..extra_bytes]].concat())?;
            payload.advance(extra_bytes);
        }
        digests.check_data(&payload[..data_bytes], &payload[data_bytes..])?;
        payload.truncate(data_bytes);
        Ok(payload)
    }

    fn is_in_window(&self, cmd_sn: u32) -> bool {
        let Numbers { exp_cmd_sn, max_cmd_sn, .. } = self.numbers.get();
        !is_before(cmd_sn, exp_cmd_sn) && !is_before(max_cmd_sn, cmd_sn)
    }

    /// Whether a request is to be carried out. On one connection, a number that was skipped will never come.
    pub fn admit(&self, is_immediate: bool, cmd_sn: u32) -> bool {
        let is_next = !is_immediate && self.is_in_window(cmd_sn);
        if is_next {
            self.numbers.update(|numbers| Numbers { exp_cmd_sn: cmd_sn.wrapping_add(1), ..numbers });
        }
        is_immediate || is_next
    }

    /// For a PDU that leaves now, while so many tasks are under way. One with a status uses up its number.
    pub fn numbers(&self, tasks: usize, has_status: bool) -> Numbers {
        let mut numbers = self.numbers.get();
        let last = numbers.exp_cmd_sn.wrapping_add(WINDOW.saturating_sub(tasks) as u32).wrapping_sub(1);
        if is_before(numbers.max_cmd_sn, last) {
            numbers.max_cmd_sn = last;
        }
        self.numbers.set(Numbers { stat_sn: numbers.stat_sn.wrapping_add(has_status.into()), ..numbers });
        numbers
    }

    pub fn send(&self, header: impl Into<Header>, data: &[Bytes]) {
        let (digests, mut output) = (self.parameters.get().digests, self.output.borrow_mut());
        digests.put_head(&header.into(), data.iter().map(Bytes::len).sum(), |bytes| output.put(bytes));
        output.share(data);
        digests.put_tail(data, |bytes| output.put(bytes));
    }
}
