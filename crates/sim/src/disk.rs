//! A disk whose operations take random times, overtake one another and fail on request.

use std::hash::Hash;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use weft_disk::{Disk, File, Flush, HostSpace, Io, SECTOR_BYTES, is_aligned};
use weft_runtime::World;
use xxhash_rust::xxh3::xxh3_64;

use crate::SimWorld;
use crate::medium::{Medium, SharedContents};
use crate::pipe::Pipe;

/// Of the files that the fabric keeps to use again.
const RECYCLED_SUFFIX: &str = ".free";
const HANG_STEP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Read,
    Write,
    /// The flush that is part of a write with [`Flush::Now`].
    FlushWrite,
    FlushFile,
    FlushDirectory,
    /// Every other use of the directory.
    Directory,
}

#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// Every operation fails.
    pub is_dead: bool,
    /// No operation goes on.
    pub is_hung: bool,
    /// Each step takes up to this much longer.
    pub slowness_micros: Option<u64>,
    /// Of reads and writes together.
    pub bytes_per_second: Option<u32>,
    /// One in so many of these operations fails.
    pub errors: Vec<(Operation, u64)>,
    /// Reports success for this kind of flush without doing it, as if the engine had left it out.
    pub ignored_flush: Option<Operation>,
    /// What others have taken of the host's file system.
    pub foreign_bytes: u64,
}

#[derive(Default)]
pub(crate) struct State {
    pub medium: Medium,
    pub faults: Faults,
    pub recycled_files: u64,
    /// Operations that could alter what is stored.
    pub changes: u64,
    pipe: Pipe,
}

/// A clone is the same disk.
#[derive(Clone)]
pub struct SimDisk {
    world: SimWorld,
    name: String,
    device: u64,
    host_bytes: u64,
    state: Arc<Mutex<State>>,
}

impl SimDisk {
    pub fn new(world: SimWorld, device: u64, host_bytes: u64) -> Self {
        Self { world, name: format!("disk{device}"), device, host_bytes, state: Arc::default() }
    }

    /// The same disk, whose operations stop and end with the process that has `world`.
    pub(crate) fn used_in(&self, world: &SimWorld) -> Self {
        Self { world: world.clone(), ..self.clone() }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn available_bytes(&self) -> u64 {
        let state = self.state();
        self.host_bytes.saturating_sub(state.medium.used_bytes() + state.faults.foreign_bytes)
    }

    /// As someone who tidies the host might, behind the node's back.
    pub(crate) fn remove_recycled_files(&self) {
        let medium = &mut self.state().medium;
        for (_, file) in medium.files.clone().into_iter().filter(|(name, _)| name.ends_with(RECYCLED_SUFFIX)) {
            medium.name(file, None);
        }
    }

    async fn step(&self, operation: Operation, what: impl Hash) -> io::Result<()> {
        self.world.step((self.device, operation, what)).await;
        let slowness_micros = self.state().faults.slowness_micros;
        if let Some(micros) = slowness_micros {
            self.world.sleep(Duration::from_micros(self.world.within(0..micros))).await;
        }
        while self.state().faults.is_hung {
            self.world.sleep(HANG_STEP).await;
        }
        let faults = &self.state().faults;
        let fails = faults.errors.iter().any(|&(faulty, count)| faulty == operation && self.world.one_in(count));
        if faults.is_dead || fails { Err(io::Error::other("simulated I/O error")) } else { Ok(()) }
    }

    async fn transfer(&self, bytes: usize) {
        let Some(rate) = self.state().faults.bytes_per_second else { return };
        let passed = self.state().pipe.pass(&self.world, bytes, rate);
        passed.await;
    }

    /// Runs `work` after one step and answers after another, so that a crash can come between effect and answer.
    fn perform<T: 'static>(
        &self,
        operation: Operation,
        what: impl Hash + 'static,
        work: impl FnOnce(&Self) -> io::Result<T> + 'static,
    ) -> Io<'static, T> {
        let disk = self.clone();
        self.world.detach(async move {
            disk.step(operation, what).await?;
            let outcome = work(&disk);
            disk.world.step(()).await;
            outcome
        })
    }

    fn honours(&self, flush: Operation) -> bool {
        self.state().faults.ignored_flush != Some(flush)
    }

    fn find(&self, name: &str) -> io::Result<SharedContents> {
        self.state().medium.files.get(name).cloned().ok_or(ErrorKind::NotFound.into())
    }

    fn wrap(&self, contents: SharedContents) -> Arc<dyn File> {
        Arc::new(SimFile { disk: self.clone(), contents })
    }

    /// Allows a file to grow to `bytes`.
    fn allocate(&self, contents: &SharedContents, bytes: u64) -> io::Result<()> {
        self.state().changes += 1;
        let growth_bytes = bytes.saturating_sub(contents.lock().length());
        if growth_bytes > 0 && growth_bytes > self.available_bytes() {
            Err(ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn rename_or_remove(&self, from: &str, to: Option<&str>) -> Io<'static, ()> {
        let (from, to) = (from.to_owned(), to.map(str::to_owned));
        self.perform(Operation::Directory, (from.clone(), to.clone()), move |disk| {
            let (file, mut state) = (disk.find(&from)?, disk.state());
            state.changes += 1;
            state.recycled_files += u64::from(from.ends_with(RECYCLED_SUFFIX) && to.is_some());
            state.medium.name(file, to);
            Ok(())
        })
    }
}

impl Disk for SimDisk {
    fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> u64 {
        self.device
    }

    fn space(&self) -> Io<'_, HostSpace> {
        self.perform(Operation::Directory, (), |disk| {
            Ok(HostSpace { total_bytes: disk.host_bytes, available_bytes: disk.available_bytes() })
        })
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        self.perform(Operation::Directory, (), |disk| Ok(disk.state().medium.files.keys().cloned().collect()))
    }

    fn open<'a>(&'a self, name: &'a str) -> Io<'a, Arc<dyn File>> {
        let name = name.to_owned();
        self.perform(Operation::Directory, name.clone(), move |disk| Ok(disk.wrap(disk.find(&name)?)))
    }

    fn create<'a>(&'a self, name: &'a str, bytes: u64) -> Io<'a, Arc<dyn File>> {
        let name = name.to_owned();
        self.perform(Operation::Directory, (name.clone(), bytes), move |disk| {
            let contents = disk.find(&name).unwrap_or_default();
            disk.state().medium.name(contents.clone(), Some(name));
            contents.lock().resize(0);
            disk.allocate(&contents, bytes)?;
            contents.lock().resize(bytes);
            Ok(disk.wrap(contents))
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        self.rename_or_remove(from, Some(to))
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        self.rename_or_remove(name, None)
    }

    fn flush(&self) -> Io<'_, ()> {
        let change = self.state().medium.last_change;
        self.perform(Operation::FlushDirectory, (), move |disk| {
            if disk.honours(Operation::FlushDirectory) {
                disk.state().medium.flush(change);
            }
            Ok(())
        })
    }
}

struct SimFile {
    disk: SimDisk,
    contents: SharedContents,
}

impl File for SimFile {
    fn read(&self, offset: u64, bytes: usize) -> Io<'_, Bytes> {
        assert!(offset.is_multiple_of(SECTOR_BYTES as u64) && bytes.is_multiple_of(SECTOR_BYTES) && bytes > 0);
        let contents = self.contents.clone();
        Box::pin(async move {
            self.disk.transfer(bytes).await;
            self.disk.perform(Operation::Read, (offset, bytes), move |_| Ok(contents.lock().read(offset, bytes))).await
        })
    }

    fn write(&self, offset: u64, parts: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        assert!(offset.is_multiple_of(SECTOR_BYTES as u64) && parts.iter().all(|part| is_aligned(part)));
        let (disk, contents) = (self.disk.clone(), self.contents.clone());
        self.disk.world.detach(async move {
            disk.transfer(parts.iter().map(Bytes::len).sum()).await;
            let mut sectors = Vec::new();
            for part in &parts {
                sectors.extend(part.chunks(SECTOR_BYTES).map(|sector| part.slice_ref(sector)));
            }
            // In two pieces, so that a kill or an error can leave a part.
            let (front, back) = sectors.split_at(disk.world.within(0..sectors.len() as u64 + 1) as usize);
            let (mut end, hash) = (offset, parts.iter().fold(0, |hash, part| hash ^ xxh3_64(part)));
            for piece in [front, back].into_iter().filter(|piece| !piece.is_empty()) {
                let start = end;
                end += (piece.len() * SECTOR_BYTES) as u64;
                disk.step(Operation::Write, (start, hash)).await?;
                disk.allocate(&contents, end)?;
                contents.lock().write(start, piece);
            }
            if flush == Flush::Now {
                let change = contents.lock().last_change;
                disk.step(Operation::FlushWrite, ()).await?;
                if disk.honours(Operation::FlushWrite) {
                    contents.lock().flush_range(offset, end, change);
                }
            }
            Ok(())
        })
    }

    fn bytes(&self) -> Io<'_, u64> {
        let contents = self.contents.clone();
        self.disk.perform(Operation::Read, (), move |_| Ok(contents.lock().length()))
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        let contents = self.contents.clone();
        self.disk.perform(Operation::Write, bytes, move |disk| {
            disk.allocate(&contents, bytes)?;
            contents.lock().resize(bytes);
            Ok(())
        })
    }

    fn flush(&self) -> Io<'_, ()> {
        let (contents, change) = (self.contents.clone(), self.contents.lock().last_change);
        self.disk.perform(Operation::FlushFile, (), move |disk| {
            if disk.honours(Operation::FlushFile) {
                contents.lock().flush(change);
            }
            Ok(())
        })
    }
}
