//! The pool's condition in plain words. A warning says what is wrong and what to do.

use std::time::Duration;

use bytesize::ByteSize;
use weft_fabric::Health;

use crate::affected::Affected;
use crate::limits::DISK_MIN;
use crate::store::{Kind, StoreRecord};
use crate::{DiskCondition, DiskInfo, NodeInfo, NodeState};

pub const ETCD_UNREACHABLE: &str = "this node cannot reach etcd, so nothing can fail over, heal or be changed, \
    and what it says of other nodes may be out of date; bring back a majority of etcd's members";

/// With its node, if that may be another.
fn named(disk: &DiskInfo, is_clustered: bool) -> String {
    if is_clustered { format!("disk {:?} of node {}", disk.path, disk.node) } else { format!("disk {:?}", disk.path) }
}

fn span(seconds: u64) -> String {
    let unit = if seconds < 120 { 1 } else { 60 };
    humantime::format_duration(Duration::from_secs(seconds.max(1) / unit * unit)).to_string()
}

pub fn node_warnings<'a>(nodes: &'a [NodeInfo], disks: &'a [DiskInfo]) -> impl Iterator<Item = String> + 'a {
    nodes.iter().filter_map(|node| {
        let NodeInfo { id, name, .. } = node;
        let mut own = disks.iter().filter(|disk| disk.node_id == *id);
        let remedy = format!("start it or, if it is gone for good, run weft node remove {id}");
        match (node.state, node.address) {
            (NodeState::Down, _) => {
                Some(format!("node {name} has been down for {}; {remedy}", span(node.down_seconds.unwrap_or(0))))
            }
            (NodeState::Unreachable, Some(address)) => {
                Some(format!("node {name} is unreachable from this one; check the network to {address}"))
            }
            (NodeState::Up, _) if node.disks == 0 => {
                Some(format!("node {name} has no disk; give it one with weft disk add DIR --node {id}"))
            }
            (NodeState::Up, _) => own.find(|disk| disk.state == DiskCondition::Unreachable).map(|disk| {
                format!("{} is slow or does not answer; look at that node's kernel log", named(disk, true))
            }),
            _ => None,
        }
    })
}

pub fn disk_warnings(disks: &[DiskInfo], is_clustered: bool) -> impl Iterator<Item = String> {
    disks.iter().filter_map(move |disk| {
        let (name, id) = (named(disk, is_clustered), &disk.id);
        let back = if disk.state == DiskCondition::Failed { "empty or replace it" } else { "mount or replace it" };
        match &disk.problem {
            Some(problem) => {
                Some(format!("{name} {problem}; {back} and run weft disk add, or do without: weft disk remove {id}"))
            }
            None if disk.answers() && disk.total_bytes < DISK_MIN.0 / 2 => Some(format!(
                "{name} has no room, as Weft leaves a tenth of a file system free unless told; \
                 make room there, or start with --disk DIR,size=SIZE"
            )),
            None => None,
        }
    })
}

pub fn damage_warnings(health: &Health, affected: &Affected) -> impl Iterator<Item = String> {
    // An extent stays marked until the cleaner has emptied it, which may be long after its files were restored.
    let is_harmless = affected.files.is_empty() && affected.volumes.is_empty() && !affected.is_partial;
    let damaged_extents = if is_harmless { 0 } else { health.damaged_extents };
    let findings = [
        (health.lost_extents, ["extent has", "extents have"], "no copy on a working disk; bring the disks back"),
        (damaged_extents, ["extent is", "extents are"], "damaged in every copy; restore what is affected"),
        (health.damaged_reads, ["read", "reads"], "found no good copy; weft scrub finds all the affected files"),
        (health.healed_reads, ["read", "reads"], "found a bad copy and used another; a disk may be failing"),
    ];
    let hit = |name| {
        format!("volume {name} has data that no disk gives; bring back any missing disk, or restore it from a backup")
    };
    let findings = findings.into_iter().filter_map(|(count, subject, finding)| counted(count, subject, finding));
    findings.chain(affected.volumes.iter().map(hit))
}

/// `None` for none.
fn counted(count: u64, [one, several]: [&str; 2], finding: &str) -> Option<String> {
    (count > 0).then(|| format!("{count} {} {finding}", if count == 1 { one } else { several }))
}

pub fn degraded_warning(health: &Health) -> Option<String> {
    let outlook = match health {
        Health { unplaced_bytes: 1.., is_spread: true, .. } => "as soon as another node has room",
        Health { unplaced_bytes: 1.., .. } => "as soon as another device has room",
        _ => "unaided",
    };
    counted(health.degraded_extents, ["extent lacks", "extents lack"], &format!("a copy, and will get one {outlook}"))
}

pub fn waiting_warning(waiting: &[&StoreRecord], health: &Health, min_copies: u8) -> Option<String> {
    let some = |kind| match Vec::from_iter(waiting.iter().filter(|record| record.kind() == kind))[..] {
        [] => None,
        [one] => Some(one.to_string()),
        ref several => Some(format!("{} {kind}s", several.len())),
    };
    let stores =
        [Kind::Share, Kind::Volume].into_iter().filter_map(some).reduce(|one, other| one + " and " + &other)?;
    Some(match health.places {
        0 => format!("writes to {stores} wait, as no disk takes them; add one with weft disk add"),
        places => format!(
            "writes to {stores} wait, as too few nodes are healthy ({places}) for --min-copies {min_copies}; \
             bring a node back, or add one"
        ),
    })
}

/// For a store that is nearly full although the pool is not.
pub fn uneven_warning(store: &StoreRecord, disks: &[DiskInfo], health: &Health) -> String {
    let working = disks.iter().filter(|disk| disk.state == DiskCondition::Healthy);
    let limit = working.min_by_key(|disk| disk.total_bytes.saturating_sub(disk.used_bytes));
    format!(
        "{store} is more than 90% full, as each copy needs a {} of its own and {} has little room; \
         delete files, or add a disk with weft disk add",
        if health.is_spread { "node" } else { "device" },
        limit.map_or("a disk".into(), |disk| named(disk, health.is_spread))
    )
}

pub fn protection(health: &Health, disks: &[DiskInfo], is_coordinator_exposed: bool) -> String {
    let (one, several) = if health.is_spread { ("disk or node", "disks or nodes") } else { ("disk", "disks") };
    let racks = match health.rack_failures_survived {
        None => String::new(),
        Some(0) => ", but not of a whole rack".into(),
        Some(1) => ", or of one rack".into(),
        Some(count) => format!(", or of {count} racks"),
    };
    let working_disks = disks.iter().filter(|disk| disk.state == DiskCondition::Healthy).count();
    let but = match (health.failures_survived, health.places) {
        _ if health.lost_extents > 0 => return format!("some data cannot be read until a missing {one} returns"),
        (1, _) => return format!("survives a crash, a power loss and the failure of any one {one}{racks}"),
        (count @ 2.., _) => {
            return format!("survives a crash, a power loss and the failure of any {count} {several}{racks}");
        }
        (_, ..2) if health.is_spread => "too few nodes are healthy",
        (_, ..2) if working_disks > 1 => "all disks are on one device; add one on another with weft disk add",
        (_, ..2) => "there is one copy; add a disk on another device with weft disk add",
        _ if is_coordinator_exposed => "the coordinator is on only one device",
        _ if health.degraded_extents > 0 => "some data is still waiting for its second copy",
        _ => "a share or volume asks for one copy",
    };
    format!("survives a crash or a power loss, but not the failure of a {one} ({but})")
}

/// `None` until something has been copied.
pub fn repair_seconds_left(health: &Health) -> Option<u64> {
    match (health.repairing_bytes, health.repaired_bytes_per_second) {
        (0, _) => Some(0),
        (_, 0) => None,
        (bytes, rate) => Some(bytes.div_ceil(rate)),
    }
}

pub fn healing(health: &Health, repair_after: Duration) -> Vec<String> {
    let (place, mut lines) = (if health.is_spread { "node" } else { "device" }, Vec::new());
    if health.repairing_bytes > 0 {
        let end = repair_seconds_left(health).map_or("just begun".into(), |left| format!("about {} left", span(left)));
        lines.push(format!("copying {} to other {place}s: {end}", ByteSize(health.repairing_bytes)));
    }
    if health.awaited_bytes > 0 {
        let (bytes, patience) = (ByteSize(health.awaited_bytes), span(repair_after.as_secs()));
        lines.push(format!(
            "{bytes} of copies wait for a node that may come back, and are made again once it has been down for {patience}"
        ));
    }
    if health.unplaced_bytes > 0 {
        lines.push(format!(
            "{} of copies cannot be made, as no other {place} has room",
            ByteSize(health.unplaced_bytes)
        ));
    }
    if health.failures_survived > 0 {
        lines.push(match health.has_room_to_heal {
            true => format!("there is room to heal after the loss of any {place}"),
            false => format!(
                "there is no room to heal after the loss of a {place}; that takes another {place}, or more free space"
            ),
        });
    }
    lines
}
