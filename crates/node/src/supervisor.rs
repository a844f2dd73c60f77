//! Opening, handing over and deleting the shares and volumes that are this node's, one step for each at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::select;
use weft_coordinator::Transaction;
use weft_coordinator::record::Record;
use weft_fabric::{NodeId, ShardId, Task};
use weft_runtime::within;

use crate::catalogue::Slot;
use crate::limits::{
    HANDOVER_PATIENCE, REOPEN_PAUSE_MAX, REOPEN_PAUSE_MIN, SHARE_TIMEOUT, SUPERVISED_AT_ONCE, SUPERVISION_INTERVAL,
};
use crate::served::Served;
use crate::store::{Stage, StoreRecord};
use crate::{Catalogue, Error};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Open,
    /// Gives the open shard the record's settings.
    Apply,
    Give(NodeId),
    Delete,
}

impl Catalogue {
    /// Gives this node's stores to the others, as far as they take them.
    pub async fn hand_over_all(self: &Arc<Self>) {
        self.fabric.begin_stopping();
        let is_done =
            || self.tasks(&self.slots.lock()).values().all(|task| !matches!(task, Task::Give(_))).then_some(());
        within(&*self.world, HANDOVER_PATIENCE, self.until(is_done)).await;
    }

    /// Waits for the steps in progress, starts no more, and closes every shard and the fabric.
    pub async fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        let is_idle = || self.slots.lock().values().all(|slot| !slot.is_busy).then_some(());
        within(&*self.world, SHARE_TIMEOUT, self.until(is_idle)).await;
        self.engine.stop().await;
    }

    pub(crate) fn start_supervising(self: &Arc<Self>) {
        let (this, world) = (Arc::downgrade(self), self.world.clone());
        let mut changed = self.fabric.changed();
        self.supervise();
        self.world.spawn(Box::pin(async move {
            let mut interval = SUPERVISION_INTERVAL;
            loop {
                select(changed, world.sleep(interval)).await;
                let Some(this) = this.upgrade().filter(|it| !it.is_stopped.load(Ordering::Acquire)) else { return };
                let started = world.monotonic();
                changed = this.fabric.changed();
                this.supervise();
                interval = SUPERVISION_INTERVAL * (1 + this.slots.lock().len() / SUPERVISED_AT_ONCE) as u32;
                drop(this);
                // With many stores and many changes, this must not be all that the core does.
                world.sleep(4 * (world.monotonic() - started)).await;
            }
        }));
    }

    fn tasks(&self, slots: &BTreeMap<u64, Slot>) -> BTreeMap<ShardId, Task> {
        let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
        for Slot { record, .. } in slots.values() {
            groups.entry((record.volume().is_some(), record.group())).or_default().insert(record.shard, record.home);
        }
        self.fabric.tasks(&Vec::from_iter(groups.into_values()))
    }

    /// Does nothing unless the store is open here and at rest.
    pub(crate) fn start_giving(self: &Arc<Self>, id: u64, successor: NodeId) {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get_mut(&id).filter(|slot| !slot.is_busy && self.served(&slot.record).is_some()) {
            slot.is_busy = true;
            self.world.spawn(Box::pin(self.clone().attempt(slot.clone(), Step::Give(successor))));
        }
    }

    fn supervise(self: &Arc<Self>) {
        self.refresh();
        let (mut slots, now) = (self.slots.lock(), self.world.monotonic());
        let tasks = self.tasks(&slots);
        for slot in slots.values_mut() {
            let (record, served) = (&slot.record, self.served(&slot.record));
            // The shard has logged why it failed.
            let is_served = served.as_ref().is_some_and(|served| served.shard().failure().is_none());
            let step = match (tasks[&record.shard], record.stage) {
                (Task::Leave, _) => {
                    if served.is_some() {
                        self.withdraw(record);
                    }
                    self.engine.abandon(record.shard);
                    (slot.setback, slot.pause) = (None, Duration::ZERO);
                    continue;
                }
                // The record is all that names its parts, so it goes last.
                (_, Stage::Deleting) if record.parts().any(|part| tasks.contains_key(&part.shard)) => continue,
                (_, Stage::Recovering) if record.is_part() => continue,
                (_, Stage::Deleting) => {
                    // Which ends an opening that waits for other nodes.
                    self.engine.abandon(record.shard);
                    Step::Delete
                }
                (Task::Give(node), _) => Step::Give(node),
                (Task::Own, _) if !is_served => Step::Open,
                (Task::Own, _) if slot.applied != Some(slot.revision) => Step::Apply,
                (Task::Own, _) => continue,
            };
            let is_pausing = (slot.setback.is_some() || step == Step::Open) && now < slot.attempted + slot.pause;
            if !slot.is_busy && (!is_pausing || matches!(step, Step::Give(_))) {
                slot.is_busy = true;
                self.world.spawn(Box::pin(self.clone().attempt(slot.clone(), step)));
            }
        }
    }

    async fn attempt(self: Arc<Self>, Slot { record, revision, .. }: Slot, step: Step) {
        let outcome = match step {
            Step::Open => self.open_store(&record).await,
            Step::Apply => self.apply(&record).await,
            Step::Give(node) => self.give(&record, node).await,
            Step::Delete => self.delete_store(&record).await,
        };
        let is_ours = self.fabric.holder(record.shard).is_none_or(|holder| holder == self.fabric.node());
        let reason = outcome.err().filter(|_| is_ours).map(|error| error.to_string());
        if let Some(slot) = self.slots.lock().get_mut(&record.id) {
            let now = self.world.monotonic();
            match &reason {
                _ if reason == slot.setback || step != Step::Open => {}
                Some(reason) => tracing::error!("{record} is not served, and will be tried again: {reason}"),
                None => tracing::info!("{record} is served again"),
            }
            if step == Step::Open || reason.is_some() {
                // In a cluster, what is lacking is most often a node that is about to come back.
                let most = if self.fabric.is_clustered() { REOPEN_PAUSE_MAX / 8 } else { REOPEN_PAUSE_MAX };
                let pause = if now > slot.attempted + 2 * most { Duration::ZERO } else { 2 * slot.pause };
                (slot.pause, slot.attempted) = (pause.clamp(REOPEN_PAUSE_MIN, most), now);
            }
            slot.applied = (step == Step::Apply && reason.is_none()).then_some(revision);
            slot.is_busy = false;
            slot.setback = reason.filter(|_| slot.record.stage == record.stage);
        }
        self.progress.notify_waiters();
    }

    async fn open_store(self: &Arc<Self>, record: &StoreRecord) -> Result<(), Error> {
        let opening = self.openings.acquire().await;
        let shard = self.engine.open(record.shard, record.copies).await?;
        drop(opening);
        let served = self.load(record, shard).await?;
        if record.stage == Stage::Creating && !record.is_part() {
            self.await_parts(record).await?;
            self.describe(&served, &StoreRecord { stage: Stage::Live, ..record.clone() }).await;
            self.update(record, |record| Ok(StoreRecord { stage: Stage::Live, ..record })).await?;
        } else if record.stage == Stage::Recovering {
            self.read_description(record, &served).await?;
        }
        // Under the lock, so that no change of its settings is missed.
        let is_ready =
            |record: &StoreRecord| record.stage == Stage::Live || (record.stage == Stage::Creating && record.is_part());
        if let Some(Slot { record, .. }) = self.slots.lock().get(&record.id).filter(|it| is_ready(&it.record)) {
            self.offer(record, served);
        }
        Ok(())
    }

    /// It follows each opening, and each change of the record.
    async fn apply(&self, record: &StoreRecord) -> Result<(), Error> {
        let Some(served) = self.served(record) else { return Ok(()) };
        served.shard().set_copies(record.copies).await?;
        if let Served::Volume(volume) = &served {
            self.announce_size(record, volume).await?;
        }
        if !record.is_part() {
            self.describe(&served, record).await;
        }
        Ok(())
    }

    async fn give(&self, record: &StoreRecord, successor: NodeId) -> Result<(), Error> {
        self.engine.close(record.shard).await;
        if let Some(slot) = self.slots.lock().get(&record.id).filter(|slot| slot.record.stage != Stage::Deleting) {
            self.withdraw(&slot.record);
        }
        Ok(self.fabric.hand_over(record.shard, successor).await?)
    }

    async fn delete_store(&self, record: &StoreRecord) -> Result<(), Error> {
        self.engine.delete(record.shard).await?;
        let delete = || {
            let entry = self.fabric.entry(&record.key());
            let entry = entry.filter(|entry| StoreRecord::decode(&entry.value).is_ok_and(|it| it.id == record.id));
            Ok(entry.map(|entry| Transaction::default().expect(&entry.key, Some(entry.revision)).delete(entry.key)))
        };
        self.fabric.change(delete).await.map(drop)
    }

    /// Copies the record into the shard, so that the disks alone say what they hold. It must not hold up a store on a
    /// full pool, and the next opening tries again.
    async fn describe(&self, served: &Served, record: &StoreRecord) {
        let stored = within(&*self.world, SHARE_TIMEOUT, served.set_description(&record.encode())).await;
        if let Err(error) = stored.unwrap_or_else(|| Err(weft_fs::Error::Busy.into())) {
            tracing::debug!("cannot copy the settings of {record} to its disks: {error}");
        }
    }
}
