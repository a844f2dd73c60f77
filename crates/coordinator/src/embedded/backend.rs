//! The file under redb. It adds two things that redb lacks.
//!
//! redb verifies its pages only while it opens, and may panic on one that rots later. So each page's hash is kept in
//! memory from the first time it is seen, and a read that differs is an error before redb parses it.
//!
//! redb's files are sparse, so any commit could fail on a full file system. This one is allocated ahead.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;

const PAGE_BYTES: usize = 4096;
/// Room for some thousand keys, however small the file is.
const ALLOCATED_BYTES_MIN: u64 = 1 << 20;

#[derive(Debug)]
pub struct GuardedFile {
    file: File,
    hashes: Mutex<Vec<Option<NonZeroU64>>>,
}

impl GuardedFile {
    pub fn new(file: File) -> io::Result<Self> {
        let bytes = file.metadata()?.len();
        let guarded = Self { file, hashes: Mutex::new(vec![None; pages(bytes)]) };
        guarded.allocate_ahead(bytes);
        Ok(guarded)
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        match rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, bytes)) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            allocated => Ok(allocated?),
        }
    }

    /// redb grows by doubling. A refusal is no reason to fail before the space is needed.
    fn allocate_ahead(&self, bytes: u64) {
        let _ = self.allocate((2 * bytes).max(ALLOCATED_BYTES_MIN));
    }
}

fn pages(bytes: u64) -> usize {
    bytes.div_ceil(PAGE_BYTES as u64) as usize
}

/// The pages that `bytes` at `offset` cover. Only redb's header is read and written in less than whole pages.
fn hashed_pages(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, Option<NonZeroU64>)> {
    let bytes = if offset > 0 && offset.is_multiple_of(PAGE_BYTES as u64) { bytes } else { &[] };
    (pages(offset)..).zip(bytes.chunks_exact(PAGE_BYTES).map(|page| NonZeroU64::new(xxh3_64(page) | 1)))
}

impl StorageBackend for GuardedFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read_exact_at(out, offset)?;
        let mut hashes = self.hashes.lock();
        for (page, hash) in hashed_pages(offset, out) {
            match hashes.get_mut(page) {
                Some(known) if known.is_none() || *known == hash => *known = hash,
                _ => return Err(io::Error::other(format!("page {page} has changed on the disk")).into()),
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let mut hashes = self.hashes.lock();
        for (page, hash) in hashed_pages(offset, data) {
            hashes[page] = hash;
        }
        Ok(self.file.write_all_at(data, offset)?)
    }

    fn set_len(&self, bytes: u64) -> Result<(), BackendError> {
        self.allocate(bytes)?;
        self.file.set_len(bytes)?;
        self.hashes.lock().resize(pages(bytes), None);
        self.allocate_ahead(bytes);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file.sync_data()?)
    }
}
