//! What the fabric keeps in the coordinator.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;

use crate::{Class, Copies, DiskId, DiskState, Error, ExtentId, NodeId, Sequence, ShardId, StreamKind};

pub(crate) const CLUSTER_KEY: &str = "cluster";
/// Written only so that a node can wait until it has seen the write.
pub(crate) const BARRIER_KEY: &str = "barrier";
/// Written with each order to drain, so that no two are judged on the same state.
pub(crate) const DRAIN_KEY: &str = "drain";
/// Written to ask for a scrub.
pub(crate) const SCRUB_KEY: &str = "scrub";
pub(crate) const NODE_PREFIX: &str = "node/";
pub(crate) const ALIVE_PREFIX: &str = "alive/";
pub(crate) const DISK_PREFIX: &str = "disk/";
pub(crate) const OWNER_PREFIX: &str = "owner/";
pub(crate) const COPIES_PREFIX: &str = "copies/";
pub(crate) const CHECKPOINT_PREFIX: &str = "checkpoint/";
pub const EXTENT_PREFIX: &str = "extent/";
/// For the few small keys of the layers above that belong to no shard. Every disk has a copy, for a recovery.
pub const KEPT_PREFIX: &str = "kept/";

pub(crate) fn node_key(node: NodeId) -> String {
    format!("{NODE_PREFIX}{node}")
}

/// Ends with the node's lease. Its revision is the node's session.
pub(crate) fn alive_key(node: NodeId) -> String {
    format!("{ALIVE_PREFIX}{node}")
}

pub(crate) fn disk_key(disk: DiskId) -> String {
    format!("{DISK_PREFIX}{disk}")
}

pub(crate) fn scrub_key(disk: DiskId) -> String {
    format!("{SCRUB_KEY}/{disk}")
}

pub(crate) fn owner_key(shard: ShardId) -> String {
    format!("{OWNER_PREFIX}{shard}")
}

pub(crate) fn copies_key(shard: ShardId) -> String {
    format!("{COPIES_PREFIX}{shard}")
}

pub(crate) fn checkpoint_key(shard: ShardId) -> String {
    format!("{CHECKPOINT_PREFIX}{shard}")
}

pub(crate) fn extent_key(extent: ExtentId) -> String {
    format!("{EXTENT_PREFIX}{extent}")
}

pub(crate) fn parse_extent_key(key: &str) -> Result<ExtentId, Error> {
    let parsed = key.strip_prefix(EXTENT_PREFIX).and_then(parse_extent_id);
    parsed.ok_or_else(|| Error::Damaged(format!("the coordinator has a malformed key {key:?}")))
}

pub(crate) fn parse_extent_id(text: &str) -> Option<ExtentId> {
    let (shard, sequence) = text.split_once('-')?;
    Some(ExtentId { shard: parse_shard_id(shard)?, sequence: Sequence(u64::from_str_radix(sequence, 16).ok()?) })
}

pub(crate) fn parse_shard_id(text: &str) -> Option<ShardId> {
    u64::from_str_radix(text, 16).ok().map(ShardId)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub id: u64,
    /// Grows when the coordinator is rebuilt from the disks or moved to etcd, either of which renumbers its revisions.
    pub incarnation: u64,
}

impl Record for Cluster {
    const NAME: &'static str = "cluster record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub id: NodeId,
    pub name: String,
    pub rack: Option<String>,
    /// Where its peers reach it.
    pub address: Option<SocketAddr>,
    pub is_draining: bool,
}

impl Record for NodeRecord {
    const NAME: &'static str = "node record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct AliveRecord {
    /// It is handing its shards over, and takes no others.
    pub is_stopping: bool,
}

impl Record for AliveRecord {
    const NAME: &'static str = "session record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Duty {
    Serving,
    Draining,
    /// The key stays, so that the disk is known if it turns up again.
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskRecord {
    pub id: DiskId,
    pub node: NodeId,
    /// Where it was last seen.
    pub name: String,
    pub class: Class,
    pub device: u64,
    /// As its node last found it.
    pub state: DiskState,
    pub duty: Duty,
}

impl Record for DiskRecord {
    const NAME: &'static str = "disk record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ScrubRecord {
    /// Of the last pass, or else when the disk joined.
    pub started_unix_seconds: i64,
    /// Where the pass goes on, until it has ended.
    pub next: Option<ExtentId>,
    pub has_ended_once: bool,
}

impl Record for ScrubRecord {
    const NAME: &'static str = "scrub record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct OwnerRecord {
    pub epoch: u32,
    /// While it has a lease, no other node may start an epoch.
    pub holder: NodeId,
}

impl Record for OwnerRecord {
    const NAME: &'static str = "owner record";
    const VERSION: u8 = 1;
}

impl Record for Copies {
    const NAME: &'static str = "number of copies";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Its files may not exist yet, and nothing was appended.
    Creating,
    Open,
    Sealed {
        length: u32,
        /// From here on a crash may have torn appends, so a hole is no sign of damage.
        acknowledged: u32,
    },
    /// The key stays until every file is deleted.
    Dropped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtentRecord {
    pub stream: StreamKind,
    /// Random, and known to no client.
    pub salt: u64,
    pub state: State,
    pub file_bytes: u32,
    pub replicas: Vec<DiskId>,
    /// Those of `replicas` that missed the seal or lost their file. They may be read, but do not count as copies.
    pub lagging: Vec<DiskId>,
    /// Where a copy is being made.
    pub incoming: Option<DiskId>,
    /// The order to delete whatever these disks hold of the extent. Nothing is deleted without it.
    pub doomed: Vec<DiskId>,
    /// Some append was found intact on no replica.
    pub is_damaged: bool,
}

impl Record for ExtentRecord {
    const NAME: &'static str = "extent record";
    const VERSION: u8 = 1;
}

impl ExtentRecord {
    /// Every disk that may have a file of it.
    pub fn disks(&self) -> impl Iterator<Item = DiskId> {
        self.replicas.iter().chain(&self.incoming).chain(&self.doomed).copied()
    }

    pub fn doom(&mut self, disk: DiskId) {
        self.forget(disk);
        self.doomed.push(disk);
    }

    pub fn forget(&mut self, disk: DiskId) {
        for list in [&mut self.replicas, &mut self.lagging, &mut self.doomed] {
            list.retain(|&other| other != disk);
        }
        self.incoming.take_if(|other| *other == disk);
    }
}
