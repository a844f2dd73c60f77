//! Replicated append-only extents.
//!
//! A [`Fabric`] is one node's part of the pool. A shard's [`Owner`] appends through [`Stream`]s and reads by [`Address`].
//! An append is acknowledged only when it and all earlier appends to its extent are on stable storage on every replica.
//! Once sealed, an extent never changes, though its replicas may.

mod append;
mod asking;
mod balance;
mod catalogue;
mod extent;
mod fabric;
mod following;
mod gossip;
mod guest;
mod health;
mod heat;
mod host;
mod joining;
mod label;
mod leaving;
mod limits;
mod member;
mod migrate;
mod mirror;
mod overhaul;
mod owner;
mod placement;
mod plan;
mod pool;
mod rebuild;
mod reckoning;
mod recovery;
mod repair;
pub mod request;
mod rewrite;
mod roster;
mod scrub;
mod session;
mod stock;
mod store;
mod stream;
mod succession;
mod tail;
mod upkeep;
mod walk;

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

pub use append::{APPEND_BYTES_MAX, checksum};
pub use catalogue::{EXTENT_PREFIX, ExtentRecord, KEPT_PREFIX, State as ExtentState};
pub use extent::{Extent, ExtentStatus};
pub use fabric::{Access, Fabric, Options, Peering};
pub use guest::ExtentMark;
pub use health::{DiskState, DiskStatus, Health, NodeStatus};
pub use joining::DiskConfig;
pub use label::LABEL_NAME;
pub use leaving::{Leaver, removed_disks};
pub use migrate::Migration;
pub use owner::Owner;
pub use pool::Room;
pub use rebuild::{Keys, Progress, Rebuild, Verdict};
pub use stock::{Audit, Stock};
pub use stream::{Appended, Stream};
pub use succession::Task;
pub use walk::{Found, Step, Walk};

pub const COPIES_MAX: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DiskId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// An extent's number within its shard: the epoch that made it, then a counter. It only grows, and is never 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sequence(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExtentId {
    pub shard: ShardId,
    pub sequence: Sequence,
}

impl ShardId {
    fn extents(self) -> RangeInclusive<ExtentId> {
        ExtentId { shard: self, sequence: Sequence(0) }..=ExtentId { shard: self, sequence: Sequence(u64::MAX) }
    }
}

/// A byte of one of a shard's extents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub extent: Sequence,
    pub offset: u32,
}

impl Address {
    pub fn plus(self, bytes: u32) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Class {
    Fast,
    Capacity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    Journal,
    Data,
    Index,
}

/// How many copies a shard asks for. It gets fewer while there are fewer healthy places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Copies {
    /// Two, as soon as there are two places.
    Auto,
    Exactly(u8),
}

impl Copies {
    /// The copies that a shard gets while there are this many healthy places.
    pub fn within(self, places: usize) -> usize {
        let asked = match self {
            Self::Auto => 2,
            Self::Exactly(count) => count.min(COPIES_MAX),
        };
        usize::from(asked).min(places).max(1)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the disks are full")]
    NoSpace,
    /// Every copy is wrong. Trying again will not help.
    #[error("{0}")]
    Damaged(String),
    /// Every disk that should have it is there and none gives a right copy, but some gave an error, which may pass.
    #[error("{0}")]
    Unreadable(String),
    /// A disk that is needed is gone or does not answer. A change may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// The shard was closed or has a later owner, or the fabric is open only for reading.
    #[error("this owner may no longer change the shard")]
    Fenced,
    /// The disks and the coordinator do not belong together, or a step would endanger data. An administrator must act.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Coordinator(#[from] weft_coordinator::Error),
    #[error(transparent)]
    Record(#[from] weft_coordinator::record::Error),
}

impl fmt::Display for ShardId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl fmt::Display for DiskId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl fmt::Display for ExtentId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.shard, self.sequence)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "byte {} of extent {}", self.offset, self.extent)
    }
}
