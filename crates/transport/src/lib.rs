//! Calls between nodes.
//!
//! A request runs at most once, in any order, and possibly long after its caller has given up. A call has no deadline
//! of its own: only the caller knows how long is too long.
//!
//! [`Peers`] is the real network. From the socket up: `handshake` proves the [`ClusterKey`] with TLS 1.3, `records`
//! encrypts, [`frame`] marks out messages, `connection` moves them, and `calling` and `serving` are its two ends.

mod calling;
mod connection;
mod fault;
pub mod frame;
mod handshake;
mod key;
mod limits;
mod peers;
mod records;
mod serving;
#[cfg(test)]
mod tests;
mod turns;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

pub use key::{ClusterKey, KeyError};
pub use peers::Peers;
pub use turns::{Load, Turn, Turns};

pub const PORT: u16 = 9441;
pub const HEAD_BYTES_MAX: usize = 4 << 20;
/// Above the largest append.
pub const BODY_BYTES_MAX: usize = 64 << 20;

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub head: Bytes,
    /// Arrives as at most one part, which starts on a sector boundary in memory if it holds whole sectors.
    pub body: Vec<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Service {
    Fabric,
    Nfs,
    Admin,
    Addresses,
    Parts,
    Volumes,
}

/// Each has connections of its own, so that none can hold up or starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// Journal appends, small reads and control.
    Urgent,
    Bulk,
    /// Repair and scrub.
    Background,
    /// Clients' requests on their way to an owner, which may wait for calls in the other lanes.
    Forwarded,
    /// Those of them that change something, and may have to wait for nodes, space or the coordinator.
    Changes,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The request may or may not have run.
    #[error("{0}")]
    Unreachable(String),
    /// The peer has another key or no protocol version in common, or the request is too large. Retrying does not help.
    #[error("{0}")]
    Refused(String),
}

pub trait Handler: Send + Sync {
    /// Runs on the core that received the request, and to its end even if the connection breaks.
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message>;
}

pub trait Network: Send + Sync {
    /// The future may be dropped at any point. A service that the peer does not serve yet is unreachable.
    fn call(
        &self,
        to: SocketAddr,
        service: Service,
        lane: Lane,
        request: Message,
    ) -> LocalBoxFuture<'static, Result<Message, Error>>;

    /// Replaces the service's handler. Requests are served while the handler exists.
    fn serve(&self, service: Service, handler: std::sync::Weak<dyn Handler>);
}
