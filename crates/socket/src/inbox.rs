//! The receiving half of a connection: from the socket to records, each with the charge for the memory that it pins.
//!
//! Between records it holds no buffer. Reads go to one that belongs to the core, except that a large record is
//! received straight into its own.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::{io, mem};

use bytes::{BufMut, Bytes};
use tokio::io::AsyncReadExt;

use crate::budget::{Account, Charge};
use crate::limits::{LARGE_RECORD_BYTES, RECEIVE_BYTES, SMALL_BYTES};
use crate::stall::Stall;
use crate::{Closed, Frame, Framer, Socket};

thread_local!(static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

/// Why a connection takes in no more for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// It has had its turn.
    Turn,
    /// The socket is empty.
    Peer,
    /// It is at a limit until some of what it has in flight is done.
    Full,
    /// It needs this much, and has nothing in flight that could free it.
    Memory(usize),
    /// No more will come.
    End,
}

impl Pause {
    pub fn for_memory(bytes: usize, idle: bool) -> Self {
        if idle { Self::Memory(bytes) } else { Self::Full }
    }
}

pub enum Received<'a, R> {
    Record(R, Option<Rc<Charge<'a>>>),
    Nothing(Pause),
}

pub struct Inbox<'a, F> {
    pub socket: &'a mut Socket,
    framer: F,
    /// The rest of the last read.
    input: Bytes,
    input_charge: Option<Rc<Charge<'a>>>,
    room_charge: Option<Charge<'a>>,
    /// The last record was large, so the next read is kept short: what it brings of another must be copied.
    streaming: bool,
    /// Nothing more is read from the socket.
    pub ended: bool,
    /// The socket was read to its end.
    pub is_abandoned: bool,
    pub stall: Stall,
}

impl<'a, F: Framer> Inbox<'a, F> {
    pub fn new(socket: &'a mut Socket, framer: F) -> Self {
        Self {
            socket,
            framer,
            input: Bytes::new(),
            input_charge: None,
            room_charge: None,
            streaming: false,
            ended: false,
            is_abandoned: false,
            stall: Stall::default(),
        }
    }

    pub fn is_midway(&self) -> bool {
        self.framer.is_midway()
    }

    /// Gives no more records, not even those that have been read.
    pub fn close(&mut self) {
        (self.input, self.input_charge, self.ended) = (Bytes::new(), None, true);
    }

    /// Reads the socket at most `reads_max` times. `idle` says that the connection has nothing in flight, and
    /// `expecting` that what it has cannot end without more input.
    pub fn next(
        &mut self,
        context: &mut Context,
        account: &mut Account<'a>,
        (idle, expecting): (bool, bool),
        mut reads_max: usize,
    ) -> Result<Received<'a, F::Record>, Closed> {
        let gathered_bytes = self.framer.gathered_bytes();
        let pause = loop {
            let frame = self.framer.next(&mut self.input)?;
            if let Frame::NeedsInput = frame {
                (self.input, self.input_charge) = (Bytes::new(), None);
            }
            match frame {
                Frame::Record(record) => return Ok(self.deliver(record, account)),
                // A peer gets no memory for a mere announcement.
                Frame::NeedsInput | Frame::NeedsRoom { arrived: false, .. } if self.ended => break Pause::End,
                Frame::NeedsInput | Frame::NeedsRoom { arrived: false, .. }
                    if self.socket.poll_read_ready(context)?.is_pending() =>
                {
                    break Pause::Peer;
                }
                Frame::NeedsRoom { bytes, .. } if account.cover(bytes, idle) || expecting => {
                    self.room_charge = Some(account.charge(bytes));
                    self.framer.make_room();
                }
                Frame::NeedsRoom { bytes, .. } => break Pause::for_memory(bytes, idle),
                Frame::NeedsInput if reads_max == 0 => break Pause::Turn,
                Frame::NeedsInput if self.receive(context, account, idle || expecting)? => reads_max -= 1,
                Frame::NeedsInput => break Pause::Full,
            }
        };
        self.stall.moved(self.framer.gathered_bytes() - gathered_bytes);
        Ok(Received::Nothing(pause))
    }

    fn deliver(&mut self, record: F::Record, account: &Account<'a>) -> Received<'a, F::Record> {
        let bytes = record.as_ref().len();
        self.streaming = bytes >= LARGE_RECORD_BYTES;
        self.stall.end();
        let own_charge = self.room_charge.take().map(|_| Rc::new(account.charge(bytes)));
        Received::Record(record, own_charge.or_else(|| self.input_charge.clone()))
    }

    /// Reads once, unless there is no memory for it and it is not `needed`.
    fn receive(&mut self, context: &mut Context, account: &mut Account<'a>, needed: bool) -> io::Result<bool> {
        // Tokio takes a short read as the sign of an empty socket, which saves the call that would only fail.
        let mut read = |mut target: &mut dyn BufMut| {
            let result = pin!(self.socket.stream().read_buf(&mut target)).poll(context)?;
            self.is_abandoned = result == Poll::Ready(0);
            self.ended = self.is_abandoned;
            io::Result::Ok(())
        };
        if let Some(mut gap) = self.framer.gap(if self.streaming { 1 } else { LARGE_RECORD_BYTES / 2 }) {
            return read(&mut gap).map(|()| true);
        }
        let bytes = if !self.streaming && account.cover(RECEIVE_BYTES, false) {
            RECEIVE_BYTES
        } else if needed || account.cover(SMALL_BYTES, false) {
            SMALL_BYTES
        } else {
            return Ok(false);
        };
        let mut buffer = SPARE.take();
        buffer.reserve_exact(RECEIVE_BYTES);
        read(&mut (&mut buffer).limit(bytes))?;
        // A request that waits for a disk must not pin a buffer that is almost empty.
        let kept = if buffer.len() < LARGE_RECORD_BYTES { buffer.clone() } else { mem::take(&mut buffer) };
        self.input_charge = Some(Rc::new(account.charge(kept.capacity())));
        self.input = kept.into();
        buffer.clear();
        SPARE.set(buffer);
        Ok(true)
    }
}
