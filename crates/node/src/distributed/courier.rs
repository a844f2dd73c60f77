//! The calls between nodes that distributed shares need, and the others that go to a store's owner.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::{Either, LocalBoxFuture, select};
use ipnet::IpNet;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_coordinator::record::Record;
use weft_fabric::NodeId;
use weft_fs::{Courier, Error, Routes, top_of};
use weft_runtime::within;
use weft_transport::{Handler, Lane, Message, Network, Service};

use crate::limits::{DOORS_LIFETIME, ERRAND_PATIENCE};
use crate::locks::Question;
use crate::mounting::reachable;
use crate::{Catalogue, Node, Resize};

/// Of a node in a cluster.
pub struct Peering {
    /// Once it serves clients.
    node: OnceLock<Weak<Node>>,
    network: Arc<dyn Network>,
    /// Other nodes' answers to [`Call::Doors`], and when they came.
    doors: Mutex<BTreeMap<SocketAddr, (Duration, Doors)>>,
}

/// The addresses that a node's clients can be referred to, with the prefixes of their networks.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Doors {
    floating: Vec<IpNet>,
    own: Vec<IpNet>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Errand {
        member: u64,
        errand: Vec<u8>,
    },
    Doors,
    Give {
        part: u64,
        to: NodeId,
    },
    /// Also for a standard share.
    Locks {
        member: u64,
        question: Question,
    },
    Resize {
        volume: u64,
        resize: Resize,
        /// Of the record that the administrator has seen.
        revision: Revision,
    },
}

/// It travels in a message's body.
#[derive(Serialize, Deserialize)]
struct Reply(Result<Vec<u8>, Error>);

impl Record for Call {
    const NAME: &'static str = "call about a distributed share";
    const VERSION: u8 = 1;
}

impl Record for Reply {
    const NAME: &'static str = "reply about a distributed share";
    const VERSION: u8 = 1;
}

impl Record for Doors {
    const NAME: &'static str = "list of addresses";
    const VERSION: u8 = 1;
}

impl Courier for Catalogue {
    fn carry(&self, member: u64, errand: Vec<u8>) -> LocalBoxFuture<'_, Result<Vec<u8>, Error>> {
        Box::pin(self.call_owner(member, Call::Errand { member, errand }))
    }
}

impl Handler for Catalogue {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let reply = Reply(async { self.answer(Call::decode(&request.head)?).await }.await);
            Message { body: vec![reply.encode().into()], ..Message::default() }
        })
    }
}

fn unavailable(member: u64, fault: &str) -> Error {
    Error::Unavailable(match member - top_of(member) {
        0 => format!("its top directory {fault}"),
        index => format!("its part {index} {fault}"),
    })
}

impl Peering {
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { node: OnceLock::new(), network, doors: Mutex::default() }
    }
}

impl Catalogue {
    /// Lets clients be referred to this node, and its parts move. The background work runs on the calling core.
    pub(crate) fn serve_parts(self: &Arc<Self>, node: &Arc<Node>) {
        if let Some(peering) = self.peering.get() {
            peering.node.get_or_init(|| Arc::downgrade(node));
        }
        self.world.spawn(Box::pin(super::heat::watch(Arc::downgrade(self))));
    }

    /// Clients' requests wait for it, and it waits for journals. So it shares a lane with neither.
    pub(crate) async fn call_owner(&self, member: u64, call: Call) -> Result<Vec<u8>, Error> {
        let attempt = async {
            let Some((owner, peering)) = self.owner(member).zip(self.peering.get()) else {
                return self.answer(call).await;
            };
            let request = Message { head: call.encode().into(), body: Vec::new() };
            let has_moved = pin!(self.until(|| (self.owner(member) != Some(owner)).then_some(())));
            match select(peering.network.call(owner, Service::Parts, Lane::Background, request), has_moved).await {
                Either::Left((Ok(reply), _)) => Reply::decode(&reply.body.concat())?.0,
                _ => Err(unavailable(member, "is on a node that does not answer")),
            }
        };
        within(&*self.world, ERRAND_PATIENCE, attempt).await.ok_or_else(|| unavailable(member, "does not answer"))?
    }

    async fn answer(&self, call: Call) -> Result<Vec<u8>, Error> {
        let node = || self.peering.get().and_then(|peering| peering.node.get()?.upgrade());
        let open = |member| self.shares.by_id(member).ok_or_else(|| unavailable(member, "is not open"));
        match call {
            Call::Errand { member, errand } => open(member)?.fs.run_errand(&errand).await,
            Call::Locks { member, question } => question.answer(&open(member)?.fs).await,
            Call::Resize { volume, resize, revision } => self.resize_here(volume, resize, revision).await,
            Call::Doors => Ok(node().map(|node| Doors::of(&node)).unwrap_or_default().encode()),
            Call::Give { part, to } => {
                if let Some(node) = node() {
                    node.run(async move |node| node.catalogue.start_giving(part, to)).await;
                }
                Ok(Vec::new())
            }
        }
    }

    /// For [`Routes::door`].
    pub(crate) async fn find_door(&self, part: u64, beside: IpAddr) -> Option<IpAddr> {
        let (owner, peering, now) = (self.owner(part)?, self.peering.get()?, self.world.monotonic());
        let known = peering.doors.lock().get(&owner).filter(|(at, _)| now < *at + DOORS_LIFETIME).cloned();
        let doors = match known {
            Some((_, doors)) => doors,
            None => {
                let answer = self.call_owner(part, Call::Doors).await;
                let doors = answer.ok().and_then(|bytes| Doors::decode(&bytes).ok()).unwrap_or_default();
                if self.owner(part) != Some(owner) {
                    return None;
                }
                peering.doors.lock().insert(owner, (self.world.monotonic(), doors.clone()));
                doors
            }
        };
        doors.choose(part, beside, owner.ip().is_loopback())
    }
}

impl Doors {
    /// A referral cannot name a port.
    fn of(node: &Node) -> Self {
        if node.nfs.service.port != Some(weft_nfs::PORT) {
            return Self::default();
        }
        let floating = node.floating.held().into_iter().filter(|&(_, holder)| holder == node.fabric().node());
        Self { floating: floating.map(|(address, _)| address).collect(), own: reachable(&node.nfs.service) }
    }

    /// A client that has reached one address of a network can reach the others.
    fn choose(&self, part: u64, beside: IpAddr, is_on_this_machine: bool) -> Option<IpAddr> {
        let is_near = |door: &&IpNet| match door.addr().is_loopback() {
            true => is_on_this_machine && beside.is_loopback() && beside.is_ipv4() == door.addr().is_ipv4(),
            false => door.contains(&beside),
        };
        let pick = |doors: &Vec<IpNet>| {
            let near = Vec::from_iter(doors.iter().filter(is_near).map(IpNet::addr).filter(|&door| door != beside));
            Some(near[part.checked_rem(near.len() as u64)? as usize])
        };
        pick(&self.floating).or_else(|| pick(&self.own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_referred_only_within_the_network_that_it_has_reached() {
        let parse = |networks: &[&str]| networks.iter().map(|network| network.parse().unwrap()).collect();
        let doors =
            Doors { floating: parse(&["10.0.0.50/24"]), own: parse(&["127.0.0.12/32", "10.0.0.5/24", "10.1.0.5/24"]) };
        let choose = |beside: &str, is_here| doors.choose(1, beside.parse().unwrap(), is_here).map(|it| it.to_string());
        assert_eq!(choose("10.0.0.4", false).unwrap(), "10.0.0.50");
        assert_eq!(choose("10.1.0.4", false).unwrap(), "10.1.0.5");
        assert_eq!(choose("127.0.0.11", true).unwrap(), "127.0.0.12");
        assert_eq!([choose("10.2.0.4", true), choose("127.0.0.1", false), choose("::1", true)], [None, None, None]);
    }
}
