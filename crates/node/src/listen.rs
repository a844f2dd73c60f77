//! Listening sockets: one port on several addresses, and errors that say what to do.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::sync::Arc;

use socket2::{Domain, Socket, Type};
use weft_runtime::Core;

use crate::directory::outwait_predecessor;
use crate::limits::ACCEPT_PAUSE;
use crate::{Error, Service};

/// The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// A port that can be turned off. 0 picks a free one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port(pub Option<u16>);

impl FromStr for Port {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim() {
            off if off.eq_ignore_ascii_case("off") => Ok(Self(None)),
            number => number
                .parse()
                .map(|port| Self(Some(port)))
                .map_err(|_| Error::Invalid("give a port up to 65535, 0 for any free one, or off".into())),
        }
    }
}

#[derive(Default)]
pub struct Sockets {
    pub port: u16,
    pub addresses: Vec<IpAddr>,
    pub tcp: Vec<TcpListener>,
    pub udp: Vec<UdpSocket>,
}

#[derive(Debug)]
pub struct BindError {
    address: SocketAddr,
    pub error: io::Error,
}

impl Sockets {
    /// Binds once. No addresses mean loopback: 127.0.0.1, and ::1 where there is IPv6.
    pub(crate) fn try_bind(addresses: &[IpAddr], port: u16, with_udp: bool) -> Result<Self, BindError> {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let mut sockets = Self { port, ..Self::default() };
        let wanted = if addresses.is_empty() { &loopback } else { addresses };
        for address in wanted.iter().map(IpAddr::to_canonical) {
            if wanted.iter().any(|&other| covers(other, address)) || sockets.addresses.contains(&address) {
                continue;
            }
            let address = SocketAddr::new(address, sockets.port);
            match sockets.add(address, with_udp) {
                Err(error) if addresses.is_empty() && address.is_ipv6() && error.kind() != ErrorKind::AddrInUse => {}
                added => added.map_err(|error| BindError { address, error })?,
            }
        }
        Ok(sockets)
    }

    /// `option` is the one that changes the port. A free port that proves taken on one address is picked again.
    pub fn bind(addresses: &[IpAddr], port: u16, with_udp: bool, option: &str) -> Result<Self, Error> {
        let mut failed = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let bound = outwait_predecessor(|| {
            Self::try_bind(addresses, port, with_udp).map_err(|BindError { address, error }| {
                failed = address;
                error
            })
        });
        bound.map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AddrInUse => {
                    format!("stop that program (`ss -lntup` shows it), or change {option} or --listen")
                }
                ErrorKind::PermissionDenied => format!("run as root, or give {option} a port above 1023"),
                _ => "give --listen an address that `ip address` shows".into(),
            };
            Error::Taken(format!("{}; {remedy}", BindError { address: failed, error }))
        })
    }

    /// What it takes to offer a service on one more address: nothing if it is off, or a wildcard listener does already.
    pub(crate) fn extend(
        Service { port, addresses, .. }: &Service,
        address: IpAddr,
        with_udp: bool,
    ) -> Result<Self, Error> {
        let port = port.filter(|_| !addresses.iter().any(|&wildcard| covers(wildcard, address)));
        let bound = port.map_or(Ok(Self::default()), |port| Self::try_bind(&[address], port, with_udp));
        bound.map_err(|error| Error::Taken(error.to_string()))
    }

    fn add(&mut self, address: SocketAddr, with_udp: bool) -> io::Result<()> {
        let bind = |kind, address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            // A restart must not wait for old connections. For UDP the option would let two nodes share a port.
            socket.set_reuse_address(kind == Type::STREAM)?;
            socket.set_nonblocking(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into()).map(|()| socket)
        };
        let stream = bind(Type::STREAM, address)?;
        stream.listen(BACKLOG)?;
        let listener = TcpListener::from(stream);
        let address = listener.local_addr()?;
        if with_udp {
            self.udp.push(bind(Type::DGRAM, address)?.into());
        }
        self.port = address.port();
        self.addresses.push(address.ip());
        self.tcp.push(listener);
        Ok(())
    }

    pub fn service(&self) -> Service {
        Service { port: Some(self.port), addresses: self.addresses.clone(), note: None }
    }
}

/// A wildcard takes in the other addresses of its family, and `::` takes in IPv4 too.
pub(crate) fn covers(listener: IpAddr, address: IpAddr) -> bool {
    listener.is_unspecified() && listener != address && (listener.is_ipv6() || address.is_ipv4())
}

impl fmt::Display for BindError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot listen on {}: ", self.address)?;
        match self.error.kind() {
            ErrorKind::AddrInUse => write!(formatter, "the port is in use by another program"),
            ErrorKind::PermissionDenied => write!(formatter, "only root may use that port"),
            ErrorKind::AddrNotAvailable => write!(formatter, "this machine has no such address"),
            _ => write!(formatter, "{}", self.error),
        }
    }
}

/// Each connection holds a clone of its core's entry, so the reference count is that core's load.
#[derive(Clone)]
pub(crate) struct Cores(Arc<[Arc<Core>]>);

impl Cores {
    pub fn new(cores: &[Core]) -> Self {
        Self(cores.iter().cloned().map(Arc::new).collect())
    }

    pub fn all(&self) -> Vec<Core> {
        self.0.iter().map(|core| Core::clone(core)).collect()
    }

    /// Has the least loaded core serve each connection.
    pub async fn spread<S: Send + 'static, F: Future<Output = ()> + 'static>(
        self,
        listener: impl Listener<Stream = S>,
        serve: impl Fn(S) -> F + Clone + Send + 'static,
    ) {
        loop {
            let stream = accept(|| listener.next()).await;
            // From the last, since the first core also has the background work.
            let core = self.0.iter().rev().min_by_key(|core| Arc::strong_count(core)).expect("a node has a core");
            let (serve, load) = (serve.clone(), core.clone());
            core.spawn(move || async move {
                serve(stream).await;
                drop(load);
            });
        }
    }
}

/// Its connections belong to no core yet.
pub(crate) trait Listener {
    type Stream;

    async fn next(&self) -> io::Result<Self::Stream>;
}

impl Listener for tokio::net::TcpListener {
    type Stream = TcpStream;

    async fn next(&self) -> io::Result<TcpStream> {
        self.accept().await?.0.into_std()
    }
}

impl Listener for tokio::net::UnixListener {
    type Stream = UnixStream;

    async fn next(&self) -> io::Result<UnixStream> {
        self.accept().await?.0.into_std()
    }
}

/// Calls `once` until it gives a connection. No error of `accept` is the listener's end, so none ends this or spins.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(once: impl Fn() -> F) -> T {
    let mut has_warned = false;
    loop {
        match once().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("new connections must wait: {error}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
