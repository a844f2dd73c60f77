//! What an extent needs, as a pure calculation on its record and the pool's map. Every node comes to the same result
//! from the same figures, which is how they share the work without a manager.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64;

use crate::catalogue::{ExtentRecord, State};
use crate::member::{Member, Standing};
use crate::pool::Map;
use crate::{Copies, DiskId, ExtentId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// A disk that was removed is still named, or one that is down was making a copy.
    Tidying,
    /// This replica is to get what it lacks.
    CatchUp(DiskId),
    Copy,
    /// There are copies to spare. This one is verified first.
    Trim(DiskId),
}

pub(crate) struct Plan<'a> {
    map: &'a Map,
    record: &'a ExtentRecord,
    copies: Copies,
    /// The complete replicas that are worth keeping: on different places, and as far as possible in different racks.
    pub kept: Vec<&'a Member>,
}

impl<'a> Plan<'a> {
    pub fn new(map: &'a Map, record: &'a ExtentRecord, copies: Copies) -> Self {
        let mut plan = Self { map, record, copies, kept: Vec::new() };
        let is_eligible = |it: &&Member| matches!(it.standing, Standing::Sound | Standing::Away);
        while plan.kept.len() < plan.asked() {
            let apart = plan.complete().filter(is_eligible).filter(|it| plan.is_apart(it));
            let Some(best) = apart.min_by_key(|it| (it.standing, plan.shares_rack(it))) else { break };
            plan.kept.push(best);
        }
        plan
    }

    /// The copies that it would have if every disk were healthy.
    pub fn asked(&self) -> usize {
        self.copies.within(self.map.known_places)
    }

    /// The places on which it can be read in full now.
    pub fn protection(&self) -> usize {
        self.readable().map(|member| member.place).collect::<BTreeSet<_>>().len()
    }

    pub fn readable(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        self.complete().filter(|member| member.is_up())
    }

    pub fn need(&self) -> Option<Need> {
        let Self { map, record, .. } = *self;
        let is_abandoned = record.incoming.is_some_and(|disk| !map.may_copy(disk));
        let is_sealed = matches!(record.state, State::Sealed { .. });
        let has_removed = record.disks().any(|disk| map.standing(disk) == Standing::Removed);
        if is_abandoned || (has_removed && (is_sealed || record.state == State::Dropped)) {
            return Some(Need::Tidying);
        } else if !is_sealed {
            return None;
        }
        let lagging = || self.members().filter(|it| record.lagging.contains(&it.id()) && self.is_apart(it));
        let is_short = self.kept.len() < self.asked();
        if let Some(member) = lagging().find(|it| is_short && it.standing == Standing::Sound) {
            return Some(Need::CatchUp(member.id()));
        }
        let is_crowded =
            self.kept.iter().enumerate().any(|(at, it)| self.kept[..at].iter().any(|other| other.rack == it.rack));
        let could_spread = is_crowded && self.targets().any(|target| !self.shares_rack(target));
        if self.kept.len() < self.copies.within(map.expected_places) || could_spread {
            return Some(Need::Copy);
        }
        self.surplus().first().map(|_| Need::Trim(self.kept[0].id()))
    }

    /// Nothing is given up unless all the copies that are asked for are there and answer.
    pub fn surplus(&self) -> Vec<DiskId> {
        let is_full = self.kept.len() == self.asked() && self.kept.iter().all(|it| it.standing == Standing::Sound);
        let is_spare = |&disk: &DiskId| self.kept.iter().all(|it| it.id() != disk);
        // Any replica of a damaged extent may have blocks that the others lack.
        self.record
            .replicas
            .iter()
            .copied()
            .filter(|disk| is_full && !self.record.is_damaged && is_spare(disk))
            .collect()
    }

    /// Whether it is sealed, has all its copies on sound disks and needs nothing, so that one of them may move.
    pub fn is_settled(&self) -> bool {
        matches!(self.record.state, State::Sealed { .. })
            && self.record.incoming.is_none()
            && !self.record.is_damaged
            && self.kept.len() == self.asked()
            && self.kept.iter().all(|it| it.standing == Standing::Sound)
            && self.need().is_none()
    }

    /// Whether the copies would be as far apart, and on disks as fit for them, with `target` in place of `source`.
    pub fn may_replace(&self, source: &Member, target: &Member) -> bool {
        let mut others = self.kept.iter().filter(|other| other.id() != source.id());
        others.all(|other| other.place != target.place && (other.rack != target.rack || other.rack == source.rack))
            && target.is_too_slow_for(self.record.stream) <= source.is_too_slow_for(self.record.stream)
    }

    /// The disks that could take another copy.
    pub fn targets(&self) -> impl Iterator<Item = &'a Member> {
        let is_free =
            |it: &&Member| self.record.disks().all(|disk| disk != it.id() || self.record.incoming == Some(disk));
        let has_room = |it: &&Member| it.spare_bytes() > self.record.file_bytes.into();
        self.map.sound().filter(is_free).filter(has_room).filter(|it| self.is_apart(it))
    }

    /// The best of the targets that `is_willing` accepts. Among equals, each wins in proportion to its size.
    pub fn target(&self, extent: ExtentId, is_willing: impl Fn(&Member) -> bool) -> Option<&'a Member> {
        let rank = |it: &Member| (self.shares_rack(it), it.is_too_slow_for(self.record.stream));
        let best = self.targets().map(rank).min()?;
        let lateness = |it: &Member| {
            let hash = xxh3_64([extent.shard.0, extent.sequence.0, it.id().0].map(u64::to_le_bytes).as_flattened());
            -((hash | 1) as f64 / u64::MAX as f64).ln() / it.size.capacity_bytes as f64
        };
        self.targets()
            .filter(|it| rank(it) == best && is_willing(it))
            .min_by(|a, b| lateness(a).total_cmp(&lateness(b)))
    }

    fn members(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        let map = self.map;
        self.record.replicas.iter().filter_map(|disk| map.members.get(disk))
    }

    fn complete(&self) -> impl Iterator<Item = &'a Member> + use<'a> {
        let record = self.record;
        self.members().filter(|it| !record.lagging.contains(&it.id()))
    }

    fn is_apart(&self, member: &Member) -> bool {
        self.kept.iter().all(|kept| kept.place != member.place)
    }

    fn shares_rack(&self, member: &Member) -> bool {
        self.kept.iter().any(|kept| kept.rack == member.rack)
    }
}
