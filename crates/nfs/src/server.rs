//! Which programs answer on which port, and the state that all of a node's connections share.
//!
//! A call whose share is not open here is held, and goes to whichever node has it open first.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;

use futures_util::future::{LocalBoxFuture, join_all};

use weft_fs::{Routes, Shares};
use weft_socket::Connections;
use weft_transport::{Handler, Message, Network, Service};

use crate::cluster::{Cluster, Session};
use crate::limits::Limits;
use crate::mount::Mounts;
use crate::nfs3::Nfs3;
use crate::nfs4::Nfs4;
use crate::nlm::Nlm;
use crate::reach::{Reach, Unreached, Visitor, steps};
use crate::transport::{self, Budget, Exchange, Link, Programs, Unanswered};
use crate::wire::rpc::Call;
use crate::{mount, nfs3, nfs4, nsm, portmap, reach, wire};

/// What a listening socket is for.
#[derive(Clone, Copy, Debug)]
pub enum Port {
    /// NFS, MOUNT, NLM and NSM. Over UDP, all but NFS.
    Nfs,
    /// The portmapper, which points to the address that NFS is bound to. `::` stands for IPv4 too.
    Portmap { nfs: SocketAddr },
}

/// Its owner accepts connections and hands each to any core.
pub struct Server {
    reach: Arc<Reach>,
    nfs3: Nfs3,
    nfs4: Arc<Nfs4>,
    nlm: Arc<Nlm>,
    mounts: Mounts,
    connections: Connections,
}

impl Server {
    /// `identity` tells clients this cluster from others. It is the same on all its nodes, for good.
    pub fn new(shares: Arc<Shares>, limits: Limits, identity: u64) -> Arc<Self> {
        let reach = Arc::new(Reach::new(shares, limits.clone()));
        Arc::new(Self {
            nfs3: Nfs3::new(reach.clone()),
            nfs4: Nfs4::new(reach.clone(), identity),
            nlm: Nlm::new(reach.clone()),
            mounts: Mounts::new(reach.clone()),
            connections: Connections::new(
                Budget::new(limits.shared_bytes).into(),
                limits.connections_max,
                limits.stall_timeout,
            ),
            reach,
        })
    }

    /// From now on, serves the shares of other nodes, and this node's shares to them. At most once.
    pub fn join(self: &Arc<Self>, network: Arc<dyn Network>, routes: Arc<dyn Routes>) {
        assert!(self.reach.cluster.set(Cluster::new(network.clone(), routes)).is_ok(), "a server joins only once");
        network.serve(Service::Nfs, Arc::<Self>::downgrade(self));
    }

    /// Ends when the connection is closed.
    pub async fn serve_connection(&self, socket: TcpStream, port: Port) {
        let Ok(peer) = socket.peer_addr() else { return };
        let programs = Served(Local { server: self, port, reliable: true });
        if let Err(reason) = transport::serve_connection(socket, &programs, &self.connections).await {
            tracing::debug!("closed the connection of {peer}: {reason}");
        }
    }

    /// Ends at [`Server::stop`].
    pub async fn serve_datagrams(&self, socket: UdpSocket, port: Port) -> io::Result<()> {
        let programs = Served(Local { server: self, port, reliable: false });
        tokio::select! {
            () = self.connections.stopping() => Ok(()),
            failed = transport::serve_datagrams(socket, &programs) => failed,
        }
    }

    /// Reads no more requests, answers those in flight within the stop timeout, and closes every connection.
    pub async fn stop(&self) {
        self.connections.stop(self.reach.limits.stop_timeout).await;
    }

    /// For an address that moves to another node, once its connections are closed. Its clients will send their changes
    /// again there, so the owners are told to run none that came through here.
    pub async fn give_up(&self, address: IpAddr) {
        self.nfs4.forget_clients_at(address);
        let shares = self.reach.cluster.get().map(Cluster::unsettled_shares).unwrap_or_default();
        let roots = shares.into_iter().filter_map(|share| Some(self.reach.shares.known(share)?.root()));
        // Any call carries the new generation.
        join_all(roots.map(async |root| self.reach.run(&Visitor::NODE, root, &steps::GetAttr {}).await)).await;
    }

    pub fn connections(&self) -> usize {
        self.connections.count()
    }

    /// How much of [`Limits::shared_bytes`] is in use.
    pub fn shared_bytes_used(&self) -> usize {
        self.connections.budget().used_bytes()
    }
}

impl Handler for Server {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let Some(cluster) = self.reach.cluster.get() else { return Message::default() };
            let programs = Local { server: &self, port: Port::Nfs, reliable: true };
            cluster.run_forwarded(request, &programs, self.connections.budget()).await.unwrap_or_default()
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
            (Port::Nfs, reach::PROGRAM) => reach::reply_bytes(exchange),
            _ => portmap::REPLY_BYTES_MAX,
        }
    }

    async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        match (self.port, exchange.call.program) {
            (Port::Nfs, wire::nfs3::PROGRAM) if self.reliable => self.server.nfs3.answer(exchange).await,
            (Port::Nfs, wire::mount::PROGRAM) => self.server.mounts.answer(exchange).await,
            (Port::Nfs, reach::PROGRAM) if exchange.link.is_forwarded => {
                Box::pin(self.server.reach.answer(exchange)).await
            }
            (Port::Nfs, wire::nlm::PROGRAM) => Box::pin(self.server.nlm.answer(exchange, self.reliable)).await,
            (Port::Nfs, wire::nsm::PROGRAM) => Box::pin(nsm::answer(exchange, &self.server.nlm)).await,
            (Port::Portmap { nfs }, wire::portmap::PROGRAM) => portmap::answer(exchange, nfs, self.reliable),
            // Linux asks for NFSACL when it mounts. After this answer it gets by with mode bits.
            _ => Err(Unanswered::NO_PROGRAM),
        }
    }
}

/// Whether an earlier attempt may have had an effect.
pub(crate) fn is_change(call: &Call) -> bool {
    nfs3::is_change(call) || reach::is_change(call)
}

/// The programs on all shares.
struct Served<'a>(Local<'a>);

impl Programs for Served<'_> {
    fn reply_bytes(&self, exchange: &Exchange) -> usize {
        if self.is_nfs4(exchange) { nfs4::reply_bytes(exchange) } else { self.0.reply_bytes(exchange) }
    }

    async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        if self.is_nfs4(exchange) {
            return Box::pin(self.0.server.nfs4.answer(exchange)).await;
        }
        match self.0.answer(exchange).await {
            Err(Unanswered::Unavailable) => {}
            answered => return answered,
        }
        Box::pin(self.hold(exchange)).await
    }

    /// While the node was away, the client may have gone elsewhere and moved on from the calls that it left here.
    fn is_superseded(&self, link: &Link) -> bool {
        self.0.server.reach.cluster.get().is_some_and(|cluster| session(link, cluster) != cluster.session())
    }
}

fn session(link: &Link, cluster: &Cluster) -> Option<Session> {
    link.session.update(|session| session.or_else(|| cluster.session()));
    link.session.get()
}

impl Served<'_> {
    fn is_nfs4(&self, Exchange { call, .. }: &Exchange) -> bool {
        let is_nfs_port = matches!(self.0.port, Port::Nfs) && self.0.reliable;
        (call.program, call.version) == (wire::nfs4::PROGRAM, wire::nfs4::VERSION) && is_nfs_port
    }

    /// Waits rather than answer `JUKEBOX`, after which Linux sleeps for longer than a failover takes.
    async fn hold(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        let (server, Exchange { link, call, record, .. }) = (self.0.server, exchange);
        let is_mount = call.program == wire::mount::PROGRAM;
        let known_share = || match is_mount {
            true => server.mounts.share_of(exchange),
            false => nfs3::share_of(exchange).filter(|&share| server.reach.shares.is_known(share)),
        };
        let forward = async |cluster: &Cluster, share, deadline| {
            let session = session(link, cluster)?;
            if let Some(answered) = nfs3::read_directly(&server.reach, exchange).await {
                return Some(answered);
            }
            let reply = cluster.forward(link.peer, record, is_change(call), share, session, deadline).await?;
            if is_mount && let Some(record) = reply.head.get(wire::MARKER_BYTES..) {
                server.mounts.note_forwarded(exchange, share, &reply.head.slice_ref(record));
            }
            exchange.relay(&reply.head, &reply.body);
            Some(Ok(()))
        };
        let here =
            async || Some(self.0.answer(exchange).await).filter(|run| !matches!(run, Err(Unanswered::Unavailable)));
        match server.reach.hold(known_share, forward, here).await {
            Ok(answered) => answered,
            Err(Unreached::NoSuchShare) if is_mount => exchange.reply(&wire::mount::Status::NoEnt),
            Err(Unreached::NoSuchShare) => nfs3::refuse(exchange, wire::nfs3::Status::Stale),
            Err(Unreached::TimedOut) if is_mount => exchange.reply(&wire::mount::Status::ServerFault),
            // After `JUKEBOX` it would come again as a new request.
            Err(Unreached::TimedOut) if is_change(call) => Err(Unanswered::Unavailable),
            Err(Unreached::TimedOut) => nfs3::refuse(exchange, wire::nfs3::Status::Jukebox),
        }
    }
}
