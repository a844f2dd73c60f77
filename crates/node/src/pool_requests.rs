//! What can be asked of a node about the pool's nodes and disks, which are named by their whole ids.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weft_fabric::{DiskId, Health, Leaver, NodeId, NodeStatus};

use crate::findings::ETCD_UNREACHABLE;
use crate::inventory::{disk_infos, node_infos};
use crate::limits::REPORT_PATIENCE;
use crate::node::poll;
use crate::store::Kind;
use crate::{DiskInfo, DiskOption, Error, Node, NodeInfo};

/// What is drained or removed, by id.
#[derive(Clone, Debug)]
pub enum Part {
    Node(String),
    Disk(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drain {
    /// False if none was ordered, or it was called off.
    pub is_ordered: bool,
    /// Its data is moved, and it owns no share.
    pub is_done: bool,
    pub remaining_bytes: u64,
    pub remaining_shares: usize,
    pub remaining_volumes: usize,
    /// What holds it up, if it makes no progress.
    pub obstacle: Option<String>,
    /// The obstacle stays until somebody acts.
    pub needs_help: bool,
}

impl Node {
    pub async fn nodes(self: &Arc<Self>) -> Vec<NodeInfo> {
        self.run(async |node| node_infos(&node.storage.pool, &node.records())).await
    }

    pub async fn disks(self: &Arc<Self>) -> Vec<DiskInfo> {
        self.run(async |node| disk_infos(&node.storage.pool)).await
    }

    pub async fn add_disk(self: &Arc<Self>, on: String, disk: DiskOption) -> Result<DiskInfo, Error> {
        self.run(async move |node| {
            let id = node.add_disk_on(node.known_node(&on)?.id, disk).await?.to_string();
            node.fabric().catch_up().await?;
            // Another node's disk counts as up from that node's next report on.
            let find = || disk_infos(&node.storage.pool).into_iter().find(|disk| disk.id == id);
            poll(REPORT_PATIENCE, || find().is_some_and(|disk| disk.answers())).await;
            find().ok_or_else(|| Error::Failed("the disk was removed again; see weft disk list".into()))
        })
        .await
    }

    pub async fn start_drain(self: &Arc<Self>, part: Part) -> Result<Drain, Error> {
        self.run(async move |node| {
            let leaver = node.leaver(&part)?;
            let drain = node.progress(leaver).await;
            if drain.is_ordered {
                return Ok(drain);
            }
            node.fabric().drain(leaver).await?;
            Ok(node.progress(leaver).await)
        })
        .await
    }

    pub async fn drain(self: &Arc<Self>, part: Part) -> Result<Drain, Error> {
        self.run(async move |node| Ok(node.progress(node.leaver(&part)?).await)).await
    }

    pub async fn cancel_drain(self: &Arc<Self>, part: Part) -> Result<(), Error> {
        self.run(async move |node| {
            node.fabric().catch_up().await?;
            let leaver = node.leaver(&part)?;
            let disk = node.fabric().disks().into_iter().find(|disk| leaver == Leaver::Disk(disk.id));
            if let Some(host) = disk.and_then(|disk| node.status_of(disk.node)).filter(|host| host.is_draining) {
                let remedy = format!("call that off with weft node drain {} --cancel", host.id);
                return Err(Error::Invalid(format!("all of node {} is being drained; {remedy}", host.name)));
            }
            Ok(node.fabric().resume(leaver).await?)
        })
        .await
    }

    /// With `is_forced`, one that is down need not be drained, and takes its copies with it.
    pub async fn remove(self: &Arc<Self>, part: Part, is_forced: bool) -> Result<(), Error> {
        self.run(async move |node| {
            let leaver = node.leaver(&part)?;
            node.fabric().remove(leaver, is_forced).await?;
            node.storage.pool.forget_removed().await
        })
        .await
    }

    pub async fn start_scrub(self: &Arc<Self>) -> Result<(), Error> {
        self.run(async |node| Ok(node.fabric().start_scrubbing().await?)).await
    }

    pub(crate) fn name_of(&self, node: NodeId) -> Option<String> {
        self.status_of(node).map(|node| node.name)
    }

    pub(crate) fn known_node(&self, id: &str) -> Result<NodeStatus, Error> {
        let node = u64::from_str_radix(id, 16).ok().and_then(|id| self.status_of(NodeId(id)));
        node.ok_or_else(|| Error::NotFound(format!("no node has the id {id:?}; see weft node list")))
    }

    fn status_of(&self, id: NodeId) -> Option<NodeStatus> {
        self.fabric().nodes().into_iter().find(|node| node.id == id)
    }

    fn leaver(&self, part: &Part) -> Result<Leaver, Error> {
        match part {
            Part::Node(_) if !self.fabric().is_clustered() => {
                Err(Error::Invalid("this node is in no cluster, so no other could take its data".into()))
            }
            Part::Node(id) => Ok(Leaver::Node(self.known_node(id)?.id)),
            // A missing one is no longer listed once its drain is done.
            Part::Disk(id) => match u64::from_str_radix(id, 16).map(DiskId) {
                Ok(disk) if self.fabric().has_disk(disk) => Ok(Leaver::Disk(disk)),
                _ => Err(Error::NotFound(format!("no disk has the id {id:?}; see weft disk list"))),
            },
        }
    }

    async fn progress(&self, leaver: Leaver) -> Drain {
        let fabric = self.fabric();
        let mut held = self.records();
        held.retain(|store| fabric.holder(store.shard).map(Leaver::Node) == Some(leaver));
        let [remaining_shares, remaining_volumes] =
            [Kind::Share, Kind::Volume].map(|kind| held.iter().filter(|store| store.kind() == kind).count());
        let (is_ordered, remaining_bytes) = (fabric.is_draining(leaver), fabric.remaining_bytes(leaver).await);
        let is_done = is_ordered && remaining_bytes == 0 && held.is_empty();
        let obstacle = if is_ordered && !is_done { self.obstacle(&fabric.health().await) } else { None };
        let needs_help = obstacle.is_some_and(|(_, needs_help)| needs_help);
        let obstacle = obstacle.map(|(obstacle, _)| obstacle.into());
        Drain { is_ordered, is_done, remaining_bytes, remaining_shares, remaining_volumes, obstacle, needs_help }
    }

    fn obstacle(&self, health: &Health) -> Option<(&'static str, bool)> {
        let is_silent = |node: &NodeStatus| !node.is_reached && !node.is_draining;
        Some(if !self.hears_coordinator(health) {
            (ETCD_UNREACHABLE, true)
        } else if health.awaited_bytes > 0 {
            ("some copies are on a node that does not answer; start it, or wait until they are made again", false)
        } else if health.unplaced_bytes > 0 && self.fabric().nodes().iter().any(is_silent) {
            ("a node that is needed for the copies does not answer; bring it back, or add another", true)
        } else if health.unplaced_bytes > 0 {
            ("there is no room for the copies elsewhere; add a disk or a node, or delete files", true)
        } else if health.lost_extents > 0 {
            ("some data has no copy that answers; bring its disks back, or give it up with --force", true)
        } else if health.damaged_extents > 0 {
            ("no copy of damaged data is given up; run weft scrub, or accept the damage with remove --force", true)
        } else {
            return None;
        })
    }
}
