//! Granting read delegations, and taking them back.

use std::sync::Arc;

use bytes::Bytes;
use weft_fs::Handle;

use super::clients::{Client, Inner};
use super::compound::Compound;
use super::fault::{Outcome, require};
use super::limits::{DELEGATIONS_MAX, RECENT_OPENS};
use super::state::{DELEGATE, Kind, State};
use super::tie::Tie;
use crate::reach::steps;
use crate::wire::nfs4::attribute::Ace;
use crate::wire::nfs4::{self as wire, Delegation, NoDelegation, Stateid, Status};

fn granted(stateid: Stateid, is_recalled: bool) -> Delegation {
    // With no rights, so that the client asks before each user's first open.
    let permissions = Ace { kind: 0, flags: 0, mask: 0, who: Bytes::new() };
    Delegation::Read(wire::ReadDelegation { stateid, is_recalled, permissions })
}

impl Compound<'_> {
    /// For the current file, which has just been opened.
    pub async fn delegate(&mut self, client: &Client, tie: &Arc<Tie>, is_wanted: bool, wish: u32) -> Delegation {
        let why = match wish {
            wire::WANT_NO_DELEGATION => return Delegation::Refused(NoDelegation::NotWanted),
            wire::WANT_CANCEL => return Delegation::Refused(NoDelegation::Cancelled),
            wire::WANT_WRITE_DELEGATION => return Delegation::Refused(NoDelegation::NotForWriting),
            0 => Delegation::None,
            _ => Delegation::Refused(NoDelegation::Contention(false)),
        };
        let (Ok(file), Some(attributes)) = (self.handle(), self.attributes) else { return why };
        let is_due = {
            let mut inner = client.inner.lock();
            let is_repeat = inner.note_open(file);
            is_wanted && (is_repeat || wish != 0) && inner.states.delegations < DELEGATIONS_MAX && inner.is_reachable()
        };
        if is_due && let Ok(Some(stateid)) = Box::pin(self.obtain(client, tie, file, Some(attributes.change))).await {
            return granted(stateid, false);
        }
        why
    }

    /// Linux takes locks by itself under a delegation, and goes on believing in them unless a reclaim gives the
    /// delegation back or fails. It is recalled at once, which makes the client send them.
    pub async fn reclaim_delegation(&self, client: &Client, tie: &Arc<Tie>, file: Handle) -> Outcome<Delegation> {
        let known = {
            let states = &client.inner.lock().states;
            let stateid = |serial| Stateid { seqid: states.by_serial[&serial].seqid, client: client.id(), serial };
            states.of(file, DELEGATE).map(stateid)
        };
        let stateid = if known.is_some() { known } else { self.obtain(client, tie, file, None).await? };
        Ok(granted(stateid.ok_or(Status::ReclaimBad)?, true))
    }

    /// The state comes first, so that only one request at a time asks the owner.
    async fn obtain(
        &self,
        client: &Client,
        tie: &Arc<Tie>,
        file: Handle,
        change: Option<u64>,
    ) -> Outcome<Option<Stateid>> {
        let serial = {
            let inner = &mut *client.inner.lock();
            require(inner.states.of(file, DELEGATE).is_none(), Status::Delay)?;
            let room = inner.states.room(&self.nfs.clients)?;
            if inner.states.delegations == 0 {
                inner.ties.values().for_each(|tie| tie.wake.notify_one());
            }
            inner.states.add(
                (file, DELEGATE),
                Kind::Delegation { recalled: None, has_agreed: false },
                tie.clone(),
                room,
            )
        };
        let mut reservation = Reservation(client, Some(serial));
        if !self.ask(file, &steps::Delegate { holder: client.holder, change }).await? {
            return Ok(None);
        }
        let stateid = client.inner.lock().states.advance(client, serial)?;
        reservation.1 = None;
        Ok(Some(stateid))
    }

    pub async fn return_delegation(&mut self, stateid: Stateid) -> Outcome {
        let (file, (client, stateid)) = (self.handle()?, self.resolve(stateid)?);
        let tie = match client.inner.lock().states.check(&client, stateid, Some(file))? {
            State { kind: Kind::Delegation { .. }, tie, .. } => tie.clone(),
            _ => return Err(Status::BadStateid.into()),
        };
        let returned = self.nfs.tell(&tie, file.inode, &steps::ReturnDelegation { holder: client.holder }).await;
        self.unless_expired(&client, returned)?;
        client.inner.lock().states.remove(stateid.serial);
        Ok(())
    }
}

/// A delegation's state while the owner is asked. If the owner has granted it unheard, a recall finds no state and
/// returns it.
struct Reservation<'a>(&'a Client, Option<u32>);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.1.map(|serial| self.0.inner.lock().states.remove(serial));
    }
}

impl Inner {
    /// Whether the client has opened that file lately.
    fn note_open(&mut self, file: Handle) -> bool {
        self.states.recent.resize(RECENT_OPENS, 0);
        let mark = (file.inode ^ file.share) as u32;
        std::mem::replace(&mut self.states.recent[file.inode as usize % RECENT_OPENS], mark) == mark
    }
}
