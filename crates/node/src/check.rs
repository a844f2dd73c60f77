//! The offline check. It recovers in memory, reads every copy of everything, and changes no data.
//!
//! A cluster's node has only parts of shares and volumes, so there each replica is verified by itself.

use std::sync::Arc;

use serde::Serialize;
use weft_disk::IoMode;
use weft_fabric::{Access, Audit, Options};
use weft_fs::Fs;
use weft_runtime::RealWorld;
use weft_volume::Volume;

use crate::catalogue::stored_records;
use crate::disks::stopped::Stopped;
use crate::findings::disk_warnings;
use crate::inventory::disk_infos;
use crate::limits::Memory;
use crate::membership::Membership;
use crate::served::{Served, recovered_volume};
use crate::storage::Storage;
use crate::store::{Stage, StoreRecord};
use crate::{DataDirectory, DiskOption, Error};

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Data is lost or the structure is wrong.
    pub problems: Vec<String>,
    /// A copy is bad or missing, and another is good.
    pub warnings: Vec<String>,
    pub shares: usize,
    pub volumes: usize,
    /// Only on a node of a cluster, where no share or volume is checked as a whole.
    pub replicas: Option<usize>,
    pub checked_bytes: u64,
}

/// An error means that nothing could be checked.
pub async fn check(
    directory: DataDirectory,
    disks: &[DiskOption],
    mode: IoMode,
    memory_bytes: u64,
) -> Result<CheckReport, Error> {
    let path = directory.path().to_owned();
    if Membership::exists(&path) {
        let Stopped { stock, .. } = Stopped::open(&path, disks, mode).await?;
        let Audit { damage, doubts, replicas, checked_bytes } = stock.audit().await;
        let problems = [stock.faults, damage].concat();
        let replicas = Some(replicas);
        return Ok(CheckReport { problems, warnings: doubts, shares: 0, volumes: 0, replicas, checked_bytes });
    }
    let (world, memory) = (Arc::new(RealWorld::default()), Memory::divide(memory_bytes)?);
    let opened = Storage::open(world, directory, disks, mode, memory, Options::new(Access::ReadOnly), None).await;
    let storage = opened.map_err(|error| Error::Failed(format!("cannot check {path:?}: {error}")))?;
    let mut report = CheckReport::default();
    if let Some(embedded) = &storage.pool.embedded {
        report.warnings.extend(embedded.condition().await.warnings);
    }
    report.warnings.extend(disk_warnings(&disk_infos(&storage.pool), false));
    // One that a crash left half made or half deleted holds nothing that anybody was promised.
    let is_kept = |record: &StoreRecord| matches!(record.stage, Stage::Live | Stage::Recovering);
    for (record, _) in stored_records(&storage.pool.fabric)?.iter().filter(|(record, _)| is_kept(record)) {
        let top = check_member(&storage, record, None, &mut report).await;
        for part in record.parts() {
            check_member(&storage, &part, top.as_deref(), &mut report).await;
        }
        *if record.volume().is_some() { &mut report.volumes } else { &mut report.shares } += 1;
    }
    Ok(report)
}

/// Of a store, or of a part with its share's top. Gives the file system if one opens.
async fn check_member(
    storage: &Storage,
    record: &StoreRecord,
    top: Option<&Fs>,
    report: &mut CheckReport,
) -> Option<Arc<Fs>> {
    let (mut found, index) = (CheckReport::default(), record.group().map(|top| record.id - top));
    let opened = check_shard(storage, record, &mut found).await;
    match (&opened, top.zip(index)) {
        (Err(error), _) => found.problems.push(format!("cannot be opened: {error}")),
        (Ok(Served::Share(part)), Some((top, index))) => found.problems.extend(top.check_part(index, part).await),
        (Ok(_), _) => {}
    }
    let part = index.map(|index| format!(", part {index}")).unwrap_or_default();
    let named = |finding| format!("{record}{part}: {finding}");
    report.problems.extend(found.problems.into_iter().map(named));
    report.warnings.extend(found.warnings.into_iter().map(named));
    report.checked_bytes += found.checked_bytes;
    if let Ok(Served::Share(fs)) = opened { Some(fs) } else { None }
}

async fn check_shard(storage: &Storage, record: &StoreRecord, report: &mut CheckReport) -> Result<Served, Error> {
    let shard = storage.engine.open(record.shard, record.copies).await?;
    let weft_shard::Report { problems, warnings, checked_bytes } = shard.check().await;
    *report = CheckReport { problems, warnings, checked_bytes, ..CheckReport::default() };
    if record.volume().is_some() {
        return Ok(Served::Volume(Volume::open(shard).await?));
    } else if record.stage == Stage::Recovering
        && let Some(volume) = recovered_volume(&shard).await?
    {
        return Ok(Served::Volume(volume));
    }
    let fs = Fs::open(shard).await?;
    report.problems.extend(fs.check().await);
    Ok(Served::Share(fs))
}
