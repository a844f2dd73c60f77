//! The offline check. It recovers in memory, reads every copy of everything, and changes no data.
//!
//! A cluster's node has only parts of shares, so there each replica is verified by itself.

use std::sync::Arc;

use serde::Serialize;
use weft_disk::IoMode;
use weft_fabric::{Access, Audit, Options};
use weft_fs::Fs;
use weft_runtime::RealWorld;

use crate::catalogue::stored_shares;
use crate::disks::stopped::Stopped;
use crate::findings::disk_warnings;
use crate::inventory::disk_infos;
use crate::limits::Memory;
use crate::membership::Membership;
use crate::share::{ShareRecord, Stage};
use crate::storage::Storage;
use crate::{DataDirectory, DiskOption, Error};

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Data is lost or the structure is wrong.
    pub problems: Vec<String>,
    /// A copy is bad or missing, and another is good.
    pub warnings: Vec<String>,
    pub shares: usize,
    /// Only on a node of a cluster, where no shares are checked.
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
        return Ok(CheckReport { problems, warnings: doubts, shares: 0, replicas: Some(replicas), checked_bytes });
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
    let is_kept = |record: &ShareRecord| matches!(record.stage, Stage::Live | Stage::Recovering);
    for (record, _) in stored_shares(&storage.pool.fabric)?.iter().filter(|(record, _)| is_kept(record)) {
        let top = check_member(&storage, record, None, &mut report).await;
        for part in record.parts() {
            check_member(&storage, &part, top.as_deref(), &mut report).await;
        }
        report.shares += 1;
    }
    Ok(report)
}

/// Of a share, or of a part with its share's top. Gives the file system if it opens.
async fn check_member(
    storage: &Storage,
    record: &ShareRecord,
    top: Option<&Fs>,
    report: &mut CheckReport,
) -> Option<Arc<Fs>> {
    let (mut found, index) = (CheckReport::default(), record.group().map(|top| record.id - top));
    let opened = check_shard(storage, record, &mut found).await;
    match (&opened, top.zip(index)) {
        (Err(error), _) => found.problems.push(format!("cannot be opened: {error}")),
        (Ok(part), Some((top, index))) => found.problems.extend(top.check_part(index, part).await),
        (Ok(_), None) => {}
    }
    let part = index.map(|index| format!(", part {index}")).unwrap_or_default();
    let named = |finding| format!("share {}{part}: {finding}", record.name);
    report.problems.extend(found.problems.into_iter().map(named));
    report.warnings.extend(found.warnings.into_iter().map(named));
    report.checked_bytes += found.checked_bytes;
    opened.ok()
}

async fn check_shard(storage: &Storage, record: &ShareRecord, report: &mut CheckReport) -> Result<Arc<Fs>, Error> {
    let shard = storage.engine.open(record.shard, record.copies).await?;
    let weft_shard::Report { problems, warnings, checked_bytes } = shard.check().await;
    *report = CheckReport { problems, warnings, checked_bytes, ..CheckReport::default() };
    let fs = Fs::open(shard).await?;
    report.problems.extend(fs.check().await);
    Ok(fs)
}
