//! The memory that all connections share, and each one's account of it.
//!
//! A connection waits for memory only while it has nothing in flight, in one fair queue. Whatever merely makes it
//! faster (a deeper pipeline, a larger read) it takes without waiting, and never from the last quarter. So those who
//! wait cannot hold all the memory, and under pressure every connection still gets one request at a time.
//!
//! Newcomers join that queue one by one, so a crowd of them that will stall hardly delays the clients at work.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Buf;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

use crate::SendQueue;
use crate::limits::{ALLOWANCE_BYTES, CONNECTION_BYTES_MAX, FORWARDED_RESERVE_BYTES, PATIENCE_MAX, PATIENCE_MIN};

pub struct Budget {
    total_bytes: usize,
    free: Semaphore,
    forwarded_reserve: Semaphore,
    /// Held by the one newcomer that is in the queue.
    turnstile: Mutex<()>,
    /// What the queue and the newcomers wait for.
    wanted_bytes: AtomicUsize,
}

impl Budget {
    pub fn new(total_bytes: usize) -> Self {
        Self {
            total_bytes,
            free: Semaphore::new(total_bytes),
            forwarded_reserve: Semaphore::new(FORWARDED_RESERVE_BYTES),
            turnstile: Mutex::new(()),
            wanted_bytes: AtomicUsize::new(0),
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

    /// For what only makes a connection faster. It is never from the last quarter.
    pub fn spare(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.can_spare(bytes).then(|| self.free.try_acquire_many(bytes as u32).ok()).flatten()
    }

    fn can_spare(&self, bytes: usize) -> bool {
        self.used_bytes() + bytes <= self.total_bytes / 4 * 3
    }
}

/// What a connection holds, and the part of the budget that covers it.
pub struct Account<'a> {
    budget: &'a Budget,
    /// Its unsent replies count too.
    output: &'a RefCell<SendQueue>,
    charged_bytes: &'a Cell<usize>,
    grant: SemaphorePermit<'a>,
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
    pub fn new(budget: &'a Budget, output: &'a RefCell<SendQueue>, charged_bytes: &'a Cell<usize>) -> Self {
        let grant = budget.free.try_acquire_many(0).expect("the semaphore is never closed");
        Self { budget, output, charged_bytes, grant, newcomer: true }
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
            && self.budget.free.try_acquire_many(missing as u32).map(|more| self.grant.merge(more)).is_ok();
        self.newcomer &= !(covered && essential);
        covered
    }

    /// Waits until `bytes` more are covered.
    pub async fn wait(&mut self, bytes: usize) {
        struct Wanted<'a>(&'a AtomicUsize, usize);
        impl Drop for Wanted<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(self.1, Relaxed);
            }
        }
        let missing = self.missing_bytes(bytes, true);
        self.budget.wanted_bytes.fetch_add(missing, Relaxed);
        let _wanted = Wanted(&self.budget.wanted_bytes, missing);
        let _turn = if std::mem::take(&mut self.newcomer) { Some(self.budget.turnstile.lock().await) } else { None };
        self.grant.merge(self.budget.free.acquire_many(missing as u32).await.expect("the semaphore is never closed"));
    }

    /// Gives back what covers nothing.
    pub fn settle(&mut self) {
        let needed = self.held_bytes().saturating_sub(ALLOWANCE_BYTES);
        drop(self.grant.split(self.grant.num_permits().saturating_sub(needed)));
    }

    /// How long the peer may stall, if this holds shared memory and that is scarce. The longer the queue, the sooner
    /// it moves, since it may be full of peers that will stall in their turn.
    pub fn patience(&self) -> Option<Duration> {
        let (total, wanted) = (self.budget.total_bytes, self.budget.wanted_bytes.load(Relaxed));
        let scarce = self.grant.num_permits() > 0 && self.budget.used_bytes() > total / 2;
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
