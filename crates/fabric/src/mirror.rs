//! This node's copy of the coordinator, and the one way to change the original.
//!
//! The copy changes only by following the coordinator's commits in order, and a change returns once the copy shows it.
//! So whatever a node reads here was true at some revision, and that revision never goes back.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use weft_coordinator::record::Record;
use weft_coordinator::{Entry, Revision, Snapshot, Transaction};

use weft_runtime::within;

use crate::catalogue::*;
use crate::fabric::Shared;
use crate::limits::{CHANGE_PATIENCE, RECONNECTION_PATIENCE, RETRY_PAUSE, SCAN_STEP};
use crate::pool::{Facts, NodeFacts};
use crate::{Copies, Error, Extent, ExtentId, Fabric, ShardId};

type CoordinatorError = weft_coordinator::Error;
/// A key's value and revision, unless it was deleted.
type Value = Option<(Vec<u8>, Revision)>;

#[derive(Default)]
pub(crate) struct Mirror {
    /// All keys but those of extents.
    entries: RwLock<BTreeMap<String, Entry>>,
    revision: AtomicU64,
    highest_epoch: AtomicU32,
    /// Since the watch last broke, the coordinator has not been seen to be the same one.
    is_cut_off: AtomicBool,
    advanced: Notify,
    /// Not for extents and checkpoints.
    pub changed: Arc<Notify>,
    /// Grows when a shard's number of copies changes.
    pub policies: AtomicU64,
    /// Extents that changed since repair last looked, and those with files to delete.
    pub touched: Mutex<BTreeSet<ExtentId>>,
    pub doomed: Mutex<BTreeSet<ExtentId>>,
    pub has_doomed: Arc<Notify>,
}

impl Mirror {
    pub fn revision(&self) -> Revision {
        self.revision.load(Ordering::Acquire)
    }

    pub fn highest_epoch(&self) -> u32 {
        self.highest_epoch.load(Ordering::Relaxed)
    }

    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off.load(Ordering::Acquire)
    }

    pub fn entry(&self, key: &str) -> Option<Entry> {
        self.entries.read().get(key).cloned()
    }

    pub fn revision_of(&self, key: &str) -> Option<Revision> {
        self.entries.read().get(key).map(|entry| entry.revision)
    }

    /// For the records that the mirror has checked.
    pub fn get<R: Record>(&self, key: &str) -> Option<(R, Revision)> {
        self.entries.read().get(key).and_then(|entry| Some((R::decode(&entry.value).ok()?, entry.revision)))
    }

    pub fn list(&self, prefix: &str) -> Vec<Entry> {
        let entries = self.entries.read();
        let from = entries.range(prefix.to_owned()..).map(|(_, entry)| entry);
        from.take_while(|entry| entry.key.starts_with(prefix)).cloned().collect()
    }

    /// Holds if the key is as this node sees it.
    pub fn expect(&self, transaction: Transaction, key: &str) -> Transaction {
        transaction.expect(key, self.revision_of(key))
    }
}

impl Shared {
    pub fn owner_record(&self, shard: ShardId) -> Option<(OwnerRecord, Revision)> {
        self.mirror.get(&owner_key(shard))
    }

    pub fn copies(&self, shard: ShardId) -> Copies {
        self.mirror.get(&copies_key(shard)).map_or(Copies::Auto, |(copies, _)| copies)
    }

    /// Waits until the mirror makes `holds` true, and says whether it did in time.
    pub async fn until(&self, patience: Duration, holds: impl Fn() -> bool) -> bool {
        let wait = async {
            loop {
                let advanced = pin!(self.mirror.advanced.notified());
                if holds() {
                    return;
                }
                advanced.await;
            }
        };
        within(&*self.world, patience, wait).await.is_some()
    }

    pub async fn await_revision(&self, revision: Revision) -> Result<(), Error> {
        let is_seen = || self.mirror.revision() >= revision;
        if is_seen() || Box::pin(self.until(CHANGE_PATIENCE, is_seen)).await { Ok(()) } else { Err(unheard()) }
    }

    /// One attempt. After an error other than a conflict, the change may happen yet.
    pub async fn commit(&self, transaction: Transaction) -> Result<Revision, Error> {
        if !self.may_write() {
            return Err(Error::Fenced);
        } else if self.mirror.is_cut_off() && !self.until(RECONNECTION_PATIENCE, || !self.mirror.is_cut_off()).await {
            return Err(unheard());
        }
        let revision = self.coordinator.commit(transaction).await?;
        self.await_revision(revision).await.map(|()| revision)
    }

    /// Waits until the mirror has every commit that returned before this call, on any node.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.commit(Transaction::default().put(BARRIER_KEY, Vec::new())).await.map(drop)
    }

    /// Commits what `build` makes of the mirror, again and again until that succeeds or is nothing. It must expect
    /// every key that it changes, as a commit that timed out may happen at any later time.
    pub async fn change<E: From<Error>>(
        &self,
        mut build: impl FnMut() -> Result<Option<Transaction>, E>,
    ) -> Result<Option<Revision>, E> {
        let deadline = self.world.monotonic() + CHANGE_PATIENCE;
        loop {
            let Some(transaction) = build()? else { return Ok(None) };
            match self.commit(transaction).await {
                Err(Error::Coordinator(CoordinatorError::Conflict | CoordinatorError::Unavailable(_)))
                    if self.world.monotonic() < deadline =>
                {
                    if self.catch_up().await.is_err() {
                        self.world.sleep(RETRY_PAUSE).await;
                    }
                }
                committed => return Ok(Some(committed?)),
            }
        }
    }
}

fn replaced() -> Error {
    let remedy = "stop every node and run weft recover";
    Error::Refused(format!("the coordinator was emptied, replaced or restored from a backup; {remedy}"))
}

fn unheard() -> Error {
    CoordinatorError::Unavailable("this node does not hear from it".into()).into()
}

impl Fabric {
    /// Makes the mirror equal to a new snapshot.
    pub(crate) async fn load(&self) -> Result<(), Error> {
        let Snapshot { revision, entries } = self.shared.coordinator.snapshot().await?;
        let is_gone = |key: &String| entries.binary_search_by(|entry| entry.key.cmp(key)).is_err();
        let mut gone: Vec<_> = self.shared.mirror.entries.read().keys().filter(|key| is_gone(key)).cloned().collect();
        self.scan(|extent| gone.extend(Some(extent_key(extent.id)).filter(is_gone))).await;
        let kept = entries.into_iter().map(|Entry { key, value, revision }| (key, Some((value, revision))));
        let mut changes = kept.chain(gone.into_iter().map(|key| (key, None))).peekable();
        while changes.peek().is_some() {
            self.apply(changes.by_ref().take(SCAN_STEP))?;
            self.shared.world.yield_now().await;
        }
        self.advance(revision);
        Ok(())
    }

    /// Runs until the fabric is dropped or halts.
    pub(crate) async fn follow(this: Weak<Self>) -> Option<()> {
        loop {
            let mut commits = this.upgrade().map(|it| it.shared.coordinator.watch(it.shared.mirror.revision()))?;
            let error = loop {
                let commit = match commits.next().await? {
                    Ok(commit) => commit,
                    Err(error) => break error,
                };
                let (fabric, revision) = (this.upgrade()?, commit.revision);
                let changes = commit.changes.into_iter().map(|(key, value)| (key, value.map(|it| (it, revision))));
                fabric.apply(changes).map_err(|error| fabric.halt(&error)).ok()?;
                fabric.advance(revision);
            };
            this.upgrade()?.shared.mirror.is_cut_off.store(true, Ordering::Release);
            loop {
                let fabric = this.upgrade().filter(|fabric| fabric.shared.may_write())?;
                match fabric.reconnect(matches!(error, CoordinatorError::Compacted)).await {
                    Ok(()) => break,
                    Err(Error::Coordinator(CoordinatorError::Unavailable(_) | CoordinatorError::Compacted)) => {}
                    Err(error) => fabric.halt(&error),
                }
                fabric.shared.world.sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn reconnect(&self, needs_snapshot: bool) -> Result<(), Error> {
        let Shared { coordinator, mirror, cluster, world, .. } = &*self.shared;
        let stored = coordinator.get(CLUSTER_KEY).await?.map(|entry| Cluster::decode(&entry.value)).transpose()?;
        if stored != Some(*cluster) || coordinator.revision().await? < mirror.revision() {
            return Err(replaced());
        }
        if needs_snapshot {
            self.load().await?;
        }
        mirror.is_cut_off.store(false, Ordering::Release);
        mirror.advanced.notify_waiters();
        // So that a watch that breaks at once is not started again without end.
        world.sleep(RETRY_PAUSE / 10).await;
        Ok(())
    }

    fn advance(&self, revision: Revision) {
        self.shared.mirror.revision.fetch_max(revision, Ordering::AcqRel);
        self.shared.mirror.advanced.notify_waiters();
    }

    fn apply(&self, mut changes: impl Iterator<Item = (String, Value)>) -> Result<(), Error> {
        let (mirror, mut is_news, mut applied) = (&self.shared.mirror, false, Ok(()));
        self.shared.pool.count(|facts| {
            applied = changes.try_for_each(|(key, value)| {
                if key == CLUSTER_KEY && value.as_ref().is_none_or(|(it, _)| *it != self.shared.cluster.encode()) {
                    return Err(replaced());
                } else if key.starts_with(EXTENT_PREFIX) {
                    self.apply_to_extent(facts, parse_extent_key(&key)?, value)?;
                } else if mirror.revision_of(&key) != value.as_ref().map(|(_, revision)| *revision) {
                    is_news |= key != BARRIER_KEY && !key.starts_with(CHECKPOINT_PREFIX);
                    match value.clone() {
                        Some((value, revision)) => {
                            mirror.entries.write().insert(key.clone(), Entry { key: key.clone(), value, revision })
                        }
                        None => mirror.entries.write().remove(&key),
                    };
                    self.apply_to_record(facts, &key, value)?;
                }
                Ok::<_, Error>(())
            });
            is_news
        });
        applied?;
        if is_news {
            mirror.changed.notify_waiters();
        }
        Ok(())
    }

    fn apply_to_extent(&self, facts: &mut Facts, id: ExtentId, value: Value) -> Result<(), Error> {
        let (mirror, known) = (&self.shared.mirror, self.extent(id));
        let before = known.as_ref().map(|extent| extent.stored.lock().clone());
        let after = match (value, &before) {
            (Some((_, revision)), Some((_, known))) if *known == Some(revision) => return Ok(()),
            (Some((value, revision)), _) => (ExtentRecord::decode(&value)?, Some(revision)),
            (None, None) => return Ok(()),
            (None, Some((record, _))) => {
                let mut gone = ExtentRecord { state: State::Dropped, ..record.clone() };
                record.disks().for_each(|disk| gone.forget(disk));
                (gone, None)
            }
        };
        for (record, sign) in before.iter().map(|(record, _)| (record, -1)).chain([(&after.0, 1)]) {
            for disk in record.disks() {
                let used_bytes = &mut facts.disks.entry(disk).or_default().used_bytes;
                *used_bytes = used_bytes.wrapping_add_signed(sign * i64::from(record.file_bytes));
            }
        }
        match after.0.state {
            State::Creating | State::Open => self.unsealed.lock().insert(id),
            _ => self.unsealed.lock().remove(&id),
        };
        let (is_gone, has_doomed) = (after.1.is_none(), !after.0.doomed.is_empty());
        match known {
            Some(extent) => *extent.stored.lock() = after,
            None => {
                let extent = Extent { id, shared: self.shared.clone(), stored: after.into() };
                self.extents.write().insert(id, Arc::new(extent));
            }
        }
        if is_gone {
            self.extents.write().remove(&id);
        }
        mirror.touched.lock().insert(id);
        if has_doomed {
            mirror.doomed.lock().insert(id);
            mirror.has_doomed.notify_one();
        }
        Ok(())
    }

    fn apply_to_record(&self, facts: &mut Facts, key: &str, value: Value) -> Result<(), Error> {
        let (shared, bytes) = (&self.shared, value.as_ref().map(|(bytes, _)| &bytes[..]));
        if key.starts_with(DISK_PREFIX) {
            if let Some((bytes, revision)) = &value {
                let record = DiskRecord::decode(bytes)?;
                let disk = facts.disks.entry(record.id).or_default();
                disk.record = Some((Arc::new(record), *revision));
            }
        } else if key.starts_with(NODE_PREFIX) {
            match bytes.map(NodeRecord::decode).transpose()? {
                Some(record) => {
                    let blank = || NodeFacts {
                        record: record.clone(),
                        down_since: None,
                        report: None,
                        silent_since: None,
                        leased_at: None,
                        live_bytes: 0,
                        attended: Vec::new(),
                    };
                    facts.nodes.entry(record.id).or_insert_with(blank).record = record.clone();
                }
                None => facts.nodes.retain(|&node, _| node_key(node) != key),
            }
        } else if key.starts_with(COPIES_PREFIX) {
            bytes.map(Copies::decode).transpose()?;
            shared.mirror.policies.fetch_add(1, Ordering::Relaxed);
        } else if let Some(shard) = key.strip_prefix(OWNER_PREFIX).and_then(parse_shard_id) {
            let epoch = bytes.map(OwnerRecord::decode).transpose()?.map_or(0, |record| record.epoch);
            shared.mirror.highest_epoch.fetch_max(epoch, Ordering::Relaxed);
            self.owner(shard).into_iter().for_each(|owner| owner.notice_successor());
        }
        if value.is_none() && key == alive_key(shared.node) {
            shared.session.distrust();
        }
        if key.starts_with(NODE_PREFIX) || key.starts_with(ALIVE_PREFIX) {
            for (&id, node) in &mut facts.nodes {
                let is_down = id != shared.node && shared.mirror.revision_of(&alive_key(id)).is_none();
                node.down_since = is_down.then(|| node.down_since.unwrap_or(shared.world.monotonic()));
            }
        }
        Ok(())
    }
}
