//! This node's part in keeping every sealed extent at its shard's number of copies.
//!
//! The node that is to get a copy fetches it, least protected extents first and one piece at a time. So all nodes work
//! at once, none has to be told, and after a crash the keys say what is left to do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weft_coordinator::Transaction;

use crate::balance::Balance;
use crate::catalogue::ExtentRecord;
use crate::limits::SCAN_STEP;
use crate::member::{Member, Standing};
use crate::plan::{Need, Plan};
use crate::pool::Map;
use crate::rewrite::Rewrite;
use crate::{DiskId, Error, Extent, ExtentId, Fabric};

const INTERVAL: Duration = Duration::from_millis(500);
/// All extents are looked at when a disk or a setting has changed, and this often in any case.
const SURVEY_INTERVAL: Duration = Duration::from_secs(60);
/// The list of jobs is made anew after this, so that a more urgent one does not wait behind it.
const ROUND_TIME_MAX: Duration = Duration::from_secs(10);
/// Making that list takes at most one part in this many of the time, however large the pool and restless its disks.
const PLANNING_FRACTION: u32 = 10;
/// After this, any node may do a job that the one whose turn it was has not begun.
const TURN_PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// With clients at work, repair takes a quarter of the time.
pub(crate) const REST_FACTOR: u32 = 3;

#[derive(Default)]
struct Repair {
    /// Extents that may need something, with when that was first seen, and when this node may try.
    needy: BTreeMap<ExtentId, (Duration, Duration)>,
    /// The map's generation and the shards' settings at the last survey, and its time.
    surveyed: Option<((u64, u64), Duration)>,
    next_plan: Duration,
    balance: Balance,
}

enum Job {
    Tidy,
    /// A replica's file has vanished from this disk.
    Confess(DiskId),
    /// An earlier run of this node was making a copy on this disk.
    Abandon(DiskId),
    Review(Member),
    Add(Member),
}

impl Fabric {
    pub(crate) fn start_repair(self: &Arc<Self>) {
        let mut repair = Repair::default();
        self.repeat(async move |fabric| {
            let has_worked =
                repair.round(fabric).await || fabric.fetch_hot_extents().await || repair.balance.round(fabric).await;
            let least = repair.next_plan.saturating_sub(fabric.shared.world.monotonic());
            fabric.pause(if has_worked { least } else { least.max(INTERVAL) })
        });
    }

    fn outline(&self) -> (u64, u64) {
        (self.shared.pool.map().generation, self.shared.mirror.policies.load(Ordering::Relaxed))
    }

    /// `None` if the extent needs nothing. Otherwise its protection, and the job if it is this node's.
    fn job(&self, map: &Map, extent: &Extent, is_overdue: bool) -> Option<(usize, Option<Job>)> {
        let record = extent.record();
        let plan = Plan::new(map, &record, self.shared.copies(extent.id.shard));
        let local = |disk: DiskId| map.members.get(&disk).filter(|it| it.is_up() && it.store().is_some());
        let is_vanished = |it: &&Member| extent.status().is_sealed && it.store().is_some_and(|it| !it.holds(extent.id));
        if let Some(member) = plan.readable().find(is_vanished) {
            return Some((0, Some(Job::Confess(member.id()))));
        } else if let Some(member) = record.incoming.and_then(local) {
            return Some((0, Some(Job::Abandon(member.id()))));
        }
        // With no replica here, another node's scrub will find it.
        let is_doubted = self.shared.doubted.lock().contains(&extent.id) && extent.status().is_sealed;
        let review = plan.readable().find(|it| is_doubted && it.store().is_some()).cloned().map(Job::Review);
        let Some(need) = plan.need() else { return review.map(|review| (0, Some(review))) };
        let job = match need {
            Need::Tidying => {
                let first = map.members.values().find(|member| member.may_copy).map(|member| member.record.node);
                (is_overdue || first == Some(self.shared.node)).then_some(Job::Tidy)
            }
            Need::CatchUp(disk) | Need::Trim(disk) => local(disk).cloned().map(Job::Review),
            Need::Copy if record.incoming.is_some() || !extent.members().first().is_some_and(is_source) => None,
            Need::Copy => {
                let target = plan.target(extent.id, |member| !is_overdue || member.store().is_some());
                target.filter(|member| member.store().is_some()).cloned().map(Job::Add)
            }
        };
        Some((plan.protection(), job.or(review)))
    }

    async fn perform(&self, extent: &Arc<Extent>, job: Job) -> Result<(), Error> {
        let shared = &self.shared;
        match job {
            Job::Tidy => extent.update(|record| Ok(tidy(&shared.pool.map(), record))).await,
            Job::Abandon(disk) => extent.abandon_copy(disk).await,
            Job::Confess(disk) => extent.mark_lagging(disk).await,
            Job::Review(member) => {
                Rewrite::new(extent, &member, REST_FACTOR)?.review().await?;
                shared.doubted.lock().remove(&extent.id);
                Ok(())
            }
            Job::Add(member) => {
                let is_wanted = |record: &ExtentRecord| {
                    let map = shared.pool.map();
                    let plan = Plan::new(&map, record, shared.copies(extent.id.shard));
                    plan.need() == Some(Need::Copy) && plan.targets().any(|target| target.id() == member.id())
                };
                Rewrite::new(extent, &member, REST_FACTOR)?.add(None, is_wanted).await
            }
        }
    }
}

/// A failed disk of this node may still give what it has.
fn is_source(member: &Member) -> bool {
    member.is_up() || member.store().is_some()
}

fn tidy(map: &Map, record: &mut ExtentRecord) -> Transaction {
    if let Some(disk) = record.incoming.filter(|&disk| !map.may_copy(disk)) {
        record.doom(disk);
    }
    let removed: Vec<_> = record.disks().filter(|&disk| map.standing(disk) == Standing::Removed).collect();
    removed.into_iter().for_each(|disk| record.forget(disk));
    Transaction::default()
}

impl Repair {
    /// Says whether a job was done.
    async fn round(&mut self, fabric: &Fabric) -> bool {
        let (shared, outline) = (&fabric.shared, fabric.outline());
        let (world, started, map) = (&shared.world, shared.world.monotonic(), shared.pool.map());
        let mut suspects = std::mem::take(&mut *shared.mirror.touched.lock());
        suspects.extend(shared.doubted.lock().iter());
        let is_news = self.surveyed.is_none_or(|(before, _)| before != outline);
        if is_news || self.surveyed.is_some_and(|(_, time)| started >= time + SURVEY_INTERVAL) {
            self.surveyed = Some((outline, started));
            let survey = |extent: &Arc<Extent>| {
                // A disk that has come back may have what was lacking.
                if is_news && extent.stored.lock().0.is_damaged {
                    shared.doubt(extent.id);
                }
                suspects.extend(fabric.job(&map, extent, false).map(|_| extent.id));
            };
            fabric.scan(survey).await;
        }
        suspects.extend(self.needy.keys());
        let mut jobs = Vec::new();
        for (count, id) in suspects.into_iter().enumerate() {
            let (since, earliest) = self.needy.remove(&id).unwrap_or((started, started));
            let is_overdue = started >= since + TURN_PATIENCE;
            match fabric.extent(id).and_then(|extent| fabric.job(&map, &extent, is_overdue)) {
                Some((protection, job)) => {
                    self.needy.insert(id, (since, earliest));
                    // Its own turn comes first, and each node goes through the others' in an order of its own.
                    let is_borrowed = || fabric.extent(id).and_then(|it| fabric.job(&map, &it, false)?.1).is_none();
                    jobs.extend(
                        job.filter(|_| earliest <= started)
                            .map(|_| (protection, is_borrowed(), world.random(), id, is_overdue)),
                    );
                }
                None => drop(shared.doubted.lock().remove(&id)),
            }
            if count % SCAN_STEP == SCAN_STEP - 1 {
                world.yield_now().await;
            }
        }
        jobs.sort_unstable();
        self.next_plan = started + (world.monotonic() - started) * PLANNING_FRACTION;
        let mut has_worked = false;
        for (.., id, is_overdue) in jobs {
            let Some(extent) = fabric.extent(id) else { continue };
            let Some((_, Some(job))) = fabric.job(&shared.pool.map(), &extent, is_overdue) else { continue };
            let before = extent.stored.lock().1;
            match fabric.perform(&extent, job).await {
                Ok(()) if extent.stored.lock().1 != before => has_worked = true,
                outcome => {
                    tracing::debug!(extent = %id, ?outcome, "repair must wait");
                    // The longer it has been in need, the longer the pause.
                    let (now, (since, earliest)) = (world.monotonic(), self.needy.entry(id).or_default());
                    *earliest = now + ((now - *since) / 4).clamp(RETRY_PAUSE, SURVEY_INTERVAL);
                }
            }
            let is_outdated = fabric.outline() != outline || world.monotonic() >= started + ROUND_TIME_MAX;
            if (is_outdated && world.monotonic() >= self.next_plan) || !shared.may_write() {
                return true;
            }
        }
        has_worked
    }
}
