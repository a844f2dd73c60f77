//! What a node needs to be part of a cluster: etcd, the cluster's key, and a port for its peers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpListener;
use weft_coordinator::{Coordinator, Embedded, Transaction};
use weft_etcd::{ConnectError, Etcd};
use weft_fabric::{Access, Fabric, NodeId, Peering};
use weft_runtime::{Core, World};
use weft_transport::{ClusterKey, Peers};

use crate::limits::ETCD_RETRY_PAUSE;
use crate::listen::{Cores, Sockets};
use crate::membership::Membership;
use crate::mounting::reachable;
use crate::{Error, Service};

/// Holds the key's fingerprint, so that a node with another key is refused before it joins.
pub(crate) const KEY_KEY: &str = "cluster-key";

/// How to reach a cluster.
#[derive(Clone)]
pub struct ClusterAccess {
    pub etcd: weft_etcd::Options,
    pub key_file: PathBuf,
}

#[derive(Clone)]
pub struct ClusterOptions {
    pub access: ClusterAccess,
    /// By default, the one that clients are served on.
    pub peer_ip: Option<IpAddr>,
    pub peer_port: u16,
    /// By default, the peer address.
    pub name: Option<String>,
    pub rack: Option<String>,
    pub min_copies: u8,
    pub repair_after: Duration,
}

/// A node's connections, made before its disks are opened.
pub struct Cluster {
    pub etcd: Arc<Etcd>,
    pub peers: Arc<Peers>,
    pub service: Service,
    pub node: NodeId,
    pub options: ClusterOptions,
    address: SocketAddr,
}

impl ClusterAccess {
    /// With `is_patient` it waits for an etcd that is not up yet, as after a power cut.
    pub(crate) async fn connect(&self, is_patient: bool) -> Result<(Arc<Etcd>, ClusterKey), Error> {
        let key = ClusterKey::read(&self.key_file).map_err(|error| Error::Invalid(error.to_string()))?;
        let mut has_warned = false;
        let etcd = loop {
            match Etcd::connect(self.etcd.clone()).await {
                Err(error @ ConnectError::Unreachable(_)) if is_patient => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error}; waiting for it");
                    }
                    tokio::time::sleep(ETCD_RETRY_PAUSE).await;
                }
                connected => break connected.map_err(|error| Error::Invalid(error.to_string()))?,
            }
        };
        let own = key.fingerprint();
        loop {
            match etcd.get(KEY_KEY).await?.map(|entry| String::from_utf8_lossy(&entry.value).into_owned()) {
                Some(stored) if stored == own => return Ok((Arc::new(etcd), key)),
                Some(stored) => {
                    return Err(Error::Invalid(format!(
                        "the cluster key in {:?} ({own}) is not this cluster's ({stored}); \
                         give --cluster-key a copy of the file that the other nodes use",
                        self.key_file
                    )));
                }
                None => match etcd
                    .commit(Transaction::default().expect(KEY_KEY, None).put(KEY_KEY, own.clone().into()))
                    .await
                {
                    Ok(_) | Err(weft_coordinator::Error::Conflict) => {}
                    Err(error) => return Err(error.into()),
                },
            }
        }
    }
}

impl Cluster {
    /// The listener runs on the calling core, for as long as that does.
    pub(crate) async fn join(
        options: ClusterOptions,
        world: &dyn World,
        data: &Path,
        clients: &Service,
        cores: Cores,
    ) -> Result<Self, Error> {
        let membership = Membership::load(data)?;
        if membership.is_none() && Embedded::exists(data) {
            let remedy = "run weft cluster migrate to make it a cluster's first node, or give a new --data";
            return Err(Error::Invalid(format!("{data:?} holds a single node's pool; {remedy}")));
        }
        let ip = options.peer_ip.map_or_else(|| default_peer_ip(clients), Ok)?;
        if ip.is_unspecified() {
            return Err(Error::Invalid(format!("other nodes cannot call {ip}; give --peer-listen one address")));
        }
        let mut sockets = Sockets::bind(&[ip], options.peer_port, false, "--peer-port")?;
        let (etcd, key) = options.access.connect(membership.is_some()).await?;
        let node = membership.as_ref().map_or_else(|| NodeId(world.random()), |membership| membership.node);
        let (peers, service) = (Arc::new(Peers::new(&key, Some(ip))), sockets.service());
        let listener = TcpListener::from_std(sockets.tcp.remove(0)).map_err(Error::cannot("listen for peers"))?;
        let served = peers.clone();
        tokio::task::spawn_local(cores.spread(listener, move |stream| {
            let peers = served.clone();
            async move { peers.serve_connection(stream).await }
        }));
        Ok(Self { etcd, peers, service, node, options, address: SocketAddr::new(ip.to_canonical(), sockets.port) })
    }

    pub(crate) fn fabric_options(&self, access: Access) -> weft_fabric::Options {
        let ClusterOptions { name, rack, min_copies, repair_after, .. } = self.options.clone();
        let (node, address) = (self.node, self.address);
        let peering = Some(Peering { node, address, network: self.peers.clone(), leases: self.etcd.clone() });
        let usual = if address.port() == weft_transport::PORT { address.ip().to_string() } else { address.to_string() };
        let name = name.unwrap_or(usual);
        weft_fabric::Options { name, rack, peering, min_copies, repair_after, ..weft_fabric::Options::new(access) }
    }
}

/// Renews the lease on a thread of its own, for as long as every core makes progress and the handle is kept.
pub(crate) fn keep_alive(fabric: &Arc<Fabric>, cores: &[Core]) -> Result<Core, Error> {
    let (fabric, cores) = (Arc::downgrade(fabric), cores.to_vec());
    let thread = Core::start("lease".into()).map_err(Error::cannot("start a thread"))?;
    thread.spawn(move || {
        Fabric::keep_alive(fabric, async move || drop(join_all(cores.iter().map(|core| core.run(async || ()))).await))
    });
    Ok(thread)
}

fn default_peer_ip(clients: &Service) -> Result<IpAddr, Error> {
    let mut addresses: Vec<_> = reachable(clients).iter().map(|network| network.addr()).collect();
    if addresses.iter().any(|address| !address.is_loopback()) {
        addresses.retain(|address| !address.is_loopback());
    }
    if addresses.iter().any(IpAddr::is_ipv4) {
        addresses.retain(IpAddr::is_ipv4);
    }
    match addresses[..] {
        [first, _, ..] if clients.addresses.iter().any(IpAddr::is_unspecified) => Err(Error::Invalid(format!(
            "this machine has several addresses; say which one other nodes reach it at, like --peer-listen {first}"
        ))),
        [first, ..] => Ok(first),
        [] => Ok(Ipv4Addr::LOCALHOST.into()),
    }
}
