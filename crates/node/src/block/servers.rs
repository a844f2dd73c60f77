//! Which server gets each connection, and ending them all.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::select;
use tokio::sync::watch;
use weft_socket::Budget;
use weft_volume::Listing;

use super::portals::NodePortals;
use crate::Catalogue;
use crate::limits::SHARE_TIMEOUT;
use crate::listen::Cores;

pub struct Servers {
    pub portals: Arc<NodePortals>,
    iscsi: Arc<weft_iscsi::Server>,
    nbd: Arc<weft_nbd::Server>,
    vhost: Arc<weft_vhost::Server>,
    /// Each connection holds a receiver.
    is_stopped: watch::Sender<bool>,
}

impl Servers {
    /// `memory_bytes` is for the buffers of all connections.
    pub fn new(catalogue: &Arc<Catalogue>, cores: &Cores, memory_bytes: u64) -> Arc<Self> {
        let budget = Arc::new(Budget::new(memory_bytes as usize));
        let vhost = weft_vhost::Server::new(catalogue.volumes.clone(), budget.clone(), cores.all());
        let portals = Arc::new(NodePortals::new(catalogue.fabric.node()));
        let iscsi = weft_iscsi::Server::new(catalogue.volumes.clone(), budget.clone(), portals.clone());
        let nbd = weft_nbd::Server::new(catalogue.volumes.clone(), budget);
        Arc::new(Self { portals, iscsi, nbd, vhost, is_stopped: watch::Sender::new(false) })
    }

    pub async fn nbd_tcp(self: Arc<Self>, stream: TcpStream) {
        self.until_stopped(self.nbd.clone().serve_tcp(stream)).await;
    }

    pub async fn nbd_unix(self: Arc<Self>, stream: UnixStream) {
        self.until_stopped(self.nbd.clone().serve_unix(stream)).await;
    }

    pub async fn iscsi(self: Arc<Self>, stream: TcpStream) {
        self.until_stopped(self.iscsi.clone().serve_tcp(stream)).await;
    }

    pub async fn vhost(self: Arc<Self>, stream: UnixStream, listing: Arc<Listing>) {
        self.until_stopped(self.vhost.clone().serve(stream, listing)).await;
    }

    /// Waits until the connections' requests have been dropped. Their clients send them again.
    pub async fn stop(&self) {
        self.is_stopped.send_replace(true);
        let _ = tokio::time::timeout(SHARE_TIMEOUT, self.is_stopped.closed()).await;
    }

    async fn until_stopped(&self, connection: impl Future) {
        let mut is_stopped = self.is_stopped.subscribe();
        select(pin!(is_stopped.wait_for(|&is_stopped| is_stopped)), pin!(connection)).await;
    }
}
