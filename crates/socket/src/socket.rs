//! A TCP or Unix socket, set up for requests and replies.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::limits::{KEEPALIVE, SMALL_BYTES, STALL_TICK, UNIX_UNSENT_BYTES};

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

/// Belongs to the core that made it.
pub struct Socket {
    kind: Kind,
    /// A second descriptor, which probes share for as long as this lives.
    probed: Option<Arc<OwnedFd>>,
}

enum Kind {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Socket {
    pub fn tcp(socket: std::net::TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
        Ok(Self { kind: Kind::Tcp(TcpStream::from_std(socket)?), probed: None })
    }

    pub fn unix(socket: std::os::unix::net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        SockRef::from(&socket).set_send_buffer_size(UNIX_UNSENT_BYTES)?;
        Ok(Self { kind: Kind::Unix(UnixStream::from_std(socket)?), probed: None })
    }

    /// For a handshake, which must read no further than its own end.
    pub fn stream(&mut self) -> &mut dyn Stream {
        match &mut self.kind {
            Kind::Tcp(stream) => stream,
            Kind::Unix(stream) => stream,
        }
    }

    /// Tells on any thread whether the peer still listens, even if the socket has not been read as far as its end.
    ///
    /// Over TCP, a peer that has only stopped sending looks like one that has gone, and counts as such.
    pub fn is_connected(&mut self) -> io::Result<Box<dyn Fn() -> bool + Send + Sync>> {
        let gone = if matches!(self.kind, Kind::Tcp(_)) { Hangup::Sending } else { Hangup::Whole };
        self.probe(move |socket| !gone.has_happened(socket))
    }

    /// Tells on any thread whether a TCP peer's last bytes arrived within `time`, and it has not reset the connection.
    pub fn has_sent_within(&mut self, time: Duration) -> io::Result<Box<dyn Fn() -> bool + Send + Sync>> {
        self.probe(move |socket| !Hangup::Whole.has_happened(socket) && silence(socket).is_some_and(|it| it < time))
    }

    fn probe(
        &mut self,
        test: impl Fn(&OwnedFd) -> bool + Send + Sync + 'static,
    ) -> io::Result<Box<dyn Fn() -> bool + Send + Sync>> {
        let probed = match self.probed.take() {
            Some(probed) => probed,
            None => self.as_fd().try_clone_to_owned()?.into(),
        };
        let probed = Arc::downgrade(self.probed.insert(probed));
        Ok(Box::new(move || probed.upgrade().is_some_and(|socket| test(&socket))))
    }

    /// Closing a socket with unread input resets it, which would discard the replies that the kernel has not sent yet.
    pub async fn linger(&mut self) -> io::Result<()> {
        let (stream, mut discarded) = (self.stream(), vec![0; SMALL_BYTES]);
        stream.shutdown().await?;
        while let Ok(Ok(1..)) = timeout(STALL_TICK, stream.read(&mut discarded)).await {
            yield_now().await;
        }
        Ok(())
    }

    /// Of what the kernel takes before it can send it. Zero stands for the system's default.
    pub(crate) fn limit_unsent(&self, bytes: u32) -> io::Result<()> {
        match &self.kind {
            Kind::Tcp(stream) => SockRef::from(stream).set_tcp_notsent_lowat(bytes),
            Kind::Unix(_) => Ok(()),
        }
    }

    pub(crate) fn poll_read_ready(&self, context: &mut Context) -> Poll<io::Result<()>> {
        match &self.kind {
            Kind::Tcp(stream) => stream.poll_read_ready(context),
            Kind::Unix(stream) => stream.poll_read_ready(context),
        }
    }

    /// Calls `send` once the socket seems writable.
    pub(crate) fn poll_send(
        &self,
        context: &mut Context,
        send: impl FnOnce() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(match &self.kind {
            Kind::Tcp(stream) => {
                ready!(stream.poll_write_ready(context)).and_then(|()| stream.try_io(Interest::WRITABLE, send))
            }
            Kind::Unix(stream) => {
                ready!(stream.poll_write_ready(context)).and_then(|()| stream.try_io(Interest::WRITABLE, send))
            }
        })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.kind {
            Kind::Tcp(stream) => stream.as_fd(),
            Kind::Unix(stream) => stream.as_fd(),
        }
    }
}

/// How far a peer has closed its connection.
#[derive(Clone, Copy)]
pub enum Hangup {
    /// It sends no more. That is all that TCP tells of a close, and ends a protocol that has no farewell.
    Sending,
    /// It does not listen either: it has closed a Unix socket, or reset a TCP connection.
    Whole,
}

impl Hangup {
    /// Asks the kernel, so unread input does not hide it. An error counts too.
    pub fn has_happened(self, socket: impl AsFd) -> bool {
        let events = if matches!(self, Self::Sending) { PollFlags::RDHUP } else { PollFlags::HUP };
        retry_on_intr(|| poll(&mut [PollFd::new(&socket, events)], Some(&Timespec::default()))) != Ok(0)
    }
}

/// How long ago the kernel last received data on a TCP socket.
#[allow(unsafe_code)]
fn silence(socket: &OwnedFd) -> Option<Duration> {
    let mut bytes = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the structure holds only integers, and the kernel writes at most `bytes` into it.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let target = (&raw mut info).cast();
        (libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, target, &raw mut bytes), info)
    };
    (status == 0).then(|| Duration::from_millis(info.tcpi_last_data_recv.into()))
}
