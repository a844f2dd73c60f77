//! Every size, count and time that a connection is held to, with its reason.

use std::time::Duration;

/// Requests that one connection may have in flight. Its socket is not read meanwhile.
pub const CONNECTION_REQUESTS_MAX: usize = 256;
/// Bytes of requests and replies that one connection may hold: enough to keep several disks busy.
pub const CONNECTION_BYTES_MAX: usize = 16 << 20;
/// What a connection may hold without asking the shared budget, so that small requests never wait for memory.
pub(crate) const ALLOWANCE_BYTES: usize = 16 << 10;
/// A request or reply up to this size is small: a connection with nothing else to do can always handle one.
pub const SMALL_BYTES: usize = 4 << 10;
/// The headers and attributes of any reply.
pub const REPLY_HEAD_BYTES: usize = 512;
/// Kept for requests that other nodes forward: two of the largest. Without it, two nodes whose clients wait for each
/// other's data would stop.
pub(crate) const FORWARDED_RESERVE_BYTES: usize = 2 * (PIECE_BYTES + 2 * SMALL_BYTES);
/// What connections that must be read on may together hold beyond the budget: as much as that has, and at least this,
/// which is a few of them with full queues.
pub(crate) const OVERDRAFT_BYTES_MIN: usize = 4 * CONNECTION_BYTES_MAX;
/// A longer payload is received in pieces, so that it needs no more memory at once. A shard writes as much in one step.
pub const PIECE_BYTES: usize = 1 << 20;

/// Of one read from a socket, which holds the requests of a deep queue.
pub(crate) const RECEIVE_BYTES: usize = 128 << 10;
/// From here on a record is worth an aligned buffer of its own, and a read call straight into that.
pub const LARGE_RECORD_BYTES: usize = 32 << 10;
/// A connection lets the core's other tasks run after starting this many requests,
pub(crate) const TURN_REQUESTS_MAX: usize = 64;
/// or after encoding this much, which is still in the processor's cache when it is sent,
pub(crate) const TURN_REPLY_BYTES: usize = 512 << 10;
/// or after starting requests that go through this much without sending it.
pub(crate) const TURN_WORK_BYTES: usize = PIECE_BYTES;

/// The kernel would take megabytes, outside the budget, for each peer that never reads. It gets only this much,
pub(crate) const PROBATION_UNSENT_BYTES: u32 = 128 << 10;
/// until the peer has taken more than a receive buffer holds.
pub(crate) const PROBATION_BYTES: usize = 8 << 20;
/// A peer is stalled until it finishes a record or moves this much of one, so a trickle does not count.
pub(crate) const PROGRESS_BYTES: usize = 64 << 10;
/// How often a connection that waits for its peer looks at the clock.
pub(crate) const STALL_TICK: Duration = Duration::from_millis(100);
/// How long a stalled peer may hold memory that is scarce. It shrinks as the queue for memory grows,
pub(crate) const PATIENCE_MAX: Duration = Duration::from_secs(2);
/// down to TCP's shortest retransmission timeout.
pub(crate) const PATIENCE_MIN: Duration = Duration::from_millis(200);
/// The silence before the first keepalive probe, and between probes. A dead peer is gone after ten of these.
pub(crate) const KEEPALIVE: Duration = Duration::from_secs(30);
/// What a Unix socket is asked to hold, since it never grows by itself. A large reply then leaves in one write.
pub(crate) const UNIX_UNSENT_BYTES: usize = 2 << 20;
/// For a peer that stops in the middle of a record or does not read. A network that is only congested recovers sooner.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For the requests that are in flight at a stop.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// Connections of one server that have not finished their handshake. Each holds a few KiB and a file descriptor.
pub const HANDSHAKES_MAX: usize = 256;
/// A handshake takes a few round trips, some of which may have to be repeated.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Between messages that clients cause. A stranger can knock, and a damaged file be read, many times a second.
pub(crate) const LOG_INTERVAL: Duration = Duration::from_secs(1);
