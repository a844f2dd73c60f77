//! The sectors by which a disk and a replica say what they are, so that disks can be read without a coordinator.
//!
//! Such a sector holds its record twice, each with a checksum and each inside a 512-byte block of its own. So a torn
//! update leaves the old or the new record, and a flipped bit costs nothing.

use std::io;

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_coordinator::record::{self, Record};
use weft_disk::{Buffer, Disk, Flush, SECTOR_BYTES};

use crate::catalogue::Cluster;
use crate::{DiskId, ExtentId, StreamKind, checksum};

pub const LABEL_NAME: &str = "label";
const MAGIC: &[u8] = b"WeftLb";
const COPY_BYTES: usize = 512;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct DiskLabel {
    pub cluster: Cluster,
    pub disk: DiskId,
    /// The highest seen. A coordinator below it was rolled back.
    pub revision: Revision,
    /// The highest seen of any shard, also one in which nothing was written.
    pub epoch: u32,
}

impl Record for DiskLabel {
    const NAME: &'static str = "disk label";
    const VERSION: u8 = 1;
}

/// The first sector of every replica.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplicaLabel {
    pub cluster: u64,
    pub extent: ExtentId,
    pub stream: StreamKind,
    pub salt: u64,
}

impl Record for ReplicaLabel {
    const NAME: &'static str = "replica label";
    const VERSION: u8 = 1;
}

pub(crate) fn encode(label: &impl Record) -> Bytes {
    let mut copy = [MAGIC, &label.encode()].concat();
    assert!(copy.len() <= COPY_BYTES - 4);
    copy.resize(COPY_BYTES - 4, 0);
    copy.put_u32_le(checksum(&copy));
    copy.resize(SECTOR_BYTES / 2, 0);
    let mut sector = Buffer::with_capacity(SECTOR_BYTES);
    sector.put_slice(&copy);
    sector.put_slice(&copy);
    sector.freeze()
}

pub(crate) fn decode<L: Record>(sector: &[u8]) -> Result<L, record::Error> {
    let intact = sector.chunks_exact(SECTOR_BYTES / 2).find_map(|half| {
        let (body, stored) = half[..COPY_BYTES].split_at(COPY_BYTES - 4);
        body.strip_prefix(MAGIC).filter(|_| checksum(body).to_le_bytes() == stored)
    });
    L::decode(intact.ok_or(record::Error::Malformed(L::NAME))?)
}

/// The file appears whole or not at all.
pub(crate) async fn replace(disk: &dyn Disk, name: &str, sectors: Bytes) -> io::Result<()> {
    let unfinished = format!("{name}.new");
    let file = disk.create(&unfinished, sectors.len() as u64).await?;
    file.write(0, vec![sectors], Flush::Later).await?;
    file.flush().await?;
    disk.rename(&unfinished, name).await?;
    disk.flush().await
}

impl DiskLabel {
    pub async fn create(&self, disk: &dyn Disk) -> io::Result<()> {
        replace(disk, LABEL_NAME, encode(self)).await
    }

    pub async fn update(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.open(LABEL_NAME).await?.write(0, vec![encode(self)], Flush::Now).await
    }
}
