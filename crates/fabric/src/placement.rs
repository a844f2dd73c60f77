//! Where a new extent goes: first on the owner's node, then on other racks and places, by free space and recent load.

use std::cmp::Reverse;

use crate::member::Member;
use crate::pool::Pool;
use crate::{Copies, DiskId, Error, NodeId, StreamKind};

/// The owner's node stops taking the first copy when it has less than this fraction of the others' free space.
const LOCAL_FREE_FRACTION_MIN: u64 = 4;

/// Room on some disks, which is held until the coordinator lists what it is for.
pub(crate) struct Booking<'a> {
    pool: &'a Pool,
    pub members: Vec<Member>,
    bytes: u32,
}

impl Pool {
    /// `chance` spreads the choices of nodes that see the same figures.
    pub fn book(
        &self,
        owner: NodeId,
        stream: StreamKind,
        bytes: u32,
        copies: Copies,
        mut chance: impl FnMut() -> u64,
    ) -> Result<Booking<'_>, Error> {
        self.change(|facts| {
            let map = self.map();
            let room = map.room(copies);
            if !room.is_writable {
                let lack = if map.is_spread { "too few nodes are healthy" } else { "no disk is healthy" };
                return Err(Error::Unavailable(lack.into()));
            }
            let fits = |member: &&Member| member.used_bytes + u64::from(bytes) <= member.size.limit_bytes;
            let mut merit = |member: &Member| {
                let merit = member.free_bytes() / (1 + facts.disks[&member.id()].load);
                merit - chance() % (merit / 8 + 1)
            };
            let candidates: Vec<_> = map.sound().filter(fits).map(|member| (member, merit(member))).collect();
            let free_percent = |member: &Member| member.free_bytes() * 100 / member.size.capacity_bytes.max(1);
            let most_percent = candidates.iter().map(|(member, _)| free_percent(member)).max().unwrap_or(0);
            let mut members: Vec<Member> = Vec::new();
            for _ in 0..room.copies {
                let apart = candidates.iter().filter(|(member, _)| members.iter().all(|it| it.place != member.place));
                let best = apart.min_by_key(|(member, merit)| {
                    let is_near =
                        member.record.node == owner && free_percent(member) * LOCAL_FREE_FRACTION_MIN >= most_percent;
                    let shares_rack = members.iter().any(|it| it.rack == member.rack);
                    let is_full = member.free_bytes() < bytes.into();
                    (is_full, shares_rack, member.is_too_slow_for(stream), !is_near, Reverse(*merit))
                });
                members.push(best.ok_or(Error::NoSpace)?.0.clone());
            }
            facts.disks.values_mut().for_each(|disk| disk.load /= 2);
            for member in &members {
                let disk = facts.disks.entry(member.id()).or_default();
                disk.load += 1;
                disk.used_bytes += u64::from(bytes);
            }
            Ok(Booking { pool: self, members, bytes })
        })
    }
}

impl Booking<'_> {
    pub fn disks(&self) -> Vec<DiskId> {
        self.members.iter().map(Member::id).collect()
    }
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.pool.change(|facts| {
            for member in &self.members {
                facts.disks.entry(member.id()).or_default().used_bytes -= u64::from(self.bytes);
            }
        });
    }
}
