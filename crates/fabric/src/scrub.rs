//! Reading every sealed replica on this node's disks at intervals, so that rot is mended while another copy is good.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use weft_coordinator::Transaction;
use weft_coordinator::record::Record;

use crate::catalogue::{SCRUB_KEY, ScrubRecord, scrub_key};
use crate::limits::{SCAN_STEP, WATCH_INTERVAL};
use crate::rewrite::Rewrite;
use crate::{DiskId, Error, ExtentId, Fabric, Sequence, ShardId};

/// With clients at work, a scrub takes a tenth of the time.
const REST_FACTOR: u32 = 9;
/// How much a restart repeats, and how long each disk has its turn.
const STINT: Duration = Duration::from_secs(60);
const FIRST: ExtentId = ExtentId { shard: ShardId(0), sequence: Sequence(0) };

impl Fabric {
    /// Has every disk start a pass now.
    pub async fn start_scrubbing(&self) -> Result<(), Error> {
        self.shared.commit(Transaction::default().put(SCRUB_KEY, Vec::new())).await.map(drop)
    }

    /// The disk's record, with a pass begun if one was asked for after its last change.
    pub(crate) fn scrub_record(&self, disk: DiskId) -> Option<ScrubRecord> {
        let (record, revision) = self.shared.mirror.get::<ScrubRecord>(&scrub_key(disk)).unzip();
        if self.shared.mirror.revision_of(SCRUB_KEY) <= revision { record } else { Some(self.begun(record)) }
    }

    fn begun(&self, before: Option<ScrubRecord>) -> ScrubRecord {
        let started_unix_seconds = self.shared.world.unix_nanos() / 1_000_000_000;
        ScrubRecord {
            started_unix_seconds,
            next: Some(FIRST),
            has_ended_once: before.is_some_and(|it| it.has_ended_once),
        }
    }

    pub(crate) fn start_scrub(self: &Arc<Self>, interval: Duration) {
        self.repeat(async move |fabric| {
            for store in fabric.shared.pool.stores().iter().filter(|store| store.is_healthy()) {
                if let Err(error) = fabric.scrub(store.id, interval).await {
                    tracing::debug!(%error, "the scrub must wait");
                }
            }
            fabric.pause(WATCH_INTERVAL / 2)
        });
    }

    async fn scrub(&self, disk: DiskId, interval: Duration) -> Result<(), Error> {
        let (shared, key, begun) = (&self.shared, scrub_key(disk), self.begun(None));
        let asked = shared.mirror.revision_of(SCRUB_KEY);
        let mut record = match self.scrub_record(disk) {
            None => ScrubRecord { next: None, ..begun },
            Some(record) if record.next.is_some() => record,
            // The clock may also have been set back.
            Some(record) if record.started_unix_seconds.abs_diff(begun.started_unix_seconds) >= interval.as_secs() => {
                self.begun(Some(record))
            }
            Some(_) => return Ok(()),
        };
        let deadline = shared.world.monotonic() + STINT;
        while let Some(next) = record.next.filter(|_| shared.world.monotonic() < deadline) {
            record.next = self.scrub_from(disk, next).await?;
            record.has_ended_once |= record.next.is_none();
        }
        let store = || {
            let record = if asked == shared.mirror.revision_of(SCRUB_KEY) { record } else { self.begun(Some(record)) };
            Ok::<_, Error>(Some(shared.mirror.expect(Transaction::default(), &key).put(&key, record.encode())))
        };
        shared.change(store).await.map(drop)
    }

    /// Verifies at most one replica, and says where to go on.
    async fn scrub_from(&self, disk: DiskId, from: ExtentId) -> Result<Option<ExtentId>, Error> {
        let is_here = |it: &crate::Extent| it.status().is_sealed && it.stored.lock().0.replicas.contains(&disk);
        let last = {
            let extents = self.extents.read();
            let mut step = extents.range(from..).take(SCAN_STEP).map(|(_, extent)| extent);
            step.clone().find(|extent| is_here(extent)).or(step.by_ref().last()).cloned()
        };
        let (Some(extent), map) = (last, self.shared.pool.map()) else { return Ok(None) };
        if let Some(member) = map.members.get(&disk).filter(|_| is_here(&extent)) {
            match async { Rewrite::new(&extent, member, REST_FACTOR)?.review().await }.await {
                Err(Error::Fenced) => return Err(Error::Fenced),
                // Repair tries once more, and the pass goes on.
                Err(_) => self.shared.doubt(extent.id),
                Ok(()) => {}
            }
        }
        self.shared.world.yield_now().await;
        Ok(self.extents.read().range((Bound::Excluded(extent.id), Bound::Unbounded)).next().map(|(&id, _)| id))
    }
}
