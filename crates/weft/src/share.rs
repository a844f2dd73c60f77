//! `weft share`

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use weft_api::Client;
use weft_node::{ShareChange, ShareInfo};

use crate::arguments::ShareCommand;
use crate::{print, text};

pub async fn run(data: &Path, command: ShareCommand) -> Result<()> {
    let client = Client::new(data.to_owned());
    let in_words = |share: &ShareInfo| text::share(share, data);
    match command {
        ShareCommand::List(format) => format.print(&client.shares().await?, |shares| text::shares(shares)),
        ShareCommand::Show { name, format } => format.print(&client.share(&name).await?, in_words),
        ShareCommand::Create(settings) => {
            settings.format.print(&client.create_share(&settings.name, &settings.change()).await?, in_words)
        }
        ShareCommand::Set(settings) => {
            let change = settings.change();
            ensure!(change != ShareChange::default(), "nothing to change; see weft share set --help");
            settings.format.print(&client.set_share(&settings.name, &change).await?, in_words)
        }
        ShareCommand::Delete { name, yes } => {
            if !yes {
                confirm(&client.share(&name).await?)?;
            }
            client.delete_share(&name).await?;
            print(&format!("Deleted the share {name}."))
        }
    }
}

fn confirm(share: &ShareInfo) -> Result<()> {
    let name = &share.name;
    ensure!(io::stdin().is_terminal(), "{name} was not deleted, as there is no terminal to ask on; add --yes");
    let content = share.used_bytes.map_or(String::new(), |bytes| format!(" ({})", text::size(bytes)));
    write!(io::stderr(), "Delete the share {name} and all its files{content}? This cannot be undone. [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "{name} was not deleted");
    Ok(())
}
