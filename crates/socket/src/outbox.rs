//! The sending half of a connection. All ready replies leave in one vectored write.
//!
//! Replies are encoded into a buffer that belongs to the core. A connection keeps only what its socket did not take.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::Buf;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use crate::limits::{PROBATION_BYTES, PROBATION_UNSENT_BYTES, TURN_REPLY_BYTES};
use crate::stall::Stall;
use crate::{SendQueue, Socket};

/// Of one write. A megabyte in pieces of 16 KiB fits twice.
const PARTS_MAX: usize = 128;

thread_local!(static SPARE: Cell<SendQueue> = Cell::default());

pub struct Outbox<'a> {
    output: &'a RefCell<SendQueue>,
    total_sent_bytes: usize,
    pub stall: Stall,
}

impl<'a> Outbox<'a> {
    pub fn new(socket: &Socket, output: &'a RefCell<SendQueue>) -> io::Result<Self> {
        socket.limit_unsent(PROBATION_UNSENT_BYTES)?;
        Ok(Self { output, total_sent_bytes: 0, stall: Stall::default() })
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.borrow().remaining()
    }

    pub fn begin_turn(&self) {
        if self.unsent_bytes() == 0 {
            self.output.replace(SPARE.take());
        }
    }

    /// Writes at most once, and says whether the socket took anything.
    ///
    /// A full socket becomes writable only when a third of it is free. `probe` sees a slow reader's progress sooner.
    pub fn end_turn(&mut self, socket: &Socket, context: &mut Context, probe: bool) -> io::Result<bool> {
        let mut output = self.output.borrow_mut();
        let mut sent_bytes = 0;
        if output.has_remaining()
            && let Poll::Ready(bytes) = poll_send(socket, context, &output, probe)?
        {
            sent_bytes = bytes;
            output.advance(bytes);
            self.stall.moved(bytes);
            if (self.total_sent_bytes..self.total_sent_bytes + bytes).contains(&PROBATION_BYTES) {
                socket.limit_unsent(0)?;
            }
            self.total_sent_bytes += bytes;
        }
        if output.has_remaining() {
            output.shrink();
        } else {
            self.stall.end();
            let spare = std::mem::take(&mut *output);
            if spare.capacity() <= 2 * TURN_REPLY_BYTES {
                SPARE.set(spare);
            }
        }
        Ok(sent_bytes > 0)
    }
}

fn poll_send(socket: &Socket, context: &mut Context, output: &SendQueue, mut probe: bool) -> Poll<io::Result<usize>> {
    let mut parts = [IoSlice::new(&[]); PARTS_MAX];
    let count = output.chunks_vectored(&mut parts);
    let send = || Ok(sendmsg(socket, &parts[..count], &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?);
    loop {
        let result = if std::mem::take(&mut probe) { send() } else { ready!(socket.poll_send(context, send)) };
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Poll::Ready(result);
        }
    }
}
