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
/// Requests that a share remembers. One whose reply was lost must outlast all that its client sends until the retry,
/// perhaps on other connections, so at full speed this count and not the lifetime ends its protection.
pub const RETRIES_MAX: usize = 65_536;
/// What it may remember even when other shares have taken the node's memory for that: 16 full connections.
pub const RETRIES_MIN: usize = 4096;
/// How long it remembers one, counted in uptime, since a client cannot retry while the server is down.
pub const RETRY_LIFETIME: Duration = Duration::from_secs(600);

/// An inode number is the object part of a key.
pub(crate) const INODE_NUMBER_END: u64 = 1 << 56;
/// The range of a sparse file that is counted under one hold of the shard's lock: 4,096 pointers of 4 KiB.
pub(crate) const COUNT_STEP_BYTES: u64 = 16 << 20;
/// Items that a long scan reads, or a sweep erases, under one hold of the shard's lock.
pub(crate) const STEP_ITEMS: usize = 1024;
