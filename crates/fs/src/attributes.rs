//! What callers see of an inode, and what they may ask to change.

use serde::{Deserialize, Serialize};

use crate::Ace;

pub(crate) const NANOS_PER_SECOND: u32 = 1_000_000_000;

/// The order is stored in directory entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Block,
    Character,
    Socket,
    Fifo,
}

/// Since 1970. `nanos` is below a second, and counts forward also when `seconds` is negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn from_unix_nanos(nanos: i64) -> Self {
        let second = i64::from(NANOS_PER_SECOND);
        Self { seconds: nanos.div_euclid(second), nanos: nanos.rem_euclid(second) as u32 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub inode: u64,
    pub kind: Kind,
    /// The low twelve bits of `st_mode`.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub size_bytes: u64,
    /// Without holes, and before compression.
    pub used_bytes: u64,
    pub device: Device,
    /// Reads do not change it.
    pub atime: Time,
    /// Differs after every write, whatever the clock does.
    pub mtime: Time,
    /// Grows with every change, whatever the clock does.
    pub ctime: Time,
    pub birth: Time,
    /// Grows with every change, and never names two states, even if a crash lost unstable writes.
    pub change: u64,
}

/// An inode just before and just after an operation, with nothing in between.
///
/// The answer to a retry has no `before`, and no `after` either if the inode is gone by now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub before: Option<Attributes>,
    pub after: Option<Attributes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NewTime {
    /// By the server's clock.
    Now,
    At(Time),
}

/// `None` leaves an attribute as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size_bytes: Option<u64>,
    pub atime: Option<NewTime>,
    pub mtime: Option<NewTime>,
    /// Decides the nine permission bits, whatever `mode` says. A new inode that is given one inherits nothing.
    pub acl: Option<Vec<Ace>>,
    /// Taken from the mode of a new inode that has no ACL, given or inherited. Otherwise it is ignored.
    pub umask: Option<u32>,
}
