//! What a protocol tells the connection that runs it.

use std::cell::RefCell;
use std::error::Error;
use std::io;
use std::task::Context;
use std::time::Duration;

use crate::{SendQueue, Share};

/// One connection's side of a protocol. All of it runs in one task, so its state needs only cells.
#[expect(async_fn_in_trait, reason = "a connection stays on its core")]
pub trait Protocol {
    /// What its [`crate::Framer`] gives.
    type Record;
    type Request;

    /// Whether requests in flight are dropped, and not finished, when the peer closes without a [`Step::Last`].
    const DROPS_ABANDONED: bool;

    /// Where replies go, each in one step. Do not hold a borrow across a wait.
    fn output(&self) -> &RefCell<SendQueue>;

    /// Sees every record, in order.
    fn accept(&self, record: Self::Record) -> Result<Step<Self::Request>, Closed>;

    /// Polled at once, and parked only if it waits. It may be dropped at any point.
    async fn answer(&self, request: &mut Self::Request) -> Result<(), Closed>;

    /// The part of the budget that it has in common with the other connections to its volume.
    fn share(&self) -> Option<&Share> {
        None
    }

    /// The data that a request goes through without receiving or sending it.
    fn work_bytes(&self, _request: &Self::Request) -> usize {
        0
    }

    /// The connection goes on after `time` in which it could take in no request. The peer may have given up on those
    /// that follow, and its close be stuck behind them.
    fn note_unread(&self, _time: Duration) {}

    /// Before any of a turn's requests run. An error closes the connection at once.
    fn begin_turn(&self) -> Result<(), Closed> {
        Ok(())
    }

    /// Before a turn's output is sent: the place for messages that answer nothing. The waker starts another turn.
    fn end_turn(&self, _context: &mut Context) {}

    /// Whether a request in flight waits for more records. The peer then counts as stalled while it sends none of
    /// those, and is read whatever memory is left. What the budget cannot cover meanwhile is an overdraft.
    fn is_expecting(&self) -> bool {
        false
    }

    /// How much of the expected data has come since the last call.
    fn take_supplied_bytes(&self) -> usize {
        0
    }
}

/// What follows from a record.
pub enum Step<R> {
    /// It is dealt with.
    Done,
    /// Answer it as soon as there is memory for its reply, of which `reply_bytes` is the most beyond headers. Nothing
    /// more is accepted until then.
    Run { request: R, reply_bytes: usize },
    /// Accept no more, finish what is in flight, and close.
    Last,
}

/// Why the server ends a connection.
#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error("the peer stalled")]
    Stalled,
    #[error("it needs more memory than the node has left")]
    Overdrawn,
    #[error("the peer has gone")]
    Abandoned,
    #[error("its place was needed, or the server stopped")]
    Evicted,
    #[error(transparent)]
    Protocol(Box<dyn Error + Send + Sync>),
}

impl Closed {
    /// For a reason of the protocol's own: an error or a text.
    pub fn because(reason: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Protocol(reason.into())
    }
}
