//! The table in memory, and the items that mirror it.
//!
//! Holders are in object 0 of their space, by serial. Each one's holds are in the object of its serial, by their own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weft_shard::Transaction;

use super::{Holder, Identity, Lock, News, Sharing, Tenure};
use crate::error::{Error, Result};
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::{CONTENTION_MEMORY, FILE_HOLDS_MAX, HOLDER_HOLDS_MAX, HOLDERS_MAX, HOLDS_MAX, RECALLS_AT_ONCE};

/// Files that are remembered as recently recalled, each in the place that its number picks.
const CONTENDED_FILES: u64 = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub holder: Holder,
    pub tenure: Tenure,
    pub identity: Identity,
}

pub struct Tenant {
    pub record: Record,
    serial: u64,
    /// Its record in the index is this one.
    is_stored: bool,
    pub heard: Duration,
    /// All its opens are in the table.
    pub is_settled: bool,
    /// Since when each file's delegation is wanted back.
    pub recalls: BTreeMap<u64, Duration>,
    recall_serial: u64,
    pub holds: BTreeSet<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum What {
    Open { ticket: u64, sharing: Sharing },
    Lock(Lock),
    Delegation,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hold {
    pub holder: u64,
    pub term: u64,
    pub inode: u64,
    pub what: What,
}

/// An inode and a serial.
pub type Place = (u64, u64);

/// Changes to one holder's holds. What is added is on one file.
#[derive(Default)]
pub struct Edit {
    pub remove: Vec<Place>,
    pub inode: u64,
    pub add: Vec<What>,
}

#[derive(Default)]
pub struct Table {
    pub tenants: BTreeMap<u64, Tenant>,
    holds: BTreeMap<Place, Hold>,
    last_serial: u64,
    pub delegations: usize,
    pub has_released: bool,
    contended: BTreeMap<u64, (u64, Duration)>,
    /// False only if every tenant is settled.
    may_be_in_grace: bool,
}

impl What {
    pub fn is_stored(&self) -> bool {
        !matches!(self, Self::Open { sharing: Sharing { deny: 0, .. }, .. })
    }
}

impl Hold {
    pub fn is_of(&self, holder: Holder) -> bool {
        (self.holder, self.term) == (holder.id, holder.term)
    }

    /// What a holder had in an earlier term is not in its own way.
    pub fn binds(&self, holder: Holder) -> bool {
        self.holder != holder.id || self.term == holder.term
    }
}

impl Tenant {
    /// For how long its lease has been over.
    pub fn overdue(&self, now: Duration) -> Option<Duration> {
        now.checked_sub(self.heard + self.record.tenure.lease?)
    }
}

impl Table {
    pub fn tenant(&mut self, holder: Holder) -> Result<&mut Tenant> {
        self.tenants.get_mut(&holder.id).filter(|tenant| tenant.record.holder == holder).ok_or(Error::Expired)
    }

    pub fn of_file(&self, inode: u64) -> impl Iterator<Item = (Place, &Hold)> {
        self.holds.range((inode, 0)..=(inode, u64::MAX)).map(|(&place, hold)| (place, hold))
    }

    pub fn of_holder(&self, id: u64) -> impl Iterator<Item = (Place, &Hold)> {
        self.tenants.get(&id).into_iter().flat_map(|tenant| &tenant.holds).map(|place| (*place, &self.holds[place]))
    }

    pub fn is_in_grace(&mut self) -> bool {
        self.may_be_in_grace = self.may_be_in_grace && self.tenants.values().any(|tenant| !tenant.is_settled);
        self.may_be_in_grace
    }

    pub fn has_entered(&mut self, holder: Holder, tenure: Tenure, now: Duration) -> bool {
        let tenant = self.tenant(holder).ok().filter(|tenant| tenant.record.tenure == tenure);
        tenant.map(|tenant| tenant.heard = now).is_some()
    }

    /// Without a transaction it does nothing, and says so, if it would have to end an earlier boot's holds.
    pub fn enter(
        &mut self,
        txn: Option<&mut Transaction>,
        record: &Record,
        resumes: bool,
        now: Duration,
    ) -> Result<bool> {
        let &Record { holder, tenure, .. } = record;
        let known = self.tenants.get(&holder.id);
        let kept = known.filter(|tenant| tenant.record.tenure.boot == tenure.boot).map(|tenant| tenant.serial);
        if resumes && kept.is_none() {
            return Err(Error::Expired);
        } else if known.is_none() && self.tenants.len() >= HOLDERS_MAX {
            return Err(Error::TooManyHolds);
        }
        let (serial, is_stored) = (kept.unwrap_or(self.last_serial + 1), txn.is_some());
        if let Some(txn) = txn {
            layout::put(txn, Space::Holds.key(0, serial), record)?;
            if kept.is_none() {
                self.evict(txn, holder.id);
            }
        } else if known.is_some() && kept.is_none() {
            return Ok(false);
        }
        self.restore_tenant(serial, record.clone(), kept.is_none(), now);
        self.tenant(holder)?.is_stored = is_stored;
        Ok(true)
    }

    pub fn restore_tenant(&mut self, serial: u64, record: Record, is_new: bool, now: Duration) {
        let (holds, recalls) =
            self.tenants.remove(&record.holder.id).map(|tenant| (tenant.holds, tenant.recalls)).unwrap_or_default();
        let is_settled = is_new || record.tenure.lease.is_none();
        let tenant =
            Tenant { record, serial, is_stored: true, heard: now, is_settled, recalls, recall_serial: 0, holds };
        self.tenants.insert(tenant.record.holder.id, tenant);
        self.last_serial = self.last_serial.max(serial);
        self.may_be_in_grace |= !is_settled;
    }

    pub fn restore_hold(&mut self, serial: u64, hold: Hold) {
        if let Some(tenant) = self.tenants.get_mut(&hold.holder) {
            tenant.holds.insert((hold.inode, serial));
            self.delegations += usize::from(hold.what == What::Delegation);
            self.last_serial = self.last_serial.max(serial);
            self.holds.insert((hold.inode, serial), hold);
        }
    }

    pub fn evict(&mut self, txn: &mut Transaction, id: u64) {
        let Some(tenant) = self.tenants.remove(&id) else { return };
        txn.erase(Space::Holds.key(0, tenant.serial), 1);
        txn.erase(Space::Holds.key(tenant.serial, 0), OFFSET_END);
        tenant.holds.into_iter().for_each(|place| self.forget(place));
    }

    pub fn renew(&mut self, holder: Holder, heard: Duration, epoch: u64) -> Result<News> {
        let tenant = self.tenant(holder)?;
        tenant.heard = tenant.heard.max(heard);
        let recalls = tenant.recalls.keys().copied().take(RECALLS_AT_ONCE).collect();
        Ok(News { is_settled: tenant.is_settled, recalls, serial: tenant.recall_serial, epoch })
    }

    pub fn apply(&mut self, txn: &mut Transaction, holder: Holder, edit: Edit) -> Result<()> {
        let object = self.admit(holder, &edit)?;
        if let Tenant { is_stored: false, record, .. } = self.tenant(holder)? {
            layout::put(txn, Space::Holds.key(0, object), record)?;
        }
        for (serial, hold) in self.additions(holder, &edit).filter(|(_, hold)| hold.what.is_stored()) {
            layout::put(txn, Space::Holds.key(object, serial), &hold)?;
        }
        for place in edit.remove.iter().filter(|place| self.holds[place].what.is_stored()) {
            txn.erase(Space::Holds.key(object, place.1), 1);
        }
        self.carry_out(holder, &edit);
        self.tenant(holder).map(|tenant| tenant.is_stored = true)
    }

    /// Does nothing, and says so, if any of the edit must be journalled.
    pub fn apply_in_memory(&mut self, holder: Holder, edit: &Edit) -> Result<bool> {
        self.admit(holder, edit)?;
        let is_stored = edit.remove.iter().map(|place| &self.holds[place].what).chain(&edit.add).any(What::is_stored);
        if !is_stored {
            self.carry_out(holder, edit);
        }
        Ok(!is_stored)
    }

    /// Gives the holder's serial.
    fn admit(&mut self, holder: Holder, edit: &Edit) -> Result<u64> {
        let (serial, own) = self.tenant(holder).map(|tenant| (tenant.serial, tenant.holds.len()))?;
        let is_at_limit = || {
            let is_crowded = self.holds.len() >= FILE_HOLDS_MAX && self.of_file(edit.inode).count() >= FILE_HOLDS_MAX;
            own >= HOLDER_HOLDS_MAX || self.holds.len() >= HOLDS_MAX || is_crowded
        };
        if edit.add.len() > edit.remove.len() && is_at_limit() { Err(Error::TooManyHolds) } else { Ok(serial) }
    }

    fn additions<'a>(&self, holder: Holder, edit: &'a Edit) -> impl Iterator<Item = (u64, Hold)> + use<'a> {
        let hold =
            move |what: &What| Hold { holder: holder.id, term: holder.term, inode: edit.inode, what: what.clone() };
        (self.last_serial + 1..).zip(edit.add.iter().map(hold))
    }

    fn carry_out(&mut self, holder: Holder, edit: &Edit) {
        edit.remove.iter().for_each(|&place| self.forget(place));
        self.additions(holder, edit).for_each(|(serial, hold)| self.restore_hold(serial, hold));
    }

    fn forget(&mut self, place: Place) {
        let hold = self.holds.remove(&place).expect("only holds in the table are removed");
        self.has_released |= hold.what.is_stored();
        self.delegations -= usize::from(hold.what == What::Delegation);
        if let Some(tenant) = self.tenants.get_mut(&hold.holder) {
            tenant.holds.remove(&place);
            if hold.what == What::Delegation {
                tenant.recalls.remove(&hold.inode);
            }
        }
    }

    /// Whether that is news to any holder.
    pub fn recall(&mut self, inode: u64, now: Duration) -> bool {
        self.contended.insert(inode % CONTENDED_FILES, (inode, now));
        let mut is_news = false;
        for hold in self.holds.range((inode, 0)..=(inode, u64::MAX)).map(|(_, hold)| hold) {
            let tenant = self.tenants.get_mut(&hold.holder).expect("every hold has its tenant");
            if hold.what == What::Delegation && !tenant.recalls.contains_key(&inode) {
                tenant.recalls.insert(inode, now);
                (tenant.recall_serial, is_news) = (tenant.recall_serial + 1, true);
            }
        }
        is_news
    }

    pub fn is_contended(&self, inode: u64, now: Duration) -> bool {
        let last = self.contended.get(&(inode % CONTENDED_FILES));
        last.is_some_and(|&(recalled, at)| recalled == inode && now < at + CONTENTION_MEMORY)
    }
}
