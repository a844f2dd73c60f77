//! Advisory byte-range locks, with POSIX's rules: an owner's new lock replaces whatever it had in that range.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Holder;
use super::table::{Edit, Table, What};
use crate::Fs;
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::limits::LOCK_LABEL_BYTES_MAX;

/// Both ends are part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub first: u64,
    pub last: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    /// Tells apart the processes of one holder.
    pub owner: u64,
    pub range: Range,
    pub is_exclusive: bool,
    /// What those who are refused learn of the owner. It is cut to [`LOCK_LABEL_BYTES_MAX`].
    pub label: SmallVec<[u8; 24]>,
    pub process: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conflict {
    pub holder: Holder,
    pub lock: Lock,
}

impl Range {
    pub const ALL: Self = Self { first: 0, last: u64::MAX };

    fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn touches(self, other: Self) -> bool {
        self.overlaps(Self { first: other.first.saturating_sub(1), last: other.last.saturating_add(1) })
    }

    /// What is left before `other`, and after it.
    fn without(self, other: Self) -> impl Iterator<Item = Self> {
        let before = (self.first < other.first).then(|| Self { first: self.first, last: other.first - 1 });
        before.into_iter().chain((self.last > other.last).then(|| Self { first: other.last + 1, last: self.last }))
    }
}

impl Fs {
    /// Takes the lock, or gives one that is still in its way after `patience`.
    pub async fn lock(&self, holder: Holder, inode: u64, lock: &Lock, patience: Duration) -> Result<Option<Conflict>> {
        let attempt = async || {
            if let Some(conflict) = self.test_lock(holder, inode, lock).await? {
                return Ok(Some(conflict));
            }
            self.edit_holds(|table, txn| {
                Inode::load(txn, inode)?;
                table.tenant(holder)?.heard = self.uptime();
                if let Some(conflict) = table.conflict(holder, inode, lock) {
                    return Ok(Some(conflict));
                } else if lock.is_exclusive {
                    // A client with a delegation grants shared locks by itself.
                    self.recall(table, inode)?;
                }
                table.apply(txn, holder, table.relock(holder, inode, lock.owner, lock.range, Some(lock))).map(|()| None)
            })
            .await
        };
        self.until(patience, attempt, |outcome| !matches!(outcome, Ok(Some(_)) | Err(Error::Delegated))).await
    }

    /// The holder need not have entered.
    pub async fn test_lock(&self, holder: Holder, inode: u64, lock: &Lock) -> Result<Option<Conflict>> {
        if lock.range.first > lock.range.last {
            return Err(Error::Invalid);
        }
        loop {
            let test = self.view(|view| {
                Inode::load(view, inode)?.file()?;
                Ok(self.holds.table.lock().conflict(holder, inode, lock))
            });
            match test.await? {
                Some(_) if self.evict_overdue(inode).await? => {}
                outcome => return Ok(outcome),
            }
        }
    }

    /// Says whether the owner still has locks on the file, which need not exist any more.
    pub async fn unlock(&self, holder: Holder, inode: u64, owner: u64, range: Range) -> Result<bool> {
        if range.first > range.last {
            return Err(Error::Invalid);
        }
        self.edit_holds(|table, txn| {
            table.apply(txn, holder, table.relock(holder, inode, owner, range, None))?;
            let is_own = |what: &What| matches!(what, What::Lock(lock) if lock.owner == owner);
            Ok(table.of_file(inode).any(|(_, hold)| hold.is_of(holder) && is_own(&hold.what)))
        })
        .await
    }
}

impl Table {
    fn conflict(&self, holder: Holder, inode: u64, wanted: &Lock) -> Option<Conflict> {
        self.of_file(inode).find_map(|(_, hold)| {
            let What::Lock(held) = &hold.what else { return None };
            let is_foreign = hold.binds(holder) && !(hold.is_of(holder) && held.owner == wanted.owner);
            (is_foreign && held.range.overlaps(wanted.range) && (held.is_exclusive || wanted.is_exclusive))
                .then(|| Conflict { holder: Holder { id: hold.holder, term: hold.term }, lock: held.clone() })
        })
    }

    /// Clears a range of an owner's locks, and puts `new` there, joined with its neighbours of the same kind.
    fn relock(&self, holder: Holder, inode: u64, owner: u64, range: Range, new: Option<&Lock>) -> Edit {
        let (mut edit, mut new) = (Edit { inode, ..Edit::default() }, new.cloned());
        for (place, hold) in self.of_file(inode).filter(|(_, hold)| hold.is_of(holder)) {
            let What::Lock(held) = &hold.what else { continue };
            match &mut new {
                _ if held.owner != owner => continue,
                Some(new) if new.is_exclusive == held.is_exclusive && held.range.touches(range) => {
                    new.range.first = new.range.first.min(held.range.first);
                    new.range.last = new.range.last.max(held.range.last);
                }
                _ if held.range.overlaps(range) => {
                    edit.add.extend(held.range.without(range).map(|range| What::Lock(Lock { range, ..held.clone() })));
                }
                _ => continue,
            }
            edit.remove.push(place);
        }
        if let Some(mut new) = new {
            new.label.truncate(LOCK_LABEL_BYTES_MAX);
            new.label.shrink_to_fit();
            edit.add.push(What::Lock(new));
        }
        edit
    }
}
