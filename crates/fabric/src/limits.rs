//! The times by which a cluster notices and survives failures, with their reasons.

use std::time::Duration;

/// The shortest that etcd grants with its default election timeout. It notices an expiry up to 500 ms late.
pub(crate) const LEASE_LIFETIME: Duration = Duration::from_secs(2);
/// A node trusts its lease for this part of its lifetime, which covers clocks that differ by a tenth.
pub(crate) const LEASE_TRUSTED_PERCENT: u32 = 85;
pub(crate) const RENEWAL_INTERVAL: Duration = Duration::from_millis(200);
/// When all leases have ended together, each node gets this long to come back before its shards are taken.
pub(crate) const SESSION_AGE_FOR_TAKEOVER: Duration = Duration::from_secs(3);
/// After this, any node may take a shard that the one whose turn it was has not taken.
pub(crate) const VACANCY_PATIENCE: Duration = Duration::from_secs(1);
/// An owner that has no live peer with which calls go both ways for this long gives its shards to them.
pub(crate) const ISOLATION_PATIENCE: Duration = Duration::from_secs(2);
/// For a read on a node that has neither a lease nor an answer from its journal's replicas.
pub(crate) const CONFIRMATION_PATIENCE: Duration = Duration::from_secs(5);

/// Waits are counted in these rather than by the clock, so that a node that was itself held up blames nobody.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// A disk that answers nothing for this long is avoided. It doubles for one that was late in the last minute.
pub(crate) const SILENT_TICKS_MAX: u32 = 6;
/// On a single node nothing is gained by haste, and a copy is lost.
pub(crate) const SILENT_TICKS_MAX_ALONE: u32 = 50;
/// For a request that reads or writes a whole extent, or waits behind others.
pub(crate) const TICKS_MAX: u32 = 200;
pub(crate) const STRIKES_MAX: u32 = 5;
pub(crate) const STRIKE_LIFETIME: Duration = Duration::from_secs(60);
/// How long a late disk is avoided after its first strike.
pub(crate) const SUSPICION_MIN: Duration = Duration::from_millis(500);
/// A disk that leaves its own node waiting for this long has failed. The kernel gives a device 30 s.
pub(crate) const HANG_TIME_MAX: Duration = Duration::from_secs(60);

/// Between two reports from a peer. In a large cluster it grows, so that a node asks for 50 a second.
pub(crate) const REPORT_INTERVAL: Duration = Duration::from_millis(250);
pub(crate) const REPORT_INTERVAL_PER_NODE: Duration = Duration::from_millis(20);
/// How soon a vanished disk, or a host that others have filled, is noticed without a write failing.
pub(crate) const WATCH_INTERVAL: Duration = Duration::from_secs(2);

/// For one change to the coordinator, with its retries.
pub(crate) const CHANGE_PATIENCE: Duration = Duration::from_secs(5);
/// A watch also breaks while all is well, as at a compaction, and a change must not fail for that.
pub(crate) const RECONNECTION_PATIENCE: Duration = Duration::from_millis(500);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Extents that a scan looks at before it lets clients run: about a millisecond.
pub(crate) const SCAN_STEP: usize = 1024;
