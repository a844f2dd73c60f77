//! Who is asking, and what the mode bits or an ACL allow them.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use weft_shard::View;

use crate::acl::{ADD_DIRECTORY, DELETE, DELETE_CHILD, EXECUTE, READ, Verdict, WRITE, rights_of};
use crate::error::{Error, Result};
use crate::inode::Inode;
use crate::{Attributes, Fs, Kind, Settings, Who};

/// The user and group of a caller without credentials. A share turns them into its anonymous ids, by default the same.
pub const NOBODY: u32 = 65_534;
/// `(uid_t) -1`, which names no user or group.
pub(crate) const NO_ID: u32 = u32::MAX;

pub(crate) const MODE_BITS: u32 = 0o7777;
pub(crate) const SET_UID: u32 = 0o4000;
pub(crate) const SET_GID: u32 = 0o2000;
pub(crate) const STICKY: u32 = 0o1000;
pub(crate) const GROUP_EXECUTE: u32 = 0o010;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub groups: SmallVec<[u32; 16]>,
    /// Set by [`crate::Share::admit`].
    pub is_read_only: bool,
}

/// What a caller is allowed. For a directory, `execute` is the right to look names up,
/// and `write` is any right to add or remove them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Caller {
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, groups: SmallVec::new(), is_read_only: false }
    }

    /// Every change checks this. A protocol needs it only for what it refuses earlier, such as an open for writing.
    pub fn require_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Error::ReadOnly) } else { Ok(()) }
    }

    pub(crate) fn squash(&mut self, settings: &Settings) {
        let squashed = |id: u32, anonymous: u32| {
            if settings.squash_all || id == NO_ID || id == NOBODY || (settings.root_squash && id == 0) {
                anonymous
            } else {
                id
            }
        };
        (self.uid, self.gid) = (squashed(self.uid, settings.anonymous_uid), squashed(self.gid, settings.anonymous_gid));
        self.groups.iter_mut().for_each(|gid| *gid = squashed(*gid, settings.anonymous_gid));
    }

    pub(crate) fn is_root(&self) -> bool {
        self.uid == 0
    }

    pub(crate) fn acts_as_owner(&self, inode: &Inode) -> bool {
        self.is_root() || self.uid == inode.uid
    }

    fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }

    pub(crate) fn acts_in_group(&self, gid: u32) -> bool {
        self.is_root() || self.is_in_group(gid)
    }

    /// It reads nothing unless the inode has an ACL.
    #[inline]
    fn verdict(&self, view: &mut View, inode: &Inode) -> Result<Verdict> {
        let allowed = if self.is_root() {
            !0
        } else if inode.has_acl() {
            return self.verdict_of_acl(view, inode);
        } else if self.uid == inode.uid {
            rights_of(inode.mode >> 6)
        } else if self.is_in_group(inode.gid) {
            rights_of(inode.mode >> 3)
        } else {
            rights_of(inode.mode)
        };
        Ok(Verdict { allowed, denied: 0 })
    }

    #[inline(never)]
    fn verdict_of_acl(&self, view: &mut View, inode: &Inode) -> Result<Verdict> {
        Ok(Verdict::of(&inode.acl(view)?, |who| match who {
            Who::Owner => self.uid == inode.uid,
            Who::OwningGroup => self.is_in_group(inode.gid),
            Who::Everyone => true,
            Who::User(uid) => self.uid == uid,
            Who::Group(gid) => self.is_in_group(gid),
        }))
    }

    pub(crate) fn may(&self, view: &mut View, inode: &Inode, one_of: u32) -> Result<bool> {
        Ok(self.verdict(view, inode)?.allowed & one_of != 0)
    }

    pub(crate) fn require(&self, view: &mut View, inode: &Inode, one_of: u32) -> Result<()> {
        if self.may(view, inode, one_of)? { Ok(()) } else { Err(Error::AccessDenied) }
    }

    /// For what is done through an open file. The server does not see opens, and a mode does not bind a file that was
    /// open before it was set. So the owner, who could change the mode anyway, always passes.
    pub(crate) fn require_as_if_open(&self, view: &mut View, inode: &Inode, one_of: u32) -> Result<()> {
        if self.acts_as_owner(inode) { Ok(()) } else { self.require(view, inode, one_of) }
    }

    pub(crate) fn require_add(&self, view: &mut View, directory: &Inode, kind: Kind) -> Result<()> {
        self.require(view, directory, if kind == Kind::Directory { ADD_DIRECTORY } else { WRITE })
    }

    /// For a caller who may search the directory. Either ACL can allow it; if neither speaks of it, writing does.
    pub(crate) fn require_unlink(&self, view: &mut View, directory: &Inode, victim: &Inode) -> Result<()> {
        let (outer, inner) = (self.verdict(view, directory)?, self.verdict(view, victim)?);
        let is_allowed = outer.allowed & DELETE_CHILD != 0 || inner.allowed & DELETE != 0;
        let is_denied = outer.denied & DELETE_CHILD != 0 || inner.denied & DELETE != 0;
        if !is_allowed && (is_denied || outer.allowed & WRITE == 0) {
            return Err(Error::AccessDenied);
        }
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
        self.view(|view| {
            let inode = Inode::load(view, inode)?;
            let (allowed, is_directory) = (caller.verdict(view, &inode)?.allowed, inode.kind() == Kind::Directory);
            let writing = if is_directory { WRITE | ADD_DIRECTORY | DELETE_CHILD } else { WRITE };
            let mut execute = allowed & EXECUTE != 0;
            // Root runs only what somebody may run.
            if caller.is_root() && !is_directory && inode.mode & 0o111 == 0 {
                execute = inode.has_acl() && inode.acl(view)?.iter().any(|ace| ace.allows && ace.mask & EXECUTE != 0);
            }
            let write = allowed & writing != 0 && !caller.is_read_only;
            Ok((inode.attributes(), Permissions { read: allowed & READ != 0, write, execute }))
        })
        .await
    }
}
