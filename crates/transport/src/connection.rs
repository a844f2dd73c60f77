//! Moves frames in both directions of an authenticated socket.
//!
//! All that is queued goes out in one write, and all that has arrived comes in with one read, up to a batch. A batch's
//! buffer goes back to the core when it is empty, so an idle connection holds none.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use futures_util::future::{Either, select};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::fault::Fault;
use crate::frame::{Decoder, Encoder, Frame};
use crate::limits::BATCH_BYTES;
use crate::records::{CONTENT_BYTES_MAX, RECORD_BYTES_MAX, Records};

/// A batch ends with the record that fills it.
const BUFFER_BYTES: usize = BATCH_BYTES + 2 * RECORD_BYTES_MAX;

thread_local! {
    static SPARE: Cell<Option<Vec<u8>>> = const { Cell::new(None) };
}

fn take_buffer() -> Vec<u8> {
    SPARE.take().unwrap_or_else(|| Vec::with_capacity(BUFFER_BYTES))
}

fn give_back(mut buffer: Vec<u8>) {
    buffer.clear();
    SPARE.set(Some(buffer));
}

pub struct Connection {
    pub socket: TcpStream,
    pub records: Records,
    /// Read during the handshake, but not part of it.
    pub input: Vec<u8>,
}

impl Connection {
    /// Runs until the connection ends. Once `next` has had no frame, it is asked again when `sendable` is notified.
    pub async fn run(
        mut self,
        sendable: &Notify,
        next: impl FnMut() -> Option<Frame>,
        deliver: impl FnMut(Frame) -> Result<(), Fault>,
    ) -> Fault {
        let records = RefCell::new(self.records);
        let (reading, writing) = self.socket.split();
        let receiving = pin!(receive(reading, &records, self.input, deliver));
        let sending = pin!(send(writing, &records, sendable, next));
        let (Either::Left((Err(fault), _)) | Either::Right((Err(fault), _))) = select(receiving, sending).await;
        fault
    }
}

async fn send(
    mut socket: WriteHalf<'_>,
    records: &RefCell<Records>,
    sendable: &Notify,
    mut next: impl FnMut() -> Option<Frame>,
) -> Result<Infallible, Fault> {
    let mut encoder = Encoder::default();
    loop {
        let mut output = take_buffer();
        while output.len() < BATCH_BYTES
            && records.borrow_mut().seal(&mut output, |output| encoder.fill(output, CONTENT_BYTES_MAX, &mut next))?
        {
        }
        socket.write_all(&output).await?;
        let is_full = output.len() >= BATCH_BYTES;
        give_back(output);
        // A long transfer must not keep the core from the other lanes.
        if is_full { yield_now().await } else { sendable.notified().await }
    }
}

async fn receive(
    mut socket: ReadHalf<'_>,
    records: &RefCell<Records>,
    early: Vec<u8>,
    mut deliver: impl FnMut(Frame) -> Result<(), Fault>,
) -> Result<Infallible, Fault> {
    let mut decoder = Decoder::default();
    let mut input = take_buffer();
    input.extend(early);
    loop {
        let is_full = input.len() >= BATCH_BYTES;
        let mut start = 0;
        loop {
            let Some(content) = records.borrow_mut().open(&mut input, &mut start)? else { break };
            let mut content = &input[content];
            while let Some(frame) = decoder.next(&mut content)? {
                deliver(frame)?;
            }
        }
        input.drain(..start);
        if input.is_empty() {
            give_back(mem::take(&mut input));
        }
        if is_full {
            yield_now().await;
        }
        if poll_fn(|context| poll_read(&mut socket, &mut input, context)).await? == 0 {
            return Err(Fault::Closed);
        }
    }
}

/// Takes a buffer only for as long as there is something in it.
fn poll_read(socket: &mut ReadHalf, input: &mut Vec<u8>, context: &mut Context) -> Poll<io::Result<usize>> {
    ready!(socket.as_ref().poll_read_ready(context))?;
    if input.is_empty() {
        *input = take_buffer();
    }
    // Unlike `try_read_buf`, this learns from a short read that the socket is drained, which saves a system call.
    let read = pin!(socket.read_buf(input)).poll(context);
    if input.is_empty() {
        give_back(mem::take(input));
    }
    read
}
