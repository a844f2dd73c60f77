//! What a client can be told. That a volume has no owner for now is not among it: the request waits.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::ATTACHMENTS_MAX;
use crate::reservation::Denial;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("the range is not inside the volume")]
    OutOfRange,
    #[error("the request is longer than the limit")]
    TooLarge,
    #[error("the pool is full")]
    NoSpace,
    #[error("{0}")]
    Damaged(String),
    #[error("a SCSI reservation forbids it")]
    Denied(Denial),
    /// `offset` counts from the start of the range.
    #[error("the stored bytes differ from the expected ones at {offset}")]
    Miscompare { offset: u32 },
    /// The connection must be closed without an answer: a change may or may not have happened.
    #[error(transparent)]
    Ended(Ending),
}

/// Why a client is not attached, or no longer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Ending {
    #[error("the volume is deleted")]
    Deleted,
    #[error("its address is not on the volume's list; to admit it, add --allow {0}")]
    NotAdmitted(IpAddr),
    #[error("the volume asks for a CHAP secret, which only iSCSI can prove")]
    Unproven,
    #[error("the volume has {ATTACHMENTS_MAX} connections through this node, which is the limit")]
    Crowded,
    #[error("it has closed its connection")]
    Disconnected,
    #[error("this node was held up while the volume was written through another, so its requests may be outdated")]
    Overtaken,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum OpenError {
    #[error("its shard holds no volume")]
    Missing,
    #[error(transparent)]
    Record(#[from] weft_coordinator::record::Error),
    #[error(transparent)]
    Shard(#[from] weft_shard::Error),
}
