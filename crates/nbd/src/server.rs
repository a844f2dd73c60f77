//! The state that a node's NBD connections share, and the life of one.

use std::net::{IpAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use weft_socket::{Budget, Closed, Connections, HeadFramer, STALL_TIMEOUT, Socket};
use weft_volume::{Attachment, Client, Ending, Listing, Protocol, Volumes};

use crate::farewell::Farewell;
use crate::handshake::negotiate;
use crate::session::Session;
use crate::wire::Requests;

/// Its owner accepts connections and hands each to any core.
pub struct Server {
    volumes: Arc<Volumes>,
    connections: Connections,
}

/// A client that has not chosen its volume.
pub(crate) struct Visitor<'a> {
    pub volumes: &'a Arc<Volumes>,
    /// `None` on a Unix socket.
    pub address: Option<IpAddr>,
    farewell: Arc<Farewell>,
}

impl Visitor<'_> {
    pub fn attach(&self, listing: Arc<Listing>) -> Result<Arc<Attachment>, Ending> {
        let farewell = self.farewell.clone();
        let is_connected = Box::new(move || farewell.is_connected());
        self.volumes
            .attach(listing, Client { protocol: Protocol::Nbd, address: self.address, nexus: None, is_connected })
    }
}

impl Server {
    pub fn new(volumes: Arc<Volumes>, budget: Arc<Budget>) -> Arc<Self> {
        // Each volume bounds its own clients, and a disk must not be taken away for being quiet.
        Arc::new(Self { volumes, connections: Connections::new(budget, usize::MAX, STALL_TIMEOUT) })
    }

    /// Ends when the connection is closed. Dropping it closes the connection, and the client sends its requests again.
    pub async fn serve_tcp(self: Arc<Self>, socket: TcpStream) {
        let Ok(peer) = socket.peer_addr() else { return };
        if let Err(reason) = async { self.serve(Socket::tcp(socket)?, Some(peer.ip().to_canonical())).await }.await {
            tracing::debug!("closed the NBD connection of {peer}: {reason}");
        }
    }

    /// Whoever can open the socket reaches every volume.
    pub async fn serve_unix(self: Arc<Self>, socket: UnixStream) {
        if let Err(reason) = async { self.serve(Socket::unix(socket)?, None).await }.await {
            tracing::debug!("closed a local NBD connection: {reason}");
        }
    }

    async fn serve(&self, mut socket: Socket, address: Option<IpAddr>) -> Result<(), Closed> {
        let visitor = Visitor { volumes: &self.volumes, address, farewell: Farewell::new(&mut socket)? };
        let Some(terms) = self.connections.greet(negotiate(socket.stream(), &visitor)).await? else { return Ok(()) };
        let session = Session::new(&terms, &visitor.farewell);
        tokio::select! {
            biased;
            ending = terms.attachment.ended() => Err(Closed::because(ending)),
            served = self.connections.serve(socket, HeadFramer::new(Requests), &session) => served,
        }
    }
}
