//! Floating addresses: clients mount them, and they move to a live node when theirs fails.
//!
//! One key of the coordinator names each address's holder. A live holder gives an address away itself, and any node
//! reassigns those of a node whose lease has ended. No data depends on there being only one holder, since every node
//! serves every share: two holders only confuse the network, until the kernel of the stale one drops the address.

mod address;
mod announce;
mod connections;
mod holding;
mod interfaces;
mod limits;
mod listeners;
mod peers;
mod records;
mod requests;
mod spread;
mod steering;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;
use weft_fabric::Fabric;
use weft_transport::{Handler, Network, Peers, Service};

pub use address::FloatingAddress;
pub use connections::Connections;
pub use interfaces::floating_here;
pub use listeners::Listeners;
pub use requests::AddressInfo;

use crate::limits::HANDOVER_PATIENCE;
use crate::node::poll;
use connections::Connection;
use holding::Keeper;
use limits::RELEASE_PATIENCE;
use records::{Offer, Stance, Table};

pub struct Floating {
    fabric: Arc<Fabric>,
    peers: Option<Arc<Peers>>,
    connections: Arc<Connections>,
    state: Mutex<State>,
    /// For the keeper: something that it goes by has changed.
    news: Notify,
    /// From the keeper: the offer has changed.
    progress: Notify,
}

#[derive(Default)]
struct State {
    /// As the keeper last found it. The coordinator has it a moment later.
    offer: Offer,
    /// Those that are being given away, and are no longer held although the table says so.
    leaving: BTreeSet<IpAddr>,
    /// The connections of each address's last holder.
    clients: BTreeMap<IpAddr, Vec<Connection>>,
    /// The newest that a peer has shown.
    heard: Table,
    /// When this node, having no lease, last asked its peers for their tables and enough of them answered.
    vouched: Option<Instant>,
    is_stopping: bool,
    is_stopped: bool,
}

impl Floating {
    /// A single node holds its addresses when this returns. The background work runs on the calling core.
    pub async fn start(fabric: Arc<Fabric>, peers: Option<Arc<Peers>>, listeners: Listeners) -> Arc<Self> {
        let (state, news, progress) = Default::default();
        let this =
            Arc::new(Self { fabric, peers, connections: listeners.nfs.connections.clone(), state, news, progress });
        let mut keeper = Keeper::new(this.clone(), listeners);
        keeper.round().await;
        tokio::task::spawn_local(keeper.run());
        tokio::task::spawn_local(this.clone().steer());
        if let Some(peers) = &this.peers {
            peers.serve(Service::Addresses, Arc::downgrade(&this) as Weak<dyn Handler>);
            tokio::task::spawn_local(this.clone().tell_peers());
        }
        this
    }

    /// Gives this node's addresses to the others, as far as they can hold them.
    pub async fn hand_over_all(&self) {
        self.change(|state| state.is_stopping = true);
        let is_done = || {
            let is_offered = self.state.lock().offer.0.values().any(Stance::is_able);
            !is_offered && (!self.fabric.has_lease() || !self.has_any_to_give())
        };
        poll(HANDOVER_PATIENCE, is_done).await;
    }

    /// Takes what is left off the interfaces.
    pub async fn stop(&self) {
        self.change(|state| state.is_stopped = true);
        poll(RELEASE_PATIENCE, || self.connections.held().is_empty()).await;
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.news.notify_one();
    }

    fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped || self.fabric.is_read_only()
    }

    /// The newest that this node knows of. What a newer release wrote is left to the nodes that can read it.
    fn table(&self) -> Table {
        let (stored, state) = (Table::load(&self.fabric).unwrap_or_default(), self.state.lock());
        if state.heard.revision > stored.revision { state.heard.clone() } else { stored }
    }
}
