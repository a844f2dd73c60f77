//! What the fabrics of two nodes say to each other. A node says the same to its own disks, without encoding it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_coordinator::record::Record;

use crate::member::Size;
use crate::{DiskId, Error, ExtentId, NodeId, ShardId};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Report,
    /// The receiver first waits until it has seen `revision`.
    Replica {
        disk: DiskId,
        extent: ExtentId,
        revision: Revision,
        operation: Operation,
    },
}

impl Record for Request {
    const NAME: &'static str = "request";
    const VERSION: u8 = 1;
}

/// Those with an epoch need the replica's permit, which `Create` and `Fence` give to that epoch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Operation {
    /// With `is_zeroed`, a new file is written once beforehand, so that no later flush has to change its metadata.
    Create {
        epoch: u32,
        is_zeroed: bool,
    },
    Append {
        epoch: u32,
        offset: u32,
    },
    /// Succeeds if no later epoch has fenced the replica.
    Confirm {
        epoch: u32,
    },
    /// Waits for the appends under way and flushes. Gives a length past which the replica has none.
    Fence {
        epoch: u32,
    },
    /// Marks the end, gives the file its final size and ends the permit.
    Seal {
        epoch: u32,
        length: u32,
        acknowledged: u32,
        file_bytes: u32,
    },
    Read {
        offset: u32,
        bytes: u32,
        is_background: bool,
    },
    /// Overwrites sectors with what they should hold.
    Mend {
        offset: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Report(Report),
    Replica(Result<u32, Fault>),
}

impl Record for Reply {
    const NAME: &'static str = "reply";
    const VERSION: u8 = 1;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub node: NodeId,
    pub has_lease: bool,
    /// The live nodes that do not answer it.
    pub unreached: Vec<NodeId>,
    /// Those that answer.
    pub disks: BTreeMap<DiskId, Size>,
    /// What the shards that it owns hold, with every copy.
    pub live_bytes: u64,
    pub repaired_bytes_per_second: u64,
    /// The shards that follow their clients, and have some connected to it.
    pub attended: Vec<ShardId>,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Fault {
    #[error("the disk is full")]
    NoSpace,
    /// The epoch has no permit, or the disk should have no such replica.
    #[error("the replica takes no such change any more")]
    Refused,
    /// The disk was asked, and gave an error.
    #[error("{0}")]
    Io(String),
    /// Says nothing about the replica. A change may happen yet.
    #[error("{0}")]
    Unreachable(String),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        if let Fault::NoSpace = fault { Self::NoSpace } else { Self::Unavailable(fault.to_string()) }
    }
}
