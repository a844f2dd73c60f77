//! The open end of an extent. Appends are written side by side and acknowledged in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::append::{Draft, Kind, SECTOR};
use crate::member::Member;
use crate::owner::Claim;
use crate::request::Operation;
use crate::{DiskId, Error, Extent, Owner, StreamKind};

/// The label at the start of a replica and the seal at its end.
pub(crate) const OVERHEAD_BYTES: u32 = 2 * SECTOR;

pub(crate) struct Tail {
    pub extent: Arc<Extent>,
    pub file_bytes: u32,
    disks: Vec<DiskId>,
    members: Vec<Member>,
    claim: Claim,
    progress: Mutex<Progress>,
    changed: Notify,
}

#[derive(Default)]
struct Progress {
    reserved: u32,
    acknowledged: u32,
    /// Starts and ends of appends that are durable but follow one that is not yet.
    early: BTreeMap<u32, u32>,
    writes_in_flight: usize,
    /// Where the first append that failed begins. Nothing from there on is acknowledged.
    failed_at: Option<u32>,
    is_closed: bool,
    /// The end of the last append that is not a confirmation.
    content_end: u32,
    appends: u32,
    first_used: Duration,
}

/// How a tail has been used so far.
pub(crate) struct Usage {
    pub bytes: u32,
    pub appends: u32,
    pub since: Duration,
    /// Whether the last append has content and is acknowledged, which after a crash nothing would show.
    pub is_unconfirmed: bool,
}

/// A place for one append. Unless it is written, the extent ends before it.
pub(crate) struct Slot {
    tail: Arc<Tail>,
    start: u32,
    end: u32,
    is_durable: bool,
}

impl Tail {
    pub async fn create(
        owner: &Arc<Owner>,
        stream: StreamKind,
        file_bytes: u32,
        is_zeroed: bool,
    ) -> Result<Arc<Self>, Error> {
        let (extent, claim) = owner.create_extent(stream, file_bytes, is_zeroed).await?;
        let (disks, mut members) = (extent.record().replicas, extent.members());
        if members.len() < disks.len() {
            return Err(Error::Unavailable("a disk was removed".into()));
        }
        // The network is the longer way, so it starts first.
        members.reverse();
        let progress =
            Mutex::new(Progress { reserved: SECTOR, acknowledged: SECTOR, content_end: SECTOR, ..Progress::default() });
        Ok(Arc::new(Self { extent, file_bytes, disks, members, claim, progress, changed: Notify::new() }))
    }

    /// Whether appends can go here, and would have the copies that they should.
    pub fn is_sound(&self) -> bool {
        !self.progress.lock().is_closed && self.extent.shared.pool.map().suits(&self.disks, self.claim.owner.copies())
    }

    /// Whether every replica says that it has not been fenced. A successor must fence one before it serves anything.
    pub async fn is_unfenced(&self) -> bool {
        let confirm = Operation::Confirm { epoch: self.claim.owner.epoch };
        let answers = join_all(self.members.iter().map(|member| self.extent.ask(member, confirm, Vec::new()))).await;
        answers.iter().all(Result::is_ok) && !self.progress.lock().is_closed
    }

    pub fn usage(&self) -> Usage {
        let Progress { reserved, appends, first_used, content_end, acknowledged, .. } = *self.progress.lock();
        Usage {
            bytes: reserved,
            appends,
            since: first_used,
            is_unconfirmed: appends > 0 && content_end == acknowledged && reserved == acknowledged,
        }
    }

    /// `None` if the append does not fit, or the extent is not sound.
    pub fn reserve(self: &Arc<Self>, draft: &Draft<'_>) -> Option<Slot> {
        let (is_sound, mut progress) = (self.is_sound(), self.progress.lock());
        let (start, end) = (progress.reserved, progress.reserved + draft.header.total_bytes());
        if progress.is_closed || !is_sound || end + SECTOR > self.file_bytes {
            return None;
        }
        if progress.appends == 0 {
            progress.first_used = self.extent.shared.world.monotonic();
        }
        progress.reserved = end;
        progress.appends += 1;
        progress.writes_in_flight += 1;
        if draft.header.kind == Kind::Content {
            progress.content_end = end;
        }
        Some(Slot { tail: self.clone(), start, end, is_durable: false })
    }

    /// Waits for the appends under way, and seals after the last acknowledged content.
    pub async fn seal(&self) -> Result<(), Error> {
        self.progress.lock().is_closed = true;
        let length = |progress: &Progress| match progress.failed_at {
            _ if progress.writes_in_flight > 0 => None,
            // What a replica has of the failed append may speak of all that was acknowledged.
            Some(_) => Some(progress.acknowledged),
            None => Some(progress.content_end),
        };
        let length = self.wait(length).await;
        self.claim.owner.seal(&self.extent, (length, length), &self.extent.members()).await
    }

    async fn wait<T>(&self, outcome: impl Fn(&Progress) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(outcome) = outcome(&self.progress.lock()) {
                return outcome;
            }
            changed.await;
        }
    }
}

impl Slot {
    /// Gives the append's offset once it is acknowledged. After `None` it must be sent to another extent.
    pub async fn write(mut self, draft: &Draft<'_>) -> Option<u32> {
        let (tail, start, end) = (self.tail.clone(), self.start, self.end);
        let parts = draft.encode(tail.extent.site(start), tail.progress.lock().acknowledged);
        let append = Operation::Append { epoch: tail.claim.owner.epoch, offset: start };
        let written = join_all(tail.members.iter().map(|member| tail.extent.ask(member, append, parts.clone()))).await;
        self.is_durable = written.iter().all(Result::is_ok);
        drop(self);
        tail.wait(|progress| match progress.failed_at {
            Some(failed_at) if failed_at < end => Some(None),
            _ => (progress.acknowledged >= end).then_some(Some(start)),
        })
        .await
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let progress = &mut *self.tail.progress.lock();
        progress.writes_in_flight -= 1;
        if self.is_durable {
            progress.early.insert(self.start, self.end);
            while let Some(end) = progress.early.remove(&progress.acknowledged) {
                progress.acknowledged = end;
            }
        } else {
            progress.is_closed = true;
            progress.failed_at = Some(progress.failed_at.unwrap_or(u32::MAX).min(self.start));
        }
        self.tail.changed.notify_waiters();
    }
}
