//! `weft recover`

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use weft_node::{DataDirectory, Kind, Recovered, Recovery, RecoveryOptions};

use crate::arguments::Storage;
use crate::cluster_arguments::Access;
use crate::print;

#[derive(Args)]
pub struct Recover {
    #[command(flatten)]
    storage: Storage,
    /// Finish without the disks that are lost for good. What had all its copies on them is given up
    #[arg(long)]
    without_missing: bool,
    #[command(flatten)]
    access: Access,
}

pub async fn run(data: &Path, Recover { storage, without_missing, access }: Recover) -> Result<()> {
    ensure!(data.exists() || !storage.disks.is_empty(), "{data:?} does not exist; name the node's disks with --disk");
    let options = RecoveryOptions {
        io_mode: storage.io_mode(),
        memory_bytes: storage.memory_bytes(),
        disks: storage.disks,
        cluster: access.resolve()?,
        is_forced: without_missing,
    };
    let next = if options.cluster.is_some() { "every node" } else { "the node" };
    let Recovery { progress, stores } = weft_node::recover(DataDirectory::create(data)?, options).await?;
    let missing: String = progress.missing.iter().map(|disk| format!("  {disk}\n")).collect();
    if !progress.is_finished {
        return print(&format!(
            "This node's disks are added. These are still needed:\n{missing}\
             Run weft recover on their nodes. If they are lost for good, run it again with --without-missing."
        ));
    }
    if !missing.is_empty() {
        print(&format!(
            "Warning: these disks were left out:\n{missing}\
             A share or volume that had all copies of anything on them may be gone, damaged, or as it once was."
        ))?;
    }
    for Recovered { kind, name, problem, faults } in &stores {
        let kind = if *kind == Kind::Share { "Share" } else { "Volume" };
        print(&match problem {
            Some(problem) => format!("{kind} {name} does not open: {problem}"),
            None if faults.is_empty() => format!("{kind} {name} is back."),
            None => format!("{kind} {name} is incomplete:\n  {}", faults.join("\n  ")),
        })?;
    }
    print(&format!("The coordinator is rebuilt. Start {next} with weft serve."))
}
