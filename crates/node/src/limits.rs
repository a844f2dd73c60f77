//! The node's limits and timeouts, with their reasons, and how it divides its memory.

use std::ops::RangeInclusive;
use std::sync::Weak;
use std::time::Duration;

use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use weft_shard::Engine;

use crate::Error;

/// Every share is opened at each start, which has two seconds. Each part of a distributed one counts too.
pub const SHARES_MAX: usize = 1000;
/// Each has a socket on every node, and a line in each answer to status.
pub const VOLUMES_MAX: usize = 4096;
/// Windows gives its initiator's name as the user's, and an iSCSI name has up to 223 bytes.
pub const CHAP_USER_BYTES: RangeInclusive<usize> = 1..=223;
/// RFC 7143 asks for 96 bits, and Linux's initiator takes no longer one.
pub const CHAP_SECRET_BYTES: RangeInclusive<usize> = 12..=255;
/// A name is also a directory in mount points, and SMB allows 80 characters.
pub const NAME_BYTES_MAX: usize = 64;
/// The list is searched on every request.
pub const ALLOWED_NETWORKS_MAX: usize = 128;
/// Status names this many, which bounds its size and the memory of a search.
pub const AFFECTED_FILES_MAX: usize = 100;
/// So that a mistyped name does not pick a node or a disk by chance.
pub const ID_PREFIX_BYTES_MIN: usize = 4;
/// What the recovery of one share takes for read buffers, with room to spare.
const OPENING_BYTES: u64 = 16 << 20;
/// Recoveries that run together share the coordinator's flushes, which take this many commits.
const SHARES_OPENING_MAX: u64 = 64;
/// A few extents for each stream, and the reserves.
pub const DISK_MIN: ByteSize = ByteSize::mb(64);
/// A few clients' largest requests, a checkpoint and some cache.
const MEMORY_MIN: ByteSize = ByteSize::mb(128);
/// Code, stacks and the coordinator.
const PROCESS_BYTES: u64 = 20 << 20;
/// Requests in flight, of NFS and again of the block protocols; no network fills more than this.
const BUFFERS_BYTES_MAX: u64 = 512 << 20;
/// Recent requests: full tables for eighty busy shares.
const RETRIES_BYTES_MAX: u64 = 256 << 20;

/// How often the resident size is compared with `--memory`.
const MEMORY_INTERVAL: Duration = Duration::from_millis(250);
/// How soon a share that has failed, or whose turn has come, is noticed when nothing else changes.
pub const SUPERVISION_INTERVAL: Duration = Duration::from_millis(100);
/// The interval grows by as much for each so many stores, so that looking at them all stays cheap.
pub const SUPERVISED_AT_ONCE: usize = 1024;
/// A command waits this long for a share's owner.
pub const SHARE_CHANGE_PATIENCE: Duration = Duration::from_secs(15);
/// Between two looks at the volumes' clients: twice in each spell by which the fabric judges their traffic.
pub const TRAFFIC_INTERVAL: Duration = Duration::from_millis(250);
/// A node that stops waits this long for others to take its shares.
pub const HANDOVER_PATIENCE: Duration = Duration::from_secs(10);
/// Each further attempt to open a share waits twice as long, up to the maximum.
pub const REOPEN_PAUSE_MIN: Duration = Duration::from_millis(250);
pub const REOPEN_PAUSE_MAX: Duration = Duration::from_secs(16);
/// For a small request to a share, since administration must go on while its disks hang or are full.
pub const SHARE_TIMEOUT: Duration = Duration::from_secs(2);
/// For another node's figures. It is longer than that node waits for a share.
pub const REPORT_PATIENCE: Duration = Duration::from_millis(2500);
/// For another node to open, label and remember a disk.
pub const DISK_ADDITION_PATIENCE: Duration = Duration::from_secs(15);
/// The fabric looks at its disks every two seconds, and lets go of a removed one then.
pub const DISK_RELEASE_PATIENCE: Duration = Duration::from_secs(5);
/// How soon a node forgets a disk that has left the pool.
pub const DISK_LIST_INTERVAL: Duration = Duration::from_millis(500);
/// For a new node to get its lease and its shares. It takes no share of another in its first three seconds.
pub const SETTLING_PATIENCE: Duration = Duration::from_secs(5);
/// For the few waits that no event ends.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Status waits this long for a search for affected files, and otherwise shows what the last one found.
pub const SEARCH_PATIENCE: Duration = Duration::from_millis(500);
/// What a search found is kept at least this long, and so long that searching takes a tenth of the time at most.
pub const SEARCH_LIFETIME_MIN: Duration = Duration::from_secs(2);
pub const SEARCH_REST_FACTOR: u32 = 9;
/// Between attempts to reach an etcd that is not up yet.
pub const ETCD_RETRY_PAUSE: Duration = Duration::from_millis(500);
/// An accept that failed for want of descriptors or memory would fail again at once.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A killed node holds its locks until the kernel has finished its I/O, which may be after the next has started.
pub const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(1);

/// For one call to a part of a distributed share, which may wait for a busy journal.
pub const ERRAND_PATIENCE: Duration = Duration::from_secs(5);
/// How long another node's addresses are used for referrals before it is asked again.
pub const DOORS_LIFETIME: Duration = Duration::from_secs(1);
/// With the longest names they fit one message between nodes.
pub const DIRECTORIES_SHOWN_MAX: usize = 4000;
/// How often a node looks whether its parts of a share are too busy.
pub const HEAT_INTERVAL: Duration = Duration::from_secs(5);
/// Below this, a move costs clients more than it gains them.
pub const HOT_OPERATIONS_PER_SECOND: f64 = 200.0;
/// A swap must bring the load of the busier of its two nodes below this share of what it was.
pub const RELIEF_SHARE_MAX: f64 = 0.75;
/// After a swap, for caches to fill and the loads to show.
pub const SWAP_REST: Duration = Duration::from_secs(60);

/// Reads `10G` and `10GB` as powers of 1000, and `10GiB` as powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    match text.trim().parse() {
        Ok(ByteSize(bytes)) if (1..1 << 63).contains(&bytes) => Ok(bytes),
        Ok(_) => Err(Error::Invalid(format!("{text:?} is out of range; give more than 0 and less than 8 EiB"))),
        Err(_) => Err(Error::Invalid(format!("{text:?} is not a size; write it like 500M, 10GiB or 1.5TB"))),
    }
}

/// A quarter of what this process may use.
pub fn default_memory_bytes() -> u64 {
    (machine_bytes() / 4).max(MEMORY_MIN.0)
}

fn machine_bytes() -> u64 {
    let mut system = System::new().expect("sysinfo supports Linux");
    let pid = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(sysinfo::Process::cgroup_limits);
    cgroup.map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())
}

#[derive(Clone, Copy)]
pub struct Memory {
    pub nfs_bytes: u64,
    pub block_bytes: u64,
    pub retries_bytes: u64,
    pub engine_bytes: u64,
}

impl Memory {
    pub fn divide(bytes: u64) -> Result<Self, Error> {
        let (asked, machine) = (ByteSize(bytes), ByteSize(machine_bytes()));
        if asked < MEMORY_MIN {
            let least = MEMORY_MIN.display().si();
            return Err(Error::Invalid(format!("--memory {asked} is too little; give at least {least}")));
        } else if asked > machine {
            tracing::warn!("--memory {asked} is more than the {machine} there is; the kernel may kill the node");
        }
        let (nfs_bytes, block_bytes) = ((bytes / 8).min(BUFFERS_BYTES_MAX), (bytes / 16).min(BUFFERS_BYTES_MAX));
        let retries_bytes = (bytes / 32).min(RETRIES_BYTES_MAX);
        let engine_bytes = bytes - nfs_bytes - block_bytes - retries_bytes - PROCESS_BYTES;
        Ok(Self { nfs_bytes, block_bytes, retries_bytes, engine_bytes })
    }

    pub fn shares_opening(self) -> usize {
        (self.engine_bytes / OPENING_BYTES).min(SHARES_OPENING_MAX) as usize
    }
}

/// Has the caches give way while the process holds more than `limit_bytes`.
pub async fn watch_memory(engine: Weak<Engine>, limit_bytes: u64) {
    let mut system = System::new().expect("sysinfo supports Linux");
    let pid = sysinfo::Pid::from_u32(std::process::id());
    let memory = ProcessRefreshKind::nothing().with_memory();
    while let Some(engine) = engine.upgrade() {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        engine.yield_memory(system.process(pid).map_or(0, sysinfo::Process::memory) as i64 - limit_bytes as i64);
        drop(engine);
        tokio::time::sleep(MEMORY_INTERVAL).await;
    }
}

/// Each connection and each cached replica takes a descriptor, and the usual soft limit is 1024.
pub fn raise_open_files() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
