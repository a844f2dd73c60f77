//! A shard: one ordered map of small items and of byte ranges, kept in the fabric by one owner at a time.
//!
//! Changes are atomic and go through the journal. Checkpoints store them in the index, whose pages are read on demand.
//! An [`Engine`] holds a node's shards, with the memory, the space and the cleaner that they share.

mod cache;
mod check;
mod checkpoint;
mod cleaner;
mod config;
mod engine;
mod entry;
mod fetch;
mod footprint;
mod fragmented;
mod guest;
mod in_flight;
mod index;
mod janitor;
mod journal;
mod key;
mod load;
mod manifest;
mod mover;
mod pointer;
mod prepare;
mod read_ahead;
mod record;
mod resources;
mod salvage;
mod shard;
mod statistics;
mod survey;
mod view;

pub use check::Report;
pub use config::{Config, IO_BYTES_MAX, ITEM_BYTES_MAX};
pub use engine::Engine;
pub use entry::Item;
pub use fetch::{Chunks, Located};
pub use guest::Pointers;
pub use key::Key;
pub use prepare::Prepared;
pub use resources::{Intent, Space};
pub use shard::{Answer, Shard};
pub use statistics::{Activity, Statistics};
pub use survey::Survey;
pub use view::{Transaction, View};
pub use weft_fabric::{Copies, Sequence, ShardId};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error("the pool is full")]
    NoSpace,
    /// The disks that should have it are there, and none gives a right copy.
    #[error("{0}")]
    Damaged(String),
    /// A change may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// The shard was stopped, deleted or opened anew. A change may or may not have happened.
    #[error("the shard is closed")]
    Closed,
    /// Only inside [`Shard::read`] and [`Shard::change`], which load the page and run the closure again.
    #[error("an index page is not in memory")]
    Miss,
}

impl From<weft_fabric::Error> for Error {
    fn from(error: weft_fabric::Error) -> Self {
        match error {
            weft_fabric::Error::NoSpace => Self::NoSpace,
            weft_fabric::Error::Fenced => Self::Closed,
            weft_fabric::Error::Damaged(reason) | weft_fabric::Error::Unreadable(reason) => Self::Damaged(reason),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

impl From<weft_coordinator::record::Error> for Error {
    fn from(error: weft_coordinator::record::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<postcard::Error> for Error {
    fn from(error: postcard::Error) -> Self {
        Self::Damaged(format!("a stored entry is malformed: {error}"))
    }
}
