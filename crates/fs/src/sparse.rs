//! Finding, making and copying holes (RFC 7862). A range of any size is read from the index in bounded steps.

use std::ops::Range;

use bytes::Bytes;
use weft_shard::{Answer, Intent, Transaction, View};

use crate::acl::{EXECUTE, READ, WRITE};
use crate::data::{known_between, mapped_between};
use crate::error::{Error, Result};
use crate::fs::ADD_METADATA;
use crate::inode::{File, Inode};
use crate::layout::{Space, Totals};
use crate::limits::{COPY_BYTES_MAX, COPY_STEP_BYTES, COPY_STEPS_MAX, COUNT_STEP_BYTES, FILE_BYTES_MAX};
use crate::{Caller, Change, Fs, Request, Stability};

/// The search for a hole starts with this much and doubles, so that a near one is found at little cost.
const FIRST_WINDOW_BYTES: u64 = 64 << 10;

impl Fs {
    /// The next data or hole at or after `offset`, and whether that is the end of the file, which counts as both.
    pub async fn seek(&self, caller: &Caller, inode: u64, offset: u64, to_data: bool) -> Result<(u64, bool)> {
        let mut position = offset;
        loop {
            let step = |view: &mut View| {
                let file = open(view, caller, inode, READ | WRITE | EXECUTE)?.1;
                if offset >= file.size_bytes {
                    return Err(Error::PastEnd);
                }
                let found = if to_data {
                    next_data(view, inode, position..file.size_bytes)?
                } else if file.hole_bytes == 0 {
                    file.size_bytes
                } else {
                    next_hole(view, inode, position..file.size_bytes.min(position + COUNT_STEP_BYTES))?
                };
                Ok((found, found == file.size_bytes))
            };
            let (found, is_end) = self.view(step).await?;
            if to_data || is_end || found < position + COUNT_STEP_BYTES {
                return Ok((found, is_end));
            }
            position = found;
            self.shard().world().yield_now().await;
        }
    }

    /// Extends the file over the range, if the range's holes could be filled now. Nothing is set aside for them: every
    /// write goes to new space, so no reservation could promise that a later one fits.
    pub async fn allocate(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        offset: u64,
        bytes: u64,
    ) -> Result<Change> {
        caller.require_writable()?;
        let end = offset.checked_add(bytes).filter(|&end| end <= FILE_BYTES_MAX).ok_or(Error::TooLarge)?;
        if bytes == 0 {
            return Err(Error::Invalid);
        }
        let is_retry = request.is_some_and(|request| self.remembers(request));
        let needed_bytes = if is_retry { 0 } else { bytes - self.count_data(caller, inode, offset..end).await? };
        let pool = self.shard().space();
        // Room that deletes are about to give back is not in these figures yet, so the shard has the last word.
        let is_roomy = needed_bytes <= pool.total_bytes.saturating_sub(pool.used_bytes);
        let intent = if is_roomy { ADD_METADATA } else { Intent::Add { bytes: needed_bytes } };
        let apply = |txn: &mut Transaction, stamp| {
            let (before, file) = open(txn, caller, inode, WRITE)?;
            let used_bytes = Totals::load(txn)?.charged_bytes();
            self.require_quota(used_bytes, used_bytes.saturating_add(needed_bytes))?;
            self.require_undelegated(inode)?;
            self.counting.require_idle(inode)?;
            let mut after = before;
            self.resize(txn, &mut after, file.size_bytes.max(end), file.mapped_bytes())?;
            caller.drop_privileges_on_write(&mut after);
            after.mark_modified(stamp);
            after.store(txn)?;
            Ok((0, after.since(&before)))
        };
        let replay = |view: &mut View, _| Change::current(view, inode);
        self.counting.when_idle(|| self.change(request, (intent, Answer::WhenDurable), apply, replay)).await
    }

    /// Makes the range a hole, all at once. The size stays.
    pub async fn deallocate(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        offset: u64,
        bytes: u64,
    ) -> Result<Change> {
        caller.require_writable()?;
        if bytes == 0 {
            return Err(Error::Invalid);
        }
        self.punch(caller, request, inode, offset..offset.saturating_add(bytes), 0, Answer::WhenDurable).await
    }

    /// Each end is an inode and an offset, and 0 `bytes` means all that follow. Gives how many were copied, durably.
    ///
    /// That is fewer at the end of the source, at [`COPY_BYTES_MAX`], or if an error came after some. Holes stay holes.
    pub async fn copy(&self, caller: &Caller, from: (u64, u64), to: (u64, u64), bytes: u64) -> Result<u64> {
        caller.require_writable()?;
        let source = self.view(|view| {
            open(view, caller, to.0, WRITE)?;
            open(view, caller, from.0, READ | EXECUTE)
        });
        let left_bytes = source.await?.1.size_bytes.checked_sub(from.1).ok_or(Error::Invalid)?;
        let bytes = if bytes == 0 { left_bytes } else { bytes.min(left_bytes) };
        if from.0 == to.0 && from.1.abs_diff(to.1) < bytes {
            return Err(Error::Invalid);
        } else if to.1.saturating_add(bytes) > FILE_BYTES_MAX {
            return Err(Error::TooLarge);
        }
        let (bytes, mut copied) = (bytes.min(COPY_BYTES_MAX), 0);
        for _ in 0..COPY_STEPS_MAX {
            match self.copy_run(caller, (from.0, from.1 + copied), (to.0, to.1 + copied), bytes - copied).await {
                Err(error) if copied == 0 => return Err(error),
                Ok(0) | Err(_) => break,
                Ok(run_bytes) => copied += run_bytes,
            }
            self.shard().world().yield_now().await;
        }
        self.shard().flush().await?;
        Ok(copied)
    }

    /// Copies the hole or the data that comes first, without waiting for the disks. Gives 0 if nothing is left.
    async fn copy_run(&self, caller: &Caller, (from, start): (u64, u64), to: (u64, u64), bytes: u64) -> Result<u64> {
        let measure = |view: &mut View| {
            let end = Inode::load(view, from)?.file()?.size_bytes.clamp(start, start + bytes);
            let data = next_data(view, from, start..end)?;
            let is_hole = data > start;
            let run_end = if is_hole { data } else { next_hole(view, from, start..end.min(start + COPY_STEP_BYTES))? };
            Ok((is_hole, run_end - start))
        };
        match self.view(measure).await? {
            (_, 0) => Ok(0),
            (true, bytes) => {
                self.punch(caller, None, to.0, to.1..to.1 + bytes, to.1 + bytes, Answer::AtOnce).await?;
                Ok(bytes)
            }
            (false, bytes) => {
                let data = match &self.read(caller, from, start, bytes as u32).await?.chunks[..] {
                    [only] => only.clone(),
                    chunks => Bytes::from(chunks.concat()),
                };
                Ok(self.write(caller, None, to.0, to.1, data, Stability::Unstable).await?.count.into())
            }
        }
    }

    /// Erases a range, and extends the file to `least_bytes`. A long range is counted first, as for a truncation.
    async fn punch(
        &self,
        caller: &Caller,
        request: Option<Request>,
        inode: u64,
        range: Range<u64>,
        least_bytes: u64,
        answer: Answer,
    ) -> Result<Change> {
        let Range { start, end } = range;
        let attempt = |counted_bytes: Option<u64>| {
            let apply = move |txn: &mut Transaction, stamp| {
                let (before, file) = open(txn, caller, inode, WRITE)?;
                self.require_undelegated(inode)?;
                let end = end.min(file.size_bytes).max(start);
                let erased_bytes = match counted_bytes {
                    Some(counted_bytes) => counted_bytes,
                    None if end - start > COUNT_STEP_BYTES && known_between(&file, start, end).is_none() => {
                        return Err(Error::Busy);
                    }
                    None => {
                        self.counting.require_idle(inode)?;
                        mapped_between(txn, inode, &file, start, end)?
                    }
                };
                if erased_bytes > 0 {
                    txn.erase(Space::Data.key(inode, start), end - start);
                }
                let (mut after, kept_bytes) = (before, file.mapped_bytes().saturating_sub(erased_bytes));
                self.resize(txn, &mut after, file.size_bytes.max(least_bytes), kept_bytes)?;
                caller.drop_privileges_on_write(&mut after);
                after.mark_modified(stamp);
                after.store(txn)?;
                Ok((0, after.since(&before)))
            };
            self.change(request, (Intent::Release, answer), apply, |view, _| Change::current(view, inode))
        };
        match attempt(None).await {
            Err(Error::Busy) => {
                let _turn = self.counting.begin(inode).await;
                // A view may leave out writes that got in before the turn and are not durable yet.
                self.shard().flush().await?;
                attempt(Some(self.count_data(caller, inode, start..end).await?)).await
            }
            outcome => outcome,
        }
    }

    /// In a range of a file that the caller may write.
    async fn count_data(&self, caller: &Caller, inode: u64, Range { start, end }: Range<u64>) -> Result<u64> {
        let (_, file) = self.view(|view| open(view, caller, inode, WRITE)).await?;
        match known_between(&file, start, end) {
            Some(bytes) => Ok(bytes),
            None => self.count_mapped(inode, start, end.min(file.size_bytes)).await,
        }
    }
}

fn open(view: &mut View, caller: &Caller, inode: u64, one_of: u32) -> Result<(Inode, File)> {
    let inode = Inode::load(view, inode)?;
    let file = inode.file()?;
    caller.require_as_if_open(view, &inode, one_of)?;
    Ok((inode, file))
}

/// The end of the range if it has none.
fn next_data(view: &mut View, inode: u64, range: Range<u64>) -> Result<u64> {
    let data = view.next_data(Space::Data.key(inode, range.start), range.end.saturating_sub(range.start))?;
    Ok(data.map_or(range.end, |key| key.offset()))
}

/// The end of the range if it has none. It reads the range's index about three times over.
fn next_hole(view: &mut View, inode: u64, Range { mut start, mut end }: Range<u64>) -> Result<u64> {
    let (mut window_bytes, mut is_closing_in) = (FIRST_WINDOW_BYTES, false);
    while start < end {
        let count = if is_closing_in { (end - start).div_ceil(2) } else { window_bytes.min(end - start) };
        match view.mapped_bytes(Space::Data.key(inode, start), count)? {
            mapped_bytes if mapped_bytes == count => {
                (start, window_bytes) = (start + count, window_bytes.max(2 * count))
            }
            // The data before the first hole is no more than all that the window has.
            mapped_bytes => (end, is_closing_in) = (start + mapped_bytes, true),
        }
    }
    Ok(end)
}
