//! Who keeps others out, for an administrator, who may also end that.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Range;
use super::table::{Table, Tenant, What};
use crate::Fs;
use crate::error::Result;
use crate::limits::LOCKS_LISTED_MAX;

/// What an administrator knows a holder by. It decides nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub address: IpAddr,
    /// What it calls itself. It is cut to [`crate::LOCK_LABEL_BYTES_MAX`].
    pub name: Vec<u8>,
}

/// One holder, or all at an address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Holders {
    Id(u64),
    At(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockKind {
    Shared,
    Exclusive,
    /// An open that denies others.
    Reservation,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListedLock {
    pub inode: u64,
    pub kind: LockKind,
    pub range: Range,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Locker {
    pub id: u64,
    pub identity: Identity,
    pub has_lease: bool,
    pub locks: Vec<ListedLock>,
    pub has_more: bool,
}

impl Fs {
    /// Every holder that has locks, with at least one of them, so that a busy holder hides no other.
    pub async fn lockers(&self) -> Result<Vec<Locker>> {
        self.view(|_| {
            let table = &*self.holds.table.lock();
            let tenants = Vec::from_iter(table.tenants.values().filter(|it| table.locks(it).next().is_some()));
            let describe = |tenant: &&Tenant| {
                let (record, mut all) = (&tenant.record, table.locks(tenant));
                let locks = all.by_ref().take((LOCKS_LISTED_MAX / tenants.len()).max(1)).collect();
                let (identity, has_lease) = (record.identity.clone(), record.tenure.lease.is_some());
                Locker { id: record.holder.id, identity, has_lease, locks, has_more: all.next().is_some() }
            };
            Ok(tenants.iter().map(describe).collect())
        })
        .await
    }

    /// Ends all that those of them have that have locks, as the end of a lease would. Gives the number of locks.
    pub async fn free_locks(&self, meant: Holders) -> Result<usize> {
        let is_meant = |tenant: &&Tenant| match meant {
            Holders::Id(id) => tenant.record.holder.id == id,
            Holders::At(address) => tenant.record.identity.address.to_canonical() == address.to_canonical(),
        };
        self.edit_holds(|table, txn| {
            let counts =
                table.tenants.values().filter(is_meant).map(|it| (it.record.holder.id, table.locks(it).count()));
            let counts = Vec::from_iter(counts.filter(|&(_, count)| count > 0));
            counts.iter().for_each(|&(id, _)| table.evict(txn, id));
            Ok(counts.iter().map(|(_, count)| count).sum())
        })
        .await
    }
}

impl Table {
    fn locks(&self, tenant: &Tenant) -> impl Iterator<Item = ListedLock> {
        self.of_holder(tenant.record.holder.id).filter_map(|(_, hold)| {
            let (kind, range) = match &hold.what {
                What::Lock(lock) if lock.is_exclusive => (LockKind::Exclusive, lock.range),
                What::Lock(lock) => (LockKind::Shared, lock.range),
                What::Open { sharing, .. } if sharing.deny != 0 => (LockKind::Reservation, Range::ALL),
                What::Open { .. } | What::Delegation => return None,
            };
            Some(ListedLock { inode: hold.inode, kind, range })
        })
    }
}
