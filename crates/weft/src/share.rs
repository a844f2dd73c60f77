//! `weft share`

use std::path::Path;

use anyhow::{Result, ensure};
use weft_api::Client;
use weft_node::{NodeInfo, ShareChange, ShareInfo};

use crate::share_arguments::ShareCommand;
use crate::terminal::confirm;
use crate::{print, text};

pub async fn run(data: &Path, command: ShareCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    let in_words = |share: &ShareInfo| text::share(share, data);
    match command {
        ShareCommand::List(format) => format.print(&client.shares().await?, |shares| text::shares(shares)),
        ShareCommand::Show { name, format } => format.print(&client.share(&name).await?, in_words),
        ShareCommand::Create { settings, distributed } => {
            let change = ShareChange { distributed: distributed.then_some(true), ..settings.change() };
            settings.format.print(&client.create_share(&settings.name, &change).await?, in_words)
        }
        ShareCommand::Set(settings) => {
            let change = settings.change();
            ensure!(change != ShareChange::default(), "nothing to change; see weft share set --help");
            settings.format.print(&client.set_share(&settings.name, &change).await?, in_words)
        }
        ShareCommand::Move { name, node, format } => {
            let share = client.move_share(&name, home(&client, &node).await?).await?;
            format.print(&share, |share| format!("The share {name} is on node {}.", text::owner(&share.placement)))
        }
        ShareCommand::Delete { name, yes } => {
            if !yes {
                let used_bytes = client.share(&name).await?.used_bytes;
                let content = used_bytes.map_or(String::new(), |bytes| format!(" ({})", text::size(bytes)));
                let question = format!("Delete the share {name} and all its files{content}? This cannot be undone.");
                confirm(&question, &format!("{name} was not deleted"))?;
            }
            client.delete_share(&name).await?;
            print(&format!("Deleted the share {name}."))
        }
    }
}

/// The id of the node that the user means, or `None` for any.
pub async fn home(client: &Client, node: &str) -> Result<Option<String>> {
    let (nodes, is_any) = (client.nodes().await?, node.trim().eq_ignore_ascii_case("any"));
    Ok((!is_any).then(|| NodeInfo::find(&nodes, node)).transpose()?.map(|node| node.id.clone()))
}
