//! One disk of the pool: whether it works, which replicas it holds, and how much room it has.
//!
//! A deleted replica's file is kept for a while and handed to a new extent, because a flush costs far less in space
//! that was written before. Such files count as free.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use weft_disk::{Disk, File};

use crate::catalogue::{DiskRecord, parse_extent_id};
use crate::{Class, DiskId, Error, ExtentId};

/// Open descriptors kept per disk.
const HANDLES_MAX: usize = 2048;
/// Enough for a few seconds of overwriting at full speed.
const RECYCLED_BYTES_MAX: u64 = 4 << 30;
/// After this the host gets the space back.
const RECYCLED_LIFETIME: Duration = Duration::from_secs(20);
/// Of a disk with a stated size, left for the label, the directory itself and an embedded coordinator.
const OVERHEAD_BYTES_MAX: u64 = 8 << 20;

pub(crate) const REPLICA_SUFFIX: &str = ".extent";
const RECYCLED_SUFFIX: &str = ".free";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskState {
    Healthy,
    /// Takes no more writes until the node restarts.
    Failed(String),
    Missing,
}

#[derive(Clone, Debug)]
pub struct DiskStatus {
    pub id: DiskId,
    pub name: String,
    pub class: Class,
    pub state: DiskState,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// Whether any extent should have a replica on it.
    pub is_needed: bool,
}

pub(crate) struct Member {
    pub record: DiskRecord,
    /// If not, only the coordinator remembers it.
    pub is_given: bool,
    disk: Result<Arc<dyn Disk>, DiskState>,
    size_bytes: Option<u64>,
    has_failed: AtomicBool,
    ledger: Mutex<Ledger>,
    handles: Cache<ExtentId, Arc<dyn File>>,
}

#[derive(Default)]
struct Ledger {
    failure: String,
    replicas: foldhash::HashMap<ExtentId, u32>,
    space: Space,
    /// Oldest first.
    recycled: VecDeque<Recycled>,
    recycled_bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Space {
    pub used_bytes: u64,
    /// How far clients may fill the disk.
    pub capacity_bytes: u64,
    /// How far the node's own work may. It is higher where the host has more room than Weft means to take.
    pub limit_bytes: u64,
}

struct Recycled {
    name: String,
    bytes: u32,
    since: Duration,
}

/// A file for a new replica.
pub(crate) struct Fresh {
    pub file: Arc<dyn File>,
    pub is_recycled: bool,
}

fn replica_name(extent: ExtentId) -> String {
    format!("{extent}{REPLICA_SUFFIX}")
}

impl Member {
    pub fn new(record: DiskRecord, disk: Result<Arc<dyn Disk>, DiskState>, size_bytes: Option<u64>) -> Self {
        let handles = Cache::new(HANDLES_MAX);
        Self {
            record,
            is_given: true,
            disk,
            size_bytes,
            has_failed: AtomicBool::new(false),
            ledger: Mutex::default(),
            handles,
        }
    }

    pub fn absent(record: DiskRecord) -> Self {
        Self { is_given: false, ..Self::new(record, Err(DiskState::Missing), None) }
    }

    /// Takes stock of the files that the disk listed. `file_bytes` knows the extents that the coordinator lists.
    pub fn take_stock(&self, names: Vec<String>, now: Duration, file_bytes: impl Fn(ExtentId) -> Option<u32>) {
        let mut ledger = self.ledger.lock();
        for name in names {
            if let Some(extent) = name.strip_suffix(REPLICA_SUFFIX).and_then(parse_extent_id) {
                ledger.set(extent, file_bytes(extent));
            } else if let Some(bytes) =
                name.strip_suffix(RECYCLED_SUFFIX).and_then(|stem| stem.rsplit_once('.')?.1.parse().ok())
            {
                ledger.recycle(Recycled { name, bytes, since: now });
            }
        }
    }

    pub fn disk(&self) -> io::Result<&dyn Disk> {
        self.disk.as_deref().map_err(|_| io::Error::other("the disk is missing"))
    }

    /// The place that this disk is part of, while it is healthy.
    pub fn place(&self) -> Option<u64> {
        self.disk.as_ref().ok().filter(|_| !self.has_failed.load(Ordering::Acquire)).map(|disk| disk.device())
    }

    pub fn is_healthy(&self) -> bool {
        self.place().is_some()
    }

    pub fn holds(&self, extent: ExtentId) -> bool {
        self.ledger.lock().replicas.contains_key(&extent)
    }

    pub fn space(&self) -> Space {
        self.ledger.lock().space
    }

    pub fn status(&self, is_needed: bool) -> DiskStatus {
        let ledger = self.ledger.lock();
        let state = match &self.disk {
            Err(state) => state.clone(),
            Ok(_) if self.is_healthy() => DiskState::Healthy,
            Ok(_) => DiskState::Failed(ledger.failure.clone()),
        };
        let DiskRecord { id, name, class } = self.record.clone();
        let Space { capacity_bytes, used_bytes, .. } = ledger.space;
        DiskStatus { id, name, class, state, capacity_bytes, used_bytes, is_needed }
    }

    /// Judges an error from a call that changes the disk. Unless it is a passing shortage, the disk is retired: after
    /// a failed flush, a later one that succeeds proves nothing.
    pub fn blame(&self, error: &io::Error) -> Error {
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            return Error::NoSpace;
        }
        let mut ledger = self.ledger.lock();
        if !is_shortage(error) && self.is_healthy() {
            tracing::error!(disk = ?self.record.name, %error, "the disk has failed and takes no more writes");
            ledger.failure = error.to_string();
            self.has_failed.store(true, Ordering::Release);
        }
        Error::Unavailable(format!("disk {:?}: {error}", self.record.name))
    }

    /// Asks the host how much room there is, which `sharers` disks on this file system divide.
    pub async fn measure(&self, sharers: u64) -> io::Result<()> {
        let host = self.disk()?.space().await?;
        let mut ledger = self.ledger.lock();
        let held_bytes = ledger.space.used_bytes + ledger.recycled_bytes;
        let keeping_free = |bytes: u64| (held_bytes + host.available_bytes / sharers).saturating_sub(bytes / sharers);
        let host_bytes = keeping_free(OVERHEAD_BYTES_MAX.min(host.total_bytes / 32));
        (ledger.space.capacity_bytes, ledger.space.limit_bytes) = match self.size_bytes {
            Some(size) => {
                let bytes = host_bytes.min(size - OVERHEAD_BYTES_MAX.min(size / 8) - size / 1000);
                (bytes, bytes)
            }
            None => (keeping_free(host.total_bytes / 10), host_bytes),
        };
        Ok(())
    }

    pub async fn open(&self, extent: ExtentId) -> io::Result<Arc<dyn File>> {
        if let Some(file) = self.handles.get(&extent) {
            return Ok(file);
        }
        let opened = self.disk()?.open(&replica_name(extent)).await;
        let mut ledger = self.ledger.lock();
        match &opened {
            Ok(file) if ledger.replicas.contains_key(&extent) => self.handles.insert(extent, file.clone()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => ledger.set(extent, None),
            _ => {}
        }
        opened
    }

    /// Books the space of a replica, or corrects the booking.
    pub fn book(&self, extent: ExtentId, bytes: u32) {
        self.ledger.lock().set(extent, Some(bytes));
    }

    /// Makes the file of a booked replica. It holds arbitrary bytes, and is not durable yet.
    pub async fn create(&self, extent: ExtentId, bytes: u32) -> io::Result<Fresh> {
        let (disk, name) = (self.disk()?, replica_name(extent));
        let recycled = self.ledger.lock().take_recycled(|recycled| recycled.bytes == bytes);
        let is_recycled = match recycled {
            Some(recycled) => existed(disk.rename(&recycled.name, &name).await)?,
            None => false,
        };
        let file = if is_recycled {
            let file = disk.open(&name).await?;
            // It may come from a creation that failed half-way.
            file.truncate(bytes.into()).await?;
            file
        } else {
            self.release_recycled(Duration::ZERO).await?;
            disk.create(&name, bytes.into()).await?
        };
        self.handles.insert(extent, file.clone());
        Ok(Fresh { file, is_recycled })
    }

    /// Durably removes the replica, if it is here.
    pub async fn delete(&self, extent: ExtentId, now: Duration) -> io::Result<()> {
        let (disk, name) = (self.disk()?, replica_name(extent));
        let bytes = self.ledger.lock().replicas.get(&extent).copied();
        let recycled = bytes.filter(|bytes| bytes.is_power_of_two()).map(|bytes| Recycled {
            name: format!("{extent}.{bytes}{RECYCLED_SUFFIX}"),
            bytes,
            since: now,
        });
        let removed = match &recycled {
            Some(recycled) => disk.rename(&name, &recycled.name).await,
            None => disk.remove(&name).await,
        };
        let existed = existed(removed)?;
        disk.flush().await?;
        let mut ledger = self.ledger.lock();
        self.handles.remove(&extent);
        ledger.set(extent, None);
        if let Some(recycled) = recycled.filter(|_| existed) {
            ledger.recycle(recycled);
        }
        Ok(())
    }

    /// Deletes the recycled files that are old at `now`, or that take room which is needed.
    pub async fn release_recycled(&self, now: Duration) -> io::Result<()> {
        loop {
            let oldest = {
                let mut ledger = self.ledger.lock();
                let room_bytes = ledger.space.capacity_bytes.saturating_sub(ledger.space.used_bytes);
                let is_crowded = ledger.recycled_bytes > room_bytes.min(RECYCLED_BYTES_MAX);
                ledger.take_recycled(|recycled| is_crowded || recycled.since + RECYCLED_LIFETIME < now)
            };
            let Some(oldest) = oldest else { return Ok(()) };
            existed(self.disk()?.remove(&oldest.name).await)?;
        }
    }
}

/// Whether the error says something about this process, and nothing about the disk.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    /// `ENFILE` and `EMFILE`, which have no kind of their own.
    const OUT_OF_DESCRIPTORS: [i32; 2] = [23, 24];
    error.kind() == io::ErrorKind::OutOfMemory
        || error.raw_os_error().is_some_and(|code| OUT_OF_DESCRIPTORS.contains(&code))
}

fn existed(change: io::Result<()>) -> io::Result<bool> {
    match change {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|()| true),
    }
}

impl Ledger {
    fn set(&mut self, extent: ExtentId, bytes: Option<u32>) {
        let before = match bytes {
            Some(bytes) => self.replicas.insert(extent, bytes),
            None => self.replicas.remove(&extent),
        };
        self.space.used_bytes += u64::from(bytes.unwrap_or(0));
        self.space.used_bytes -= u64::from(before.unwrap_or(0));
    }

    fn recycle(&mut self, recycled: Recycled) {
        // A replica that was copied back and deleted again has replaced its earlier file.
        self.take_recycled(|earlier| earlier.name == recycled.name);
        self.recycled_bytes += u64::from(recycled.bytes);
        self.recycled.push_back(recycled);
    }

    fn take_recycled(&mut self, wanted: impl Fn(&Recycled) -> bool) -> Option<Recycled> {
        let recycled = self.recycled.remove(self.recycled.iter().position(wanted)?)?;
        self.recycled_bytes -= u64::from(recycled.bytes);
        Some(recycled)
    }
}
