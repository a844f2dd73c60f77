//! The limits of a file system, with their reasons.

use std::time::Duration;

/// What Linux, macOS and Windows all allow.
pub const NAME_BYTES_MAX: usize = 255;
/// Linux's `PATH_MAX` without the final zero.
pub const SYMLINK_BYTES_MAX: usize = 4095;
/// The largest `off_t`.
pub const FILE_BYTES_MAX: u64 = i64::MAX as u64;
/// Of one read or write.
pub const IO_BYTES_MAX: usize = weft_shard::IO_BYTES_MAX;
/// Clients keep link counts in 32 bits, some of them signed.
pub const LINKS_MAX: u32 = i32::MAX as u32;
/// How deep a directory can be moved: the loop check reads every ancestor under the shard's lock. No path that fits
/// in `PATH_MAX` is deeper.
pub const DEPTH_MAX: usize = 2048;
/// Of one page of a listing, which is read under one hold of the shard's lock and may pin an index page per entry.
pub const PAGE_ENTRIES_MAX: usize = 512;
/// What each name adds to a share's use, so that a quota also bounds empty files and hard links.
pub const NAME_CHARGE_BYTES: u64 = 512;
/// Entries of an ACL that is set. Each check of a file that has one reads them all.
pub const ACES_MAX: usize = 128;
/// Of an extended attribute's value, as on Linux.
pub const XATTR_BYTES_MAX: usize = 64 << 10;
/// Of its name: Linux's 255 without `user.`.
pub const XATTR_NAME_BYTES_MAX: usize = 250;
/// On one inode. However long their names are, they fit the 64 KiB that Linux can list.
pub const XATTRS_MAX: usize = 256;
/// What each adds to a share's use besides its name and value, so that a quota also bounds empty ones.
pub const XATTR_CHARGE_BYTES: u64 = 32;
/// What all of one inode may be charged. They lie in the index, where they compete with names for memory.
pub const FILE_XATTR_BYTES_MAX: u64 = 1 << 20;
/// Of one copy, so that it is answered long before its client gives up.
pub const COPY_BYTES_MAX: u64 = 64 << 20;
/// Requests that a share remembers. One whose reply was lost must outlast all that its client sends until the retry,
/// perhaps on other connections, so at full speed this count and not the lifetime ends its protection.
pub const RETRIES_MAX: usize = 65_536;
/// What it may remember even when other shares have taken the node's memory for that: 16 full connections.
pub const RETRIES_MIN: usize = 4096;
/// How long it remembers one, counted in uptime, since a client cannot retry while the server is down.
pub const RETRY_LIFETIME: Duration = Duration::from_secs(600);

/// An inode number is the object part of a key.
pub const INODE_NUMBER_END: u64 = 1 << 56;
/// The range of a sparse file that is counted under one hold of the shard's lock: 4,096 pointers of 4 KiB.
pub(crate) const COUNT_STEP_BYTES: u64 = 16 << 20;
/// What a copy holds in memory at a time.
pub(crate) const COPY_STEP_BYTES: u64 = 1 << 20;
/// The runs of data and the holes that one copy takes on, however short they are.
pub(crate) const COPY_STEPS_MAX: usize = 4096;
/// Items that a long scan reads, or a sweep erases, under one hold of the shard's lock.
pub(crate) const STEP_ITEMS: usize = 1024;

/// Client machines with opens or locks in one share.
pub const HOLDERS_MAX: usize = 16_384;
/// Opens, locks and delegations in one share. They are all in memory, at about 200 bytes each.
pub const HOLDS_MAX: usize = 1 << 20;
/// Of one client there: what a process may have open where Linux's limit is raised for a server.
pub const HOLDER_HOLDS_MAX: usize = 1 << 17;
/// On one file. Each request for a lock or an open compares with all of them.
pub const FILE_HOLDS_MAX: usize = 1 << 15;
/// Of what a refused client learns of a lock's owner, and of a client's name. Linux's names are shorter.
pub const LOCK_LABEL_BYTES_MAX: usize = 128;
/// That one file system lists for an administrator, unless more clients than this have locks. Its other work waits.
pub const LOCKS_LISTED_MAX: usize = 4000;
/// How long a client whose lease is over keeps what is in nobody's way. It outlasts a reboot of its node.
pub const COURTESY: Duration = Duration::from_secs(900);
/// How long a request waits for delegations to come back before its client is told to try again. Linux takes milliseconds.
pub(crate) const RECALL_PATIENCE: Duration = Duration::from_secs(2);
/// How long a file whose delegation was recalled gets no new one.
pub(crate) const CONTENTION_MEMORY: Duration = Duration::from_secs(30);
/// Recalls that a holder is told of in one answer.
pub(crate) const RECALLS_AT_ONCE: usize = 256;
/// How often leases are looked at, and orphans that were closed are freed.
pub(crate) const HOLDS_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The shards that hold a distributed share's top-level directories. They divide evenly among 2, 3, 4, 6 and 12 nodes.
pub const PARTS: u64 = 12;
/// How often intents are looked for that a crash or a failover has left.
pub(crate) const INTENT_SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// A member takes this fraction of the unclaimed quota ahead, so that all together leave more than half of it.
pub(crate) const LEASE_DIVISOR: u64 = 32;
/// A directory's load is its average over one or two of these.
pub(crate) const LOAD_WINDOW: Duration = Duration::from_secs(5);
/// Directories of one part whose load is counted at a time.
pub(crate) const METERS_MAX: usize = 4096;
