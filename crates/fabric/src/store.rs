//! One of this node's disks: whether it works, which replicas it holds, and how much room it has.
//!
//! A deleted replica's file is kept for a while and handed to a new extent, because a flush costs far less in space
//! that was written before. Such files count as free.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use weft_disk::{Disk, File};
use weft_transport::Turns;

use crate::catalogue::parse_extent_id;
use crate::host::Gate;
use crate::member::Size;
use crate::request::Fault;
use crate::roster::Roster;
use crate::{DiskId, DiskState, ExtentId};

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

pub(crate) struct Store {
    pub id: DiskId,
    pub disk: Arc<dyn Disk>,
    size_bytes: Option<u64>,
    has_failed: AtomicBool,
    ledger: Mutex<Ledger>,
    handles: Cache<ExtentId, Arc<dyn File>>,
    /// Of the replicas that are open or being changed.
    pub gates: Mutex<BTreeMap<ExtentId, Gate>>,
    /// As the disk has it, with the label's time.
    pub noted: tokio::sync::Mutex<Roster>,
    /// When the routine look at the disk began, while it lasts.
    pub probed_since: Mutex<Option<Duration>>,
    pub turns: Turns,
}

#[derive(Default)]
struct Ledger {
    failure: String,
    replicas: foldhash::HashMap<ExtentId, u32>,
    used_bytes: u64,
    size: Size,
    /// Oldest first.
    recycled: VecDeque<Recycled>,
    recycled_bytes: u64,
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

pub(crate) fn replica_name(extent: ExtentId) -> String {
    format!("{extent}{REPLICA_SUFFIX}")
}

impl Store {
    pub fn new(id: DiskId, disk: Arc<dyn Disk>, size_bytes: Option<u64>) -> Self {
        let (has_failed, ledger, gates, noted, probed_since, turns) = Default::default();
        let handles = Cache::new(HANDLES_MAX);
        Self { id, disk, size_bytes, has_failed, ledger, handles, gates, noted, probed_since, turns }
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

    pub fn is_healthy(&self) -> bool {
        !self.has_failed.load(Ordering::Acquire)
    }

    pub fn state(&self) -> DiskState {
        if self.is_healthy() { DiskState::Healthy } else { DiskState::Failed(self.ledger.lock().failure.clone()) }
    }

    pub fn holds(&self, extent: ExtentId) -> bool {
        self.ledger.lock().replicas.contains_key(&extent)
    }

    pub fn is_empty(&self) -> bool {
        self.ledger.lock().replicas.is_empty()
    }

    pub fn size(&self) -> Size {
        self.ledger.lock().size
    }

    /// Judges an error from a call that changes the disk. Unless it is a passing shortage, the disk is retired: after
    /// a failed flush, a later one that succeeds proves nothing.
    pub fn blame(&self, error: &io::Error) -> Fault {
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            return Fault::NoSpace;
        }
        let mut ledger = self.ledger.lock();
        if !is_shortage(error) && self.is_healthy() {
            tracing::error!(disk = ?self.disk.name(), %error, "the disk has failed and takes no more writes");
            ledger.failure = error.to_string();
            self.has_failed.store(true, Ordering::Release);
        }
        self.fault(error)
    }

    pub fn fault(&self, error: &io::Error) -> Fault {
        let reason = format!("disk {:?}: {error}", self.disk.name());
        if is_shortage(error) { Fault::Unreachable(reason) } else { Fault::Io(reason) }
    }

    /// Asks the host how much room there is, which `sharers` disks on this file system divide.
    pub async fn measure(&self, sharers: u64) -> io::Result<()> {
        let host = self.disk.space().await?;
        let mut ledger = self.ledger.lock();
        let held_bytes = ledger.used_bytes + ledger.recycled_bytes;
        let keeping_free = |bytes: u64| (held_bytes + host.available_bytes / sharers).saturating_sub(bytes / sharers);
        let host_bytes = keeping_free(OVERHEAD_BYTES_MAX.min(host.total_bytes / 32));
        (ledger.size.capacity_bytes, ledger.size.limit_bytes) = match self.size_bytes {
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
        let opened = self.disk.open(&replica_name(extent)).await;
        let mut ledger = self.ledger.lock();
        match &opened {
            Ok(file) if ledger.replicas.contains_key(&extent) => self.handles.insert(extent, file.clone()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => ledger.set(extent, None),
            _ => {}
        }
        opened
    }

    /// Durably gives a replica's file its final size.
    pub async fn resize(&self, extent: ExtentId, file: &dyn File, bytes: u32) -> io::Result<()> {
        file.truncate(bytes.into()).await?;
        self.ledger.lock().set(extent, Some(bytes));
        file.flush().await
    }

    /// Makes the file of a replica. It holds arbitrary bytes, and is not durable yet.
    pub async fn create(&self, extent: ExtentId, bytes: u32) -> io::Result<Fresh> {
        let (disk, name) = (&self.disk, replica_name(extent));
        self.ledger.lock().set(extent, Some(bytes));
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
        let (disk, name) = (&self.disk, replica_name(extent));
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
                let room_bytes = ledger.size.capacity_bytes.saturating_sub(ledger.used_bytes);
                let is_crowded = ledger.recycled_bytes > room_bytes.min(RECYCLED_BYTES_MAX);
                ledger.take_recycled(|recycled| is_crowded || recycled.since + RECYCLED_LIFETIME < now)
            };
            let Some(oldest) = oldest else { return Ok(()) };
            existed(self.disk.remove(&oldest.name).await)?;
        }
    }
}

/// Whether the error says something about this process, and nothing about the disk.
fn is_shortage(error: &io::Error) -> bool {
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
        self.used_bytes += u64::from(bytes.unwrap_or(0));
        self.used_bytes -= u64::from(before.unwrap_or(0));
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
