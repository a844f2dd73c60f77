//! One attempt to have a call answered by its share's owner.

use std::net::SocketAddr;

use bytes::Bytes;
use tokio::time::{Instant, timeout, timeout_at};
use weft_disk::SECTOR_BYTES;
use weft_transport::{Lane, Load, Message, Service};

use super::{Cluster, Session};
use crate::limits::{HOLD_POLL, LARGE_RECORD_BYTES};

use crate::wire::Xdr;
use crate::wire::forward::{Envelope, Forwarded, Generation};

static ZEROS: [u8; SECTOR_BYTES] = [0; SECTOR_BYTES];

/// A change that may still be on its way. Dropping it ends its generation, which others may have done already.
struct Unsettled<'a> {
    cluster: &'a Cluster,
    share: u64,
    counter: u64,
}

impl Drop for Unsettled<'_> {
    fn drop(&mut self) {
        let mut counters = self.cluster.counters.write();
        let counter = counters.entry(self.share).or_default();
        *counter = (self.counter + 1).max(*counter);
    }
}

impl Cluster {
    /// The shares for which this node has given up on a change.
    pub fn unsettled_shares(&self) -> Vec<u64> {
        self.counters.read().keys().copied().collect()
    }

    /// The owner's reply. `None` if there is no owner, it does not answer by `deadline`, or it is the owner no longer.
    pub async fn forward(
        &self,
        client: SocketAddr,
        record: &Bytes,
        is_change: bool,
        share: u64,
        (front, session): Session,
        deadline: Instant,
    ) -> Option<Message> {
        let (lane, load) = if is_change { (Lane::Changes, Load::Writes) } else { (Lane::Forwarded, Load::Reads) };
        let turn = self.turns.take(share, load, record.len(), self.started.elapsed());
        let _turn = timeout_at(deadline, turn).await.ok()?;
        let owner = self.routes.owner(share)?;
        let counter = self.counters.read().get(&share).copied().unwrap_or(0);
        let record_bytes = record.len() as u32;
        let (epoch, generation) = (self.routes.epoch(share), Generation { session, counter });
        let forwarded = Forwarded { client, front, share, epoch, generation, record_bytes };
        let unsettled = is_change.then(|| Unsettled { cluster: self, share, counter });
        let answer = self.call(owner, share, lane, pack(forwarded, record), deadline).await?;
        std::mem::forget(unsettled);
        (!answer.head.is_empty()).then_some(answer)
    }

    async fn call(
        &self,
        owner: SocketAddr,
        share: u64,
        lane: Lane,
        request: Message,
        deadline: Instant,
    ) -> Option<Message> {
        let mut call = self.network.call(owner, Service::Nfs, lane, request);
        loop {
            match timeout(HOLD_POLL, &mut call).await {
                Ok(answer) => return answer.inspect_err(|error| tracing::debug!(%owner, %error, "not forwarded")).ok(),
                Err(_) if self.routes.owner(share) == Some(owner) && Instant::now() < deadline => {}
                Err(_) => return None,
            }
        }
    }
}

fn pack(forwarded: Forwarded, record: &Bytes) -> Message {
    let envelope = Envelope::First(forwarded);
    let (inline, body) = if record.len() < LARGE_RECORD_BYTES {
        (&record[..], Vec::new())
    } else {
        (&[][..], vec![Bytes::from_static(&ZEROS[..record.len().wrapping_neg() % SECTOR_BYTES]), record.clone()])
    };
    let mut head = Vec::with_capacity(envelope.encoded_bytes() + inline.len());
    envelope.encode(&mut head);
    head.extend_from_slice(inline);
    Message { head: head.into(), body }
}
