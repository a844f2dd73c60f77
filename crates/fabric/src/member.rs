//! A disk of the pool, on any node, as this node sees it at one moment.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_transport::Turns;

use crate::catalogue::DiskRecord;
use crate::store::Store;
use crate::{Class, DiskId, NodeId, StreamKind};

/// Repair leaves this fraction of a disk free, so that it cannot take the room that deleting needs.
const FREE_FRACTION_MIN: u64 = 10;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Size {
    /// How far clients may fill the disk.
    pub capacity_bytes: u64,
    /// How far the node's own work may. It is higher where the host has more room than Weft means to take.
    pub limit_bytes: u64,
}

/// In the order in which replicas are worth asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Sound,
    /// It works, and is being drained.
    Leaving,
    /// It does not answer, but is expected back.
    Away,
    /// Failed, missing, or away for so long that its copies are made again.
    Gone,
    Removed,
}

/// No two copies share one: a node, or a device while only one node has disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(pub NodeId, pub u64);

/// Copies are on different ones where there are enough. A place without a rack is one of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rack {
    Named(u64),
    Only(Place),
}

#[derive(Clone)]
pub(crate) struct Member {
    pub record: Arc<DiskRecord>,
    pub revision: Revision,
    pub standing: Standing,
    /// By the coordinator alone, so that no node judges this by whom it happens to reach.
    pub may_copy: bool,
    pub place: Place,
    pub rack: Rack,
    pub size: Size,
    /// By the files that the coordinator lists, and those that this node is about to list.
    pub used_bytes: u64,
    pub route: Route,
    pub pulse: Arc<Pulse>,
}

#[derive(Clone)]
pub(crate) enum Route {
    Local(Arc<Store>),
    Remote(SocketAddr),
    None,
}

/// What those who wait for a disk look at.
#[derive(Default)]
pub(crate) struct Pulse {
    pub answers: AtomicU64,
    /// How often it has come under suspicion.
    pub alarms: AtomicU64,
    /// How often it was late, lately.
    pub strikes: AtomicU32,
    /// On the way to it, if it is on another node.
    pub turns: Turns,
}

impl Member {
    pub fn id(&self) -> DiskId {
        self.record.id
    }

    pub fn is_up(&self) -> bool {
        self.standing <= Standing::Leaving
    }

    pub fn store(&self) -> Option<&Arc<Store>> {
        if let Route::Local(store) = &self.route { Some(store) } else { None }
    }

    pub fn free_bytes(&self) -> u64 {
        self.size.capacity_bytes.saturating_sub(self.used_bytes)
    }

    /// What copies of existing data may take.
    pub fn spare_bytes(&self) -> u64 {
        self.free_bytes().saturating_sub(self.size.capacity_bytes / FREE_FRACTION_MIN)
    }

    pub fn is_too_slow_for(&self, stream: StreamKind) -> bool {
        stream != StreamKind::Data && self.record.class != Class::Fast
    }
}
