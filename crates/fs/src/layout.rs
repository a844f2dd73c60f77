//! Where a file system lies in its shard's index, and the items that describe the whole of it.
//!
//! Items are in postcard's format, where integers are varints. The superblock's version covers all of them.

use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_shard::{Key, Transaction, View};

use crate::error::{Error, Result};
use crate::limits::NAME_CHARGE_BYTES;

/// The first part of a key. 7 is kept for named streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// Object 0, with the offsets in [`Root`].
    Root = 0,
    /// Object 0, by inode number.
    Inodes = 1,
    /// By directory and cookie.
    Entries = 2,
    /// By inode and byte.
    Data = 3,
    /// Of symbolic links. Object 0, by inode number.
    Targets = 4,
    /// Object 0, by slot.
    Retries = 5,
    /// By inode: its ACL and its extended attributes.
    Extras = 6,
    /// Client machines, and their locks, reservations and delegations.
    Holds = 8,
    /// Files that are kept without a name. Object 0, by inode number, with empty items.
    Orphans = 9,
}

/// One past the last offset of an object.
pub(crate) const OFFSET_END: u64 = 1 << 63;
/// Where an inode's extras lie. The offsets after the ACL's are kept for DOS attributes.
pub(crate) const ACL_OFFSET: u64 = 0;
pub(crate) const XATTR_HEADS_OFFSET: u64 = 1 << 8;
pub(crate) const XATTR_VALUES_OFFSET: u64 = 1 << 16;

impl Space {
    pub fn key(self, object: u64, offset: u64) -> Key {
        Key::new(self as u8, object, offset)
    }
}

pub(crate) enum Root {
    Superblock = 0,
    Totals = 1,
    Description = 2,
    /// Only in the top of a distributed share.
    Intents = 3,
    /// Only in its parts.
    LastIntent = 4,
}

impl Root {
    pub fn key(self) -> Key {
        Space::Root.key(0, self as u64)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Superblock {
    /// Secret, so that no client can choose names that collide.
    pub hash_key: [u8; 16],
}

impl Record for Superblock {
    const NAME: &'static str = "file system";
    const VERSION: u8 = 1;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    /// The newest inode's number. None is used twice.
    pub last_inode: u64,
    pub inodes: u64,
    pub names: u64,
    /// File data without its holes, the targets of symbolic links, and what extended attributes are charged.
    pub bytes: u64,
}

impl Totals {
    pub fn load(view: &mut View) -> Result<Self> {
        decode(&view.get(Root::Totals.key())?.ok_or_else(|| damaged("its totals are missing"))?)
    }

    /// What counts against the quota.
    pub fn charged_bytes(&self) -> u64 {
        self.bytes + self.names * NAME_CHARGE_BYTES
    }
}

/// A directory entry with the longest name is the largest item that [`put`] stores.
const ENCODED_BYTES_MAX: usize = 272;

pub(crate) fn put(txn: &mut Transaction, key: Key, item: &impl Serialize) -> Result<()> {
    let buffer = &mut [0; ENCODED_BYTES_MAX];
    Ok(txn.put(key, postcard::to_slice(item, buffer).expect("every item fits"))?)
}

pub(crate) fn decode<'a, T: Deserialize<'a>>(item: &'a [u8]) -> Result<T> {
    postcard::from_bytes(item).map_err(|_| damaged("an item is malformed"))
}

/// Shows `visit` the offset and bytes of each item in a range of one object, until it gives false or an error.
pub(crate) fn scan(
    view: &mut View,
    from: Key,
    count: u64,
    mut visit: impl FnMut(u64, &[u8]) -> Result<bool>,
) -> Result<()> {
    let mut last = Ok(true);
    view.scan(from, count.min(OFFSET_END - from.offset()), |key, item| {
        last = visit(key.offset(), item);
        if last == Ok(true) { std::ops::ControlFlow::Continue(()) } else { std::ops::ControlFlow::Break(()) }
    })?;
    last.map(drop)
}

#[cold]
pub(crate) fn damaged(how: &str) -> Error {
    Error::Io(format!("the file system is damaged: {how}; stop the node and run weft check"))
}
