//! Taking nodes and disks out of the pool. A drain only marks them: repair then moves their copies, as it would for
//! disks that are gone, while they can still be read. Removal is refused while any extent depends on them.

use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Transaction};

use crate::catalogue::*;
use crate::member::{Member, Standing};
use crate::plan::Plan;
use crate::pool::Map;
use crate::{Copies, DiskId, Error, Fabric, NodeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaver {
    /// With all its disks.
    Node(NodeId),
    Disk(DiskId),
}

impl Leaver {
    fn includes(self, member: &Member) -> bool {
        member.standing != Standing::Removed
            && (self == Self::Node(member.record.node) || self == Self::Disk(member.id()))
    }
}

/// For a node that has yet to open its disks.
pub async fn removed_disks(coordinator: &dyn Coordinator) -> Result<Vec<DiskId>, Error> {
    let mut removed = Vec::new();
    for entry in coordinator.list(DISK_PREFIX).await? {
        let record = DiskRecord::decode(&entry.value)?;
        removed.extend((record.duty == Duty::Removed).then_some(record.id));
    }
    Ok(removed)
}

impl Map {
    /// Whether everything would fit with this many copies on the sound disks that are not `leaving`.
    pub(crate) fn could_spare(&self, copies: usize, leaving: impl Fn(&Member) -> bool) -> bool {
        let (copies, stored) = (copies as u64, self.members.values().filter(|it| it.standing != Standing::Removed));
        let usable_bytes = |it: &Member| if leaving(it) { 0 } else { it.spare_bytes() + it.used_bytes };
        self.fitting(copies, Standing::Sound, usable_bytes) * copies > stored.map(|it| it.used_bytes).sum()
    }
}

impl Fabric {
    /// Starts moving all data and shards off. Refused if copies would be lost for lack of places or room.
    pub async fn drain(&self, leaver: Leaver) -> Result<(), Error> {
        self.shared.catch_up().await?;
        let (judged, map) = (self.shared.mirror.revision_of(DRAIN_KEY), self.shared.pool.map());
        let is_live = map.members.values().any(|it| leaver.includes(it) && it.standing <= Standing::Away);
        let mut rest: Vec<_> = map.sound().filter(|it| !leaver.includes(it)).collect();
        let stays_spread = rest.iter().any(|it| it.record.node != rest[0].record.node);
        let place = |it: &&Member| (it.record.node, if stays_spread { 0 } else { it.record.device });
        rest.sort_by_key(place);
        rest.dedup_by_key(|it| place(&*it));
        let (mut most_copies, mut stranded) = (1, 0);
        self.scan(|extent| {
            let record = extent.record();
            if matches!(record.state, State::Open | State::Sealed { .. }) {
                let copies = self.shared.copies(extent.id.shard);
                let plan = Plan::new(&map, &record, copies);
                // One that is gone took its copies with it, and two are only a default.
                let may_shrink = !is_live || (copies == Copies::Auto && !map.is_spread);
                most_copies = most_copies.max(if may_shrink { copies.within(rest.len()) } else { plan.asked() });
                let is_here =
                    record.replicas.iter().any(|disk| map.members.get(disk).is_some_and(|it| leaver.includes(it)));
                stranded += u64::from(is_here && !extent.members().iter().any(|it| it.is_up() || it.store().is_some()));
            }
        })
        .await;
        let places = if map.is_spread { "nodes" } else { "devices" };
        let refusal = if stranded > 0 {
            format!("{stranded} extents on it have no copy that answers; bring it back, or give them up with --force")
        } else if rest.len() < most_copies {
            let remedy = "add another first, or lower --copies with weft share set";
            format!("only {} healthy {places} would be left, and a share needs {most_copies}; {remedy}", rest.len())
        } else if !map.could_spare(most_copies, |it| leaver.includes(it)) {
            format!("the other {places} have no room for its data; add a disk, or delete files")
        } else {
            let drain = || match self.shared.mirror.revision_of(DRAIN_KEY) == judged {
                true => Ok(self
                    .order(leaver, Duty::Draining)
                    .map(|it| it.expect(DRAIN_KEY, judged).put(DRAIN_KEY, Vec::new()))),
                false if self.order(leaver, Duty::Draining).is_none() => Ok(None),
                false => Err(Error::Refused("another drain was ordered at the same time; try again".into())),
            };
            return self.shared.change(drain).await.map(drop);
        };
        Err(Error::Refused(refusal))
    }

    /// Whether there is such a disk to remove, listed or not.
    pub fn has_disk(&self, disk: DiskId) -> bool {
        self.shared.pool.map().standing(disk) != Standing::Removed
            && self.shared.mirror.entry(&disk_key(disk)).is_some()
            || self.strays.lock().iter().any(|stray| stray.id == disk)
    }

    pub fn is_draining(&self, leaver: Leaver) -> bool {
        self.order(leaver, Duty::Draining).is_none()
    }

    /// Calls a drain off.
    pub async fn resume(&self, leaver: Leaver) -> Result<(), Error> {
        self.shared.change(|| Ok::<_, Error>(self.order(leaver, Duty::Serving))).await.map(drop)
    }

    /// What its drain has yet to move. Files that only wait to be deleted count while their disk answers.
    pub async fn remaining_bytes(&self, leaver: Leaver) -> u64 {
        let (map, mut bytes) = (self.shared.pool.map(), 0);
        self.scan(|extent| {
            let record = extent.record();
            let is_held = |it: &&Member| leaver.includes(it) && (it.is_up() || record.replicas.contains(&it.id()));
            bytes += record.disks().filter_map(|disk| map.members.get(&disk)).filter(is_held).count() as u64
                * u64::from(record.file_bytes);
        })
        .await;
        bytes
    }

    /// Forgets what has been drained. With `is_forced`, also what is down and still has copies, even the only ones, and
    /// what has only damaged extents left, which a drain copies but never gives up.
    pub async fn remove(&self, leaver: Leaver, is_forced: bool) -> Result<(), Error> {
        self.shared.catch_up().await?;
        let before = self.shared.pool.map();
        let members = || before.members.values().filter(|it| leaver.includes(it));
        let is_drained =
            members().all(|it| it.record.duty == Duty::Draining) && self.remaining_bytes(leaver).await == 0;
        let mut has_sound_data = false;
        self.scan(|extent| {
            let record = extent.record();
            has_sound_data |=
                !record.is_damaged && members().any(|it| it.is_up() && record.replicas.contains(&it.id()));
        })
        .await;
        let is_leaving = members().all(|it| !it.is_up() || it.record.duty == Duty::Draining);
        let is_given_up = is_forced && is_leaving && !has_sound_data;
        if !is_drained && !is_given_up {
            return Err(Error::Refused("it still holds data; drain it first".into()));
        } else if let Leaver::Node(node) = leaver
            && self.session_of(node).is_some()
            && self
                .entries(OWNER_PREFIX)
                .iter()
                .any(|it| OwnerRecord::decode(&it.value).is_ok_and(|it| it.holder == node))
        {
            return Err(Error::Refused("it still owns shares; drain it first".into()));
        }
        let remove = || {
            let Some(order) = self.order(leaver, Duty::Removed) else { return Ok(None) };
            members().try_fold(order, |order, it| it.expect_same(order, &self.shared.pool.map())).map(Some)
        };
        self.strays.lock().retain(|stray| leaver != Leaver::Disk(stray.id));
        self.shared.change(remove).await.map(drop)
    }

    /// `None` if all is so already.
    fn order(&self, leaver: Leaver, duty: Duty) -> Option<Transaction> {
        let (map, mut order) = (self.shared.pool.map(), Transaction::default());
        for member in map.members.values().filter(|it| leaver.includes(it) && it.record.duty != duty) {
            let (key, record) = (disk_key(member.id()), DiskRecord { duty, ..DiskRecord::clone(&member.record) });
            order = order.expect(&key, Some(member.revision)).put(key, record.encode());
        }
        if let Leaver::Node(node) = leaver
            && let Some((record, revision)) = self.shared.mirror.get::<NodeRecord>(&node_key(node))
            && (duty == Duty::Removed || record.is_draining != (duty == Duty::Draining))
        {
            let value =
                (duty != Duty::Removed).then(|| NodeRecord { is_draining: duty == Duty::Draining, ..record }.encode());
            order = order.expect(node_key(node), Some(revision));
            order.changes.push((node_key(node), value));
        }
        (!order.changes.is_empty()).then_some(order)
    }
}

impl Member {
    /// The order names the revisions in `map`, which must be those that were judged.
    fn expect_same(&self, order: Transaction, map: &Map) -> Result<Transaction, Error> {
        let is_same = map.members.get(&self.id()).is_some_and(|now| now.revision == self.revision);
        if is_same { Ok(order) } else { Err(Error::Refused("it has changed meanwhile; try again".into())) }
    }
}
