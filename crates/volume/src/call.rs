//! What an attachment asks of a volume's owner and what it hears, on one node as between two.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weft_shard::Chunks;

use crate::reservation::{Action, Nexus, Outcome, Reservations};
use crate::{Error, Run};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub front: Front,
    pub nexus: Option<Nexus>,
    pub ticket: Ticket,
    pub doubt: Option<Doubt>,
    /// It has waited for its turn under the volume's rate limits.
    pub is_paid: bool,
    pub operation: Operation,
}

/// The node that a client is connected to, and the spell of its membership in which the client was last known to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Front {
    pub node: u64,
    pub session: u64,
}

/// Those that store something have their data beside the call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    /// Gives a new ticket.
    Renew(Fence),
    /// Waits for all changes that have been let in.
    Flush,
    Read {
        offset: u64,
        bytes: u32,
    },
    Map {
        offset: u64,
        bytes: u64,
    },
    Reservations,
    Write {
        offset: u64,
    },
    Zero {
        offset: u64,
        bytes: u64,
    },
    /// The data is the expected bytes, and then as many new ones.
    CompareAndWrite {
        offset: u64,
        once: Once,
    },
    Reserve {
        action: Box<Action>,
        once: Once,
    },
}

impl Operation {
    pub fn read_bytes(&self) -> usize {
        if let Self::Read { bytes, .. } = self { *bytes as usize } else { 0 }
    }

    pub fn is_change(&self) -> bool {
        matches!(self, Self::Write { .. } | Self::Zero { .. } | Self::CompareAndWrite { .. } | Self::Reserve { .. })
    }
}

/// Which changes that are still on their way must not land any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fence {
    All,
    /// Those of this round. All who lost a change in it ask at once, and it ends only once.
    Round(Round),
}

/// Names a request that must not run twice.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Once {
    pub slot: u8,
    pub id: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    pub epoch: u64,
    pub number: u64,
}

/// The right to change the volume, until the round ends or the ticket is too old.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    pub round: Round,
    /// By the owner's clock.
    pub issued: Duration,
}

/// The node through which the last change came, and how often that has been another one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Writer {
    pub node: Option<u64>,
    pub turn: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub ticket: Ticket,
    /// The writers' turn, if the call has just written.
    pub turn: Option<u64>,
}

/// Marks a change whose client may have given it up and gone on through another node. It passes only if no other node
/// has written since this turn, in which its attachment last did.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Doubt {
    pub turn: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Granted(Ticket),
    Flushed,
    /// Between nodes the chunks travel beside the reply.
    Data(#[serde(skip)] Chunks),
    Map(Vec<Run>),
    Reservations(Box<Reservations>),
    Changed(Grant),
    Reserved(Grant, Outcome),
}

/// Why a call has no reply.
#[derive(Debug, Serialize, Deserialize)]
pub enum Setback {
    /// For the client.
    Failed(Error),
    /// Nothing was done, since the ticket is no longer valid.
    Expired(Ticket),
    /// Nothing was done, since the lease that the call names has ended.
    Unleased,
    /// Nothing was done. Its turn comes after this time.
    Paced(Duration),
    /// No owner has answered. A change may have happened, and may still.
    Away,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<weft_shard::Error> for Setback {
    fn from(error: weft_shard::Error) -> Self {
        match error {
            weft_shard::Error::NoSpace => Error::NoSpace.into(),
            weft_shard::Error::Damaged(reason) => Error::Damaged(reason).into(),
            weft_shard::Error::Unavailable(_) | weft_shard::Error::Closed | weft_shard::Error::Miss => Self::Away,
        }
    }
}
