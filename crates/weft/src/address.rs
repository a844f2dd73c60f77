//! `weft address`. The doc comments on the commands are their help.

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;
use weft_api::Client;
use weft_node::{AddressInfo, FloatingAddress};

use crate::arguments::Format;
use crate::print;
use crate::text::table;

#[derive(Subcommand)]
pub enum AddressCommand {
    /// Add unused addresses of the clients' network, which the nodes share out and take over from each other
    Add {
        /// A prefix is needed only where the nodes' own addresses do not show the network
        #[arg(value_name = "ADDRESS[/PREFIX]", required = true, value_delimiter = ',')]
        addresses: Vec<FloatingAddress>,
        #[command(flatten)]
        format: Format,
    },
    /// List the floating addresses, and the node that holds each
    List(Format),
    /// Stop serving on floating addresses. Clients that have mounted them wait until they are added again
    Remove {
        #[arg(value_name = "ADDRESS", required = true, value_delimiter = ',')]
        addresses: Vec<FloatingAddress>,
    },
}

pub async fn run(data: &Path, command: AddressCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    match command {
        AddressCommand::Add { addresses, format } => {
            format.print(&client.add_addresses(addresses).await?, |added| in_words(added))
        }
        AddressCommand::List(format) => format.print(&client.addresses().await?, |all| match all.is_empty() {
            true => "There are no floating addresses. Add some with weft address add ADDRESS.".into(),
            false => in_words(all),
        }),
        AddressCommand::Remove { addresses } => {
            for address in addresses {
                client.remove_address(address).await?;
                print(&format!("Removed the floating address {}.", address.ip()))?;
            }
            Ok(())
        }
    }
}

/// Empty if there are none.
pub fn in_words(addresses: &[AddressInfo]) -> String {
    if addresses.is_empty() {
        return String::new();
    }
    let rows = addresses.iter().map(|AddressInfo { address, network, node, is_stranded, obstacles }| {
        let node = node.as_deref().unwrap_or(if *is_stranded { "none" } else { "moving" });
        [address.to_string(), network.to_string(), node.into(), obstacles.join("\n")]
    });
    let note = if addresses.iter().all(|it| it.obstacles.is_empty()) { "" } else { "NOTE" };
    table(Some(["FLOATING ADDRESS", "NETWORK", "NODE", note]), rows)
}
