//! One extent: its record in the coordinator, and reading from its replicas.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_disk::{Buffer, Flush};

use crate::append::{SECTOR, Site};
use crate::catalogue::{ExtentRecord, State, extent_key};
use crate::fabric::Shared;
use crate::label::ReplicaLabel;
use crate::member::{Member, is_shortage};
use crate::{Error, ExtentId, Sequence, StreamKind};

/// Reads of one stretch of this many bytes go to one replica, and the next stretch to another.
const STRIPE_BYTES: u32 = 4 << 20;

pub struct Extent {
    pub(crate) id: ExtentId,
    pub(crate) shared: Arc<Shared>,
    /// The record, and its key's revision unless the key does not exist.
    stored: Mutex<(ExtentRecord, Option<Revision>)>,
    /// Held to change the record, and to write to a file anywhere but at an open tail.
    pub(crate) changing: tokio::sync::Mutex<()>,
    /// From where the replicas may differ, if recovery was not allowed to complete them.
    uneven_from: AtomicU32,
}

#[derive(Clone, Copy, Debug)]
pub struct ExtentStatus {
    pub sequence: Sequence,
    pub stream: StreamKind,
    pub is_sealed: bool,
    /// What one replica takes of its disk.
    pub file_bytes: u32,
}

impl Extent {
    pub(crate) fn new(shared: Arc<Shared>, id: ExtentId, record: ExtentRecord, revision: Option<Revision>) -> Self {
        Self {
            id,
            shared,
            stored: Mutex::new((record, revision)),
            changing: tokio::sync::Mutex::new(()),
            uneven_from: AtomicU32::new(u32::MAX),
        }
    }

    pub(crate) fn record(&self) -> ExtentRecord {
        self.stored.lock().0.clone()
    }

    pub(crate) fn state(&self) -> State {
        self.stored.lock().0.state
    }

    pub fn status(&self) -> ExtentStatus {
        let ExtentRecord { stream, state, file_bytes, .. } = self.stored.lock().0;
        ExtentStatus {
            sequence: self.id.sequence,
            stream,
            is_sealed: matches!(state, State::Sealed { .. }),
            file_bytes,
        }
    }

    pub(crate) fn site(&self, offset: u32) -> Site {
        Site { extent: self.id, salt: self.stored.lock().0.salt, offset }
    }

    pub(crate) fn label(&self) -> ReplicaLabel {
        let ExtentRecord { stream, salt, .. } = self.stored.lock().0;
        ReplicaLabel { cluster: self.shared.cluster, extent: self.id, stream, salt }
    }

    /// The disks that should have a replica, healthy ones first.
    pub(crate) fn members(&self) -> Vec<Arc<Member>> {
        let stored = self.stored.lock();
        let mut members: Vec<_> =
            stored.0.replicas.iter().filter_map(|&id| self.shared.pool.member(id)).cloned().collect();
        members.sort_by_key(|member| !member.is_healthy());
        members
    }

    /// The healthy disks that do have one.
    pub(crate) fn holders(&self) -> Vec<Arc<Member>> {
        let mut members = self.members();
        members.retain(|member| member.is_healthy() && member.holds(self.id));
        members
    }

    /// Seals it in memory alone, for a fabric that may not write.
    pub(crate) fn assume_sealed(&self, length: u32, acknowledged: u32) {
        self.stored.lock().0.state = State::Sealed { length };
        self.uneven_from.store(acknowledged, Ordering::Relaxed);
    }

    /// Whether a crash may have left this byte on some replicas only, which the next start puts right.
    pub fn may_be_uneven(&self, offset: u32) -> bool {
        offset >= self.uneven_from.load(Ordering::Relaxed)
    }

    /// Stores `record` if `conditions` hold and nobody else has changed it. A dropped extent with no files left loses
    /// its key. The caller holds [`Extent::changing`].
    pub(crate) async fn store(&self, conditions: Transaction, record: ExtentRecord) -> Result<(), Error> {
        let (key, coordinator) = (extent_key(self.id), &self.shared.coordinator);
        let value = (record.state != State::Dropped || !record.doomed.is_empty()).then(|| record.encode());
        let mut transaction = conditions.expect(&key, self.stored.lock().1);
        transaction.changes.push((key.clone(), value.clone()));
        let revision = match coordinator.commit(transaction).await {
            Ok(revision) => value.map(|_| revision),
            // This change, or an earlier one that seemed to fail, may have happened.
            Err(error) => match coordinator.get(&key).await? {
                entry if entry.as_ref().map(|entry| &entry.value) == value.as_ref() => {
                    entry.map(|entry| entry.revision)
                }
                Some(entry) => {
                    *self.stored.lock() = (ExtentRecord::decode(&entry.value)?, Some(entry.revision));
                    return Err(error.into());
                }
                None => {
                    self.stored.lock().1 = None;
                    return Err(error.into());
                }
            },
        };
        *self.stored.lock() = (record, revision);
        Ok(())
    }

    /// Deletes the doomed files that can be reached. The caller holds [`Extent::changing`].
    pub(crate) async fn purge(&self) -> Result<(), Error> {
        let mut record = self.record();
        // A stale copy is better than none.
        if record.state != State::Dropped && self.holders().is_empty() {
            return Ok(());
        }
        let doomed = std::mem::take(&mut record.doomed);
        for &disk in &doomed {
            let member = self.shared.pool.member(disk).filter(|member| member.is_healthy());
            let is_gone = match member {
                Some(member) => member
                    .delete(self.id, self.shared.world.monotonic())
                    .await
                    .map_err(|error| member.blame(&error))
                    .is_ok(),
                None => false,
            };
            record.doomed.extend((!is_gone).then_some(disk));
        }
        self.shared.pool.summarise();
        if record.doomed == doomed { Ok(()) } else { self.store(Transaction::default(), record).await }
    }

    /// Whether nothing is left of it, on disks or in the coordinator.
    pub(crate) fn is_gone(&self) -> bool {
        matches!(*self.stored.lock(), (ExtentRecord { state: State::Dropped, .. }, None))
    }

    /// Whole sectors from one replica; short at the end of its file.
    pub(crate) async fn read_sectors(&self, member: &Member, offset: u32, bytes: u32) -> io::Result<Bytes> {
        member.open(self.id).await?.read(offset.into(), bytes as usize).await
    }

    /// The sectors that hold a range, and where in them it starts.
    async fn read_around(&self, member: &Member, offset: u32, bytes: u32) -> io::Result<(Bytes, usize)> {
        let skipped = offset % SECTOR;
        let sectors = self.read_sectors(member, offset - skipped, (skipped + bytes).next_multiple_of(SECTOR)).await?;
        if sectors.len() < (skipped + bytes) as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok((sectors, skipped as usize))
    }

    async fn read_from(&self, member: &Member, offset: u32, bytes: u32) -> io::Result<Bytes> {
        let (sectors, skipped) = self.read_around(member, offset, bytes).await?;
        Ok(sectors.slice(skipped..skipped + bytes as usize))
    }

    /// Reads from one replica. The caller must verify what it uses, and turn to [`Extent::read`] if that fails.
    pub async fn read_unverified(&self, offset: u32, bytes: u32) -> Option<Bytes> {
        let members = self.members();
        let healthy = members.iter().filter(|member| member.is_healthy()).count();
        let member = members.get((offset / STRIPE_BYTES) as usize % healthy.max(1))?;
        self.read_from(member, offset, bytes).await.ok()
    }

    /// Gives a copy that `is_right` accepts. If the first one tried is wrong, every wrong copy is mended.
    pub async fn read(&self, offset: u32, bytes: u32, is_right: impl Fn(&[u8]) -> bool) -> Result<Bytes, Error> {
        match self.read_unverified(offset, bytes).await {
            Some(copy) if is_right(&copy) => Ok(copy),
            _ => Box::pin(self.read_and_mend(offset, bytes, &is_right)).await,
        }
    }

    /// The range as each disk that should have it gives it, with the disk's name.
    pub async fn read_every_copy(&self, offset: u32, bytes: u32) -> Vec<(String, io::Result<Bytes>)> {
        let mut copies = Vec::new();
        for member in self.members() {
            copies.push((member.record.name.clone(), self.read_from(&member, offset, bytes).await));
        }
        copies
    }

    async fn read_and_mend(&self, offset: u32, bytes: u32, is_right: &dyn Fn(&[u8]) -> bool) -> Result<Bytes, Error> {
        let (mut right, mut wrong, mut was_read, mut was_asked) = (None, Vec::new(), true, true);
        for member in self.members() {
            match self.read_from(&member, offset, bytes).await {
                Ok(copy) if is_right(&copy) => right = Some(copy),
                other => {
                    was_read &= other.is_ok();
                    was_asked &= member.disk().is_ok() && !other.as_ref().is_err_and(is_shortage);
                    wrong.push(member);
                }
            }
        }
        let Some(right) = right else {
            let range = format!("{bytes} bytes at {offset} of extent {}", self.id);
            if self.shared.damaged_reads.fetch_add(1, Ordering::Relaxed).saturating_add(1).is_power_of_two() {
                tracing::error!("no disk has a good copy of {range}");
            }
            return Err(match (was_read, was_asked) {
                (true, _) => Error::Damaged(format!("every copy of {range} is damaged")),
                (_, true) => Error::Unreadable(format!("no disk gives a good copy of {range}")),
                _ => Error::Unavailable(format!("a disk that has {range} cannot be reached")),
            });
        };
        for member in wrong.iter().filter(|member| member.is_healthy() && member.holds(self.id)) {
            if let Err(error) = self.mend(member, offset, &right).await {
                member.blame(&error);
            }
        }
        Ok(right)
    }

    /// Overwrites a range of one replica. The rest of the sectors stays, as it may be the only good copy of that.
    async fn mend(&self, member: &Member, offset: u32, right: &[u8]) -> io::Result<()> {
        let _changing = self.changing.lock().await;
        if !self.shared.may_write() || !self.record().replicas.contains(&member.record.id) {
            return Ok(());
        }
        let mut around = self.read_around(member, offset, right.len() as u32).await;
        for other in self.members() {
            if around.is_err() {
                around = self.read_around(&other, offset, right.len() as u32).await;
            }
        }
        let Ok((sectors, skipped)) = around else { return Ok(()) };
        let mut mended = Buffer::with_capacity(sectors.len());
        mended.put_slice(&sectors);
        mended.pad();
        mended[skipped..][..right.len()].copy_from_slice(right);
        member
            .open(self.id)
            .await?
            .write(u64::from(offset) - skipped as u64, vec![mended.freeze()], Flush::Now)
            .await?;
        if self.shared.healed_reads.fetch_add(1, Ordering::Relaxed).saturating_add(1).is_power_of_two() {
            tracing::warn!(disk = ?member.record.name, extent = %self.id, offset, "repaired damaged data from another copy");
        }
        Ok(())
    }
}
