//! One node's part of the pool: its disks, its view of all others and of every extent, and the shards that it owns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use weft_coordinator::{Coordinator, Entry, Leases, Revision, Transaction};
use weft_runtime::{LocalBoxFuture, World};
use weft_transport::{Handler, Network, Service};

use crate::catalogue::Cluster;
use crate::heat::Heat;
use crate::joining::{DiskConfig, Joined, join};
use crate::limits::SCAN_STEP;
use crate::mirror::Mirror;
use crate::pool::Pool;
use crate::session::Session;
use crate::succession::Succession;
use crate::{Copies, DiskStatus, Error, Extent, ExtentId, NodeId, Owner, Room, ShardId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadWrite,
    /// Recovers in memory and changes nothing.
    ReadOnly,
}

#[derive(Clone)]
pub struct Options {
    pub access: Access,
    pub name: String,
    pub rack: Option<String>,
    /// `None` on a node that is in no cluster.
    pub peering: Option<Peering>,
    /// With fewer healthy nodes writes wait, unless a shard asks for fewer copies.
    pub min_copies: u8,
    /// How long a node may be down before its copies are made again.
    pub repair_after: Duration,
    pub scrub_interval: Duration,
}

#[derive(Clone)]
pub struct Peering {
    pub node: NodeId,
    /// The caller has bound it, which shows that no earlier process of this node is still there.
    pub address: SocketAddr,
    pub network: Arc<dyn Network>,
    pub leases: Arc<dyn Leases>,
}

impl Options {
    /// The defaults, for a node that is in no cluster.
    pub fn new(access: Access) -> Self {
        let (repair_after, scrub_interval) = (Duration::from_secs(60), Duration::from_secs(7 * 24 * 3600));
        Self { access, name: "local".into(), rack: None, peering: None, min_copies: 2, repair_after, scrub_interval }
    }
}

/// What extents need of the fabric.
pub(crate) struct Shared {
    pub world: Arc<dyn World>,
    pub coordinator: Arc<dyn Coordinator>,
    pub peering: Option<Peering>,
    pub cluster: Cluster,
    pub node: NodeId,
    pub mirror: Mirror,
    pub pool: Pool,
    pub session: Session,
    /// Held while a part of a sector is mended.
    pub mending: tokio::sync::Mutex<()>,
    /// Extents in which a read found no good copy, until they have been looked over.
    pub doubted: Mutex<BTreeSet<ExtentId>>,
    pub heat: Mutex<Heat>,
    pub damaged_reads: AtomicU64,
    pub healed_reads: AtomicU64,
    pub repaired_bytes: AtomicU64,
    /// Set by each read and append on this node's disks, and cleared by the background work that gives way to them.
    pub has_clients: AtomicBool,
    is_writable: AtomicBool,
}

impl Shared {
    pub fn may_write(&self) -> bool {
        self.is_writable.load(Ordering::Acquire)
    }

    pub fn note_client(&self) {
        if !self.has_clients.load(Ordering::Relaxed) {
            self.has_clients.store(true, Ordering::Relaxed);
        }
    }

    pub fn doubt(&self, extent: ExtentId) {
        self.doubted.lock().insert(extent);
    }
}

/// Between two runs of a background job.
pub(crate) struct Pause(pub LocalBoxFuture<'static, ()>);

pub struct Fabric {
    pub(crate) shared: Arc<Shared>,
    pub(crate) extents: RwLock<BTreeMap<ExtentId, Arc<Extent>>>,
    /// Those that are being created or are open.
    pub(crate) unsealed: Mutex<BTreeSet<ExtentId>>,
    pub(crate) owners: Mutex<BTreeMap<ShardId, Weak<Owner>>>,
    /// Disks that the node was given, and that could not join.
    pub(crate) strays: Mutex<Vec<DiskStatus>>,
    pub(crate) succession: Mutex<Succession>,
    pub(crate) live_bytes: AtomicU64,
    pub(crate) repaired_bytes_per_second: AtomicU64,
    halted: OnceLock<String>,
}

impl Fabric {
    /// Labels blank disks, and refuses disks of another pool and a coordinator that is older than they are. The
    /// background work runs on the calling core. In a cluster, the caller must also run [`Fabric::keep_alive`].
    pub async fn open(
        world: Arc<dyn World>,
        coordinator: Arc<dyn Coordinator>,
        disks: Vec<DiskConfig>,
        options: Options,
    ) -> Result<Arc<Self>, Error> {
        let Joined { cluster, node, arrivals } = join(&*world, &*coordinator, disks, &options).await?;
        let (mirror, session, mending, doubted, has_clients) = Default::default();
        let (damaged_reads, healed_reads, repaired_bytes) = Default::default();
        let shared = Arc::new(Shared {
            pool: Pool::new(world.clone(), node, &options),
            is_writable: AtomicBool::new(options.access == Access::ReadWrite),
            peering: options.peering,
            world,
            coordinator,
            cluster,
            node,
            mirror,
            session,
            mending,
            doubted,
            heat: Mutex::default(),
            damaged_reads,
            healed_reads,
            repaired_bytes,
            has_clients,
        });
        let (extents, unsealed, owners, strays, succession, halted) = Default::default();
        let (live_bytes, repaired_bytes_per_second) = Default::default();
        let fabric = Self {
            shared,
            extents,
            unsealed,
            owners,
            strays,
            succession,
            live_bytes,
            repaired_bytes_per_second,
            halted,
        };
        let fabric = Arc::new(fabric);
        fabric.load().await?;
        for (store, names) in arrivals.iter().filter_map(|arrival| arrival.store.as_ref()) {
            fabric.vet_replicas(store, names).await?;
        }
        fabric.attach(arrivals).await;
        if fabric.shared.may_write() {
            let this = Arc::downgrade(&fabric);
            if let Some(peering) = &fabric.shared.peering {
                peering.network.serve(Service::Fabric, this.clone() as Weak<dyn Handler>);
            }
            fabric.shared.world.spawn(Box::pin(async move { Self::follow(this).await.unwrap_or(()) }));
            fabric.start_upkeep();
            fabric.start_gossip();
            fabric.start_repair();
            fabric.start_scrub(options.scrub_interval);
        }
        Ok(fabric)
    }

    /// Ends all writing, and gives up the lease. The owners must have been closed.
    pub async fn close(&self) {
        let was_writable = self.shared.is_writable.swap(false, Ordering::AcqRel);
        self.end_session().await;
        for store in self.shared.pool.stores().iter().filter(|store| was_writable && store.is_healthy()) {
            let _ = store.note_coordinator(&self.shared).await;
        }
    }

    /// Why this node has stopped taking part, if it has. The process should end with that message.
    pub fn halted(&self) -> Option<&str> {
        self.halted.get().map(String::as_str)
    }

    pub(crate) fn halt(&self, error: &Error) {
        let _ = self.halted.set(error.to_string());
        self.shared.is_writable.store(false, Ordering::Release);
        self.shared.mirror.changed.notify_waiters();
    }

    pub fn cluster_id(&self) -> u64 {
        self.shared.cluster.id
    }

    pub fn node(&self) -> NodeId {
        self.shared.node
    }

    pub fn is_clustered(&self) -> bool {
        self.shared.peering.is_some()
    }

    pub fn is_read_only(&self) -> bool {
        !self.shared.may_write()
    }

    /// The nodes that take writes now, or the devices while only one node has disks.
    pub fn places(&self) -> usize {
        self.shared.pool.map().places
    }

    /// The devices that take writes now, on all nodes.
    pub fn devices(&self) -> usize {
        let map = self.shared.pool.map();
        map.sound().map(|member| (member.record.node, member.record.device)).collect::<BTreeSet<_>>().len()
    }

    pub fn room(&self, copies: Copies) -> Room {
        self.shared.pool.room(copies)
    }

    /// Tells the other nodes what this one's shards hold, with every copy.
    pub fn set_live_bytes(&self, bytes: u64) {
        self.live_bytes.store(bytes, Ordering::Relaxed);
    }

    /// The coordinator's keys under a prefix that is not the fabric's own, as this node last saw them.
    pub fn entries(&self, prefix: &str) -> Vec<Entry> {
        self.shared.mirror.list(prefix)
    }

    pub fn entry(&self, key: &str) -> Option<Entry> {
        self.shared.mirror.entry(key)
    }

    /// Commits what `build` makes of [`Fabric::entries`], which then show it. It runs again after a conflict or a
    /// timeout, so it must expect the keys that it changes, and see for itself whether its work is done.
    pub async fn change<E: From<Error>>(
        &self,
        build: impl FnMut() -> Result<Option<Transaction>, E>,
    ) -> Result<Option<Revision>, E> {
        self.shared.change(build).await
    }

    /// Waits until this node has seen every change that any node had made before this call.
    pub async fn catch_up(&self) -> Result<(), Error> {
        if self.is_clustered() { self.shared.catch_up().await } else { Ok(()) }
    }

    /// Ends at the first change after this call to a node, a disk, an owner or one of [`Fabric::entries`].
    pub fn changed(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(self.shared.mirror.changed.clone().notified_owned())
    }

    pub(crate) fn owner(&self, shard: ShardId) -> Option<Arc<Owner>> {
        self.owners.lock().get(&shard)?.upgrade()
    }

    pub(crate) fn extent(&self, id: ExtentId) -> Option<Arc<Extent>> {
        self.extents.read().get(&id).cloned()
    }

    /// In order of sequence.
    pub(crate) fn extents_of(&self, shard: ShardId) -> Vec<Arc<Extent>> {
        self.extents.read().range(shard.extents()).map(|(_, extent)| extent.clone()).collect()
    }

    /// Shows `visit` every extent, and lets other tasks run in between.
    pub(crate) async fn scan(&self, mut visit: impl FnMut(&Arc<Extent>)) {
        let mut from = Bound::Unbounded;
        loop {
            let step: Vec<_> =
                self.extents.read().range((from, Bound::Unbounded)).take(SCAN_STEP).map(|(_, it)| it.clone()).collect();
            step.iter().for_each(&mut visit);
            let Some(last) = step.get(SCAN_STEP - 1) else { return };
            from = Bound::Excluded(last.id);
            self.shared.world.yield_now().await;
        }
    }

    pub(crate) fn pause(&self, duration: Duration) -> Pause {
        Pause(self.shared.world.sleep(duration))
    }

    /// Runs `job` in the background, and waits for what it returns before the next run, until the fabric is closed.
    pub(crate) fn repeat(self: &Arc<Self>, mut job: impl AsyncFnMut(&Arc<Self>) -> Pause + 'static) {
        let this = Arc::downgrade(self);
        self.shared.world.spawn(Box::pin(async move {
            while let Some(fabric) = this.upgrade().filter(|fabric| fabric.shared.may_write()) {
                let Pause(pause) = job(&fabric).await;
                drop(fabric);
                pause.await;
            }
        }));
    }
}
