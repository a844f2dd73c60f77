//! Looking up and adding names. An inode is made together with its first.

use serde::{Deserialize, Serialize};
use weft_shard::{Answer, Transaction, View};

use crate::acl;
use crate::entry::Place;
use crate::error::{Error, Result};
use crate::fs::ADD_METADATA;
use crate::inode::{Body, Directory, File, Inode, Stamp};
use crate::layout::Space;
use crate::limits::{FILE_BYTES_MAX, SYMLINK_BYTES_MAX};
use crate::permission::{GROUP_EXECUTE, MODE_BITS, NO_ID, SET_GID, SET_UID};
use crate::{Attributes, Caller, Change, Device, Fs, Kind, NewAttributes, Request};

/// What [`Fs::create`] does if the name is that of a regular file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CreateMode {
    /// Takes that file, and of the new attributes only the size.
    Unchecked,
    /// Fails.
    Guarded,
    /// Fails, unless that file was made with this verifier and has not been changed since.
    Exclusive([u8; 8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Special {
    Block(Device),
    Character(Device),
    Socket,
    Fifo,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Found {
    pub attributes: Attributes,
    pub directory: Attributes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Created {
    pub inode: u64,
    /// `None` only for a retry, if the inode is gone by now.
    pub attributes: Option<Attributes>,
    pub directory: Change,
}

impl Fs {
    /// The top directory's ".." is itself.
    pub async fn lookup(&self, caller: &Caller, directory: u64, name: &[u8]) -> Result<Found> {
        let found = self.lookup_here(caller, directory, name).await?;
        match self.member().filter(|member| member.is_foreign(found.attributes.inode)) {
            Some(member) => Box::pin(member.cross(caller, name, found)).await,
            None => Ok(found),
        }
    }

    pub(crate) async fn lookup_here(&self, caller: &Caller, directory: u64, name: &[u8]) -> Result<Found> {
        let name = self.name(name)?;
        let place = self.view(|view| Place::find(view, caller, directory, name)).await?;
        Ok(Found {
            attributes: place.inode.ok_or(Error::NotFound)?.attributes(),
            directory: place.directory.attributes(),
        })
    }

    pub async fn create(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        mode: CreateMode,
        new: &NewAttributes,
    ) -> Result<Created> {
        let size_bytes = new.size_bytes.unwrap_or(0);
        if size_bytes > FILE_BYTES_MAX {
            return Err(Error::TooLarge);
        }
        let verifier = if let CreateMode::Exclusive(verifier) = mode { Some(verifier) } else { None };
        self.add_name(caller, request, directory, name, |txn, place, stamp| match (place.inode, mode) {
            (Some(existing @ Inode { body: Body::File(_), .. }), CreateMode::Unchecked) => {
                let size = NewAttributes { size_bytes: new.size_bytes, ..NewAttributes::default() };
                // An open truncates to nothing, which needs no counting.
                match self.update(txn, caller, &existing, &size, None, stamp) {
                    Err(Error::Busy) if size_bytes > 0 => Err(Error::Invalid),
                    updated => updated,
                }
            }
            (Some(existing @ Inode { body: Body::File(file), .. }), CreateMode::Exclusive(_))
                if file.verifier == verifier =>
            {
                Ok(existing)
            }
            _ => {
                let body = Body::File(File { size_bytes, hole_bytes: size_bytes, verifier });
                self.make(txn, caller, place, body, new, stamp)
            }
        })
        .await
    }

    pub async fn mkdir(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        new: &NewAttributes,
    ) -> Result<Created> {
        match self.top(directory) {
            Some(top) => Box::pin(top.mkdir(caller, request, name, new)).await,
            None => self.mkdir_here(caller, request, directory, name, new).await,
        }
    }

    pub(crate) async fn mkdir_here(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        new: &NewAttributes,
    ) -> Result<Created> {
        let body = Body::Directory(Directory { parent: directory, entries: 0 });
        let make = |txn: &mut Transaction, place: &Place, stamp| self.make(txn, caller, place, body, new, stamp);
        self.add_name(caller, request, directory, name, make).await
    }

    pub async fn symlink(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        target: &[u8],
        new: &NewAttributes,
    ) -> Result<Created> {
        if target.len() > SYMLINK_BYTES_MAX {
            return Err(Error::NameTooLong);
        }
        if target.is_empty() || target.contains(&0) {
            return Err(Error::Invalid);
        }
        self.add_name(caller, request, directory, name, |txn, place, stamp| {
            let link =
                self.make(txn, caller, place, Body::Symlink { target_bytes: target.len() as u16 }, new, stamp)?;
            txn.put(Space::Targets.key(0, link.number), target)?;
            Ok(link)
        })
        .await
    }

    /// Only root may make devices.
    pub async fn mknod(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        special: Special,
        new: &NewAttributes,
    ) -> Result<Created> {
        let body = match special {
            Special::Block(device) => Body::Block(device),
            Special::Character(device) => Body::Character(device),
            Special::Socket => Body::Socket,
            Special::Fifo => Body::Fifo,
        };
        let make = |txn: &mut Transaction, place: &Place, stamp| self.make(txn, caller, place, body, new, stamp);
        self.add_name(caller, request, directory, name, make).await
    }

    pub async fn link(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        directory: u64,
        name: &[u8],
    ) -> Result<Created> {
        self.add_name(caller, request, directory, name, |txn, place, stamp| {
            let mut inode = Inode::load(txn, inode)?;
            if inode.kind() == Kind::Directory {
                return Err(Error::IsDirectory);
            } else if inode.links == 0 {
                return Err(Error::NotFound);
            }
            require_vacant(txn, caller, place, inode.kind())?;
            self.require_undelegated(inode.number)?;
            inode.count_link()?;
            inode.mark_changed(stamp);
            self.account(txn, |totals| totals.names += 1)?;
            inode.store(txn)?;
            Ok(inode)
        })
        .await
    }

    /// Gives the name to the inode that `choose` has stored, unless it exists.
    async fn add_name(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        choose: impl Fn(&mut Transaction, &Place, Stamp) -> Result<Inode>,
    ) -> Result<Created> {
        caller.require_writable()?;
        let name = self.name(name)?;
        let apply = |txn: &mut Transaction, stamp| {
            let place = Place::find(txn, caller, directory, name)?;
            let (inode, mut after) = (choose(txn, &place, stamp)?, place.directory);
            if place.inode.is_none() {
                place.fill(txn, &inode)?;
                after.count_entry(inode.kind())?;
                after.mark_modified(stamp);
                after.store(txn)?;
            }
            let (attributes, directory) = (Some(inode.attributes()), after.since(&place.directory));
            Ok((inode.number, Created { inode: inode.number, attributes, directory }))
        };
        let replay = |view: &mut View, inode| {
            Ok(Created {
                inode,
                attributes: Change::current(view, inode)?.after,
                directory: Change::current(view, directory)?,
            })
        };
        self.change(request, (ADD_METADATA, Answer::WhenDurable), apply, replay).await
    }

    /// Stores a new inode. Only root chooses its owner and group.
    fn make(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        place: &Place,
        body: Body,
        new: &NewAttributes,
        stamp: Stamp,
    ) -> Result<Inode> {
        require_vacant(txn, caller, place, body.kind())?;
        if matches!(body, Body::Block(_) | Body::Character(_)) && !caller.is_root() {
            return Err(Error::NotPermitted);
        }
        let inherited = place.directory.mode & SET_GID;
        let chosen = |id: Option<u32>| id.filter(|&id| id != NO_ID && caller.is_root());
        let uid = chosen(new.uid).unwrap_or(caller.uid);
        let gid = chosen(new.gid).unwrap_or(if inherited != 0 { place.directory.gid } else { caller.gid });
        let (mode, acl) = acl::initial(txn, &place.directory, body.kind(), new)?;
        let mode = match (body.kind(), mode & MODE_BITS) {
            (Kind::Directory, mode) => mode & !(SET_UID | SET_GID) | inherited,
            (_, mode) if mode & GROUP_EXECUTE != 0 && !caller.acts_in_group(gid) => mode & !SET_GID,
            (_, mode) => mode,
        };
        let allotted = self.member().map(|member| member.allot(txn, body.kind())).transpose()?;
        let totals = self.account(txn, |totals| {
            totals.last_inode = allotted.unwrap_or(totals.last_inode + 1);
            totals.inodes += 1;
            totals.names += 1;
            totals.bytes += body.used_bytes();
        })?;
        let mut inode = Inode::new(totals.last_inode, body, uid, gid, mode, stamp);
        if let Some(acl) = acl {
            inode.set_acl(txn, &acl)?;
        }
        inode.set_times(new)?;
        inode.store(txn)?;
        Ok(inode)
    }
}

fn require_vacant(view: &mut View, caller: &Caller, place: &Place, kind: Kind) -> Result<()> {
    if place.inode.is_some() { Err(Error::Exists) } else { caller.require_add(view, &place.directory, kind) }
}
