//! What the coordinator keeps about floating addresses. It has neither kind of key until one is added.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_fabric::{Fabric, KEPT_PREFIX, NodeId};

use crate::{Catalogue, Error};

pub const OFFER_PREFIX: &str = "offer/";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table {
    pub seats: Seats,
    /// Of its key.
    pub revision: Option<Revision>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Seats(pub BTreeMap<IpAddr, Seat>);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seat {
    /// With the prefix of its network.
    pub address: IpNet,
    /// The node that holds it or is about to, whether it is up or not.
    pub holder: NodeId,
}

impl Record for Seats {
    const NAME: &'static str = "list of floating addresses";
    const VERSION: u8 = 1;
}

impl Table {
    fn key() -> String {
        format!("{KEPT_PREFIX}addresses")
    }

    pub fn load(fabric: &Fabric) -> Result<Self, Error> {
        let Some(entry) = fabric.entry(&Self::key()) else { return Ok(Self::default()) };
        Ok(Self { seats: Seats::decode(&entry.value)?, revision: Some(entry.revision) })
    }

    /// Stores what `edit` makes of the seats, if it says that it has changed them. It runs again after a conflict.
    pub async fn update(
        fabric: &Fabric,
        edit: impl Fn(&mut BTreeMap<IpAddr, Seat>) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let build = || {
            let (Self { mut seats, revision }, key) = (Self::load(fabric)?, Self::key());
            Ok(edit(&mut seats.0)?.then(|| Transaction::default().expect(&key, revision).put(&key, seats.encode())))
        };
        fabric.change(build).await.map(drop)
    }

    pub fn holder(&self, address: IpAddr) -> Option<NodeId> {
        self.seats.0.get(&address).map(|seat| seat.holder)
    }
}

/// What one node says about each address.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer(pub BTreeMap<IpAddr, Stance>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stance {
    Holds,
    Able,
    Unable(Obstacle),
}

/// Each message follows a node's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
pub enum Obstacle {
    #[error("has it as an address of its own")]
    Own,
    #[error("is on a network in which it is reserved")]
    Reserved,
    #[error("has no interface on its network (`ip address` shows them)")]
    NoInterface,
    #[error("may not change its interfaces (run it as root, or with CAP_NET_ADMIN and CAP_NET_RAW)")]
    NotPermitted,
    #[error("has its link to that network down")]
    LinkDown,
    #[error("reaches no other node")]
    Isolated,
    #[error("is stopping")]
    Stopping,
    #[error("{0}")]
    Failed(String),
}

impl Record for Offer {
    const NAME: &'static str = "offer to hold addresses";
    const VERSION: u8 = 1;
}

impl Offer {
    pub fn key(node: NodeId) -> String {
        format!("{OFFER_PREFIX}{node}")
    }

    pub fn load(fabric: &Fabric, node: NodeId) -> Self {
        fabric.entry(&Self::key(node)).and_then(|entry| Self::decode(&entry.value).ok()).unwrap_or_default()
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.0.get(&address) == Some(&Stance::Holds)
    }
}

impl Stance {
    pub fn is_able(&self) -> bool {
        !matches!(self, Self::Unable(_))
    }
}

pub fn is_up(fabric: &Fabric, node: NodeId) -> bool {
    node == fabric.node() || (fabric.is_clustered() && fabric.session_of(node).is_some())
}

impl Catalogue {
    /// The floating addresses that a node answers on now, IPv4 first. It reads two keys of this node's mirror.
    pub fn floating_addresses(&self, node: NodeId) -> Vec<IpAddr> {
        let (table, offer) = (Table::load(&self.fabric).unwrap_or_default(), Offer::load(&self.fabric, node));
        let is_held = |&address: &IpAddr| table.holder(address) == Some(node) && offer.holds(address);
        if is_up(&self.fabric, node) { table.seats.0.keys().copied().filter(is_held).collect() } else { Vec::new() }
    }
}
