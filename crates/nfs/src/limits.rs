//! Every size, count and time that the server bounds, with its reason.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};
pub(crate) use weft_socket::{LARGE_RECORD_BYTES, REPLY_HEAD_BYTES, SMALL_BYTES};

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
            stall_timeout: weft_socket::STALL_TIMEOUT,
            reopen_timeout: Duration::from_secs(10),
            owner_timeout: Duration::from_secs(120),
            stop_timeout: weft_socket::STOP_TIMEOUT,
            client_portmap_port: crate::PORTMAP_PORT,
            state_bytes: 2 * quarter as usize,
            lease: Duration::from_secs(60),
        }
    }
}
