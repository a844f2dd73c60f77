//! The sending half of a connection. All ready replies leave in one vectored write.
//!
//! Replies are encoded into a buffer that belongs to the core. A connection keeps only what its socket did not take.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::Buf;
use nix::libc::MSG_NOSIGNAL;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::stall::Stall;
use crate::limits::{PROBATION_BYTES, PROBATION_UNSENT_BYTES, TURN_REPLY_BYTES};
use crate::wire::Encoder;

/// Of one write. A megabyte in pieces of 16 KiB fits twice.
const PARTS_MAX: usize = 128;

thread_local!(static SPARE: Cell<Encoder> = Cell::default());

pub struct Outbox<'a> {
    socket: &'a TcpStream,
    output: &'a RefCell<Encoder>,
    total_sent_bytes: usize,
    pub stall: Stall,
}

impl<'a> Outbox<'a> {
    pub fn new(socket: &'a TcpStream, output: &'a RefCell<Encoder>) -> io::Result<Self> {
        SockRef::from(socket).set_tcp_notsent_lowat(PROBATION_UNSENT_BYTES)?;
        Ok(Self { socket, output, total_sent_bytes: 0, stall: Stall::default() })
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
    pub fn end_turn(&mut self, context: &mut Context, probe: bool) -> io::Result<bool> {
        let mut output = self.output.borrow_mut();
        let mut sent_bytes = 0;
        if output.has_remaining()
            && let Poll::Ready(bytes) = self.poll_send(context, &output, probe)?
        {
            sent_bytes = bytes;
            output.advance(bytes);
            self.stall.moved(bytes);
            if (self.total_sent_bytes..self.total_sent_bytes + bytes).contains(&PROBATION_BYTES) {
                // Zero stands for the system's default.
                SockRef::from(self.socket).set_tcp_notsent_lowat(0)?;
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

    fn poll_send(&self, context: &mut Context, output: &Encoder, mut probe: bool) -> Poll<io::Result<usize>> {
        let mut parts = [IoSlice::new(&[]); PARTS_MAX];
        let count = output.chunks_vectored(&mut parts);
        let send = || SockRef::from(self.socket).send_vectored_with_flags(&parts[..count], MSG_NOSIGNAL);
        loop {
            let result = if std::mem::take(&mut probe) {
                send()
            } else {
                ready!(self.socket.poll_write_ready(context))?;
                self.socket.try_io(Interest::WRITABLE, send)
            };
            if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return Poll::Ready(result);
            }
        }
    }
}
