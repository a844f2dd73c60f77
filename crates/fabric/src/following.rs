//! Which node a shard's clients use, so that the shard can follow them.
//!
//! Only a shard's owner sees its traffic. Every node hears by gossip where its clients are connected.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Fabric, NodeId, ShardId};

/// Traffic is judged in spells of this length.
const SPELL: Duration = Duration::from_millis(500);
/// Requests through other nodes that a spell may have, such as those with which a host checks its spare paths.
const STRAYS_MAX: u64 = 2;
/// A client may stall for a second. Requests that are further apart are occasional.
const QUIET_SPELLS_MAX: u32 = 2;
/// In a row through one node, before the shard goes there.
const SPELLS_MIN: u32 = 4;
/// Fewer are not worth a handover.
const REQUESTS_MIN: u64 = 16;
/// Each time that a shard has come back, it takes this many times as long to leave again, up to 32 s.
const RELUCTANCE_FACTOR: u32 = 4;
const DEPARTURES_MAX: u32 = 2;
/// Departures are forgotten once no other node has led for this long.
const DEPARTURE_LIFETIME: Duration = Duration::from_secs(120);
/// A machine that reboots, or a client that reconnects, finds its shard where it was.
const ATTENDANCE_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Following {
    /// The shards that have clients connected to this node.
    pub attended: Vec<ShardId>,
    /// When each last had a client on any node.
    attended_at: BTreeMap<ShardId, Duration>,
    courses: BTreeMap<ShardId, Course>,
}

/// One shard's traffic, as its owner sees it.
#[derive(Default)]
struct Course {
    spell_start: Duration,
    /// In this spell.
    requests: BTreeMap<NodeId, u64>,
    lead: Option<Lead>,
    /// How often it has followed its client away from here.
    departures: u32,
    /// When another node last led for long enough to draw a shard that has never left.
    drawn_at: Duration,
}

/// A node through which nearly all requests have come.
#[derive(Clone, Copy)]
struct Lead {
    node: NodeId,
    spells: u32,
    quiet_spells: u32,
    requests: u64,
}

impl Course {
    fn note(&mut self, this: NodeId, now: Duration, traffic: impl IntoIterator<Item = (NodeId, u64)>) {
        if self.is_stale(now) {
            // What has gathered meanwhile may be of any age.
            (self.spell_start, self.requests, self.lead) = (now, BTreeMap::new(), None);
            return;
        }
        traffic.into_iter().for_each(|(node, requests)| *self.requests.entry(node).or_default() += requests);
        if now < self.spell_start + SPELL {
            return;
        }
        (self.spell_start, self.lead) = (now, self.judge_spell());
        if now > self.drawn_at + DEPARTURE_LIFETIME {
            self.departures = 0;
        }
        if self.lead.is_some_and(|lead| lead.node != this && lead.spells >= SPELLS_MIN) {
            self.drawn_at = now;
        }
    }

    fn judge_spell(&mut self) -> Option<Lead> {
        let spell = std::mem::take(&mut self.requests);
        let Some((&node, &requests)) = spell.iter().max_by_key(|&(_, requests)| requests) else {
            let lead = self.lead.filter(|lead| lead.quiet_spells < QUIET_SPELLS_MAX)?;
            return Some(Lead { quiet_spells: lead.quiet_spells + 1, ..lead });
        };
        let strays = spell.values().sum::<u64>() - requests;
        let before = self.lead.filter(|lead| lead.node == node).map_or((0, 0), |lead| (lead.spells, lead.requests));
        let lead = Lead { node, spells: before.0.saturating_add(1), quiet_spells: 0, requests: before.1 + requests };
        (strays <= STRAYS_MAX && requests > 2 * strays).then_some(lead)
    }

    fn is_stale(&self, now: Duration) -> bool {
        now > self.spell_start + SPELL * (QUIET_SPELLS_MAX + 1)
    }

    fn leader(&self) -> Option<NodeId> {
        let spells_min = SPELLS_MIN * RELUCTANCE_FACTOR.pow(self.departures);
        self.lead.filter(|lead| lead.spells >= spells_min && lead.requests >= REQUESTS_MIN).map(|lead| lead.node)
    }
}

impl Following {
    /// With the shards that have clients on any node.
    pub fn note_attendance(&mut self, now: Duration, attended: impl IntoIterator<Item = ShardId>) {
        self.attended_at.extend(attended.into_iter().map(|shard| (shard, now)));
        self.attended_at.retain(|_, &mut time| now < time + ATTENDANCE_LIFETIME);
        self.courses.retain(|_, course| now < course.spell_start + DEPARTURE_LIFETIME);
    }

    /// Whether it has a client, however idle, or had one lately.
    pub fn is_in_use(&self, shard: ShardId) -> bool {
        self.attended_at.contains_key(&shard)
    }

    /// The node through which the requests for a shard of this node keep coming.
    pub fn leader(&self, shard: ShardId, now: Duration) -> Option<NodeId> {
        self.courses.get(&shard).filter(|course| !course.is_stale(now))?.leader()
    }

    pub fn note_departure(&mut self, shard: ShardId, successor: NodeId) {
        if let Some(course) = self.courses.get_mut(&shard) {
            course.departures = DEPARTURES_MAX.min(course.departures + u32::from(course.leader() == Some(successor)));
            course.lead = None;
        }
    }
}

impl Fabric {
    /// To be called a few times a second for a shard that is open here and is to follow its clients, with the requests
    /// that have come through each node since the last call. [`Fabric::tasks`] then gives it to the node that they use.
    pub fn note_traffic(&self, shard: ShardId, traffic: impl IntoIterator<Item = (NodeId, u64)>) {
        let following = &mut self.succession.lock().following;
        following.courses.entry(shard).or_default().note(self.shared.node, self.shared.world.monotonic(), traffic);
    }

    /// A node that is down and had clients of the shard when it was last heard. They may be waiting for it.
    pub fn absent_attendant(&self, shard: ShardId) -> Option<NodeId> {
        self.shared.pool.look(|facts| {
            let absent = facts.nodes.values().find(|it| it.down_since.is_some() && it.attended.contains(&shard));
            absent.map(|node| node.record.id)
        })
    }

    /// Says which of those shards, whoever owns them, have clients connected to this node.
    pub fn set_attended(&self, shards: Vec<ShardId>) {
        self.succession.lock().following.attended = shards;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARD: ShardId = ShardId(1);
    const TICK: Duration = Duration::from_millis(100);

    /// Two nodes, of which the first owns the shard. `traffic` gives the requests through each in a tick. Returns the
    /// ticks in which the shard moved.
    fn moves(ticks: u32, traffic: impl Fn(u32) -> [u64; 2]) -> Vec<u32> {
        let (mut nodes, mut owner, mut moves) = ([(); 2].map(|()| Following::default()), 0, Vec::new());
        for tick in 0..ticks {
            let (now, this, following) = (TICK * tick, NodeId(owner), &mut nodes[owner as usize]);
            let traffic = (0..).map(NodeId).zip(traffic(tick)).filter(|&(_, requests)| requests > 0);
            following.note_attendance(now, [SHARD]);
            following.courses.entry(SHARD).or_default().note(this, now, traffic);
            if let Some(leader) = following.leader(SHARD, now).filter(|&leader| leader != this) {
                following.note_departure(SHARD, leader);
                owner = leader.0;
                moves.push(tick);
            }
        }
        moves
    }

    #[test]
    fn a_shard_follows_its_client_after_two_seconds_despite_strays_and_stalls() {
        assert_eq!(moves(600, |tick| if tick <= 100 { [50, 0] } else { [0, 50] }), [120]);
        assert_eq!(moves(600, |tick| [u64::from(tick % 5 == 0), 50]), [20]);
        assert_eq!(moves(600, |tick| [0, if tick % 12 == 0 { 50 } else { 0 }]).len(), 1);
    }

    #[test]
    fn a_shard_stays_for_several_nodes_for_a_short_burst_and_for_occasional_requests() {
        assert_eq!(moves(6000, |_| [1, 5000]), []);
        assert_eq!(moves(6000, |tick| [0, if tick % 100 < 10 { 500 } else { 0 }]), []);
        assert_eq!(moves(6000, |tick| [0, u64::from(tick % 20 == 0)]), []);
    }

    #[test]
    fn a_client_that_alternates_is_followed_only_until_that_shows() {
        for (ticks_at_each, moves_max) in [(10, 0), (30, 2), (70, 2), (200, 4)] {
            let moves = moves(6000, |tick| if tick / ticks_at_each % 2 == 0 { [50, 0] } else { [0, 50] });
            assert!(moves.len() <= moves_max, "{moves:?} for {ticks_at_each} ticks at each node");
        }
        let rare = moves(6000, |tick| if tick / 1000 % 2 == 0 { [50, 0] } else { [0, 50] });
        assert!(rare.len() == 5 && rare.iter().all(|tick| tick % 1000 <= 25), "{rare:?}");
    }
}
