//! Relieving a node that has too many of a share's busy parts.
//!
//! It swaps one for the quietest part of the quietest node. That leaves each with as many as before, so the spreading
//! of shards by their number does not undo it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use futures_util::future::try_join_all;
use weft_fabric::NodeId;
use weft_fs::Family;

use super::courier::Call;
use crate::Catalogue;
use crate::limits::{HEAT_INTERVAL, HOT_OPERATIONS_PER_SECOND, RELIEF_SHARE_MAX, SWAP_REST};
use crate::store::{Stage, StoreRecord};

/// A part's id, its node, and its operations per second.
type Heat = (u64, NodeId, f64);

#[derive(Debug, PartialEq)]
struct Swap {
    hot: u64,
    cold: u64,
    with: NodeId,
}

/// A burst moves nothing: a swap must look good twice in a row.
pub async fn watch(catalogue: Weak<Catalogue>) {
    let (mut was_hot, mut pause) = (Vec::new(), HEAT_INTERVAL);
    while let Some(sleep) = catalogue.upgrade().map(|it| it.world.sleep(std::mem::replace(&mut pause, HEAT_INTERVAL))) {
        sleep.await;
        let Some(this) = catalogue.upgrade().filter(|it| !it.is_stopped.load(Ordering::Acquire)) else { return };
        let before = std::mem::take(&mut was_hot);
        let is_spread = |record: &&StoreRecord| record.is_distributed() && record.stage == Stage::Live;
        let spread = Vec::from_iter(this.slots.lock().values().map(|slot| &slot.record).filter(is_spread).cloned());
        for record in spread {
            let Some(Swap { hot, cold, with }) = this.find_swap(&record).await else { continue };
            if !before.contains(&record.id) {
                was_hot.push(record.id);
            } else if this.call_owner(cold, Call::Give { part: cold, to: this.fabric.node() }).await.is_ok() {
                tracing::info!("part {} of share {} is busy, and moves to another node", hot - record.id, record.name);
                this.start_giving(hot, with);
                pause = SWAP_REST;
            }
        }
    }
}

impl Catalogue {
    async fn find_swap(self: &Arc<Self>, record: &StoreRecord) -> Option<Swap> {
        let (family, this) = (Family::new(record.id, self.courier()), self.fabric.node());
        let measure = async |part: StoreRecord| {
            let loads = family.loads(part.id - record.id).await.map_err(drop)?;
            let holder = self.fabric.holder(part.shard).ok_or(())?;
            Ok::<Heat, ()>((part.id, holder, loads.iter().map(|load| load.operations_per_second).sum()))
        };
        let own = record.parts().filter(|part| self.fabric.holder(part.shard) == Some(this));
        if try_join_all(own.map(&measure)).await.ok()?.iter().map(|it| it.2).sum::<f64>() < HOT_OPERATIONS_PER_SECOND {
            return None;
        }
        let (mut heats, willing) = (try_join_all(record.parts().map(&measure)).await.ok()?, self.willing_nodes());
        heats.retain(|(_, node, _)| willing.contains(node));
        best_swap(&heats, this)
    }
}

/// Only the busiest node acts, so that two do not burden the same one at once.
fn best_swap(heats: &[Heat], this: NodeId) -> Option<Swap> {
    let mut sums = BTreeMap::<NodeId, f64>::new();
    heats.iter().for_each(|&(_, node, load)| *sums.entry(node).or_default() += load);
    let (_, &own) = sums.iter().max_by(|one, other| one.1.total_cmp(other.1)).filter(|(node, _)| **node == this)?;
    let (&with, &theirs) = sums.iter().min_by(|one, other| one.1.total_cmp(other.1))?;
    let parts_of = |node| heats.iter().filter(move |heat| heat.1 == node);
    let &(cold, _, returned) = parts_of(with).min_by(|one, other| one.2.total_cmp(&other.2))?;
    let peak = |&(part, _, given): &Heat| (part, (own - given + returned).max(theirs + given - returned));
    let (hot, peak) = parts_of(this).map(peak).min_by(|one, other| one.1.total_cmp(&other.1))?;
    (peak < own * RELIEF_SHARE_MAX).then_some(Swap { hot, cold, with })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of nodes 0, 1 and 2, which have two parts each.
    fn swap(loads: [u32; 6], this: u64) -> Option<(u64, u64)> {
        let heats = Vec::from_iter((0..).zip(loads).map(|(part, load)| (part, NodeId(part / 2), load.into())));
        best_swap(&heats, NodeId(this)).map(|swap| (swap.hot, swap.cold))
    }

    #[test]
    fn the_busiest_node_swaps_a_busy_part_for_the_quietest_nodes_quietest() {
        assert_eq!(swap([900, 800, 300, 300, 50, 0], 0), Some((1, 5)));
        assert_eq!(swap([900, 800, 300, 300, 50, 0], 1), None);
    }

    #[test]
    fn nothing_moves_that_would_only_move_the_heat() {
        assert_eq!(swap([5000, 10, 0, 0, 0, 0], 0), None);
        assert_eq!(swap([500, 500, 450, 450, 400, 400], 0), None);
    }
}
