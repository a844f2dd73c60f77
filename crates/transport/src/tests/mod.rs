//! Real sockets on loopback. The tests live in the crate to share its limits and TLS settings.

mod calls;
mod key;
mod pressure;
mod strangers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use weft_runtime::Core;

use crate::{BODY_BYTES_MAX, ClusterKey, Error, Handler, Lane, Message, Network, Peers, Service};

const PATIENCE: Duration = Duration::from_secs(60);

fn run(test: impl Future<Output = ()>) {
    weft_runtime::block_on(async { tokio::time::timeout(PATIENCE, test).await }).unwrap().expect("the test hangs");
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

fn message(head: &'static str, body: impl Into<Bytes>) -> Message {
    Message { head: head.into(), body: vec![body.into()] }
}

/// Gives a request back. The head `wait` makes it wait for the gate first, and `flood` asks for too much.
struct Echo {
    gate: Semaphore,
    started: AtomicUsize,
    finished: AtomicUsize,
}

impl Handler for Echo {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            self.started.fetch_add(1, Ordering::SeqCst);
            if request.head == "wait" {
                let _ = self.gate.acquire().await;
            }
            self.finished.fetch_add(1, Ordering::SeqCst);
            if request.head == "flood" { message("", vec![0; BODY_BYTES_MAX + 1]) } else { request }
        })
    }
}

/// Serves [`Service::Fabric`] on a core of its own, and ends like a process when dropped.
struct Node {
    address: SocketAddr,
    peers: Arc<Peers>,
    echo: Arc<Echo>,
    accepted: Arc<AtomicUsize>,
    core: Core,
}

impl Node {
    fn start(key: &ClusterKey) -> Self {
        Self::start_on(key, std::net::TcpListener::bind("127.0.0.1:0").unwrap())
    }

    fn start_on(key: &ClusterKey, listener: std::net::TcpListener) -> Self {
        let node = Self {
            address: listener.local_addr().unwrap(),
            peers: Arc::new(Peers::new(key, None)),
            echo: Arc::new(Echo { gate: Semaphore::new(0), started: 0.into(), finished: 0.into() }),
            accepted: Arc::default(),
            core: Core::start("node".into()).unwrap(),
        };
        node.serve(Service::Fabric, &node.echo);
        let (peers, accepted) = (node.peers.clone(), node.accepted.clone());
        listener.set_nonblocking(true).unwrap();
        node.core.spawn(|| async move {
            let listener = TcpListener::from_std(listener).unwrap();
            loop {
                let (socket, peers) = (listener.accept().await.unwrap().0.into_std().unwrap(), peers.clone());
                accepted.fetch_add(1, Ordering::SeqCst);
                tokio::task::spawn_local(async move { peers.serve_connection(socket).await });
            }
        });
        node
    }

    fn serve(&self, service: Service, echo: &Arc<Echo>) {
        self.peers.serve(service, Arc::<Echo>::downgrade(echo));
    }

    fn call(&self, from: &Peers, request: Message) -> LocalBoxFuture<'static, Result<Message, Error>> {
        from.call(self.address, Service::Fabric, Lane::Bulk, request)
    }

    async fn ping(&self, from: &Peers) {
        assert_eq!(self.call(from, message("ping", "")).await.unwrap().head, "ping");
    }

    fn started(&self) -> usize {
        self.echo.started.load(Ordering::SeqCst)
    }

    /// The serving connections are the only other holders of its `Peers`, beside the listener.
    fn connections(&self) -> usize {
        Arc::strong_count(&self.peers) - 2
    }

    fn open_gate(&self) {
        self.echo.gate.close();
    }
}

fn pair() -> (Node, Peers) {
    let key = ClusterKey::generate();
    (Node::start(&key), Peers::new(&key, None))
}

#[track_caller]
fn unreachable(result: Result<Message, Error>) -> String {
    match result.map(drop) {
        Err(Error::Unreachable(text)) => text,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn refused(result: Result<Message, Error>) -> String {
    match result.map(drop) {
        Err(Error::Refused(text)) => text,
        other => panic!("{other:?}"),
    }
}
