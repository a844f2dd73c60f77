//! Limits and timeouts, with their reasons.

use std::time::Duration;

pub const SECTOR_BYTES: u32 = 512;
/// What a checksum covers, and the smallest range of zeros that becomes a hole by itself.
pub const PHYSICAL_SECTOR_BYTES: u32 = 4096;
/// The largest disk of the common hypervisors.
pub const VOLUME_BYTES_MAX: u64 = 64 << 40;
/// Of a read or a write. NBD clients that ask for no limits may assume this much.
pub const REQUEST_BYTES_MAX: u32 = 32 << 20;
/// A longer request is cut into pieces of this size. Each is written whole or not at all.
pub const PIECE_BYTES: u32 = weft_socket::PIECE_BYTES as u32;
/// Of one request to repeat a pattern, which should take about a second at most.
pub const REPEATED_BYTES_MAX: u64 = 256 << 20;
/// SCSI counts the sectors of a COMPARE AND WRITE in one byte.
pub const COMPARED_BYTES_MAX: u32 = 255 * SECTOR_BYTES;
/// To one volume through one node: 64 hosts, each with 4 connections.
pub const ATTACHMENTS_MAX: usize = 256;

/// A change lands within this time after its client was last known to wait for it. Clients take several times as long
/// to give up on a path.
pub const TICKET_LIFETIME: Duration = Duration::from_secs(1);
/// Leaves a change most of that lifetime for its way.
pub const TICKET_RENEWAL: Duration = Duration::from_millis(100);
/// A takeover is over sooner, so a client that has waited this long may have gone to another node. The doubt
/// lasts as long again, in which an answer to a closed connection brings a reset.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(5);
/// Between attempts to reach an owner. It starts short for a handover, and grows for a takeover.
pub const RETRY_PAUSE_MIN: Duration = Duration::from_millis(2);
pub const RETRY_PAUSE_MAX: Duration = Duration::from_millis(50);
/// A forwarded call looks this often whether its owner still is one.
pub const OWNER_POLL: Duration = Duration::from_millis(50);
/// Of changes on their way to one owner: a link of 1 Gbit/s carries them in an eighth of a ticket's life. An owner also
/// reads no more than this at once for other nodes.
pub const FORWARDED_BYTES_MAX: usize = 16 << 20;
/// What a change counts for at least, so that they all fit the transport's window.
pub const FORWARDED_BYTES_MIN: usize = 32 << 10;
/// What a limited volume may catch up on after a rest, or after a timer that woke late.
pub const BURST: Duration = Duration::from_millis(50);
/// The share of reads that were local is of this many spells, and the one under way.
pub const READ_SPELLS: usize = 4;
pub const READ_SPELL: Duration = Duration::from_secs(1);
/// Requests of one node that must not run twice and are under way together. The volume remembers one for each slot.
pub const SLOTS: usize = 32;
/// Pointers that one look at the holes visits, under the shard's lock.
pub const MAPPED_POINTERS_MAX: usize = 2048;

/// Paths that are registered for persistent reservations: 64 hosts, each with 4.
pub const REGISTRANTS_MAX: usize = 256;
/// Enough to tell every registrant. Beyond it the oldest is forgotten, since its initiator may never come back.
pub const ATTENTIONS_MAX: usize = REGISTRANTS_MAX;
/// A RESERVE that its session has not kept for this long gives way to others, since that session's node has died.
pub const RESERVE_LIFETIME: Duration = Duration::from_secs(10);
