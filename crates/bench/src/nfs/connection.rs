//! One TCP connection with any number of RPC calls in flight.
//!
//! Each call is handed to the socket in a write of its own, as a kernel's client does, while replies are read in
//! batches. A call costs no task and no allocation. Once the connection breaks, every call on it fails.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncReadExt;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use weft_nfs::RECORD_BYTES_MAX;
use weft_nfs::wire::rpc::{self, Credentials, Procedure};
use weft_nfs::wire::{Encoder, Frame, Framer};

use super::Error;

/// Holds a connection's share of a deep queue of small replies. The start of a large reply is copied out of it.
const BATCH_BYTES: usize = 128 << 10;
/// A server that answers nothing for a whole period of this length is given up.
const SILENCE_MAX: Duration = Duration::from_secs(120);
const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);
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
    last_xid: Cell<u32>,
    calls: RefCell<foldhash::HashMap<u32, Call>>,
    /// Whether a call has waited, and no reply has come, since the watchdog last looked.
    silent: Cell<bool>,
    failure: RefCell<Option<String>>,
}

enum Call {
    Waiting(Waker),
    Answered(Bytes),
}

/// Forgets a call whose caller has gone.
struct Pending<'a>(&'a State, u32);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.calls.borrow_mut().remove(&self.1);
    }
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
            // A server takes a repeated id from the same host for a retry.
            last_xid: Cell::new(rand::random()),
            calls: RefCell::default(),
            silent: Cell::new(false),
            failure: RefCell::default(),
        });
        Ok(Self { state: state.clone(), driver: tokio::task::spawn_local(async move { state.drive(reader).await }) })
    }

    async fn call<P: Procedure>(&self, arguments: P) -> Result<P::Reply, Error> {
        Ok(rpc::decode_reply::<P>(&self.exchange(arguments).await?)?)
    }

    /// Gives the reply's whole record.
    pub async fn exchange(&self, arguments: impl Procedure) -> Result<Bytes, Error> {
        let state = &*self.state;
        let pending = Pending(state, state.last_xid.get().wrapping_add(1));
        state.last_xid.set(pending.1);
        state.unsent.borrow_mut().call(pending.1, &state.credentials, &arguments);
        drop(arguments);
        // The driver meets an error again when it retries, and reports it to every call.
        if !state.send().unwrap_or(false) {
            state.backlog.notify_one();
        }
        let record = poll_fn(|context| {
            let mut calls = state.calls.borrow_mut();
            match (calls.remove(&pending.1), &*state.failure.borrow()) {
                (Some(Call::Answered(record)), _) => Poll::Ready(Ok(record)),
                (_, Some(failure)) => Poll::Ready(Err(Error::Connection(failure.clone()))),
                (_, None) => {
                    calls.insert(pending.1, Call::Waiting(context.waker().clone()));
                    Poll::Pending
                }
            }
        });
        record.await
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
        let Err(error) = tokio::select! {
            biased;
            ended = self.receive(reader) => ended,
            ended = self.send_backlog() => ended,
            ended = self.watch() => ended,
        };
        self.failure.replace(Some(error.to_string()));
        for call in self.calls.borrow().values() {
            if let Call::Waiting(waker) = call {
                waker.wake_by_ref();
            }
        }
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
            self.silent.set(false);
            let mut input = batch.split().freeze();
            loop {
                match framer.next(&mut input).map_err(io::Error::other)? {
                    Frame::Record(record) => self.deliver(record)?,
                    Frame::NeedsRoom { .. } => framer.make_room(),
                    Frame::NeedsInput => break,
                }
            }
        }
    }

    fn deliver(&self, record: Bytes) -> io::Result<()> {
        if let Some(call) = self.calls.borrow_mut().get_mut(&rpc::xid(&record).map_err(io::Error::other)?)
            && let Call::Waiting(waker) = std::mem::replace(call, Call::Answered(record))
        {
            waker.wake();
        }
        Ok(())
    }

    async fn send_backlog(&self) -> io::Result<Infallible> {
        loop {
            self.backlog.notified().await;
            while !self.send()? {
                self.socket.writable().await?;
            }
        }
    }

    async fn watch(&self) -> io::Result<Infallible> {
        loop {
            self.silent.set(!self.calls.borrow().is_empty());
            tokio::time::sleep(SILENCE_MAX).await;
            if self.silent.get() {
                return Err(io::Error::other(format!("the server has not answered for {SILENCE_MAX:?}")));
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
