//! What each disk says of the whole pool, so that a recovery knows when it has seen every disk.
//!
//! It is brought up to date before a replica is made or deleted there, and every few seconds.

use std::io;

use bytes::BufMut;
use serde::{Deserialize, Serialize};
use weft_coordinator::Revision;
use weft_coordinator::record::Record;
use weft_disk::{Buffer, Disk};

use crate::catalogue::{DiskRecord, Duty, KEPT_PREFIX, NodeRecord};
use crate::fabric::Shared;
use crate::label::{self, DiskLabel};
use crate::member::Member;
use crate::store::Store;
use crate::{DiskId, DiskState, Keys, checksum};

pub(crate) const ROSTER_NAME: &str = "roster";
/// Some hundred thousand disks. A longer file is not Weft's.
const ROSTER_BYTES_MAX: u64 = 64 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// The coordinator's incarnation and revision. Of two rosters, the later is right.
    pub time: (u64, Revision),
    /// Without those that are gone and held nothing. Removed ones stay, so that their replicas are not trusted.
    pub disks: Vec<DiskRecord>,
    pub nodes: Vec<NodeRecord>,
    /// The keys under [`KEPT_PREFIX`].
    pub kept: Keys,
}

impl Record for Roster {
    const NAME: &'static str = "roster";
    const VERSION: u8 = 1;
}

impl Roster {
    /// `None` if it is missing or damaged.
    pub async fn read(disk: &dyn Disk) -> Option<Self> {
        let file = disk.open(ROSTER_NAME).await.ok()?;
        let bytes = file.bytes().await.ok().filter(|bytes| (1..=ROSTER_BYTES_MAX).contains(bytes))? as usize;
        let stored = file.read(0, bytes.next_multiple_of(weft_disk::SECTOR_BYTES)).await.ok()?;
        let (body, expected) = stored.split_last_chunk()?;
        (checksum(body).to_le_bytes() == *expected).then(|| Self::decode(body).ok())?
    }

    async fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        let mut body = self.encode();
        body.resize((body.len() + 4).next_multiple_of(weft_disk::SECTOR_BYTES) - 4, 0);
        let mut sectors = Buffer::with_capacity(body.len() + 4);
        sectors.put_slice(&body);
        sectors.put_u32_le(checksum(&body));
        label::replace(disk, ROSTER_NAME, sectors.freeze()).await
    }

    pub fn newest<'a>(rosters: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        rosters.max_by_key(|roster| roster.time)
    }

    /// Names the disks that may hold data, and are not among `present`.
    pub fn absent<'a>(rosters: impl Iterator<Item = &'a Self>, present: &[DiskId]) -> Vec<String> {
        let Some(Self { disks, nodes, .. }) = Self::newest(rosters) else {
            return vec!["any others (no disk has a readable list of them)".into()];
        };
        let describe = |disk: &DiskRecord| match nodes.iter().find(|it| it.id == disk.node && it.address.is_some()) {
            Some(node) => format!("{:?} of node {}", disk.name, node.name),
            None => format!("{:?}", disk.name),
        };
        disks.iter().filter(|disk| disk.duty != Duty::Removed && !present.contains(&disk.id)).map(describe).collect()
    }
}

impl Store {
    /// Makes the disk show what the coordinator has come to, so that an older one is refused and a lost one rebuilt.
    pub async fn note_coordinator(&self, shared: &Shared) -> io::Result<()> {
        let mut noted = self.noted.lock().await;
        let (cluster, revision) = (shared.cluster, shared.mirror.revision());
        if noted.time.1 >= revision {
            return Ok(());
        }
        let is_listed = |it: &&Member| {
            it.record.state == DiskState::Healthy || it.used_bytes > 0 || it.record.duty == Duty::Removed
        };
        let roster = Roster {
            time: (cluster.incarnation, revision),
            disks: shared.pool.map().members.values().filter(is_listed).map(|it| (*it.record).clone()).collect(),
            nodes: shared.pool.look(|facts| facts.nodes.values().map(|node| node.record.clone()).collect()),
            kept: shared.mirror.list(KEPT_PREFIX).into_iter().map(|entry| (entry.key, entry.value)).collect(),
        };
        if (&roster.disks, &roster.nodes, &roster.kept) != (&noted.disks, &noted.nodes, &noted.kept) {
            match roster.write(&*self.disk).await {
                Ok(()) => (noted.disks, noted.nodes, noted.kept) = (roster.disks, roster.nodes, roster.kept),
                // A full disk must still be able to delete.
                Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {}
                Err(error) => return Err(error),
            }
        }
        let epoch = shared.mirror.highest_epoch();
        DiskLabel { cluster, disk: self.id, revision, epoch }.update(&*self.disk).await?;
        noted.time = roster.time;
        Ok(())
    }
}
