//! Listing a directory. Whatever else changes meanwhile, a listing shows each entry that stays exactly once.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use weft_shard::View;

use crate::acl::{EXECUTE, READ};
use crate::entry::Entry;
use crate::error::Result;
use crate::inode::Inode;
use crate::layout::{self, OFFSET_END, Space};
use crate::limits::PAGE_ENTRIES_MAX;

use crate::{Attributes, Caller, Fs, Kind};

/// Which part of a listing is wanted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Page {
    /// Of the last entry seen, or 0 to start.
    pub cookie: u64,
    pub bytes_max: usize,
    /// What an entry costs besides its name, which is rounded up to four bytes.
    pub bytes_per_entry: usize,
    pub attributes: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub name: SmallVec<[u8; 32]>,
    pub inode: u64,
    pub kind: Kind,
    /// Valid for ever, also when the entry is gone. Below 2^63.
    pub cookie: u64,
    /// `None` if not asked for, if the caller may not search the directory, or if the inode is gone or unreadable.
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub directory: Attributes,
    /// Empty without `end` if not even one fits.
    pub entries: Vec<Listed>,
    pub end: bool,
}

impl Fs {
    /// Starts with "." and "..".
    pub async fn readdir(&self, caller: &Caller, directory: u64, page: Page) -> Result<Listing> {
        let mut listing = self.view(|view| list(view, caller, directory, page)).await?;
        if let Some(member) = self.member() {
            Box::pin(member.complete(&mut listing)).await;
        }
        Ok(listing)
    }
}

fn list(view: &mut View, caller: &Caller, directory: u64, page: Page) -> Result<Listing> {
    let inode = Inode::load(view, directory)?;
    let parent = inode.directory()?.parent;
    caller.require(view, &inode, READ)?;
    let (mut entries, mut bytes, mut end) = (Vec::new(), 0, true);
    let mut add = |cookie, Entry { inode, kind, name }: Entry| {
        bytes += page.bytes_per_entry + name.len().next_multiple_of(4);
        end = bytes <= page.bytes_max && entries.len() < PAGE_ENTRIES_MAX;
        if end {
            entries.push(Listed { name: SmallVec::from_slice(name), inode, kind, cookie, attributes: None });
        }
        end
    };
    for (cookie, inode, name) in [(1, directory, "."), (2, parent, "..")] {
        if page.cookie < cookie {
            add(cookie, Entry { inode, kind: Kind::Directory, name: name.as_bytes() });
        }
    }
    if page.cookie < OFFSET_END - 1 {
        let from = Space::Entries.key(directory, page.cookie + 1);
        layout::scan(view, from, OFFSET_END, |cookie, item| Ok(add(cookie, layout::decode(item)?)))?;
    }
    if page.attributes && caller.may(view, &inode, EXECUTE)? {
        for entry in &mut entries {
            // Going on lets the shard load all missing pages at once, and keeps damage from hiding the names.
            entry.attributes = Inode::find(view, entry.inode).ok().flatten().map(|inode| inode.attributes());
        }
    }
    Ok(Listing { directory: inode.attributes(), entries, end })
}
