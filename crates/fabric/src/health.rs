//! What the pool survives now, and what is being done about it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use crate::catalogue::{DiskRecord, Duty, State};
use crate::member::{Member, Standing};
use crate::plan::{Need, Plan};
use crate::{COPIES_MAX, Class, DiskId, Fabric, NodeId, Sequence, ShardId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskState {
    Healthy,
    /// Takes no more writes until its node restarts.
    Failed(String),
    Missing,
}

#[derive(Clone, Debug)]
pub struct DiskStatus {
    pub id: DiskId,
    pub node: NodeId,
    pub name: String,
    pub class: Class,
    /// As its own node last found it.
    pub state: DiskState,
    /// Whether it works and answers this node now.
    pub is_up: bool,
    pub is_draining: bool,
    /// 0 until this node has heard from it.
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// Whether any extent has a file on it.
    pub is_needed: bool,
    pub is_scrubbing: bool,
    /// When the last scrub that has ended began, unless another is under way.
    pub scrubbed_unix_seconds: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct NodeStatus {
    pub id: NodeId,
    pub name: String,
    pub rack: Option<String>,
    pub address: Option<SocketAddr>,
    /// Since it lost its lease, as far as this node has seen.
    pub down_seconds: Option<u64>,
    /// Whether it answers this node.
    pub is_reached: bool,
    pub is_draining: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Health {
    /// Healthy nodes, or devices while only one node has disks.
    pub places: usize,
    /// Whether places are nodes.
    pub is_spread: bool,
    /// If false, this node does not hear from the coordinator, and all else may be out of date.
    pub is_current: bool,
    pub extents: u64,
    /// With fewer copies than they would have if every disk were healthy.
    pub degraded_extents: u64,
    /// With no complete copy on a disk that answers.
    pub lost_extents: u64,
    /// With bytes that were found intact on no replica.
    pub damaged_extents: u64,
    /// The lost and the damaged, by shard.
    pub troubled: BTreeMap<ShardId, BTreeSet<Sequence>>,
    /// How many more places may fail before something is lost.
    pub failures_survived: usize,
    /// The same for racks, if any node has one.
    pub rack_failures_survived: Option<usize>,
    /// What repair and drains have yet to copy, and how fast all nodes together have been copying.
    pub repairing_bytes: u64,
    pub repaired_bytes_per_second: u64,
    /// Copies that are missing, and for which no other place has room.
    pub unplaced_bytes: u64,
    /// Copies that are missing because their node is down, and is still expected back.
    pub awaited_bytes: u64,
    /// Whether every copy could be made again if the fullest place failed now.
    pub has_room_to_heal: bool,
    /// On this node, since it started.
    pub damaged_reads: u64,
    pub healed_reads: u64,
}

impl DiskStatus {
    pub(crate) fn of(record: &DiskRecord) -> Self {
        Self {
            id: record.id,
            node: record.node,
            name: record.name.clone(),
            class: record.class,
            state: record.state.clone(),
            is_up: false,
            is_draining: record.duty == Duty::Draining,
            capacity_bytes: 0,
            used_bytes: 0,
            is_needed: false,
            is_scrubbing: false,
            scrubbed_unix_seconds: None,
        }
    }
}

impl Fabric {
    /// On all nodes. Without a missing one that no node was given and no data needs.
    pub fn disks(&self) -> Vec<DiskStatus> {
        let (pool, map) = (&self.shared.pool, self.shared.pool.map());
        let status = |member: &Member| {
            let (blank, scrub) = (DiskStatus::of(&member.record), self.scrub_record(member.id()));
            let is_given = pool.look(|facts| facts.disks[&member.id()].is_given);
            let state = match member.store() {
                Some(store) => store.state(),
                None if blank.node == self.shared.node && !is_given => DiskState::Missing,
                None => blank.state,
            };
            let is_listed = member.standing != Standing::Removed;
            (is_listed && (is_given || member.used_bytes > 0 || state != DiskState::Missing)).then(|| DiskStatus {
                state,
                is_up: member.is_up(),
                capacity_bytes: member.size.capacity_bytes,
                used_bytes: member.used_bytes,
                is_needed: member.used_bytes > 0,
                is_scrubbing: scrub.is_some_and(|scrub| scrub.next.is_some()),
                scrubbed_unix_seconds: scrub
                    .filter(|it| it.has_ended_once && it.next.is_none())
                    .map(|it| it.started_unix_seconds),
                ..blank
            })
        };
        map.members.values().filter_map(status).chain(self.strays.lock().clone()).collect()
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let now = self.shared.world.monotonic();
        self.shared.pool.look(|facts| {
            let statuses = facts.nodes.values().map(|node| NodeStatus {
                id: node.record.id,
                name: node.record.name.clone(),
                rack: node.record.rack.clone(),
                address: node.record.address,
                down_seconds: node.down_since.map(|since| now.saturating_sub(since).as_secs()),
                is_reached: node.record.id == self.shared.node || (node.down_since.is_none() && node.report.is_some()),
                is_draining: node.record.is_draining,
            });
            statuses.collect()
        })
    }

    /// The reads on this node that found no good copy, and those that found a bad one beside a good one.
    pub fn bad_reads(&self) -> (u64, u64) {
        (self.shared.damaged_reads.load(Ordering::Relaxed), self.shared.healed_reads.load(Ordering::Relaxed))
    }

    pub async fn health(&self) -> Health {
        let (shared, pool) = (&self.shared, &self.shared.pool);
        pool.hear(shared.node, Some(self.report()));
        let map = pool.map();
        let (has_racks, repaired_bytes_per_second) = pool.look(|facts| {
            let reports = facts.nodes.values().filter(|it| it.down_since.is_none()).filter_map(|it| it.report.as_ref());
            (
                facts.nodes.values().any(|it| it.record.rack.is_some()),
                reports.map(|it| it.repaired_bytes_per_second).sum(),
            )
        });
        let (damaged_reads, healed_reads) = self.bad_reads();
        let mut health = Health {
            places: map.places,
            is_spread: map.is_spread,
            is_current: !shared.mirror.is_cut_off(),
            repaired_bytes_per_second,
            damaged_reads,
            healed_reads,
            ..Health::default()
        };
        let mut fewest_places = map.places.min(COPIES_MAX.into());
        let mut fewest_racks = map.sound().map(|it| it.rack).collect::<BTreeSet<_>>().len().min(fewest_places);
        let mut most_copies = 1;
        self.scan(|extent| {
            let record = extent.record();
            if !matches!(record.state, State::Open | State::Sealed { .. }) {
                return;
            }
            let plan = Plan::new(&map, &record, shared.copies(extent.id.shard));
            let has_file = |it: &&Member| it.store().is_none_or(|store| store.holds(extent.id));
            let places = plan.readable().filter(has_file).map(|it| it.place).collect::<BTreeSet<_>>().len();
            health.extents += 1;
            health.lost_extents += u64::from(places == 0);
            health.degraded_extents += u64::from((1..plan.asked()).contains(&places));
            health.damaged_extents += u64::from(record.is_damaged);
            if places == 0 || record.is_damaged {
                health.troubled.entry(extent.id.shard).or_default().insert(extent.id.sequence);
            }
            let bytes = u64::from(record.file_bytes) * plan.asked().saturating_sub(plan.kept.len()).max(1) as u64;
            match plan.need() {
                _ if places == 0 => {}
                Some(Need::Copy) if record.incoming.is_none() && plan.targets().next().is_none() => {
                    health.unplaced_bytes += bytes
                }
                Some(Need::Copy | Need::CatchUp(_)) => health.repairing_bytes += bytes,
                _ if plan.kept.iter().any(|it| it.standing == Standing::Away) => health.awaited_bytes += bytes,
                _ if plan.kept.len() < plan.asked() && extent.status().is_sealed => health.unplaced_bytes += bytes,
                _ => {}
            }
            fewest_places = fewest_places.min(places);
            fewest_racks = fewest_racks.min(plan.readable().map(|it| it.rack).collect::<BTreeSet<_>>().len());
            most_copies = most_copies.max(plan.asked());
        })
        .await;
        let fullest = map
            .sound()
            .max_by_key(|it| map.sound().filter(|other| other.place == it.place).map(|it| it.used_bytes).sum::<u64>());
        Health {
            failures_survived: fewest_places.saturating_sub(1),
            rack_failures_survived: (has_racks && map.is_spread).then(|| fewest_racks.saturating_sub(1)),
            has_room_to_heal: fullest
                .is_some_and(|fullest| map.could_spare(most_copies, |it| it.place == fullest.place)),
            ..health
        }
    }
}
