//! The small transactional store that holds disks, shares, each shard's epoch and checkpoint, and a key per extent.
//!
//! It is never called for a read or a write of user data.

mod embedded;
mod history;
pub mod record;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;

pub use embedded::{Condition, Embedded};
pub use history::History;

/// etcd's default limits, which every coordinator enforces so that a single node meets them first.
pub const TRANSACTION_OPERATIONS_MAX: usize = 128;
/// Of keys and values. The rest of etcd's 1536 KiB is for the encoding and the keys' prefix.
pub const TRANSACTION_BYTES_MAX: usize = 1472 << 10;

/// Grows with each transaction that changes something, by one or more. No commit has revision 0.
pub type Revision = u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// The transaction that last wrote this key.
    pub revision: Revision,
}

/// Changes that happen together, and only if every expectation holds.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    /// Keys and the revision that each must have; `None` if it must be absent.
    pub expectations: Vec<(String, Option<Revision>)>,
    /// Keys and their new values; `None` deletes. Of several changes to one key, the last counts.
    pub changes: Vec<(String, Option<Vec<u8>>)>,
    /// The keys that it puts are deleted when this ends. If it has ended, a put is a conflict.
    pub lease: Option<Lease>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease(pub u64);

/// Every key, in order, as of one revision.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub revision: Revision,
    pub entries: Vec<Entry>,
}

/// All that one transaction, or the end of one lease, has changed.
#[derive(Clone, Debug)]
pub struct Commit {
    pub revision: Revision,
    pub changes: Vec<(String, Option<Vec<u8>>)>,
}

impl Transaction {
    pub fn expect(mut self, key: impl Into<String>, revision: Option<Revision>) -> Self {
        self.expectations.push((key.into(), revision));
        self
    }

    pub fn put(mut self, key: impl Into<String>, value: Vec<u8>) -> Self {
        self.changes.push((key.into(), Some(value)));
        self
    }

    pub fn delete(mut self, key: impl Into<String>) -> Self {
        self.changes.push((key.into(), None));
        self
    }

    pub fn puts(&self) -> bool {
        self.changes.iter().any(|(_, value)| value.is_some())
    }

    /// What every coordinator does first: it leaves one change per key, as etcd demands, and applies the limits.
    pub fn admit(mut self) -> Result<Self, Error> {
        let mut changes = BTreeMap::new();
        changes.extend(self.changes);
        self.changes = changes.into_iter().collect();
        let expected_bytes: usize = self.expectations.iter().map(|(key, _)| key.len()).sum();
        // As in etcd, comparisons and changes are counted apart.
        let fits = self.expectations.len().max(self.changes.len()) <= TRANSACTION_OPERATIONS_MAX
            && expected_bytes + changed_bytes(&self.changes) <= TRANSACTION_BYTES_MAX;
        if fits { Ok(self) } else { Err(Error::TooLarge) }
    }
}

fn changed_bytes(changes: &[(String, Option<Vec<u8>>)]) -> usize {
    changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum()
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error("another change to the coordinator came first")]
    Conflict,
    /// Nothing was changed.
    #[error("the transaction is larger than the coordinator allows")]
    TooLarge,
    /// A change may or may not have happened.
    #[error("the coordinator is unavailable: {0}")]
    Unavailable(String),
    /// Only from a watch, whose user must take a new snapshot.
    #[error("the coordinator has forgotten the changes that were asked for")]
    Compacted,
    #[error("the coordinator's data is damaged: {0}")]
    Damaged(String),
    #[error(transparent)]
    Record(#[from] record::Error),
}

pub type Answer<'a, T> = LocalBoxFuture<'a, Result<T, Error>>;

pub trait Coordinator: Send + Sync {
    fn get<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Entry>>;

    /// Every key that starts with `prefix`, in order, as of one revision.
    fn list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<Entry>>;

    /// Durable when it returns. Watches soon deliver a commit with the revision that it gives, or fail. If nothing
    /// changed, as when only absent keys were deleted, it may give 0 instead, and then watches deliver nothing.
    fn commit(&self, transaction: Transaction) -> Answer<'_, Revision>;

    /// At least that of every commit that has returned. An embedded coordinator starts at 0.
    ///
    /// Other users of the same etcd raise it too, so a watch may never deliver this revision, or a snapshot's.
    fn revision(&self) -> Answer<'_, Revision>;

    /// Has every commit that has returned.
    fn snapshot(&self) -> Answer<'_, Snapshot>;

    /// Every commit after `revision`, whole and in order. It ends only with an error, and soon has one if the
    /// coordinator cannot be heard. A revision that the coordinator has not reached counts as forgotten.
    fn watch(&self, revision: Revision) -> LocalBoxStream<'static, Result<Commit, Error>>;
}

/// What a cluster's coordinator has besides. Calls fail instead of waiting for long.
pub trait Leases: Send + Sync {
    /// Gives the lifetime that was granted, which may be longer.
    fn grant(&self, lifetime: Duration) -> Answer<'_, (Lease, Duration)>;

    /// After `true`, the lease lasts for its lifetime from the start of this call. After `false` it has ended for good.
    ///
    /// That is, unless it is revoked, which an older etcd may do by itself when its frozen leader wakes.
    fn renew(&self, lease: Lease) -> Answer<'_, bool>;

    fn revoke(&self, lease: Lease) -> Answer<'_, ()>;
}
