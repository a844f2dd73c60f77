//! A socket with requests in flight, for NBD and iSCSI. All requests that are ready go out in one write.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;

use anyhow::{Context, Result, anyhow};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::task::yield_now;
use weft_socket::{SendQueue, Stream};

use super::ANSWERS_PER_TURN;
use crate::calls::{CONNECT_TIME_MAX, Calls};
use crate::target::Server;

/// Holds the answers of one turn, if they are small.
const BATCH_BYTES: usize = 256 << 10;
/// Is read beyond a large answer. What it holds of the next one has to be copied.
const SLACK_BYTES: usize = 4 << 10;

pub struct Link<T> {
    pub calls: Calls<T>,
    /// Until it is driven.
    wire: Cell<Option<Wire>>,
    unsent: RefCell<SendQueue>,
    has_unsent: Notify,
}

pub struct Wire {
    pub input: Input,
    pub output: WriteHalf<Box<dyn Stream>>,
}

pub struct Input {
    reader: ReadHalf<Box<dyn Stream>>,
    buffer: BytesMut,
}

impl Input {
    pub async fn take(&mut self, bytes: usize) -> io::Result<Bytes> {
        self.fill(bytes).await?;
        Ok(self.buffer.split_to(bytes).freeze())
    }

    pub async fn array<const BYTES: usize>(&mut self) -> io::Result<[u8; BYTES]> {
        self.fill(BYTES).await?;
        let mut array = [0; BYTES];
        self.buffer.copy_to_slice(&mut array);
        Ok(array)
    }

    async fn fill(&mut self, bytes: usize) -> io::Result<()> {
        while self.buffer.len() < bytes {
            if self.buffer.capacity() < bytes {
                // Growing the buffer instead would keep doubling its size.
                let mut larger = BytesMut::with_capacity(BATCH_BYTES.max(bytes + SLACK_BYTES));
                larger.extend_from_slice(&self.buffer);
                self.buffer = larger;
            }
            if self.reader.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::other("the server closed it"));
            }
        }
        Ok(())
    }
}

impl<T> Link<T> {
    /// Connects, and gives also what `handshake` gives.
    pub async fn open<A>(server: &Server, handshake: impl AsyncFnOnce(&mut Wire) -> Result<A>) -> Result<(Self, A)> {
        let open = async {
            let (reader, output) = tokio::io::split(connect(server).await?);
            let mut wire = Wire { input: Input { reader, buffer: BytesMut::new() }, output };
            let agreed = handshake(&mut wire).await.context("the handshake on the connection failed")?;
            let (wire, unsent) = (Cell::new(Some(wire)), RefCell::default());
            Ok((Self { calls: Calls::new(), wire, unsent, has_unsent: Notify::new() }, agreed))
        };
        let late = |_| anyhow!("the server has not answered for {CONNECT_TIME_MAX:?}");
        tokio::time::timeout(CONNECT_TIME_MAX, open).await.map_err(late)?
    }

    pub fn send(&self, head: &[u8], data: Bytes) {
        let mut unsent = self.unsent.borrow_mut();
        if !unsent.has_remaining() {
            self.has_unsent.notify_one();
        }
        unsent.put(head);
        unsent.share(&[data]);
    }

    /// `receive` reads and delivers one message.
    pub async fn drive(&self, receive: impl AsyncFn(&mut Input) -> io::Result<()>) {
        let Wire { input, output } = self.wire.take().expect("a link is driven once");
        let traffic = async {
            tokio::select! {
                biased;
                ended = self.send_all(output) => ended,
                ended = receive_all(input, receive) => ended,
            }
        };
        self.calls.drive(traffic).await;
    }

    async fn send_all(&self, mut output: WriteHalf<Box<dyn Stream>>) -> io::Result<Infallible> {
        let mut sending = SendQueue::default();
        loop {
            self.has_unsent.notified().await;
            sending = self.unsent.replace(sending);
            output.write_all_buf(&mut sending).await?;
        }
    }
}

async fn receive_all(mut input: Input, receive: impl AsyncFn(&mut Input) -> io::Result<()>) -> io::Result<Infallible> {
    loop {
        for _ in 0..ANSWERS_PER_TURN {
            receive(&mut input).await?;
        }
        yield_now().await;
    }
}

async fn connect(server: &Server) -> Result<Box<dyn Stream>> {
    Ok(match server {
        Server::Tcp(host, port) => {
            let stream = TcpStream::connect((&**host, *port)).await;
            let stream = stream.with_context(|| format!("cannot connect to port {port} of {host}"))?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
        Server::Unix(path) => {
            Box::new(UnixStream::connect(path).await.with_context(|| format!("cannot connect to {path:?}"))?)
        }
    })
}

pub fn violation(what: &str) -> io::Error {
    io::Error::other(format!("the server broke the protocol: {what}"))
}
