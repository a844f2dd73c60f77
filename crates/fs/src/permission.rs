//! Who is asking, and the rules of the mode bits.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::{Attributes, Fs, Kind};

/// The user and group that a squashed or anonymous caller becomes.
pub const NOBODY: u32 = 65_534;
/// `(uid_t) -1`, which names no user or group.
pub(crate) const NO_ID: u32 = u32::MAX;

pub(crate) const MODE_BITS: u32 = 0o7777;
pub(crate) const SET_UID: u32 = 0o4000;
pub(crate) const SET_GID: u32 = 0o2000;
pub(crate) const STICKY: u32 = 0o1000;
pub(crate) const GROUP_EXECUTE: u32 = 0o010;
pub(crate) const READ: u32 = 4;
pub(crate) const WRITE: u32 = 2;
pub(crate) const EXECUTE: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub groups: SmallVec<[u32; 16]>,
}

/// What the mode bits allow a caller. For a directory, `execute` is the right to look names up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Caller {
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, groups: SmallVec::new() }
    }

    pub(crate) fn squash(&mut self, root_too: bool) {
        for id in [&mut self.uid, &mut self.gid].into_iter().chain(&mut self.groups) {
            if *id == NO_ID || (root_too && *id == 0) {
                *id = NOBODY;
            }
        }
    }

    pub(crate) fn is_root(&self) -> bool {
        self.uid == 0
    }

    pub(crate) fn acts_as_owner(&self, inode: &Inode) -> bool {
        self.is_root() || self.uid == inode.uid
    }

    pub(crate) fn acts_in_group(&self, gid: u32) -> bool {
        self.is_root() || self.gid == gid || self.groups.contains(&gid)
    }

    /// Some of [`READ`], [`WRITE`] and [`EXECUTE`].
    fn rights(&self, inode: &Inode) -> u32 {
        if self.is_root() {
            READ | WRITE | u32::from(inode.kind() == Kind::Directory || inode.mode & 0o111 != 0)
        } else if self.uid == inode.uid {
            inode.mode >> 6 & 7
        } else if self.acts_in_group(inode.gid) {
            inode.mode >> 3 & 7
        } else {
            inode.mode & 7
        }
    }

    pub(crate) fn require(&self, inode: &Inode, all_of: u32) -> Result<()> {
        if self.rights(inode) & all_of == all_of { Ok(()) } else { Err(Error::AccessDenied) }
    }

    /// For what is done through an open file. The server does not see opens, and a mode does not bind a file that was
    /// open before it was set. So the owner, who could change the mode anyway, always passes.
    pub(crate) fn require_as_if_open(&self, inode: &Inode, one_of: u32) -> Result<()> {
        if self.acts_as_owner(inode) || self.rights(inode) & one_of != 0 { Ok(()) } else { Err(Error::AccessDenied) }
    }

    pub(crate) fn require_unlink(&self, directory: &Inode, victim: &Inode) -> Result<()> {
        self.require(directory, WRITE | EXECUTE)?;
        let protected = directory.mode & STICKY != 0 && !self.acts_as_owner(directory) && !self.acts_as_owner(victim);
        if protected { Err(Error::NotPermitted) } else { Ok(()) }
    }

    /// Changed contents must not run with the privileges that were given to the old ones.
    pub(crate) fn drop_privileges_on_write(&self, inode: &mut Inode) {
        if inode.mode & (SET_UID | SET_GID) != 0 && !self.is_root() {
            self.drop_privileges(inode);
        }
    }

    /// Set-group-id without group execute grants nothing, so a member of the group leaves it.
    pub(crate) fn drop_privileges(&self, inode: &mut Inode) {
        let keeps_group = inode.mode & GROUP_EXECUTE == 0 && self.acts_in_group(inode.gid);
        inode.mode &= !if keeps_group { SET_UID } else { SET_UID | SET_GID };
    }
}

impl Fs {
    /// What a client should allow an `open`: unlike reads and writes, this has no exception for the owner.
    pub async fn access(&self, caller: &Caller, inode: u64) -> Result<(Attributes, Permissions)> {
        let inode = self.view(|view| Inode::load(view, inode)).await?;
        let [read, write, execute] = [READ, WRITE, EXECUTE].map(|right| caller.rights(&inode) & right != 0);
        Ok((inode.attributes(), Permissions { read, write, execute }))
    }
}
