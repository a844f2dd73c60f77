//! Giving an extent that its owner often reads from other nodes a replica on the owner's node, in place of one of theirs.
//!
//! An extent's heat is what its reads over the network have cost. It moves once that is more than the move costs, so
//! one pass over it, as a backup makes, moves nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::balance::{LOCAL_FULLNESS_MAX, fullness};
use crate::catalogue::ExtentRecord;
use crate::member::Member;
use crate::plan::Plan;
use crate::pool::Map;
use crate::{DiskId, Extent, ExtentId, Fabric};

/// A small read at a random place keeps its client waiting for a whole round trip.
const SMALL_READ_HEAT: u32 = 256 << 10;
/// For the commits that the move of any extent takes.
const HEAT_MIN: u64 = 4 << 20;
const HALF_LIFE: Duration = Duration::from_secs(300);
/// Well below where the balancer would take the replica away again.
const TARGET_FULLNESS_MAX: f64 = LOCAL_FULLNESS_MAX - 0.05;
/// A round ends with the move that passes this, so that repair does not wait long.
const ROUND_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Heat {
    extents: BTreeMap<ExtentId, u64>,
    /// Those that are worth moving.
    hot: BTreeSet<ExtentId>,
    cooled_at: Duration,
}

impl Extent {
    /// To be called when the owner reads bytes for a client. Says whether they come from another node.
    pub fn note_read(&self, bytes: u32, is_small_and_random: bool) -> bool {
        if self.shared.peering.is_none() || self.has_local_replica() {
            return false;
        }
        self.shared.note_client();
        let cost = if is_small_and_random { SMALL_READ_HEAT } else { bytes };
        let heat_max = HEAT_MIN.max(u64::from(self.status().file_bytes) * 3 / 2);
        let Heat { extents, hot, .. } = &mut *self.shared.heat.lock();
        let heat = extents.entry(self.id).or_default();
        *heat += u64::from(cost);
        if *heat > heat_max {
            // If it cannot move now, it is looked at again when it has been read as much again.
            extents.remove(&self.id);
            hot.insert(self.id);
        }
        true
    }

    fn has_local_replica(&self) -> bool {
        let (map, (record, _)) = (self.shared.pool.map(), &*self.stored.lock());
        let complete = record.replicas.iter().filter(|disk| !record.lagging.contains(disk));
        complete.filter_map(|disk| map.members.get(disk)).any(|it| it.is_up() && it.store().is_some())
    }
}

impl Fabric {
    /// Says whether there is more to do.
    pub(crate) async fn fetch_hot_extents(&self) -> bool {
        let (shared, started) = (&self.shared, self.shared.world.monotonic());
        shared.heat.lock().cool(started);
        while shared.world.monotonic() < started + ROUND_TIME_MAX {
            let Some(id) = shared.heat.lock().hot.pop_first() else { return false };
            self.move_replica(id, Self::choose_local_replica).await;
            // What was read while it moved.
            shared.heat.lock().extents.remove(&id);
        }
        true
    }

    fn choose_local_replica<'a>(
        &self,
        map: &'a Map,
        id: ExtentId,
        record: &'a ExtentRecord,
    ) -> Option<(DiskId, &'a Member)> {
        let (plan, this) = (Plan::new(map, record, self.shared.copies(id.shard)), self.shared.node);
        if self.holder(id.shard) != Some(this) || !plan.is_settled() {
            return None;
        }
        let bytes = i64::from(record.file_bytes);
        let has_room = |it: &&Member| it.store().is_some() && fullness(it, bytes) <= TARGET_FULLNESS_MAX;
        let targets = plan.targets().filter(has_room);
        // The network is quicker than a slower class of disk.
        let is_gain = |&(source, target): &(&Member, &Member)| {
            plan.may_replace(source, target) && plan.kept.iter().all(|it| target.record.class <= it.record.class)
        };
        let moves = targets.flat_map(|target| plan.kept.iter().map(move |&source| (source, target))).filter(is_gain);
        let evenness = |&(source, target): &(&Member, &Member)| fullness(source, 0) - fullness(target, 0);
        moves.max_by(|a, b| evenness(a).total_cmp(&evenness(b))).map(|(source, target)| (source.id(), target))
    }
}

impl Heat {
    fn cool(&mut self, now: Duration) {
        if now >= self.cooled_at + HALF_LIFE {
            self.cooled_at = now;
            self.extents.values_mut().for_each(|heat| *heat /= 2);
            self.extents.retain(|_, heat| *heat >= SMALL_READ_HEAT.into());
        }
    }
}
