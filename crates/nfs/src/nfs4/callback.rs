//! Recalling a delegation: through a session's back channel, or in 4.0 over a connection to the client.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

use super::clients::{Client, Inner, Introduction};
use crate::transport::{Backchannel, dial};
use crate::wire::nfs4::*;
use crate::wire::rpc::{Call, Credentials, User};
use crate::wire::{Array, Opaque, portmap};

/// Where a 4.0 client listens.
pub struct Dialback {
    pub confirmation: Verifier,
    from: IpAddr,
    /// Never another host than the client's.
    to: Option<SocketAddr>,
    program: u32,
    ident: u32,
    is_up: AtomicBool,
}

/// A session's back channel, which has one slot.
pub struct Back {
    minor_version: u32,
    /// `None` if the client takes only Kerberos.
    header: Mutex<Option<Call>>,
    connections: Mutex<Vec<Arc<Backchannel>>>,
    sequence: tokio::sync::Mutex<u32>,
}

impl Dialback {
    pub fn new(set: &SetClientId, who: &Introduction) -> Self {
        let to = portmap::socket_address(&Opaque(set.callback.address.clone()));
        Self {
            confirmation: rand::random(),
            from: who.local,
            to: to.filter(|to| to.ip() == who.peer.ip() && to.port() != 0),
            program: set.program,
            ident: set.ident,
            is_up: AtomicBool::new(false),
        }
    }

    pub fn is_up(&self) -> bool {
        self.is_up.load(Relaxed)
    }

    pub fn probe(self: &Arc<Self>) {
        let (this, Some(to)) = (self.clone(), self.to) else { return };
        tokio::task::spawn_local(async move {
            let header = Call { program: this.program, ..Call::of::<CallbackNull>(rand::random(), Credentials::None) };
            this.is_up.store(dial(this.from, to, header, &CallbackNull {}).await.is_some(), Relaxed);
        });
    }

    async fn recall(&self, recall: Recall) -> Option<CallbackReply> {
        let credentials = Credentials::System(User::default());
        let header = Call { program: self.program, ..Call::of::<Callback>(rand::random(), credentials) };
        let operations = Array(vec![CallbackOperation::Recall(recall)]);
        let callback = Callback { tag: Bytes::new(), minor_version: 0, ident: self.ident, operations };
        let reply = dial(self.from, self.to?, header, &callback).await;
        self.is_up.store(reply.is_some(), Relaxed);
        reply
    }
}

impl Back {
    pub fn new(minor_version: u32, callback: &CallbackProgram) -> Self {
        let back = Self { minor_version, header: Mutex::default(), connections: Mutex::default(), sequence: 1.into() };
        back.set_program(callback);
        back
    }

    pub fn set_program(&self, callback: &CallbackProgram) {
        let credentials = callback.security.0.iter().find_map(|security| match security {
            CallbackSecurity::None => Some(Credentials::None),
            CallbackSecurity::System(system) => Some(Credentials::System(system.user.clone())),
            CallbackSecurity::Gss(_) => None,
        });
        let header = |credentials| Call { program: callback.program, ..Call::of::<Callback>(0, credentials) };
        *self.header.lock() = credentials.map(header);
    }

    /// The newest is tried first.
    pub fn bind(&self, connection: Arc<Backchannel>) {
        let mut connections = self.connections.lock();
        connections.retain(|other| other.is_open() && !Arc::ptr_eq(other, &connection));
        connections.push(connection);
    }

    fn way(&self) -> Option<(Arc<Backchannel>, Call)> {
        let connection = self.connections.lock().iter().rfind(|connection| connection.is_open()).cloned();
        connection.zip(self.header.lock().clone())
    }

    async fn recall(&self, session: SessionId, recall: Recall) -> Option<CallbackReply> {
        let mut next = self.sequence.lock().await;
        let (connection, header) = self.way()?;
        let sequence = Sequence { session, sequence: *next, slot: 0, highest_slot: 0, caches: false };
        let sequence = CallbackOperation::Sequence(CallbackSequence { sequence, referring_calls: Array(Vec::new()) });
        let operations = Array(vec![sequence, CallbackOperation::Recall(recall)]);
        let callback = Callback { tag: Bytes::new(), minor_version: self.minor_version, ident: 0, operations };
        let reply = connection.call(header, &callback).await?;
        // The client takes it for a retry if only the last reply was lost, and that too uses the number up.
        if matches!(reply.first.1, Ok(()) | Err(Status::RetryUncachedReply | Status::SeqFalseRetry)) {
            *next = next.wrapping_add(1);
        }
        Some(reply)
    }
}

impl Inner {
    pub fn is_reachable(&self) -> bool {
        self.dialback.as_ref().is_some_and(|dialback| dialback.is_up())
            || self.sessions.iter().any(|session| session.back.way().is_some())
    }

    /// The flags of SEQUENCE. Only a client with delegations is asked to mend its back channel.
    pub fn alerts(&self) -> u32 {
        let is_down = self.states.delegations > 0 && !self.is_reachable();
        let when = |holds: bool, flag: u32| flag * u32::from(holds);
        when(is_down, SEQUENCE_CALLBACK_PATH_DOWN) | when(self.states.revoked > 0, SEQUENCE_DELEGATION_REVOKED)
    }
}

impl Client {
    /// Whether the client agrees to return it, if it answers.
    pub async fn recall(&self, stateid: Stateid, file: weft_fs::Handle) -> Option<Result<(), Status>> {
        let recall = Recall { stateid, truncates: false, file: Opaque(Bytes::copy_from_slice(&file.encode())) };
        let (dialback, session) = {
            let inner = self.inner.lock();
            (inner.dialback.clone(), inner.sessions.iter().rfind(|session| session.back.way().is_some()).cloned())
        };
        let reply = match (session, dialback) {
            (Some(session), _) => session.back.recall(session.id, recall).await,
            (None, Some(dialback)) => dialback.recall(recall).await,
            (None, None) => None,
        };
        reply.map(|reply| reply.status)
    }
}
