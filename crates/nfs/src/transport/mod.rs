//! Carries calls to programs and their replies back, over TCP and UDP. It knows RPC, but no program.

mod callback;
mod connection;
mod datagram;

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use weft_socket::Closed;

use crate::limits::REPLY_HEAD_BYTES;
use crate::wire::rpc::{self, AcceptStatus, AuthStatus, Call, Credentials, Denial, Direction, Procedure, Versions};
use crate::wire::{Decoder, Encoder, Malformed, Records, Xdr};
pub use callback::{Backchannel, dial};
pub use connection::serve_connection;
pub use datagram::serve_datagrams;
pub use weft_socket::Budget;

/// What is served on a port.
pub trait Programs {
    /// The most that the reply can need beyond its headers. So much is reserved before the call runs.
    fn reply_bytes(&self, exchange: &Exchange) -> usize;

    /// Ends with [`Exchange::reply`] or an error. May be dropped at any point.
    async fn answer(&self, exchange: &Exchange) -> Result<(), Unanswered>;

    /// Whether the connection must be closed before any more of its calls run. Asked once a turn.
    fn is_superseded(&self, _link: &Link) -> bool {
        false
    }
}

/// Why a program gave no results.
pub enum Unanswered {
    NotRun(AcceptStatus),
    /// The call cannot be served here now, and may have run. If that is the last word, the connection is closed, which
    /// makes the client send the very same call again.
    Unavailable,
}

impl Unanswered {
    pub const NO_PROGRAM: Self = Self::NotRun(AcceptStatus::ProgramUnavailable);
    pub const NO_PROCEDURE: Self = Self::NotRun(AcceptStatus::ProcedureUnavailable);
}

impl From<Malformed> for Unanswered {
    fn from(_: Malformed) -> Self {
        Self::NotRun(AcceptStatus::GarbageArguments)
    }
}

/// The two ends of a connection or datagram, and the replies on their way. IPv4-mapped addresses appear as IPv4.
pub struct Link {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// The peer is the client of another node, and `local` means nothing.
    pub is_forwarded: bool,
    /// The node's id and session when it was first used. Its calls never go to another node under a later one.
    pub session: Cell<Option<(u64, u64)>>,
    output: RefCell<Encoder>,
    backchannel: OnceCell<Arc<Backchannel>>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.backchannel.get().into_iter().for_each(|backchannel| backchannel.close());
    }
}

impl Link {
    fn new(peer: SocketAddr, local: SocketAddr) -> Self {
        let [peer, local] = [peer, local].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        let (session, output, backchannel) = Default::default();
        Self { peer, local, is_forwarded: false, session, output, backchannel }
    }

    pub fn forwarded(peer: SocketAddr) -> Self {
        let (output, (session, backchannel)) = (Encoder::with_capacity(REPLY_HEAD_BYTES).into(), Default::default());
        Self { peer, local: peer, is_forwarded: true, session, output, backchannel }
    }

    /// From now on the connection also carries calls to the client.
    pub fn backchannel(&self) -> Arc<Backchannel> {
        self.backchannel.get_or_init(Arc::default).clone()
    }

    pub fn take_output(&self) -> Encoder {
        self.output.take()
    }
}

/// One call, and the way to its reply.
pub struct Exchange<'a> {
    pub link: &'a Link,
    pub call: Call,
    pub record: Bytes,
    arguments_at: usize,
}

impl<'a> Exchange<'a> {
    pub fn parse(link: &'a Link, record: Bytes) -> Result<Self, Closed> {
        let mut input = Decoder::new(&record);
        match input.read() {
            Ok(call @ Call { direction: Direction::Call, .. }) => {
                Ok(Self { link, call, arguments_at: record.len() - input.rest().len(), record })
            }
            _ => Err(Closed::because("a record is not an RPC call")),
        }
    }

    pub fn arguments(&self) -> Decoder<'_> {
        Decoder::at(&self.record, self.arguments_at)
    }

    pub fn require_version(&self, low: u32, high: u32) -> Result<(), Unanswered> {
        let mismatch = Unanswered::NotRun(AcceptStatus::ProgramMismatch(Versions { low, high }));
        if (low..=high).contains(&self.call.version) { Ok(()) } else { Err(mismatch) }
    }

    pub fn reply(&self, results: &impl Xdr) -> Result<(), Unanswered> {
        self.send(AcceptStatus::Success, results);
        Ok(())
    }

    /// Answers with a record that is encoded already, marker and all.
    pub fn relay(&self, head: &[u8], rest: &[Bytes]) {
        let mut output = self.link.output.borrow_mut();
        output.put(head);
        output.share(rest);
    }

    /// Answers a procedure that never waits.
    pub fn serve<P: Procedure>(&self, work: impl FnOnce(P) -> P::Reply) -> Result<(), Unanswered> {
        self.reply(&work(self.arguments().read()?))
    }

    fn send(&self, outcome: impl Into<rpc::Outcome>, results: &impl Xdr) {
        self.link.output.borrow_mut().record(&rpc::Reply::new(self.call.xid, outcome), results);
    }

    /// Leaves exactly one reply in the link's output, unless it fails.
    pub async fn complete(&self, programs: &impl Programs) -> Result<(), Closed> {
        if self.call.rpc_version != rpc::VERSION {
            self.send(Denial::RpcMismatch(Versions { low: rpc::VERSION, high: rpc::VERSION }), &());
        } else if let Credentials::Unusable { .. } = self.call.credentials {
            self.send(Denial::Authentication(AuthStatus::BadCredentials), &());
        } else {
            match programs.answer(self).await {
                Ok(()) => {}
                Err(Unanswered::NotRun(status)) => self.send(status, &()),
                Err(Unanswered::Unavailable) => return Err(Closed::because("a change must be sent again")),
            }
        }
        Ok(())
    }
}
