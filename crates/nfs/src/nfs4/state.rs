//! What a client's stateids stand for, and the check of one that it presents.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;
use weft_fs::{Error, Handle, Sharing};

use super::clients::{Client, Clients, Room};
use super::compound::{Compound, Position};
use super::fault::{Outcome, require};
use super::limits::{STATE_BYTES, STATES_MAX};
use super::sequenced::Owners;
use super::tie::Tie;
use crate::reach::steps;
use crate::wire::Array;
use crate::wire::nfs4::{Stateid, Status};

/// Stands in for the owner of a delegation.
pub const DELEGATE: u64 = 0;

pub struct State {
    /// 0 until the client has been told of it.
    pub seqid: u32,
    pub file: Handle,
    /// A hash of the open owner's or lock owner's name.
    pub owner: u64,
    pub kind: Kind,
    pub tie: Arc<Tie>,
    _room: Room,
}

pub enum Kind {
    /// Each OPEN that added a right is an open of its own at the share's owner.
    Open {
        tickets: SmallVec<[(u64, Sharing); 1]>,
        locks: Vec<u32>,
    },
    Lock {
        open: u32,
        may_have_locks: bool,
        label: Box<[u8]>,
    },
    /// The time is after the client's birth.
    Delegation {
        recalled: Option<Duration>,
        has_agreed: bool,
    },
    Revoked {
        at: Duration,
    },
}

#[derive(Default)]
pub struct States {
    pub by_serial: HashMap<u32, State>,
    /// By [`key`].
    by_file: HashMap<(Handle, u64), u32>,
    last_serial: u32,
    pub delegations: usize,
    pub revoked: usize,
    /// These two only in 4.0.
    pub owners: Owners,
    pub has_untold_revocation: bool,
    /// Parts of the inode numbers that it has opened for reading, each in the place that the rest picks.
    pub recent: Vec<u32>,
}

impl State {
    pub fn sharing(&self) -> Sharing {
        let Kind::Open { tickets, .. } = &self.kind else { return Sharing::default() };
        tickets.iter().fold(Sharing::default(), |all, (_, sharing)| all.with(*sharing))
    }
}

impl States {
    pub fn is_empty(&self) -> bool {
        self.by_serial.is_empty()
    }

    pub fn of(&self, file: Handle, owner: u64) -> Option<u32> {
        self.by_file.get(&key(file, owner)).copied()
    }

    pub fn get(&mut self, serial: u32) -> Outcome<&mut State> {
        Ok(self.by_serial.get_mut(&serial).ok_or(Status::BadStateid)?)
    }

    /// For one more.
    pub fn room(&self, clients: &Clients) -> Outcome<Room> {
        require(self.by_serial.len() < STATES_MAX, Status::Resource)?;
        clients.room(STATE_BYTES)
    }

    pub fn add(&mut self, (file, owner): (Handle, u64), kind: Kind, tie: Arc<Tie>, _room: Room) -> u32 {
        self.last_serial = self.last_serial.wrapping_add(1);
        while self.by_serial.contains_key(&self.last_serial) {
            self.last_serial = self.last_serial.wrapping_add(1);
        }
        self.delegations += usize::from(matches!(kind, Kind::Delegation { .. }));
        self.owners.count(owner, 1);
        self.by_file.insert(key(file, owner), self.last_serial);
        self.by_serial.insert(self.last_serial, State { seqid: 0, file, owner, kind, tie, _room });
        self.last_serial
    }

    /// An open takes its lock states along.
    pub fn remove(&mut self, serial: u32) -> Option<State> {
        let state = self.by_serial.remove(&serial)?;
        match &state.kind {
            Kind::Open { locks, .. } => locks.iter().for_each(|&lock| drop(self.remove(lock))),
            Kind::Lock { open, .. } => {
                if let Some(State { kind: Kind::Open { locks, .. }, .. }) = self.by_serial.get_mut(open) {
                    locks.retain(|&lock| lock != serial);
                }
            }
            Kind::Delegation { .. } => self.delegations -= 1,
            Kind::Revoked { .. } => {
                self.revoked -= 1;
                return Some(state);
            }
        }
        self.owners.count(state.owner, -1);
        self.by_file.remove(&key(state.file, state.owner));
        Some(state)
    }

    /// With sessions the state stays until the client has taken note. In 4.0 its next RENEW makes it return them all.
    pub fn revoke(&mut self, client: &Client, serial: u32) {
        let Some(state) = self.remove(serial).filter(|state| state.seqid > 0) else { return };
        if client.who.has_sessions {
            self.by_serial.insert(serial, State { kind: Kind::Revoked { at: client.born.elapsed() }, ..state });
            self.revoked += 1;
        } else {
            self.has_untold_revocation = true;
        }
    }

    /// A client cannot free a delegation that it never heard of.
    pub fn forget_revoked(&mut self, before: Duration) {
        if self.revoked > 0 {
            let old = self.by_serial.extract_if(|_, state| matches!(state.kind, Kind::Revoked { at } if at < before));
            self.revoked -= old.count();
        }
    }

    /// Notes a change, and gives the stateid for it.
    pub fn advance(&mut self, client: &Client, serial: u32) -> Outcome<Stateid> {
        let state = self.get(serial)?;
        state.seqid = state.seqid.wrapping_add(1).max(1);
        Ok(Stateid { seqid: state.seqid, client: client.id(), serial })
    }

    /// With sessions, a seqid of 0 stands for the newest.
    pub fn check(&mut self, client: &Client, stateid: Stateid, file: Option<Handle>) -> Outcome<&mut State> {
        let state = self.get(stateid.serial)?;
        require(stateid.client == client.id() && file.is_none_or(|file| file == state.file), Status::BadStateid)?;
        let age = state.seqid.wrapping_sub(stateid.seqid) as i32;
        if stateid.seqid != 0 || !client.who.has_sessions {
            require(age >= 0, Status::BadStateid)?;
            require(age == 0, Status::OldStateid)?;
        }
        require(!matches!(state.kind, Kind::Revoked { .. }), Status::DelegationRevoked)?;
        Ok(state)
    }

    /// Gives the tie that it rests on.
    fn permit(&mut self, client: &Client, stateid: Stateid, file: Handle, access: u8) -> Outcome<&Arc<Tie>> {
        let state = self.check(client, stateid, Some(file))?;
        let serial = if let Kind::Lock { open, .. } = state.kind { open } else { stateid.serial };
        let state = self.by_serial.get(&serial).ok_or(Status::BadStateid)?;
        require(self.owners.is_confirmed(state.owner), Status::BadStateid)?;
        // A client reads through an open for writing, to fill the pages that it changes.
        require(access == Sharing::READ || state.sharing().access & access != 0, Status::OpenMode)?;
        Ok(&state.tie)
    }
}

impl Compound<'_> {
    /// The stateid that is meant, and its client.
    pub fn resolve(&self, stateid: Stateid) -> Outcome<(Arc<Client>, Stateid)> {
        self.resolve_at(self.current, stateid)
    }

    fn resolve_at(&self, position: Option<Position>, mut stateid: Stateid) -> Outcome<(Arc<Client>, Stateid)> {
        if self.minor > 0 && stateid == Stateid::CURRENT {
            stateid = position.ok_or(Status::BadStateid)?.stateid;
        }
        require(!matches!(stateid.client, 0 | u64::MAX), Status::BadStateid)?;
        match self.client(stateid.client) {
            Err(fault) if fault == Status::StaleClientId.into() => Err(Status::StaleStateid.into()),
            found => Ok((found?, stateid)),
        }
    }

    /// Checks that a stateid allows a read or a write of the file at `position`.
    pub async fn permit(&self, position: Position, stateid: Stateid, access: u8) -> Outcome {
        if stateid == Stateid::ANONYMOUS || stateid == Stateid::BYPASS {
            return match Box::pin(self.ask(position.handle, &steps::RequireUnreserved { access })).await {
                Err(Error::Reserved) => Err(Status::Locked.into()),
                checked => Ok(checked?),
            };
        }
        let (client, stateid) = self.resolve_at(Some(position), stateid)?;
        let doubted = {
            let mut inner = client.inner.lock();
            let tie = inner.states.permit(&client, stateid, position.handle, access)?;
            tie.is_in_doubt(&client).then(|| tie.clone())
        };
        match doubted {
            Some(tie) => self.nfs.require_lease(&client, &tie).await,
            None => Ok(()),
        }
    }

    pub fn test_stateids(&mut self, stateids: &[Stateid]) -> Outcome {
        let client = self.client(0)?;
        let states = &mut client.inner.lock().states;
        let test = |&stateid| states.check(&client, stateid, None).map(drop).map_err(|fault| fault.status());
        self.reply(&Array::<_, { usize::MAX }>(stateids.iter().map(test).collect()))
    }

    pub fn free_stateid(&mut self, stateid: Stateid) -> Outcome {
        let (client, stateid) = self.resolve(stateid)?;
        let states = &mut client.inner.lock().states;
        match states.check(&client, stateid, None) {
            Ok(State { kind: Kind::Lock { may_have_locks: false, .. }, .. }) => {}
            Ok(_) => return Err(Status::LocksHeld.into()),
            Err(fault) => require(fault == Status::DelegationRevoked.into(), fault.status())?,
        }
        states.remove(stateid.serial);
        Ok(())
    }
}

/// Without the top-level directory, which a recall does not name.
fn key(file: Handle, owner: u64) -> (Handle, u64) {
    (Handle { top: 0, ..file }, owner)
}
