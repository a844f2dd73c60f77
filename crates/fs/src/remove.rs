//! Removing and moving names.
//!
//! An inode goes with its last name, unless it is an open file, and no directory moves below itself. So every inode
//! can be reached from the top or is listed as an orphan.

use weft_shard::{Answer, Intent, Transaction, View};

use crate::acl::WRITE;
use crate::distributed::Loss;
use crate::entry::{Name, Place};
use crate::error::{Error, Result};
use crate::inode::{Body, Inode, Stamp};
use crate::limits::DEPTH_MAX;

use crate::{Caller, Change, Fs, Kind, ROOT, Request};

/// Renames too work on a full pool, since that is how an NFS client deletes a file that is open.
pub(crate) const RELEASE: (Intent, Answer) = (Intent::Release, Answer::WhenDurable);

impl Fs {
    /// Removes the name of anything but a directory.
    pub async fn remove(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
    ) -> Result<Change> {
        self.remove_name(caller, request, directory, name, false).await
    }

    pub async fn rmdir(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
    ) -> Result<Change> {
        self.remove_name(caller, request, directory, name, true).await
    }

    async fn remove_name(
        &self,
        caller: &Caller,
        request: Option<Request>,
        directory: u64,
        name: &[u8],
        of_directory: bool,
    ) -> Result<Change> {
        caller.require_writable()?;
        let name = self.name(name)?;
        if name.is_dots() {
            return Err(Error::AccessDenied);
        }
        if let Some(top) = self.top(directory) {
            return Box::pin(top.take_name(caller, request, name, Loss::Remove { of_directory })).await;
        }
        let apply = |txn: &mut Transaction, stamp| {
            Ok((0, self.erase_name(txn, caller, (directory, name), of_directory, stamp)?))
        };
        self.change(request, RELEASE, apply, |view, _| Change::current(view, directory)).await
    }

    pub(crate) fn erase_name(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        (directory, name): (u64, Name),
        of_directory: bool,
        stamp: Stamp,
    ) -> Result<Change> {
        let place = Place::find(txn, caller, directory, name)?;
        let (victim, mut after) = (place.inode.ok_or(Error::NotFound)?, place.directory);
        self.unlink(txn, caller, &mut after, victim, of_directory, stamp)?;
        place.clear(txn);
        after.mark_modified(stamp);
        after.store(txn)?;
        Ok(after.since(&place.directory))
    }

    /// Takes a directory and a name in it for each end, and gives the change to each directory.
    pub async fn rename(
        &self,
        caller: &Caller,
        request: Option<Request>,
        from: (u64, &[u8]),
        to: (u64, &[u8]),
    ) -> Result<(Change, Change)> {
        caller.require_writable()?;
        let (from, to) = ((from.0, self.name(from.1)?), (to.0, self.name(to.1)?));
        if from.1.is_dots() || to.1.is_dots() {
            return Err(Error::NotPermitted);
        }
        if let Some(top) = self.top(from.0).filter(|_| from.0 == to.0) {
            let change = Box::pin(top.take_name(caller, request, to.1, Loss::RenameFrom(from.1))).await?;
            return Ok((change, change));
        }
        let apply = |txn: &mut Transaction, stamp| Ok((0, self.move_name(txn, caller, from, to, stamp)?));
        let replay = |view: &mut View, _| Ok((Change::current(view, from.0)?, Change::current(view, to.0)?));
        self.change(request, RELEASE, apply, replay).await
    }

    pub(crate) fn move_name(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        from: (u64, Name),
        to: (u64, Name),
        stamp: Stamp,
    ) -> Result<(Change, Change)> {
        let (from, to) = (Place::find(txn, caller, from.0, from.1)?, Place::find(txn, caller, to.0, to.1)?);
        let mut moved = from.inode.ok_or(Error::NotFound)?;
        if to.inode.is_some_and(|victim| victim.number == moved.number) {
            return Ok((from.directory.since(&from.directory), to.directory.since(&to.directory)));
        }
        let (is_directory, crosses) = (moved.kind() == Kind::Directory, from.directory.number != to.directory.number);
        if crosses && is_directory && is_within(txn, to.directory, moved.number)? {
            return Err(Error::Invalid);
        }
        if let Some(victim) = to.inode.filter(|victim| crosses && victim.kind() == Kind::Directory)
            && is_within(txn, from.directory, victim.number)?
        {
            return Err(Error::NotEmpty);
        }
        caller.require_unlink(txn, &from.directory, &moved)?;
        caller.require_add(txn, &to.directory, moved.kind())?;
        self.require_undelegated(moved.number)?;
        let (mut source, mut target) = (from.directory, to.directory);
        if let Some(victim) = to.inode {
            self.unlink(txn, caller, &mut target, victim, is_directory, stamp)?;
        }
        if crosses {
            if let Body::Directory(directory) = &mut moved.body {
                directory.parent = target.number;
                // Its ".." changes.
                caller.require(txn, &moved, WRITE)?;
            }
            target.count_entry(moved.kind())?;
            source.discount_entry(moved.kind());
            source.mark_modified(stamp);
            source.store(txn)?;
        }
        target.mark_modified(stamp);
        target.store(txn)?;
        moved.mark_changed(stamp);
        moved.store(txn)?;
        from.clear(txn);
        to.fill(txn, &moved)?;
        Ok((if crosses { source } else { target }.since(&from.directory), target.since(&to.directory)))
    }

    /// All that losing a name means, apart from changing the entry and storing the directory.
    fn unlink(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        directory: &mut Inode,
        mut victim: Inode,
        must_be_directory: bool,
        stamp: Stamp,
    ) -> Result<()> {
        caller.require_unlink(txn, directory, &victim)?;
        let is_last = match (victim.body, must_be_directory) {
            (Body::Directory(_), false) => return Err(Error::IsDirectory),
            (Body::Directory(contents), true) if contents.entries > 0 => return Err(Error::NotEmpty),
            (Body::Directory(_), true) => true,
            (_, true) => return Err(Error::NotDirectory),
            (_, false) => victim.links <= 1,
        };
        self.require_undelegated(victim.number)?;
        let is_freed = is_last && !self.adopt_orphan(txn, &victim)?;
        directory.discount_entry(victim.kind());
        self.account(txn, |totals| {
            totals.names = totals.names.saturating_sub(1);
            if is_freed {
                totals.inodes = totals.inodes.saturating_sub(1);
                totals.bytes = totals.bytes.saturating_sub(victim.charged_bytes());
            }
        })?;
        if is_freed {
            victim.erase(txn);
            return Ok(());
        }
        victim.links -= 1;
        victim.mark_changed(stamp);
        victim.store(txn)
    }
}

/// Whether `directory` is `ancestor` or lies below it.
fn is_within(view: &mut View, mut directory: Inode, ancestor: u64) -> Result<bool> {
    for _ in 0..=DEPTH_MAX {
        if directory.number == ancestor || directory.number == ROOT {
            return Ok(directory.number == ancestor);
        }
        directory = Inode::load(view, directory.directory()?.parent)?;
    }
    Err(Error::NameTooLong)
}
