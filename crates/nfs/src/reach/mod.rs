//! Running one operation of the file system wherever its share is open.
//!
//! Programs that keep state for their clients stay on the client's node, and ask the owner for one step at a time. To
//! another node a step travels as a call of a private program, so it is fenced, bounded and retried like any other.

mod direct;
mod message;
pub mod steps;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};
use weft_fs::{Caller, Error, Fs, Handle, NOBODY, Request, Shares};
use weft_socket::Throttle;

use crate::cluster::{Cluster, Session};
use crate::limits::{HOLD_POLL, Limits, WAITING_STEPS_MAX};
use crate::transport::Exchange;
use crate::wire::Chunks;
use crate::wire::rpc::Credentials;
pub use message::{PROGRAM, is_change, reply_bytes};

pub struct Reach {
    pub shares: Arc<Shares>,
    pub cluster: OnceLock<Cluster>,
    pub limits: Limits,
    waiting: Semaphore,
    faults: Throttle,
}

pub trait Step: Serialize + DeserializeOwned {
    const NUMBER: u32;
    type Output: Serialize + DeserializeOwned;

    async fn run(&self, at: &Site) -> Result<Self::Output, Error>;

    /// Whether it must be fenced, and may have to wait for the journal.
    fn is_change(&self) -> bool;

    /// The part of its output that travels outside the serialised rest.
    fn payload(_: &mut Self::Output) -> Option<&mut Chunks> {
        None
    }

    /// The most that its output needs beyond a few attributes.
    fn reply_bytes(&self) -> usize {
        0
    }
}

/// Who asks for a step.
pub struct Visitor<'a> {
    /// Without one it is the node itself, which the share's access rules do not bind.
    pub client: Option<SocketAddr>,
    pub credentials: &'a Credentials,
    /// The node's when the client connected.
    pub session: Option<Session>,
    pub request: Option<Request>,
    /// What is to be written.
    pub data: Bytes,
}

/// What a step runs on, as whom.
pub struct Site<'a> {
    pub fs: &'a Arc<Fs>,
    pub inode: u64,
    pub caller: Caller,
    pub request: Option<Request>,
    pub data: &'a Bytes,
}

/// Why a call that waited for its share has no answer.
pub enum Unreached {
    NoSuchShare,
    TimedOut,
}

impl<'a> Visitor<'a> {
    pub const NODE: Self =
        Self { client: None, credentials: &Credentials::None, session: None, request: None, data: Bytes::new() };

    pub fn of(exchange: &'a Exchange) -> Self {
        let (client, session) = (Some(exchange.link.peer), exchange.link.session.get());
        Self { client, credentials: &exchange.call.credentials, session, request: None, data: Bytes::new() }
    }
}

pub fn caller(credentials: &Credentials) -> Caller {
    let Credentials::System(user) = credentials else { return Caller::new(NOBODY, NOBODY) };
    let mut caller = Caller::new(user.uid, user.gid);
    caller.groups.extend_from_slice(&user.groups);
    caller
}

/// One attempt at the share's owner.
async fn send<S: Step>(
    cluster: &Cluster,
    share: u64,
    deadline: Instant,
    visitor: &Visitor<'_>,
    object: Handle,
    step: &S,
) -> Option<Result<S::Output, Error>> {
    let (client, session) = (visitor.client.unwrap_or(message::NO_CLIENT), visitor.session);
    let (record, session) = (message::call(visitor, object, step), session.or_else(|| cluster.session())?);
    let reply = cluster.forward(client, &record, step.is_change(), share, session, deadline).await?;
    Some(message::outcome::<S>(reply))
}

impl Reach {
    pub fn new(shares: Arc<Shares>, limits: Limits) -> Self {
        let waiting = Semaphore::new(WAITING_STEPS_MAX);
        Self { shares, cluster: OnceLock::new(), limits, waiting, faults: Throttle::default() }
    }

    /// Gives [`Error::Unavailable`] only after waiting for longer than a failover takes. A change may have run then.
    pub async fn run<S: Step>(&self, visitor: &Visitor<'_>, object: Handle, step: &S) -> Result<S::Output, Error> {
        match self.run_here(visitor, object, step).await {
            Err(Error::Unavailable(_)) => {}
            outcome => return outcome,
        }
        Box::pin(self.run_anywhere(visitor, object, step)).await
    }

    async fn run_here<S: Step>(&self, visitor: &Visitor<'_>, object: Handle, step: &S) -> Result<S::Output, Error> {
        let (share, mut caller) = (self.shares.by_handle(&object)?, caller(visitor.credentials));
        if let Some(client) = visitor.client {
            share.admit(client, &mut caller).map_err(|_| Error::AccessDenied)?;
        }
        let site = Site { fs: &share.fs, inode: object.inode, caller, request: visitor.request, data: &visitor.data };
        step.run(&site).await.inspect_err(|error| self.log(error, visitor.client))
    }

    async fn run_anywhere<S: Step>(&self, visitor: &Visitor<'_>, object: Handle, step: &S) -> Result<S::Output, Error> {
        let forward =
            async |cluster: &Cluster, share, deadline| send(cluster, share, deadline, visitor, object, step).await;
        let here = async || {
            Some(self.run_here(visitor, object, step).await).filter(|run| !matches!(run, Err(Error::Unavailable(_))))
        };
        match self.hold(|| self.shares.is_known(object.share).then_some(object.share), forward, here).await {
            Ok(outcome) => outcome,
            Err(Unreached::NoSuchShare) => Err(Error::Stale),
            Err(Unreached::TimedOut) => Err(Error::Unavailable("no node has it open".into())),
        }
    }

    /// Tries the share's owner and this node in turn, until one of them has it open.
    pub async fn hold<T>(
        &self,
        known_share: impl Fn() -> Option<u64>,
        forward: impl AsyncFn(&Cluster, u64, Instant) -> Option<T>,
        here: impl AsyncFn() -> Option<T>,
    ) -> Result<T, Unreached> {
        let Limits { reopen_timeout, owner_timeout, .. } = self.limits;
        let (mut deadline, owner_deadline) = (Instant::now() + reopen_timeout, Instant::now() + owner_timeout);
        while Instant::now() < deadline {
            let mut share = known_share();
            if share.is_none() && Box::pin(self.has_caught_up(deadline)).await {
                share = Some(known_share().ok_or(Unreached::NoSuchShare)?);
            }
            let sent = Instant::now();
            if let (Some(cluster), Some(share)) = (self.cluster.get(), share)
                && let Some(answer) = forward(cluster, share, owner_deadline).await
            {
                return Ok(answer);
            }
            if sent.elapsed() > reopen_timeout / 2 {
                // The owner had it for long and then failed, which leaves a whole failover to wait for.
                deadline = owner_deadline.min(Instant::now() + reopen_timeout);
            }
            sleep(HOLD_POLL).await;
            if let Some(answer) = Box::pin(here()).await {
                return Ok(answer);
            }
        }
        Err(Unreached::TimedOut)
    }

    /// A node on its own knows of every share.
    pub async fn has_caught_up(&self, deadline: Instant) -> bool {
        let Some(cluster) = self.cluster.get() else { return true };
        timeout_at(deadline, cluster.catch_up()).await == Ok(true)
    }

    /// How long a step may wait at its owner for something to happen: `wanted`, for as long as the permit is kept,
    /// or not at all if too many wait already.
    pub fn patience(&self, wanted: Duration) -> (Duration, Option<SemaphorePermit<'_>>) {
        let permit = self.waiting.try_acquire().ok();
        (if permit.is_some() { wanted } else { Duration::ZERO }, permit)
    }

    /// A client learns only that there was an I/O error, so its cause goes to the log.
    pub fn log(&self, error: &Error, client: Option<SocketAddr>) {
        if let (Error::Io(cause), Some(client)) = (error, client)
            && self.faults.may_log()
        {
            tracing::warn!("a request of {client} failed: {cause}");
        }
    }

    pub fn log_stranger(&self, client: SocketAddr) {
        if self.faults.may_log() {
            let host = ipnet::IpNet::from(client.ip());
            tracing::warn!("no share admits {client}; to admit it, run weft share set NAME --allow {host}");
        }
    }
}
