//! The node's view of the pool: its disks, every extent, and the shards that it owns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use weft_coordinator::Coordinator;
use weft_coordinator::record::Record;
use weft_runtime::World;

use crate::catalogue::{Cluster, EXTENT_PREFIX, ExtentRecord, State, parse_extent_key};
use crate::joining::{DiskConfig, join};
use crate::label::{DiskLabel, LABEL_NAME};
use crate::pool::Pool;
use crate::{
    COPIES_MAX, Copies, DiskState, DiskStatus, Error, Extent, ExtentId, Owner, Room, Sequence, ShardId, repair,
};

/// How soon a vanished disk, or a host that others have filled, is noticed without a write failing.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    ReadWrite,
    /// Recovers in memory and changes nothing.
    ReadOnly,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Healthy devices.
    pub places: usize,
    pub extents: u64,
    /// With fewer copies than they would have if every disk were healthy.
    pub degraded_extents: u64,
    /// With no copy on a healthy disk.
    pub lost_extents: u64,
    /// How many more devices may fail before something is lost.
    pub failures_survived: usize,
    /// Since the node started.
    pub damaged_reads: u64,
    pub healed_reads: u64,
}

/// What extents need of the fabric.
pub(crate) struct Shared {
    pub world: Arc<dyn World>,
    pub coordinator: Arc<dyn Coordinator>,
    pub cluster: Cluster,
    pub pool: Pool,
    pub damaged_reads: AtomicU64,
    pub healed_reads: AtomicU64,
    is_writable: AtomicBool,
}

impl Shared {
    pub fn may_write(&self) -> bool {
        self.is_writable.load(Ordering::Acquire)
    }
}

pub struct Fabric {
    pub(crate) shared: Arc<Shared>,
    pub(crate) extents: RwLock<BTreeMap<ExtentId, Arc<Extent>>>,
    pub(crate) owners: Mutex<BTreeMap<ShardId, Weak<Owner>>>,
    /// The coordinator's revision as the disks' labels have it.
    labelled_revision: tokio::sync::Mutex<u64>,
}

impl Fabric {
    /// Labels blank disks, and refuses disks of another pool and a coordinator that is older than they are.
    pub async fn open(
        world: Arc<dyn World>,
        coordinator: Arc<dyn Coordinator>,
        disks: Vec<DiskConfig>,
        access: Access,
    ) -> Result<Arc<Self>, Error> {
        let (cluster, joined) = join(&*world, &*coordinator, disks, access).await?;
        let shared = Arc::new(Shared {
            world,
            coordinator,
            cluster,
            pool: Pool::new(joined.iter().map(|(member, _)| member.clone()).collect()),
            damaged_reads: AtomicU64::new(0),
            healed_reads: AtomicU64::new(0),
            is_writable: AtomicBool::new(access == Access::ReadWrite),
        });
        let mut extents = BTreeMap::new();
        for entry in shared.coordinator.list(EXTENT_PREFIX).await? {
            let (id, record) = (parse_extent_key(&entry.key)?, ExtentRecord::decode(&entry.value)?);
            extents.insert(id, Arc::new(Extent::new(shared.clone(), id, record, Some(entry.revision))));
        }
        for (member, names) in joined {
            member.take_stock(names, shared.world.monotonic(), |id| Some(extents.get(&id)?.status().file_bytes));
        }
        shared.pool.measure().await;
        let fabric = Arc::new(Self {
            shared,
            extents: RwLock::new(extents),
            owners: Mutex::default(),
            labelled_revision: tokio::sync::Mutex::new(0),
        });
        fabric.repeat(async |fabric| fabric.watch().await);
        fabric.repeat(async |fabric| repair::repair_all(fabric).await);
        Ok(fabric)
    }

    /// Ends all writing. The owners must have been closed.
    pub async fn close(&self) {
        self.update_labels().await;
        self.shared.is_writable.store(false, Ordering::Release);
    }

    pub fn cluster_id(&self) -> u64 {
        self.shared.cluster.id
    }

    pub fn is_read_only(&self) -> bool {
        !self.shared.may_write()
    }

    /// Those that the node was given, and those that it misses.
    pub fn disks(&self) -> Vec<DiskStatus> {
        let needed: BTreeSet<_> = self.all_extents().iter().flat_map(|extent| extent.record().replicas).collect();
        let members = self.shared.pool.members.iter().map(|member| (member, needed.contains(&member.record.id)));
        members
            .filter(|&(member, is_needed)| member.is_given || is_needed)
            .map(|(member, is_needed)| member.status(is_needed))
            .collect()
    }

    pub fn places(&self) -> usize {
        self.shared.pool.places()
    }

    pub fn room(&self, copies: Copies) -> Room {
        self.shared.pool.room(copies)
    }

    pub fn health(&self) -> Health {
        let pool = &self.shared.pool;
        pool.summarise();
        let places_if_healthy =
            pool.places() + self.disks().iter().filter(|disk| disk.state != DiskState::Healthy).count();
        let mut health = Health {
            places: pool.places(),
            damaged_reads: self.shared.damaged_reads.load(Ordering::Relaxed),
            healed_reads: self.shared.healed_reads.load(Ordering::Relaxed),
            ..Health::default()
        };
        let mut fewest_copies = pool.places().min(COPIES_MAX.into());
        for extent in self.all_extents() {
            if matches!(extent.state(), State::Open | State::Sealed { .. }) {
                let copies = extent.holders().len();
                let asked = self.owner(extent.id.shard).map_or(Copies::Auto, |owner| owner.copies());
                health.extents += 1;
                health.lost_extents += u64::from(copies == 0);
                health.degraded_extents += u64::from((1..asked.within(places_if_healthy)).contains(&copies));
                fewest_copies = fewest_copies.min(copies);
            }
        }
        Health { failures_survived: fewest_copies.saturating_sub(1), ..health }
    }

    pub(crate) fn owner(&self, shard: ShardId) -> Option<Arc<Owner>> {
        self.owners.lock().get(&shard)?.upgrade()
    }

    pub(crate) fn all_extents(&self) -> Vec<Arc<Extent>> {
        self.extents.read().values().cloned().collect()
    }

    /// In order of sequence.
    pub(crate) fn extents_of(&self, shard: ShardId) -> Vec<Arc<Extent>> {
        let id = |sequence| ExtentId { shard, sequence: Sequence(sequence) };
        self.extents.read().range(id(0)..=id(u64::MAX)).map(|(_, extent)| extent.clone()).collect()
    }

    /// Deletes the extent's doomed files, and forgets it if nothing is left. The caller holds [`Extent::changing`].
    pub(crate) async fn purge(&self, extent: &Extent) -> Result<(), Error> {
        extent.purge().await?;
        if extent.is_gone() {
            self.extents.write().remove(&extent.id);
        }
        Ok(())
    }

    /// Runs `job` in the background, with a pause before each run, until the fabric is closed or dropped.
    fn repeat(self: &Arc<Self>, job: impl AsyncFn(&Self) + 'static) {
        let (weak, world) = (Arc::downgrade(self), self.shared.world.clone());
        self.shared.world.spawn(Box::pin(async move {
            loop {
                world.sleep(WATCH_INTERVAL).await;
                let Some(fabric) = weak.upgrade().filter(|fabric| fabric.shared.may_write()) else { return };
                job(&fabric).await;
            }
        }));
    }

    async fn watch(&self) {
        for member in self.shared.pool.members.iter().filter(|member| member.is_healthy()) {
            // Writes to open files go on succeeding when their directory has been deleted.
            let looked = async {
                member.disk()?.open(LABEL_NAME).await?;
                member.release_recycled(self.shared.world.monotonic()).await
            };
            if let Err(error) = looked.await {
                member.blame(&error);
            }
        }
        self.update_labels().await;
        self.shared.pool.measure().await;
    }

    async fn update_labels(&self) {
        let mut labelled = self.labelled_revision.lock().await;
        let Ok(revision) = self.shared.coordinator.revision().await else { return };
        if !self.shared.may_write() || std::mem::replace(&mut *labelled, revision) == revision {
            return;
        }
        for member in self.shared.pool.members.iter().filter(|member| member.is_healthy()) {
            let label = DiskLabel { cluster: self.shared.cluster, disk: member.record.id, revision };
            if let Err(error) = async { label.update(member.disk()?).await }.await {
                member.blame(&error);
            }
        }
    }
}
