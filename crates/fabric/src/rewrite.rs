//! Giving a sealed extent a complete, verified replica on one of this node's disks, and only then giving others up.
//!
//! A new copy is `incoming` in the extent's key while it is made. Only the disk's own node makes it a replica, and a
//! file is deleted only after a later change has doomed it, so no commit that was thought lost can revive it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weft_coordinator::Transaction;
use weft_disk::Flush;

use crate::append::{Header, Kind, SECTOR};
use crate::catalogue::{ExtentRecord, State};
use crate::fabric::Shared;
use crate::host::Replica;
use crate::member::Member;
use crate::plan::Plan;
use crate::request::{Fault, Operation};
use crate::{DiskId, Error, Extent, Step, Walk};

const PIECE_BYTES: u32 = 1 << 20;
/// So that a disk that stalls for a moment does not put the work off for long.
const REST_MAX: Duration = Duration::from_secs(1);

/// While clients use this node's disks, background work rests for a multiple of the time that it has worked.
pub(crate) struct Pace<'a> {
    shared: &'a Shared,
    rest_factor: u32,
    since: Duration,
    bytes: u32,
}

impl<'a> Pace<'a> {
    pub fn new(shared: &'a Shared, rest_factor: u32) -> Self {
        Self { shared, rest_factor, since: shared.world.monotonic(), bytes: 0 }
    }

    async fn after(&mut self, bytes: u32) -> Result<(), Error> {
        let world = &self.shared.world;
        self.bytes += bytes;
        if self.bytes >= PIECE_BYTES {
            if self.shared.has_clients.swap(false, Ordering::Relaxed) {
                world.sleep(REST_MAX.min((world.monotonic() - self.since) * self.rest_factor)).await;
            }
            (self.since, self.bytes) = (world.monotonic(), 0);
        }
        if self.shared.may_write() { Ok(()) } else { Err(Error::Fenced) }
    }
}

/// One job on a sealed extent.
pub(crate) struct Rewrite<'a> {
    extent: &'a Arc<Extent>,
    member: &'a Member,
    replica: Replica<'a>,
    length: u32,
    acknowledged: u32,
    pace: Pace<'a>,
}

impl<'a> Rewrite<'a> {
    pub fn new(extent: &'a Arc<Extent>, member: &'a Member, rest_factor: u32) -> Result<Self, Error> {
        let (State::Sealed { length, acknowledged }, Some(store)) = (extent.state(), member.store()) else {
            return Err(overtaken());
        };
        let (replica, pace) = (Replica { extent, store }, Pace::new(&extent.shared, rest_factor));
        Ok(Self { extent, member, replica, length, acknowledged, pace })
    }

    /// Makes a new copy, which takes the place of `replaced`, if `is_wanted` still accepts the record.
    pub async fn add(
        mut self,
        replaced: Option<DiskId>,
        is_wanted: impl Fn(&ExtentRecord) -> bool,
    ) -> Result<(), Error> {
        let (extent, member, disk) = (self.extent, self.member, self.member.id());
        let claim = |record: &mut ExtentRecord| {
            let is_free = record.incoming.is_none() && record.disks().all(|other| other != disk);
            if record.incoming != Some(disk) && !(is_free && record.state != State::Dropped && is_wanted(record)) {
                return Err(overtaken());
            }
            record.incoming = Some(disk);
            member.expect_unchanged(Transaction::default(), &extent.shared)
        };
        extent.update(claim).await?;
        let added = async {
            self.copy().await?;
            let is_damaged = self.complete().await?;
            self.settle(is_damaged, replaced).await
        };
        let added = added.await;
        if added.is_err() {
            // If this fails too, the next look at the extent finds the claim.
            let _ = extent.abandon_copy(disk).await;
        }
        added
    }

    /// Verifies a replica that is listed, gives it what it lacks, and then gives up the copies that are too many.
    pub async fn review(mut self) -> Result<(), Error> {
        let (extent, disk) = (self.extent, self.member.id());
        if !self.replica.store.holds(extent.id) {
            extent.mark_lagging(disk).await?;
            if let Err(error) = self.copy().await {
                // What it has of the extent came from the others just now, and another disk may have room.
                let give_up = |record: &mut ExtentRecord| {
                    if matches!(error, Error::NoSpace) && record.lagging.contains(&disk) {
                        record.doom(disk);
                    }
                    Ok(Transaction::default())
                };
                return extent.update(give_up).await.and(Err(error));
            }
        }
        let is_damaged = self.complete().await?;
        self.settle(is_damaged, None).await
    }

    async fn settle(&self, is_damaged: bool, replaced: Option<DiskId>) -> Result<(), Error> {
        let (shared, disk) = (&self.extent.shared, self.member.id());
        let settle = |record: &mut ExtentRecord| {
            if record.incoming.take_if(|incoming| *incoming == disk).is_some() {
                // Of copies that are equally good, the first are kept.
                let at = record.replicas.iter().position(|&other| Some(other) == replaced);
                record.replicas.insert(at.unwrap_or(record.replicas.len()), disk);
                record.replicas.sort_by_key(|&other| Some(other) == replaced);
            } else if !record.replicas.contains(&disk) {
                return Err(overtaken());
            }
            record.lagging.retain(|&other| other != disk);
            record.is_damaged = is_damaged;
            let surplus = Plan::new(&shared.pool.map(), record, shared.copies(self.extent.id.shard)).surplus();
            if !surplus.contains(&disk) {
                surplus.into_iter().for_each(|disk| record.doom(disk));
            }
            Ok(Transaction::default())
        };
        self.extent.update(settle).await
    }

    /// The other replicas that answer, the complete ones first.
    fn sources(&self) -> Vec<Member> {
        let mut members = self.extent.members();
        members.retain(|it| it.id() != self.member.id() && (it.is_up() || it.store().is_some()));
        members
    }

    /// Copies what can be read, unverified. One bad sector does not hold up the rest.
    async fn copy(&mut self) -> Result<(), Error> {
        let (Replica { extent, store }, mut sources) = (self.replica, self.sources());
        let lagging = extent.record().lagging;
        // So that repair reads from all nodes alike.
        let complete = sources.iter().take_while(|it| it.is_up() && !lagging.contains(&it.id())).count();
        sources[..complete].rotate_left(extent.site(0).salt as usize % complete.max(1));
        self.read(&sources, 0, SECTOR).await?.ok_or_else(unreachable)?;
        let file = {
            let mut permit = self.replica.gate().write_owned().await;
            let record = extent.record();
            if record.incoming != Some(store.id) && !record.replicas.contains(&store.id) {
                return Err(overtaken());
            }
            *permit = None;
            self.replica.blamed(store.note_coordinator(&extent.shared)).await?;
            self.replica.blamed(store.create(extent.id, record.file_bytes)).await?.file
        };
        for offset in (SECTOR..self.length).step_by(PIECE_BYTES as usize) {
            let bytes = PIECE_BYTES.min(self.length - offset);
            let mut pieces = Vec::from_iter(self.read(&sources, offset, bytes).await?);
            if pieces.is_empty() {
                for sector in (offset..offset + bytes).step_by(SECTOR as usize) {
                    pieces.extend(self.read(&sources, sector, SECTOR).await?);
                }
            }
            for (offset, piece) in pieces {
                self.change(file.write(offset.into(), vec![piece], Flush::Later)).await?;
            }
            extent.shared.repaired_bytes.fetch_add(bytes.into(), Ordering::Relaxed);
            self.pace.after(bytes).await?;
        }
        Ok(())
    }

    async fn read(&self, sources: &[Member], offset: u32, bytes: u32) -> Result<Option<(u32, bytes::Bytes)>, Error> {
        for source in sources {
            match self.extent.read_sectors(source, offset, bytes, true).await {
                Ok(piece) if piece.len() == bytes as usize => return Ok(Some((offset, piece))),
                Ok(_) | Err(Fault::Io(_)) => {}
                Err(fault) => return Err(fault.into()),
            }
        }
        Ok(None)
    }

    /// Writes to the replica's file, unless that may have been deleted and given to another extent.
    async fn change(&self, change: impl Future<Output = std::io::Result<()>>) -> Result<(), Error> {
        let _permit = self.replica.gate().read_owned().await;
        let (record, disk) = (self.extent.record(), self.member.id());
        if record.incoming != Some(disk) && !record.replicas.contains(&disk) {
            return Err(overtaken());
        }
        Ok(self.replica.blamed(change).await?)
    }

    /// Makes the replica as good as all together, and durable. Says whether some replica may still lack something
    /// that was acknowledged.
    async fn complete(&mut self) -> Result<bool, Error> {
        let (Replica { extent, store }, record) = (self.replica, self.extent.record());
        let was_complete = record.replicas.contains(&store.id) && !record.lagging.contains(&store.id);
        *self.replica.gate().write().await = None;
        let mut first_hole = self.level(vec![self.member.clone()]).await?;
        let mut has_unread = false;
        if first_hole.is_some() || record.is_damaged {
            let sources = self.sources();
            let is_complete = |it: &Member| !record.lagging.contains(&it.id());
            let has_witness =
                was_complete || sources.iter().any(is_complete) || !extent.members().iter().any(is_complete);
            has_unread = sources.len() + 1 < extent.members().len() && record.is_damaged;
            if !has_witness && first_hole.is_some() {
                return Err(unreachable());
            }
            first_hole = self.level([vec![self.member.clone()], sources].concat()).await?;
        }
        let mark = self.replica.read(self.length, SECTOR, true).await.unwrap_or_default();
        let is_marked = Header::parse(&mark, extent.site(self.length)).is_some_and(|mark| mark.kind == Kind::Seal);
        if !was_complete || !is_marked || !self.replica.has_label().await {
            let finish = async {
                let file = store.open(extent.id).await?;
                store.resize(extent.id, &*file, record.file_bytes).await?;
                self.replica.mark(&*file, self.length, self.acknowledged, record.file_bytes).await?;
                self.replica.label(&*file).await
            };
            if !store.holds(extent.id) {
                return Err(overtaken());
            }
            self.change(finish).await?;
        }
        Ok(has_unread || first_hole.is_some_and(|offset| offset < self.acknowledged))
    }

    /// Verifies every append on each of `members`, and gives them what only another has intact. Returns where the first
    /// is that none has, or 0 if a disk gave an error. Fails unless the first member ends up with all the others.
    async fn level(&mut self, members: Vec<Member>) -> Result<Option<u32>, Error> {
        let (mut walk, mut first_hole) = (Walk::new(self.extent.clone(), members, 0..self.length, true), None);
        if walk.readers.first().is_none_or(|reader| reader.member.id() != self.member.id()) {
            return Err(overtaken());
        }
        while let Some(step) = walk.step().await {
            let found = match step {
                Step::Append(found) => found,
                Step::Gap { offset, .. } => {
                    first_hole.get_or_insert(offset);
                    continue;
                }
            };
            let (intact, lacking) = walk.compare(found.offset, found.header).await;
            self.pace.after(found.total_bytes()).await?;
            let Some(intact) = intact else {
                first_hole.get_or_insert(found.offset);
                continue;
            };
            for reader in lacking.into_iter().map(|index| &walk.readers[index]).filter(|reader| !reader.is_lost) {
                match self
                    .extent
                    .ask(&reader.member, Operation::Mend { offset: found.offset }, vec![intact.clone()])
                    .await
                {
                    Ok(_) => self.extent.note_healed(&reader.member, found.offset),
                    Err(fault) if reader.member.id() == self.member.id() => return Err(fault.into()),
                    Err(_) => {}
                }
            }
        }
        // What a disk did not give may be there, however late in the extent it is.
        let lagging = self.extent.record().lagging;
        let has_read_error =
            walk.readers.iter().any(|it| it.unknown_at.is_some() && !lagging.contains(&it.member.id()));
        let first_hole = first_hole.map(|offset| if has_read_error { 0 } else { offset });
        if walk.readers.iter().any(|reader| reader.is_lost) { Err(unreachable()) } else { Ok(first_hole) }
    }
}

impl Extent {
    pub(crate) async fn mark_lagging(&self, disk: DiskId) -> Result<(), Error> {
        let mark = |record: &mut ExtentRecord| {
            if record.replicas.contains(&disk) && !record.lagging.contains(&disk) {
                record.lagging.push(disk);
            }
            Ok(Transaction::default())
        };
        self.update(mark).await
    }

    pub(crate) async fn abandon_copy(&self, disk: DiskId) -> Result<(), Error> {
        let abandon = |record: &mut ExtentRecord| {
            if record.incoming == Some(disk) {
                record.doom(disk);
            }
            Ok(Transaction::default())
        };
        self.update(abandon).await
    }
}

fn overtaken() -> Error {
    Error::Unavailable("the extent has changed meanwhile".into())
}

fn unreachable() -> Error {
    Error::Unavailable("no disk with a complete copy answers".into())
}
