//! What a file protocol must know of the cluster to serve a share that is open on another node.

use std::net::SocketAddr;

use futures_util::future::LocalBoxFuture;

/// All but [`Routes::catch_up`] are asked for each forwarded request, and polled while one waits, so they must be cheap.
pub trait Routes: Send + Sync {
    /// The peer address of the share's owner, if that is another node and alive.
    fn owner(&self, share: u64) -> Option<SocketAddr>;

    /// Grows whenever the share is opened anew, on any node.
    fn epoch(&self, share: u64) -> u64;

    /// This node's id and session, while it has a lease. The session grows whenever it joins, after a restart too.
    fn session(&self) -> Option<(u64, u64)>;

    /// The session of a node that had a lease when the coordinator was last heard. Other nodes' changes are refused.
    fn session_of(&self, node: u64) -> Option<u64>;

    /// Makes [`crate::Shares`] know every share that existed at this call, or gives false. It costs a call to the
    /// coordinator, and may be dropped at any point.
    fn catch_up(&self) -> LocalBoxFuture<'_, bool>;
}
