//! Memory for the commands that arrive while another waits for its data.
//!
//! A connection normally reads no further until it has memory for the last command. It cannot stop there while data
//! that it needs is still in the socket, so such commands wait here instead.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use weft_socket::{Budget, CONNECTION_BYTES_MAX, Leased, Portion, Share};

pub struct Memory<'a> {
    budget: &'a Budget,
    own: Arc<Semaphore>,
    /// For one command at a time, when the node has nothing to spare.
    last_resort: Arc<Semaphore>,
}

pub struct Lease<'a> {
    _shared: Option<(SemaphorePermit<'a>, Portion<'a>)>,
    _overdraft: Option<SemaphorePermit<'a>>,
    own: [Option<OwnedSemaphorePermit>; 2],
}

impl<'a> Memory<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        Self { budget, own: Semaphore::new(CONNECTION_BYTES_MAX).into(), last_resort: Semaphore::new(1).into() }
    }

    /// `None` if the node's overdraft is used up too.
    pub async fn lease<'b>(&'b self, share: &'b Share, bytes: usize) -> Option<Lease<'b>> {
        let own = self.own.clone().acquire_many_owned(bytes.min(CONNECTION_BYTES_MAX) as u32).await.ok();
        let shared = self.budget.spare_for(share, bytes);
        let last_resort = if shared.is_none() { self.last_resort.clone().acquire_owned().await.ok() } else { None };
        let overdraft = if shared.is_none() { Some(self.budget.overdraw(bytes).ok()?) } else { None };
        Some(Lease { _shared: shared, _overdraft: overdraft, own: [own, last_resort] })
    }
}

impl Lease<'_> {
    /// Holds up the next command until the socket has taken `data`.
    pub fn extend_to(self, data: &mut Bytes) {
        Leased::attach(data, self.own);
    }
}
