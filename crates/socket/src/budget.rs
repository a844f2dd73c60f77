//! The memory that all connections share, and each one's account of it.
//!
//! A connection waits for memory only while it has nothing in flight, in one fair queue. Whatever merely makes it
//! faster (a deeper pipeline, a larger read) it takes without waiting, and never from the last quarter. So those who
//! wait cannot hold all the memory, and under pressure every connection still gets one request at a time.
//!
//! A connection to a volume must first find room in that volume's [`Share`].

use std::cell::{Cell, RefCell};
use std::time::Duration;

use bytes::Buf;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::limits::{
    ALLOWANCE_BYTES, CONNECTION_BYTES_MAX, FORWARDED_RESERVE_BYTES, OVERDRAFT_BYTES_MIN, PATIENCE_MAX, PATIENCE_MIN,
};
use crate::line::Line;
use crate::{Closed, Portion, SendQueue, Share};

pub struct Budget {
    total_bytes: usize,
    free: Semaphore,
    forwarded_reserve: Semaphore,
    overdraft: Semaphore,
    line: Line,
}

impl Budget {
    pub fn new(total_bytes: usize) -> Self {
        Self {
            total_bytes,
            free: Semaphore::new(total_bytes),
            forwarded_reserve: Semaphore::new(FORWARDED_RESERVE_BYTES),
            overdraft: Semaphore::new(total_bytes.max(OVERDRAFT_BYTES_MIN)),
            line: Line::default(),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.total_bytes - self.free.available_permits()
    }

    /// For a call from another node: what connections can spare, or else the reserve, for which it may have to wait.
    pub async fn cover_forwarded(&self, bytes: usize) -> SemaphorePermit<'_> {
        if let Some(permit) = self.spare(bytes) {
            return permit;
        }
        let bytes = bytes.min(FORWARDED_RESERVE_BYTES) as u32;
        self.forwarded_reserve.acquire_many(bytes).await.expect("the semaphore is never closed")
    }

    /// For a connection that can neither be covered nor wait, since it must read on to finish what it has.
    pub fn overdraw(&self, bytes: usize) -> Result<SemaphorePermit<'_>, Closed> {
        self.overdraft.try_acquire_many(bytes as u32).map_err(|_| Closed::Overdrawn)
    }

    /// For what only makes a connection faster. It is never from the last quarter.
    fn spare(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.can_spare(bytes).then(|| self.free.try_acquire_many(bytes as u32).ok()).flatten()
    }

    /// What connections can spare, if the volume has room for it in its share.
    pub fn spare_for<'a>(&'a self, share: &'a Share, bytes: usize) -> Option<(SemaphorePermit<'a>, Portion<'a>)> {
        let mut portion = Portion::new(share);
        portion.try_grow(bytes, self.share_bytes_max(bytes), false).then(|| self.spare(bytes))?.zip(Some(portion))
    }

    fn can_spare(&self, bytes: usize) -> bool {
        bytes <= self.spare_bytes()
    }

    fn spare_bytes(&self) -> usize {
        (self.total_bytes / 4 * 3).saturating_sub(self.used_bytes())
    }

    /// What a share may have after it has taken `bytes`: as much as it leaves to spare.
    fn share_bytes_max(&self, bytes: usize) -> usize {
        self.spare_bytes().saturating_sub(bytes)
    }
}

/// What a connection holds, and the part of the budget that covers it.
pub struct Account<'a> {
    budget: &'a Budget,
    /// Its unsent replies count too.
    output: &'a RefCell<SendQueue>,
    charged_bytes: &'a Cell<usize>,
    grant: SemaphorePermit<'a>,
    /// The grant again, as its volume counts it.
    portion: Option<Portion<'a>>,
    /// What it holds beyond the grant.
    overdraft: Option<SemaphorePermit<'a>>,
    /// It has never had essential memory. One that has, and asks again, has finished what that was for.
    newcomer: bool,
}

/// Bytes that count against an account until this is dropped.
pub struct Charge<'a> {
    total: &'a Cell<usize>,
    bytes: usize,
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.total.update(|total| total - self.bytes);
    }
}

impl<'a> Account<'a> {
    pub fn new(
        budget: &'a Budget,
        share: Option<&'a Share>,
        output: &'a RefCell<SendQueue>,
        charged_bytes: &'a Cell<usize>,
    ) -> Self {
        let grant = budget.free.try_acquire_many(0).expect("the semaphore is never closed");
        Self { budget, output, charged_bytes, grant, portion: share.map(Portion::new), overdraft: None, newcomer: true }
    }

    pub fn charge(&self, bytes: usize) -> Charge<'a> {
        self.charged_bytes.update(|total| total + bytes);
        Charge { total: self.charged_bytes, bytes }
    }

    /// Makes sure that `bytes` more are covered, if that needs no wait. `essential` may use the last quarter.
    pub fn cover(&mut self, bytes: usize, essential: bool) -> bool {
        let missing = self.missing_bytes(bytes, essential);
        if missing == 0 {
            return true;
        }
        let spare = || self.budget.can_spare(missing);
        let covered = (essential || (self.held_bytes() + bytes <= CONNECTION_BYTES_MAX && spare()))
            && self.portion.as_mut().is_none_or(|portion| {
                portion.try_grow(self.grant.num_permits() + missing, self.budget.share_bytes_max(missing), essential)
            })
            && self.budget.free.try_acquire_many(missing as u32).map(|more| self.grant.merge(more)).is_ok();
        self.newcomer &= !(covered && essential);
        covered
    }

    /// Waits until `bytes` more are covered.
    pub async fn wait(&mut self, bytes: usize) {
        let (missing, newcomer) = (self.missing_bytes(bytes, true), std::mem::take(&mut self.newcomer));
        if let Some(portion) = &mut self.portion {
            portion.grow(self.grant.num_permits() + missing, || self.budget.share_bytes_max(missing), newcomer).await;
        }
        let _place = self.budget.line.join(missing, newcomer).await;
        self.grant.merge(self.budget.free.acquire_many(missing as u32).await.expect("the semaphore is never closed"));
    }

    /// Covers what it holds, or else counts that against the overdraft of all connections.
    pub(crate) fn overdraw(&mut self) -> Result<(), Closed> {
        let uncovered = if self.cover(0, false) { 0 } else { self.missing_bytes(0, false) };
        if uncovered != self.overdraft.as_ref().map_or(0, SemaphorePermit::num_permits) {
            self.overdraft = None;
            self.overdraft = Some(self.budget.overdraw(uncovered)?);
        }
        Ok(())
    }

    /// Gives back what covers nothing.
    pub fn settle(&mut self) {
        let needed = self.held_bytes().saturating_sub(ALLOWANCE_BYTES);
        drop(self.grant.split(self.grant.num_permits().saturating_sub(needed)));
        if let Some(portion) = &mut self.portion {
            portion.shrink(self.grant.num_permits());
        }
    }

    /// How long the peer may stall, if this holds shared memory and that is scarce. The longer the queue, the sooner
    /// it moves, since it may be full of peers that will stall in their turn.
    pub fn patience(&self) -> Option<Duration> {
        let in_share = self.portion.as_ref().map_or(0, |portion| portion.share.line.wanted_bytes());
        // A share has about a third of the budget, so its line moves that much slower.
        let (total, wanted) = (self.budget.total_bytes, self.budget.line.wanted_bytes() + 3 * in_share);
        let scarce = self.grant.num_permits() > 0 && (self.budget.used_bytes() > total / 2 || in_share > 0);
        scarce.then(|| PATIENCE_MAX.mul_f64(total as f64 / (total + wanted) as f64).max(PATIENCE_MIN))
    }

    fn held_bytes(&self) -> usize {
        self.charged_bytes.get() + self.output.borrow().remaining()
    }

    /// One request that is larger than the last quarter counts as that, or it might never run.
    fn missing_bytes(&self, bytes: usize, essential: bool) -> usize {
        let bytes = if essential { bytes.min(self.budget.total_bytes / 4) } else { bytes };
        (self.held_bytes() + bytes).saturating_sub(ALLOWANCE_BYTES + self.grant.num_permits())
    }
}
