//! A network that keeps no more than [`Network`] promises: a request runs at most once, in any order and at any time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use parking_lot::{Mutex, MutexGuard};
use weft_coordinator::record::Record;
use weft_disk::Buffer;
use weft_fabric::request::{Fault, Operation, Reply, Request};
use weft_runtime::{LocalBoxFuture, World};
use weft_transport::{Error, Handler, Lane, Message, Network, Service};

use crate::pipe::Pipe;
use crate::process::Process;
use crate::{Sabotage, SimWorld};

/// How long a message is sent again and again before its connection is given up.
const RESENDING_MILLIS_MAX: u64 = 10_000;
const RESENDING_PAUSE: Duration = Duration::from_millis(200);
const DELAY_MILLIS_MAX: u64 = 8000;

type Listener = (Arc<Process>, Weak<dyn Handler>);

#[derive(Default)]
pub(crate) struct Faults {
    /// Nothing gets from the first to the second.
    pub cuts: BTreeSet<(SocketAddr, SocketAddr)>,
    /// Nodes without power, which do not even refuse a connection.
    pub silent: BTreeSet<SocketAddr>,
    /// One in so many messages is lost, and as many are held up.
    pub mishaps: Option<u64>,
    /// Of each connection, each way.
    pub bytes_per_second: Option<u32>,
}

#[derive(Default)]
pub(crate) struct State {
    pub faults: Faults,
    pub sabotage: Option<Sabotage>,
    /// Requests that began to run after their callers had given up.
    pub late_requests: u64,
    handlers: BTreeMap<(SocketAddr, Service), Listener>,
    pipes: BTreeMap<(SocketAddr, SocketAddr, Lane), Pipe>,
    /// Of the replies to reads that repair and scrub have made, by sender and receiver.
    pub copied_bytes: BTreeMap<(SocketAddr, SocketAddr), u64>,
}

/// A clone is the same network.
#[derive(Clone)]
pub(crate) struct SimNetwork {
    world: SimWorld,
    state: Arc<Mutex<State>>,
}

struct Socket {
    network: SimNetwork,
    address: SocketAddr,
    process: Arc<Process>,
}

impl SimNetwork {
    pub fn new(world: SimWorld) -> Self {
        Self { world, state: Arc::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn bind(&self, address: SocketAddr, process: Arc<Process>) -> Arc<dyn Network> {
        Arc::new(Socket { network: self.clone(), address, process })
    }

    fn is_cut(&self, from: SocketAddr, to: SocketAddr) -> bool {
        let faults = &self.state().faults;
        faults.cuts.contains(&(from, to)) || faults.silent.contains(&to)
    }

    fn has_mishap(&self) -> bool {
        self.state().faults.mishaps.is_some_and(|count| self.world.one_in(count))
    }

    async fn carry(&self, from: SocketAddr, to: SocketAddr, lane: Lane, message: Message) -> Result<Message, Error> {
        let (world, rate) = (&self.world, self.state().faults.bytes_per_second);
        if let Some(rate) = rate {
            let bytes = message.body.iter().map(Bytes::len).sum();
            let passed = self.state().pipes.entry((from, to, lane)).or_default().pass(world, bytes, rate);
            passed.await;
        }
        world.step((from, to, &message.head)).await;
        if self.has_mishap() {
            world.sleep(Duration::from_millis(world.scaled(1..DELAY_MILLIS_MAX))).await;
        }
        if self.is_cut(from, to) {
            let deadline = world.monotonic() + Duration::from_millis(world.scaled(100..RESENDING_MILLIS_MAX));
            while self.is_cut(from, to) && world.monotonic() < deadline {
                world.sleep(RESENDING_PAUSE).await;
            }
        }
        if self.is_cut(from, to) || self.has_mishap() {
            return Err(broken());
        }
        Ok(Message { body: joined(message.body), ..message })
    }

    async fn serve(&self, at: SocketAddr, service: Service, request: Message) -> Result<Message, Error> {
        let (process, handler) = self.state().handlers.get(&(at, service)).cloned().ok_or_else(broken)?;
        process.host(async { Some(handler.upgrade()?.handle(request).await) }).await.flatten().ok_or_else(broken)
    }
}

impl Network for Socket {
    fn call(
        &self,
        to: SocketAddr,
        service: Service,
        lane: Lane,
        request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, Error>> {
        let (network, from, (sender, receiver)) = (self.network.clone(), self.address, tokio::sync::oneshot::channel());
        let sabotage = network.state().sabotage;
        let is_answered_early = sabotage == Some(Sabotage::EarlyAnswers) && is_append(&request);
        self.network.world.spawn(Box::pin(async move {
            let exchange = async {
                if is_answered_early {
                    network.world.sleep(Duration::from_millis(20)).await;
                }
                let request = network.carry(from, to, lane, request).await?;
                network.state().late_requests += u64::from(sender.is_closed());
                let reply = network.serve(to, service, request).await?;
                if lane == Lane::Background {
                    let bytes: usize = reply.body.iter().map(Bytes::len).sum();
                    *network.state().copied_bytes.entry((to, from)).or_default() += bytes as u64;
                }
                let is_unfenced = sabotage == Some(Sabotage::IgnoredFences) && is_refusal(&reply);
                network.carry(to, from, lane, if is_unfenced { success() } else { reply }).await
            };
            let reply = exchange.await;
            let _ = sender.send(reply);
        }));
        Box::pin(async move { if is_answered_early { Ok(success()) } else { receiver.await.map_err(|_| broken())? } })
    }

    fn serve(&self, service: Service, handler: Weak<dyn Handler>) {
        self.network.state().handlers.insert((self.address, service), (self.process.clone(), handler));
    }
}

fn broken() -> Error {
    Error::Unreachable("the simulated connection broke".into())
}

fn joined(body: Vec<Bytes>) -> Vec<Bytes> {
    if body.len() <= 1 {
        return body;
    }
    let mut whole = Buffer::with_capacity(body.iter().map(Bytes::len).sum());
    body.iter().for_each(|part| whole.put_slice(part));
    vec![whole.freeze()]
}

fn is_append(request: &Message) -> bool {
    matches!(Request::decode(&request.head), Ok(Request::Replica { operation: Operation::Append { .. }, .. }))
}

fn is_refusal(reply: &Message) -> bool {
    matches!(Reply::decode(&reply.head), Ok(Reply::Replica(Err(Fault::Refused))))
}

fn success() -> Message {
    Message { head: Reply::Replica(Ok(0)).encode().into(), body: Vec::new() }
}
