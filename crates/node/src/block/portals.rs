//! Where the cluster's nodes serve iSCSI. Each is asked when an initiator looks for targets.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};

use futures_util::future::{LocalBoxFuture, join_all};
use weft_fabric::NodeId;
use weft_iscsi::{Portal, Portals};

use crate::floating::floating_here;
use crate::{Node, reachable};

pub struct NodePortals {
    id: NodeId,
    /// Once it has started.
    node: OnceLock<Weak<Node>>,
}

impl NodePortals {
    pub fn new(id: NodeId) -> Self {
        Self { id, node: OnceLock::new() }
    }

    pub fn follow(&self, node: &Arc<Node>) {
        self.node.get_or_init(|| Arc::downgrade(node));
    }
}

impl Portals for NodePortals {
    /// A floating address is a target port of its own, so its initiators stay registered when it moves.
    fn port(&self, address: IpAddr) -> u64 {
        match address {
            _ if !floating_here().contains(&address) => self.id.0,
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() as u64,
        }
    }

    fn all(&self, beside: IpAddr) -> LocalBoxFuture<'_, Vec<Portal>> {
        Box::pin(async move {
            let Some(node) = self.node.get().and_then(Weak::upgrade) else { return Vec::new() };
            let mut nodes = node.fabric().nodes();
            // Another machine's loopback is not the client's.
            let is_near = |address: SocketAddr| !beside.is_loopback() || address.ip().is_loopback();
            nodes.retain(|it| it.down_seconds.is_none() && it.address.is_some_and(is_near));
            let ask = async |id: NodeId| Some(Portal { port: id.0, address: node.portal_of(id, beside).await? });
            join_all(nodes.iter().map(|it| ask(it.id))).await.into_iter().flatten().collect()
        })
    }
}

impl Node {
    /// One of its own addresses of the same kind as `beside`, and on the same network if it has one there.
    pub(crate) fn portal(&self, beside: IpAddr) -> Option<SocketAddr> {
        let (service, kind) =
            (&self.block.listeners.iscsi, |address: IpAddr| (address.is_ipv4(), address.is_loopback()));
        let like = reachable(service).into_iter().filter(|own| kind(own.addr()) == kind(beside));
        Some(SocketAddr::new(like.min_by_key(|own| !own.contains(&beside))?.addr(), service.port?))
    }
}
