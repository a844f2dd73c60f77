//! Loading the table, ending what silent clients hold, and freeing orphans: files that lost their last name while open.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use weft_shard::{Transaction, View};

use super::Holder;
use super::table::{Edit, Record, Table, Tenant, What};
use crate::error::Result;
use crate::inode::Inode;
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::{COURTESY, HOLDS_SWEEP_INTERVAL, STEP_ITEMS};
use crate::{Fs, Kind};

impl Fs {
    /// Every lease starts anew.
    pub(crate) async fn load_holds(self: &Arc<Self>) -> Result<()> {
        let (now, mut serials) = (self.uptime(), Vec::new());
        let restore_tenant = |serial, item: &[u8]| {
            self.holds.table.lock().restore_tenant(serial, layout::decode::<Record>(item)?, false, now);
            serials.push(serial);
            Ok(())
        };
        let mut loaded = self.walk(Space::Holds, 0, restore_tenant).await;
        for &object in &serials {
            let restore = |serial, item: &[u8]| {
                self.holds.table.lock().restore_hold(serial, layout::decode(item)?);
                Ok(())
            };
            loaded = loaded.and(self.walk(Space::Holds, object, restore).await);
        }
        self.holds.delegations.store(self.holds.table.lock().delegations, Relaxed);
        let orphans = self.view(|view| orphans(view, 0)).await;
        self.holds.may_have_orphans.store(orphans.as_ref().is_ok_and(|orphans| !orphans.is_empty()), Relaxed);
        if !serials.is_empty() || self.holds.may_have_orphans.load(Relaxed) {
            self.tend_holds();
        }
        loaded.and(orphans.map(drop))
    }

    pub(super) fn tend_holds(self: &Arc<Self>) {
        if !self.shard().is_read_only() && !self.holds.is_tended.swap(true, Relaxed) {
            self.shard().world().spawn(Box::pin(tend(Arc::downgrade(self))));
        }
    }

    /// For an inode that loses its last name. Says whether it must stay, and notes it if so.
    pub(crate) fn adopt_orphan(&self, txn: &mut Transaction, inode: &Inode) -> Result<bool> {
        let is_kept = inode.kind() == Kind::File && self.holds.table.lock().keeps(inode.number);
        if is_kept {
            txn.put(Space::Orphans.key(0, inode.number), &[])?;
            self.holds.may_have_orphans.store(true, Relaxed);
        }
        Ok(is_kept)
    }

    /// A client whose lease is over keeps what it has until that is in somebody's way. Says whether any was.
    pub(super) async fn evict_overdue(&self, inode: u64) -> Result<bool> {
        let now = self.uptime();
        let overdue = |table: &Table| {
            let holders = table.of_file(inode).map(|(_, hold)| hold.holder);
            holders.filter(|id| table.tenants[id].overdue(now).is_some()).collect::<Vec<_>>()
        };
        Box::pin(self.evict(overdue)).await
    }

    async fn evict(&self, choose: impl Fn(&Table) -> Vec<u64>) -> Result<bool> {
        if choose(&self.holds.table.lock()).is_empty() {
            return Ok(false);
        }
        self.edit_holds(|table, txn| {
            choose(table).into_iter().for_each(|id| table.evict(txn, id));
            Ok(true)
        })
        .await
    }

    async fn sweep_holds(&self) -> Result<()> {
        let now = self.uptime();
        let gone =
            |table: &Table| table.tenants.iter().filter(|(_, tenant)| tenant.is_gone(now)).map(|(&id, _)| id).collect();
        self.evict(gone).await?;
        if self.holds.table.lock().next_revocation(now).is_some() {
            self.edit_holds(|table, txn| table.revoke(txn, now)).await?;
        }
        if !self.holds.table.lock().is_in_grace() && self.holds.may_have_orphans.swap(false, Relaxed) {
            let are_left = self.free_orphans().await;
            self.holds.may_have_orphans.fetch_or(are_left != Ok(false), Relaxed);
        }
        Ok(())
    }

    /// Says whether any are still open.
    async fn free_orphans(&self) -> Result<bool> {
        let (mut next, mut are_left) = (0, false);
        loop {
            let numbers = self.shard().read_latest(|view| orphans(view, next)).await?;
            let Some(last) = numbers.last() else { return Ok(are_left) };
            next = last + 1;
            let is_any_closed = numbers.iter().any(|&number| !self.holds.table.lock().keeps(number));
            are_left |= !is_any_closed || self.edit_holds(|table, txn| self.free(table, txn, &numbers)).await?;
        }
    }

    fn free(&self, table: &mut Table, txn: &mut Transaction, numbers: &[u64]) -> Result<bool> {
        let closed = numbers.iter().filter(|&&number| !table.keeps(number));
        // All are asked for before the first error, so that their pages are loaded together.
        let found: Vec<_> = closed.map(|&number| Inode::find(txn, number)).collect();
        let (are_left, mut inodes, mut bytes) = (found.len() < numbers.len(), 0, 0);
        for inode in found.into_iter().filter_map(Result::transpose) {
            let inode = inode?;
            inode.erase(txn);
            txn.erase(Space::Orphans.key(0, inode.number), 1);
            (inodes, bytes) = (inodes + 1, bytes + inode.charged_bytes());
        }
        self.account(txn, |totals| {
            totals.inodes = totals.inodes.saturating_sub(inodes);
            totals.bytes = totals.bytes.saturating_sub(bytes);
        })?;
        Ok(are_left)
    }
}

fn orphans(view: &mut View, from: u64) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    layout::scan(view, Space::Orphans.key(0, from), OFFSET_END, |number, _| {
        numbers.push(number);
        Ok(numbers.len() < STEP_ITEMS)
    })?;
    Ok(numbers)
}

impl Tenant {
    fn is_gone(&self, now: Duration) -> bool {
        match self.overdue(now) {
            Some(overdue) => overdue > COURTESY || !self.is_settled || !self.recalls.is_empty(),
            None => self.record.tenure.lease.is_none() && self.holds.is_empty() && now > self.heard + COURTESY,
        }
    }
}

impl Table {
    /// A holder that has ignored a recall for as long as its lease lasts, and those delegations.
    fn next_revocation(&self, now: Duration) -> Option<(Holder, Edit)> {
        self.tenants.values().find_map(|tenant| {
            let lease = tenant.record.tenure.lease?;
            let ignored = tenant.recalls.iter().filter(|(_, since)| now > **since + lease);
            let remove: Vec<_> = ignored
                .flat_map(|(&inode, _)| self.of_file(inode))
                .filter(|(_, hold)| hold.holder == tenant.record.holder.id && hold.what == What::Delegation)
                .map(|(place, _)| place)
                .collect();
            (!remove.is_empty()).then(|| (tenant.record.holder, Edit { remove, ..Edit::default() }))
        })
    }

    fn revoke(&mut self, txn: &mut Transaction, now: Duration) -> Result<()> {
        while let Some((holder, edit)) = self.next_revocation(now) {
            self.apply(txn, holder, edit)?;
        }
        Ok(())
    }
}

async fn tend(fs: Weak<Fs>) {
    while let Some(pause) = fs.upgrade().map(|fs| fs.shard().world().sleep(HOLDS_SWEEP_INTERVAL)) {
        pause.await;
        let Some(fs) = fs.upgrade() else { return };
        if let Err(error) = fs.sweep_holds().await {
            tracing::debug!(shard = %fs.shard().id(), %error, "silent clients keep their locks for now");
        }
    }
}
