//! Limits and timeouts.

use std::time::Duration;

/// For connecting and the handshake together. A lost SYN is sent again after this long anyway.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than the caller waits, so that only strangers meet it.
pub const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);
/// Connections that have not yet shown the key. Leaves most of the usual 1,024 descriptors to others.
pub const STRANGERS_MAX: usize = 256;
/// Our handshakes take under 1 KiB.
pub const HANDSHAKE_BYTES_MAX: usize = 16 << 10;
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// A connection ends when its peer has taken no bytes, or answered no probe, for this long. TCP retransmits after about
/// 0.2, 0.6, 1.4 and 3 s, so calls wait about a second at most once a partition has healed.
pub const SILENCE_MAX: Duration = Duration::from_millis(2500);
/// Two probes fit into [`SILENCE_MAX`], so one may be lost.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// The most in one read or write of a socket: few system calls, yet still in the CPU's cache for the next step.
pub const BATCH_BYTES: usize = 256 << 10;
/// A third of what RFC 8446, section 5.5, allows for AES-GCM.
pub const RECORDS_PER_KEY: u64 = 1 << 23;

/// Part of the protocol, as is [`WINDOW_BYTES`]. This is also what bounds the replies that a connection holds.
pub const WINDOW_REQUESTS: usize = 512;
/// 10 ms of a 25 Gbit/s link. The last request may overshoot it, so that one of any size can be sent.
pub const WINDOW_BYTES: usize = 32 << 20;

/// One tenant's window in a queue that it shares: a millisecond or a few of a flash disk, and enough to keep it busy.
pub const TENANT_BYTES: usize = 3 << 20;
/// A forwarded write crosses two connections and waits for a batch, so it takes more to keep them busy.
pub const FORWARDED_TENANT_BYTES: usize = WINDOW_BYTES / 4;
/// Half of what a core's ring holds, and a quarter of [`WINDOW_REQUESTS`].
pub const TENANT_REQUESTS: usize = 128;
/// A queue counts as shared for this long after another tenant's request.
pub const COMPANY_LIFETIME: Duration = Duration::from_secs(2);

/// The requests of one connection that are sent and unanswered.
///
/// The caller keeps within it, so the serving end never has to stop reading, which would look like a frozen peer.
#[derive(Default)]
pub struct Window {
    requests: usize,
    bytes: usize,
}

impl Window {
    pub fn has_room(&self) -> bool {
        self.requests < WINDOW_REQUESTS && self.bytes < WINDOW_BYTES
    }

    pub fn enter(&mut self, bytes: usize) {
        self.requests += 1;
        self.bytes += bytes;
    }

    pub fn leave(&mut self, bytes: usize) {
        self.requests -= 1;
        self.bytes -= bytes;
    }
}
