//! One quota for all members.
//!
//! Each may grow up to its lease, which is only in memory and starts at nothing. One that needs more announces its
//! claim, then adds up the others' claims, and takes what fits. Of two that do so at once, at least one sees the
//! other's claim, so the leases never exceed the quota together. When it runs short, all give back what they do not use.

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use weft_shard::Transaction;

use super::Member;
use super::errand::Errand;
use crate::error::{Error, Result};
use crate::layout::Totals;
use crate::limits::{LEASE_DIVISOR, PARTS};
use crate::remove::RELEASE;

#[derive(Default)]
pub(super) struct Lease {
    /// The lease itself is the file system's own quota, and is changed under this lock.
    state: Mutex<State>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    quota_bytes: Option<u64>,
    /// The last claim: what it cannot do without, and what it asks for.
    needed_bytes: u64,
    wanted_bytes: u64,
    /// Of the quota, when it last asked.
    unclaimed_bytes: u64,
}

/// Withdraws a claim, however its request ends.
struct Claim<'a>(&'a Lease);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.needed_bytes, state.wanted_bytes) = (0, 0);
    }
}

impl Lease {
    pub fn quota_bytes(&self) -> Option<u64> {
        self.state.lock().quota_bytes
    }
}

impl Member<'_> {
    pub fn set_quota(self, quota_bytes: Option<u64>) {
        let mut state = self.of.lease.state.lock();
        if state.quota_bytes != quota_bytes {
            *state = State { quota_bytes, ..State::default() };
            self.fs.set_own_quota(if quota_bytes.is_some() { 0 } else { u64::MAX });
        }
    }

    /// Raises the lease to at least `needed_bytes`. It may be cut again before it is used.
    pub async fn lease(self, needed_bytes: u64) -> Result<()> {
        let lease = &self.of.lease;
        let (_turn, _claim) = (lease.turn.lock().await, Claim(lease));
        for trims in [false, true] {
            let quota_bytes = {
                let mut state = lease.state.lock();
                let Some(quota_bytes) = state.quota_bytes.filter(|_| self.fs.quota_bytes() < needed_bytes) else {
                    return Ok(());
                };
                if needed_bytes > quota_bytes {
                    break;
                }
                let spare_bytes = state.unclaimed_bytes / LEASE_DIVISOR;
                (state.needed_bytes, state.wanted_bytes) = (needed_bytes, needed_bytes + spare_bytes);
                quota_bytes
            };
            let others = (0..=PARTS).filter(|&index| index != self.of.index);
            let claims: Vec<u64> =
                try_join_all(others.map(|it| self.of.family.ask(it, Errand::Claim { trims }))).await?;
            let room_bytes = claims.into_iter().fold(quota_bytes, u64::saturating_sub);
            let mut state = lease.state.lock();
            state.unclaimed_bytes = room_bytes.saturating_sub(needed_bytes);
            if state.quota_bytes != Some(quota_bytes) {
                return Ok(());
            } else if needed_bytes <= room_bytes {
                self.fs.set_own_quota(state.wanted_bytes.min(room_bytes));
                return Ok(());
            }
        }
        Err(Error::Quota)
    }

    /// The most that it can come to hold without asking the others.
    pub(super) async fn claimed_bytes(self, trims: bool) -> Result<u64> {
        let claimed_bytes = {
            let mut state = self.of.lease.state.lock();
            if trims && state.quota_bytes.is_some() {
                state.wanted_bytes = state.needed_bytes;
                self.fs.set_own_quota(0);
            }
            state.quota_bytes.map_or(0, |_| state.wanted_bytes.max(self.fs.quota_bytes()))
        };
        // Only a transaction sees the changes that are not durable yet.
        let charged = |txn: &mut Transaction| Totals::load(txn).map(|totals| totals.charged_bytes());
        Ok(self.fs.shard().change(RELEASE.0, RELEASE.1, charged).await?.max(claimed_bytes))
    }
}
