//! Two nodes in one process. The first owns every volume, and the second forwards to it.

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use weft_iscsi::{Portal, Portals, Server, target_name};
use weft_runtime::RealWorld;
use weft_socket::Budget;
use weft_transport::{Error, Handler, Lane, Message, Network, Service};
use weft_volume::{Description, Routes, Volumes};

use crate::initiator::Initiator;
use crate::rig::{Rig, run};

pub struct Nodes {
    pub rig: Rig,
    pub budget: Arc<Budget>,
    second: Arc<Volumes>,
    servers: [Arc<Server>; 2],
    wire: Arc<Wire>,
}

/// Leads to the first node.
struct Wire {
    first: Weak<Volumes>,
    /// Where the next call goes instead.
    trap: Mutex<Option<Sender<Message>>>,
}

impl Network for Wire {
    fn call(
        &self,
        _: SocketAddr,
        _: Service,
        _: Lane,
        request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, Error>> {
        if let Some(trap) = self.trap.lock().take() {
            trap.send(request).unwrap();
            return Box::pin(std::future::pending());
        }
        let answer = self.first.upgrade().unwrap().handle(request);
        Box::pin(async { Ok(tokio::task::spawn_local(answer).await.unwrap()) })
    }

    fn serve(&self, _: Service, _: Weak<dyn Handler>) {}
}

/// A node's id, which is also that of its target port.
struct Id(u64);

impl Routes for Id {
    fn owner(&self, _: u64) -> Option<SocketAddr> {
        (self.0 != 1).then(|| portal(1).address)
    }

    fn session_of(&self, _: u64) -> Option<u64> {
        Some(1)
    }
}

/// It is only ever named.
pub fn portal(port: u64) -> Portal {
    Portal { port, address: ([127, 0, 1, port as u8], 3260).into() }
}

impl Portals for Id {
    fn port(&self, _: IpAddr) -> u64 {
        self.0
    }

    fn all(&self, _: IpAddr) -> LocalBoxFuture<'_, Vec<Portal>> {
        Box::pin(async { vec![portal(1), portal(2)] })
    }
}

impl Nodes {
    /// With the volume `disk`.
    pub fn start(size_bytes: usize) -> Self {
        Self::with(size_bytes, 64 << 20, Duration::from_secs(600))
    }

    pub fn with(size_bytes: usize, budget_bytes: usize, ping_interval: Duration) -> Self {
        let (rig, second) = (Rig::start(), Volumes::new(Arc::new(RealWorld::default())));
        let (wire, budget) = (
            Arc::new(Wire { first: Arc::downgrade(&rig.volumes), trap: Mutex::default() }),
            Arc::new(Budget::new(budget_bytes)),
        );
        let servers = [(1, &rig.volumes), (2, &second)].map(|(id, volumes)| {
            let node = Arc::new(Id(id));
            volumes.join(id << 8, wire.clone(), Arc::<Id>::downgrade(&node));
            Server::with_ping_interval(volumes.clone(), budget.clone(), node, ping_interval)
        });
        let nodes = Self { rig, budget, second, servers, wire };
        nodes.open("disk", size_bytes);
        nodes
    }

    /// One that exists is opened anew, as after a crash.
    pub fn open(&self, name: &str, size_bytes: usize) {
        self.second.announce(Description::clone(&self.rig.open(name, size_bytes as u64).description()));
    }

    pub fn change(&self, name: &str, change: impl FnOnce(&mut Description)) {
        self.rig.change(name, change);
        self.second.announce(Description::clone(&self.rig.volumes.by_name(name).unwrap().description()));
    }

    /// The second node's next call is held up on its way, until it is given to [`Self::deliver`].
    pub fn trap(&self) -> Receiver<Message> {
        let (trap, trapped) = channel();
        *self.wire.trap.lock() = Some(trap);
        trapped
    }

    pub fn deliver(&self, call: Message) {
        let first = self.rig.volumes.clone();
        run(&self.rig.core, async move || drop(first.handle(call).await));
    }

    pub fn target(&self, name: &str) -> String {
        target_name(&self.rig.volumes.by_name(name).unwrap().description())
    }

    /// To node 0 or 1.
    pub fn connect(&self, node: usize) -> Initiator {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, accepted) = (self.servers[node].clone(), listener.accept().unwrap().0);
        self.rig.core.spawn(move || server.serve_tcp(accepted));
        Initiator::new(stream)
    }

    /// A session with `disk`. `keys` are separated by spaces.
    pub fn session(&self, node: usize, initiator: &str, keys: &str) -> Initiator {
        let mut session = self.connect(node);
        session.log_in(&format!("InitiatorName={initiator} TargetName={} {keys}", self.target("disk"))).unwrap();
        session
    }
}
