//! The commands for nodes, disks and the playground. The doc comments here are their help.

use clap::{Args, Subcommand, value_parser};
use weft_node::DiskOption;

use crate::arguments::{Format, SIZES};

const NODES: &str = "A node is named by its name, its address, or the first four or more digits of its id.";

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes
    List(Format),
    /// Move all data and shares off a node, which stays in the cluster
    #[command(after_help = NODES)]
    Drain {
        node: String,
        #[command(flatten)]
        manner: Manner,
    },
    /// Drain a node, then take it out of the cluster for good
    #[command(after_help = NODES)]
    Remove {
        node: String,
        #[command(flatten)]
        force: Force,
    },
}

#[derive(Subcommand)]
pub enum DiskCommand {
    /// List the disks of all nodes
    List(Format),
    /// Take a directory into use: a new one, one that was wiped, or a missing disk that is back
    #[command(after_help = format!("{SIZES} {NODES}"))]
    Add {
        #[arg(value_name = "DIR[,class=fast|capacity][,size=SIZE]")]
        disk: DiskOption,
        /// The node that has the directory [default: this one]
        #[arg(long)]
        node: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Move all data off a disk, then forget it
    #[command(after_help = NODES)]
    Remove {
        /// Its path, or the first four or more digits of its id
        disk: String,
        /// The node that has it, if several have this path
        #[arg(long)]
        node: Option<String>,
        #[command(flatten)]
        manner: Manner,
        #[command(flatten)]
        force: Force,
    },
}

#[derive(Args, Clone, Copy, Default)]
pub struct Manner {
    /// Start moving the data, and return. Run the command again to see it through
    #[arg(long)]
    pub no_wait: bool,
    /// Stop moving the data, and use it as before
    #[arg(long, conflicts_with = "no_wait")]
    pub cancel: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Force {
    /// If it is down, forget it at once, even if it has the only copy of some data. Asks first
    #[arg(long)]
    pub force: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Playground {
    /// How many nodes to start, up to 9. Each takes at most 192 MiB of memory and 1 GiB in the temporary directory
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(1..=9))]
    pub nodes: u8,
}
