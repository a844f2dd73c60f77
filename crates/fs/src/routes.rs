//! What a file protocol must know of the cluster to serve a share that is open on another node.

use std::net::{IpAddr, SocketAddr};

use futures_util::future::LocalBoxFuture;
use weft_shard::Engine;

/// Those that give no future are asked for each forwarded request, and polled while one waits, so they must be cheap.
pub trait Routes: Send + Sync {
    /// The peer address of the share's owner, if that is another node and alive.
    fn owner(&self, share: u64) -> Option<SocketAddr>;

    /// Where a client that has reached this node at `beside` finds the share's owner on the usual port, if that is
    /// another node. It may cost a call to that node.
    fn door(&self, _share: u64, _beside: IpAddr) -> LocalBoxFuture<'_, Option<IpAddr>> {
        Box::pin(async { None })
    }

    /// Grows whenever the share is opened anew, on any node.
    fn epoch(&self, share: u64) -> u64;

    /// This node's id and session, while it has a lease. The session grows whenever it joins, after a restart too.
    fn session(&self) -> Option<(u64, u64)>;

    /// The session of a node that had a lease when the coordinator was last heard. Other nodes' changes are refused.
    fn session_of(&self, node: u64) -> Option<u64>;

    /// With which this node follows [`crate::Directions`]. Without one it forwards every read.
    fn engine(&self) -> Option<&Engine> {
        None
    }

    /// Makes [`crate::Shares`] know every share that existed at this call, or gives false. It costs a call to the
    /// coordinator, and may be dropped at any point.
    fn catch_up(&self) -> LocalBoxFuture<'_, bool>;
}
