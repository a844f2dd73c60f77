//! The limits of NFSv4, with their reasons.

use std::time::Duration;

/// Of one compound. Linux sends at most 16, and two for each name when it follows a long path.
pub const OPERATIONS_MAX: u32 = 128;
/// Of a compound's tag, which the reply repeats.
pub const TAG_BYTES_MAX: usize = 1024;
/// Of the reply to a call that is itself large, for which no memory is set aside.
pub const UNRESERVED_REPLY_BYTES: usize = 64 << 10;
/// The most that a reply needs around the data that it reads.
pub const REPLY_FRAME_BYTES: usize = 2048;
/// An ACL with the longest names. Inheritance and `chmod` can about double its entries.
pub const ACL_BYTES_MAX: usize = (2 * weft_fs::ACES_MAX + 8) * 28;

/// Of one client. Linux has one.
pub const SESSIONS_MAX: usize = 16;
/// Requests in flight in one session. Linux asks for 64 unless told otherwise.
pub const SLOTS_MAX: u32 = 256;
/// Of a reply that is kept for a retry. Linux asks that only for changes, whose replies are far shorter.
pub const CACHED_BYTES_MAX: u32 = 2048;
/// A session must at least carry the headers and SEQUENCE, in each direction.
pub const MESSAGE_BYTES_MIN: u32 = 88;
/// Opens, lock owners on a file and delegations of one client, in all shares.
pub const STATES_MAX: usize = 1 << 17;
/// Of one client. More would cost a journal record each, for files that it is unlikely to open again.
pub const DELEGATIONS_MAX: usize = 16_384;
/// A client gets a delegation when it opens a file for the second time among about this many.
pub const RECENT_OPENS: usize = 1024;

/// What each counts towards [`crate::Limits::state_bytes`], apart from names.
pub const CLIENT_BYTES: usize = 1024 + RECENT_OPENS * size_of::<u32>();
pub const STATE_BYTES: usize = 384;

/// How often a share's owner hears of a client, and expired clients are looked for.
pub const TICK: Duration = Duration::from_secs(2);
/// How much longer a lease lasts at the owner, which hears of each renewal up to a tick late.
pub const LEASE_SLACK: Duration = Duration::from_secs(5);
/// How long a blocking lock waits at the owner before the client is told to ask again.
pub const LOCK_PATIENCE: Duration = Duration::from_secs(1);
/// Opens that a new owner is told of in one step.
pub const ASSERTED_AT_ONCE: usize = 4096;
/// Owners that are asked at one time whether they know a client.
pub const OWNERS_ASKED_AT_ONCE: usize = 16;
/// How long a client may say that it does not know a recalled delegation before it is believed.
pub const REFUSAL_PATIENCE: Duration = Duration::from_secs(3);
/// A 4.0 client that has reclaimed nothing for this part of a lease has paused: 5 s, which outlasts a failover.
pub const RECLAIM_PAUSES_PER_LEASE: u32 = 12;
