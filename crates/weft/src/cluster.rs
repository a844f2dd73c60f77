//! `weft cluster`

use anyhow::Result;
use weft_node::ClusterKey;

use crate::arguments::ClusterCommand;
use crate::print;

pub fn run(command: ClusterCommand) -> Result<()> {
    match command {
        ClusterCommand::Keygen { file } => {
            ClusterKey::generate().write(&file)?;
            print(&format!(
                "Wrote {file:?}. Copy it to every node, keep it secret, and give it to weft serve --cluster-key."
            ))
        }
    }
}
