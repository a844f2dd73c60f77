//! A running node, and what can be asked of it. Any thread may ask, and a request runs to its end once it is made.

use std::net::IpAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use ipnet::IpNet;
use weft_coordinator::Coordinator;
use weft_disk::IoMode;
use weft_fabric::{Access, Copies};
use weft_runtime::{Core, RealWorld};

use crate::catalogue::{Catalogue, Slot};
use crate::cluster::{Cluster, ClusterOptions, keep_alive};
use crate::limits::{Memory, SHARE_TIMEOUT, watch_memory};
use crate::listen::Cores;
use crate::mounting::reachable;
use crate::nfs::{Nfs, NfsSockets};
use crate::share::Stage;
use crate::status::{disk_infos, disk_warnings, health_warnings, is_nearly_full, protection, uneven_warning};
use crate::storage::Storage;
use crate::{DataDirectory, DiskOption, Error, NfsAccess, Port, ShareChange, ShareInfo, ShareName, Status};

pub struct Options {
    /// In addition to those that the node remembers.
    pub disks: Vec<DiskOption>,
    pub io_mode: IoMode,
    pub memory_bytes: u64,
    /// Loopback if empty.
    pub listen: Vec<IpAddr>,
    pub nfs_port: u16,
    pub portmap_port: Port,
    pub scrub_interval: Duration,
    pub cluster: Option<ClusterOptions>,
}

pub struct Node {
    cores: Vec<Core>,
    catalogue: Arc<Catalogue>,
    storage: Storage,
    nfs: Nfs,
    /// With the thread that renews its lease.
    cluster: Option<(Cluster, Core)>,
    memory_bytes: u64,
}

impl Node {
    /// Returns when clients are being served.
    pub async fn start(directory: DataDirectory, options: Options) -> Result<Arc<Self>, Error> {
        let memory = Memory::divide(options.memory_bytes)?;
        // First, so that a busy port changes nothing, and a client that comes early waits instead of being refused.
        let sockets = NfsSockets::bind(&options)?;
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
            disk_warnings(&disk_infos(&storage.pool)).for_each(|warning| tracing::warn!("{warning}"));
            tokio::task::spawn_local(watch_memory(Arc::downgrade(&storage.engine), memory_bytes));
            let catalogue = Catalogue::open(
                storage.world.clone(),
                storage.pool.fabric.clone(),
                storage.engine.clone(),
                memory.retries_bytes,
                memory.shares_opening(),
            )
            .await?;
            let nfs = Nfs::start(sockets, &catalogue, cluster.as_ref(), memory.nfs_bytes, &all).await?;
            Ok(Arc::new(Self { cores: all, catalogue, storage, nfs, cluster: cluster.zip(lease), memory_bytes }))
        });
        started.await
    }

    /// Answers the requests in progress, then leaves nothing for the next start to replay.
    pub async fn stop(self: &Arc<Self>) {
        self.run(async |node| {
            node.catalogue.hand_over_all().await;
            node.nfs.stop().await;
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

    pub async fn status(self: &Arc<Self>) -> Status {
        self.run(async |node| node.gather_status().await).await
    }

    pub async fn shares(self: &Arc<Self>) -> Vec<ShareInfo> {
        self.run(async |node| node.share_infos().await).await
    }

    pub async fn share(self: &Arc<Self>, name: ShareName) -> Result<ShareInfo, Error> {
        self.run(async move |node| node.named_info(&name).await).await
    }

    pub async fn create_share(self: &Arc<Self>, name: ShareName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.create(name.clone(), change).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn set_share(self: &Arc<Self>, name: ShareName, change: ShareChange) -> Result<ShareInfo, Error> {
        self.run(async move |node| {
            node.catalogue.set(&name, change).await?;
            node.named_info(&name).await
        })
        .await
    }

    pub async fn delete_share(self: &Arc<Self>, name: ShareName) -> Result<(), Error> {
        self.run(async move |node| node.catalogue.delete(&name).await).await
    }

    fn run<T: Send + 'static, W: AsyncFnOnce(&Self) -> T + Send + 'static>(
        self: &Arc<Self>,
        work: W,
    ) -> BoxFuture<'static, T> {
        let node = self.clone();
        Box::pin(self.cores[0].run(move || async move { work(&node).await }))
    }

    async fn named_info(&self, name: &ShareName) -> Result<ShareInfo, Error> {
        Ok(self.share_info(self.catalogue.find(name)?, &reachable(&self.nfs.service)).await)
    }

    async fn share_infos(&self) -> Vec<ShareInfo> {
        let reachable = reachable(&self.nfs.service);
        join_all(self.catalogue.list().into_iter().map(|slot| self.share_info(slot, &reachable))).await
    }

    async fn share_info(&self, Slot { record, setback, .. }: Slot, reachable: &[IpNet]) -> ShareInfo {
        let usage = match (setback, self.catalogue.shares.by_id(record.id)) {
            (Some(setback), _) => Err(setback),
            (None, None) if record.stage == Stage::Deleting => Err("it is being deleted".into()),
            (None, None) => Err("it is being opened".into()),
            (None, Some(share)) => match tokio::time::timeout(SHARE_TIMEOUT, share.fs.statfs()).await {
                Ok(usage) => usage.map_err(|error| error.to_string()),
                Err(_) => Err("its disks do not answer".into()),
            },
        };
        ShareInfo {
            id: format!("{:016x}", record.id),
            copies: if let Copies::Exactly(count) = record.copies { Some(count) } else { None },
            copies_now: record.copies.within(self.storage.pool.fabric.places()),
            used_bytes: usage.as_ref().ok().map(|usage| usage.used_bytes),
            free_bytes: usage.as_ref().ok().map(|usage| usage.free_bytes),
            files: usage.as_ref().ok().map(|usage| usage.files),
            problem: usage.err(),
            nfs: NfsAccess::new(&record.name, &record.settings, reachable, self.nfs.service.port.unwrap_or_default()),
            name: record.name,
            settings: record.settings,
        }
    }

    async fn gather_status(&self) -> Status {
        let Storage { world, pool, engine, directory, .. } = &self.storage;
        let (shares, disks, mut health, space) =
            (self.share_infos().await, disk_infos(pool), pool.fabric.health().await, engine.space());
        let mut warnings: Vec<_> = disk_warnings(&disks).chain(health_warnings(&health)).collect();
        let mut is_coordinator_exposed = false;
        if let Some(embedded) = &pool.embedded {
            let coordinator = embedded.condition().await;
            is_coordinator_exposed = coordinator.devices <= health.failures_survived;
            health.failures_survived = health.failures_survived.min(coordinator.devices.saturating_sub(1));
            warnings.extend(coordinator.warnings);
        }
        if is_nearly_full(space) {
            warnings.push("the pool is more than 90% full; delete files, or add a disk with --disk".into());
        } else {
            let mut served = self.catalogue.shares.list();
            served.retain(|share| is_nearly_full(share.fs.shard().space()));
            warnings.extend(served.iter().map(|share| uneven_warning(&share.name, &disks)));
        }
        let unserved =
            |share: &ShareInfo| Some(format!("share {} is not served: {}", share.name, share.problem.as_ref()?));
        warnings.extend(shares.iter().filter_map(unserved));
        Status {
            healthy: warnings.is_empty(),
            protection: protection(&health, &disks, is_coordinator_exposed),
            failures_survived: health.failures_survived,
            warnings,
            version: env!("CARGO_PKG_VERSION").into(),
            cluster: format!("{:016x}", pool.fabric.cluster_id()),
            data_directory: directory.path().to_owned(),
            pid: std::process::id(),
            uptime_seconds: world.monotonic().as_secs(),
            cores: self.cores.len(),
            memory_bytes: self.memory_bytes,
            total_bytes: space.total_bytes,
            used_bytes: space.used_bytes,
            extents: health.extents,
            degraded_extents: health.degraded_extents,
            lost_extents: health.lost_extents,
            damaged_reads: health.damaged_reads,
            healed_reads: health.healed_reads,
            disks,
            shares,
            nfs: self.nfs.service.clone(),
            portmap: self.nfs.portmap.clone(),
            peers: self.cluster.as_ref().map(|(cluster, _)| cluster.service.clone()),
        }
    }
}
