//! Opens with their share reservations, and read delegations.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Holder;
use super::table::{Edit, Hold, Table, What};
use crate::Fs;
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::limits::RECALL_PATIENCE;

/// What an open may do, and what it forbids other opens. Each is some of [`Sharing::READ`] and [`Sharing::WRITE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    pub access: u8,
    pub deny: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Open {
    pub inode: u64,
    /// Tells it from the holder's other opens of the file. Opening with the same ticket again replaces it.
    pub ticket: u64,
    pub sharing: Sharing,
}

impl Sharing {
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;

    pub fn with(self, other: Self) -> Self {
        Self { access: self.access | other.access, deny: self.deny | other.deny }
    }

    fn clashes(self, other: Self) -> bool {
        self.access & other.deny != 0 || self.deny & other.access != 0
    }
}

impl Fs {
    /// Keeps the file from being freed, and enforces the reservation. The caller has checked permissions.
    ///
    /// What a holder `had` before is granted in a grace period too.
    pub async fn hold_open(&self, holder: Holder, open: Open, had: bool) -> Result<()> {
        let plan = |table: &mut Table| {
            table.tenant(holder)?.heard = self.uptime();
            if open.sharing.deny != 0 && !had && table.is_in_grace() {
                return Err(Error::Grace);
            }
            table.require_shareable(holder, open.inode, Some(open.ticket), open.sharing)?;
            if open.sharing.clashes(Sharing { access: Sharing::READ, deny: Sharing::WRITE }) {
                self.recall(table, open.inode)?;
            }
            Ok(table.reopen(holder, open))
        };
        let attempt = async || loop {
            match self.edit_file(holder, open.inode, &plan).await {
                Err(Error::Reserved) if self.evict_overdue(open.inode).await? => {}
                outcome => return outcome,
            }
        };
        self.until(RECALL_PATIENCE, attempt, |outcome| *outcome != Err(Error::Delegated)).await
    }

    /// Plain opens need neither the journal nor room in it, so files can be read while writes must wait.
    async fn edit_file(&self, holder: Holder, inode: u64, plan: impl Fn(&mut Table) -> Result<Edit>) -> Result<()> {
        // It must see an unlink that is not durable yet, which has found the file closed.
        let in_memory = self.shard().read_latest(|view| {
            Inode::load(view, inode)?.file()?;
            let table = &mut *self.holds.table.lock();
            plan(table).and_then(|edit| table.apply_in_memory(holder, &edit))
        });
        if in_memory.await? {
            return Ok(());
        }
        Box::pin(self.edit_holds(|table, txn| {
            Inode::load(txn, inode)?;
            plan(table).and_then(|edit| table.apply(txn, holder, edit))
        }))
        .await
    }

    /// Tells a new owner of plain opens.
    pub fn assert_opens(&self, holder: Holder, opens: &[Open]) -> Result<()> {
        let table = &mut *self.holds.table.lock();
        opens.iter().try_for_each(|&open| table.apply_in_memory(holder, &table.reopen(holder, open)).map(drop))
    }

    /// Ends the opens with these tickets, and all locks of these owners.
    pub async fn close(&self, holder: Holder, inode: u64, tickets: &[u64], lock_owners: &[u64]) -> Result<()> {
        self.release(holder, inode, |what| match what {
            What::Open { ticket, .. } => tickets.contains(ticket),
            What::Lock(lock) => lock_owners.contains(&lock.owner),
            What::Delegation => false,
        })
        .await
    }

    pub async fn return_delegation(&self, holder: Holder, inode: u64) -> Result<()> {
        self.release(holder, inode, |what| *what == What::Delegation).await
    }

    async fn release(&self, holder: Holder, inode: u64, is_meant: impl Fn(&What) -> bool) -> Result<()> {
        let plan = |table: &Table| table.replace(holder, inode, &is_meant, None);
        let in_memory = self.view(|_| {
            let table = &mut *self.holds.table.lock();
            table.apply_in_memory(holder, &plan(table))
        });
        if in_memory.await? {
            return Ok(());
        }
        Box::pin(self.edit_holds(|table, txn| table.apply(txn, holder, plan(table)))).await
    }

    /// For a read or write without an open.
    pub async fn require_unreserved(&self, inode: u64, access: u8) -> Result<()> {
        let stranger = Holder { id: 0, term: 0 };
        loop {
            let sharing = Sharing { access, deny: 0 };
            match self.view(|_| self.holds.table.lock().require_shareable(stranger, inode, None, sharing)).await {
                Err(Error::Reserved) if self.evict_overdue(inode).await? => {}
                outcome => return outcome,
            }
        }
    }

    /// Says whether the holder still had it, from this term or an earlier one.
    pub async fn reclaim_delegation(&self, holder: Holder, inode: u64) -> Result<bool> {
        self.edit_holds(|table, txn| {
            let had =
                table.of_file(inode).filter(|(_, hold)| hold.holder == holder.id && hold.what == What::Delegation);
            let remove: Vec<_> = had.map(|(place, _)| place).collect();
            let add = remove.first().map(|_| What::Delegation).into_iter().collect();
            let is_kept = !remove.is_empty();
            table.apply(txn, holder, Edit { remove, inode, add }).map(|()| is_kept)
        })
        .await
    }

    /// Ends the recalled delegations of a holder's earlier terms. Says whether it has more of those terms.
    ///
    /// Its present term began `age` ago. If it has been heard in another since, that may be the newer, and nothing ends.
    pub async fn forfeit_delegations(&self, holder: Holder, age: Duration) -> Result<bool> {
        let began = self.uptime().saturating_sub(age);
        let plan = |table: &Table| {
            let tenant = table.tenants.get(&holder.id).filter(|it| it.record.holder == holder || it.heard <= began)?;
            let is_old = |hold: &Hold| hold.what == What::Delegation && hold.term != holder.term;
            let old = table.of_holder(holder.id).filter(|(_, hold)| is_old(hold)).map(|(place, _)| place);
            let (remove, left): (_, Vec<_>) = old.partition(|(inode, _)| tenant.recalls.contains_key(inode));
            Some((tenant.record.holder, Edit { remove, ..Edit::default() }, !left.is_empty()))
        };
        let Some((_, edit, are_left)) = self.view(|_| Ok(plan(&self.holds.table.lock()))).await? else {
            return Ok(false);
        };
        if !edit.remove.is_empty() {
            self.edit_holds(|table, txn| plan(table).map_or(Ok(()), |(of, edit, _)| table.apply(txn, of, edit)))
                .await?;
        }
        Ok(are_left)
    }

    /// Promises to recall before the file changes, unless it is likely to change soon. Says whether it did.
    pub async fn delegate(&self, holder: Holder, inode: u64) -> Result<bool> {
        let now = self.uptime();
        if !self.holds.table.lock().may_delegate(inode, now) || !self.shard().is_writable() {
            return Ok(false);
        }
        self.edit_holds(|table, txn| {
            if Inode::load(txn, inode)?.links == 0 || !table.may_delegate(inode, now) {
                return Ok(false);
            }
            let edit = table.replace(holder, inode, |what| *what == What::Delegation, Some(What::Delegation));
            table.apply(txn, holder, edit).map(|()| true)
        })
        .await
    }
}

impl Table {
    fn replace(&self, holder: Holder, inode: u64, is_meant: impl Fn(&What) -> bool, new: Option<What>) -> Edit {
        let old = self.of_file(inode).filter(|(_, hold)| hold.is_of(holder) && is_meant(&hold.what));
        Edit { remove: old.map(|(place, _)| place).collect(), inode, add: new.into_iter().collect() }
    }

    fn reopen(&self, holder: Holder, Open { inode, ticket, sharing }: Open) -> Edit {
        let is_same = |what: &What| matches!(what, What::Open { ticket: other, .. } if *other == ticket);
        self.replace(holder, inode, is_same, Some(What::Open { ticket, sharing }))
    }

    fn require_shareable(&self, holder: Holder, inode: u64, replaced: Option<u64>, wanted: Sharing) -> Result<()> {
        let clashes = self.of_file(inode).any(|(_, hold)| match hold.what {
            What::Open { ticket, .. } if hold.is_of(holder) && Some(ticket) == replaced => false,
            What::Open { sharing, .. } => hold.binds(holder) && sharing.clashes(wanted),
            _ => false,
        });
        if clashes { Err(Error::Reserved) } else { Ok(()) }
    }

    fn may_delegate(&mut self, inode: u64, now: Duration) -> bool {
        let is_quiet = self.of_file(inode).all(|(_, hold)| match &hold.what {
            What::Open { sharing, .. } => sharing.access & Sharing::WRITE == 0,
            What::Lock(lock) => !lock.is_exclusive,
            What::Delegation => !self.tenants[&hold.holder].recalls.contains_key(&inode),
        });
        is_quiet && !self.is_contended(inode, now) && !self.is_in_grace()
    }

    pub fn keeps(&mut self, inode: u64) -> bool {
        self.is_in_grace() || self.of_file(inode).any(|(_, hold)| matches!(hold.what, What::Open { .. }))
    }
}
