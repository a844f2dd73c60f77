//! A stopped node's disks, read without a coordinator. Nothing here changes them.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weft_coordinator::record;
use weft_disk::{Disk, File};

use crate::append::{Header, Kind, SECTOR, Site};
use crate::catalogue::parse_extent_id;
use crate::joining::{Finding, examine};
use crate::label::{self, DiskLabel, ReplicaLabel};
use crate::owner::UNUSED_FRACTION_MAX;
use crate::roster::Roster;
use crate::store::{REPLICA_SUFFIX, replica_name};
use crate::{DiskConfig, DiskId, Error, ExtentId, NodeId, StreamKind};

const WINDOW_BYTES: u32 = 1 << 20;

/// Disks of one pool.
pub struct Stock {
    pub(crate) disks: Vec<Held>,
    /// Why the other directories cannot be read as disks.
    pub faults: Vec<String>,
}

pub(crate) struct Held {
    pub config: DiskConfig,
    pub label: DiskLabel,
    pub roster: Option<Roster>,
    pub replicas: Vec<ExtentId>,
}

/// What one replica's file says of itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub extent: ExtentId,
    pub file_bytes: u32,
    /// Stream and salt. A copy that was being made has none.
    pub label: Option<(StreamKind, u64)>,
    /// The seal's length, and the acknowledged one.
    pub mark: Option<(u32, u32)>,
}

#[derive(Default)]
pub struct Audit {
    /// Acknowledged bytes that fail their checksums.
    pub damage: Vec<String>,
    /// Files that cannot be verified.
    pub doubts: Vec<String>,
    pub replicas: usize,
    pub checked_bytes: u64,
}

impl Stock {
    pub async fn take(configs: Vec<DiskConfig>) -> Result<Self, Error> {
        let mut stock = Self { disks: Vec::new(), faults: Vec::new() };
        for config in configs {
            let name = config.disk.name().to_owned();
            match examine(&*config.disk).await? {
                Finding::Blank => stock.faults.push(format!("disk {name:?} is empty: wiped, or not mounted")),
                Finding::Broken(reason) => stock.faults.push(format!("disk {name:?} cannot be used: {reason}")),
                Finding::Labelled(label, names) => {
                    let clashes = |it: &&Held| it.label.cluster.id != label.cluster.id || it.label.disk == label.disk;
                    if let Some(other) = stock.disks.iter().find(clashes) {
                        let how = if other.label.disk == label.disk { "is a copy of" } else { "has another pool than" };
                        let other = other.config.disk.name();
                        return Err(Error::Refused(format!("disk {name:?} {how} {other:?}; leave one of them out")));
                    }
                    let roster = Roster::read(&*config.disk).await;
                    stock.disks.push(Held { config, label, roster, replicas: replicas_among(&names).collect() });
                }
            }
        }
        Ok(stock)
    }

    /// With their names.
    pub fn ids(&self) -> impl Iterator<Item = (DiskId, &str)> {
        self.disks.iter().map(|held| (held.label.disk, held.config.disk.name()))
    }

    /// The id that their node has while it is in no cluster.
    pub fn lone_node(&self) -> Result<NodeId, Error> {
        let faults: String = self.faults.iter().map(|fault| format!("{fault}; ")).collect();
        let none = || Error::Refused(format!("{faults}no disk of a pool was found; name the node's disks with --disk"));
        self.disks.first().map(|held| NodeId(held.label.cluster.id)).ok_or_else(none)
    }

    /// The node that last had them.
    pub fn last_node(&self) -> Option<NodeId> {
        let disks = &Roster::newest(self.rosters())?.disks;
        disks.iter().find(|record| self.ids().any(|(id, _)| id == record.id)).map(|record| record.node)
    }

    /// Names the pool's other disks.
    pub fn absent(&self) -> Vec<String> {
        Roster::absent(self.rosters(), &Vec::from_iter(self.ids().map(|(id, _)| id)))
    }

    fn rosters(&self) -> impl Iterator<Item = &Roster> {
        self.disks.iter().filter_map(|held| held.roster.as_ref())
    }

    /// Verifies every append of every replica.
    pub async fn audit(&self) -> Audit {
        let mut audit = Audit::default();
        for held in &self.disks {
            for &extent in &held.replicas {
                let name = format!("{} on disk {:?}", replica_name(extent), held.config.disk.name());
                audit.replicas += 1;
                match Reading::open(&*held.config.disk, extent).await {
                    Err(error) => audit.damage.push(error.to_string()),
                    Ok(Reading { label: None, .. }) => {
                        audit.doubts.push(format!("{name} has no label: it is half made, or its start is damaged"))
                    }
                    Ok(mut reading) => {
                        let (intact_bytes, damaged_at) = reading.verify().await;
                        audit.checked_bytes += u64::from(intact_bytes);
                        audit.damage.extend(damaged_at.map(|offset| format!("{name} is damaged from byte {offset}")));
                    }
                }
            }
        }
        audit
    }
}

impl Held {
    pub async fn sight(&self, extent: ExtentId) -> Result<Sighting, Error> {
        let mut reading = Reading::open(&*self.config.disk, extent).await?;
        Ok(Sighting { extent, file_bytes: reading.file_bytes, label: reading.label, mark: reading.find_mark().await })
    }
}

pub(crate) fn replicas_among(names: &[String]) -> impl Iterator<Item = ExtentId> {
    names.iter().filter_map(|name| parse_extent_id(name.strip_suffix(REPLICA_SUFFIX)?))
}

/// A key comes before its files and goes after them, so a replica without one shows that the coordinator has gone back.
/// Its revision may not, since other users of an etcd raise that.
pub(crate) async fn has_replica(disk: &dyn Disk, unlisted: impl IntoIterator<Item = ExtentId>) -> bool {
    for extent in unlisted {
        if Reading::open(disk, extent).await.is_ok_and(|reading| reading.label.is_some()) {
            return true;
        }
    }
    false
}

struct Reading {
    file: Arc<dyn File>,
    file_bytes: u32,
    extent: ExtentId,
    label: Option<(StreamKind, u64)>,
    /// What was asked for last. `window` is empty if that failed.
    held: Range<u32>,
    window: Bytes,
}

impl Reading {
    async fn open(disk: &dyn Disk, extent: ExtentId) -> Result<Self, Error> {
        let name = replica_name(extent);
        let failed = |error| Error::Unavailable(format!("cannot open {name} on disk {:?}: {error}", disk.name()));
        let file = disk.open(&name).await.map_err(failed)?;
        let bytes = file.bytes().await.map_err(failed)?.min(i32::MAX as u64) as u32;
        let label = match label::decode::<ReplicaLabel>(&file.read(0, SECTOR as usize).await.unwrap_or_default()) {
            // A reused file has its last extent's label until it is complete.
            Ok(label) => (label.extent == extent).then_some((label.stream, label.salt)),
            Err(record::Error::Malformed(_)) => None,
            Err(newer) => return Err(newer.into()),
        };
        Ok(Self { file, file_bytes: bytes - bytes % SECTOR, extent, label, held: 0..0, window: Bytes::new() })
    }

    /// If the disk must be asked, it is asked for all of `around`.
    async fn read(&mut self, wanted: Range<u32>, around: Range<u32>) -> Bytes {
        if wanted.start < self.held.start || wanted.end > self.held.end {
            self.window = self.file.read(around.start.into(), around.len()).await.unwrap_or_default();
            self.held = around;
        }
        match self.window.get((wanted.start - self.held.start) as usize..(wanted.end - self.held.start) as usize) {
            Some(bytes) => self.window.slice_ref(bytes),
            // One bad sector fails a whole window.
            None => self.file.read(wanted.start.into(), wanted.len()).await.unwrap_or_default(),
        }
    }

    async fn header(&mut self, offset: u32, around: Range<u32>) -> Option<Header> {
        let site = Site { extent: self.extent, salt: self.label?.1, offset };
        Header::parse(&self.read(offset..offset + SECTOR, around).await, site)
    }

    /// A mark further from the end is one whose seal was cut short, which the extent's next owner completes.
    async fn find_mark(&mut self) -> Option<(u32, u32)> {
        let sectors = self.file_bytes / SECTOR;
        let first = sectors.saturating_sub(sectors / UNUSED_FRACTION_MAX + 1).max(1);
        for offset in (first..sectors).rev().map(|index| index * SECTOR) {
            let behind_bytes = (self.file_bytes - SECTOR - offset).min(WINDOW_BYTES);
            let header = self.header(offset, offset.saturating_sub(behind_bytes)..offset + SECTOR).await;
            if let Some(mark) = header.filter(|header| header.kind == Kind::Seal) {
                return Some((offset, mark.acknowledged));
            }
        }
        None
    }

    /// Gives the intact bytes, and the first bad offset unless no append shows it to have been acknowledged.
    async fn verify(&mut self) -> (u32, Option<u32>) {
        let (mut offset, mut acknowledged, mut intact_bytes, mut first_bad) = (SECTOR, 0, 0, None);
        while offset < self.file_bytes {
            let Some(header) = self.header(offset, offset..offset + WINDOW_BYTES).await else {
                first_bad.get_or_insert(offset);
                offset += SECTOR;
                continue;
            };
            acknowledged = acknowledged.max(header.acknowledged);
            if header.kind == Kind::Seal {
                break;
            }
            let end = offset + header.total_bytes();
            let append = self.read(offset..end, offset..end + SECTOR).await;
            if header.summary(&append).is_some() && header.has_intact_payload(&append) {
                intact_bytes += header.total_bytes();
            } else {
                first_bad.get_or_insert(offset);
            }
            offset = end;
        }
        (intact_bytes, first_bad.filter(|&offset| offset < acknowledged))
    }
}
