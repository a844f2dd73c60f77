//! The disks as a whole: how much fits, and where a new replica goes. Disks on one device are one place.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::member::{Member, Space};
use crate::{COPIES_MAX, Class, Copies, DiskId, Error, ExtentId, StreamKind};

/// How many bytes fit when each is stored `copies` times on different places.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub copies: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// Free for the node's own work. It may reach into the share of a file system that clients must leave free.
    pub emergency_free_bytes: u64,
}

pub(crate) struct Pool {
    pub members: Vec<Arc<Member>>,
    /// Replicas placed on each member lately. Held while choosing, so that no room is given out twice.
    loads: Mutex<Vec<u64>>,
    summary: RwLock<Summary>,
}

#[derive(Default)]
struct Summary {
    places: usize,
    rooms: [Room; COPIES_MAX as usize],
}

impl Pool {
    pub fn new(members: Vec<Arc<Member>>) -> Self {
        Self { loads: Mutex::new(vec![0; members.len()]), members, summary: RwLock::default() }
    }

    pub fn member(&self, id: DiskId) -> Option<&Arc<Member>> {
        self.members.iter().find(|member| member.record.id == id)
    }

    pub fn places(&self) -> usize {
        self.summary.read().places
    }

    pub fn room(&self, copies: Copies) -> Room {
        let summary = self.summary.read();
        summary.rooms[copies.within(summary.places) - 1]
    }

    /// Asks the hosts for their free space.
    pub async fn measure(&self) {
        for member in self.members.iter().filter(|member| member.is_healthy()) {
            let sharers = self.members.iter().filter(|other| other.place() == member.place()).count();
            if let Err(error) = member.measure(sharers.max(1) as u64).await {
                member.blame(&error);
            }
        }
        self.summarise();
    }

    /// To be called after a member's space or health has changed.
    pub fn summarise(&self) {
        let mut summary = self.summary.write();
        let mut places = BTreeMap::<u64, Vec<Space>>::new();
        for member in &self.members {
            if let Some(place) = member.place() {
                places.entry(place).or_default().push(member.space());
            }
        }
        summary.places = places.len();
        for (room, copies) in summary.rooms.iter_mut().zip(1..) {
            let fitting = |bytes: fn(&Space) -> u64| {
                fitting_bytes(places.values().map(|disks| disks.iter().map(bytes).sum()).collect(), copies)
            };
            *room = Room {
                copies,
                capacity_bytes: fitting(|space| space.capacity_bytes),
                free_bytes: fitting(|space| space.capacity_bytes.saturating_sub(space.used_bytes)),
                emergency_free_bytes: fitting(|space| space.limit_bytes.saturating_sub(space.used_bytes)),
            };
        }
    }

    /// Picks disks on different places until `extent`, which `holders` have, would have `copies`, and books the space.
    pub fn book(
        &self,
        extent: ExtentId,
        stream: StreamKind,
        bytes: u32,
        copies: Copies,
        holders: &[Arc<Member>],
    ) -> Result<Vec<Arc<Member>>, Error> {
        let mut loads = self.loads.lock();
        self.summarise();
        if self.places() == 0 {
            return Err(Error::Unavailable("no disk is healthy".into()));
        }
        let mut ranked: Vec<_> = self.members.iter().map(|member| (member, member.space())).enumerate().collect();
        ranked.retain(|(_, (member, space))| {
            member.is_healthy() && space.used_bytes + u64::from(bytes) <= space.limit_bytes
        });
        ranked.sort_by_key(|&(index, (member, space))| {
            let free_bytes = space.capacity_bytes.saturating_sub(space.used_bytes);
            let is_too_slow = stream != StreamKind::Data && member.record.class != Class::Fast;
            (free_bytes < bytes.into(), is_too_slow, Reverse(free_bytes / (1 + loads[index])))
        });
        let mut places: Vec<_> = holders.iter().map(|holder| holder.place()).collect();
        let wanted = copies.within(self.places());
        ranked.retain(|(_, (member, _))| {
            let is_picked = places.len() < wanted && !places.contains(&member.place());
            places.extend(is_picked.then(|| member.place()));
            is_picked
        });
        if places.len() < wanted {
            return Err(Error::NoSpace);
        }
        loads.iter_mut().for_each(|load| *load /= 2);
        for &(index, (member, _)) in &ranked {
            loads[index] += 1;
            member.book(extent, bytes);
        }
        self.summarise();
        Ok(ranked.into_iter().map(|(_, (member, _))| member.clone()).collect())
    }
}

/// A place takes at most one copy of a byte, so the largest places may be unable to use all that they have.
fn fitting_bytes(mut places: Vec<u64>, copies: u64) -> u64 {
    places.sort_unstable_by_key(|&bytes| Reverse(bytes));
    let without_largest = |count: u64| places.iter().skip(count as usize).sum::<u64>() / (copies - count);
    (0..copies).map(without_largest).min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::fitting_bytes;

    #[test]
    fn a_large_disk_counts_only_as_far_as_others_can_mirror_it() {
        assert_eq!(fitting_bytes(vec![10, 100], 1), 110);
        assert_eq!(fitting_bytes(vec![10, 100], 2), 10);
        assert_eq!(fitting_bytes(vec![50, 100, 50], 2), 100);
        assert_eq!(fitting_bytes(vec![60, 60, 60], 2), 90);
        assert_eq!(fitting_bytes(vec![100, 100, 10, 20], 3), 30);
        assert_eq!(fitting_bytes(vec![100], 2), 0);
    }
}
