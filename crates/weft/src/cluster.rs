//! `weft cluster`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use weft_node::{ClusterKey, DataDirectory, Error};
use weft_runtime::block_on;

use crate::arguments::{ClusterCommand, Storage};
use crate::cluster_arguments::Access;
use crate::print;

#[derive(Args)]
pub struct Migrate {
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    access: Access,
}

pub fn run(data: Result<PathBuf>, command: ClusterCommand) -> Result<()> {
    match command {
        ClusterCommand::Keygen { file } => {
            ClusterKey::generate().write(&file)?;
            print(&format!(
                "Wrote {file:?}. Copy it to every node, keep it secret, and give it to weft serve --cluster-key."
            ))
        }
        ClusterCommand::Migrate(options) => block_on(migrate(&data?, *options))?,
    }
}

async fn migrate(data: &Path, Migrate { storage, access }: Migrate) -> Result<()> {
    let access = access.resolve()?.context("give --etcd, and --cluster-key with a file from weft cluster keygen")?;
    let directory = match DataDirectory::open(data, &[]) {
        Err(Error::Taken(_)) => bail!("the node in {data:?} is running; stop it, migrate, and start it with --etcd"),
        opened => opened?,
    };
    weft_node::migrate(directory, &storage.disks, storage.io_mode(), access).await?;
    print(
        "The node is now a cluster's. Start it, and any new ones, with weft serve and the same --etcd and --cluster-key.",
    )
}
