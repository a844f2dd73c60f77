//! Which programs answer on which port, and the state that all of a node's connections share.

use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;

use weft_fs::Shares;

use crate::limits::Limits;
use crate::mount::Mounts;
use crate::nfs3::Nfs3;
use crate::transport::{self, Budget, Exchange, Programs, Roster, Unanswered};
use crate::{mount, nfs3, portmap, wire};

/// What a listening socket is for.
#[derive(Clone, Copy, Debug)]
pub enum Port {
    /// NFS and MOUNT. Over UDP, only MOUNT.
    Nfs,
    /// The portmapper, which points to the address that NFS is bound to. `::` stands for IPv4 too.
    Portmap { nfs: SocketAddr },
}

/// Its owner accepts connections and hands each to any core.
pub struct Server {
    nfs3: Nfs3,
    mounts: Mounts,
    budget: Budget,
    roster: Roster,
    limits: Limits,
}

impl Server {
    pub fn new(shares: Arc<Shares>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            nfs3: Nfs3::new(shares.clone(), limits.reopen_timeout),
            mounts: Mounts::new(shares),
            budget: Budget::new(limits.shared_bytes),
            roster: Roster::new(limits.connections_max),
            limits,
        })
    }

    /// Ends when the connection is closed.
    pub async fn serve_connection(&self, socket: TcpStream, port: Port) {
        let Ok(peer) = socket.peer_addr() else { return };
        let programs = Served { server: self, port, reliable: true };
        let served =
            transport::serve_connection(socket, &programs, &self.budget, &self.roster, self.limits.stall_timeout);
        if let Err(reason) = served.await {
            tracing::debug!("closed the connection of {peer}: {reason}");
        }
    }

    /// Ends at [`Server::stop`].
    pub async fn serve_datagrams(&self, socket: UdpSocket, port: Port) -> io::Result<()> {
        let programs = Served { server: self, port, reliable: false };
        tokio::select! {
            () = self.roster.stopping() => Ok(()),
            failed = transport::serve_datagrams(socket, &programs) => failed,
        }
    }

    /// Reads no more requests, answers those in flight within the stop timeout, and closes every connection.
    pub async fn stop(&self) {
        self.roster.stop(self.limits.stop_timeout).await;
    }

    pub fn connections(&self) -> usize {
        self.roster.connections()
    }

    /// How much of [`Limits::shared_bytes`] is in use.
    pub fn shared_bytes_used(&self) -> usize {
        self.budget.used_bytes()
    }
}

struct Served<'a> {
    server: &'a Server,
    port: Port,
    reliable: bool,
}

impl Programs for Served<'_> {
    fn reply_bytes(&self, exchange: &Exchange) -> usize {
        match (self.port, exchange.call.program) {
            (Port::Nfs, wire::nfs3::PROGRAM) => nfs3::reply_bytes(exchange),
            (Port::Nfs, wire::mount::PROGRAM) => mount::reply_bytes(exchange),
            _ => portmap::REPLY_BYTES_MAX,
        }
    }

    async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        match (self.port, exchange.call.program) {
            (Port::Nfs, wire::nfs3::PROGRAM) if self.reliable => self.server.nfs3.answer(exchange).await,
            (Port::Nfs, wire::mount::PROGRAM) => self.server.mounts.answer(exchange).await,
            (Port::Portmap { nfs }, wire::portmap::PROGRAM) => portmap::answer(exchange, nfs, self.reliable),
            // Linux asks for NFSACL when it mounts. After this answer it gets by with mode bits.
            _ => Err(Unanswered::NO_PROGRAM),
        }
    }
}
