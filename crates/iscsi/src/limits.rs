//! Limits and timeouts, with their reasons.

use std::time::Duration;

/// Commands that a session may have under way. Linux sends at most as many unless it is told otherwise.
pub const WINDOW: usize = 128;
/// Immediate commands, and again requests for task management, which the window does not count.
pub const IMMEDIATE_MAX: usize = 16;
/// Of one read, write or verification, which is held in memory whole.
pub const TRANSFER_BYTES_MAX: u32 = 4 << 20;
/// Of the data that comes unasked with a write. A whole window of it fits in a connection's memory.
pub const FIRST_BURST_BYTES_MAX: u32 = (weft_socket::CONNECTION_BYTES_MAX / WINDOW) as u32;
/// Of the data in one PDU from an initiator. It is still in the processor's cache when it is copied to its place.
pub const SEGMENT_BYTES_MAX: u32 = 256 << 10;
/// More than a whole window leaves unsent, so only an initiator that ignores the window and never reads gets here.
pub const UNSENT_BYTES_MAX: usize = 3 * weft_socket::CONNECTION_BYTES_MAX;
/// While more is unsent, a ping's echo has no data, and a discovery session may ask nothing more.
pub const BACKLOG_BYTES_MAX: usize = 1 << 20;
/// Of one WRITE SAME. A pattern that is not zeros is really written, and others wait behind it.
pub const SAME_BYTES_MAX: u32 = 16 << 20;
/// Of one UNMAP, whose list then is about 4 KiB. A range may have any length.
pub const UNMAP_RANGES_MAX: usize = 256;
/// Of them, so many are under way at once, and share a write to the journal.
pub const UNMAP_AT_ONCE: usize = 8;

/// Of the data in a login PDU, by RFC 7143.
pub const LOGIN_SEGMENT_BYTES_MAX: u32 = 8192;
/// Of the keys of one request, over all its PDUs. Those that Weft knows need less than a tenth.
pub const TEXT_BYTES_MAX: usize = 16 << 10;
/// Of an iSCSI name, by RFC 7143.
pub const NAME_BYTES_MAX: usize = 223;
/// Of one node: 500 volumes with 8 sessions each.
pub const SESSIONS_MAX: usize = 4096;
/// Anybody may open one, so they are counted apart. Each lasts a moment.
pub const DISCOVERIES_MAX: usize = 64;
/// Their own memory, so that strangers take none from clients. A quarter of it holds the longest PDU.
pub const DISCOVERY_BYTES: usize = 4 << 20;

/// An initiator that has been silent this long is pinged,
pub const PING_INTERVAL: Duration = Duration::from_secs(15);
/// and one that answers none of so many pings is dead.
pub const PINGS_MAX: u32 = 3;
