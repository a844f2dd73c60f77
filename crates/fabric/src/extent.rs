//! One extent: its record in the coordinator, and reading from its replicas.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_disk::Buffer;

use crate::append::{SECTOR, Site};
use crate::catalogue::{ExtentRecord, State, extent_key};
use crate::fabric::Shared;
use crate::label::ReplicaLabel;
use crate::member::{Member, Standing};
use crate::request::{Fault, Operation};
use crate::{Error, ExtentId, Sequence, StreamKind};

/// Reads of one stretch of this many bytes go to one replica, and the next stretch to another.
const STRIPE_BYTES: u32 = 4 << 20;

pub struct Extent {
    pub(crate) id: ExtentId,
    pub(crate) shared: Arc<Shared>,
    /// The record, and its key's revision until the key is deleted. Only the mirror sets it.
    pub(crate) stored: Mutex<(ExtentRecord, Option<Revision>)>,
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
        ReplicaLabel { cluster: self.shared.cluster.id, extent: self.id, stream, salt }
    }

    /// The disks that should have a replica: first those that are up, of those the complete, of those the local.
    pub(crate) fn members(&self) -> Vec<Member> {
        self.ranked().into_iter().map(|(_, member)| member).collect()
    }

    fn ranked(&self) -> Vec<([bool; 3], Member)> {
        let (map, stored) = (self.shared.pool.map(), self.stored.lock());
        let members = stored.0.replicas.iter().filter_map(|disk| map.members.get(disk));
        let rank = |it: &Member| [!it.is_up(), stored.0.lagging.contains(&it.id()), it.store().is_none()];
        let mut ranked: Vec<_> =
            members.filter(|it| it.standing != Standing::Removed).map(|it| (rank(it), it.clone())).collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked
    }

    /// In the order in which to try them for a read at `offset`.
    fn in_turn(&self, offset: u32) -> impl Iterator<Item = ([bool; 3], Member)> + use<> {
        let mut ranked = self.ranked();
        let best = ranked.iter().take_while(|(rank, _)| *rank == ranked[0].0).count();
        ranked[..best].rotate_left((offset / STRIPE_BYTES) as usize % best.max(1));
        ranked.into_iter()
    }

    /// Of those, the ones that are up and complete.
    pub(crate) fn sound_members(&self, offset: u32) -> impl Iterator<Item = Member> + use<> {
        self.in_turn(offset).filter(|&([is_down, is_lagging, _], _)| !is_down && !is_lagging).map(|(_, member)| member)
    }

    /// Whether a crash may have left this byte on some replicas only, which is put right without help.
    pub fn may_be_uneven(&self, offset: u32) -> bool {
        let ExtentRecord { state, ref lagging, .. } = self.stored.lock().0;
        !lagging.is_empty() || matches!(state, State::Sealed { acknowledged, .. } if offset >= acknowledged)
    }

    /// Changes the record, if the transaction that `change` gives holds too. It runs again after a conflict or a
    /// timeout, so it must see for itself whether its work is done.
    pub(crate) async fn update(
        &self,
        mut change: impl FnMut(&mut ExtentRecord) -> Result<Transaction, Error>,
    ) -> Result<(), Error> {
        let build = || {
            let (before, revision) = self.stored.lock().clone();
            let (key, mut record) = (extent_key(self.id), before.clone());
            let mut transaction = change(&mut record)?.expect(&key, revision);
            let is_needed = record.state != State::Dropped || !record.doomed.is_empty();
            transaction.changes.push((key, is_needed.then(|| record.encode())));
            Ok((record != before && revision.is_some()).then_some(transaction))
        };
        self.shared.change(build).await.map(drop)
    }

    /// The sectors that hold a range, and where in them it starts.
    async fn read_around(self: &Arc<Self>, member: &Member, offset: u32, bytes: u32) -> Result<(Bytes, usize), Fault> {
        let skipped = offset % SECTOR;
        let whole_bytes = (skipped + bytes).next_multiple_of(SECTOR);
        let sectors = self.read_sectors(member, offset - skipped, whole_bytes, false).await?;
        if sectors.len() < (skipped + bytes) as usize {
            return Err(Fault::Io("the file is too short".into()));
        }
        Ok((sectors, skipped as usize))
    }

    pub(crate) async fn read_from(self: &Arc<Self>, member: &Member, offset: u32, bytes: u32) -> Result<Bytes, Fault> {
        let (sectors, skipped) = self.read_around(member, offset, bytes).await?;
        Ok(sectors.slice(skipped..skipped + bytes as usize))
    }

    /// Reads from one replica. The caller must verify what it uses, and turn to [`Extent::read`] if that fails.
    pub async fn read_unverified(self: &Arc<Self>, offset: u32, bytes: u32) -> Option<Bytes> {
        let (_, member) = self.in_turn(offset).next()?;
        self.read_from(&member, offset, bytes).await.ok()
    }

    /// Gives a copy that `is_right` accepts. If the first one tried is wrong, every wrong copy is mended.
    pub async fn read(
        self: &Arc<Self>,
        offset: u32,
        bytes: u32,
        is_right: impl Fn(&[u8]) -> bool,
    ) -> Result<Bytes, Error> {
        match self.read_unverified(offset, bytes).await {
            Some(copy) if is_right(&copy) => Ok(copy),
            _ => Box::pin(self.read_and_mend(offset, bytes, &is_right)).await,
        }
    }

    /// The range as each disk that should have it gives it, with the disk's name.
    pub async fn read_every_copy(self: &Arc<Self>, offset: u32, bytes: u32) -> Vec<(String, Option<Bytes>)> {
        let mut copies = Vec::new();
        for member in self.members() {
            copies.push((member.record.name.clone(), self.read_from(&member, offset, bytes).await.ok()));
        }
        copies
    }

    async fn read_and_mend(
        self: &Arc<Self>,
        offset: u32,
        bytes: u32,
        is_right: &dyn Fn(&[u8]) -> bool,
    ) -> Result<Bytes, Error> {
        let range = format!("{bytes} bytes at {offset} of extent {}", self.id);
        loop {
            let replicas = self.record().replicas;
            let (mut right, mut wrong, mut was_read, mut was_asked) = (None, Vec::new(), true, true);
            for member in self.members() {
                if right.is_some() && !member.is_up() {
                    break;
                }
                match self.read_from(&member, offset, bytes).await {
                    Ok(copy) if is_right(&copy) => right = Some(copy),
                    Err(Fault::Unreachable(_)) => was_asked = false,
                    other => {
                        was_read &= other.is_ok();
                        wrong.push(member);
                    }
                }
            }
            if let Some(right) = right {
                for member in wrong.iter().filter(|member| member.is_up()) {
                    self.mend(member, offset, &right).await;
                }
                return Ok(right);
            } else if self.record().replicas != replicas {
                continue;
            } else if !was_asked {
                return Err(Error::Unavailable(format!("a disk that has {range} cannot be reached")));
            } else if self.shared.peering.is_some() {
                // Other nodes may have moved or dropped it.
                self.shared.catch_up().await?;
                if self.record().replicas != replicas {
                    continue;
                }
            }
            if self.state() == State::Dropped && self.shared.peering.is_some() {
                return Err(Error::Fenced);
            }
            if self.shared.damaged_reads.fetch_add(1, Ordering::Relaxed).saturating_add(1).is_power_of_two() {
                tracing::error!("no disk has a good copy of {range}");
            }
            self.shared.doubt(self.id);
            return Err(match was_read {
                true => Error::Damaged(format!("every copy of {range} is damaged")),
                false => Error::Unreadable(format!("no disk gives a good copy of {range}")),
            });
        }
    }

    /// Overwrites a range of one replica. The rest of the sectors stays, as it may be the only good copy of that.
    async fn mend(self: &Arc<Self>, member: &Member, offset: u32, right: &[u8]) {
        let _mending = self.shared.mending.lock().await;
        let mut around = self.read_around(member, offset, right.len() as u32).await;
        for other in self.members().iter().filter(|other| other.is_up()) {
            if let Err(Fault::Io(_)) = around {
                around = self.read_around(other, offset, right.len() as u32).await;
            }
        }
        let Ok((sectors, skipped)) = around else { return };
        let mut mended = Buffer::with_capacity(sectors.len());
        mended.put_slice(&sectors);
        mended.pad();
        mended[skipped..][..right.len()].copy_from_slice(right);
        let mend = Operation::Mend { offset: offset - skipped as u32 };
        if self.ask(member, mend, vec![mended.freeze()]).await.is_ok() {
            self.note_healed(member, offset);
        }
    }

    pub(crate) fn note_healed(&self, member: &Member, offset: u32) {
        let record = self.record();
        let was_complete = record.replicas.contains(&member.id()) && !record.lagging.contains(&member.id());
        if was_complete && (self.shared.healed_reads.fetch_add(1, Ordering::Relaxed) + 1).is_power_of_two() {
            tracing::warn!(disk = ?member.record.name, extent = %self.id, offset, "repaired damaged data from another copy");
        }
    }
}
