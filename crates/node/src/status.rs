//! What a node says about itself.

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use weft_disk::IoMode;
use weft_fabric::{Class, DiskState, DiskStatus, Health};
use weft_shard::Space;

use crate::ShareInfo;
use crate::disks::{Pool, fault};
use crate::limits::DISK_MIN;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// There are no warnings.
    pub healthy: bool,
    /// What the data survives now, in words.
    pub protection: String,
    pub failures_survived: usize,
    /// Each says what is wrong and what to do.
    pub warnings: Vec<String>,
    pub version: String,
    pub cluster: String,
    pub data_directory: PathBuf,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub cores: usize,
    pub memory_bytes: u64,
    /// These two count every copy.
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub extents: u64,
    pub degraded_extents: u64,
    pub lost_extents: u64,
    /// These two count since the start.
    pub damaged_reads: u64,
    pub healed_reads: u64,
    pub disks: Vec<DiskInfo>,
    pub shares: Vec<ShareInfo>,
    pub nfs: Service,
    pub portmap: Service,
    /// `None` on a node that is in no cluster.
    pub peers: Option<Service>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskInfo {
    pub id: String,
    pub path: String,
    /// `fast` or `capacity`.
    pub class: String,
    /// `healthy`, `failed` or `missing`.
    pub state: String,
    pub problem: Option<String>,
    /// `ring` or `threads`.
    pub io_mode: Option<String>,
    pub total_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    /// `None` while it is off.
    pub port: Option<u16>,
    pub addresses: Vec<IpAddr>,
    /// Why it is off, or who serves it in the node's place.
    pub note: Option<String>,
}

impl Service {
    pub fn off(reason: impl Into<String>) -> Self {
        Self { note: Some(reason.into()), ..Self::default() }
    }
}

pub fn disk_infos(pool: &Pool) -> Vec<DiskInfo> {
    let info = |disk: DiskStatus| {
        let opened = pool.access.iter().find(|(id, _)| *id == disk.id).map(|(_, opened)| opened);
        let class = match disk.class {
            Class::Fast => "fast",
            Class::Capacity => "capacity",
        };
        let state = match disk.state {
            DiskState::Healthy => "healthy",
            DiskState::Failed(_) => "failed",
            DiskState::Missing => "missing",
        };
        let io_mode = opened.and_then(|opened| opened.as_ref().ok()).map(|mode| match mode {
            IoMode::Ring => "ring".into(),
            IoMode::Threads => "threads".into(),
        });
        DiskInfo {
            id: disk.id.to_string(),
            path: disk.name,
            class: class.into(),
            state: state.into(),
            problem: fault(&disk.state, opened),
            io_mode,
            total_bytes: disk.capacity_bytes,
            used_bytes: disk.used_bytes,
        }
    };
    let mut disks: Vec<_> = pool.disks().into_iter().map(info).collect();
    disks.sort_by(|left, right| left.path.cmp(&right.path));
    disks
}

pub fn disk_warnings(disks: &[DiskInfo]) -> impl Iterator<Item = String> {
    disks.iter().filter_map(|DiskInfo { path, problem, total_bytes, .. }| match problem {
        Some(problem) => {
            Some(format!("disk {path:?} {problem}; bring it back and restart, or add another with --disk"))
        }
        None if *total_bytes < DISK_MIN.0 / 2 => Some(format!(
            "disk {path:?} has no room, as Weft leaves a tenth of a file system free unless told; \
             make room there, or give --disk DIR,size=SIZE"
        )),
        None => None,
    })
}

pub fn health_warnings(health: &Health) -> impl Iterator<Item = String> {
    let findings = [
        (health.lost_extents, "extents have no copy on a working disk; bring the disks back"),
        (health.degraded_extents, "extents lack a copy, and get one as soon as another device has room"),
        (health.damaged_reads, "reads found no good copy; stop the node and run weft check"),
        (health.healed_reads, "reads found a bad copy and used another; a disk may be failing"),
    ];
    findings.into_iter().filter(|(count, _)| *count > 0).map(|(count, finding)| format!("{count} {finding}"))
}

pub fn is_nearly_full(space: Space) -> bool {
    space.used_bytes > space.total_bytes / 10 * 9
}

/// For a share that is nearly full although the pool is not.
pub fn uneven_warning(share: &str, disks: &[DiskInfo]) -> String {
    let working = disks.iter().filter(|disk| disk.problem.is_none());
    let limit = working.min_by_key(|disk| disk.total_bytes.saturating_sub(disk.used_bytes));
    format!(
        "share {share} is more than 90% full, as each copy needs a device of its own and disk {:?} has little room; \
         delete files, or add a disk with --disk",
        limit.map_or("", |disk| &disk.path)
    )
}

pub fn protection(health: &Health, disks: &[DiskInfo], is_coordinator_exposed: bool) -> String {
    let working_disks = disks.iter().filter(|disk| disk.problem.is_none()).count();
    let but = match (health.failures_survived, health.places) {
        _ if health.lost_extents > 0 => return "some data cannot be read until a missing disk returns".into(),
        (1, _) => return "survives a crash, a power loss and the failure of any one disk".into(),
        (count @ 2.., _) => return format!("survives a crash, a power loss and the failure of any {count} disks"),
        (_, ..2) if working_disks > 1 => "all disks are on one device; add one on another with --disk",
        (_, ..2) => "there is one copy; add a disk on another device with --disk",
        _ if is_coordinator_exposed => "the coordinator is on only one device",
        _ if health.degraded_extents > 0 => "some data is still waiting for its second copy",
        _ => "a share asks for one copy",
    };
    format!("survives a crash or a power loss, but not the failure of a disk ({but})")
}
