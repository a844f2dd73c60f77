//! The node's shares: what the coordinator says of each, and the work that makes it so.
//!
//! A creation or deletion first records its [`Stage`]. From any record, [`Catalogue::advance`] can finish the job, so a
//! request, a start after a crash and a retry all run the same steps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Transaction};
use weft_fabric::{Copies, ShardId};
use weft_fs::{Fs, RetryMemory, Settings, Share, Shares};

use crate::limits::{REOPEN_PAUSE_MAX, REOPEN_PAUSE_MIN, SHARE_TIMEOUT, SHARES_MAX};
use crate::share::{KEY_PREFIX, ShareRecord, Stage};
use crate::storage::Storage;
use crate::{Error, ShareChange, ShareName};

/// Exists from the first start on, so that `default` is not made again once it was deleted.
const STARTED_KEY: &str = "node/started";

#[derive(Clone)]
pub struct Slot {
    pub record: ShareRecord,
    /// Why the last attempt to advance it failed.
    pub setback: Option<String>,
    attempted: Instant,
    /// Before the next attempt. It also grows for a share that opens well and soon fails again.
    pause: Duration,
}

pub struct Catalogue {
    pub storage: Storage,
    /// Those that are open.
    pub shares: Arc<Shares>,
    retry_memory: Arc<RetryMemory>,
    /// By folded name.
    slots: Mutex<BTreeMap<String, Slot>>,
    /// Held through each change. True once the node stops.
    changing: tokio::sync::Mutex<bool>,
}

pub async fn stored_shares(storage: &Storage) -> Result<Vec<ShareRecord>, Error> {
    let entries = storage.pool.coordinator.list(KEY_PREFIX).await?;
    Ok(entries.iter().map(|entry| ShareRecord::decode(&entry.value)).collect::<Result<_, _>>()?)
}

impl Catalogue {
    /// Returns when every share has been tried once. Deletions that were cut short resume in the background.
    pub async fn open(storage: Storage) -> Result<Arc<Self>, Error> {
        let retry_memory = Arc::new(RetryMemory::new(storage.memory.retries_bytes));
        let catalogue = Self {
            storage,
            retry_memory,
            shares: Arc::default(),
            slots: Mutex::default(),
            changing: Default::default(),
        };
        let coordinator = &catalogue.storage.pool.coordinator;
        if coordinator.get(STARTED_KEY).await?.is_none() {
            let record = catalogue.new_record("default".parse()?);
            let first = Transaction::default().put(STARTED_KEY, Vec::new()).put(record.key(), record.encode());
            coordinator.commit(first).await?;
        }
        let mut records = stored_shares(&catalogue.storage).await?;
        records.iter().for_each(|record| catalogue.note(record));
        records.retain(|record| record.stage != Stage::Deleting);
        records.iter().for_each(|record| catalogue.shares.expect(record.id, record.name.to_string()));
        catalogue.attempt_all(records).await;
        let catalogue = Arc::new(catalogue);
        tokio::task::spawn_local(catalogue.clone().supervise());
        Ok(catalogue)
    }

    /// Waits for the change in progress, refuses further ones, and closes every shard.
    pub async fn stop(&self) {
        *self.changing.lock().await = true;
        self.storage.engine.stop().await;
    }

    /// In the order of their names.
    pub fn list(&self) -> Vec<Slot> {
        self.slots.lock().values().cloned().collect()
    }

    pub fn find(&self, name: &ShareName) -> Result<Slot, Error> {
        let slot = self.slots.lock().get(&name.folded()).cloned();
        slot.ok_or_else(|| Error::NotFound(format!("there is no share named {name}; see weft share list")))
    }

    pub async fn create(&self, name: ShareName, change: ShareChange) -> Result<(), Error> {
        let _turn = self.turn().await?;
        if let Ok(Slot { record, .. }) = self.find(&name) {
            let remedy = "choose another name, or change it with weft share set";
            return Err(Error::Taken(format!("a share named {} exists; {remedy}", record.name)));
        } else if self.slots.lock().len() >= SHARES_MAX {
            return Err(Error::Invalid(format!("a node has at most {SHARES_MAX} shares; delete one first")));
        }
        let record = self.new_record(name).changed(change)?;
        self.store(&record).await?;
        let created = self.advance(record.clone()).await;
        if created.is_err() {
            // The caller hears that it failed, so it must not appear later.
            let _ = self.remove(record).await;
        }
        created
    }

    pub async fn set(&self, name: &ShareName, change: ShareChange) -> Result<(), Error> {
        let _turn = self.turn().await?;
        let record = self.find(name)?.record.changed(change)?;
        if record.stage == Stage::Deleting {
            return Err(Error::NotFound(format!("the share {name} is being deleted")));
        }
        self.store(&record).await?;
        if let Some(share) = self.shares.by_id(record.id) {
            share.set_settings(record.settings.clone());
            share.fs.shard().set_copies(record.copies).await;
            describe(&share.fs, &record).await;
        }
        Ok(())
    }

    pub async fn delete(&self, name: &ShareName) -> Result<(), Error> {
        let _turn = self.turn().await?;
        self.remove(self.find(name)?.record).await
    }

    async fn remove(&self, record: ShareRecord) -> Result<(), Error> {
        let record = ShareRecord { stage: Stage::Deleting, ..record };
        self.store(&record).await?;
        self.advance(record).await
    }

    async fn turn(&self) -> Result<tokio::sync::MutexGuard<'_, bool>, Error> {
        let is_stopped = self.changing.lock().await;
        if *is_stopped { Err(Error::Failed("the node is stopping".into())) } else { Ok(is_stopped) }
    }

    fn new_record(&self, name: ShareName) -> ShareRecord {
        let (id, shard) = (self.storage.world.random(), ShardId(self.storage.world.random()));
        ShareRecord { name, id, shard, stage: Stage::Creating, copies: Copies::Auto, settings: Settings::default() }
    }

    async fn store(&self, record: &ShareRecord) -> Result<(), Error> {
        self.storage.pool.coordinator.commit(Transaction::default().put(record.key(), record.encode())).await?;
        self.note(record);
        Ok(())
    }

    fn note(&self, record: &ShareRecord) {
        let slot = || Slot { record: record.clone(), setback: None, attempted: Instant::now(), pause: Duration::ZERO };
        self.slots.lock().entry(record.name.folded()).or_insert_with(slot).record = record.clone();
    }

    /// Ends with the share served, or gone.
    async fn advance(&self, record: ShareRecord) -> Result<(), Error> {
        let Storage { engine, pool, .. } = &self.storage;
        let shard = match record.stage {
            Stage::Creating => engine.create(record.shard, record.copies).await?,
            Stage::Live => engine.open(record.shard, record.copies).await?,
            Stage::Deleting => {
                self.shares.remove(record.id);
                engine.delete(record.shard).await?;
                pool.coordinator.commit(Transaction::default().delete(record.key())).await?;
                self.slots.lock().remove(&record.name.folded());
                return Ok(());
            }
        };
        let (fs, is_new) = (Fs::open_within(shard, self.retry_memory.clone()).await?, record.stage == Stage::Creating);
        let record = ShareRecord { stage: Stage::Live, ..record };
        describe(&fs, &record).await;
        if is_new {
            self.store(&record).await?;
        }
        self.shares.insert(Arc::new(Share::new(record.id, record.name.to_string(), record.settings, fs)));
        Ok(())
    }

    async fn attempt_all(&self, records: Vec<ShareRecord>) {
        let attempt = async |record: ShareRecord| {
            let name = record.name.clone();
            let reason = self.advance(record).await.err().map(|error| error.to_string());
            let mut slots = self.slots.lock();
            let Some(slot) = slots.get_mut(&name.folded()) else { return };
            match &reason {
                _ if reason == slot.setback => {}
                Some(reason) => tracing::error!("share {name} is not served, and will be tried again: {reason}"),
                None => tracing::info!("share {name} is served again"),
            }
            let pause = if slot.attempted.elapsed() > 2 * REOPEN_PAUSE_MAX { Duration::ZERO } else { 2 * slot.pause };
            slot.pause = pause.clamp(REOPEN_PAUSE_MIN, REOPEN_PAUSE_MAX);
            (slot.setback, slot.attempted) = (reason, Instant::now());
        };
        stream::iter(records).for_each_concurrent(self.storage.memory.shares_opening(), attempt).await;
    }

    async fn supervise(self: Arc<Self>) {
        while let Ok(turn) = self.turn().await {
            let due =
                self.slots.lock().values().filter(|slot| self.is_due(slot)).map(|slot| slot.record.clone()).collect();
            self.attempt_all(due).await;
            drop(turn);
            tokio::time::sleep(REOPEN_PAUSE_MIN).await;
        }
    }

    /// The shard has logged why it failed.
    fn is_due(&self, slot: &Slot) -> bool {
        let is_served = self.shares.by_id(slot.record.id).is_some_and(|share| share.fs.shard().failure().is_none());
        !is_served && slot.attempted.elapsed() >= slot.pause
    }
}

/// Copies the record into the shard, so that the disks alone say what they hold. It must not hold up a share on a
/// full pool, and the next opening tries again.
async fn describe(fs: &Fs, record: &ShareRecord) {
    let stored = tokio::time::timeout(SHARE_TIMEOUT, fs.set_description(&record.encode())).await;
    if let Err(error) = stored.unwrap_or(Err(weft_fs::Error::Busy)) {
        tracing::warn!("cannot copy the settings of share {} to its disks: {error}", record.name);
    }
}
