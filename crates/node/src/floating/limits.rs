//! The limits and times of floating addresses, with their reasons.

use std::time::Duration;

/// Four for each node of the largest cluster. All are in one key, and each is renewed twice a second.
pub const ADDRESSES_MAX: usize = 256;

/// The kernel drops an address this long after its last renewal, or up to a second later. It is that of a lease, so
/// that a killed or frozen node stops answering ARP about when its successor starts.
pub const LIFETIME_SECONDS: u32 = 2;
/// Two renewals may be missed. The interfaces are read as often.
pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
/// How soon peers hear of a new connection, and a node without a lease of a new holder.
pub const TICK: Duration = Duration::from_millis(250);
/// Between two rounds, so that a burst of changes in the coordinator counts as one.
pub const ROUND_PAUSE: Duration = Duration::from_millis(5);

/// A peer that is frozen must not hold up what the others are told.
pub const NEWS_PATIENCE: Duration = Duration::from_millis(500);
/// How long the peers' word stands in for a lease: a tick, and the wait for a silent peer.
pub const VOUCHER_LIFETIME: Duration = Duration::from_secs(1);
/// With neither, connections are kept this long. The address is not renewed meanwhile.
pub const DOUBT_PATIENCE: Duration = Duration::from_secs(3);

/// The pause between announcements doubles from a tick to this, which also bounds the harm of a lost or stale one.
pub const ANNOUNCEMENT_PAUSE_MAX: Duration = Duration::from_secs(10);
/// The announcements that come with tickles. The last is after four seconds, when the old holder is surely silent.
pub const TICKLES: u32 = 5;

/// Each move makes clients connect again, so none is made for evenness until the nodes have been the same this long.
pub const CALM: Duration = Duration::from_secs(5);
/// Between two such moves.
pub const MOVE_PAUSE: Duration = Duration::from_secs(1);
/// A node that failed to take an address is not given it again this soon.
pub const FAILURE_LIFETIME: Duration = Duration::from_secs(600);
/// For a node to take or release an address, which takes milliseconds unless its kernel is busy.
pub const RELEASE_PATIENCE: Duration = Duration::from_secs(3);
