//! One epoch of a shard: the right to make, seal and drop its extents and to set its checkpoint.
//!
//! Every change in the coordinator is conditional on the epoch, and every change to a file needs the replica's permit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};

use crate::append::SECTOR;
use crate::catalogue::*;
use crate::fabric::Shared;
use crate::limits::WATCH_INTERVAL;
use crate::member::Member;
use crate::request::Operation;
use crate::upkeep::DELETIONS_AT_ONCE;
use crate::{
    Copies, Error, Extent, ExtentId, ExtentStatus, Fabric, NodeId, Room, Sequence, ShardId, StreamKind, recovery,
};

/// A sealed file keeps an unused end of up to this fraction, since only a file of full size can be recycled.
pub(crate) const UNUSED_FRACTION_MAX: u32 = 32;
/// The cleaner counts on the space of what it drops, so it waits this long for other nodes to delete their files.
const DELETION_PATIENCE: Duration = Duration::from_millis(500);

pub struct Owner {
    pub(crate) fabric: Arc<Fabric>,
    shard: ShardId,
    pub(crate) epoch: u32,
    /// Of the owner key, as this owner wrote it.
    revision: Revision,
    copies: Mutex<Copies>,
    extents_made: AtomicU64,
    is_fenced: AtomicBool,
    /// The unsealed extents that something is still using. Any other was left behind by a failure.
    claimed: Mutex<BTreeSet<Sequence>>,
}

/// Keeps an unsealed extent from being recovered.
pub(crate) struct Claim {
    pub owner: Arc<Owner>,
    sequence: Sequence,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.owner.claimed.lock().remove(&self.sequence);
    }
}

impl Fabric {
    /// Makes the shard known and this node its holder, unless it is known.
    pub async fn create_shard(&self, shard: ShardId) -> Result<(), Error> {
        let build = || {
            let is_new = self.shared.may_write() && self.shared.owner_record(shard).is_none();
            Ok::<_, Error>(is_new.then(|| self.with_new_shard(Transaction::default(), shard)))
        };
        self.shared.change(build).await.map(drop)
    }

    /// Adds [`Fabric::create_shard`] to another change.
    pub fn with_new_shard(&self, transaction: Transaction, shard: ShardId) -> Transaction {
        self.with_shard_of(transaction, shard, self.shared.node)
    }

    /// As [`Fabric::with_new_shard`], for any node.
    pub fn with_shard_of(&self, transaction: Transaction, shard: ShardId, holder: NodeId) -> Transaction {
        let record = OwnerRecord { epoch: 0, holder };
        transaction.expect(owner_key(shard), None).put(owner_key(shard), record.encode())
    }

    /// Starts a new epoch and seals what the last one left open, so that everything acknowledged can be read. Gives
    /// [`Error::Fenced`] while another node holds the shard and has a lease.
    pub async fn own(self: &Arc<Self>, shard: ShardId, copies: Copies) -> Result<Arc<Owner>, Error> {
        let unknown = || Error::Damaged(format!("the coordinator does not know shard {shard}"));
        let owner = self.take_over(shard, copies).await?.ok_or_else(unknown)?;
        for (extent, recovered) in owner.recover_leftovers().await {
            match recovered {
                Err(error @ Error::Unavailable(_)) if extent.status().stream != StreamKind::Journal => {
                    tracing::warn!(%error, "it stays open until its disk is back");
                }
                recovered => recovered?,
            }
        }
        let this = Arc::downgrade(&owner);
        let world = self.shared.world.clone();
        self.shared.world.spawn(Box::pin(async move {
            loop {
                world.sleep(WATCH_INTERVAL).await;
                let Some(owner) = this.upgrade().filter(|owner| owner.enter().is_ok()) else { return };
                owner.recover_leftovers().await;
            }
        }));
        Ok(owner)
    }

    /// Deletes all that the shard stores. After a crash or an error, calling it again finishes the job.
    pub async fn delete_shard(self: &Arc<Self>, shard: ShardId) -> Result<(), Error> {
        let Some(owner) = self.take_over(shard, self.shared.copies(shard)).await? else { return Ok(()) };
        for extents in self.extents_of(shard).chunks(DELETIONS_AT_ONCE) {
            try_join_all(extents.iter().map(|extent| owner.drop_extent(extent))).await?;
        }
        let keys = [checkpoint_key(shard), copies_key(shard), owner_key(shard)];
        let delete = || match self.shared.owner_record(shard) {
            Some(_) => Ok::<_, Error>(Some(keys.iter().fold(owner.conditions()?, Transaction::delete))),
            None => Ok(None),
        };
        self.shared.change(delete).await?;
        self.owners.lock().remove(&shard);
        Ok(())
    }

    async fn take_over(self: &Arc<Self>, shard: ShardId, copies: Copies) -> Result<Option<Arc<Owner>>, Error> {
        self.owner(shard).into_iter().for_each(|old| old.fence());
        let (shared, key) = (&self.shared, owner_key(shard));
        let Some((OwnerRecord { mut epoch, .. }, mut revision)) = shared.owner_record(shard) else { return Ok(None) };
        if shared.may_write() {
            let raise = || {
                let (before, revision) = shared.owner_record(shard).ok_or(Error::Fenced)?;
                let mut raise = Transaction::default().expect(&key, Some(revision));
                if before.holder != shared.node && self.session_of(before.holder).is_some() {
                    return Err(Error::Fenced);
                } else if before.holder != shared.node {
                    raise = raise.expect(alive_key(before.holder), None);
                }
                if copies != shared.copies(shard) {
                    raise = raise.put(copies_key(shard), copies.encode());
                }
                epoch = before.epoch + 1;
                Ok(Some(raise.put(&key, OwnerRecord { epoch, holder: shared.node }.encode())))
            };
            revision = shared.change(raise).await?.expect("there is always something to commit");
        }
        let (extents_made, is_fenced, claimed) = Default::default();
        let (fabric, copies) = (self.clone(), Mutex::new(copies));
        let owner = Arc::new(Owner { fabric, shard, epoch, revision, copies, extents_made, is_fenced, claimed });
        self.owners.lock().insert(shard, Arc::downgrade(&owner));
        owner.notice_successor();
        Ok(Some(owner))
    }
}

impl Owner {
    pub fn shard(&self) -> ShardId {
        self.shard
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.into()
    }

    pub fn copies(&self) -> Copies {
        *self.copies.lock()
    }

    /// New extents follow at once, and sealed ones in the background.
    pub async fn set_copies(&self, copies: Copies) -> Result<(), Error> {
        self.put(&copies_key(self.shard), copies.encode()).await?;
        *self.copies.lock() = copies;
        Ok(())
    }

    pub fn room(&self) -> Room {
        self.fabric.room(self.copies())
    }

    /// From now on this owner starts nothing.
    pub fn fence(&self) {
        self.is_fenced.store(true, Ordering::SeqCst);
    }

    pub fn is_fenced(&self) -> bool {
        self.is_fenced.load(Ordering::SeqCst)
    }

    /// Whether no other node can have served the shard until now. If not, [`crate::Stream::confirm`] finds out.
    #[inline]
    pub fn is_surely_current(&self) -> bool {
        // In this order, since a new lease is trusted only after the mirror has fenced.
        self.shared().has_lease() && !self.is_fenced()
    }

    pub(crate) fn notice_successor(&self) {
        if self.shared().mirror.revision_of(&owner_key(self.shard)) != Some(self.revision) {
            self.fence();
        }
    }

    pub fn extent(&self, sequence: Sequence) -> Result<Arc<Extent>, Error> {
        let id = ExtentId { shard: self.shard, sequence };
        let is_succeeded = || self.fabric.is_clustered() && self.is_fenced();
        let absent =
            || if is_succeeded() { Error::Fenced } else { Error::Damaged(format!("extent {id} does not exist")) };
        self.fabric.extent(id).ok_or_else(absent)
    }

    /// Those that hold or may come to hold something, in order of sequence.
    pub fn extents(&self) -> Vec<ExtentStatus> {
        let extents = self.fabric.extents_of(self.shard);
        extents.iter().filter(|extent| extent.state() != State::Dropped).map(|extent| extent.status()).collect()
    }

    /// Empty after the coordinator was rebuilt, until one is set.
    pub fn checkpoint(&self) -> Option<Vec<u8>> {
        self.shared().mirror.entry(&checkpoint_key(self.shard)).map(|entry| entry.value)
    }

    /// In a cluster it waits for the coordinator as long as it must, since the shard would have to stop otherwise.
    pub async fn set_checkpoint(&self, root: Vec<u8>) -> Result<(), Error> {
        loop {
            match self.put(&checkpoint_key(self.shard), root.clone()).await {
                Err(Error::Coordinator(_)) if self.fabric.is_clustered() => {
                    self.shared().world.sleep(WATCH_INTERVAL / 4).await
                }
                stored => return stored,
            }
        }
    }

    async fn put(&self, key: &str, value: Vec<u8>) -> Result<(), Error> {
        let mirror = &self.shared().mirror;
        let build = || {
            let (conditions, is_new) = (self.conditions()?, mirror.entry(key).is_none_or(|entry| entry.value != value));
            Ok::<_, Error>(is_new.then(|| mirror.expect(conditions, key).put(key, value.clone())))
        };
        self.shared().change(build).await.map(drop)
    }

    /// Gives the extent's space back. Nothing may read it or append to it any more.
    pub async fn drop_extent(&self, extent: &Extent) -> Result<(), Error> {
        self.doom(extent).await?;
        let is_deleted = || {
            let map = self.shared().pool.map();
            extent.record().doomed.iter().all(|disk| !map.members.get(disk).is_some_and(Member::is_up))
        };
        self.shared().until(DELETION_PATIENCE, is_deleted).await;
        Ok(())
    }

    async fn doom(&self, extent: &Extent) -> Result<(), Error> {
        let doom = |record: &mut ExtentRecord| {
            record.state = State::Dropped;
            record.replicas.clone().into_iter().chain(record.incoming).for_each(|disk| record.doom(disk));
            self.conditions()
        };
        extent.update(doom).await?;
        if !self.fabric.is_clustered() {
            // What is left is deleted in the background.
            let _ = extent.purge().await;
        }
        Ok(())
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.fabric.shared
    }

    pub(crate) fn enter(&self) -> Result<(), Error> {
        if self.is_fenced() || !self.shared().may_write() { Err(Error::Fenced) } else { Ok(()) }
    }

    fn conditions(&self) -> Result<Transaction, Error> {
        self.enter().map(|()| Transaction::default().expect(owner_key(self.shard), Some(self.revision)))
    }

    fn claim(self: &Arc<Self>, sequence: Sequence) -> Option<Claim> {
        self.claimed.lock().insert(sequence).then(|| Claim { owner: self.clone(), sequence })
    }

    /// Seals the extents that an earlier epoch, or a failure in this one, has left open.
    async fn recover_leftovers(self: &Arc<Self>) -> Vec<(Arc<Extent>, Result<(), Error>)> {
        let is_unsealed = |extent: &Arc<Extent>| matches!(extent.state(), State::Creating | State::Open);
        let unsealed = Vec::from_iter(self.fabric.unsealed.lock().range(self.shard.extents()).copied());
        let recover = async |id: ExtentId| {
            let (_claim, extent) = (self.claim(id.sequence)?, self.fabric.extent(id).filter(is_unsealed)?);
            let recovered = recovery::recover(self, &extent).await;
            Some((extent, recovered))
        };
        join_all(unsealed.into_iter().map(recover)).await.into_iter().flatten().collect()
    }

    /// Makes an open extent with durable files.
    ///
    /// The key comes before the files, so that a crash leaves no file without one. It says `Open` only after them, so
    /// that a missing file of an open extent always means a loss.
    pub(crate) async fn create_extent(
        self: &Arc<Self>,
        stream: StreamKind,
        file_bytes: u32,
        is_zeroed: bool,
    ) -> Result<(Arc<Extent>, Claim), Error> {
        let shared = self.shared();
        let booking = shared.pool.book(shared.node, stream, file_bytes, self.copies(), || shared.world.random())?;
        let count = u32::try_from(self.extents_made.fetch_add(1, Ordering::Relaxed)).map_err(|_| Error::Fenced)?;
        let id = ExtentId { shard: self.shard, sequence: Sequence(self.epoch() << 32 | u64::from(count)) };
        let (claim, members) = (self.claim(id.sequence).ok_or(Error::Fenced)?, booking.members.clone());
        let (lagging, incoming, doomed, is_damaged) = Default::default();
        let (salt, state, replicas) = (shared.world.random(), State::Creating, booking.disks());
        let record = ExtentRecord { stream, salt, state, file_bytes, replicas, lagging, incoming, doomed, is_damaged };
        let list = || {
            let mut list = self.conditions()?.expect(extent_key(id), None).put(extent_key(id), record.encode());
            for member in &members {
                list = member.expect_unchanged(list, shared)?;
            }
            Ok::<_, Error>(self.fabric.extent(id).is_none().then_some(list))
        };
        shared.change(list).await?;
        drop(booking);

        let (extent, create) = (self.extent(id.sequence)?, Operation::Create { epoch: self.epoch, is_zeroed });
        let created = join_all(members.iter().map(|member| extent.ask(member, create, Vec::new()))).await;
        if let Some(fault) = created.into_iter().find_map(Result::err) {
            let error = fault.into();
            // If this fails too, it is a leftover.
            let _ = self.doom(&extent).await;
            if let Error::NoSpace = error {
                self.fabric.measure_all().await;
            }
            return Err(error);
        }
        let open = |record: &mut ExtentRecord| {
            if record.state == State::Creating {
                record.state = State::Open;
            }
            self.conditions()
        };
        extent.update(open).await.map(|()| (extent, claim))
    }

    /// Ends the extent at `length`, up to which each of `complete` has it durably. An empty one is dropped.
    pub(crate) async fn seal(
        &self,
        extent: &Arc<Extent>,
        (length, acknowledged): (u32, u32),
        complete: &[Member],
    ) -> Result<(), Error> {
        if length == SECTOR {
            return self.doom(extent).await;
        }
        self.enter()?;
        let whole_bytes = extent.status().file_bytes;
        let is_cut = whole_bytes.saturating_sub(length + SECTOR) > whole_bytes / UNUSED_FRACTION_MAX;
        let file_bytes = if is_cut { length + SECTOR } else { whole_bytes };
        let seal = Operation::Seal { epoch: self.epoch, length, acknowledged, file_bytes };
        let mark = async |member: &Member| extent.ask(member, seal, Vec::new()).await.ok().map(|_| member.id());
        let marked = join_all(complete.iter().filter(|member| member.is_up()).map(mark)).await;
        let store = |record: &mut ExtentRecord| {
            if matches!(record.state, State::Creating | State::Open) {
                record.state = State::Sealed { length, acknowledged };
                record.lagging = record.replicas.clone();
                if marked.iter().any(Option::is_some) {
                    record.file_bytes = file_bytes;
                    record.lagging.retain(|&disk| !marked.contains(&Some(disk)));
                } else {
                    record.lagging.retain(|&disk| complete.iter().all(|member| member.id() != disk));
                }
            }
            self.conditions()
        };
        extent.update(store).await
    }
}

impl Member {
    /// So that nothing new is listed on a disk after the order to drain it.
    pub(crate) fn expect_unchanged(&self, transaction: Transaction, shared: &Shared) -> Result<Transaction, Error> {
        if shared.mirror.revision_of(&disk_key(self.id())) != Some(self.revision) {
            return Err(Error::Unavailable(format!("disk {:?} has changed", self.record.name)));
        }
        Ok(transaction.expect(disk_key(self.id()), Some(self.revision)))
    }
}
