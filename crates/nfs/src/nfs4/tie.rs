//! A client's standing with one share's owner, and the task that keeps it up.
//!
//! The task passes on the client's renewals, tells a new owner of its opens, and brings recalls back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use weft_fs::{Error, Handle, Identity, News, Open, ROOT};

use super::Nfs4;
use super::clients::{Client, Inner, Standing};

use super::fault::Outcome;
use super::limits::{ASSERTED_AT_ONCE, REFUSAL_PATIENCE, TICK};
use super::state::{DELEGATE, Kind, State};
use crate::reach::{Step, Visitor, steps};
use crate::wire::nfs4::{Stateid, Status};

/// A recall can overtake the reply that grants the delegation, so one that is refused is soon sent again.
const RECALL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Tie {
    root: Handle,
    /// The last time that the client was heard of which the owner knows, in milliseconds after the client's birth.
    confirmed_millis: AtomicU64,
    /// Inodes and tickets of opens that the client has closed, and the owner may still have.
    owed: Mutex<Vec<(u64, u64)>>,
    pub wake: Notify,
}

/// Opens that the owner must be told to end. Unless [`Owed::pay`] succeeds, the tie's task sees to it.
pub struct Owed<'a> {
    pub tie: &'a Tie,
    pub inode: u64,
    pub tickets: Vec<u64>,
}

impl Drop for Owed<'_> {
    fn drop(&mut self) {
        if !self.tickets.is_empty() {
            self.tie.owed.lock().extend(self.tickets.iter().map(|&ticket| (self.inode, ticket)));
        }
    }
}

impl Owed<'_> {
    pub async fn pay(mut self, nfs: &Nfs4, client: &Client) {
        let close = steps::Close { holder: client.holder, tickets: self.tickets.clone(), lock_owners: Vec::new() };
        if !self.tickets.is_empty() && nfs.tell(self.tie, self.inode, &close).await.is_ok() {
            self.tickets.clear();
        }
    }
}

impl Tie {
    /// Whether the owner may have let the client's lease end.
    pub fn is_in_doubt(&self, client: &Client) -> bool {
        client.born.elapsed() > Duration::from_millis(self.confirmed_millis.load(Relaxed)) + client.lease
    }
}

impl Nfs4 {
    /// One that `resumes` has lost nothing in that share since its last term.
    pub(super) async fn tie(
        self: &Arc<Self>,
        visitor: &Visitor<'_>,
        client: &Arc<Client>,
        file: Handle,
        resumes: bool,
    ) -> Outcome<Arc<Tie>> {
        if let Some(tie) = client.inner.lock().ties.get(&file.share) {
            return Ok(tie.clone());
        }
        let (root, heard) = (Handle { inode: ROOT, ..file }, client.heard());
        let who = Identity { address: client.who.peer.ip(), name: client.who.name.to_vec() };
        let enter = steps::Enter { holder: client.holder, who, tenure: client.tenure(), resumes };
        match Box::pin(self.reach.run(visitor, root, &enter)).await {
            // After `NO_GRACE` Linux would give up what it has in other shares too.
            Err(Error::Expired) => return Err(Status::ReclaimBad.into()),
            entered => entered?,
        }
        let mut inner = client.inner.lock();
        let start = || {
            let confirmed_millis = AtomicU64::new(heard.as_millis() as u64);
            let tie = Arc::new(Tie { root, confirmed_millis, owed: Mutex::default(), wake: Notify::new() });
            tokio::task::spawn_local(keep(Arc::downgrade(self), client.clone(), tie.clone()));
            tie
        };
        Ok(inner.ties.entry(file.share).or_insert_with(start).clone())
    }
}

async fn keep(nfs: Weak<Nfs4>, client: Arc<Client>, tie: Arc<Tie>) {
    let mut news = News::default();
    while let Some(nfs) = nfs.upgrade() {
        let (standing, has_delegations) = {
            let inner = client.inner.lock();
            (inner.standing, inner.states.delegations > 0)
        };
        if standing != Standing::Confirmed {
            return nfs.dismiss((standing == Standing::Dismissed).then_some(&client)).await;
        }
        // While it has delegations, it waits at the owner instead of here.
        let is_watching = |news: &News| has_delegations && news.recalls.is_empty() && news.is_settled;
        let (patience, permit) = nfs.reach.patience(if is_watching(&news) { TICK } else { Duration::ZERO });
        let renewed = timeout(2 * TICK, nfs.renew(&client, &tie, Some((news.serial, patience)))).await;
        let may_wait = matches!(renewed, Ok(Ok(_))) && permit.is_some();
        drop(permit);
        match renewed {
            Ok(Ok(latest)) => news = latest,
            Ok(Err(Error::Stale)) => return cut(&client, &tie),
            _ => news.recalls.clear(),
        }
        if tie.is_in_doubt(&client) && has_delegations {
            nfs.revoke_all(&client, &tie);
        }
        let _ = timeout(2 * TICK, nfs.follow(&client, &tie, &news)).await;
        drop(nfs);
        if !(may_wait && is_watching(&news)) {
            let _ = timeout(if news.recalls.is_empty() { TICK } else { RECALL_INTERVAL }, tie.wake.notified()).await;
        }
    }
}

/// The share is gone.
fn cut(client: &Client, tie: &Arc<Tie>) {
    let inner = &mut *client.inner.lock();
    inner.ties.remove(&tie.root.share);
    let serials: Vec<_> = tied(&inner.states.by_serial, tie).map(|(serial, _)| serial).collect();
    serials.into_iter().for_each(|serial| drop(inner.states.remove(serial)));
}

fn tied<'a>(states: &'a foldhash::HashMap<u32, State>, tie: &'a Tie) -> impl Iterator<Item = (u32, &'a State)> {
    states.iter().filter(|(_, state)| state.file.share == tie.root.share).map(|(&serial, state)| (serial, state))
}

fn opens(client: &Client, tie: &Tie) -> Vec<Open> {
    let mut opens = Vec::new();
    for (_, state) in tied(&client.inner.lock().states.by_serial, tie) {
        if let Kind::Open { tickets, .. } = &state.kind {
            opens.extend(tickets.iter().map(|&(ticket, sharing)| Open { inode: state.file.inode, ticket, sharing }));
        }
    }
    opens
}

impl Nfs4 {
    /// On the node's own behalf, so that a client which a share has stopped admitting can still let go.
    pub(super) async fn tell<S: Step>(&self, tie: &Tie, inode: u64, step: &S) -> Result<S::Output, Error> {
        self.reach.run(&Visitor::NODE, Handle { inode, ..tie.root }, step).await
    }

    /// A client that has lost its lease with one owner is forgotten, which makes it reclaim what is left.
    async fn renew(&self, client: &Client, tie: &Tie, wait: Option<(u64, Duration)>) -> Result<News, Error> {
        let (heard, (seen, patience)) = (client.heard(), wait.unwrap_or_default());
        let renew = steps::Renew { holder: client.holder, age: client.silence(), seen, patience };
        let news = self.tell(tie, ROOT, &renew).await;
        match news {
            Ok(_) => drop(tie.confirmed_millis.fetch_max(heard.as_millis() as u64, Relaxed)),
            Err(Error::Expired) => self.clients.forget(client),
            Err(_) => {}
        }
        news
    }

    /// Fails if the client has lost its lease with the owner, which is asked only if that may be.
    pub(super) async fn require_lease(&self, client: &Client, tie: &Tie) -> Outcome {
        if tie.is_in_doubt(client) {
            Box::pin(self.renew(client, tie, None)).await?;
        }
        Ok(())
    }

    /// What is not done now ends with the client's lease.
    pub(super) async fn dismiss(&self, client: Option<&Client>) {
        let Some(client) = client else { return };
        let (ties, dismiss) =
            (std::mem::take(&mut client.inner.lock().ties), steps::Dismiss { holder: client.holder, spare: None });
        let _ = timeout(TICK, join_all(ties.values().map(|tie| self.tell(tie, ROOT, &dismiss)))).await;
    }

    fn revoke_all(&self, client: &Client, tie: &Tie) {
        let states = &mut client.inner.lock().states;
        let delegations =
            tied(&states.by_serial, tie).filter(|(_, state)| matches!(state.kind, Kind::Delegation { .. }));
        let serials: Vec<_> = delegations.map(|(serial, _)| serial).collect();
        serials.into_iter().for_each(|serial| states.revoke(client, serial));
    }

    async fn follow(&self, client: &Client, tie: &Tie, news: &News) -> Result<(), Error> {
        join_all(news.recalls.iter().map(|&inode| self.recall(client, tie, inode))).await;
        if !news.is_settled && client.is_past_reclaiming() {
            self.settle(client, tie, news.epoch).await?;
        }
        let owed = std::mem::take(&mut *tie.owed.lock());
        let owed: Vec<_> = owed.into_iter().map(|(inode, ticket)| Owed { tie, inode, tickets: vec![ticket] }).collect();
        for owed in owed {
            owed.pay(self, client).await;
        }
        Ok(())
    }

    async fn settle(&self, client: &Client, tie: &Tie, epoch: u64) -> Result<(), Error> {
        let (holder, asserted) = (client.holder, opens(client, tie));
        for opens in asserted.chunks(ASSERTED_AT_ONCE) {
            self.tell(tie, ROOT, &steps::AssertOpens { holder, opens: opens.to_vec() }).await?;
        }
        // Their CLOSE may have overtaken the assertion.
        let left: foldhash::HashSet<_> = opens(client, tie).iter().map(|open| (open.inode, open.ticket)).collect();
        // Being forgotten closes nothing.
        if client.inner.lock().standing != Standing::Confirmed {
            return Err(Error::Expired);
        }
        tie.owed
            .lock()
            .extend(asserted.iter().map(|open| (open.inode, open.ticket)).filter(|open| !left.contains(open)));
        self.tell(tie, ROOT, &steps::Settle { holder, epoch }).await
    }

    /// A delegation that does not come back within a lease is revoked, a little before the owner would do that.
    async fn recall(&self, client: &Client, tie: &Tie, inode: u64) {
        let (file, now) = (Handle { inode, ..tie.root }, client.born.elapsed());
        let wanted = {
            // One that was forgotten meanwhile has no states here, but still believes in them.
            let Inner { states, standing: Standing::Confirmed, .. } = &mut *client.inner.lock() else { return };
            let found = states.of(file, DELEGATE).and_then(|serial| Some((serial, states.by_serial.get_mut(&serial)?)));
            match found {
                Some((serial, State { kind: Kind::Delegation { recalled, has_agreed }, seqid, file, .. })) => {
                    let since = *recalled.get_or_insert(now);
                    if now > since + client.lease {
                        states.revoke(client, serial);
                        None
                    } else if *has_agreed || *seqid == 0 {
                        return;
                    } else {
                        Some((Stateid { seqid: *seqid, client: client.id(), serial }, *file, since))
                    }
                }
                _ => None,
            }
        };
        let Some((stateid, file, since)) = wanted else {
            let _ = self.tell(tie, inode, &steps::ReturnDelegation { holder: client.holder }).await;
            return;
        };
        let answer = client.recall(stateid, file).await;
        let states = &mut client.inner.lock().states;
        match (answer, states.get(stateid.serial)) {
            (Some(Ok(())), Ok(State { kind: Kind::Delegation { has_agreed, .. }, .. })) => *has_agreed = true,
            // The reply that granted it never arrived.
            (Some(Err(Status::BadHandle | Status::BadStateid)), Ok(State { kind: Kind::Delegation { .. }, .. }))
                if now > since + REFUSAL_PATIENCE =>
            {
                states.revoke(client, stateid.serial);
            }
            _ => {}
        }
    }
}
