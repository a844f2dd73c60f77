//! Who has called, and the way back to its lock manager.
//!
//! A call back goes only to the address that the request came from, by the same transport, and leaves from the
//! address that the request went to, since Linux takes a grant from no other.

use std::io;
use std::net::SocketAddr;

use bytes::{Buf, Bytes};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, UdpSocket};
use tokio::time::timeout;
use weft_fs::Holder;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cluster::Session;
use crate::limits::{CALLBACK_TIMEOUT, DATAGRAM_TIMEOUT, LOOKUP_DATAGRAMS_MAX, Limits, SMALL_BYTES};
use crate::nfs3::hash_address;
use crate::reach::Visitor;
use crate::transport::{self, Exchange};
use crate::wire::nlm::{self, Object};
use crate::wire::portmap::{self, Binding, GetAddress, GetPort, Mapping, Text};
use crate::wire::rpc::{self, Call, Credentials, Procedure, User};
use crate::wire::{Encoder, MARKER_BYTES, Opaque, Records};

#[derive(Clone)]
pub struct Client {
    pub peer: SocketAddr,
    pub credentials: Credentials,
    pub session: Option<Session>,
    pub sends_messages: bool,
    /// With port 0.
    source: SocketAddr,
    reliable: bool,
    portmap_port: u16,
}

fn header<P: Procedure>() -> Call {
    Call::of::<P>(rand::random(), Credentials::System(User::default()))
}

fn record(header: &Call, arguments: &impl Procedure) -> Bytes {
    let mut record = Encoder::default();
    record.record(header, arguments);
    record.copy_to_bytes(record.remaining())
}

impl Client {
    pub fn of(Exchange { link, call, .. }: &Exchange, reliable: bool, limits: &Limits) -> Self {
        Self {
            peer: link.peer,
            credentials: call.credentials.clone(),
            session: link.session.get(),
            sends_messages: (nlm::TestMessage::NUMBER..=nlm::GrantedResult::NUMBER).contains(&call.procedure),
            source: SocketAddr::new(link.local.ip(), 0),
            reliable,
            portmap_port: limits.client_portmap_port,
        }
    }

    pub fn visitor(&self) -> Visitor<'_> {
        Visitor { client: Some(self.peer), credentials: &self.credentials, session: self.session, ..Visitor::NODE }
    }

    /// It is stored, so the hash must stay the same from release to release.
    pub fn holder(&self, kind: &str, host: &Object) -> Holder {
        let seed = xxh3_64_with_seed(kind.as_bytes(), hash_address(self.peer.ip()));
        Holder { id: xxh3_64_with_seed(&host.0, seed), term: 0 }
    }

    /// Whether the address that it called is still this machine's.
    pub fn is_served_here(&self) -> bool {
        std::net::UdpSocket::bind(self.source).is_ok()
    }

    /// Asks its portmapper for the port.
    pub async fn find_lock_manager(&self) -> Option<u16> {
        for _ in 0..if self.reliable { 1 } else { LOOKUP_DATAGRAMS_MAX } {
            if let Some(port) = self.ask_portmapper().await {
                return Some(port).filter(|&port| port != 0);
            }
        }
        tracing::debug!("the portmapper of {} does not answer, so it cannot be called back", self.peer.ip());
        None
    }

    async fn ask_portmapper(&self) -> Option<u16> {
        let (program, version) = (nlm::PROGRAM, nlm::VERSION);
        let (protocol, netid) = if self.reliable { (portmap::TCP, "tcp6") } else { (portmap::UDP, "udp6") };
        if self.peer.is_ipv4() {
            let mapping = Mapping { program, version, protocol, port: 0 };
            return self.call(self.portmap_port, &GetPort { mapping }).await?.try_into().ok();
        }
        let (netid, address, owner) = (Opaque(netid.into()), Text::default(), Text::default());
        let binding = Binding { program, version, netid, address, owner };
        let listed = self.call(self.portmap_port, &GetAddress { binding }).await?;
        Some(portmap::socket_address(&listed).map_or(0, |address| address.port()))
    }

    /// Sends the call once. `None` without an answer in time.
    pub async fn call<P: Procedure>(&self, port: u16, arguments: &P) -> Option<P::Reply> {
        let header = header::<P>();
        if self.reliable {
            return transport::dial(self.source.ip(), SocketAddr::new(self.peer.ip(), port), header, arguments).await;
        }
        let (socket, mut reply) = (self.post(port, &record(&header, arguments)).await.ok()?, vec![0; SMALL_BYTES]);
        let bytes = timeout(DATAGRAM_TIMEOUT, socket.recv(&mut reply)).await.ok()?.ok()?;
        let reply = Bytes::from(reply).slice(..bytes);
        rpc::decode_reply::<P>(&reply).ok().filter(|_| rpc::xid(&reply) == Ok(header.xid))
    }

    /// For a procedure without results, to which BSD does not reply. A client asks again for what it has missed.
    pub async fn send<P: Procedure>(&self, port: u16, arguments: &P) {
        let record = record(&header::<P>(), arguments);
        let send = async {
            if !self.reliable {
                return self.post(port, &record).await.map(drop);
            }
            let socket = if self.peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.bind(self.source)?;
            socket.connect(SocketAddr::new(self.peer.ip(), port)).await?.write_all(&record).await
        };
        if let Err(error) = timeout(CALLBACK_TIMEOUT, send).await.unwrap_or_else(|late| Err(late.into())) {
            tracing::debug!("could not call the lock manager of {}: {error}", self.peer.ip());
        }
    }

    async fn post(&self, port: u16, record: &[u8]) -> io::Result<UdpSocket> {
        let socket = UdpSocket::bind(self.source).await?;
        socket.connect((self.peer.ip(), port)).await?;
        socket.send(&record[MARKER_BYTES..]).await.map(|_| socket)
    }
}
