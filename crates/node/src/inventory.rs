//! The pool's nodes and disks as administrators see them, and how they name one.

use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use weft_disk::IoMode;
use weft_fabric::{DiskState, DiskStatus, NodeStatus};

use crate::Error;
use crate::disk_option::{class_name, resolve};
use crate::disks::Pool;
use crate::limits::ID_PREFIX_BYTES_MIN;
use crate::store::{Kind, StoreRecord};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: String,
    pub name: String,
    /// Where its peers reach it. `None` on a node that is in no cluster.
    pub address: Option<SocketAddr>,
    pub rack: Option<String>,
    pub state: NodeState,
    pub down_seconds: Option<u64>,
    /// Whether it is the one that gave this answer.
    pub is_local: bool,
    /// How many it owns.
    pub shares: usize,
    pub volumes: usize,
    pub disks: usize,
    /// These two are the sums over its disks.
    pub total_bytes: u64,
    pub used_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Up,
    /// Its lease has ended.
    Down,
    /// It has its lease, but does not answer this node.
    Unreachable,
    Draining,
    Drained,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskInfo {
    pub id: String,
    /// The name and the id of its node.
    pub node: String,
    pub node_id: String,
    pub path: String,
    /// `fast` or `capacity`.
    pub class: String,
    pub state: DiskCondition,
    /// Why it has failed or is missing.
    pub problem: Option<String>,
    /// `ring` or `threads`, for a disk of the node that answers.
    pub io_mode: Option<String>,
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub is_scrubbing: bool,
    /// When its last complete scrub began.
    pub scrubbed_unix_seconds: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskCondition {
    Healthy,
    Failed,
    Missing,
    /// It or its node does not answer.
    Unreachable,
    Draining,
    Drained,
}

impl NodeInfo {
    pub fn answers(&self) -> bool {
        !matches!(self.state, NodeState::Down | NodeState::Unreachable)
    }

    /// By its name, its address with or without the port, or else the start of its id.
    pub fn find<'a>(nodes: &'a [Self], text: &str) -> Result<&'a Self, Error> {
        let wanted = text.trim().to_lowercase();
        let ip = wanted.trim_matches(['[', ']']).parse().ok();
        let is_at = |address: SocketAddr| wanted.parse() == Ok(address) || ip == Some(address.ip());
        let is_named = |node: &Self| node.name == wanted || node.address.is_some_and(is_at);
        only("node", text, nodes, is_named, |node| (&node.id, format!("{}, {}", node.name, word(node.state))))
    }
}

impl DiskInfo {
    pub fn answers(&self) -> bool {
        matches!(self.state, DiskCondition::Healthy | DiskCondition::Draining | DiskCondition::Drained)
    }

    /// By its path, which may be relative to the caller's directory, or else the start of its id.
    pub fn find<'a>(disks: &'a [Self], text: &str) -> Result<&'a Self, Error> {
        let spellings = [std::path::absolute(text).ok(), resolve(text.as_ref()).ok()];
        let is_named = |disk: &Self| spellings.iter().flatten().any(|path| path == Path::new(&disk.path));
        only("disk", text, disks, is_named, |disk| (&disk.id, format!("on {}, {}", disk.node, word(disk.state))))
    }
}

/// A state as JSON spells it.
pub fn word(state: impl std::fmt::Debug) -> String {
    format!("{state:?}").to_lowercase()
}

fn only<'a, T>(
    kind: &str,
    text: &str,
    all: &'a [T],
    is_named: impl Fn(&T) -> bool,
    describe: impl Fn(&'a T) -> (&'a String, String),
) -> Result<&'a T, Error> {
    let (mut found, prefix) = (Vec::from_iter(all.iter().filter(|it| is_named(it))), text.trim().to_lowercase());
    if found.is_empty() && prefix.len() >= ID_PREFIX_BYTES_MIN {
        found.extend(all.iter().filter(|it| describe(it).0.starts_with(&prefix)));
    }
    match found[..] {
        [one] => Ok(one),
        [] => Err(Error::NotFound(format!("there is no {kind} {text:?}; see weft {kind} list"))),
        _ => {
            let choices = Vec::from_iter(found.into_iter().map(describe).map(|(id, about)| format!("{id} ({about})")));
            Err(Error::Invalid(format!("{text:?} is ambiguous; give one of these ids: {}", choices.join(", "))))
        }
    }
}

/// In the order of their names.
pub fn node_infos(pool: &Pool, stores: &[StoreRecord]) -> Vec<NodeInfo> {
    let (fabric, disks) = (&pool.fabric, pool.all_disks());
    let holders = Vec::from_iter(stores.iter().map(|store| (fabric.holder(store.shard), store.kind())));
    let info = |node: NodeStatus| {
        let disks = || disks.iter().filter(|disk| disk.node == node.id);
        let [shares, volumes] = [Kind::Share, Kind::Volume]
            .map(|kind| holders.iter().filter(|&&held| held == (Some(node.id), kind)).count());
        let state = match node {
            NodeStatus { down_seconds: Some(_), .. } => NodeState::Down,
            NodeStatus { is_reached: false, .. } => NodeState::Unreachable,
            NodeStatus { is_draining: false, .. } => NodeState::Up,
            _ if shares + volumes > 0 || disks().any(|disk| disk.is_needed) => NodeState::Draining,
            _ => NodeState::Drained,
        };
        NodeInfo {
            id: node.id.to_string(),
            state,
            is_local: node.id == fabric.node(),
            shares,
            volumes,
            disks: disks().count(),
            total_bytes: disks().map(|disk| disk.capacity_bytes).sum(),
            used_bytes: disks().map(|disk| disk.used_bytes).sum(),
            name: node.name,
            address: node.address,
            rack: node.rack,
            down_seconds: node.down_seconds,
        }
    };
    let mut nodes = Vec::from_iter(fabric.nodes().into_iter().map(info));
    nodes.sort_by(|left, right| left.name.cmp(&right.name));
    nodes
}

/// Of all nodes, in the order of their names and paths.
pub fn disk_infos(pool: &Pool) -> Vec<DiskInfo> {
    let nodes = pool.fabric.nodes();
    let info = |disk: DiskStatus| {
        let state = match disk.state {
            DiskState::Failed(_) => DiskCondition::Failed,
            DiskState::Missing => DiskCondition::Missing,
            DiskState::Healthy if !disk.is_up => DiskCondition::Unreachable,
            DiskState::Healthy if !disk.is_draining => DiskCondition::Healthy,
            DiskState::Healthy if disk.is_needed => DiskCondition::Draining,
            DiskState::Healthy => DiskCondition::Drained,
        };
        let mode = pool.access.lock().get(&disk.id).and_then(|opened| opened.as_ref().ok().copied());
        DiskInfo {
            id: disk.id.to_string(),
            node: nodes.iter().find(|node| node.id == disk.node).map(|node| node.name.clone()).unwrap_or_default(),
            node_id: disk.node.to_string(),
            class: class_name(disk.class).into(),
            state,
            problem: pool.fault(&disk),
            io_mode: mode.map(|mode| match mode {
                IoMode::Ring => "ring".into(),
                IoMode::Threads => "threads".into(),
            }),
            total_bytes: disk.capacity_bytes,
            used_bytes: disk.used_bytes,
            is_scrubbing: disk.is_scrubbing,
            scrubbed_unix_seconds: disk.scrubbed_unix_seconds,
            path: disk.name,
        }
    };
    let mut disks = Vec::from_iter(pool.all_disks().into_iter().map(info));
    disks.sort_by(|left, right| (&left.node, &left.path).cmp(&(&right.node, &right.path)));
    disks
}
