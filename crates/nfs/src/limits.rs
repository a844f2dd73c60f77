//! Every size, count and time that the server bounds, with its reason.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// Of a READ or WRITE: the most that Linux clients use.
pub const TRANSFER_BYTES_MAX: usize = 1 << 20;
/// The largest WRITE with the longest credentials, in whole sectors.
pub const RECORD_BYTES_MAX: usize = TRANSFER_BYTES_MAX + 4096;
/// Of a directory listing's reply. It holds a page of the file system's even with the longest names.
pub(crate) const LISTING_BYTES_MAX: usize = 256 << 10;
/// Entries in the advisory list of mounts. With the longest paths they still fit in one transfer.
pub(crate) const MOUNTS_MAX: usize = 512;
/// A UDP sender can be forged, so a reply may be only this many times as long as its call.
pub(crate) const AMPLIFICATION_MAX: usize = 2;

/// Requests that one connection may have in flight. Its socket is not read meanwhile.
pub(crate) const CONNECTION_REQUESTS_MAX: usize = 256;
/// Bytes of requests and replies that one connection may hold: enough to keep several disks busy.
pub(crate) const CONNECTION_BYTES_MAX: usize = 16 << 20;
/// What a connection may hold without asking the shared budget, so that small requests never wait for memory.
pub(crate) const ALLOWANCE_BYTES: usize = 16 << 10;
/// A call or reply up to this size is small: a connection with nothing else to do can always handle one.
pub(crate) const SMALL_BYTES: usize = 4 << 10;
/// The headers and attributes of any reply.
pub(crate) const REPLY_HEAD_BYTES: usize = 512;
/// Kept for calls that other nodes forward. Without it, two nodes whose clients wait for each other's shares would stop.
pub(crate) const FORWARDED_RESERVE_BYTES: usize = 2 * (RECORD_BYTES_MAX + REPLY_HEAD_BYTES);
/// Of one UDP socket. A mount can wait for its share, and should not hold up the others.
pub(crate) const DATAGRAMS_MAX: usize = 64;
/// The allowance, one small request beyond it, and the task.
const CONNECTION_COST_BYTES: u64 = 28 << 10;
/// Finding the quietest connection takes a scan of them all.
const CONNECTIONS_MAX: u64 = 16_384;
/// A quarter of the shared part must hold the largest record with room to spare.
const MEMORY_BYTES_MIN: u64 = 16 << 20;
/// More would serve nothing, and the budget counts in a `usize` with bits to spare.
const MEMORY_BYTES_MAX: u64 = 64 << 30;

/// Of one read from a socket, which holds the requests of a deep queue.
pub(crate) const RECEIVE_BYTES: usize = 128 << 10;
/// From here on a record is worth a read call of its own, straight into its buffer.
pub(crate) const LARGE_RECORD_BYTES: usize = 32 << 10;
/// A connection lets the core's other tasks run after starting this many requests,
pub(crate) const TURN_REQUESTS_MAX: usize = 64;
/// or after encoding this much, which is still in the processor's cache when it is sent.
pub(crate) const TURN_REPLY_BYTES: usize = 512 << 10;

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
/// How often a call that waits for its share, or for its owner's reply, looks whether the share has opened or moved.
pub(crate) const HOLD_POLL: Duration = Duration::from_millis(20);
/// A new owner keeps a forwarded call for this many, so that large writes are not sent again and again while it opens.
pub(crate) const OPENING_POLLS_MAX: usize = 25;
/// Anyone can name a share that does not exist, so the coordinator is asked about those at most this often.
pub(crate) const CATCH_UP_INTERVAL: Duration = Duration::from_millis(50);
/// From here on a node reads the replicas of another's share itself. Asking for pointers is a call as forwarding is, so
/// it saves only the cost of the bytes, which is less than that of a call below this size, and it may add a disk read.
pub(crate) const DIRECT_READ_BYTES_MIN: u32 = 64 << 10;
/// Steps that may wait at their owners for a lock or a recall: a quarter of what a connection between nodes carries.
pub(crate) const WAITING_STEPS_MAX: usize = 128;
/// How often an open looks its name up again, if the file is replaced each time before it is opened.
pub(crate) const OPEN_ATTEMPTS_MAX: usize = 16;
/// For one call to a client. It must end before the round of recalls that it is part of.
pub(crate) const CALLBACK_TIMEOUT: Duration = Duration::from_secs(3);
/// A damaged file can be read many times a second.
pub(crate) const FAULT_LOG_INTERVAL: Duration = Duration::from_secs(1);
/// For one exchange with the machine's rpcbind.
pub(crate) const RPCBIND_TIMEOUT: Duration = Duration::from_secs(2);

/// Blocked NLM requests on a node. Each has a task, and up to 4 KiB of names.
pub(crate) const WAITERS_MAX: usize = 4096;
/// Of one client address, so that it leaves room for others.
pub(crate) const ADDRESS_WAITERS_MAX: usize = 1024;
/// Those that wait at their share's owner, which leaves the other half of such steps to NFSv4,
pub(crate) const PATIENT_WAITERS_MAX: usize = WAITING_STEPS_MAX / 2;
/// for this long at a time. A CANCEL has to wait as long.
pub(crate) const LOCK_PATIENCE: Duration = Duration::from_millis(250);
/// How often the rest try again.
pub(crate) const LOCK_POLL: Duration = Duration::from_secs(1);
/// How long an NLM request that must not block waits for delegations to come back.
pub(crate) const LOCK_RECALL_PATIENCE: Duration = Duration::from_secs(2);
/// How often a grant is sent to a client that does not answer.
pub(crate) const GRANT_ATTEMPTS_MAX: usize = 4;
/// How long the request of a client that cannot be called is remembered. Linux repeats it after 30 s.
pub(crate) const SILENT_WAITER_LIFETIME: Duration = Duration::from_secs(60);
/// For the answer to one datagram to a client,
pub(crate) const DATAGRAM_TIMEOUT: Duration = Duration::from_secs(1);
/// of which its portmapper is sent so many.
pub(crate) const LOOKUP_DATAGRAMS_MAX: usize = 3;
/// NLM answers that a node remembers for retries, and the states of as many hosts: 2 MiB in all.
pub(crate) const LOCK_MEMORIES_MAX: usize = 32_768;
/// Longer than a datagram lives, and than clients go on repeating one.
pub(crate) const LOCK_ANSWER_LIFETIME: Duration = Duration::from_secs(120);
/// Shares in which the locks of a rebooted host are freed at a time.
pub(crate) const DISMISSALS_AT_ONCE: usize = 16;

#[derive(Clone, Debug)]
pub struct Limits {
    /// What all connections together may hold beyond their allowances.
    pub shared_bytes: usize,
    /// One more closes the one that has been quiet longest.
    pub connections_max: usize,
    /// For a peer that stops in the middle of a record or does not read, while memory is plentiful.
    pub stall_timeout: Duration,
    /// How long a call waits for an unavailable share before the client is made to try again. A failover takes less.
    pub reopen_timeout: Duration,
    /// For a call that its owner has, and that may wait there for etcd or for more nodes. Linux resends it after half.
    pub owner_timeout: Duration,
    /// For the requests that are in flight at a stop.
    pub stop_timeout: Duration,
    /// Where a client is asked for the port of its lock manager.
    pub client_portmap_port: u16,
    /// For what is remembered of NFSv4 clients: their sessions, opens and locks.
    pub state_bytes: usize,
    /// How long an NFSv4 client may be silent before others can take its locks.
    pub lease: Duration,
}

impl Limits {
    /// Gives a quarter to connections as such and shares the rest. Leaves half the file descriptors to the disks.
    pub fn for_memory(bytes: u64) -> Self {
        let quarter = bytes.clamp(MEMORY_BYTES_MIN, MEMORY_BYTES_MAX) / 4;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            shared_bytes: 3 * quarter as usize,
            connections_max: (quarter / CONNECTION_COST_BYTES).min(descriptors / 2).min(CONNECTIONS_MAX) as usize,
            stall_timeout: Duration::from_secs(30),
            reopen_timeout: Duration::from_secs(10),
            owner_timeout: Duration::from_secs(120),
            stop_timeout: Duration::from_secs(2),
            client_portmap_port: crate::PORTMAP_PORT,
            state_bytes: 2 * quarter as usize,
            lease: Duration::from_secs(60),
        }
    }
}
