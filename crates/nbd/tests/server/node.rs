//! A server on a port of loopback and on a Unix socket, with the volume `disk`.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::spawn_local;
use weft_nbd::Server;
use weft_socket::Budget;
use weft_volume::Listing;

use crate::client::Client;
use crate::rig::{self, Rig};

pub const DISK_BYTES: u64 = 64 << 20;
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Less than the largest request.
const BUDGET_BYTES: usize = 12 << 20;

pub struct Node {
    pub rig: Rig,
    pub disk: Arc<Listing>,
    pub budget: Arc<Budget>,
    pub address: SocketAddr,
    pub directory: TempDir,
}

impl Node {
    pub fn start() -> Self {
        let (rig, budget, directory) = (Rig::start(), Arc::new(Budget::new(BUDGET_BYTES)), TempDir::new().unwrap());
        let (server, path) = (Server::new(rig.volumes.clone(), budget.clone()), directory.path().join("socket"));
        let address = rig::run(&rig.core, async move || {
            let (tcp, unix) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), UnixListener::bind(path).unwrap());
            let address = tcp.local_addr().unwrap();
            spawn_local(async move {
                loop {
                    tokio::select! {
                        Ok((it, _)) = tcp.accept() => spawn_local(server.clone().serve_tcp(it.into_std().unwrap())),
                        Ok((it, _)) = unix.accept() => spawn_local(server.clone().serve_unix(it.into_std().unwrap())),
                    };
                }
            });
            address
        });
        Self { disk: rig.open("disk", DISK_BYTES), rig, budget, address, directory }
    }

    /// A client that has only greeted.
    pub fn visitor(&self) -> Client {
        Client::greet(TcpStream::connect(self.address).unwrap().into())
    }

    pub fn local_visitor(&self) -> Client {
        Client::greet(UnixStream::connect(self.directory.path().join("socket")).unwrap().into())
    }

    /// A client of `disk`, with structured replies and the allocation context.
    pub fn client(&self) -> Client {
        self.visitor().structured("disk").go("disk")
    }

    pub fn uri(&self) -> String {
        format!("nbd://{}/disk", self.address)
    }

    pub fn local_uri(&self) -> String {
        format!("nbd+unix:///disk?socket={}/socket", self.directory.path().display())
    }
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        std::thread::sleep(Duration::from_millis(2));
    }
}
