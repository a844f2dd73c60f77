//! All disks: what the coordinator, the peers' reports and this node's own experience say of each, and how much fits.
//!
//! Placement, repair and status look only at a [`Map`], which is drawn anew after each change. Changes of figures alone
//! come from all nodes at once, so for those it is drawn when it is next looked at.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use weft_coordinator::Revision;
use weft_runtime::World;
use xxhash_rust::xxh3::xxh3_64;

use crate::catalogue::{DiskRecord, Duty, NodeRecord};
use crate::limits::{STRIKE_LIFETIME, STRIKES_MAX, SUSPICION_MIN};
use crate::member::{Member, Place, Pulse, Rack, Route, Size, Standing};
use crate::request::Report;
use crate::store::Store;
use crate::{COPIES_MAX, Copies, DiskId, DiskState, NodeId, Options, ShardId};

/// How many bytes fit when each is stored `copies` times on different places.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub copies: u64,
    /// False while there are too few places for the copies that a write must have.
    pub is_writable: bool,
    /// Some of the capacity is on disks that are expected back, and counts as free only then.
    pub is_awaiting_disks: bool,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// Free for the node's own work. It may reach into the share of a file system that clients must leave free.
    pub emergency_free_bytes: u64,
    /// What the shards of other nodes hold.
    pub foreign_bytes: u64,
}

pub(crate) struct Pool {
    world: Arc<dyn World>,
    node: NodeId,
    min_copies: usize,
    repair_after: Duration,
    facts: Mutex<Facts>,
    map: RwLock<Arc<Map>>,
    has_new_figures: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Facts {
    pub disks: BTreeMap<DiskId, DiskFacts>,
    pub nodes: BTreeMap<NodeId, NodeFacts>,
}

#[derive(Default)]
pub(crate) struct DiskFacts {
    pub record: Option<(Arc<DiskRecord>, Revision)>,
    pub store: Option<Arc<Store>>,
    /// This node was told to use it.
    pub is_given: bool,
    pub used_bytes: u64,
    /// Replicas that this node placed on it lately.
    pub load: u64,
    size: Size,
    /// Cleared by the first good report after this time.
    suspect_until: Option<Duration>,
    last_strike: Duration,
    pulse: Arc<Pulse>,
}

pub(crate) struct NodeFacts {
    pub record: NodeRecord,
    pub down_since: Option<Duration>,
    /// `None` while it does not answer.
    pub report: Option<Report>,
    /// It has a lease, but neither this node nor those that this one hears can call it.
    pub silent_since: Option<Duration>,
    /// When it last said that it had a lease.
    pub leased_at: Option<Duration>,
    /// These two are the last that it reported.
    pub live_bytes: u64,
    pub attended: Vec<ShardId>,
}

#[derive(Default)]
pub(crate) struct Map {
    pub members: BTreeMap<DiskId, Member>,
    /// Those that take writes.
    pub places: usize,
    /// With those that are expected back.
    pub expected_places: usize,
    /// With those that are gone, until an administrator removes them.
    pub known_places: usize,
    /// Whether places are nodes.
    pub is_spread: bool,
    /// Grows whenever a disk's standing or place changes.
    pub generation: u64,
    /// By the number of copies that is asked for.
    rooms: [Room; COPIES_MAX as usize],
}

impl Pool {
    pub fn new(world: Arc<dyn World>, node: NodeId, options: &Options) -> Self {
        let (min_copies, repair_after) = (options.min_copies.into(), options.repair_after);
        let (facts, map, has_new_figures) = Default::default();
        Self { world, node, min_copies, repair_after, facts, map, has_new_figures }
    }

    pub fn map(&self) -> Arc<Map> {
        self.current().clone()
    }

    pub fn room(&self, copies: Copies) -> Room {
        self.current().room(copies)
    }

    fn current(&self) -> RwLockReadGuard<'_, Arc<Map>> {
        // Whoever holds the facts leaves the figures to a later look, or draws the map.
        if self.has_new_figures.load(Ordering::Relaxed)
            && let Some(facts) = self.facts.try_lock()
        {
            self.redraw(&facts);
        }
        self.map.read()
    }

    fn redraw(&self, facts: &Facts) {
        self.has_new_figures.store(false, Ordering::Relaxed);
        let map = Arc::new(self.draw(facts));
        *self.map.write() = map;
    }

    pub fn look<T>(&self, look: impl FnOnce(&Facts) -> T) -> T {
        look(&self.facts.lock())
    }

    /// No other change comes between the map that `change` may read and the one that shows its result.
    pub fn change<T>(&self, change: impl FnOnce(&mut Facts) -> T) -> T {
        let mut facts = self.facts.lock();
        if self.has_new_figures.load(Ordering::Relaxed) {
            self.redraw(&facts);
        }
        let result = change(&mut facts);
        self.redraw(&facts);
        result
    }

    /// For a change that leaves every disk's standing as it is, unless it says otherwise.
    pub fn count(&self, change: impl FnOnce(&mut Facts) -> bool) {
        let mut facts = self.facts.lock();
        if change(&mut facts) { self.redraw(&facts) } else { self.has_new_figures.store(true, Ordering::Relaxed) }
    }

    /// To be called after a local disk's size or health has changed, and now and then for the time that has passed.
    pub fn summarise(&self) {
        self.change(|_| ());
    }

    pub fn stores(&self) -> Vec<Arc<Store>> {
        self.look(|facts| facts.disks.values().filter_map(|disk| disk.store.clone()).collect())
    }

    /// Avoids a disk until it is heard of again. One that was late is avoided for longer each time.
    pub fn suspect(&self, disk: DiskId, was_late: bool) {
        let now = self.world.monotonic();
        self.change(|facts| facts.disks.entry(disk).or_default().suspect(now, was_late));
    }

    /// Takes note of a node's report, or of its silence.
    pub fn hear(&self, node: NodeId, report: Option<Report>) {
        let (now, is_needy) = (self.world.monotonic(), !self.map.read().room(Copies::Auto).is_writable);
        self.count(|facts| {
            let mut is_news = false;
            for (id, disk) in &mut facts.disks {
                if disk.record.as_ref().is_none_or(|(record, _)| record.node != node) {
                    continue;
                }
                let Some(size) = report.as_ref().and_then(|report| report.disks.get(id)) else {
                    is_news |= disk.suspect_until.is_none();
                    disk.suspect(now, false);
                    continue;
                };
                is_news |= std::mem::replace(&mut disk.size, *size).limit_bytes == 0;
                is_news |= disk.suspect_until.take_if(|until| *until <= now || is_needy).is_some();
                if now > disk.last_strike + STRIKE_LIFETIME {
                    disk.pulse.strikes.store(0, Ordering::Relaxed);
                }
            }
            let others =
                facts.nodes.values().filter(|it| ![node, self.node].contains(&it.record.id) && it.down_since.is_none());
            let mut witnesses = others.filter_map(|it| it.report.as_ref()).peekable();
            let is_silent =
                report.is_none() && witnesses.peek().is_some() && witnesses.all(|it| it.unreached.contains(&node));
            if let Some(facts) = facts.nodes.get_mut(&node) {
                is_news |= facts.silent_since.is_some() && !is_silent;
                facts.silent_since = is_silent.then(|| facts.silent_since.unwrap_or(now));
                facts.live_bytes = report.as_ref().map_or(facts.live_bytes, |report| report.live_bytes);
                facts.leased_at = report.as_ref().filter(|it| it.has_lease).map(|_| now).or(facts.leased_at);
                report.iter().for_each(|report| facts.attended.clone_from(&report.attended));
                facts.report = report;
            }
            is_news
        });
    }

    fn draw(&self, facts: &Facts) -> Map {
        let listed = || facts.disks.values().filter_map(|disk| Some((disk, disk.record.as_ref()?)));
        let mut nodes =
            listed().filter(|(_, (record, _))| record.duty == Duty::Serving).map(|(_, (disk, _))| disk.node);
        let is_spread = nodes.next().is_some_and(|first| nodes.any(|node| node != first));
        let members = listed().map(|(disk, listed)| (listed.0.id, self.member(facts, disk, listed, is_spread)));
        let (members, before): (BTreeMap<_, _>, _) = (members.collect(), self.map.read().clone());

        let places = |is_counted: &dyn Fn(&Member) -> bool| {
            let counted = members.values().filter(|member| member.record.duty == Duty::Serving && is_counted(member));
            counted.map(|member| member.place).collect::<BTreeSet<_>>().len()
        };
        let outline = |member: &Member| (member.id(), member.standing, member.place, member.rack, member.record.duty);
        let is_same = members.values().map(outline).eq(before.members.values().map(outline));
        let is_wanted = |member: &Member| facts.disks[&member.id()].is_given || member.used_bytes > 0;
        let mut map = Map {
            places: places(&|member| member.standing == Standing::Sound),
            expected_places: places(&|member| member.standing <= Standing::Away),
            known_places: places(&|member| is_spread || member.standing <= Standing::Away || is_wanted(member)),
            is_spread,
            generation: before.generation + u64::from(!is_same),
            members,
            rooms: Default::default(),
        };
        let others = facts.nodes.values().filter(|node| node.record.id != self.node && node.down_since.is_none());
        let foreign_bytes = others.map(|node| node.live_bytes).sum();
        map.rooms = std::array::from_fn(|index| map.measure(index + 1, self.min_copies, foreign_bytes));
        map
    }

    fn member(&self, facts: &Facts, disk: &DiskFacts, listed: &(Arc<DiskRecord>, Revision), is_spread: bool) -> Member {
        let (record, revision) = listed.clone();
        let node = facts.nodes.get(&record.node);
        let route = match (&disk.store, node.and_then(|node| node.record.address)) {
            _ if record.duty == Duty::Removed => Route::None,
            (Some(store), _) => Route::Local(store.clone()),
            (None, Some(address)) if record.node != self.node && record.state != DiskState::Missing => {
                Route::Remote(address)
            }
            _ => Route::None,
        };
        let is_replaced = |node: &NodeFacts| {
            let mut live = facts.nodes.values().filter(|it| it.down_since.is_none() && it.record.id != node.record.id);
            live.any(|other| other.record.address == node.record.address)
        };
        let (is_broken, is_heard) = match (&route, node) {
            (Route::Local(store), _) => (!store.is_healthy(), true),
            (Route::Remote(_), Some(node)) if let Some(since) = node.silent_since.or(node.down_since) => {
                let is_overdue = self.world.monotonic() >= since + self.repair_after || is_replaced(node);
                (is_overdue || record.state != DiskState::Healthy, false)
            }
            (Route::Remote(_), _) => (record.state != DiskState::Healthy, disk.size.limit_bytes > 0),
            _ => (true, false),
        };
        let standing = match (record.duty, is_heard && disk.suspect_until.is_none()) {
            (Duty::Removed, _) => Standing::Removed,
            _ if is_broken => Standing::Gone,
            (Duty::Serving, true) => Standing::Sound,
            (Duty::Serving, false) => Standing::Away,
            (Duty::Draining, true) => Standing::Leaving,
            (Duty::Draining, false) => Standing::Gone,
        };
        // The number of a device that is not there may be another's by now.
        let device = if matches!(route, Route::None) { record.id.0 } else { record.device };
        let place = Place(record.node, if is_spread { 0 } else { device });
        let rack = node.and_then(|node| node.record.rack.as_ref()).filter(|_| is_spread);
        let rack = rack.map_or(Rack::Only(place), |name| Rack::Named(xxh3_64(name.as_bytes())));
        let (size, pulse) = (disk.store.as_ref().map_or(disk.size, |store| store.size()), disk.pulse.clone());
        let is_serving = record.state == DiskState::Healthy && record.duty == Duty::Serving;
        let may_copy = is_serving && node.is_some_and(|node| node.down_since.is_none());
        Member { record, revision, standing, may_copy, place, rack, size, used_bytes: disk.used_bytes, route, pulse }
    }
}

impl DiskFacts {
    fn suspect(&mut self, now: Duration, was_late: bool) {
        if self.suspect_until.is_some() {
            return;
        }
        self.pulse.alarms.fetch_add(1, Ordering::Relaxed);
        self.suspect_until = Some(now);
        if was_late {
            let strikes = self.pulse.strikes.load(Ordering::Relaxed);
            self.pulse.strikes.store(STRIKES_MAX.min(strikes + 1), Ordering::Relaxed);
            (self.suspect_until, self.last_strike) = (Some(now + SUSPICION_MIN * (1 << strikes)), now);
        }
    }
}

impl Map {
    pub fn room(&self, copies: Copies) -> Room {
        self.rooms[copies.within(usize::MAX) - 1]
    }

    /// Those that take writes.
    pub fn sound(&self) -> impl Iterator<Item = &Member> {
        self.members.values().filter(|member| member.standing == Standing::Sound)
    }

    pub fn standing(&self, disk: DiskId) -> Standing {
        self.members.get(&disk).map_or(Standing::Gone, |member| member.standing)
    }

    pub fn may_copy(&self, disk: DiskId) -> bool {
        self.members.get(&disk).is_some_and(|member| member.may_copy)
    }

    /// Whether new appends may go to these disks.
    pub fn suits(&self, disks: &[DiskId], copies: Copies) -> bool {
        let place = |disk| self.members.get(disk).filter(|member| member.standing == Standing::Sound).map(|m| m.place);
        let is_apart =
            |(index, disk)| place(disk).is_some() && disks[..index].iter().all(|it| place(it) != place(disk));
        disks.len() as u64 == self.room(copies).copies && disks.iter().enumerate().all(is_apart)
    }

    /// How many of `bytes` fit when they are stored `copies` times on the disks that stand no worse than `worst`.
    pub fn fitting(&self, copies: u64, worst: Standing, bytes: impl Fn(&Member) -> u64) -> u64 {
        let mut places = BTreeMap::<Place, u64>::new();
        for member in self.members.values().filter(|it| it.standing <= worst && it.standing != Standing::Leaving) {
            *places.entry(member.place).or_default() += bytes(member);
        }
        fitting_bytes(places.into_values().collect(), copies)
    }

    fn measure(&self, asked: usize, min_copies: usize, foreign_bytes: u64) -> Room {
        let least = if self.is_spread { asked.min(min_copies).min(self.known_places) } else { 1 };
        let copies = asked.min(self.places).max(least) as u64;
        let emergency_bytes = |member: &Member| member.size.limit_bytes.saturating_sub(member.used_bytes);
        Room {
            copies,
            is_writable: self.places >= least,
            is_awaiting_disks: self.members.values().any(|member| member.standing == Standing::Away),
            // A reboot must not make the pool look overfull.
            capacity_bytes: self.fitting(copies, Standing::Away, |member| member.size.capacity_bytes),
            free_bytes: self.fitting(copies, Standing::Sound, Member::free_bytes),
            emergency_free_bytes: self.fitting(copies, Standing::Sound, emergency_bytes),
            foreign_bytes: foreign_bytes / copies,
        }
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
