//! Calls for a volume that another node owns: sending them, and running them there. None is forwarded twice.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_runtime::within;
use weft_transport::{Handler, Lane, Load, Message, Network, Service, Turns};

use crate::Volumes;
use crate::call::{Call, Front, Operation, Reply, Setback};
use crate::limits::OWNER_POLL;

/// What a node knows of its cluster. It is asked for each forwarded request, so the answers must be cheap.
pub trait Routes: Send + Sync {
    /// The peer address of the volume's owner, if that is another node and alive.
    fn owner(&self, volume: u64) -> Option<SocketAddr>;

    /// The session of a node, this one too, if it had a lease when the coordinator was last heard. It grows whenever
    /// the node joins anew.
    fn session_of(&self, node: u64) -> Option<u64>;
}

pub(crate) struct Cluster {
    node: u64,
    network: Arc<dyn Network>,
    routes: Weak<dyn Routes>,
    turns: Turns,
    /// The last that is known, since service goes on while the coordinator is away.
    session: AtomicU64,
}

#[derive(Serialize, Deserialize)]
struct Request {
    volume: u64,
    call: Call,
}

impl Record for Request {
    const NAME: &'static str = "volume request";
    const VERSION: u8 = 1;
}

#[derive(Serialize, Deserialize)]
struct Response(Result<Reply, Setback>);

impl Record for Response {
    const NAME: &'static str = "volume reply";
    const VERSION: u8 = 1;
}

impl Volumes {
    /// Makes this one of a cluster's nodes, before any client attaches.
    pub fn join(self: &Arc<Self>, node: u64, network: Arc<dyn Network>, routes: Weak<dyn Routes>) {
        network.serve(Service::Volumes, Arc::<Self>::downgrade(self));
        let (turns, session) = (Turns::for_forwarding(), AtomicU64::new(0));
        let joined = self.cluster.set(Cluster { node, network, routes, turns, session });
        assert!(joined.is_ok(), "a node joins one cluster");
    }

    pub(crate) fn front(&self) -> Front {
        self.cluster.get().map_or_else(Front::default, |cluster| {
            let session = cluster.session_of(cluster.node).unwrap_or(0);
            Front { node: cluster.node, session: cluster.session.fetch_max(session, Ordering::Relaxed).max(session) }
        })
    }

    /// One attempt. It waits for as long as the same node is the owner.
    pub(crate) async fn forward(&self, volume: u64, call: &Call, data: &Bytes) -> Result<Reply, Setback> {
        let cluster = self.cluster.get().ok_or(Setback::Away)?;
        let (lane, load, bytes) = match call.operation {
            Operation::Read { bytes, .. } => (Lane::Forwarded, Load::Reads, bytes as usize),
            _ if call.operation.is_change() => (Lane::Changes, Load::Writes, data.len()),
            _ => (Lane::Forwarded, Load::Reads, 0),
        };
        let _turn = cluster.turns.take(volume, load, bytes, self.world.monotonic()).await;
        let owner = cluster.owner(volume).ok_or(Setback::Away)?;
        let head = Request { volume, call: call.clone() }.encode().into();
        let body = Vec::from_iter((!data.is_empty()).then(|| data.clone()));
        let mut sent = cluster.network.call(owner, Service::Volumes, lane, Message { head, body });
        let Message { head, body } = loop {
            match within(&*self.world, OWNER_POLL, &mut sent).await {
                Some(Ok(answer)) => break answer,
                None if cluster.owner(volume) == Some(owner) => {}
                _ => return Err(Setback::Away),
            }
        };
        match Response::decode(&head).map_err(|_| Setback::Away)?.0? {
            Reply::Data(_) => Ok(Reply::Data(body.into())),
            reply => Ok(reply),
        }
    }

    async fn run_forwarded(&self, Message { head, mut body }: Message) -> Result<Reply, Setback> {
        let Request { volume, call } = Request::decode(&head).map_err(|_| Setback::Away)?;
        let volume = self.by_id(volume).and_then(|listing| listing.volume()).ok_or(Setback::Away)?;
        let session = || self.cluster.get()?.session_of(call.front.node);
        // A node that has lost its lease may have been away for so long that its clients have gone on elsewhere.
        if call.operation.is_change() && session().is_none_or(|session| call.front.session < session) {
            return Err(Setback::Away);
        }
        let reply = volume.perform(&call, &body.pop().unwrap_or_default()).await?;
        if let Operation::Read { bytes, .. } = call.operation {
            volume.gate.lock().nearness.current.forwarded_bytes += u64::from(bytes);
        }
        Ok(reply)
    }
}

impl Cluster {
    fn owner(&self, volume: u64) -> Option<SocketAddr> {
        self.routes.upgrade()?.owner(volume)
    }

    fn session_of(&self, node: u64) -> Option<u64> {
        self.routes.upgrade()?.session_of(node)
    }
}

impl Handler for Volumes {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let mut response = Response(self.run_forwarded(request).await);
            let body = match &mut response.0 {
                Ok(Reply::Data(chunks)) => std::mem::take(chunks).into_vec(),
                _ => Vec::new(),
            };
            Message { head: response.encode().into(), body }
        })
    }
}
