//! Limits and timeouts, with their reasons.

use std::time::Duration;

use weft_volume::REQUEST_BYTES_MAX;

/// Of one disk. QEMU asks for one for each virtual processor unless told otherwise, and each takes three descriptors.
pub const QUEUES_MAX: u16 = 64;
/// Of one guest's memory: QEMU's limit on memory modules, and its usual regions.
pub const REGIONS_MAX: usize = 272;
/// What one front end may share at a time.
pub const GUEST_BYTES_MAX: u64 = 8 << 40;
/// All front ends together get a quarter of a process's address space and of its usual number of mappings.
pub const MAPPED_BYTES_MAX: usize = 32 << 40;
pub const MAPPINGS_MAX: usize = 16 << 10;

/// The data buffers of a request, as guests are told. With its header and status it fits QEMU's default ring.
pub const SEGMENTS_MAX: u32 = 126;
pub const SEGMENT_BYTES_MAX: u32 = REQUEST_BYTES_MAX / SEGMENTS_MAX.next_power_of_two();
/// What is accepted all the same, as by QEMU's own devices. It also ends a loop.
pub const CHAIN_DESCRIPTORS_MAX: usize = 1024;
/// Of one discard, as guests are told: 2 GiB, since Linux counts a request's bytes in 32 bits.
pub const ZEROED_SECTORS_MAX: u32 = 1 << 22;
/// Pieces of one long request that are under way together. Linux sends at most 1.25 MiB by default.
pub const PIECES_AT_ONCE: usize = 2;

/// Requests of one queue that wait for the volume, or for older ones: QEMU's largest ring.
pub const UNANSWERED_MAX: usize = 1024;
/// Answers are shown to the guest in batches, so that it makes new requests while the rest is served.
pub const BATCH_REQUESTS: u16 = 8;
/// A queue lets the core's other tasks run after this much, about a tenth of a millisecond of cached reads.
pub const TURN_REQUESTS_MAX: usize = 64;
pub const TURN_BYTES_MAX: usize = 1 << 20;
/// The start of a read's data that is fetched ahead of its copy. The processor's own prefetching does the rest.
pub const PREFETCH_BYTES: usize = 8 << 10;
/// A ring is watched this long for the next request, if the last one came as soon. Sleeping and waking take as long.
pub const POLL_TIME: Duration = Duration::from_micros(50);

/// QEMU changes a region by removing it and adding it again. A request for missing memory waits this long for that.
pub const REMOVAL_GRACE: Duration = Duration::from_millis(500);
/// A new size is announced after this time without a message, since some QEMUs mix it up with a reply they wait for.
pub const ANNOUNCEMENT_DELAY: Duration = Duration::from_millis(100);
/// While a message waits for its queues, the socket is looked at this often to see whether its sender still does.
pub const HANGUP_POLL: Duration = Duration::from_millis(100);
