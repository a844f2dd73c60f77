//! The pool's shares and volumes, as any node lists and changes them.
//!
//! A change only writes the store's record, with its [`Stage`]. Whichever node owns the store then makes it so, and a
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
use weft_transport::{Network, Service};
use weft_volume::Volumes;

use crate::distributed::Peering;
use crate::limits::{SHARE_CHANGE_PATIENCE, SHARES_MAX, VOLUMES_MAX};
use crate::store::{Contents, KEY_PREFIX, Kind, Stage, StoreRecord};
use crate::{Error, ShareChange, StoreName};

/// Exists from the first start on, so that `default` is not made again once it was deleted.
pub(crate) const STARTED_KEY: &str = "started";

#[derive(Clone)]
pub(crate) struct Slot {
    pub record: StoreRecord,
    pub revision: Revision,
    /// Why this node's last step for it failed.
    pub setback: Option<String>,
    /// The revision whose settings the open shard has.
    pub applied: Option<Revision>,
    pub is_busy: bool,
    pub attempted: Duration,
    /// Before the next attempt. It also grows for a store that opens well and soon fails again.
    pub pause: Duration,
}

pub struct Catalogue {
    pub shares: Arc<Shares>,
    pub volumes: Arc<Volumes>,
    pub(crate) world: Arc<dyn World>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) engine: Arc<Engine>,
    pub(crate) retry_memory: Arc<RetryMemory>,
    /// By the id of the store or part.
    pub(crate) slots: Mutex<BTreeMap<u64, Slot>>,
    /// Each store's epoch, and its owner's address if that is another node and alive.
    routes: RwLock<BTreeMap<u64, (u64, Option<SocketAddr>)>>,
    pub(crate) openings: Semaphore,
    /// A slot has changed.
    pub(crate) progress: Notify,
    pub(crate) is_stopped: AtomicBool,
    pub(crate) peering: OnceLock<Peering>,
}

pub(crate) fn stored_records(fabric: &Fabric) -> Result<Vec<(StoreRecord, Revision)>, Error> {
    fabric.entries(KEY_PREFIX).iter().map(|entry| Ok((StoreRecord::decode(&entry.value)?, entry.revision))).collect()
}

impl Catalogue {
    /// On a single node it returns when every store has been tried once. Its background work runs on the calling core.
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
            volumes: Volumes::new(world.clone()),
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
        let (this, name) = (Arc::new(this), "default".parse::<StoreName>()?);
        let first = || {
            let first = this.listing(&this.new_share(name.clone())).expect(STARTED_KEY, None);
            Ok::<_, Error>(this.fabric.entry(STARTED_KEY).is_none().then(|| first.put(STARTED_KEY, Vec::new())))
        };
        this.fabric.change(first).await?;
        stored_records(&this.fabric)?;
        this.start_supervising();
        if !this.fabric.is_clustered() {
            let is_tried = |slot: &Slot| !slot.is_busy || slot.record.stage == Stage::Deleting;
            this.until(|| this.slots.lock().values().all(is_tried).then_some(())).await;
        }
        Ok(this)
    }

    /// Makes this one of a cluster's nodes, before any client comes.
    pub fn join(self: &Arc<Self>, network: Arc<dyn Network>) {
        self.volumes.join(self.fabric.node().0, network.clone(), Arc::<Self>::downgrade(self));
        network.serve(Service::Parts, Arc::<Self>::downgrade(self));
        self.peering.get_or_init(|| Peering::new(network));
        self.start_following_clients();
    }

    /// In the order of their names, with the parts of those that are distributed.
    pub(crate) fn list(&self) -> Vec<Slot> {
        let mut slots: Vec<_> = self.slots.lock().values().cloned().collect();
        slots.sort_by_cached_key(|slot| slot.record.name.folded());
        slots
    }

    pub(crate) fn find(&self, kind: Kind, name: &StoreName) -> Result<StoreRecord, Error> {
        let (record, _) = self.stored(name)?.ok_or_else(|| not_found(kind, name))?;
        self.refresh();
        if record.kind() == kind { Ok(record) } else { Err(record.is_no(kind)) }
    }

    /// With all that any node has changed so far.
    pub(crate) async fn latest(&self, kind: Kind, name: &StoreName) -> Result<StoreRecord, Error> {
        self.fabric.catch_up().await?;
        self.find(kind, name)
    }

    /// The share starts on this node.
    pub async fn create(&self, name: StoreName, change: ShareChange) -> Result<(), Error> {
        let record = self.new_share(name);
        let record = if change.distributed == Some(true) { record.distributed() } else { record };
        self.add(change.apply(record)?).await
    }

    pub async fn set(&self, name: &StoreName, change: ShareChange) -> Result<(), Error> {
        self.alter(&self.latest(Kind::Share, name).await?, |record| change.clone().apply(record)).await
    }

    /// Ties the share to a node, which owns it whenever it is up, or unties it.
    pub async fn tie(&self, name: &StoreName, home: Option<NodeId>) -> Result<(), Error> {
        self.set_home(&self.latest(Kind::Share, name).await?, home).await
    }

    pub async fn delete(&self, name: &StoreName) -> Result<(), Error> {
        self.remove(&self.latest(Kind::Share, name).await?).await
    }

    pub(crate) async fn add(&self, record: StoreRecord) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        let (most, what) = match record.kind() {
            Kind::Share => (SHARES_MAX, "shares and parts"),
            Kind::Volume => (VOLUMES_MAX, "volumes"),
        };
        let count = || self.slots.lock().values().filter(|slot| slot.record.kind() == record.kind()).count();
        let create = || match self.stored(&record.name)? {
            Some((stored, _)) if stored.id == record.id => Ok(None),
            Some((stored, _)) => {
                let (kind, name) = (stored.kind(), stored.name);
                let remedy = format!("choose another name, or change it with weft {kind} set");
                Err(Error::Taken(format!("a {kind} named {name} exists; {remedy}")))
            }
            None if count() + record.parts().count() >= most => {
                Err(Error::Invalid(format!("a pool has at most {most} {what}; delete one first")))
            }
            None => Ok(Some(self.listing(&record))),
        };
        self.fabric.change(create).await?;
        let is_made = |slot: &Slot| slot.record.stage == Stage::Live && !slot.is_busy;
        let created = self.outcome(&record, |slot| slot.is_some_and(is_made)).await;
        if created.is_err() {
            // The caller hears that it failed, so it must not appear later.
            let _ = self.remove(&record).await;
        }
        created
    }

    /// Like [`Catalogue::update`], and waits for the settings to hold if the store is open here.
    pub(crate) async fn alter(
        &self,
        record: &StoreRecord,
        change: impl Fn(StoreRecord) -> Result<StoreRecord, Error>,
    ) -> Result<(), Error> {
        self.update(record, change).await?;
        // A store that is not served gets its settings when it is.
        let is_applied = |slot: &Slot| slot.applied == Some(slot.revision) || self.served(record).is_none();
        let _ = self.outcome(record, |slot| slot.is_none_or(is_applied)).await;
        Ok(())
    }

    pub(crate) async fn set_home(&self, record: &StoreRecord, home: Option<NodeId>) -> Result<(), Error> {
        self.update(record, |record| Ok(StoreRecord { home, ..record })).await?;
        self.outcome(record, |_| home.is_none() || self.fabric.holder(record.shard) == home).await
    }

    pub(crate) async fn remove(&self, record: &StoreRecord) -> Result<(), Error> {
        match self.update(record, |record| Ok(StoreRecord { stage: Stage::Deleting, ..record })).await {
            Ok(()) | Err(Error::NotFound(_)) => self.outcome(record, |slot| slot.is_none()).await,
            Err(error) => Err(error),
        }
    }

    /// Changes what the coordinator now has in the place of `record`, unless that store is being deleted.
    pub(crate) async fn update(
        &self,
        record: &StoreRecord,
        change: impl Fn(StoreRecord) -> Result<StoreRecord, Error>,
    ) -> Result<(), Error> {
        let build = || {
            let stored = self.stored(&record.name)?.filter(|(it, _)| it.id == record.id);
            let (before, revision) = stored.ok_or_else(|| not_found(record.kind(), &record.name))?;
            if before.stage == Stage::Deleting {
                return Err(Error::NotFound(format!("the {record} is being deleted")));
            }
            let (key, value) = (before.key(), change(before.clone())?.encode());
            Ok((value != before.encode()).then(|| Transaction::default().expect(&key, Some(revision)).put(&key, value)))
        };
        self.fabric.change(build).await?;
        self.refresh();
        Ok(())
    }

    /// Waits for the owner's work. One that takes long, such as a large deletion, is waited for while it is this node's.
    async fn outcome(&self, record: &StoreRecord, is_done: impl Fn(Option<&Slot>) -> bool) -> Result<(), Error> {
        let (id, kind) = (record.id, record.kind());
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
                return Err(Error::Failed(format!("the {kind}'s owner has not done it yet; see weft status")));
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

    fn stored(&self, name: &StoreName) -> Result<Option<(StoreRecord, Revision)>, Error> {
        let entry = self.fabric.entry(&format!("{KEY_PREFIX}{}", name.folded()));
        Ok(entry.map(|entry| StoreRecord::decode(&entry.value).map(|record| (record, entry.revision))).transpose()?)
    }

    fn new_share(&self, name: StoreName) -> StoreRecord {
        self.new_record(name, Contents::Share(Settings::default()))
    }

    pub(crate) fn new_record(&self, name: StoreName, contents: Contents) -> StoreRecord {
        let id = self.world.random();
        StoreRecord { name, id, shard: ShardId(id), stage: Stage::Creating, copies: Copies::Auto, contents, home: None }
    }

    fn listing(&self, record: &StoreRecord) -> Transaction {
        let put = Transaction::default().expect(record.key(), None).put(record.key(), record.encode());
        self.with_new_parts(self.fabric.with_new_shard(put, record.shard), record)
    }

    /// Makes the slots, the lists of shares and volumes and the routes agree with this node's mirror.
    pub(crate) fn refresh(&self) {
        let mut slots = self.slots.lock();
        // What a newer release wrote is left to the nodes that can read it.
        let decode = |entry: weft_coordinator::Entry| Some((StoreRecord::decode(&entry.value).ok()?, entry.revision));
        let (mut before, mut routes) = (std::mem::take(&mut *slots), BTreeMap::new());
        let with_parts = |(record, revision)| self.with_parts(record).into_iter().map(move |record| (record, revision));
        for (record, revision) in self.fabric.entries(KEY_PREFIX).into_iter().filter_map(decode).flat_map(with_parts) {
            let holder = self.fabric.holder(record.shard).filter(|&holder| holder != self.fabric.node());
            let address = holder.and_then(|holder| self.fabric.address_of(holder));
            routes.insert(record.id, (self.fabric.epoch(record.shard), address));
            let slot = match before.remove(&record.id) {
                Some(slot) if slot.revision == revision => slot,
                known => {
                    self.announce(&record);
                    let (setback, applied, attempted, pause) = Default::default();
                    let is_busy = known.is_some_and(|slot| slot.is_busy);
                    Slot { record, revision, setback, applied, is_busy, attempted, pause }
                }
            };
            slots.insert(slot.record.id, slot);
        }
        for Slot { record, .. } in before.into_values() {
            self.forget(record.id);
            self.engine.abandon(record.shard);
        }
        let earlier = std::mem::replace(&mut *self.routes.write(), routes.clone());
        // Only now, so that the requests that this wakes find the new owner.
        for (id, _) in routes.iter().filter(|&(id, route)| earlier.get(id) != Some(route)) {
            self.announce_volume(&slots[id].record);
        }
        self.progress.notify_waiters();
    }
}

fn not_found(kind: Kind, name: &StoreName) -> Error {
    Error::NotFound(format!("there is no {kind} named {name}; see weft {kind} list"))
}

impl weft_volume::Routes for Catalogue {
    fn owner(&self, volume: u64) -> Option<SocketAddr> {
        Routes::owner(self, volume)
    }

    fn session_of(&self, node: u64) -> Option<u64> {
        Routes::session_of(self, node)
    }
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
