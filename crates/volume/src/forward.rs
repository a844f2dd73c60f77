//! Calls for a volume that another node owns: sending them, and running them there. None is forwarded twice.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use weft_coordinator::record::Record;
use weft_runtime::within;
use weft_transport::{Handler, Lane, Load, Message, Network, Service, Turn, Turns};

use crate::call::{Call, Front, Operation, Reply, Setback};
use crate::limits::{FORWARDED_BYTES_MAX, FORWARDED_BYTES_MIN, OWNER_POLL};
use crate::{PIECE_BYTES, Volumes};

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
    /// For the changes on their way to each owner.
    windows: Mutex<BTreeMap<SocketAddr, Arc<Semaphore>>>,
    /// For the reads of other nodes' clients.
    reading: Semaphore,
    has_warned: Once,
    /// The last that is known, since service goes on while the coordinator is away.
    session: AtomicU64,
}

/// A call's room on the way to its owner.
pub(crate) struct Place {
    _turn: Turn,
    _room: Option<OwnedSemaphorePermit>,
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
        let (windows, reading, has_warned) = (Mutex::default(), Semaphore::new(FORWARDED_BYTES_MAX), Once::new());
        let joined = self.cluster.set(Cluster { node, network, routes, turns, windows, reading, has_warned, session });
        assert!(joined.is_ok(), "a node joins one cluster");
    }

    pub(crate) fn front(&self) -> Front {
        self.cluster.get().map_or_else(Front::default, |cluster| {
            let session = cluster.session_of(cluster.node).unwrap_or(0);
            Front { node: cluster.node, session: cluster.session.fetch_max(session, Ordering::Relaxed).max(session) }
        })
    }

    /// Waits until the call may be sent.
    pub(crate) async fn queue(&self, volume: u64, operation: &Operation, data_bytes: usize) -> Result<Place, Setback> {
        let cluster = self.cluster.get().ok_or(Setback::Away)?;
        let load = if operation.is_change() { Load::Writes } else { Load::Reads };
        let _turn = cluster.turns.take(volume, load, data_bytes + operation.read_bytes(), self.world.monotonic()).await;
        let owner = cluster.owner(volume).ok_or(Setback::Away)?;
        if !operation.is_change() {
            return Ok(Place { _turn, _room: None });
        }
        let open = || Arc::new(Semaphore::new(FORWARDED_BYTES_MAX));
        let window = cluster.windows.lock().entry(owner).or_insert_with(open).clone();
        Ok(Place { _turn, _room: window.acquire_many_owned(data_bytes.max(FORWARDED_BYTES_MIN) as u32).await.ok() })
    }

    /// One attempt. It waits for as long as the same node is the owner.
    pub(crate) async fn forward(&self, volume: u64, call: &Call, data: &Bytes) -> Result<Reply, Setback> {
        let cluster = self.cluster.get().ok_or(Setback::Away)?;
        let owner = cluster.owner(volume).ok_or(Setback::Away)?;
        let lane = if call.operation.is_change() { Lane::Changes } else { Lane::Forwarded };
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
        match cluster.decode::<Response>(&head)?.0? {
            Reply::Data(_) => Ok(Reply::Data(body.into())),
            reply => Ok(reply),
        }
    }

    async fn run_forwarded(&self, Message { head, mut body }: Message) -> Result<Reply, Setback> {
        let cluster = self.cluster.get().ok_or(Setback::Away)?;
        let Request { volume, call } = cluster.decode(&head)?;
        let volume = self.by_id(volume).and_then(|listing| listing.volume()).ok_or(Setback::Away)?;
        // A node that has lost its lease may have been away for so long that its clients have gone on elsewhere.
        let is_leased = || cluster.session_of(call.front.node).is_some_and(|session| call.front.session >= session);
        if call.operation.is_change() && !is_leased() {
            return Err(Setback::Unleased);
        }
        let read_bytes = call.operation.read_bytes().min(PIECE_BYTES as usize);
        let _room = if read_bytes > 0 { cluster.reading.acquire_many(read_bytes as u32).await.ok() } else { None };
        let reply = volume.perform(&call, &body.pop().unwrap_or_default()).await?;
        volume.gate.lock().nearness.current.forwarded_bytes += read_bytes as u64;
        Ok(reply)
    }
}

impl Cluster {
    /// What cannot be read is tried again, as the other node may be in the middle of an upgrade.
    fn decode<T: Record>(&self, head: &[u8]) -> Result<T, Setback> {
        T::decode(head).map_err(|error| {
            self.has_warned.call_once(|| tracing::warn!("requests for a volume on another node must wait: {error}"));
            Setback::Away
        })
    }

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
