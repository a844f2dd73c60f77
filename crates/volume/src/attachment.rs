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

use crate::call::{Call, Doubt, Fence, Front, Grant, Operation, Reply, Setback, Ticket};
use crate::forward::Place;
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

#[derive(Default)]
struct Standing {
    front: Front,
    ticket: Ticket,
    /// The writers' turn in which its last change passed.
    turn: Option<u64>,
    /// The client may have gone on elsewhere unheard, so changes that arrive before this carry a [`Doubt`].
    doubted_until: Duration,
}

/// What a request keeps between its attempts.
#[derive(Default)]
struct Wait {
    /// When it arrived, if it is a change.
    since: Option<Duration>,
    pause: Duration,
    place: Option<Place>,
}

impl Volumes {
    /// It needs no owner: the first request waits for one. Refusals are logged here, one a second at most.
    pub fn attach(self: &Arc<Self>, listing: Arc<Listing>, client: Client) -> Result<Arc<Attachment>, Ending> {
        let standing = Standing { front: self.front(), ..Standing::default() }.into();
        let (volumes, greeted, ending) = (self.clone(), OnceCell::new(), SetOnce::new());
        let attachment = Arc::new(Attachment { volumes, listing, client, greeted, standing, ending });
        let refuse = |ending| if self.refusals.may_log() { attachment.end(ending) } else { ending };
        attachment.listing.enrol(&attachment).map_err(refuse)?;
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
        self.renew(Fence::All).await?;
        self.perform(Operation::Flush, Bytes::new()).await.map(drop)
    }

    /// For a protocol that has left its connection unread for `time`, and is about to read on. The client may have given
    /// up on what waits there.
    pub fn note_unread(&self, time: Duration) {
        if time > CLIENT_PATIENCE {
            self.standing.lock().doubted_until = self.volumes.world.monotonic() + CLIENT_PATIENCE;
        }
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
        let since = operation.is_change().then(|| self.volumes.world.monotonic());
        let mut wait = Wait { since, ..Wait::default() };
        if !self.greeted.initialized() {
            // The ticket is left: only a change needs one, and finds out then whether the client still waits.
            let greeting = async { self.renew(Fence::All).await.map(drop) };
            Box::pin(self.greeted.get_or_try_init(|| greeting)).await?;
        }
        let mut call = self.call(operation);
        loop {
            match self.attempt(&mut call, &data, &mut wait).await {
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
        let (front, ticket, doubt) = Default::default();
        Call { front, nexus: self.client.nexus.clone(), ticket, doubt, is_paid: false, operation }
    }

    async fn attempt(&self, call: &mut Call, data: &Bytes, wait: &mut Wait) -> Result<Reply, Setback> {
        if let Some(volume) = self.listing.volume() {
            self.stamp(call, wait)?;
            return volume.perform(call, data).await;
        }
        Box::pin(async {
            if wait.place.is_none() {
                self.ensure_attached()?;
                wait.place = Some(self.volumes.queue(self.listing.id, &call.operation, data.len()).await?);
            }
            self.stamp(call, wait)?;
            self.volumes.forward(self.listing.id, call, data).await
        })
        .await
    }

    fn ensure_attached(&self) -> Result<(), Error> {
        self.ending.get().map_or(Ok(()), |ending| Err(Error::Ended(ending.clone())))
    }

    /// The last step before a call leaves.
    fn stamp(&self, call: &mut Call, wait: &Wait) -> Result<(), Error> {
        self.ensure_attached()?;
        let standing = &mut *self.standing.lock();
        (call.front, call.ticket) = (standing.front, standing.ticket);
        // On a network, word that the client has closed its connection may be lost, or wait behind unread data.
        if let Some(since) = wait.since.filter(|_| self.client.address.is_some()) {
            let now = self.volumes.world.monotonic();
            if now.saturating_sub(since) > CLIENT_PATIENCE {
                standing.doubted_until = now + CLIENT_PATIENCE;
            }
            if since < standing.doubted_until {
                call.doubt.get_or_insert(Doubt { turn: standing.turn });
            }
        }
        Ok(())
    }

    /// A busy attachment takes its tickets from the answers to its changes, so that none of them meets an old one.
    fn note_passage(&self, Grant { ticket, turn }: Grant) {
        let mut standing = self.standing.lock();
        standing.turn = standing.turn.max(turn);
        let due = Ticket { issued: standing.ticket.issued + TICKET_RENEWAL, ..standing.ticket };
        if ticket > due && (self.client.is_connected)() {
            standing.ticket = ticket;
        }
    }

    /// Makes the call ready for another attempt.
    async fn recover(&self, setback: Setback, call: &mut Call, wait: &mut Wait) -> Result<(), Error> {
        // At the back of the queue a new ticket would grow old again.
        wait.place.take_if(|_| !matches!(setback, Setback::Expired(_)));
        call.is_paid = true;
        match setback {
            Setback::Failed(Error::Ended(ending)) => return Err(Error::Ended(self.end(ending))),
            Setback::Failed(error) => return Err(error),
            Setback::Expired(ticket) => self.adopt(ticket)?,
            Setback::Paced(time) => call.is_paid = self.await_turn(time, wait).await,
            Setback::Away if call.operation.is_change() => {
                self.pause(wait).await;
                self.adopt(self.renew(Fence::Round(call.ticket.round)).await?)?;
            }
            Setback::Away | Setback::Unleased => self.pause(wait).await,
        }
        let (front, mut standing) = (self.volumes.front(), self.standing.lock());
        if std::mem::replace(&mut standing.front, front) != front {
            standing.doubted_until = self.volumes.world.monotonic() + CLIENT_PATIENCE;
        }
        Ok(())
    }

    /// False if the limits have changed meanwhile. A limit is no sign of trouble, so the time does not count as a wait.
    async fn await_turn(&self, time: Duration, wait: &mut Wait) -> bool {
        let (world, mut descriptions) = (&*self.volumes.world, self.listing.watch());
        let (limits, started) = (self.listing.description().settings.limits(), world.monotonic());
        let has_changed =
            within(world, time, descriptions.wait_for(|it| it.settings.limits() != limits)).await.is_some();
        wait.since = wait.since.map(|since| since + time.min(world.monotonic() - started));
        !has_changed
    }

    async fn pause(&self, wait: &mut Wait) {
        wait.pause = (wait.pause + wait.pause / 4).clamp(RETRY_PAUSE_MIN, RETRY_PAUSE_MAX);
        within(&*self.volumes.world, wait.pause, self.listing.moved.notified()).await;
    }

    async fn renew(&self, fence: Fence) -> Result<Ticket, Error> {
        let (mut call, mut wait) = (self.call(Operation::Renew(fence)), Wait::default());
        loop {
            match self.attempt(&mut call, &Bytes::new(), &mut wait).await {
                Ok(Reply::Granted(ticket)) => return Ok(ticket),
                Err(Setback::Failed(error @ Error::Ended(_))) => return Err(error),
                _ => wait.place = None,
            }
            self.pause(&mut wait).await;
        }
    }

    fn adopt(&self, ticket: Ticket) -> Result<(), Error> {
        if !(self.client.is_connected)() {
            return Err(Error::Ended(self.end(Ending::Disconnected)));
        }
        let mut standing = self.standing.lock();
        standing.ticket = standing.ticket.max(ticket);
        Ok(())
    }
}
