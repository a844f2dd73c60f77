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

pub(crate) const LABEL_NAME: &str = "label";
const UNFINISHED_LABEL_NAME: &str = "label.new";
const MAGIC: &[u8] = b"WeftLb";
const COPY_BYTES: usize = 512;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct DiskLabel {
    pub cluster: Cluster,
    pub disk: DiskId,
    /// The highest seen. A coordinator below it was rolled back.
    pub revision: Revision,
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

impl DiskLabel {
    /// The label appears whole or not at all.
    pub async fn create(&self, disk: &dyn Disk) -> io::Result<()> {
        let file = disk.create(UNFINISHED_LABEL_NAME, SECTOR_BYTES as u64).await?;
        file.write(0, vec![encode(self)], Flush::Later).await?;
        file.flush().await?;
        disk.rename(UNFINISHED_LABEL_NAME, LABEL_NAME).await?;
        disk.flush().await
    }

    pub async fn update(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.open(LABEL_NAME).await?.write(0, vec![encode(self)], Flush::Now).await
    }
}
