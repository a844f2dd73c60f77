//! The offline check. It recovers in memory, reads every copy of everything, and changes no data.

use std::sync::Arc;

use serde::Serialize;
use weft_disk::IoMode;
use weft_fabric::{Access, Options};
use weft_fs::Fs;
use weft_runtime::RealWorld;

use crate::catalogue::stored_shares;
use crate::limits::Memory;
use crate::share::{ShareRecord, Stage};
use crate::status::{disk_infos, disk_warnings};
use crate::storage::Storage;
use crate::{DataDirectory, DiskOption, Error};

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// Data is lost or the structure is wrong.
    pub problems: Vec<String>,
    /// A copy is bad or missing, and another is good.
    pub warnings: Vec<String>,
    pub shares: usize,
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
    let (world, memory) = (Arc::new(RealWorld::default()), Memory::divide(memory_bytes)?);
    let opened = Storage::open(world, directory, disks, mode, memory, Options::new(Access::ReadOnly), None).await;
    let storage = opened.map_err(|error| Error::Failed(format!("cannot check {path:?}: {error}")))?;
    let mut report = CheckReport::default();
    if let Some(embedded) = &storage.pool.embedded {
        report.warnings.extend(embedded.condition().await.warnings);
    }
    report.warnings.extend(disk_warnings(&disk_infos(&storage.pool)));
    // One that a crash left half made or half deleted holds nothing that anybody was promised.
    for (record, _) in stored_shares(&storage.pool.fabric)?.iter().filter(|(record, _)| record.stage == Stage::Live) {
        let mut found = CheckReport::default();
        if let Err(error) = check_share(&storage, record, &mut found).await {
            found.problems.push(format!("cannot be opened: {error}"));
        }
        let named = |finding| format!("share {}: {finding}", record.name);
        report.problems.extend(found.problems.into_iter().map(named));
        report.warnings.extend(found.warnings.into_iter().map(named));
        report.checked_bytes += found.checked_bytes;
        report.shares += 1;
    }
    Ok(report)
}

async fn check_share(storage: &Storage, record: &ShareRecord, report: &mut CheckReport) -> Result<(), Error> {
    let shard = storage.engine.open(record.shard, record.copies).await?;
    let weft_shard::Report { problems, warnings, checked_bytes } = shard.check().await;
    *report = CheckReport { problems, warnings, checked_bytes, shares: 1 };
    report.problems.extend(Fs::open(Arc::clone(&shard)).await?.check().await);
    Ok(())
}
