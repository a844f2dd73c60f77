//! Opening and closing files.

use std::sync::Arc;

use bytes::Bytes;
use weft_fs::{self as fs, CreateMode, Error, Handle, NewAttributes, Sharing};

use super::clients::Client;
use super::compound::Compound;
use super::fault::{Outcome, require};

use super::names::{change_info, component};
use super::sequenced::open_owner;
use super::state::{DELEGATE, Kind, State};
use super::tie::Owed;
use crate::reach::{Visitor, steps};
use crate::wire::nfs4::attribute::SIZE;
use crate::wire::nfs4::{self as wire, Bitmap, Claim, CreateHow, Stateid, Status};

/// What a client of 4.1 may add to the access that it asks for.
const WISHES: u32 = wire::WANT_MASK | 0x3_0000;

impl Compound<'_> {
    fn sharing(&self, access: u32, deny: u32) -> Outcome<Sharing> {
        let access = if self.minor > 0 { access & !WISHES } else { access };
        require(matches!((access, deny), (1..=3, 0..=3)), Status::Inval)?;
        Ok(Sharing { access: access as u8, deny: deny as u8 })
    }

    /// For an OPEN or a LOCK. Only the client's own reclaims hold up its other requests.
    pub fn require_in_turn(&self, client: &Arc<Client>, is_reclaim: bool) -> Outcome {
        if is_reclaim {
            require(!client.is_past_reclaiming(), Status::NoGrace)?;
            client.inner.lock().reclaimed = client.born.elapsed();
            return Ok(());
        }
        if self.minor == 0 {
            self.nfs.end_reclaim(client);
        }
        require(client.inner.lock().has_reclaimed, Status::Grace)
    }

    /// For a step about what the client holds.
    pub fn unless_expired<T>(&self, client: &Client, outcome: Result<T, Error>) -> Outcome<T> {
        if let Err(Error::Expired) = outcome {
            self.nfs.clients.forget(client);
        }
        Ok(outcome?)
    }

    fn creation(&self, how: &CreateHow) -> Outcome<((CreateMode, NewAttributes), Bitmap)> {
        let none = wire::Attributes::default();
        let (mode, attributes) = match how {
            CreateHow::Unchecked(attributes) => (CreateMode::Unchecked, attributes),
            CreateHow::Guarded(attributes) => (CreateMode::Guarded, attributes),
            CreateHow::Exclusive(verifier) => (CreateMode::Exclusive(*verifier), &none),
            CreateHow::ExclusiveWith(_) if self.minor == 0 => return Err(Status::BadXdr.into()),
            CreateHow::ExclusiveWith((verifier, attributes)) => (CreateMode::Exclusive(*verifier), attributes),
        };
        Ok(((mode, self.new_attributes(attributes)?), attributes.present))
    }

    /// The name to open, unless it is the current file.
    fn claimed(&self, client: &Client, claim: &Claim) -> Outcome<Option<Bytes>> {
        let (name, delegation) = match claim {
            Claim::Handle | Claim::DelegatedHandle(_) if self.minor == 0 => return Err(Status::BadXdr.into()),
            Claim::Name(name) => (Some(name), None),
            Claim::Previous(_) | Claim::Handle => (None, None),
            Claim::DelegatedName((stateid, name)) => (Some(name), Some(stateid)),
            Claim::DelegatedHandle(stateid) => (None, Some(stateid)),
            Claim::PreviouslyDelegatedName(_) | Claim::PreviouslyDelegatedHandle => return Err(Status::NotSupp.into()),
        };
        if let Some(&stateid) = delegation {
            let is_delegation = client.inner.lock().states.check(client, stateid, None)?.owner == DELEGATE;
            require(is_delegation, Status::BadStateid)?;
        }
        name.map(component).transpose()
    }

    pub async fn open(&mut self, open: &wire::Open) -> Outcome {
        let (client, sharing) = (self.client(open.owner.client)?, self.sharing(open.access, open.deny)?);
        let at = self.shared(if open.create.is_some() { Status::RoFs } else { Status::IsDir })?;
        let (name, is_reclaim) = (self.claimed(&client, &open.claim)?, matches!(open.claim, Claim::Previous(_)));
        self.require_in_turn(&client, is_reclaim)?;
        require(open.create.is_none() || is_reclaim || matches!(open.claim, Claim::Name(_)), Status::Inval)?;
        let how = open.create.as_ref().filter(|_| !is_reclaim);
        let (create, asked) = how.map(|how| self.creation(how)).transpose()?.unzip();
        let empties = create.as_ref().is_some_and(|(_, new)| new.size_bytes == Some(0));
        let room = client.inner.lock().states.room(&self.nfs.clients)?;
        let tie = self.nfs.tie(&Visitor::of(self.exchange), &client, at, is_reclaim).await?;
        let reclaimed = match open.claim {
            Claim::Previous(1..) => Some(Box::pin(self.reclaim_delegation(&client, &tie, at)).await?),
            _ => None,
        };

        let (ticket, had) = (self.request(at).hash, !matches!(open.claim, Claim::Name(_) | Claim::Handle));
        let step = steps::Open { holder: client.holder, ticket, sharing, had, name, create };
        let opened = match self.change(at, &step, Bytes::new()).await {
            Err(Error::NotDirectory) => return Err(self.not_a_directory(at).await),
            Err(Error::Reserved) if is_reclaim => return Err(Status::ReclaimConflict.into()),
            opened => self.unless_expired(&client, opened)?,
        };
        match opened.attributes.kind {
            fs::Kind::File => {}
            fs::Kind::Directory => return Err(Status::IsDir.into()),
            kind if kind == fs::Kind::Symlink || self.minor == 0 => return Err(Status::Symlink.into()),
            _ => return Err(Status::WrongType.into()),
        }

        let (file, owner) = (Handle { inode: opened.attributes.inode, ..at }, open_owner(&open.owner));
        let mut surplus = Owed { tie: &tie, inode: file.inode, tickets: Vec::new() };
        let (stateid, is_confirmed) = {
            let states = &mut client.inner.lock().states;
            let empty = || Kind::Open { tickets: Default::default(), locks: Vec::new() };
            let serial =
                states.of(file, owner).unwrap_or_else(|| states.add((file, owner), empty(), tie.clone(), room));
            if let Kind::Open { tickets, .. } = &mut states.get(serial)?.kind {
                match tickets.iter().find(|(_, other)| *other == sharing) {
                    Some(&(other, _)) => surplus.tickets.extend((other != ticket).then_some(ticket)),
                    None => tickets.push((ticket, sharing)),
                }
            }
            if is_reclaim {
                states.owners.confirm(owner);
            }
            (states.advance(&client, serial)?, states.owners.is_confirmed(owner))
        };
        surplus.pay(self.nfs, &client).await;
        self.go_to(file, Some(opened.attributes));
        self.permissions = Some(opened.permissions);
        let is_wanted = is_confirmed && !had && sharing == Sharing { access: Sharing::READ, deny: 0 };
        let delegation = match reclaimed {
            Some(delegation) => delegation,
            None => self.delegate(&client, &tie, is_wanted, open.access & wire::WANT_MASK).await,
        };

        let set = if opened.is_new { asked.unwrap_or_default() } else { Bitmap(u128::from(empties) << SIZE) };
        let flags = wire::OPEN_POSIX_LOCKS | if is_confirmed { 0 } else { wire::OPEN_MUST_CONFIRM };
        self.give(stateid);
        self.reply(&((change_info(&opened.directory), flags), (set, delegation)))
    }

    pub fn confirm_open(&mut self, confirm: &wire::ConfirmOpen) -> Outcome {
        let (file, (client, stateid)) = (self.handle()?, self.resolve(confirm.stateid)?);
        let states = &mut client.inner.lock().states;
        let owner = states.check(&client, stateid, Some(file))?.owner;
        require(!states.owners.is_confirmed(owner), Status::BadStateid)?;
        states.owners.confirm(owner);
        self.give(states.advance(&client, stateid.serial)?);
        Ok(())
    }

    /// A confirmed open of the current file: its client, its serial, and what `read` makes of it.
    pub fn opened<T>(&self, stateid: Stateid, read: impl FnOnce(&State) -> T) -> Outcome<(Arc<Client>, u32, T)> {
        let (file, (client, stateid)) = (self.handle()?, self.resolve(stateid)?);
        let mut inner = client.inner.lock();
        let state = inner.states.check(&client, stateid, Some(file))?;
        let (is_open, owner, value) = (matches!(state.kind, Kind::Open { .. }), state.owner, read(state));
        require(is_open && inner.states.owners.is_confirmed(owner), Status::BadStateid)?;
        drop(inner);
        Ok((client, stateid.serial, value))
    }

    /// To what some of its OPENs have asked for together.
    pub async fn downgrade(&mut self, downgrade: &wire::Downgrade) -> Outcome {
        let (client, serial, tie) = self.opened(downgrade.stateid, |state| state.tie.clone())?;
        let (file, wanted) = (self.handle()?, self.sharing(downgrade.access, downgrade.deny)?);
        let mut surplus = Owed { tie: &tie, inode: file.inode, tickets: Vec::new() };
        let is_kept = |sharing: Sharing| sharing.with(wanted) == wanted;
        let stateid = {
            let states = &mut client.inner.lock().states;
            let Kind::Open { tickets, .. } = &mut states.get(serial)?.kind else {
                return Err(Status::BadStateid.into());
            };
            let kept = tickets.iter().map(|(_, sharing)| *sharing).filter(|&sharing| is_kept(sharing));
            require(kept.fold(Sharing::default(), Sharing::with) == wanted, Status::Inval)?;
            surplus.tickets.extend(tickets.iter().filter(|(_, sharing)| !is_kept(*sharing)).map(|(ticket, _)| ticket));
            tickets.retain(|(_, sharing)| is_kept(*sharing));
            states.advance(&client, serial)?
        };
        surplus.pay(self.nfs, &client).await;
        self.give(stateid);
        Ok(())
    }

    /// Locks that are left end too, and first: unlike a ticket, a lock owner may be used again.
    pub async fn close(&mut self, close: &wire::Close) -> Outcome {
        let (client, serial, tie) = self.opened(close.stateid, |state| state.tie.clone())?;
        self.nfs.require_lease(&client, &tie).await?;
        let (file, lock_owners) = (self.handle()?, client.inner.lock().states.lock_owners(serial));
        if !lock_owners.is_empty() {
            let unlock = steps::Close { holder: client.holder, tickets: Vec::new(), lock_owners };
            self.unless_expired(&client, self.nfs.tell(&tie, file.inode, &unlock).await)?;
        }
        let (_, stateid) = self.resolve(close.stateid)?;
        let (last, closed) = {
            let states = &mut client.inner.lock().states;
            // An OPEN may have come between.
            states.check(&client, stateid, None)?;
            (states.advance(&client, serial)?, states.remove(serial))
        };
        if let Some(State { kind: Kind::Open { tickets, .. }, .. }) = closed {
            let tickets = tickets.iter().map(|(ticket, _)| *ticket).collect();
            Owed { tie: &tie, inode: file.inode, tickets }.pay(self.nfs, &client).await;
        }
        self.give(if self.minor == 0 { last } else { Stateid::INVALID });
        Ok(())
    }
}
