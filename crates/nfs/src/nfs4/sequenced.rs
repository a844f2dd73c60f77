//! NFSv4.0 has no sessions. There each open owner and lock owner numbers its requests, and the last reply is kept.

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use weft_fs::Handle;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::clients::{Client, Room};
use super::compound::Compound;
use super::fault::{Fault, Outcome, require};
use super::limits::{STATE_BYTES, STATES_MAX};
use super::results::Mark;
use crate::wire::Sink;
use crate::wire::nfs4::{Locker, Operation, Owner, Stateid, Status};

/// After these a client sends the same number again.
const UNCOUNTED: [Status; 8] = [
    Status::StaleClientId,
    Status::StaleStateid,
    Status::BadStateid,
    Status::BadSeqid,
    Status::BadXdr,
    Status::Resource,
    Status::NoFileHandle,
    Status::Moved,
];

#[derive(Default)]
pub struct Owners {
    by_hash: HashMap<u64, Sequenced>,
    /// The stateid that each owner has closed last, so that a retry of the CLOSE finds the owner.
    closed: HashMap<u32, u64>,
}

struct Sequenced {
    /// `None` until its first request is answered.
    last: Option<Answered>,
    is_confirmed: bool,
    is_busy: bool,
    states: usize,
    /// After the client's birth.
    used: Duration,
    _room: Room,
}

struct Answered {
    seqid: u32,
    /// Its operation.
    number: Discriminant<Operation>,
    outcome: Result<(), Status>,
    results: Box<[u8]>,
    current: Option<Handle>,
    closed: Option<u32>,
}

/// An owner's one request at a time.
struct Busy(Arc<Client>, u64);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.inner.lock().states.owners.by_hash.entry(self.1).and_modify(|owner| owner.is_busy = false);
    }
}

pub fn open_owner(owner: &Owner) -> u64 {
    xxh3_64_with_seed(&owner.name.0, 1)
}

/// It is stored with locks.
pub fn lock_owner(owner: &Owner) -> u64 {
    xxh3_64_with_seed(&owner.name.0, 2)
}

impl Owners {
    pub fn count(&mut self, hash: u64, states: isize) {
        self.by_hash.entry(hash).and_modify(|owner| owner.states = owner.states.saturating_add_signed(states));
    }

    /// With sessions there are no owners here, and none needs confirming.
    pub fn is_confirmed(&self, hash: u64) -> bool {
        self.by_hash.get(&hash).is_none_or(|owner| owner.is_confirmed)
    }

    pub fn has_states(&self, hash: u64) -> bool {
        self.by_hash.get(&hash).is_some_and(|owner| owner.states > 0)
    }

    pub fn confirm(&mut self, hash: u64) {
        self.by_hash.entry(hash).and_modify(|owner| owner.is_confirmed = true);
    }

    pub fn remove(&mut self, hash: u64) {
        self.by_hash.remove(&hash).and_then(|owner| self.closed.remove(&owner.last?.closed?));
    }

    /// Forgets those that have had no state since before `since`.
    pub fn prune(&mut self, since: Duration) {
        let idle = self.by_hash.iter().filter(|(_, owner)| owner.states == 0 && !owner.is_busy && owner.used < since);
        idle.map(|(&hash, _)| hash).collect::<Vec<_>>().into_iter().for_each(|hash| self.remove(hash));
    }

    fn note(&mut self, hash: u64, answered: Answered) {
        let Some(owner) = self.by_hash.get_mut(&hash) else { return };
        self.closed.extend(answered.closed.map(|serial| (serial, hash)));
        owner.last.replace(answered).and_then(|earlier| self.closed.remove(&earlier.closed?));
    }
}

impl Compound<'_> {
    pub async fn perform_in_order(&mut self, operation: &Operation, status_at: Mark) -> Outcome {
        let (stateid, seqid) = match operation {
            Operation::Open(open) => {
                let client = self.client(open.owner.client)?;
                self.meet_owner(&client, open_owner(&open.owner), false)?;
                return Box::pin(self.in_order(client, open_owner(&open.owner), open.seqid, operation, status_at))
                    .await;
            }
            Operation::ConfirmOpen(confirm) => (confirm.stateid, confirm.seqid),
            Operation::Downgrade(downgrade) => (downgrade.stateid, downgrade.seqid),
            Operation::Close(close) => (close.stateid, close.seqid),
            Operation::Unlock(unlock) => (unlock.stateid, unlock.seqid),
            Operation::Lock(lock) => match &lock.locker {
                Locker::Known(known) => (known.stateid, known.seqid),
                Locker::New(new) => (new.open, new.open_seqid),
            },
            _ => return self.perform(operation).await,
        };
        self.handle()?;
        let (client, Stateid { serial, .. }) = self.resolve(stateid)?;
        let hash = {
            let states = &client.inner.lock().states;
            states.by_serial.get(&serial).map(|state| state.owner).or(states.owners.closed.get(&serial).copied())
        };
        Box::pin(self.in_order(client, hash.ok_or(Status::BadStateid)?, seqid, operation, status_at)).await
    }

    pub fn meet_owner(&self, client: &Client, hash: u64, is_confirmed: bool) -> Outcome {
        let owners = &mut client.inner.lock().states.owners.by_hash;
        if !owners.contains_key(&hash) {
            require(owners.len() < STATES_MAX, Status::Resource)?;
            let (_room, used) = (self.nfs.clients.room(STATE_BYTES)?, client.heard());
            owners.insert(hash, Sequenced { last: None, is_confirmed, is_busy: false, states: 0, used, _room });
        }
        Ok(())
    }

    async fn in_order(
        &mut self,
        client: Arc<Client>,
        hash: u64,
        seqid: u32,
        operation: &Operation,
        at: Mark,
    ) -> Outcome {
        {
            let mut inner = client.inner.lock();
            let owner = inner.states.owners.by_hash.get_mut(&hash).ok_or(Status::BadStateid)?;
            // After `DELAY` the client would count on, and this request has not been counted.
            if owner.is_busy {
                self.has_tried_a_change = true;
                return Err(Fault::Unavailable);
            }
            let starts_anew = !owner.is_confirmed && matches!(operation, Operation::Open(_));
            match &owner.last {
                Some(last) if last.seqid == seqid && last.number == discriminant(operation) => {
                    return self.repeat(last);
                }
                Some(last) if !starts_anew => require(seqid == last.seqid.wrapping_add(1), Status::BadSeqid)?,
                _ => {}
            }
            (owner.is_busy, owner.used) = (true, client.heard());
        }
        let busy = Busy(client, hash);
        let outcome = self.perform(operation).await;
        let status = outcome.map_err(Fault::status);
        let is_unanswered = outcome == Err(Fault::Unavailable) && self.has_tried_a_change;
        if !is_unanswered && !status.is_err_and(|status| UNCOUNTED.contains(&status)) {
            let has_results = matches!(outcome, Ok(()) | Err(Fault::Explained(_)));
            let results = if has_results { self.out.after(at).into() } else { Box::default() };
            let closed = if let Operation::Close(close) = operation { Some(close.stateid.serial) } else { None };
            let (current, number) = (self.handle().ok(), discriminant(operation));
            let answered = Answered { seqid, number, outcome: status, results, current, closed };
            let owners = &mut busy.0.inner.lock().states.owners;
            if let Operation::Lock(lock) = operation
                && let Locker::New(new) = &lock.locker
            {
                let first = Answered { seqid: new.seqid, results: answered.results.clone(), ..answered };
                owners.note(lock_owner(&new.owner), first);
            }
            owners.note(hash, answered);
        }
        outcome
    }

    fn repeat(&mut self, last: &Answered) -> Outcome {
        self.out.put(&last.results);
        last.current.into_iter().for_each(|current| self.go_to(current, None));
        last.outcome.map_err(Fault::Explained)
    }
}
