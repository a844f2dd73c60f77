//! The node's lease, which is its right to answer reads without asking anybody.
//!
//! Another node takes a shard only in a transaction that finds the holder's `alive` key gone. The holder trusts its
//! lease for less than its lifetime, by its own clock, from when it sent the renewal. After a gap it trusts a new one
//! only once its mirror has passed that gap, and so has told it of every shard that was taken.

use std::net::SocketAddr;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_coordinator::{Lease, Revision, Transaction};

use crate::catalogue::{AliveRecord, NodeRecord, alive_key, node_key};
use crate::fabric::Shared;
use crate::joining::REMOVED;
use crate::limits::{LEASE_LIFETIME, LEASE_TRUSTED_PERCENT, RENEWAL_INTERVAL};
use crate::{Error, Fabric, NodeId, Peering};

#[derive(Default)]
pub(crate) struct Session {
    trusted_until_nanos: AtomicU64,
    current: Mutex<Option<Term>>,
    is_stopping: AtomicBool,
}

#[derive(Clone, Copy)]
struct Term {
    lease: Lease,
    lifetime: Duration,
    /// Of the `alive` key.
    revision: Revision,
    since: Duration,
    is_stopping: bool,
}

impl Session {
    pub fn distrust(&self) {
        self.trusted_until_nanos.store(0, Ordering::Release);
    }
}

impl Shared {
    pub fn has_lease(&self) -> bool {
        self.peering.is_none()
            || self.session.trusted_until_nanos.load(Ordering::Acquire) > self.world.monotonic().as_nanos() as u64
    }

    /// For how long the node has had its lease without a gap.
    pub fn session_age(&self) -> Duration {
        let since = self.session.current.lock().map(|term| term.since).filter(|_| self.has_lease());
        since.map_or(Duration::ZERO, |since| self.world.monotonic() - since)
    }
}

impl Fabric {
    /// Keeps the node's lease until the fabric is closed or dropped. It is meant for a thread of its own. `pulse` must
    /// return only when every thread that serves clients has made progress, so that a stuck node loses its shards.
    pub async fn keep_alive(this: Weak<Self>, pulse: impl AsyncFn()) {
        loop {
            pulse().await;
            let Some(fabric) = this.upgrade().filter(|fabric| fabric.shared.may_write()) else { return };
            let Some(peering) = &fabric.shared.peering else { return };
            let pause = fabric.shared.world.sleep(RENEWAL_INTERVAL);
            match fabric.renew(peering).await {
                Err(error @ Error::Refused(_)) => fabric.halt(&error),
                Err(error) => tracing::debug!(%error, "the lease was not renewed"),
                Ok(()) => {}
            }
            drop(fabric);
            pause.await;
        }
    }

    async fn renew(&self, peering: &Peering) -> Result<(), Error> {
        let Shared { world, mirror, session, node, .. } = &*self.shared;
        let (key, sent, mut term) = (alive_key(*node), world.monotonic(), *session.current.lock());
        let (record, revision) = mirror.get::<NodeRecord>(&node_key(*node)).unzip();
        match record.map(|record| record.address) {
            None => return Err(Error::Refused(REMOVED.into())),
            Some(Some(other)) if other != peering.address => {
                return Err(Error::Refused(format!("a copy of this node's data directory is in use at {other}")));
            }
            Some(_) => {}
        }
        if let Some(Term { lease, .. }) = term
            && !peering.leases.renew(lease).await?
        {
            tracing::warn!("this node's lease has ended, so others may have taken its shares");
            (*session.current.lock(), term) = (None, None);
        }
        let is_stopping = session.is_stopping.load(Ordering::Acquire);
        let is_listed =
            |term: &Term| mirror.revision_of(&key) == Some(term.revision) && term.is_stopping == is_stopping;
        let term = match term {
            Some(term) if is_listed(&term) => term,
            _ => {
                // A key that was left on another lease could end before this one.
                session.distrust();
                let (lease, lifetime) = match term {
                    Some(term) => (term.lease, term.lifetime),
                    None => peering.leases.grant(LEASE_LIFETIME).await?,
                };
                let build = || {
                    let put = Transaction { lease: Some(lease), ..Transaction::default() };
                    let put = put.expect(node_key(*node), revision).put(&key, AliveRecord { is_stopping }.encode());
                    mirror.expect(put, &key)
                };
                let mut listed = self.shared.commit(build()).await;
                if listed.is_err() {
                    self.shared.catch_up().await?;
                    listed = self.shared.commit(build()).await;
                }
                let since = term.map_or(sent, |term| term.since);
                *session.current.lock().insert(Term { lease, lifetime, revision: listed?, since, is_stopping })
            }
        };
        let until = sent + term.lifetime * LEASE_TRUSTED_PERCENT / 100;
        let was_trusted = self.shared.has_lease();
        session.trusted_until_nanos.store(until.as_nanos() as u64, Ordering::Release);
        if !was_trusted {
            mirror.changed.notify_waiters();
        }
        Ok(())
    }

    /// From now on [`Fabric::tasks`] gives this node's shards to others, and they give it none.
    pub fn begin_stopping(&self) {
        self.shared.session.is_stopping.store(true, Ordering::Release);
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.shared.session.is_stopping.load(Ordering::Acquire)
    }

    pub(crate) async fn end_session(&self) {
        let term = self.shared.session.current.lock().take();
        self.shared.session.distrust();
        if let (Some(term), Some(peering)) = (term, &self.shared.peering) {
            // Otherwise it ends by itself.
            let _ = peering.leases.revoke(term.lease).await;
        }
    }

    pub fn has_lease(&self) -> bool {
        self.shared.has_lease()
    }

    /// A number that grows each time that the node rejoins. `None` while it is down.
    pub fn session_of(&self, node: NodeId) -> Option<u64> {
        self.shared.mirror.revision_of(&alive_key(node))
    }

    /// Where a node that is up takes calls.
    pub fn address_of(&self, node: NodeId) -> Option<SocketAddr> {
        self.shared.pool.look(|facts| facts.nodes.get(&node).filter(|it| it.down_since.is_none())?.record.address)
    }
}
