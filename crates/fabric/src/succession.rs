//! Which node should own which shard.
//!
//! Every node works this out from its mirror, and acts only for itself: it takes a shard whose holder's lease has
//! ended, or gives away one that it holds. The owner key decides when two disagree.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use weft_coordinator::Transaction;
use weft_coordinator::record::Record;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalogue::{AliveRecord, OwnerRecord, alive_key, owner_key};
use crate::following::Following;
use crate::limits::{ISOLATION_PATIENCE, LEASE_LIFETIME, SESSION_AGE_FOR_TAKEOVER, VACANCY_PATIENCE};
use crate::{Error, Fabric, NodeId, ShardId};

/// Shards stay where they were made, or last went, for this long before they move for evenness.
const STAY_MIN: Duration = Duration::from_secs(30);

/// What this node should do about a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Own,
    /// Close it, and call [`Fabric::hand_over`].
    Give(NodeId),
    Leave,
}

#[derive(Default)]
pub(crate) struct Succession {
    /// Since when each shard has had its present holder, or been without a live one.
    since: BTreeMap<ShardId, (Option<NodeId>, Duration)>,
    isolated_since: Option<Duration>,
    pub following: Following,
}

impl Succession {
    fn is_isolated(&self, now: Duration) -> bool {
        self.isolated_since.is_some_and(|since| now >= since + ISOLATION_PATIENCE)
    }
}

impl Fabric {
    /// The node that owns the shard or is about to, whether it is up or not.
    pub fn holder(&self, shard: ShardId) -> Option<NodeId> {
        self.shared.owner_record(shard).map(|(record, _)| record.holder)
    }

    pub fn epoch(&self, shard: ShardId) -> u64 {
        self.shared.owner_record(shard).map_or(0, |(record, _)| record.epoch.into())
    }

    /// Whether this node has had no calls with its peers for so long that it should give its work to them.
    pub fn is_isolated(&self) -> bool {
        self.succession.lock().is_isolated(self.shared.world.monotonic())
    }

    /// Whether this node may judge that another, whose lease has ended, is not about to come back.
    pub fn may_take_over(&self) -> bool {
        !self.is_clustered() || (self.shared.session_age() >= SESSION_AGE_FOR_TAKEOVER && !self.is_isolated())
    }

    /// To be called at each change and a few times a second, with every shard and the node that it is tied to, if any.
    /// The shards of each group are spread evenly by themselves, but for those that follow their clients.
    pub fn tasks(&self, groups: &[BTreeMap<ShardId, Option<NodeId>>]) -> BTreeMap<ShardId, Task> {
        let homes: BTreeMap<_, _> = groups.iter().flatten().map(|(&shard, &home)| (shard, home)).collect();
        let (shared, this, now) = (&self.shared, self.shared.node, self.shared.world.monotonic());
        if !self.is_clustered() {
            return homes.keys().map(|&shard| (shard, Task::Own)).collect();
        }
        // Whether each live node wants shards, and whether it and this one can call each other.
        let live: BTreeMap<NodeId, (bool, bool)> = shared.pool.look(|facts| {
            let describe = |(&id, node): (&NodeId, &crate::pool::NodeFacts)| {
                let (alive, _) = shared.mirror.get::<AliveRecord>(&alive_key(id))?;
                let is_stopping = alive.is_stopping || (id == this && self.is_stopping());
                let is_reached = node.report.as_ref().is_some_and(|report| !report.unreached.contains(&this));
                Some((id, (!node.record.is_draining && !is_stopping, is_reached)))
            };
            facts.nodes.iter().filter_map(describe).collect()
        });
        let attendance: BTreeSet<(ShardId, NodeId)> = shared.pool.look(|facts| {
            let reports = facts.nodes.values().filter_map(|node| node.report.as_ref());
            reports.flat_map(|report| report.attended.iter().map(|&shard| (shard, report.node))).collect()
        });
        let succession = &mut *self.succession.lock();
        succession.following.note_attendance(now, attendance.iter().map(|&(shard, _)| shard));
        let peers = || live.iter().filter(|&(&node, _)| node != this);
        let is_cut_off = peers().count() >= 2 && peers().all(|(_, &(_, is_reached))| !is_reached);
        succession.isolated_since = is_cut_off.then(|| succession.isolated_since.unwrap_or(now));
        let is_isolated = succession.is_isolated(now);

        let holders: BTreeMap<_, _> = homes.keys().map(|&shard| (shard, self.holder(shard))).collect();
        let live_holder =
            |shard: &ShardId| holders[shard].filter(|holder| *holder == this || live.contains_key(holder));
        let note = |shard: &ShardId| {
            let before = succession.since.get(shard).filter(|(holder, _)| *holder == live_holder(shard));
            (*shard, before.copied().unwrap_or((live_holder(shard), now)))
        };
        succession.since = homes.keys().map(note).collect();
        let age = |shard: &ShardId| now - succession.since[shard].1;

        let is_willing = |node: &NodeId| match live.get(node) {
            Some(&(wants, _)) if *node == this => wants && !is_isolated,
            Some(&(wants, _)) => wants,
            None => false,
        };
        let is_reached = |node: &NodeId| *node == this || is_isolated || live.get(node).is_some_and(|it| it.1);
        // While writes wait for nodes, a successor might not even be able to open it.
        let may_follow = |shard: &ShardId| holders[shard] == Some(this) && self.room(shared.copies(*shard)).is_writable;
        let mut wanted = BTreeMap::new();
        for homes in groups {
            let mut counts: BTreeMap<_, usize> =
                live.keys().filter(|it| is_willing(it) && is_reached(it)).map(|&it| (it, 0)).collect();
            for (shard, home) in homes {
                let stays = live_holder(shard).filter(|it| is_willing(it) || (*it == this && !live.contains_key(it)));
                let leader = succession.following.leader(*shard, now).filter(|_| may_follow(shard));
                if let Some(node) = home.iter().copied().chain(leader).find(|it| counts.contains_key(it)).or(stays) {
                    counts.entry(node).and_modify(|count| *count += 1);
                    wanted.insert(*shard, node);
                }
            }
            for shard in homes.keys() {
                let rank =
                    |(node, count): (&NodeId, &usize)| (*count, xxh3_64(&(node.0 ^ shard.0).to_le_bytes()), *node);
                let attending = counts.iter().filter(|&(&node, _)| attendance.contains(&(*shard, node)));
                let least = attending.map(rank).min().or_else(|| counts.iter().map(rank).min());
                let is_too_many = |(least, ..): &(usize, u64, NodeId)| match wanted.get(shard) {
                    None => true,
                    Some(_) if succession.following.is_in_use(*shard) => false,
                    Some(node) if homes[shard] == Some(*node) || age(shard) < STAY_MIN => false,
                    Some(node) => counts
                        .get(node)
                        .is_some_and(|&count| count >= least + 2 && Some(&count) == counts.values().max()),
                };
                if let Some((.., node)) = least.filter(is_too_many) {
                    if let Some(before) = wanted.insert(*shard, node) {
                        counts.entry(before).and_modify(|count| *count -= 1);
                    }
                    counts.entry(node).and_modify(|count| *count += 1);
                }
            }
        }

        // etcd before 3.4.31 and 3.5.13 can end a lease early, when a leader that was frozen wakes up.
        let trusts_its_lease = |shard: &ShardId| {
            let leased_at = holders[shard].and_then(|node| shared.pool.look(|facts| facts.nodes.get(&node)?.leased_at));
            leased_at.is_some_and(|time| now < time + LEASE_LIFETIME)
        };
        let may_take = shared.session_age() >= SESSION_AGE_FOR_TAKEOVER && !is_isolated && !self.is_stopping();
        let task = |shard: &ShardId| match (live_holder(shard), wanted.get(shard)) {
            (Some(holder), Some(&node)) if holder == this && node != this && shared.has_lease() => Task::Give(node),
            (Some(holder), _) if holder == this => Task::Own,
            (None, _) if trusts_its_lease(shard) => Task::Leave,
            (None, Some(&node))
                if may_take && (node == this || (is_willing(&this) && age(shard) >= VACANCY_PATIENCE)) =>
            {
                Task::Own
            }
            (None, None) if may_take => Task::Own,
            _ => Task::Leave,
        };
        homes.keys().map(|shard| (*shard, task(shard))).collect()
    }

    /// Lets another node start an epoch at once. This node must have closed the shard.
    pub async fn hand_over(&self, shard: ShardId, successor: NodeId) -> Result<(), Error> {
        self.owner(shard).into_iter().for_each(|owner| owner.fence());
        self.succession.lock().following.note_departure(shard, successor);
        let (key, before) = (owner_key(shard), self.shared.owner_record(shard));
        let give = || {
            let held = self.shared.owner_record(shard).filter(|(it, _)| it.holder == self.shared.node);
            let Some((record, revision)) = held.filter(|(_, revision)| before.is_some_and(|it| it.1 == *revision))
            else {
                return Ok::<_, Error>(None);
            };
            let value = OwnerRecord { holder: successor, ..record }.encode();
            Ok(Some(Transaction::default().expect(&key, Some(revision)).put(&key, value)))
        };
        self.shared.change(give).await.map(drop)
    }
}
