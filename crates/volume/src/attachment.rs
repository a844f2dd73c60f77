//! One client's hold on a volume. It gets each call to the owner, as often as that takes, and lets none land late.
//!
//! A client that has given up on a write sends it again on another connection, and then goes on to newer ones. So a
//! change needs a ticket from the owner, which lasts a second, and ends sooner when anybody attaches or loses a change.
//! An attachment takes a ticket only when it has seen that its client still waits.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, SetOnce};
use weft_runtime::within;

use crate::call::{Call, Fence, Front, Grant, Operation, Reply, Setback, Ticket};
use crate::limits::{CLIENT_PATIENCE, RETRY_PAUSE_MAX, RETRY_PAUSE_MIN, TICKET_RENEWAL};
use crate::reservation::Nexus;
use crate::{Ending, Error, Listing, Volumes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    VhostUserBlk,
    Iscsi,
    Nbd,
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::VhostUserBlk => "vhost-user-blk",
            Self::Iscsi => "iSCSI",
            Self::Nbd => "NBD",
        })
    }
}

pub struct Client {
    pub protocol: Protocol,
    /// `None` on a Unix socket, which only the node's own user can open.
    pub address: Option<IpAddr>,
    pub nexus: Option<Nexus>,
    /// Whether the client has not closed its connection, as far as the kernel knows at this moment, even if the node
    /// has not read that far. It is asked a few times a second, and may make a system call.
    pub is_connected: Box<dyn Fn() -> bool + Send + Sync>,
}

/// Its requests may run on any core, and may be dropped at any point: see [`Attachment::settle`].
pub struct Attachment {
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) listing: Arc<Listing>,
    client: Client,
    /// Whether what earlier connections left on its way has been fenced.
    greeted: OnceCell<()>,
    standing: Mutex<Standing>,
    ending: SetOnce<Ending>,
}

#[derive(Clone, Copy)]
struct Standing {
    front: Front,
    ticket: Ticket,
    /// The writers' turn in which its last change passed.
    turn: Option<u64>,
}

/// How long a request has been without an owner.
#[derive(Default)]
struct Wait {
    since: Option<Duration>,
    pause: Duration,
}

impl Volumes {
    /// It needs no owner: the first request waits for one. A refusal is logged here.
    pub fn attach(self: &Arc<Self>, listing: Arc<Listing>, client: Client) -> Result<Arc<Attachment>, Ending> {
        let standing = Standing { front: self.front(), ticket: Ticket::default(), turn: None }.into();
        let (volumes, greeted, ending) = (self.clone(), OnceCell::new(), SetOnce::new());
        let attachment = Arc::new(Attachment { volumes, listing, client, greeted, standing, ending });
        attachment.listing.enrol(&attachment).map_err(|ending| attachment.end(ending))?;
        Ok(attachment)
    }
}

impl Attachment {
    pub fn listing(&self) -> &Arc<Listing> {
        &self.listing
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// When this ends, the connection must be closed.
    pub async fn ended(&self) -> Ending {
        self.ending.wait().await.clone()
    }

    /// Waits until each change whose request was dropped has either happened or never will.
    pub async fn settle(&self) -> Result<(), Error> {
        self.renew(Fence::All, &mut Wait::default()).await?;
        self.perform(Operation::Flush, Bytes::new()).await.map(drop)
    }

    /// Gives the first reason, if there was one already.
    pub(crate) fn end(&self, ending: Ending) -> Ending {
        if self.ending.set(ending.clone()).is_ok() && ending != Ending::Disconnected {
            let (protocol, volume) = (self.client.protocol, &self.listing.description().name);
            let from = self.client.address.map_or("this machine".into(), |address| address.to_canonical().to_string());
            tracing::warn!("the {protocol} client at {from} is cut off from volume {volume}: {ending}");
        }
        self.ending.get().cloned().unwrap_or(ending)
    }

    pub(crate) async fn perform(&self, operation: Operation, data: Bytes) -> Result<Reply, Error> {
        let mut wait = Wait::default();
        if !self.greeted.initialized() {
            // The ticket is left: only a change needs one, and finds out then whether the client still waits.
            let greeting = async { self.renew(Fence::All, &mut wait).await.map(drop) };
            Box::pin(self.greeted.get_or_try_init(|| greeting)).await?;
        }
        let mut call = self.call(operation);
        loop {
            self.ensure_attached()?;
            match self.attempt(&call, &data).await {
                Ok(reply) => {
                    if let Reply::Changed(grant) | Reply::Reserved(grant, _) = reply {
                        self.note_passage(grant);
                    }
                    return Ok(reply);
                }
                Err(setback) => Box::pin(self.recover(setback, &mut call, &mut wait)).await?,
            }
        }
    }

    fn call(&self, operation: Operation) -> Call {
        let Standing { front, ticket, .. } = *self.standing.lock();
        Call { front, nexus: self.client.nexus.clone(), ticket, is_paid: false, operation }
    }

    fn ensure_attached(&self) -> Result<(), Error> {
        self.ending.get().map_or(Ok(()), |ending| Err(Error::Ended(ending.clone())))
    }

    async fn attempt(&self, call: &Call, data: &Bytes) -> Result<Reply, Setback> {
        match self.listing.volume() {
            Some(volume) => volume.perform(call, data).await,
            None => Box::pin(self.volumes.forward(self.listing.id, call, data)).await,
        }
    }

    /// A busy attachment takes its tickets from the answers to its changes, so that none of them meets an old one.
    fn note_passage(&self, Grant { ticket, writer }: Grant) {
        let mut standing = self.standing.lock();
        standing.turn = standing.turn.max(Some(writer.turn));
        let due = Ticket { issued: standing.ticket.issued + TICKET_RENEWAL, ..standing.ticket };
        if ticket > due && (self.client.is_connected)() {
            standing.ticket = ticket;
        }
    }

    /// Makes the call ready for another attempt.
    async fn recover(&self, setback: Setback, call: &mut Call, wait: &mut Wait) -> Result<(), Error> {
        match setback {
            Setback::Failed(error) => return Err(error),
            Setback::Expired(grant) => self.adopt(grant, wait)?,
            Setback::Paced(time) => self.volumes.world.sleep(time).await,
            Setback::Away => {
                self.pause(wait).await;
                if call.operation.is_change() {
                    let grant = self.renew(Fence::Round(call.ticket.round), wait).await?;
                    self.adopt(grant, wait)?;
                }
            }
        }
        let Standing { front, ticket, .. } = *self.standing.lock();
        (call.front, call.ticket, call.is_paid) = (front, ticket, true);
        Ok(())
    }

    async fn pause(&self, wait: &mut Wait) {
        let world = &*self.volumes.world;
        wait.since.get_or_insert_with(|| world.monotonic());
        wait.pause = (wait.pause + wait.pause / 4).clamp(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX);
        within(world, wait.pause, self.listing.moved.notified()).await;
    }

    async fn renew(&self, fence: Fence, wait: &mut Wait) -> Result<Grant, Error> {
        loop {
            self.ensure_attached()?;
            match self.attempt(&self.call(Operation::Renew(fence)), &Bytes::new()).await {
                Ok(Reply::Granted(grant)) => return Ok(grant),
                _ => self.pause(wait).await,
            }
        }
    }

    /// Takes the ticket, unless the client may have gone on elsewhere.
    fn adopt(&self, Grant { ticket, writer }: Grant, wait: &Wait) -> Result<(), Error> {
        if !(self.client.is_connected)() {
            return Err(Error::Ended(self.end(Ending::Disconnected)));
        }
        let (front, now) = (self.volumes.front(), self.volumes.world.monotonic());
        let mut standing = self.standing.lock();
        // Then word that a client on another machine has closed its connection may not have arrived.
        let was_away = front != standing.front || wait.since.is_some_and(|since| now - since > CLIENT_PATIENCE);
        let is_remote = self.client.address.is_some_and(|address| !address.to_canonical().is_loopback());
        let is_overtaken =
            writer.node.is_some_and(|node| node != front.node) || standing.turn.is_some_and(|turn| turn < writer.turn);
        if was_away && is_remote && is_overtaken {
            return Err(Error::Ended(self.end(Ending::Overtaken)));
        }
        (standing.front, standing.ticket) = (front, standing.ticket.max(ticket));
        Ok(())
    }
}
