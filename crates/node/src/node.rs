//! A running node. Any thread may ask something of it, and a request runs to its end once it is made.

use std::net::IpAddr;
use std::num::NonZero;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use weft_coordinator::Coordinator;
use weft_disk::IoMode;
use weft_fabric::{Access, Fabric};
use weft_runtime::{Core, RealWorld};
use weft_transport::{Handler, Network, Service};

use crate::affected::Searches;
use crate::block::{Block, BlockSockets};
use crate::cluster::{Cluster, ClusterOptions, keep_alive};
use crate::findings::disk_warnings;
use crate::floating::{Floating, Listeners};
use crate::inventory::disk_infos;
use crate::limits::{DISK_LIST_INTERVAL, Memory, POLL_INTERVAL, SEARCH_REST_FACTOR, watch_memory};
use crate::listen::Cores;
use crate::nfs::{Nfs, NfsSockets};
use crate::storage::Storage;
use crate::{Catalogue, DataDirectory, DiskOption, Error, Port};

pub struct Options {
    /// In addition to those that the node remembers.
    pub disks: Vec<DiskOption>,
    pub io_mode: IoMode,
    pub memory_bytes: u64,
    /// Loopback if empty.
    pub listen: Vec<IpAddr>,
    pub nfs_port: u16,
    pub portmap_port: Port,
    /// `None` is the usual port, if it can be had.
    pub nbd_port: Option<Port>,
    pub iscsi_port: Option<Port>,
    pub scrub_interval: Duration,
    pub cluster: Option<ClusterOptions>,
}

pub struct Node {
    pub(crate) cores: Vec<Core>,
    pub(crate) catalogue: Arc<Catalogue>,
    pub(crate) storage: Storage,
    pub(crate) nfs: Nfs,
    pub(crate) block: Arc<Block>,
    pub(crate) floating: Arc<Floating>,
    /// With the thread that renews its lease.
    pub(crate) cluster: Option<(Cluster, Core)>,
    pub(crate) memory_bytes: u64,
    pub(crate) searches: Searches,
}

impl Node {
    /// Returns when clients are being served.
    pub async fn start(directory: DataDirectory, options: Options) -> Result<Arc<Self>, Error> {
        let memory = Memory::divide(options.memory_bytes)?;
        // First, so that a busy port changes nothing, and a client that comes early waits instead of being refused.
        let (sockets, block_sockets) = (NfsSockets::bind(&options)?, BlockSockets::bind(&options)?);
        let count = thread::available_parallelism().map_or(1, NonZero::get);
        let cores = (0..count).map(|index| Core::start(format!("core-{index}"))).collect::<Result<Vec<_>, _>>();
        let cores = cores.map_err(Error::cannot("start a thread"))?;
        let (Options { disks, io_mode, memory_bytes, scrub_interval, cluster, .. }, all) = (options, cores.clone());
        let started = cores[0].run(move || async move {
            let (world, clients) = (Arc::new(RealWorld::default()), sockets.service());
            let cluster = match cluster {
                Some(cluster) => {
                    Some(Cluster::join(cluster, &*world, directory.path(), &clients, Cores::new(&all)).await?)
                }
                None => None,
            };
            let access = Access::ReadWrite;
            let options = cluster.as_ref().map_or(weft_fabric::Options::new(access), |it| it.fabric_options(access));
            let options = weft_fabric::Options { scrub_interval, ..options };
            let etcd = cluster.as_ref().map(|cluster| cluster.etcd.clone() as Arc<dyn Coordinator>);
            let storage = Storage::open(world, directory, &disks, io_mode, memory, options, etcd).await?;
            let lease = cluster.as_ref().map(|_| keep_alive(&storage.pool.fabric, &all)).transpose()?;
            let mut own = disk_infos(&storage.pool);
            own.retain(|disk| disk.node_id == storage.pool.fabric.node().to_string());
            disk_warnings(&own, false).for_each(|warning| tracing::warn!("{warning}"));
            tokio::task::spawn_local(watch_memory(Arc::downgrade(&storage.engine), memory_bytes));
            let catalogue = Catalogue::open(
                storage.world.clone(),
                storage.pool.fabric.clone(),
                storage.engine.clone(),
                memory.retries_bytes,
                memory.shares_opening(),
            )
            .await?;
            let (peers, cores) = (cluster.as_ref().map(|cluster| cluster.peers.clone()), Cores::new(&all));
            peers.iter().for_each(|peers| catalogue.join(peers.clone()));
            let nfs = Nfs::start(sockets, &catalogue, cluster.as_ref(), memory.nfs_bytes, cores.clone()).await?;
            let (data, connections) = (storage.directory.path(), nfs.listeners.connections.clone());
            let block = Block::start(block_sockets, &catalogue, data, connections, memory.block_bytes, cores)?;
            let listeners = Listeners { nfs: nfs.listeners.clone(), block: block.listeners.clone() };
            let floating = Floating::start(storage.pool.fabric.clone(), peers, listeners).await;
            let (cluster, searches) = (cluster.zip(lease), Searches::default());
            let node = Arc::new(Self {
                cores: all,
                catalogue,
                storage,
                nfs,
                block,
                floating,
                cluster,
                memory_bytes,
                searches,
            });
            if let Some((cluster, _)) = &node.cluster {
                cluster.peers.serve(Service::Admin, Arc::downgrade(&node) as Weak<dyn Handler>);
                node.catalogue.serve_parts(&node);
                node.block.follow_peers(&node);
            }
            tokio::task::spawn_local(forget_disks(Arc::downgrade(&node)));
            Ok(node)
        });
        started.await
    }

    /// Answers the requests in progress, then leaves nothing for the next start to replay.
    pub async fn stop(self: &Arc<Self>) {
        self.run(async |node| {
            node.floating.hand_over_all().await;
            node.catalogue.hand_over_all().await;
            node.block.stop().await;
            node.nfs.stop().await;
            node.floating.stop().await;
            node.catalogue.stop().await;
        })
        .await;
    }

    /// Ends if the node can no longer take part in its cluster, with the reason.
    pub async fn halted(&self) -> Error {
        let fabric = &self.storage.pool.fabric;
        loop {
            let changed = fabric.changed();
            if let Some(reason) = fabric.halted() {
                return Error::Failed(reason.into());
            }
            changed.await;
        }
    }

    pub(crate) fn fabric(&self) -> &Fabric {
        &self.storage.pool.fabric
    }

    pub(crate) fn run<T: Send + 'static, W: AsyncFnOnce(&Self) -> T + Send + 'static>(
        self: &Arc<Self>,
        work: W,
    ) -> BoxFuture<'static, T> {
        let node = self.clone();
        Box::pin(self.cores[0].run(move || async move { work(&node).await }))
    }
}

/// Has the node forget its disks when any node removes them, or they are gone and no data needs them.
async fn forget_disks(node: Weak<Node>) {
    while let Some(node) = node.upgrade().filter(|node| !node.fabric().is_read_only()) {
        let (pool, started) = (&node.storage.pool, Instant::now());
        if let Err(error) = pool.remove_lost().await.and(pool.forget_removed().await) {
            tracing::debug!("cannot update the list of disks: {error}");
        }
        drop(node);
        tokio::time::sleep(DISK_LIST_INTERVAL.max(SEARCH_REST_FACTOR * started.elapsed())).await;
    }
}

/// Waits until `holds`, but no longer than `patience`.
pub(crate) async fn poll(patience: Duration, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !holds() && Instant::now() < deadline {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
