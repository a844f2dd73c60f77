//! What clients hold on files: opens, byte-range locks and delegations, in one table for every protocol and node.
//!
//! Holders, and all that can keep others out, are journalled. So the next owner of the shard enforces them from its
//! first request, and nobody has to win them back. Only plain opens live in memory. Until every holder has asserted
//! those again there is a grace period, in which no unlinked file is freed and nothing that an open could conflict
//! with is granted.

mod census;
mod locks;
mod opens;
mod table;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::select;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use weft_shard::{Answer, Intent, Transaction, View};

use crate::Fs;
use crate::error::{Error, Result};
use crate::limits::LOCK_LABEL_BYTES_MAX;
pub use census::{Holders, Identity, ListedLock, LockKind, Locker};
pub use locks::{Conflict, Lock, Range};
pub use opens::{Open, Sharing};
use table::{Edit, Table, What};
pub(crate) use table::{Hold, Record};

/// A client machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    /// A hash of its protocol and its name. It is stored.
    pub id: u64,
    /// Changes when its own node has forgotten it. What it held before then only keeps others out, until it settles.
    pub term: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    /// Changes when the client starts anew, which ends all that it held.
    pub boot: u64,
    /// Without one it cannot open files, and keeps its locks until it gives them up.
    pub lease: Option<Duration>,
}

/// What a holder is told when it renews its lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct News {
    /// Otherwise it must call [`Fs::assert_opens`] and [`Fs::settle`].
    pub is_settled: bool,
    /// The files whose delegations it must return.
    pub recalls: Vec<u64>,
    /// Changes with each new recall.
    pub serial: u64,
    /// Of the owner that says so.
    pub epoch: u64,
}

#[derive(Default)]
pub(crate) struct Holds {
    /// What is journalled of it changes only inside a transaction, after its last step that can fail.
    table: Mutex<Table>,
    /// Keeps changes off the table's lock while there are none.
    delegations: AtomicUsize,
    /// Something was given up or recalled.
    changed: Notify,
    may_have_orphans: AtomicBool,
    is_tended: AtomicBool,
}

impl Fs {
    /// Makes `holder` known in its term. One that `resumes` must be known already, so that it has lost nothing.
    pub async fn enter(self: &Arc<Self>, holder: Holder, who: &Identity, tenure: Tenure, resumes: bool) -> Result<()> {
        let now = self.uptime();
        if self.holds.table.lock().has_entered(holder, tenure, now) {
            return Ok(());
        }
        let name = who.name.iter().take(LOCK_LABEL_BYTES_MAX).copied().collect();
        let record = Record { holder, tenure, identity: Identity { name, ..*who } };
        // Files must be readable while writes have to wait. The holder is then journalled with its first lock.
        let in_memory = |_: &mut View| self.holds.table.lock().enter(None, &record, resumes, now);
        if self.shard().is_writable() || !self.view(in_memory).await? {
            self.edit_holds(|table, txn| table.enter(Some(txn), &record, resumes, now)).await?;
        }
        self.tend_holds();
        Ok(())
    }

    /// Ends all that a holder has, unless it has entered with another term or with the boot to `spare`.
    pub async fn dismiss(&self, holder: Holder, spare: Option<u64>) -> Result<()> {
        if !self.knows_holder(holder.id) {
            return Ok(());
        }
        self.edit_holds(|table, txn| {
            if table.tenant(holder).is_ok_and(|tenant| Some(tenant.record.tenure.boot) != spare) {
                table.evict(txn, holder.id);
            }
            Ok(())
        })
        .await
    }

    pub fn knows_holder(&self, id: u64) -> bool {
        self.holds.table.lock().tenants.contains_key(&id)
    }

    /// Renews the lease of a holder that was heard `age` ago. Waits up to `patience` for news after the serial `seen`.
    pub async fn renew(&self, holder: Holder, age: Duration, seen: u64, patience: Duration) -> Result<News> {
        let heard = self.uptime().saturating_sub(age);
        let renew = || self.view(|_| self.holds.table.lock().renew(holder, heard, self.shard().epoch()));
        self.until(patience, renew, |news| !matches!(news, Ok(news) if news.is_settled && news.serial == seen)).await
    }

    /// The holder has reclaimed or asserted all that it still wants.
    pub async fn settle(&self, holder: Holder) -> Result<()> {
        self.edit_holds(|table, txn| {
            let outdated = table.of_holder(holder.id).filter(|(_, hold)| hold.term != holder.term);
            let remove = outdated.map(|(place, _)| place).collect();
            table.apply(txn, holder, Edit { remove, ..Edit::default() })?;
            table.tenant(holder)?.is_settled = true;
            Ok(())
        })
        .await
    }

    /// For every change to an inode. Recalls its delegations.
    pub(crate) fn require_undelegated(&self, inode: u64) -> Result<()> {
        if self.holds.delegations.load(Relaxed) == 0 {
            return Ok(());
        }
        self.recall(&mut self.holds.table.lock(), inode)
    }

    fn recall(&self, table: &mut Table, inode: u64) -> Result<()> {
        if !table.of_file(inode).any(|(_, hold)| hold.what == What::Delegation) {
            return Ok(());
        }
        if table.recall(inode, self.uptime()) {
            self.holds.changed.notify_waiters();
        }
        Err(Error::Delegated)
    }

    /// Tries again whenever something is given up, until the outcome `is_final` or `patience` is over.
    pub(crate) async fn until<T, F: Future<Output = T>>(
        &self,
        patience: Duration,
        mut attempt: impl FnMut() -> F,
        is_final: impl Fn(&T) -> bool,
    ) -> T {
        let deadline = self.uptime() + patience;
        loop {
            let changed = self.holds.changed.notified();
            let outcome = attempt().await;
            if is_final(&outcome) || !self.has_changed(changed, deadline).await {
                return outcome;
            }
        }
    }

    pub(crate) fn next_release(&self) -> impl Future<Output = ()> {
        self.holds.changed.notified()
    }

    /// Waits for `changed`, unless it is past the deadline already.
    pub(crate) async fn has_changed(&self, changed: impl Future<Output = ()>, deadline: Duration) -> bool {
        let left = deadline.saturating_sub(self.uptime());
        if !left.is_zero() {
            select(Box::pin(changed), self.shard().world().sleep(left)).await;
        }
        !left.is_zero()
    }

    /// It works on a full pool, since nothing that it stores lasts.
    async fn edit_holds<T>(&self, mut edit: impl FnMut(&mut Table, &mut Transaction) -> Result<T>) -> Result<T> {
        let run = |txn: &mut Transaction| {
            let table = &mut *self.holds.table.lock();
            let outcome = edit(table, txn);
            self.holds.delegations.store(table.delegations, Relaxed);
            if std::mem::take(&mut table.has_released) {
                self.holds.changed.notify_waiters();
            }
            outcome
        };
        self.shard().change(Intent::Release, Answer::WhenDurable, run).await
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.shard().world().monotonic()
    }
}
