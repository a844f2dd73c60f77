//! What the fabric keeps in the coordinator.

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;

use crate::{Class, DiskId, Error, ExtentId, Sequence, ShardId, StreamKind};

pub(crate) const CLUSTER_KEY: &str = "cluster";
pub(crate) const DISK_PREFIX: &str = "disk/";
pub(crate) const EXTENT_PREFIX: &str = "extent/";

pub(crate) fn disk_key(disk: DiskId) -> String {
    format!("{DISK_PREFIX}{disk}")
}

pub(crate) fn owner_key(shard: ShardId) -> String {
    format!("shard/{shard}/owner")
}

pub(crate) fn checkpoint_key(shard: ShardId) -> String {
    format!("shard/{shard}/checkpoint")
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
    let number = |digits| u64::from_str_radix(digits, 16).ok();
    Some(ExtentId { shard: ShardId(number(shard)?), sequence: Sequence(number(sequence)?) })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub id: u64,
    /// Grows when the coordinator is rebuilt from the disks.
    pub incarnation: u64,
}

impl Record for Cluster {
    const NAME: &'static str = "cluster record";
    const VERSION: u8 = 1;
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskRecord {
    pub id: DiskId,
    /// Where it was last seen.
    pub name: String,
    pub class: Class,
}

impl Record for DiskRecord {
    const NAME: &'static str = "disk record";
    const VERSION: u8 = 1;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct OwnerRecord {
    pub epoch: u32,
}

impl Record for OwnerRecord {
    const NAME: &'static str = "owner record";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum State {
    /// Its files may not exist yet, and nothing was appended.
    Creating,
    Open,
    Sealed {
        length: u32,
    },
    /// The key stays until every file is deleted.
    Dropped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ExtentRecord {
    pub stream: StreamKind,
    /// Random, and known to no client.
    pub salt: u64,
    pub state: State,
    pub file_bytes: u32,
    /// Grows whenever `replicas` changes.
    pub layout: u32,
    /// Each holds everything that was acknowledged.
    pub replicas: Vec<DiskId>,
    /// The order to delete whatever these disks hold of the extent. Nothing is deleted without it.
    pub doomed: Vec<DiskId>,
}

impl Record for ExtentRecord {
    const NAME: &'static str = "extent record";
    const VERSION: u8 = 1;
}

impl ExtentRecord {
    /// Makes `kept` the replicas, and dooms the others.
    pub fn keep_only(&mut self, kept: Vec<DiskId>) {
        if kept != self.replicas {
            self.layout += 1;
            self.doomed.append(&mut self.replicas);
            self.doomed.retain(|disk| !kept.contains(disk));
            self.replicas = kept;
        }
    }
}
