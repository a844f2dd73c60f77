//! Moving copies from fuller disks to this node's emptier ones, when a disk has joined and now and then.
//!
//! A copy on the node that owns its shard stays on that node while it has room.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::catalogue::ExtentRecord;
use crate::member::{Member, Standing};
use crate::plan::Plan;
use crate::pool::Map;
use crate::repair::REST_FACTOR;
use crate::rewrite::Rewrite;
use crate::{DiskId, ExtentId, Fabric};

const INTERVAL: Duration = Duration::from_secs(600);
/// A move must leave its source this much fuller than its target, so that nothing moves back.
const MARGIN: f64 = 1.02;
/// Above this, evenness matters more than locality.
pub(crate) const LOCAL_FULLNESS_MAX: f64 = 0.75;
/// Moves between two looks at what needs repair.
const MOVES_PER_ROUND: usize = 16;

#[derive(Default)]
pub(crate) struct Balance {
    /// Those that were there at the last look.
    disks: BTreeSet<DiskId>,
    due: Duration,
    /// Extents that could move at the last look, in random order.
    candidates: Vec<ExtentId>,
}

pub(crate) fn fullness(member: &Member, change_bytes: i64) -> f64 {
    member.used_bytes.saturating_add_signed(change_bytes) as f64 / member.size.capacity_bytes.max(1) as f64
}

impl Balance {
    /// Says whether there is more to do.
    pub async fn round(&mut self, fabric: &Fabric) -> bool {
        let (shared, map) = (&fabric.shared, fabric.shared.pool.map());
        let now = shared.world.monotonic();
        self.disks.retain(|&disk| map.standing(disk) <= Standing::Away);
        if map.sound().filter(|member| self.disks.insert(member.id())).count() > 0 {
            self.due = now;
        }
        if self.candidates.is_empty() && now >= self.due {
            self.due = now + INTERVAL;
            fabric
                .scan(|it| self.candidates.extend(fabric.choose_move(&map, it.id, &it.record()).map(|_| it.id)))
                .await;
            self.candidates.sort_by_cached_key(|_| shared.world.random());
        }
        for id in self.candidates.split_off(self.candidates.len().saturating_sub(MOVES_PER_ROUND)) {
            let Some(has_moved) = fabric.move_replica(id, Fabric::choose_move).await else { continue };
            // Its move may have made room for others, and what was open may be sealed by then.
            let pause = if has_moved { Duration::ZERO } else { INTERVAL / 100 };
            self.due = self.due.min(now + pause);
        }
        !self.candidates.is_empty()
    }
}

/// Gives the replica to give up, and the local disk to take its place.
type Choice = for<'a> fn(&Fabric, &'a Map, ExtentId, &'a ExtentRecord) -> Option<(DiskId, &'a Member)>;

impl Fabric {
    /// Says whether the move has succeeded, if `choose` wants one.
    pub(crate) async fn move_replica(&self, id: ExtentId, choose: Choice) -> Option<bool> {
        let (extent, map) = (self.extent(id)?, self.shared.pool.map());
        let before = extent.record();
        let (source, target) = choose(self, &map, id, &before)?;
        let moved = async { Rewrite::new(&extent, target, REST_FACTOR)?.add(Some(source), |it| *it == before).await };
        Some(moved.await.is_ok())
    }

    fn choose_move<'a>(&self, map: &'a Map, id: ExtentId, record: &ExtentRecord) -> Option<(DiskId, &'a Member)> {
        let is_free = |it: &&Member| it.store().is_some() && record.disks().all(|disk| disk != it.id());
        let target = map.sound().filter(is_free).min_by(|a, b| fullness(a, 0).total_cmp(&fullness(b, 0)))?;
        let (plan, bytes) = (Plan::new(map, record, self.shared.copies(id.shard)), i64::from(record.file_bytes));
        if !plan.is_settled() || target.spare_bytes() <= bytes as u64 {
            return None;
        }
        let holder = self.shared.owner_record(id.shard).map(|(owner, _)| owner.holder);
        let may_go = |source: &&&Member| {
            let is_local = Some(source.record.node) == holder && fullness(source, 0) < LOCAL_FULLNESS_MAX;
            (!is_local || source.record.node == target.record.node)
                && plan.may_replace(source, target)
                && fullness(source, -bytes) >= fullness(target, bytes) * MARGIN
        };
        let source = plan.kept.iter().filter(may_go).max_by(|a, b| fullness(a, 0).total_cmp(&fullness(b, 0)))?;
        Some((source.id(), target))
    }
}
