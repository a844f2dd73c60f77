//! Moving copies from fuller disks to this node's emptier ones, when a disk has joined and now and then.
//!
//! A copy on the node that owns its shard stays on that node while it has room.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::catalogue::{ExtentRecord, State};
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
const LOCAL_FULLNESS_MAX: f64 = 0.75;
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

fn fullness(member: &Member, change_bytes: i64) -> f64 {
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
            let (Some(extent), map) = (fabric.extent(id), shared.pool.map()) else { continue };
            let before = extent.record();
            let Some((source, target)) = fabric.choose_move(&map, id, &before) else { continue };
            let moved =
                async { Rewrite::new(&extent, target, REST_FACTOR)?.add(Some(source), |it| *it == before).await };
            // Its move may have made room for others, and what was open may be sealed by then.
            let pause = if moved.await.is_ok() { Duration::ZERO } else { INTERVAL / 100 };
            self.due = self.due.min(now + pause);
        }
        !self.candidates.is_empty()
    }
}

impl Fabric {
    /// The replica to give up, and the local disk to take its place.
    fn choose_move<'a>(&self, map: &'a Map, id: ExtentId, record: &ExtentRecord) -> Option<(DiskId, &'a Member)> {
        let is_free = |it: &&Member| it.store().is_some() && record.disks().all(|disk| disk != it.id());
        let target = map.sound().filter(is_free).min_by(|a, b| fullness(a, 0).total_cmp(&fullness(b, 0)))?;
        let (plan, bytes) = (Plan::new(map, record, self.shared.copies(id.shard)), i64::from(record.file_bytes));
        let is_settled = matches!(record.state, State::Sealed { .. })
            && record.incoming.is_none()
            && !record.is_damaged
            && plan.kept.len() == plan.asked()
            && plan.kept.iter().all(|it| it.standing == Standing::Sound)
            && plan.need().is_none();
        if !is_settled || target.spare_bytes() <= bytes as u64 {
            return None;
        }
        let holder = self.shared.owner_record(id.shard).map(|(owner, _)| owner.holder);
        let may_go = |source: &&&Member| {
            let mut others = plan.kept.iter().filter(|other| other.id() != source.id());
            let is_local = Some(source.record.node) == holder && fullness(source, 0) < LOCAL_FULLNESS_MAX;
            (!is_local || source.record.node == target.record.node)
                && others.all(|other| {
                    other.place != target.place && (other.rack != target.rack || other.rack == source.rack)
                })
                && target.is_too_slow_for(record.stream) <= source.is_too_slow_for(record.stream)
                && fullness(source, -bytes) >= fullness(target, bytes) * MARGIN
        };
        let source = plan.kept.iter().filter(may_go).max_by(|a, b| fullness(a, 0).total_cmp(&fullness(b, 0)))?;
        Some((source.id(), target))
    }
}
