//! Opening, handing over and deleting the shares that are this node's, one step for each share at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::select;
use weft_coordinator::Transaction;
use weft_coordinator::record::Record;
use weft_fabric::{NodeId, ShardId, Task};
use weft_fs::{Fs, Share};
use weft_runtime::within;

use crate::catalogue::Slot;
use crate::limits::{HANDOVER_PATIENCE, REOPEN_PAUSE_MAX, REOPEN_PAUSE_MIN, SHARE_TIMEOUT, SUPERVISION_INTERVAL};
use crate::share::{ShareRecord, Stage};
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
    /// Gives this node's shares to the others, as far as they take them.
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
            loop {
                select(changed, world.sleep(SUPERVISION_INTERVAL)).await;
                let Some(this) = this.upgrade().filter(|it| !it.is_stopped.load(Ordering::Acquire)) else { return };
                let started = world.monotonic();
                changed = this.fabric.changed();
                this.supervise();
                drop(this);
                // With many shares and many changes, this must not be all that the core does.
                world.sleep(4 * (world.monotonic() - started)).await;
            }
        }));
    }

    fn tasks(&self, slots: &BTreeMap<u64, Slot>) -> BTreeMap<ShardId, Task> {
        let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
        for Slot { record, .. } in slots.values() {
            groups.entry(record.group()).or_default().insert(record.shard, record.home);
        }
        self.fabric.tasks(&Vec::from_iter(groups.into_values()))
    }

    /// Does nothing unless the share is open here and at rest.
    pub(crate) fn start_giving(self: &Arc<Self>, id: u64, successor: NodeId) {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get_mut(&id).filter(|slot| !slot.is_busy && self.shares.by_id(id).is_some()) {
            slot.is_busy = true;
            self.world.spawn(Box::pin(self.clone().attempt(slot.clone(), Step::Give(successor))));
        }
    }

    fn supervise(self: &Arc<Self>) {
        self.refresh();
        let (mut slots, now) = (self.slots.lock(), self.world.monotonic());
        let tasks = self.tasks(&slots);
        for slot in slots.values_mut() {
            let (record, share) = (&slot.record, self.shares.by_id(slot.record.id));
            // The shard has logged why it failed.
            let is_served = share.as_ref().is_some_and(|share| share.fs.shard().failure().is_none());
            let step = match (tasks[&record.shard], record.stage) {
                (Task::Leave, _) => {
                    if share.is_some() {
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
            Step::Open => self.open_share(&record).await,
            Step::Apply => self.apply(&record).await,
            Step::Give(node) => self.give(&record, node).await,
            Step::Delete => self.delete_share(&record).await,
        };
        let is_ours = self.fabric.holder(record.shard).is_none_or(|holder| holder == self.fabric.node());
        let reason = outcome.err().filter(|_| is_ours).map(|error| error.to_string());
        if let Some(slot) = self.slots.lock().get_mut(&record.id) {
            let (name, now) = (&record.name, self.world.monotonic());
            match &reason {
                _ if reason == slot.setback || step != Step::Open => {}
                Some(reason) => tracing::error!("share {name} is not served, and will be tried again: {reason}"),
                None => tracing::info!("share {name} is served again"),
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

    async fn open_share(self: &Arc<Self>, record: &ShareRecord) -> Result<(), Error> {
        let opening = self.openings.acquire().await;
        let shard = self.engine.open(record.shard, record.copies).await?;
        drop(opening);
        let fs = match record.is_part() && record.stage == Stage::Live {
            true => Fs::reopen_part(shard, self.retry_memory.clone()).await?,
            false => Fs::open_within(shard, self.retry_memory.clone()).await?,
        };
        if record.stage == Stage::Creating && !record.is_part() {
            self.await_parts(record).await?;
            self.describe(&fs, &ShareRecord { stage: Stage::Live, ..record.clone() }).await;
            self.update(&record.name, record.id, |record| Ok(ShareRecord { stage: Stage::Live, ..record })).await?;
        } else if record.stage == Stage::Recovering {
            self.read_description(record, &fs).await?;
        }
        // Under the lock, so that no change of its settings is missed.
        let is_ready =
            |record: &ShareRecord| record.stage == Stage::Live || (record.stage == Stage::Creating && record.is_part());
        if let Some(Slot { record, .. }) = self.slots.lock().get(&record.id).filter(|it| is_ready(&it.record)) {
            // Only now, since a recovered top that has lost all its parts was listed as a standard share.
            if record.settings.distributed {
                fs.join(record.id, self.courier());
            }
            self.shares.insert(Arc::new(Share::new(record.id, record.name.to_string(), record.settings.clone(), fs)));
        }
        Ok(())
    }

    async fn apply(&self, record: &ShareRecord) -> Result<(), Error> {
        let Some(share) = self.shares.by_id(record.id) else { return Ok(()) };
        share.fs.shard().set_copies(record.copies).await?;
        if !record.is_part() {
            self.describe(&share.fs, record).await;
        }
        Ok(())
    }

    async fn give(&self, record: &ShareRecord, successor: NodeId) -> Result<(), Error> {
        self.engine.close(record.shard).await;
        if let Some(slot) = self.slots.lock().get(&record.id).filter(|slot| slot.record.stage != Stage::Deleting) {
            self.withdraw(&slot.record);
        }
        Ok(self.fabric.hand_over(record.shard, successor).await?)
    }

    async fn delete_share(&self, record: &ShareRecord) -> Result<(), Error> {
        self.engine.delete(record.shard).await?;
        let delete = || {
            let entry = self.fabric.entry(&record.key());
            let entry = entry.filter(|entry| ShareRecord::decode(&entry.value).is_ok_and(|it| it.id == record.id));
            Ok(entry.map(|entry| Transaction::default().expect(&entry.key, Some(entry.revision)).delete(entry.key)))
        };
        self.fabric.change(delete).await.map(drop)
    }

    fn withdraw(&self, record: &ShareRecord) {
        self.shares.announce(record.id, record.name.to_string(), record.settings.clone());
    }

    /// Copies the record into the shard, so that the disks alone say what they hold. It must not hold up a share on a
    /// full pool, and the next opening tries again.
    async fn describe(&self, fs: &Fs, record: &ShareRecord) {
        let stored = within(&*self.world, SHARE_TIMEOUT, fs.set_description(&record.encode())).await;
        if let Err(error) = stored.unwrap_or(Err(weft_fs::Error::Busy)) {
            tracing::debug!("cannot copy the settings of share {} to its disks: {error}", record.name);
        }
    }
}
