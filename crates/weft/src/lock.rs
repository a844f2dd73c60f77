//! `weft lock`. The doc comments on the commands are their help.

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;
use weft_api::Client;
use weft_node::{LockClient, LockInfo, Locks, StoreName, word};

use crate::arguments::Format;
use crate::print;
use crate::text::{count, printable, table};

#[derive(Subcommand)]
pub enum LockCommand {
    /// List the locks and share reservations in a share, and who has them
    List {
        share: StoreName,
        #[command(flatten)]
        format: Format,
    },
    /// End all that a dead client holds in a share. One that is alive on NFSv3 would not notice, and write on
    Free {
        share: StoreName,
        /// Its address or its id, as weft lock list shows them
        client: LockClient,
    },
}

pub async fn run(data: &Path, command: LockCommand) -> Result<()> {
    let node = Client::new(data.to_owned());
    match command {
        LockCommand::List { share, format } => format.print(&node.locks(&share).await?, in_words),
        LockCommand::Free { share, client } => {
            let freed = node.free_locks(&share, client).await?;
            print(&format!("Freed {} of {client} in {share}.", count(freed, "lock")))
        }
    }
}

fn in_words(Locks { locks, is_partial }: &Locks) -> String {
    if locks.is_empty() {
        return "There are no locks.".into();
    }
    let rows = locks.iter().map(|LockInfo { client, address, name, expires, inode, kind, first_byte, last_byte }| {
        let bytes = format!("{first_byte}-{}", last_byte.map_or("end".into(), |last| last.to_string()));
        let expires = if *expires { "yes" } else { "never" }.into();
        [address.to_string(), printable(name), client.clone(), inode.to_string(), word(kind), bytes, expires]
    });
    let more = if *is_partial { "\nSome of these clients have more locks." } else { "" };
    table(Some(["ADDRESS", "NAME", "ID", "INODE", "KIND", "BYTES", "EXPIRES"]), rows) + more
}
