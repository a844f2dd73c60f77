//! A node for tests: one core, one disk and two shares.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use weft_coordinator::Embedded;
use weft_disk::{Directory, IoMode};
use weft_fabric::{Access, Class, DiskConfig, Fabric};
use weft_fs::{Fs, Settings, Share, Shares};
use weft_nfs::{Limits, Port, Server};
use weft_runtime::RealWorld;
use weft_shard::{Config, Copies, Engine, ShardId};

use crate::client::Client;

/// For anything that should happen at once, on a machine that is busy with other things.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Node {
    pub server: Arc<Server>,
    pub shares: Arc<Shares>,
    pub nfs: SocketAddr,
    pub portmap: SocketAddr,
    core: Core,
    directory: TempDir,
}

/// Dropping it drops every task where it stands, as a crash would.
struct Core(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for Core {
    fn drop(&mut self) {
        let (end, thread) = self.0.take().unwrap();
        drop(end);
        assert!(thread.join().is_ok() || thread::panicking());
    }
}

/// The least memory that a server takes.
pub fn limits() -> Limits {
    Limits::for_memory(0)
}

pub fn open_settings() -> Settings {
    Settings { root_squash: false, reserved_port: false, ..Settings::default() }
}

impl Node {
    pub fn start() -> Self {
        Self::with(limits())
    }

    pub fn with(limits: Limits) -> Self {
        Self::on(Ipv4Addr::LOCALHOST.into(), limits)
    }

    pub fn on(ip: IpAddr, limits: Limits) -> Self {
        Self::open(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), ip, limits)
    }

    pub fn crash_and_restart(self) -> Self {
        let Self { server, shares, core, directory, nfs, .. } = self;
        drop((core, server, shares));
        Self::open(directory, nfs.ip(), limits())
    }

    fn open(directory: TempDir, ip: IpAddr, limits: Limits) -> Self {
        let shares = Arc::new(Shares::default());
        let server = Server::new(shares.clone(), limits, 1);
        let (nfs_sockets, portmap_sockets) = (bind(ip), bind(ip));
        let [nfs, portmap] = [&nfs_sockets, &portmap_sockets].map(|(listener, _)| listener.local_addr().unwrap());
        let ((ready, started), (end, ended)) = (mpsc::channel(), oneshot::channel());
        let moved = (directory.path().to_owned(), shares.clone(), server.clone());
        let thread = thread::spawn(move || {
            let (path, shares, server) = moved;
            let run = async {
                let _engine = open_shares(path, &shares).await;
                listen(&server, nfs_sockets, Port::Nfs);
                listen(&server, portmap_sockets, Port::Portmap { nfs });
                ready.send(()).unwrap();
                let _ = ended.await;
            };
            weft_runtime::block_on(run).unwrap();
        });
        started.recv().unwrap();
        Self { server, shares, nfs, portmap, core: Core(Some((end, thread))), directory }
    }

    pub fn share(&self, name: &str) -> Arc<Share> {
        self.shares.by_name(name).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::connect(self.nfs)
    }
}

async fn open_shares(path: PathBuf, shares: &Shares) -> Arc<Engine> {
    let (world, coordinator) = (Arc::new(RealWorld::default()), Arc::new(Embedded::open(&path).unwrap()));
    let disk = Arc::new(Directory::open(&path, IoMode::Ring).unwrap());
    let disks = vec![DiskConfig { disk, class: Class::Fast, size_bytes: Some(512 << 20) }];
    let fabric =
        Fabric::open(world.clone(), coordinator, disks, weft_fabric::Options::new(Access::ReadWrite)).await.unwrap();
    let engine = Engine::start(world, fabric, Config::for_memory(64 << 20));
    for (id, name) in [(1, "default"), (2, "other")] {
        let fs = Fs::open(engine.create(ShardId(id), Copies::Auto).await.unwrap()).await.unwrap();
        shares.insert(Arc::new(Share::new(id, name.into(), open_settings(), fs)));
    }
    engine
}

/// A port that is free for both TCP and UDP.
fn bind(ip: IpAddr) -> (TcpListener, UdpSocket) {
    let attempt = |_| {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        rustix::net::listen(&listener, 1024).unwrap();
        UdpSocket::bind(listener.local_addr().unwrap()).ok().map(|socket| (listener, socket))
    };
    (0..100).find_map(attempt).unwrap()
}

fn listen(server: &Arc<Server>, (listener, socket): (TcpListener, UdpSocket), port: Port) {
    listener.set_nonblocking(true).unwrap();
    let (listener, for_udp, server) =
        (tokio::net::TcpListener::from_std(listener).unwrap(), server.clone(), server.clone());
    spawn_local(async move { for_udp.serve_datagrams(socket, port).await.unwrap() });
    spawn_local(async move {
        loop {
            let (server, stream) = (server.clone(), listener.accept().await.unwrap().0.into_std().unwrap());
            spawn_local(async move { server.serve_connection(stream, port).await });
        }
    });
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition did not come true");
        thread::sleep(Duration::from_millis(2));
    }
}
