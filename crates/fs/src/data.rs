//! The contents of files and symbolic links. No data is ever stored past a file's size.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weft_shard::{Answer, Chunks, Intent, Prepared, Transaction, View};

use crate::acl::{EXECUTE, READ, WRITE};
use crate::error::{Error, Result};
use crate::inode::{Body, File, Inode, Stamp};
use crate::layout::{self, Space};
use crate::limits::{FILE_BYTES_MAX, INODE_NUMBER_END, IO_BYTES_MAX};

use crate::{Attributes, Caller, Change, Fs, Kind, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stability {
    /// Visible at once, but durable only after [`Fs::commit`].
    Unstable,
    Stable,
}

#[derive(Debug)]
pub struct Read {
    pub attributes: Attributes,
    pub chunks: Chunks,
    /// The length of all chunks.
    pub count: u32,
    /// They reach the end of the file.
    pub end: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Written {
    pub count: u32,
    pub file: Change,
}

impl Fs {
    /// Short only at the end of the file or at [`IO_BYTES_MAX`]. The right to execute is enough, since a client must
    /// read a program to run it.
    pub async fn read(&self, caller: &Caller, inode: u64, offset: u64, count: u32) -> Result<Read> {
        let locate = |view: &mut View| {
            let (inode, count, end) = readable(view, caller, inode, offset, count)?;
            let located = (count > 0).then(|| view.locate(Space::Data.key(inode.number, offset), count)).transpose()?;
            Ok((inode, count, end, located))
        };
        let (inode, count, end, located) = self.view(locate).await?;
        let chunks = match located {
            Some(located) => self.shard().fetch(located).await?,
            None => Chunks::new(),
        };
        Ok(Read { attributes: inode.attributes(), chunks, count, end })
    }

    /// Writes all of `bytes` or nothing, but no more than [`IO_BYTES_MAX`].
    pub async fn write(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        offset: u64,
        mut bytes: Bytes,
        stability: Stability,
    ) -> Result<Written> {
        caller.require_writable()?;
        bytes.truncate(IO_BYTES_MAX);
        let count = bytes.len() as u64;
        let end = offset.checked_add(count).filter(|&end| end <= FILE_BYTES_MAX).ok_or(Error::TooLarge)?;
        if inode >= INODE_NUMBER_END {
            return Err(Error::Stale);
        }
        let data = (count > 0).then(|| self.shard().prepare(Space::Data.key(inode, offset), bytes));
        let request = request.map(|request| request.of_write(data.as_ref().map_or(0, Prepared::fingerprint)));
        let apply = |txn: &mut Transaction, stamp: Stamp| {
            let before = Inode::load(txn, inode)?;
            let file = before.file()?;
            caller.require_as_if_open(txn, &before, WRITE)?;
            self.require_undelegated(inode)?;
            self.counting.require_idle(inode)?;
            let mut after = before;
            if let Some(data) = &data {
                let kept_bytes = file.mapped_bytes().saturating_sub(mapped_between(txn, inode, &file, offset, end)?);
                self.resize(txn, &mut after, file.size_bytes.max(end), kept_bytes + data.mapped_bytes())?;
                caller.drop_privileges_on_write(&mut after);
                after.mark_modified(stamp);
                after.store(txn)?;
                txn.write(data)?;
            }
            Ok((count, Written { count: count as u32, file: after.since(&before) }))
        };
        let replay = |view: &mut View, count| Ok(Written { count: count as u32, file: Change::current(view, inode)? });
        let answer = if stability == Stability::Stable { Answer::WhenDurable } else { Answer::AtOnce };
        self.counting.when_idle(|| self.change(request, (Intent::Add { bytes: count }, answer), apply, replay)).await
    }

    /// Makes every write that has been answered durable, unless [`Fs::verifier`] has changed since.
    pub async fn commit(&self, inode: u64) -> Result<Attributes> {
        self.shard().flush().await?;
        self.getattr(inode).await
    }

    pub async fn readlink(&self, inode: u64) -> Result<(Attributes, Vec<u8>)> {
        self.view(|view| {
            let link = Inode::load(view, inode)?;
            if link.kind() != Kind::Symlink {
                return Err(Error::Invalid);
            }
            let target = view.get(Space::Targets.key(0, inode))?;
            Ok((link.attributes(), target.ok_or_else(|| layout::damaged("a link has no target"))?.to_vec()))
        })
        .await
    }

    /// Sets a file's size and how much of it is data, and charges the difference.
    pub(crate) fn resize(
        &self,
        txn: &mut Transaction,
        inode: &mut Inode,
        size_bytes: u64,
        mapped_bytes: u64,
    ) -> Result<()> {
        let before_bytes = inode.body.used_bytes();
        if mapped_bytes != before_bytes {
            self.account(txn, |totals| totals.bytes = totals.bytes.saturating_sub(before_bytes) + mapped_bytes)?;
        }
        inode.body =
            Body::File(File { size_bytes, hole_bytes: size_bytes.saturating_sub(mapped_bytes), verifier: None });
        Ok(())
    }
}

/// The file if the caller may read it, how much of the range it has, and whether that reaches its end.
#[inline]
pub(crate) fn readable(
    view: &mut View,
    caller: &Caller,
    inode: u64,
    offset: u64,
    count: u32,
) -> Result<(Inode, u32, bool)> {
    let inode = Inode::load(view, inode)?;
    let left_bytes = inode.file()?.size_bytes.saturating_sub(offset);
    caller.require_as_if_open(view, &inode, READ | EXECUTE)?;
    let count = left_bytes.min(count.into()).min(IO_BYTES_MAX as u64) as u32;
    Ok((inode, count, u64::from(count) == left_bytes))
}

/// The data in a range of a file, if its inode tells.
pub(crate) fn known_between(file: &File, start: u64, end: u64) -> Option<u64> {
    match end.min(file.size_bytes).saturating_sub(start) {
        inside if inside == 0 || file.hole_bytes == 0 => Some(inside),
        inside if inside == file.size_bytes || file.mapped_bytes() == 0 => Some(file.mapped_bytes()),
        _ => None,
    }
}

pub(crate) fn mapped_between(view: &mut View, inode: u64, file: &File, start: u64, end: u64) -> Result<u64> {
    match known_between(file, start, end) {
        Some(bytes) => Ok(bytes),
        None => Ok(view.mapped_bytes(Space::Data.key(inode, start), end - start)?),
    }
}
