//! Prints the CPU time that a call costs both ends together, each on a thread of its own, over loopback.
//!
//! `taskset -c 0 cargo run --release -p weft-transport --example cost`

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join_all};
use rustix::time::{ClockId, clock_gettime};
use weft_runtime::Core;
use weft_transport::{ClusterKey, Handler, Lane, Message, Network, Peers, Service};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The body's size, the calls in flight, and the calls in all.
const CASES: [(usize, u32, u32); 5] =
    [(0, 1, 40_000), (4 << 10, 1, 40_000), (4 << 10, 32, 160_000), (1 << 20, 1, 2000), (1 << 20, 8, 2000)];

struct Acknowledge;

impl Handler for Acknowledge {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async { Message { head: request.head, body: Vec::new() } })
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("CPU time is not negative")
}

fn main() -> std::io::Result<()> {
    let key = ClusterKey::generate();
    let (caller, callee) = (Peers::new(&key, None), Peers::new(&key, None));
    let handler: Arc<dyn Handler> = Arc::new(Acknowledge);
    callee.serve(Service::Fabric, Arc::downgrade(&handler));
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let (address, core) = (listener.local_addr()?, Core::start("callee".into())?);
    core.spawn(|| async move { callee.serve_connection(listener.accept().expect("the caller connects").0).await });

    weft_runtime::block_on(async {
        for (body_bytes, in_flight, calls) in CASES {
            let request = Message { head: Bytes::from_static(&[1; 64]), body: vec![vec![2; body_bytes].into()] };
            let start = cpu_time();
            join_all((0..in_flight).map(async |_| {
                for _ in 0..calls / in_flight {
                    caller.call(address, Service::Fabric, Lane::Bulk, request.clone()).await.expect("it is served");
                }
            }))
            .await;
            println!("{body_bytes:>7} bytes, {in_flight:>2} in flight: {:.1?} per call", (cpu_time() - start) / calls);
        }
    })
}
