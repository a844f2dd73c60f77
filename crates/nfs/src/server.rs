//! Which programs answer on which port, and the state that all of a node's connections share.
//!
//! A call whose share is not open here is held, and goes to whichever node has it open first.

use std::cell::Cell;
use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::{Arc, OnceLock};

use futures_util::future::LocalBoxFuture;
use tokio::time::{Instant, sleep, timeout_at};
use weft_fs::{Routes, Shares};
use weft_transport::{Handler, Message, Network, Service};

use crate::cluster::{Cluster, Session};
use crate::limits::{HOLD_POLL, Limits};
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
    shares: Arc<Shares>,
    cluster: OnceLock<Cluster>,
    nfs3: Nfs3,
    mounts: Mounts,
    budget: Budget,
    roster: Roster,
    limits: Limits,
}

impl Server {
    pub fn new(shares: Arc<Shares>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            nfs3: Nfs3::new(shares.clone()),
            mounts: Mounts::new(shares.clone()),
            shares,
            cluster: OnceLock::new(),
            budget: Budget::new(limits.shared_bytes),
            roster: Roster::new(limits.connections_max),
            limits,
        })
    }

    /// From now on, serves the shares of other nodes, and this node's shares to them. At most once.
    pub fn join(self: &Arc<Self>, network: Arc<dyn Network>, routes: Arc<dyn Routes>) {
        assert!(self.cluster.set(Cluster::new(network.clone(), routes)).is_ok(), "a server joins only once");
        network.serve(Service::Nfs, Arc::<Self>::downgrade(self));
    }

    /// Ends when the connection is closed.
    pub async fn serve_connection(&self, socket: TcpStream, port: Port) {
        let Ok(peer) = socket.peer_addr() else { return };
        let programs = Served::new(Local { server: self, port, reliable: true });
        let served =
            transport::serve_connection(socket, &programs, &self.budget, &self.roster, self.limits.stall_timeout);
        if let Err(reason) = served.await {
            tracing::debug!("closed the connection of {peer}: {reason}");
        }
    }

    /// Ends at [`Server::stop`].
    pub async fn serve_datagrams(&self, socket: UdpSocket, port: Port) -> io::Result<()> {
        let programs = Served::new(Local { server: self, port, reliable: false });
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

impl Handler for Server {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let Some(cluster) = self.cluster.get() else { return Message::default() };
            let programs = Local { server: &self, port: Port::Nfs, reliable: true };
            cluster.run_forwarded(request, &programs, &self.budget).await.unwrap_or_default()
        })
    }
}

/// The programs on the shares that are open here.
struct Local<'a> {
    server: &'a Server,
    port: Port,
    reliable: bool,
}

impl Programs for Local<'_> {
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

/// The programs on all shares, for one socket.
struct Served<'a> {
    local: Local<'a>,
    /// The node's when the socket was first used. Its calls never go out under a later one.
    session: Cell<Option<Session>>,
}

impl Programs for Served<'_> {
    fn reply_bytes(&self, exchange: &Exchange) -> usize {
        self.local.reply_bytes(exchange)
    }

    async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        match self.local.answer(exchange).await {
            Err(Unanswered::Unavailable) => {}
            answered => return answered,
        }
        Box::pin(self.hold(exchange)).await
    }

    /// While the node was away, the client may have gone elsewhere and moved on from the calls that it left here.
    fn is_superseded(&self) -> bool {
        self.local.server.cluster.get().is_some_and(|cluster| self.session(cluster) != cluster.session())
    }
}

impl<'a> Served<'a> {
    fn new(local: Local<'a>) -> Self {
        Self { local, session: Cell::new(None) }
    }

    fn session(&self, cluster: &Cluster) -> Option<Session> {
        self.session.update(|session| session.or_else(|| cluster.session()));
        self.session.get()
    }

    /// Waits rather than answer `JUKEBOX`, after which Linux sleeps for longer than a failover takes.
    async fn hold(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        let (server, is_mount) = (self.local.server, exchange.call.program == wire::mount::PROGRAM);
        let Limits { reopen_timeout, owner_timeout, .. } = server.limits;
        let (mut deadline, owner_deadline) = (Instant::now() + reopen_timeout, Instant::now() + owner_timeout);
        let known_share = || match is_mount {
            true => server.mounts.share_of(exchange),
            false => nfs3::share_of(exchange).filter(|&share| server.shares.is_known(share)),
        };
        while Instant::now() < deadline {
            let cluster = server.cluster.get();
            let mut share = known_share();
            if share.is_none() && Box::pin(has_caught_up(cluster, deadline)).await {
                share = known_share();
                match share {
                    None if is_mount => return exchange.reply(&wire::mount::Status::NoEnt),
                    None => return nfs3::refuse(exchange, wire::nfs3::Status::Stale),
                    Some(_) => {}
                }
            }
            let sent = Instant::now();
            if let (Some(cluster), Some(share)) = (cluster, share)
                && let Some(session) = self.session(cluster)
                && let Some(reply) = cluster.forward(exchange, share, session, owner_deadline).await
            {
                if is_mount && let Some(record) = reply.head.get(wire::MARKER_BYTES..) {
                    server.mounts.note_forwarded(exchange, share, &reply.head.slice_ref(record));
                }
                exchange.relay(&reply.head, &reply.body);
                return Ok(());
            }
            if sent.elapsed() > reopen_timeout / 2 {
                // The owner had it for long and then failed, which leaves a whole failover to wait for.
                deadline = owner_deadline.min(Instant::now() + reopen_timeout);
            }
            sleep(HOLD_POLL).await;
            match Box::pin(self.local.answer(exchange)).await {
                Err(Unanswered::Unavailable) => {}
                answered => return answered,
            }
        }
        if is_mount {
            exchange.reply(&wire::mount::Status::ServerFault)
        } else if nfs3::is_change(&exchange.call) {
            // After `JUKEBOX` it would come again as a new request.
            Err(Unanswered::Unavailable)
        } else {
            nfs3::refuse(exchange, wire::nfs3::Status::Jukebox)
        }
    }
}

/// A node on its own knows of every share.
async fn has_caught_up(cluster: Option<&Cluster>, deadline: Instant) -> bool {
    let Some(cluster) = cluster else { return true };
    timeout_at(deadline, cluster.catch_up()).await == Ok(true)
}
