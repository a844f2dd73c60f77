//! Byte-range locks. The ranges are known only to the share's owner.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use weft_fs::{self as fs, Conflict, Error, Handle, Range, Sharing};

use super::clients::Client;
use super::compound::Compound;
use super::fault::{Fault, Outcome, require};
use super::limits::LOCK_PATIENCE;
use super::sequenced::lock_owner;
use super::state::{Kind, State, States};
use crate::reach::steps;
use crate::wire::Opaque;
use crate::wire::nfs4::{self as wire, Denied, LockKind, Locker, NewLocker, Owner, Stateid, Status};

/// A length of all ones reaches to the end of the file, however it grows.
fn range(offset: u64, bytes: u64) -> Outcome<Range> {
    let last =
        if bytes == u64::MAX { Some(u64::MAX) } else { offset.checked_add(bytes).and_then(|end| end.checked_sub(1)) };
    Ok(Range { first: offset, last: last.filter(|_| bytes > 0).ok_or(Status::Inval)? })
}

fn described(kind: LockKind, range: Range, owner: u64, label: &[u8]) -> fs::Lock {
    let is_exclusive = matches!(kind, LockKind::Write | LockKind::WriteWaiting);
    fs::Lock { owner, range, is_exclusive, label: label.into(), process: 0 }
}

impl States {
    /// Of an open's lock states, those that may have locks.
    pub fn lock_owners(&self, open: u32) -> Vec<u64> {
        let Some(State { kind: Kind::Open { locks, .. }, .. }) = self.by_serial.get(&open) else { return Vec::new() };
        let states = locks.iter().filter_map(|serial| self.by_serial.get(serial));
        states.filter(|state| state.may_have_locks()).map(|state| state.owner).collect()
    }

    /// Gives what it was.
    fn set_may_have_locks(&mut self, serial: u32, may: bool) -> Outcome<bool> {
        let Kind::Lock { may_have_locks, .. } = &mut self.get(serial)?.kind else {
            return Err(Status::BadStateid.into());
        };
        Ok(std::mem::replace(may_have_locks, may))
    }
}

impl State {
    fn may_have_locks(&self) -> bool {
        matches!(self.kind, Kind::Lock { may_have_locks: true, .. })
    }
}

impl Compound<'_> {
    fn denied(&mut self, Conflict { holder, lock }: Conflict) -> Fault {
        let Range { first, last } = lock.range;
        self.out.add(&Denied {
            offset: first,
            bytes: if last == u64::MAX { u64::MAX } else { last - first + 1 },
            kind: if lock.is_exclusive { LockKind::Write } else { LockKind::Read },
            owner: Owner { client: holder.term, name: Opaque(Bytes::copy_from_slice(&lock.label)) },
        });
        Fault::Explained(Status::Denied)
    }

    fn known_locker(&self, file: Handle, stateid: Stateid) -> Outcome<(Arc<Client>, u32)> {
        let (client, stateid) = self.resolve(stateid)?;
        let is_lock = matches!(client.inner.lock().states.check(&client, stateid, Some(file))?.kind, Kind::Lock { .. });
        require(is_lock, Status::BadStateid)?;
        Ok((client, stateid.serial))
    }

    fn new_locker(&self, file: Handle, new: &NewLocker) -> Outcome<(Arc<Client>, u32)> {
        self.client(new.owner.client)?;
        let (client, open, tie) = self.opened(new.open, |state| state.tie.clone())?;
        let owner = lock_owner(&new.owner);
        if self.minor == 0 {
            require(new.owner.client == client.id(), Status::BadStateid)?;
            self.meet_owner(&client, owner, true)?;
        }
        let mut inner = client.inner.lock();
        let states = &mut inner.states;
        let serial = match states.of(file, owner) {
            Some(serial) => serial,
            None => {
                let kind = Kind::Lock {
                    open,
                    may_have_locks: false,
                    label: new.owner.name.0.iter().take(fs::LOCK_LABEL_BYTES_MAX).copied().collect(),
                };
                let serial = states.add((file, owner), kind, tie, states.room(&self.nfs.clients)?);
                if let Kind::Open { locks, .. } = &mut states.get(open)?.kind {
                    locks.push(serial);
                }
                serial
            }
        };
        drop(inner);
        Ok((client, serial))
    }

    pub async fn lock(&mut self, request: &wire::Lock) -> Outcome {
        let (file, range) = (self.handle()?, range(request.offset, request.bytes)?);
        let (client, serial) = match &request.locker {
            Locker::Known(known) => self.known_locker(file, known.stateid)?,
            Locker::New(new) => self.new_locker(file, new)?,
        };
        let taken = self.take_lock(&client, serial, request, range).await;
        let states = &mut client.inner.lock().states;
        if taken.is_ok() {
            self.give(states.advance(&client, serial)?);
        } else if states.get(serial).is_ok_and(|state| state.seqid == 0 && !state.may_have_locks()) {
            states.remove(serial);
        }
        taken
    }

    async fn take_lock(&mut self, client: &Arc<Client>, serial: u32, request: &wire::Lock, range: Range) -> Outcome {
        self.require_in_turn(client, request.is_reclaim)?;
        let (lock, had_locks) = {
            let states = &mut client.inner.lock().states;
            let State { kind: Kind::Lock { open, label, .. }, owner, .. } = states.get(serial)? else {
                return Err(Status::BadStateid.into());
            };
            let (open, lock) = (*open, described(request.kind, range, *owner, label));
            let needed = if lock.is_exclusive { Sharing::WRITE } else { Sharing::READ };
            require(states.get(open)?.sharing().access & needed != 0, Status::OpenMode)?;
            // It stays so if the answer never comes.
            (lock, states.set_may_have_locks(serial, true)?)
        };
        let (nfs, waits) = (self.nfs, matches!(request.kind, LockKind::ReadWaiting | LockKind::WriteWaiting));
        let (patience, _permit) = if waits { nfs.reach.patience(LOCK_PATIENCE) } else { (Duration::ZERO, None) };
        let step = steps::Lock { holder: client.holder, lock, patience };
        let outcome = self.change(self.handle()?, &step, Bytes::new()).await;
        if !matches!(outcome, Ok(None) | Err(Error::Unavailable(_))) {
            client.inner.lock().states.set_may_have_locks(serial, had_locks)?;
        }
        match self.unless_expired(client, outcome)? {
            None => Ok(()),
            Some(_) if request.is_reclaim => Err(Status::ReclaimConflict.into()),
            Some(conflict) => Err(self.denied(conflict)),
        }
    }

    pub async fn test_lock(&mut self, test: &wire::TestLock) -> Outcome {
        let (file, client) = (self.shared(Status::IsDir)?, self.client(test.owner.client)?);
        let lock = described(test.kind, range(test.offset, test.bytes)?, lock_owner(&test.owner), &[]);
        let tested = self.ask(file, &steps::TestLock { holder: client.holder, lock }).await;
        self.of_a_file(file, tested).await?.map_or(Ok(()), |conflict| Err(self.denied(conflict)))
    }

    pub async fn unlock(&mut self, unlock: &wire::Unlock) -> Outcome {
        let (file, range) = (self.handle()?, range(unlock.offset, unlock.bytes)?);
        let (client, serial) = self.known_locker(file, unlock.stateid)?;
        let (owner, tie) = client.inner.lock().states.get(serial).map(|state| (state.owner, state.tie.clone()))?;
        let unlocked = self.nfs.tell(&tie, file.inode, &steps::Unlock { holder: client.holder, owner, range }).await;
        let are_left = self.unless_expired(&client, unlocked)?;
        let states = &mut client.inner.lock().states;
        states.set_may_have_locks(serial, are_left)?;
        self.give(states.advance(&client, serial)?);
        Ok(())
    }

    pub fn release_lock_owner(&mut self, owner: &Owner) -> Outcome {
        let (client, hash) = (self.client(owner.client)?, lock_owner(owner));
        let states = &mut client.inner.lock().states;
        // Linux sends this after the CLOSE, which has left nothing to look for.
        if states.owners.has_states(hash) {
            let owned: Vec<_> = states.by_serial.iter().filter(|(_, state)| state.owner == hash).collect();
            require(!owned.iter().any(|(_, state)| state.may_have_locks()), Status::LocksHeld)?;
            let serials: Vec<_> = owned.into_iter().map(|(&serial, _)| serial).collect();
            serials.into_iter().for_each(|serial| drop(states.remove(serial)));
        }
        states.owners.remove(hash);
        Ok(())
    }
}
