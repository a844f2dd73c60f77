//! Directory entries.
//!
//! An entry's offset in its directory is also its listing cookie, and stays the same while the entry exists. The high
//! bits are the hash of the case-folded name; the low bits tell apart the names that share it.

use serde::{Deserialize, Serialize};
use weft_shard::{Transaction, View};

use crate::acl::EXECUTE;
use crate::error::{Error, Result};
use crate::fold::hash_name;
use crate::inode::{Body, Inode};
use crate::layout::{self, Space};
use crate::limits::{LINKS_MAX, NAME_BYTES_MAX};

use crate::{Caller, Fs, Kind};

/// So a directory holds at most this many names that differ only in case.
pub(crate) const SLOTS: u64 = 1 << 12;

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry<'a> {
    pub inode: u64,
    pub kind: Kind,
    pub name: &'a [u8],
}

/// A name that may be stored or looked up, with its hash.
#[derive(Clone, Copy)]
pub(crate) struct Name<'a> {
    pub bytes: &'a [u8],
    /// Never 0, which leaves room for the cookies of "." and "..".
    pub first_slot: u64,
}

impl Name<'_> {
    pub fn is_dots(&self) -> bool {
        matches!(self.bytes, b"." | b"..")
    }
}

impl Fs {
    pub(crate) fn name<'a>(&self, bytes: &'a [u8]) -> Result<Name<'a>> {
        if bytes.len() > NAME_BYTES_MAX {
            return Err(Error::NameTooLong);
        }
        if bytes.is_empty() || bytes.iter().any(|byte| matches!(byte, b'/' | 0)) {
            return Err(Error::AccessDenied);
        }
        Ok(Name { bytes, first_slot: ((hash_name(&self.hash_key, bytes) >> 1) / SLOTS).max(1) * SLOTS })
    }
}

/// Where a name is in a directory, or would go.
pub(crate) struct Place<'a> {
    pub directory: Inode,
    /// What the name refers to now.
    pub inode: Option<Inode>,
    name: Name<'a>,
    cookie: u64,
}

impl<'a> Place<'a> {
    /// Checks that the caller may search the directory. "." and ".." are found, but must not be filled or cleared.
    pub fn find(view: &mut View, caller: &Caller, directory: u64, name: Name<'a>) -> Result<Self> {
        let directory = Inode::load(view, directory)?;
        let body = directory.directory()?;
        caller.require(view, &directory, EXECUTE)?;
        let (mut cookie, mut number) = (name.first_slot, None);
        match name.bytes {
            b"." => number = Some(directory.number),
            b".." => number = Some(body.parent),
            _ if body.entries == 0 => {}
            _ => layout::scan(view, Space::Entries.key(directory.number, name.first_slot), SLOTS, |slot, item| {
                let entry: Entry = layout::decode(item)?;
                if entry.name == name.bytes {
                    (cookie, number) = (slot, Some(entry.inode));
                } else if slot == cookie {
                    cookie += 1;
                }
                Ok(number.is_none())
            })?,
        }
        let missing = || layout::damaged("a name refers to no inode");
        let inode = number.map(|number| Inode::find(view, number)?.ok_or_else(missing)).transpose()?;
        Ok(Self { directory, inode, name, cookie })
    }

    /// Makes the name refer to `inode`.
    pub fn fill(&self, txn: &mut Transaction, inode: &Inode) -> Result<()> {
        if self.cookie == self.name.first_slot + SLOTS {
            return Err(Error::NoSpace);
        }
        let entry = Entry { inode: inode.number, kind: inode.kind(), name: self.name.bytes };
        layout::put(txn, Space::Entries.key(self.directory.number, self.cookie), &entry)
    }

    pub fn clear(&self, txn: &mut Transaction) {
        txn.erase(Space::Entries.key(self.directory.number, self.cookie), 1);
    }
}

/// A directory's counts. Each subdirectory's ".." is a link to it.
impl Inode {
    pub fn count_entry(&mut self, kind: Kind) -> Result<()> {
        if let Body::Directory(directory) = &mut self.body {
            directory.entries += 1;
        }
        if kind == Kind::Directory { self.count_link() } else { Ok(()) }
    }

    pub fn discount_entry(&mut self, kind: Kind) {
        if let Body::Directory(directory) = &mut self.body {
            directory.entries = directory.entries.saturating_sub(1);
        }
        self.links = self.links.saturating_sub((kind == Kind::Directory).into());
    }

    pub fn count_link(&mut self) -> Result<()> {
        if self.links >= LINKS_MAX {
            return Err(Error::TooManyLinks);
        }
        self.links += 1;
        Ok(())
    }
}
