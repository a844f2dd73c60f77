//! One epoch of a shard: the right to make, seal and drop its extents and to set its checkpoint.
//!
//! Every change in the coordinator is conditional on the epoch. A new owner first waits for all that the old one has
//! sent to the disks, and the old one starts nothing more.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard};
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_disk::Flush;

use crate::append::{Draft, Kind, SECTOR};
use crate::catalogue::{ExtentRecord, OwnerRecord, State, checkpoint_key, owner_key};
use crate::member::Member;
use crate::{Copies, Error, Extent, ExtentId, ExtentStatus, Fabric, Room, Sequence, ShardId, StreamKind, recovery};

/// A sealed file keeps an unused end of up to this fraction, since only a file of full size can be recycled.
const UNUSED_FRACTION_MAX: u32 = 32;

pub struct Owner {
    pub(crate) fabric: Arc<Fabric>,
    shard: ShardId,
    epoch: u32,
    /// Of the owner key, as this owner wrote it.
    revision: Revision,
    copies: Mutex<Copies>,
    extents_made: AtomicU64,
    is_fenced: AtomicBool,
    /// Read-locked by whatever writes to the shard's files.
    working: RwLock<()>,
}

impl Fabric {
    /// Makes the shard known, unless it is.
    pub async fn create_shard(&self, shard: ShardId) -> Result<(), Error> {
        let (key, coordinator) = (owner_key(shard), &self.shared.coordinator);
        if self.shared.may_write() && coordinator.get(&key).await?.is_none() {
            coordinator
                .commit(Transaction::default().expect(&key, None).put(key, OwnerRecord { epoch: 0 }.encode()))
                .await?;
        }
        Ok(())
    }

    /// Starts a new epoch and seals what the last one left open, so that everything acknowledged can be read.
    pub async fn own(self: &Arc<Self>, shard: ShardId, copies: Copies) -> Result<Arc<Owner>, Error> {
        let unknown = || Error::Damaged(format!("the coordinator does not know shard {shard}"));
        let owner = self.take_over(shard, copies).await?.ok_or_else(unknown)?;
        let mut unsealed = self.extents_of(shard);
        unsealed.retain(|extent| matches!(extent.state(), State::Creating | State::Open));
        // Not `try_join_all`: a recovery that was dropped half-way could still write during the next one.
        join_all(unsealed.iter().map(|extent| recovery::recover(&owner, extent)))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        Ok(owner)
    }

    /// Deletes all that the shard stores. After a crash or an error, calling it again finishes the job.
    pub async fn delete_shard(self: &Arc<Self>, shard: ShardId) -> Result<(), Error> {
        /// Extents dropped at once, so that their flushes are shared.
        const AT_ONCE: usize = 16;
        let Some(owner) = self.take_over(shard, Copies::Auto).await? else { return Ok(()) };
        for extents in self.extents_of(shard).chunks(AT_ONCE) {
            try_join_all(extents.iter().map(|extent| owner.drop_extent(extent))).await?;
        }
        self.shared
            .coordinator
            .commit(owner.conditions().delete(checkpoint_key(shard)).delete(owner_key(shard)))
            .await?;
        self.owners.lock().remove(&shard);
        Ok(())
    }

    async fn take_over(self: &Arc<Self>, shard: ShardId, copies: Copies) -> Result<Option<Arc<Owner>>, Error> {
        if let Some(old) = self.owner(shard) {
            old.fence().await;
        }
        let (key, coordinator) = (owner_key(shard), &self.shared.coordinator);
        let Some(entry) = coordinator.get(&key).await? else { return Ok(None) };
        let (mut epoch, mut revision) = (OwnerRecord::decode(&entry.value)?.epoch, entry.revision);
        if self.shared.may_write() {
            epoch += 1;
            let raise = Transaction::default().expect(&key, Some(revision)).put(key, OwnerRecord { epoch }.encode());
            revision = coordinator.commit(raise).await?;
        }
        let owner = Arc::new(Owner {
            fabric: self.clone(),
            shard,
            epoch,
            revision,
            copies: Mutex::new(copies),
            extents_made: AtomicU64::new(0),
            is_fenced: AtomicBool::new(false),
            working: RwLock::new(()),
        });
        self.owners.lock().insert(shard, Arc::downgrade(&owner));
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
    pub fn set_copies(&self, copies: Copies) {
        *self.copies.lock() = copies;
    }

    pub fn room(&self) -> Room {
        self.fabric.room(self.copies())
    }

    /// Ends this owner's writing, and waits for what it has under way.
    pub async fn fence(&self) {
        self.is_fenced.store(true, Ordering::SeqCst);
        drop(self.working.write().await);
    }

    pub fn extent(&self, sequence: Sequence) -> Result<Arc<Extent>, Error> {
        let id = ExtentId { shard: self.shard, sequence };
        let extent = self.fabric.extents.read().get(&id).cloned();
        extent.ok_or_else(|| Error::Damaged(format!("extent {id} does not exist")))
    }

    /// Those that hold or may come to hold something, in order of sequence.
    pub fn extents(&self) -> Vec<ExtentStatus> {
        let extents = self.fabric.extents_of(self.shard);
        extents.iter().filter(|extent| extent.state() != State::Dropped).map(|extent| extent.status()).collect()
    }

    pub async fn checkpoint(&self) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.fabric.shared.coordinator.get(&checkpoint_key(self.shard)).await?.map(|entry| entry.value))
    }

    pub async fn set_checkpoint(&self, root: Vec<u8>) -> Result<(), Error> {
        let _working = self.enter()?;
        self.fabric.shared.coordinator.commit(self.conditions().put(checkpoint_key(self.shard), root)).await?;
        Ok(())
    }

    /// Gives the extent's space back. Nothing may read it or append to it any more.
    pub async fn drop_extent(&self, extent: &Extent) -> Result<(), Error> {
        let _working = self.enter()?;
        let _changing = extent.changing.lock().await;
        let mut record = extent.record();
        if record.state != State::Dropped {
            record.state = State::Dropped;
            record.keep_only(Vec::new());
            extent.store(self.conditions(), record).await?;
        }
        self.fabric.purge(extent).await
    }

    pub(crate) fn enter(&self) -> Result<RwLockReadGuard<'_, ()>, Error> {
        let may_write = || !self.is_fenced.load(Ordering::SeqCst) && self.fabric.shared.may_write();
        self.working.try_read().ok().filter(|_| may_write()).ok_or(Error::Fenced)
    }

    fn conditions(&self) -> Transaction {
        Transaction::default().expect(owner_key(self.shard), Some(self.revision))
    }

    /// Makes an open extent, each of whose files `prepare` has made durable.
    ///
    /// The key comes before the files, so that a crash leaves no file without one. It says `Open` only after them, so
    /// that a missing file of an open extent always means a loss.
    pub(crate) async fn create_extent<T>(
        &self,
        stream: StreamKind,
        file_bytes: u32,
        prepare: impl AsyncFn(&Extent, &Arc<Member>) -> io::Result<T>,
    ) -> Result<(Arc<Extent>, Vec<T>), Error> {
        let _working = self.enter()?;
        let shared = &self.fabric.shared;
        let count = u32::try_from(self.extents_made.fetch_add(1, Ordering::Relaxed)).map_err(|_| Error::Fenced)?;
        let id = ExtentId { shard: self.shard, sequence: Sequence(self.epoch() << 32 | u64::from(count)) };
        let members = shared.pool.book(id, stream, file_bytes, self.copies(), &[])?;
        let replicas = members.iter().map(|member| member.record.id).collect();
        let salt = shared.world.random();
        let record =
            ExtentRecord { stream, salt, state: State::Creating, file_bytes, layout: 0, replicas, doomed: Vec::new() };
        let extent = Arc::new(Extent::new(shared.clone(), id, record.clone(), None));
        self.fabric.extents.write().insert(id, extent.clone());
        let created = async {
            let _changing = extent.changing.lock().await;
            extent.store(self.conditions(), record.clone()).await?;
            let prepare_one =
                async |member: &Arc<Member>| prepare(&extent, member).await.map_err(|error| member.blame(&error));
            let prepared =
                join_all(members.iter().map(prepare_one)).await.into_iter().collect::<Result<Vec<_>, _>>()?;
            extent.store(self.conditions(), ExtentRecord { state: State::Open, ..record }).await?;
            Ok(prepared)
        };
        match created.await {
            Ok(prepared) => Ok((extent, prepared)),
            Err(error) => {
                // If this fails too, the next epoch drops it.
                let _ = self.drop_extent(&extent).await;
                shared.pool.measure().await;
                Err(error)
            }
        }
    }

    /// Ends the extent at `length`, up to which each of `members` has it durably. An empty one is dropped.
    pub(crate) async fn seal(&self, extent: &Extent, length: u32, members: &[Arc<Member>]) -> Result<(), Error> {
        if length == SECTOR {
            return self.drop_extent(extent).await;
        }
        let _working = self.enter()?;
        let _changing = extent.changing.lock().await;
        let mut record = extent.record();
        let is_cut = record.file_bytes - (length + SECTOR) > record.file_bytes / UNUSED_FRACTION_MAX;
        let mark = Draft::new(Kind::Seal, &[], &[]).encode(extent.site(length), length);
        for member in members.iter().filter(|member| member.is_healthy()) {
            let marked = async {
                let file = member.open(extent.id).await?;
                file.write(length.into(), mark.clone(), Flush::Now).await?;
                if is_cut {
                    file.truncate((length + SECTOR).into()).await?;
                    file.flush().await?;
                    member.book(extent.id, length + SECTOR);
                }
                Ok(())
            };
            if let Err(error) = marked.await {
                member.blame(&error);
            }
        }
        record.state = State::Sealed { length };
        record.file_bytes = if is_cut { length + SECTOR } else { record.file_bytes };
        let mut kept = record.replicas.clone();
        kept.retain(|&disk| members.iter().any(|member| member.record.id == disk));
        record.keep_only(kept);
        self.fabric.shared.pool.summarise();
        extent.store(self.conditions(), record).await
    }
}
