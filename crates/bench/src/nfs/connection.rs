//! One TCP connection with any number of RPC calls in flight.
//!
//! Each call is handed to the socket in a write of its own, as a kernel's client does, while replies are read in
//! batches. A call costs no task and no allocation. Once the connection breaks, every call on it fails.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use weft_nfs::RECORD_BYTES_MAX;
use weft_nfs::wire::rpc::{self, Credentials, Procedure};
use weft_nfs::wire::{Encoder, Frame, Framer, Records};

use super::Error;
use crate::calls::{CONNECT_TIME_MAX, Calls};

/// Holds a connection's share of a deep queue of small replies. The start of a large reply is copied out of it.
const BATCH_BYTES: usize = 128 << 10;
/// The source ports that Linux's own client uses.
const RESERVED_PORTS: std::ops::Range<u16> = 665..1024;

/// Several to one server. They take turns, as with Linux's `nconnect`.
pub struct Connections {
    pub all: Vec<Connection>,
    turn: Cell<usize>,
}

pub struct Connection {
    state: Rc<State>,
    driver: JoinHandle<()>,
}

struct State {
    socket: OwnedWriteHalf,
    credentials: Credentials,
    unsent: RefCell<Encoder>,
    /// Tells the driver that the socket took less than it was given.
    backlog: Notify,
    calls: Calls<Bytes>,
}

impl Connections {
    /// To the first of the host's addresses that answers.
    pub async fn open(host: &str, port: u16, credentials: &Credentials, count: usize) -> Result<Self, Error> {
        let unknown = |cause: String| Error::Connection(format!("cannot find the host {host:?}: {cause}"));
        let mut failure = unknown("it has no address".to_owned());
        for address in tokio::net::lookup_host((host, port)).await.map_err(|error| unknown(error.to_string()))? {
            let mut all = match Connection::open(address, credentials.clone()).await {
                Ok(first) => vec![first],
                Err(error) => {
                    failure = error;
                    continue;
                }
            };
            while all.len() < count {
                all.push(Connection::open(address, credentials.clone()).await?);
            }
            return Ok(Self { all, turn: Cell::new(0) });
        }
        Err(failure)
    }

    /// The index of the one whose turn it is.
    pub fn take_turn(&self) -> usize {
        self.turn.replace((self.turn.get() + 1) % self.all.len())
    }

    pub fn call<P: Procedure>(&self, arguments: P) -> impl Future<Output = Result<P::Reply, Error>> {
        self.all[self.take_turn()].call(arguments)
    }
}

impl Connection {
    async fn open(address: SocketAddr, credentials: Credentials) -> Result<Self, Error> {
        let opened = async {
            let stream = tokio::time::timeout(CONNECT_TIME_MAX, connect(address)).await??;
            stream.set_nodelay(true)?;
            io::Result::Ok(stream.into_split())
        };
        let (reader, socket) = opened.await.map_err(|error| Error::Connection(format!("{address}: {error}")))?;
        let state = Rc::new(State {
            socket,
            credentials,
            unsent: RefCell::default(),
            backlog: Notify::new(),
            calls: Calls::new(),
        });
        Ok(Self { state: state.clone(), driver: tokio::task::spawn_local(async move { state.drive(reader).await }) })
    }

    async fn call<P: Procedure>(&self, arguments: P) -> Result<P::Reply, Error> {
        Ok(rpc::decode_reply::<P>(&self.exchange(arguments).await?)?)
    }

    /// Gives the reply's whole record.
    pub async fn exchange(&self, arguments: impl Procedure) -> Result<Bytes, Error> {
        let state = &*self.state;
        let pending = state.calls.begin();
        state.unsent.borrow_mut().call(pending.id, &state.credentials, &arguments);
        drop(arguments);
        // The driver meets an error again when it retries, and reports it to every call.
        if !state.send().unwrap_or(false) {
            state.backlog.notify_one();
        }
        pending.answer().await.map_err(|broken| Error::Connection(broken.0))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl State {
    /// Writes once, and says whether nothing is left.
    fn send(&self) -> io::Result<bool> {
        let mut unsent = self.unsent.borrow_mut();
        let mut parts = [IoSlice::new(&[]); 8];
        let count = unsent.chunks_vectored(&mut parts);
        let written = match &parts[..count] {
            [] => Ok(0),
            // This is `send`, which skips the file layer that `writev` passes through.
            [part] => self.socket.try_write(part),
            parts => self.socket.try_write_vectored(parts),
        };
        match written {
            Ok(bytes) => unsent.advance(bytes),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(!unsent.has_remaining())
    }

    async fn drive(&self, reader: OwnedReadHalf) {
        let traffic = async {
            tokio::select! {
                biased;
                ended = self.receive(reader) => ended,
                ended = self.send_backlog() => ended,
            }
        };
        self.calls.drive(traffic).await;
    }

    async fn receive(&self, mut reader: OwnedReadHalf) -> io::Result<Infallible> {
        let (mut framer, mut batch) = (Framer::new(RECORD_BYTES_MAX), BytesMut::new());
        loop {
            let received = if let Some(mut gap) = framer.gap(BATCH_BYTES) {
                reader.read_buf(&mut gap).await?
            } else {
                // Callers have dropped the last batch's replies by then, so its memory is used again.
                reader.readable().await?;
                batch.reserve(BATCH_BYTES);
                reader.read_buf(&mut batch).await?
            };
            if received == 0 {
                return Err(io::Error::other("the server closed it"));
            }

            let mut input = batch.split().freeze();
            loop {
                match framer.next(&mut input).map_err(io::Error::other)? {
                    Frame::Record(record) => self.calls.deliver(rpc::xid(&record).map_err(io::Error::other)?, record),
                    Frame::NeedsRoom { .. } => framer.make_room(),
                    Frame::NeedsInput => break,
                }
            }
        }
    }

    async fn send_backlog(&self) -> io::Result<Infallible> {
        loop {
            self.backlog.notified().await;
            while !self.send()? {
                self.socket.writable().await?;
            }
        }
    }
}

/// From a reserved port, which most servers ask for, unless we may not bind one.
async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    for port in RESERVED_PORTS {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // There are few such ports, and closed connections would hold them for a minute.
        socket.set_reuseaddr(true)?;
        let attempt = async move { socket.bind((any, port).into()).map(|()| socket)?.connect(address).await };
        match attempt.await {
            Err(error) if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::AddrNotAvailable) => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => break,
            result => return result,
        }
    }
    TcpStream::connect(address).await
}
