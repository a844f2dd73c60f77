//! Leases. A renewal counts only if a majority still followed the leader that made it.
//!
//! etcd renews in the leader's memory alone, and a deposed leader goes on doing so until it notices. So a linearizable
//! read goes with each renewal. If both show one term, any later leader was elected after the call began, and a new
//! leader starts every lease's lifetime anew.
//!
//! No client can keep a lease from being revoked. Before 3.4.31 and 3.5.13, a leader that wakes from a freeze may
//! revoke leases that its successor has renewed.

use std::time::Duration;

use futures_util::future::try_join;
use weft_coordinator::{Error, Lease};

use crate::member::{Failure, Member};
use crate::members::{CALL_PATIENCE, Members};
use crate::wire::{LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest};

/// Half of the shortest lifetime that etcd grants by default.
const RENEW_PATIENCE: Duration = Duration::from_secs(1);

pub struct Lessor {
    members: Members,
}

impl Lessor {
    pub fn new(members: Members) -> Self {
        Self { members }
    }

    /// A repeated attempt may leave a lease that nobody knows, which has no keys and soon ends.
    pub async fn grant(&self, lifetime: Duration) -> Result<(Lease, Duration), Failure> {
        let ttl = lifetime.as_secs_f64().ceil() as u64;
        let grant = self.members.race(CALL_PATIENCE, |member| async move {
            member.probe(0).await?;
            member.call(LeaseGrantRequest { ttl }).await
        });
        let granted = grant.await?;
        Ok((Lease(granted.id), Duration::from_secs(granted.ttl.max(0).cast_unsigned())))
    }

    pub async fn renew(&self, lease: Lease) -> Result<bool, Failure> {
        self.members.race(RENEW_PATIENCE, |member| renew_at(member, lease)).await
    }

    pub async fn revoke(&self, Lease(id): Lease) -> Result<(), Failure> {
        let revoke = self.members.race(CALL_PATIENCE, |member| async move {
            member.probe(0).await?;
            member.call(LeaseRevokeRequest { id }).await
        });
        match revoke.await {
            Err(Failure::Final(Error::Conflict)) => Ok(()),
            outcome => outcome,
        }
    }
}

async fn renew_at(member: &Member, Lease(id): Lease) -> Result<bool, Failure> {
    let (renewal, confirmation) = try_join(member.call(LeaseKeepAliveRequest { id }), member.probe(0)).await?;
    if renewal.header.raft_term != confirmation.raft_term {
        return Err(Failure::Passing("the leader changed".into()));
    }
    Ok(renewal.ttl > 0)
}
