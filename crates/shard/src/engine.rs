//! A node's shards, and the background work that they share.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join_all, select};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use weft_fabric::{Copies, Fabric, ShardId};
use weft_runtime::World;

use crate::cleaner::{self, Cleaner};
use crate::janitor::{self, Janitor};
use crate::read_ahead::Trails;
use crate::resources::{Resources, Rounds};
use crate::{Config, Error, Shard, Space, Statistics};

pub struct Engine {
    pub(crate) resources: Arc<Resources>,
    shards: Mutex<BTreeMap<ShardId, Arc<Shard>>>,
    /// Of the readers of other nodes' shards.
    pub(crate) guest_trails: Mutex<Trails>,
    instances: AtomicU32,
    is_stopped: AtomicBool,
}

impl Engine {
    /// The background work runs on the calling core.
    pub fn start(world: Arc<dyn World>, fabric: Arc<Fabric>, config: Config) -> Arc<Self> {
        let resources = Arc::new(Resources::new(world, fabric, config));
        let engine = Arc::new(Self {
            resources,
            shards: Mutex::default(),
            guest_trails: Mutex::default(),
            instances: AtomicU32::new(0),
            is_stopped: AtomicBool::new(false),
        });
        if !engine.resources.fabric.is_read_only() {
            let (mut janitor, mut cleaner) = (Janitor::default(), Cleaner::default());
            engine.repeat(
                janitor::TICK,
                |resources| &resources.janitor_needed,
                async move |engine| {
                    janitor.pass(engine);
                    false
                },
            );
            engine.repeat(
                cleaner::TICK,
                |resources| &resources.cleaner_needed,
                async move |engine| cleaner.pass(engine).await,
            );
        }
        engine
    }

    /// Opens the shard, which is made first if it does not exist.
    pub async fn create(self: &Arc<Self>, id: ShardId, copies: Copies) -> Result<Arc<Shard>, Error> {
        self.resources.fabric.create_shard(id).await?;
        self.open(id, copies).await
    }

    /// Starts a new epoch, recovers and replays. If the shard is open already, that opening is closed. Calls for one
    /// shard, of this and of [`Engine::delete`], must not overlap.
    pub async fn open(self: &Arc<Self>, id: ShardId, copies: Copies) -> Result<Arc<Shard>, Error> {
        let engine = self.clone();
        detached(&*self.resources.world, async move {
            engine.abandon(id);
            let instance = engine.instances.fetch_add(1, Ordering::Relaxed);
            let shard = Shard::open(engine.resources.clone(), id, copies, instance).await?;
            engine.shards.lock().insert(id, shard.clone());
            Ok(shard)
        })
        .await
    }

    /// Deletes all that the shard stores. After a crash or an error, calling it again finishes the job.
    pub async fn delete(self: &Arc<Self>, id: ShardId) -> Result<(), Error> {
        let engine = self.clone();
        detached(&*self.resources.world, async move {
            engine.abandon(id);
            Ok(engine.resources.fabric.delete_shard(id).await?)
        })
        .await
    }

    /// Closes the shard so that the next owner has nothing to recover. It serves until the last moment.
    pub async fn close(&self, id: ShardId) {
        let Some(shard) = self.shards.lock().get(&id).cloned() else { return };
        let (merging, early) = (shard.clone(), shard.clone());
        let _ = shard.unless_stuck(detached(shard.world(), async move { merging.shorten_opening().await })).await;
        // For what came meanwhile, so that little is left for when clients wait.
        let _ = shard.unless_stuck(detached(shard.world(), async move { early.checkpoint().await })).await;
        close(&shard).await;
        self.abandon(id);
    }

    /// Checkpoints and seals every shard, and closes the fabric. What fails here is recovered at the next start.
    pub async fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        let shards = std::mem::take(&mut *self.shards.lock());

        join_all(shards.values().map(close)).await;
        self.resources.rounds.send_replace(Rounds { begun: 0, ended: u64::MAX, was_fruitless: true, was_stuck: true });
        self.resources.fabric.close().await;
    }

    /// In bytes on disks, so with every copy.
    pub fn space(&self) -> Space {
        self.resources.budget(self.resources.fabric.room(Copies::Exactly(1))).space()
    }

    /// To be called a few times a second with how far the process is over its memory limit, or under it if negative.
    /// The caches give way for whatever nobody counts, such as memory that the allocator cannot reuse.
    pub fn yield_memory(&self, excess_bytes: i64) {
        let (resources, cache_bytes) = (&self.resources, self.resources.config.cache_bytes());
        // A part at a time, since freed memory takes a second to leave the process.
        let withheld_bytes = resources
            .withheld_bytes
            .load(Ordering::Relaxed)
            .saturating_add_signed(excess_bytes / 4)
            .min(cache_bytes * 3 / 4);
        if resources.withheld_bytes.swap(withheld_bytes, Ordering::Relaxed) != withheld_bytes {
            resources.pages.resize(cache_bytes - withheld_bytes);
            resources.trim_cache();
        }
    }

    pub fn statistics(&self) -> Statistics {
        *self.resources.statistics.lock()
    }

    pub(crate) fn shards(&self) -> Vec<Arc<Shard>> {
        self.shards.lock().values().cloned().collect()
    }

    /// Ends all work on the shard as a crash would, if it is open.
    pub fn abandon(&self, id: ShardId) {
        let open = self.shards.lock().remove(&id);
        if let Some(shard) = open {
            shard.abandon();
        }
    }

    /// Runs `pass` at each `tick`, when `needed` is notified, and again when it returns true.
    fn repeat(
        self: &Arc<Self>,
        tick: Duration,
        needed: fn(&Resources) -> &Notify,
        mut pass: impl AsyncFnMut(&Self) -> bool + 'static,
    ) {
        let (engine, resources): (Weak<Self>, _) = (Arc::downgrade(self), Arc::downgrade(&self.resources));
        let world = self.resources.world.clone();
        self.resources.world.spawn(Box::pin(async move {
            while let Some(engine) = engine.upgrade().filter(|engine| !engine.is_stopped.load(Ordering::Acquire)) {
                let is_urgent = pass(&engine).await;
                drop(engine);
                world.sleep(janitor::PAUSE).await;
                if let Some(resources) = resources.upgrade().filter(|_| !is_urgent) {
                    select(pin!(needed(&resources).notified()), world.sleep(tick)).await;
                }
            }
        }));
    }
}

async fn close(shard: &Arc<Shard>) {
    if let Err(error) = shard.close().await
        && error != Error::Closed
    {
        tracing::warn!(shard = %shard.id(), %error, "the shard did not close cleanly");
    }
}

/// Runs `work` to its end even if the caller is dropped.
pub(crate) async fn detached<T: 'static>(
    world: &dyn World,
    work: impl Future<Output = Result<T, Error>> + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = oneshot::channel();
    world.spawn(Box::pin(async move { drop(sender.send(work.await)) }));
    receiver.await.unwrap_or(Err(Error::Closed))
}
