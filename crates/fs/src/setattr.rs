//! `chmod`, `chown`, `utimes`, `truncate` and a new ACL, which may come together and then happen together.

use std::sync::atomic::{AtomicU64, Ordering};

use weft_shard::{Answer, Intent, Transaction, View};

use crate::acl::{self, WRITE, WRITE_ACL, WRITE_ATTRIBUTES, WRITE_OWNER};
use crate::attributes::NANOS_PER_SECOND;
use crate::data::{known_between, mapped_between};
use crate::error::{Error, Result};
use crate::fs::ADD_METADATA;
use crate::inode::{Body, File, Inode, Stamp};
use crate::layout::Space;
use crate::limits::{COUNT_STEP_BYTES, FILE_BYTES_MAX};
use crate::permission::{MODE_BITS, NO_ID, SET_GID, SET_UID};
use crate::{Caller, Change, Fs, Kind, NewAttributes, NewTime, Request, Time};

/// Cutting a large sparse file in the middle needs to know how much data stays, which is too much index to read under
/// one hold of the shard's lock. So it is counted first, in steps, while other changes to that file's data wait.
#[derive(Default)]
pub(crate) struct Counting {
    turn: tokio::sync::Mutex<()>,
    /// The file that is being counted, or 0. The shard's lock orders this with the transactions that read it.
    inode: AtomicU64,
}

pub(crate) struct Turn<'a> {
    inode: &'a AtomicU64,
    _held: tokio::sync::MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.inode.store(0, Ordering::Relaxed);
    }
}

impl Counting {
    pub async fn begin(&self, inode: u64) -> Turn<'_> {
        let held = self.turn.lock().await;
        self.inode.store(inode, Ordering::Relaxed);
        Turn { inode: &self.inode, _held: held }
    }

    pub fn require_idle(&self, inode: u64) -> Result<()> {
        if self.inode.load(Ordering::Relaxed) == inode { Err(Error::Busy) } else { Ok(()) }
    }

    /// Tries again for as long as [`Counting::require_idle`] refuses the change.
    pub async fn when_idle<T, F: Future<Output = Result<T>>>(&self, change: impl Fn() -> F) -> Result<T> {
        loop {
            match change().await {
                Err(Error::Busy) => drop(self.turn.lock().await),
                outcome => return outcome,
            }
        }
    }
}

impl Fs {
    /// With a `guard`, happens only if that is still the inode's ctime.
    pub async fn setattr(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        new: &NewAttributes,
        guard: Option<Time>,
    ) -> Result<Change> {
        caller.require_writable()?;
        // Truncation makes room, and but for an ACL the rest takes none that lasts.
        let intent = if new.acl.is_some() { ADD_METADATA } else { Intent::Release };
        let attempt = |kept_bytes: Option<u64>| {
            let apply = move |txn: &mut Transaction, stamp: Stamp| {
                let before = Inode::load(txn, inode)?;
                if guard.is_some_and(|ctime| ctime != before.ctime()) {
                    return Err(Error::Changed);
                }
                Ok((0, self.update(txn, caller, &before, new, kept_bytes, stamp)?.since(&before)))
            };
            self.change(request, (intent, Answer::WhenDurable), apply, |view, _| Change::current(view, inode))
        };
        match (attempt(None).await, new.size_bytes) {
            (Err(Error::Busy), Some(size_bytes)) => {
                let _turn = self.counting.begin(inode).await;
                attempt(Some(self.count_kept(inode, size_bytes).await?)).await
            }
            (outcome, _) => outcome,
        }
    }

    /// Checks, makes and stores the changes. A new size gives [`Error::Busy`] if `kept_bytes` must be counted first.
    pub(crate) fn update(
        &self,
        txn: &mut Transaction,
        caller: &Caller,
        before: &Inode,
        new: &NewAttributes,
        kept_bytes: Option<u64>,
        stamp: Stamp,
    ) -> Result<Inode> {
        let mut inode = *before;
        let new = NewAttributes {
            mode: new.mode.filter(|_| before.kind() != Kind::Symlink),
            uid: new.uid.filter(|&uid| uid != NO_ID),
            gid: new.gid.filter(|&gid| gid != NO_ID),
            acl: new
                .acl
                .as_ref()
                .filter(|_| before.kind() != Kind::Symlink)
                .map(|acl| acl::accept(acl, before.kind()))
                .transpose()?,
            umask: None,
            ..*new
        };
        if new == NewAttributes::default() {
            return Ok(inode);
        }
        require_rights(txn, caller, before, &new)?;
        self.require_undelegated(before.number)?;
        if let Some(size_bytes) = new.size_bytes {
            let file = before.file()?;
            let kept_bytes = match kept_bytes {
                Some(counted) => counted,
                None => self.count_kept_at_once(txn, before.number, &file, size_bytes)?,
            };
            if kept_bytes < file.mapped_bytes() {
                txn.erase(Space::Data.key(before.number, size_bytes), file.size_bytes - size_bytes);
            }
            self.resize(txn, &mut inode, size_bytes, kept_bytes)?;
            caller.drop_privileges_on_write(&mut inode);
            inode.mark_modified(stamp);
        } else {
            inode.mark_changed(stamp);
        }
        let gid = new.gid.unwrap_or(inode.gid);
        if new.mode.is_some() || new.acl.is_some() {
            let mut lost = if caller.acts_in_group(gid) { 0 } else { SET_GID };
            // The right to change permissions is not a right to have programs run as their owner.
            if !caller.acts_as_owner(before) {
                lost |= if before.kind() == Kind::Directory { SET_UID } else { SET_UID | SET_GID };
            }
            inode.mode = new.mode.unwrap_or(inode.mode) & MODE_BITS & !lost;
        }
        if let Some(acl) = &new.acl {
            inode.set_acl(txn, acl)?;
        } else if let Some(mode) = new.mode.filter(|_| before.has_acl()) {
            let acl = acl::with_mode(&before.acl(txn)?, mode);
            inode.set_acl(txn, &acl)?;
        }
        if (new.uid.is_some() || new.gid.is_some()) && inode.kind() != Kind::Directory {
            caller.drop_privileges(&mut inode);
        }
        (inode.uid, inode.gid) = (new.uid.unwrap_or(inode.uid), gid);
        if let Body::File(file) = &mut inode.body {
            file.verifier = None;
        }
        inode.set_times(&new)?;
        inode.store(txn)?;
        Ok(inode)
    }

    fn count_kept_at_once(&self, view: &mut View, inode: u64, file: &File, size_bytes: u64) -> Result<u64> {
        self.counting.require_idle(inode)?;
        if let Some(kept_bytes) = known_between(file, 0, size_bytes) {
            return Ok(kept_bytes);
        }
        let side = Side::shorter(file, size_bytes);
        if side.end - side.start > COUNT_STEP_BYTES {
            return Err(Error::Busy);
        }
        Ok(side.kept_bytes(file, mapped_between(view, inode, file, side.start, side.end)?))
    }

    /// The caller has the turn, so the file's data can change only by its removal.
    async fn count_kept(&self, inode: u64, size_bytes: u64) -> Result<u64> {
        // A view may leave out writes that got in before the turn and are not durable yet.
        self.shard().flush().await?;
        let file = self.view(|view| Inode::load(view, inode)?.file()).await?;
        if let Some(kept_bytes) = known_between(&file, 0, size_bytes) {
            return Ok(kept_bytes);
        }
        let side = Side::shorter(&file, size_bytes);
        Ok(side.kept_bytes(&file, self.count_mapped(inode, side.start, side.end).await?))
    }

    /// The data in a range of any size, in steps that skip holes.
    pub(crate) async fn count_mapped(&self, inode: u64, mut start: u64, end: u64) -> Result<u64> {
        let mut mapped_bytes = 0;
        while start < end {
            let step = |view: &mut View| {
                let Some(data) = view.next_data(Space::Data.key(inode, start), end - start)? else {
                    return Ok((0, end));
                };
                let count = COUNT_STEP_BYTES.min(end - data.offset());
                Ok((view.mapped_bytes(data, count)?, data.offset() + count))
            };
            let (step_bytes, next) = self.view(step).await?;
            (mapped_bytes, start) = (mapped_bytes + step_bytes, next);
            if start < end && step_bytes > 0 {
                self.shard().world().yield_now().await;
            }
        }
        Ok(mapped_bytes)
    }
}

/// The part of a file before a cut, or after it.
struct Side {
    start: u64,
    end: u64,
}

impl Side {
    fn shorter(file: &File, cut: u64) -> Self {
        if cut <= file.size_bytes / 2 { Self { start: 0, end: cut } } else { Self { start: cut, end: file.size_bytes } }
    }

    fn kept_bytes(&self, file: &File, mapped_bytes: u64) -> u64 {
        if self.start == 0 { mapped_bytes } else { file.mapped_bytes().saturating_sub(mapped_bytes) }
    }
}

fn require_rights(view: &mut View, caller: &Caller, inode: &Inode, new: &NewAttributes) -> Result<()> {
    if let Some(size_bytes) = new.size_bytes {
        inode.file()?;
        if size_bytes > FILE_BYTES_MAX {
            return Err(Error::TooLarge);
        }
    }
    let times = [new.atime, new.mtime];
    let chooses_time = times.iter().any(|time| matches!(time, Some(NewTime::At(_))));
    if new.size_bytes.is_some() {
        caller.require_as_if_open(view, inode, WRITE)?;
    } else if times.contains(&Some(NewTime::Now)) && !chooses_time {
        caller.require_as_if_open(view, inode, WRITE | WRITE_ATTRIBUTES)?;
    }
    let changes_permissions = new.mode.is_some() || new.acl.is_some();
    let changes_owners = new.uid.is_some() || new.gid.is_some();
    for (is_needed, right) in
        [(chooses_time, WRITE_ATTRIBUTES), (changes_permissions, WRITE_ACL), (changes_owners, WRITE_OWNER)]
    {
        if is_needed && !caller.acts_as_owner(inode) && !caller.may(view, inode, right)? {
            return Err(Error::NotPermitted);
        }
    }
    let gives_away = new.uid.is_some_and(|uid| uid != inode.uid && uid != caller.uid && !caller.is_root())
        || new.gid.is_some_and(|gid| gid != inode.gid && !caller.acts_in_group(gid));
    if gives_away { Err(Error::NotPermitted) } else { Ok(()) }
}

impl Inode {
    /// "Now" is the ctime, which must have been advanced.
    pub fn set_times(&mut self, new: &NewAttributes) -> Result<()> {
        let now = self.ctime();
        for (time, new) in [(&mut self.atime, new.atime), (&mut self.mtime, new.mtime)] {
            match new {
                Some(NewTime::At(chosen)) if chosen.nanos >= NANOS_PER_SECOND => return Err(Error::Invalid),
                Some(NewTime::At(chosen)) => *time = chosen,
                Some(NewTime::Now) => *time = now,
                None => {}
            }
        }
        Ok(())
    }
}
