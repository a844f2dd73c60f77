//! `weft node`, `weft disk` and `weft scrub`

use std::path::Path;

use anyhow::{Context, Result, ensure};
use weft_api::Client;
use weft_node::{DiskInfo, NodeInfo, Part};

use crate::leaving::Leaver;
use crate::pool_arguments::{DiskCommand, Manner, NodeCommand};
use crate::pool_text::{affected, disks, nodes};
use crate::print;
use crate::terminal::{Progress, note};
use crate::text::{count, printable, size};

pub async fn node(data: &Path, command: NodeCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    let all = client.nodes().await?;
    let leaver = |text: &str| {
        let node = NodeInfo::find(&all, text)?;
        let (part, name) = (Part::Node(node.id.clone()), format!("node {}", node.name));
        anyhow::Ok(Leaver { client: &client, part, name, answers: node.answers() })
    };
    match command {
        NodeCommand::List(format) => format.print(&all, |all| nodes(all)),
        NodeCommand::Drain { node, manner } => leaver(&node)?.drain(manner).await,
        NodeCommand::Remove { node, force } => leaver(&node)?.remove(Manner::default(), force).await,
    }
}

pub async fn disk(data: &Path, command: DiskCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    let nodes = client.nodes().await?;
    let is_clustered = nodes.iter().any(|node| node.address.is_some());
    let named = |disk: &DiskInfo| match is_clustered {
        true => format!("disk {} of node {}", printable(&disk.path), disk.node),
        false => format!("disk {}", printable(&disk.path)),
    };
    match command {
        DiskCommand::List(format) => format.print(&client.disks().await?, |all| disks(all, is_clustered)),
        DiskCommand::Add { disk, node, format } => {
            let node = match node {
                Some(text) => NodeInfo::find(&nodes, &text)?,
                None => nodes.iter().find(|node| node.is_local).context("this node has left the cluster")?,
            };
            let added = client.add_disk(node, &disk.try_into()?).await?;
            format.print(&added, |disk| format!("Added {}, with room for {}.", named(disk), size(disk.total_bytes)))
        }
        DiskCommand::Remove { disk, node, manner, force } => {
            let node = node.map(|text| NodeInfo::find(&nodes, &text)).transpose()?;
            let mut all = client.disks().await?;
            all.retain(|disk| node.is_none_or(|node| node.id == disk.node_id));
            let disk = DiskInfo::find(&all, &disk)?;
            let part = Part::Disk(disk.id.clone());
            Leaver { client: &client, part, name: named(disk), answers: disk.answers() }.remove(manner, force).await
        }
    }
}

pub async fn scrub(data: &Path, no_wait: bool) -> Result<()> {
    let client = Client::new(data.to_owned());
    client.start_scrub().await?;
    if no_wait {
        return print("The scrub has started; weft disk list shows which disks are still at it.");
    }
    let mut progress = Progress::of_disks()?;
    let all = loop {
        let all = client.disks().await?;
        match all.iter().filter(|disk| disk.answers() && disk.is_scrubbing).count() {
            0 => break all,
            left => progress.show(left as u64, "the scrub goes on; see weft disk list").await?,
        }
    };
    drop(progress);
    let scrubbed = all.iter().filter(|disk| disk.answers()).count();
    if scrubbed < all.len() {
        note(&format!("Left out, as they do not answer: {}.", count(all.len() - scrubbed, "disk")));
    }
    let status = client.status().await?.node;
    let affected = affected(&status);
    let is_sound = affected.is_empty();
    let verdict = if is_sound { ": all data has a good copy.".into() } else { format!(".\n{affected}") };
    print(&format!("Scrubbed {}{verdict}", count(scrubbed, "disk")))?;
    ensure!(is_sound, "some data has no good copy; see weft status");
    Ok(())
}
