//! The open end of an extent. Appends are written side by side and acknowledged in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weft_disk::{Buffer, File, Flush};

use crate::append::{Draft, Kind, SECTOR};
use crate::member::Member;
use crate::{Error, Extent, Owner, StreamKind, label};

/// The label at the start of a replica and the seal at its end.
pub(crate) const OVERHEAD_BYTES: u32 = 2 * SECTOR;
/// Small enough that a journal write behind one of them hardly waits.
const ZEROING_BYTES: u32 = 256 << 10;

pub(crate) struct Tail {
    pub extent: Arc<Extent>,
    pub file_bytes: u32,
    replicas: Vec<(Arc<Member>, Arc<dyn File>)>,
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
    /// With `is_zeroed`, new files are written once beforehand, so that no later flush has to change their metadata.
    pub async fn create(
        owner: &Owner,
        stream: StreamKind,
        file_bytes: u32,
        is_zeroed: bool,
    ) -> Result<Arc<Self>, Error> {
        let prepare = async |extent: &Extent, member: &Arc<Member>| {
            let fresh = member.create(extent.id, file_bytes).await?;
            if is_zeroed && !fresh.is_recycled {
                let zeros = zeros();
                for offset in (0..file_bytes).step_by(ZEROING_BYTES as usize) {
                    let part = zeros.slice(..ZEROING_BYTES.min(file_bytes - offset) as usize);
                    fresh.file.write(offset.into(), vec![part], Flush::Later).await?;
                }
            }
            fresh.file.write(0, vec![label::encode(&extent.label())], Flush::Later).await?;
            fresh.file.flush().await?;
            member.disk()?.flush().await?;
            Ok((member.clone(), fresh.file))
        };
        let (extent, replicas) = owner.create_extent(stream, file_bytes, prepare).await?;
        let progress =
            Mutex::new(Progress { reserved: SECTOR, acknowledged: SECTOR, content_end: SECTOR, ..Progress::default() });
        Ok(Arc::new(Self { extent, file_bytes, replicas, progress, changed: Notify::new() }))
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

    /// `None` if the append does not fit, or the extent does not have `copies` healthy replicas.
    pub fn reserve(self: &Arc<Self>, draft: &Draft<'_>, copies: u64) -> Option<Slot> {
        let mut progress = self.progress.lock();
        let (start, end) = (progress.reserved, progress.reserved + draft.header.total_bytes());
        let is_sound =
            self.replicas.len() as u64 == copies && self.replicas.iter().all(|(member, _)| member.is_healthy());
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
    pub async fn seal(&self, owner: &Owner) -> Result<(), Error> {
        self.progress.lock().is_closed = true;
        let length = self
            .wait(|progress| {
                (progress.writes_in_flight == 0).then_some(progress.acknowledged.min(progress.content_end))
            })
            .await;
        let members: Vec<_> = self.replicas.iter().map(|(member, _)| member.clone()).collect();
        owner.seal(&self.extent, length, &members).await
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
        let write = async |(member, file): &(Arc<Member>, Arc<dyn File>)| {
            file.write(start.into(), parts.clone(), Flush::Now).await.map_err(|error| member.blame(&error)).is_ok()
        };
        self.is_durable = !join_all(tail.replicas.iter().map(write)).await.contains(&false);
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

fn zeros() -> Bytes {
    let mut zeros = Buffer::with_capacity(ZEROING_BYTES as usize);
    zeros.put_bytes(0, ZEROING_BYTES as usize);
    zeros.freeze()
}
