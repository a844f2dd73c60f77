//! Keeping one tenant's flood out of a queue that others wait in too, such as a disk's or a connection's.
//!
//! A tenant that is alone may fill the queue. While there are several, each has a window in it, and the rest of its
//! requests wait outside in their order. So a small request finds little in front of it, and floods get equal parts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::limits::{COMPANY_LIFETIME, FORWARDED_TENANT_BYTES, TENANT_BYTES, TENANT_REQUESTS};

/// A tenant has a window for each, so that its reads do not wait for its own writes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Load {
    Reads,
    Writes,
}

pub struct Turns {
    window_bytes: usize,
    state: Mutex<State>,
}

/// For a disk, or the way to one.
impl Default for Turns {
    fn default() -> Self {
        Self { window_bytes: TENANT_BYTES, state: Mutex::default() }
    }
}

#[derive(Default)]
struct State {
    /// The tenant of the last request, and its time.
    last: Option<(u64, Duration)>,
    is_shared_until: Duration,
    windows: BTreeMap<(u64, Load), Arc<Semaphore>>,
    swept_at: Duration,
}

/// To be held until the request is answered.
pub struct Turn {
    _room: Option<OwnedSemaphorePermit>,
}

impl Turns {
    /// For clients' requests on their way to an owner.
    pub fn for_forwarding() -> Self {
        Self { window_bytes: FORWARDED_TENANT_BYTES, ..Self::default() }
    }

    /// For a request that need not wait, since its tenant has only one such at a time. `now` is of a monotonic clock.
    pub fn pass(&self, tenant: u64, now: Duration) {
        self.state.lock().note(tenant, now);
    }

    pub async fn take(&self, tenant: u64, load: Load, bytes: usize, now: Duration) -> Turn {
        let window = self.state.lock().window(tenant, load, self.window_bytes, now);
        let Some(window) = window else { return Turn { _room: None } };
        let bytes = bytes.clamp(self.window_bytes / TENANT_REQUESTS, self.window_bytes);
        Turn { _room: window.acquire_many_owned(bytes as u32).await.ok() }
    }
}

impl State {
    fn note(&mut self, tenant: u64, now: Duration) {
        if let Some((_, time)) = self.last.replace((tenant, now)).filter(|&(other, _)| other != tenant) {
            self.is_shared_until = time + COMPANY_LIFETIME;
        }
        if now >= self.swept_at + COMPANY_LIFETIME {
            self.swept_at = now;
            self.windows.retain(|_, window| Arc::strong_count(window) > 1);
        }
    }

    fn window(&mut self, tenant: u64, load: Load, bytes: usize, now: Duration) -> Option<Arc<Semaphore>> {
        self.note(tenant, now);
        let open = || Arc::new(Semaphore::new(bytes));
        (now < self.is_shared_until).then(|| self.windows.entry((tenant, load)).or_insert_with(open).clone())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_tenant_is_held_to_its_window_only_while_it_has_company() {
        let turns = Turns::default();
        let take = |tenant, load, bytes, seconds| {
            let take = |_| turns.take(tenant, load, bytes, Duration::from_secs(seconds)).now_or_never();
            Vec::from_iter((0..1000).map_while(take))
        };
        assert_eq!(take(1, Load::Writes, 1 << 20, 0).len(), 1000);
        turns.pass(2, Duration::ZERO);
        let flood = take(1, Load::Writes, 1 << 20, 1);
        assert_eq!(flood.len(), TENANT_BYTES >> 20);
        assert_eq!(take(1, Load::Reads, 512, 1).len(), TENANT_REQUESTS);
        assert_eq!(take(2, Load::Writes, 64 << 20, 1).len(), 1);
        assert_eq!(take(1, Load::Writes, 512, 1).len(), 0);
        assert_eq!(take(1, Load::Writes, 1 << 20, 2 + COMPANY_LIFETIME.as_secs()).len(), 1000);
    }
}
