//! `weft check`

use std::path::Path;

use anyhow::{Result, ensure};
use weft_node::{CheckReport, DataDirectory};

use crate::arguments::{Format, Storage};
use crate::text::{count, size, stores};

pub async fn run(data: &Path, storage: Storage, format: Format) -> Result<()> {
    let directory = DataDirectory::open(data, &storage.disks)?;
    let report = weft_node::check(directory, &storage.disks, storage.io_mode(), storage.memory_bytes()).await?;
    format.print(&report, in_words)?;
    let remedy = match report.replicas {
        Some(_) => "bring back any missing disk, then start the node, which repairs it from other nodes' copies",
        None => "bring back any missing disk, or restore what is lost from a backup",
    };
    ensure!(report.problems.is_empty(), "{data:?} is damaged; {remedy}");
    Ok(())
}

fn in_words(report: &CheckReport) -> String {
    let warnings = report.warnings.iter().map(|warning| format!("Warning: {warning}\n"));
    let findings: String =
        warnings.chain(report.problems.iter().map(|problem| format!("Problem: {problem}\n"))).collect();
    let verdict = match (report.problems.len(), report.warnings.len()) {
        (0, 0) => "all is sound".into(),
        (0, warnings) => format!("nothing is lost, with {}", count(warnings, "warning")),
        (problems, _) => count(problems, "problem"),
    };
    let (what, note) = match report.replicas {
        Some(replicas) => {
            (count(replicas, "replica"), "\nWhole shares span nodes, and are checked by the cluster's scrub.")
        }
        None => (stores(report.shares, report.volumes), ""),
    };
    format!("{findings}Checked {} in {what}: {verdict}.{note}", size(report.checked_bytes))
}
