//! Blocked requests. Each has a task that takes the lock as soon as it is free, and then tells the client.
//!
//! The lock is given back if the client refuses it, cancels, or is gone before it is told. After a grant that got no
//! answer it is kept, since the client may be using it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::time::timeout;
use weft_fs::{Error, Range};

use super::client::Client;
use super::{Claim, Desk, Nlm, hosts};
use crate::cluster::Cluster;
use crate::limits::{
    ADDRESS_WAITERS_MAX, CALLBACK_TIMEOUT, GRANT_ATTEMPTS_MAX, LOCK_PATIENCE, LOCK_POLL, SILENT_WAITER_LIFETIME,
    WAITERS_MAX,
};
use crate::reach::steps;
use crate::wire::Opaque;
use crate::wire::nlm::{Answer, Granted, GrantedMessage, Object, Region, Status, Test};

/// Dropping it ends its task.
pub struct Waiter {
    pub range: Range,
    is_exclusive: bool,
    /// The lock may have been taken for it.
    pub may_hold: bool,
    cookie: u64,
    locks: Arc<Nlm>,
    _alive: oneshot::Sender<()>,
}

pub struct Seat {
    address: IpAddr,
    /// Takes the client's answer to a grant by message.
    result: Option<oneshot::Sender<Status>>,
}

struct Task {
    locks: Arc<Nlm>,
    desk: Arc<Desk>,
    client: Client,
    claim: Claim,
    state: u32,
    cookie: u64,
    grant: Test,
    ended: oneshot::Receiver<()>,
}

/// The desk, and the place of the task's waiter there.
struct Turn(OwnedMutexGuard<Vec<Waiter>>, usize);

impl Waiter {
    pub(super) fn is_for(&self, Claim { lock, .. }: &Claim) -> bool {
        (self.range, self.is_exclusive) == (lock.range, lock.is_exclusive)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.locks.seats.lock().remove(&self.cookie);
    }
}

/// A slice would keep its connection's whole buffer.
pub fn detach(object: &Object) -> Object {
    Opaque(Bytes::copy_from_slice(&object.0))
}

impl Nlm {
    pub(super) fn block(
        self: &Arc<Self>,
        client: &Client,
        (desk, waiters): (&Arc<Desk>, &mut Vec<Waiter>),
        claim: Claim,
        region: &Region,
        state: u32,
    ) -> Result<Status, Error> {
        let (address, cookie) = (client.peer.ip(), rand::random::<u64>());
        {
            let mut seats = self.seats.lock();
            let own = seats.values().filter(|seat| seat.address == address).count();
            if seats.len() >= WAITERS_MAX || own >= ADDRESS_WAITERS_MAX {
                return Err(Error::TooManyHolds);
            }
            seats.insert(cookie, Seat { address, result: None });
        }
        let ((_alive, ended), range, is_exclusive) = (oneshot::channel(), claim.lock.range, claim.lock.is_exclusive);
        waiters.push(Waiter { range, is_exclusive, may_hold: false, cookie, locks: self.clone(), _alive });
        let [host, file, owner] = [&region.host, &region.file, &region.owner].map(detach);
        let region = Region { host, file, owner, ..*region };
        let grant = Test { cookie: Opaque(cookie.to_be_bytes().to_vec().into()), is_exclusive, region };
        let mut client = client.clone();
        client.session = client.session.or_else(|| self.reach.cluster.get()?.session());
        let task = Task { locks: self.clone(), desk: desk.clone(), client, claim, state, cookie, grant, ended };
        tokio::task::spawn_local(task.run());
        Ok(Status::Blocked)
    }

    pub(super) fn note_result(&self, client: &Client, Answer { cookie, status }: &Answer) {
        let mut seats = self.seats.lock();
        let seat = cookie.0[..].try_into().ok().and_then(|cookie| seats.get_mut(&u64::from_be_bytes(cookie)));
        if let Some(result) = seat.filter(|seat| seat.address == client.peer.ip()).and_then(|seat| seat.result.take()) {
            let _ = result.send(*status);
        }
    }
}

impl Task {
    async fn run(mut self) {
        if self.client.find_lock_manager().await.is_none() {
            // Linux asks again by itself.
            self.pause(SILENT_WAITER_LIFETIME).await;
        } else if let Some(turn) = self.take().await {
            self.offer(turn).await;
        }
        self.desk.lock().await.retain(|waiter| waiter.cookie != self.cookie);
    }

    /// `None` if the waiter has been removed.
    async fn turn(&self) -> Option<Turn> {
        let waiters = self.desk.clone().lock_owned().await;
        let index = waiters.iter().position(|waiter| waiter.cookie == self.cookie)?;
        Some(Turn(waiters, index))
    }

    /// `None` if the waiter is removed meanwhile.
    async fn pause(&mut self, time: Duration) -> Option<()> {
        timeout(time, &mut self.ended).await.is_err().then_some(())
    }

    /// Otherwise the client may have turned to another node, whose grant this one must not withdraw.
    fn is_in_charge(&self) -> bool {
        self.client.is_served_here() && self.locks.reach.cluster.get().and_then(Cluster::session) == self.client.session
    }

    /// Gives the turn in which the lock was taken.
    async fn take(&mut self) -> Option<Turn> {
        let locks = self.locks.clone();
        loop {
            let mut turn = self.turn().await.filter(|_| self.is_in_charge())?;
            let own_permit = locks.patient.try_acquire().ok();
            let (patience, permit) =
                own_permit.as_ref().map(|_| locks.reach.patience(LOCK_PATIENCE)).unwrap_or_default();
            let attempt = async {
                // It fails once the host has rebooted, whichever node has heard of that.
                let entry = hosts::entry(&self.client, &self.grant.region.host, self.claim.holder, self.state);
                let step = steps::Enter { resumes: true, ..entry };
                locks.reach.run(&self.client.visitor(), self.claim.file, &step).await?;
                locks.attempt(&self.client, &self.claim, patience).await
            };
            let outcome = attempt.await;
            turn.0[turn.1].may_hold = matches!(outcome, Ok(true) | Err(Error::Unavailable(_)));
            let has_waited = match outcome {
                Ok(true) => return Some(turn),
                Ok(false) | Err(Error::Delegated) => permit.is_some(),
                Err(Error::Unavailable(_) | Error::Busy) => false,
                Err(_) => return None,
            };
            drop((turn, permit, own_permit));
            if !has_waited {
                self.pause(LOCK_POLL).await?;
            }
        }
    }

    async fn offer(&mut self, mut turn: Turn) -> Option<()> {
        let Some(port) = self.client.find_lock_manager().await else { return self.withdraw(turn).await };
        for attempt in 0..GRANT_ATTEMPTS_MAX {
            match self.send_grant(port).await {
                // A client that took an earlier one, whose answer was lost, refuses the later ones too.
                Some(status) if status != Status::Granted && attempt == 0 => return self.withdraw(turn).await,
                Some(_) => {
                    drop(turn);
                    // Its CANCEL may have crossed the grant.
                    return self.pause(CALLBACK_TIMEOUT).await;
                }
                None => drop(turn),
            }
            self.pause(LOCK_POLL).await?;
            turn = self.turn().await?;
        }
        drop(turn);
        self.pause(SILENT_WAITER_LIFETIME).await
    }

    async fn send_grant(&self, port: u16) -> Option<Status> {
        let lock = self.grant.clone();
        if !self.client.sends_messages {
            return Some(self.client.call(port, &Granted { lock }).await?.status);
        }
        let (result, answered) = oneshot::channel();
        self.locks.seats.lock().get_mut(&self.cookie)?.result = Some(result);
        self.client.send(port, &GrantedMessage { lock }).await;
        timeout(CALLBACK_TIMEOUT, answered).await.ok()?.ok()
    }

    /// Keeps the turn until the share has answered. Each attempt waits for it.
    async fn withdraw(&self, Turn(mut waiters, index): Turn) -> Option<()> {
        while self.is_in_charge()
            && let Err(Error::Unavailable(_)) = self.locks.release(&self.client, &self.claim).await
        {}
        waiters.remove(index);
        None
    }
}
