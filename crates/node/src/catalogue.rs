//! The pool's shares, as any node lists and changes them.
//!
//! A change only writes the share's record, with its [`Stage`]. Whichever node owns the share then makes it so, and a
//! request, a start after a crash and a takeover all run those same steps.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore};
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_fabric::{Copies, Fabric, NodeId, ShardId};
use weft_fs::{RetryMemory, Routes, Settings, Shares};
use weft_runtime::{World, within};
use weft_shard::Engine;

use crate::distributed::Peering;
use crate::limits::{SHARE_CHANGE_PATIENCE, SHARES_MAX};
use crate::share::{KEY_PREFIX, ShareRecord, Stage};
use crate::{Error, ShareChange, ShareName};

/// Exists from the first start on, so that `default` is not made again once it was deleted.
pub(crate) const STARTED_KEY: &str = "started";

#[derive(Clone)]
pub(crate) struct Slot {
    pub record: ShareRecord,
    pub revision: Revision,
    /// Why this node's last step for it failed.
    pub setback: Option<String>,
    /// The revision whose settings the open shard has.
    pub applied: Option<Revision>,
    pub is_busy: bool,
    pub attempted: Duration,
    /// Before the next attempt. It also grows for a share that opens well and soon fails again.
    pub pause: Duration,
}

pub struct Catalogue {
    pub shares: Arc<Shares>,
    pub(crate) world: Arc<dyn World>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) retry_memory: Arc<RetryMemory>,
    /// By the id of the share or part.
    pub(crate) slots: Mutex<BTreeMap<u64, Slot>>,
    /// Each share's epoch, and its owner's address if that is another node and alive.
    routes: RwLock<BTreeMap<u64, (u64, Option<SocketAddr>)>>,
    pub(crate) openings: Semaphore,
    /// A slot has changed.
    pub(crate) progress: Notify,
    pub(crate) is_stopped: AtomicBool,
    pub(crate) peering: OnceLock<Peering>,
}

pub(crate) fn stored_shares(fabric: &Fabric) -> Result<Vec<(ShareRecord, Revision)>, Error> {
    fabric.entries(KEY_PREFIX).iter().map(|entry| Ok((ShareRecord::decode(&entry.value)?, entry.revision))).collect()
}

impl Catalogue {
    /// On a single node it returns when every share has been tried once. Its background work runs on the calling core.
    pub async fn open(
        world: Arc<dyn World>,
        fabric: Arc<Fabric>,
        engine: Arc<Engine>,
        retries_bytes: u64,
        openings_max: usize,
    ) -> Result<Arc<Self>, Error> {
        let (shares, slots, routes, progress, is_stopped, peering) = Default::default();
        let (retry_memory, openings) = (Arc::new(RetryMemory::new(retries_bytes)), Semaphore::new(openings_max));
        let this = Self {
            shares,
            world,
            fabric,
            engine,
            retry_memory,
            slots,
            routes,
            openings,
            progress,
            is_stopped,
            peering,
        };
        let (this, name) = (Arc::new(this), "default".parse::<ShareName>()?);
        let first = || {
            let first = this.listing(&this.new_record(name.clone())).expect(STARTED_KEY, None);
            Ok::<_, Error>(this.fabric.entry(STARTED_KEY).is_none().then(|| first.put(STARTED_KEY, Vec::new())))
        };
        this.fabric.change(first).await?;
        stored_shares(&this.fabric)?;
        this.start_supervising();
        if !this.fabric.is_clustered() {
            let is_tried = |slot: &Slot| !slot.is_busy || slot.record.stage == Stage::Deleting;
            this.until(|| this.slots.lock().values().all(is_tried).then_some(())).await;
        }
        Ok(this)
    }

    /// In the order of their names, with the parts of those that are distributed.
    pub(crate) fn list(&self) -> Vec<Slot> {
        let mut slots: Vec<_> = self.slots.lock().values().cloned().collect();
        slots.sort_by_cached_key(|slot| slot.record.name.folded());
        slots
    }

    pub(crate) fn find(&self, name: &ShareName) -> Result<Slot, Error> {
        let (record, _) = self.stored(name)?.ok_or_else(|| not_found(name))?;
        self.refresh();
        self.slots.lock().get(&record.id).cloned().ok_or_else(|| not_found(name))
    }

    /// The share starts on this node.
    pub async fn create(&self, name: ShareName, change: ShareChange) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        let record = self.new_record(name.clone());
        let record = if change.distributed == Some(true) { record.distributed() } else { record }.changed(change)?;
        let create = || match self.stored(&name)? {
            Some((stored, _)) if stored.id == record.id => Ok(None),
            Some((stored, _)) => {
                let remedy = "choose another name, or change it with weft share set";
                Err(Error::Taken(format!("a share named {} exists; {remedy}", stored.name)))
            }
            None if self.slots.lock().len() + record.parts().count() >= SHARES_MAX => {
                Err(Error::Invalid(format!("a pool has at most {SHARES_MAX} shares and parts; delete one first")))
            }
            None => Ok(Some(self.listing(&record))),
        };
        self.fabric.change(create).await?;
        let is_made = |slot: &Slot| slot.record.stage == Stage::Live && !slot.is_busy;
        let created = self.outcome(record.id, |slot| slot.is_some_and(is_made)).await;
        if created.is_err() {
            // The caller hears that it failed, so it must not appear later.
            let _ = self.remove(&name, record.id).await;
        }
        created
    }

    pub async fn set(&self, name: &ShareName, change: ShareChange) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        let id = self.find(name)?.record.id;
        self.update(name, id, |record| record.changed(change.clone())).await?;
        // A share that is not served gets its settings when it is.
        let is_applied = |slot: &Slot| slot.applied == Some(slot.revision) || self.shares.by_id(id).is_none();
        let _ = self.outcome(id, |slot| slot.is_none_or(is_applied)).await;
        Ok(())
    }

    /// Ties the share to a node, which owns it whenever it is up, or unties it.
    pub async fn tie(&self, name: &ShareName, home: Option<NodeId>) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        let record = self.find(name)?.record;
        self.update(name, record.id, |record| Ok(ShareRecord { home, ..record })).await?;
        self.outcome(record.id, |_| home.is_none() || self.fabric.holder(record.shard) == home).await
    }

    pub async fn delete(&self, name: &ShareName) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        self.remove(name, self.find(name)?.record.id).await
    }

    async fn remove(&self, name: &ShareName, id: u64) -> Result<(), Error> {
        match self.update(name, id, |record| Ok(ShareRecord { stage: Stage::Deleting, ..record })).await {
            Ok(()) | Err(Error::NotFound(_)) => self.outcome(id, |slot| slot.is_none()).await,
            Err(error) => Err(error),
        }
    }

    /// Changes the record of a share that is not being deleted.
    pub(crate) async fn update(
        &self,
        name: &ShareName,
        id: u64,
        change: impl Fn(ShareRecord) -> Result<ShareRecord, Error>,
    ) -> Result<(), Error> {
        let build = || {
            let (before, revision) = self.stored(name)?.filter(|(it, _)| it.id == id).ok_or_else(|| not_found(name))?;
            if before.stage == Stage::Deleting {
                return Err(Error::NotFound(format!("the share {name} is being deleted")));
            }
            let (key, value) = (before.key(), change(before.clone())?.encode());
            Ok((value != before.encode()).then(|| Transaction::default().expect(&key, Some(revision)).put(&key, value)))
        };
        self.fabric.change(build).await?;
        self.refresh();
        Ok(())
    }

    /// Waits for the owner's work. One that takes long, such as a large deletion, is waited for while it is this node's.
    async fn outcome(&self, id: u64, is_done: impl Fn(Option<&Slot>) -> bool) -> Result<(), Error> {
        self.refresh();
        let outcome = || {
            let slot = self.slots.lock().get(&id).cloned();
            let setback = slot.as_ref().and_then(|slot| slot.setback.clone()).map(|reason| Err(Error::Failed(reason)));
            is_done(slot.as_ref()).then_some(Ok(())).or(setback)
        };
        let is_being_deleted = |Slot { record, is_busy, .. }: &Slot| {
            *is_busy && record.stage == Stage::Deleting && record.group().unwrap_or(record.id) == id
        };
        loop {
            if let Some(outcome) = within(&*self.world, SHARE_CHANGE_PATIENCE, self.until(&outcome)).await {
                return outcome;
            } else if !self.slots.lock().values().any(is_being_deleted) {
                return Err(Error::Failed("the share's owner has not done it yet; see weft status".into()));
            }
        }
    }

    pub(crate) async fn until<T>(&self, outcome: impl Fn() -> Option<T>) -> T {
        loop {
            let progress = pin!(self.progress.notified());
            match outcome() {
                Some(outcome) => return outcome,
                None => progress.await,
            }
        }
    }

    fn stored(&self, name: &ShareName) -> Result<Option<(ShareRecord, Revision)>, Error> {
        let entry = self.fabric.entry(&format!("{KEY_PREFIX}{}", name.folded()));
        Ok(entry.map(|entry| ShareRecord::decode(&entry.value).map(|record| (record, entry.revision))).transpose()?)
    }

    fn new_record(&self, name: ShareName) -> ShareRecord {
        let (id, settings) = (self.world.random(), Settings::default());
        ShareRecord { name, id, shard: ShardId(id), stage: Stage::Creating, copies: Copies::Auto, settings, home: None }
    }

    fn listing(&self, record: &ShareRecord) -> Transaction {
        let put = Transaction::default().expect(record.key(), None).put(record.key(), record.encode());
        self.with_new_parts(self.fabric.with_new_shard(put, record.shard), record)
    }

    /// Makes the slots, the list of shares and the routes agree with the coordinator as this node knows it.
    pub(crate) fn refresh(&self) {
        let mut slots = self.slots.lock();
        // What a newer release wrote is left to the nodes that can read it.
        let decode = |entry: weft_coordinator::Entry| Some((ShareRecord::decode(&entry.value).ok()?, entry.revision));
        let (mut before, mut routes) = (std::mem::take(&mut *slots), BTreeMap::new());
        let with_parts = |(record, revision)| self.with_parts(record).into_iter().map(move |record| (record, revision));
        for (record, revision) in self.fabric.entries(KEY_PREFIX).into_iter().filter_map(decode).flat_map(with_parts) {
            let holder = self.fabric.holder(record.shard).filter(|&holder| holder != self.fabric.node());
            let address = holder.and_then(|holder| self.fabric.address_of(holder));
            routes.insert(record.id, (self.fabric.epoch(record.shard), address));
            let slot = match before.remove(&record.id) {
                Some(slot) if slot.revision == revision => slot,
                known => {
                    match self.shares.by_id(record.id) {
                        _ if record.stage == Stage::Deleting => drop(self.shares.remove(record.id)),
                        Some(share) => share.set_settings(record.settings.clone()),
                        None => self.shares.announce(record.id, record.name.to_string(), record.settings.clone()),
                    }
                    let (setback, applied, attempted, pause) = Default::default();
                    let is_busy = known.is_some_and(|slot| slot.is_busy);
                    Slot { record, revision, setback, applied, is_busy, attempted, pause }
                }
            };
            slots.insert(slot.record.id, slot);
        }
        for Slot { record, .. } in before.into_values() {
            self.shares.remove(record.id);
            self.engine.abandon(record.shard);
        }
        *self.routes.write() = routes;
        self.progress.notify_waiters();
    }
}

fn not_found(name: &ShareName) -> Error {
    Error::NotFound(format!("there is no share named {name}; see weft share list"))
}

impl Routes for Catalogue {
    fn owner(&self, share: u64) -> Option<SocketAddr> {
        self.routes.read().get(&share)?.1
    }

    fn door(&self, share: u64, beside: IpAddr) -> LocalBoxFuture<'_, Option<IpAddr>> {
        Box::pin(self.find_door(share, beside))
    }

    fn epoch(&self, share: u64) -> u64 {
        self.routes.read().get(&share).map_or(0, |&(epoch, _)| epoch)
    }

    fn session(&self) -> Option<(u64, u64)> {
        let node = self.fabric.node();
        Some((node.0, self.fabric.session_of(node).filter(|_| self.fabric.has_lease())?))
    }

    fn session_of(&self, node: u64) -> Option<u64> {
        self.fabric.session_of(NodeId(node))
    }

    fn engine(&self) -> Option<&Engine> {
        Some(&self.engine)
    }

    fn catch_up(&self) -> LocalBoxFuture<'_, bool> {
        Box::pin(async { self.fabric.catch_up().await.map(|()| self.refresh()).is_ok() })
    }
}
