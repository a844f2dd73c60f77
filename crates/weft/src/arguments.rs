//! The command line. The doc comments here are its help.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};
use tracing::level_filters::LevelFilter;
use weft_node::{DiskOption, IoMode, Port, default_memory_bytes, parse_size};

use crate::address::AddressCommand;
use crate::cluster::Migrate;
use crate::cluster_arguments::{Member, duration};
use crate::lock::LockCommand;
use crate::pool_arguments::{DiskCommand, NodeCommand, Playground};
use crate::recover::Recover;
use crate::share_arguments::ShareCommand;
use crate::volume_arguments::VolumeCommand;

pub const NFS_PORT: u16 = 2049;
pub const SIZES: &str = "In sizes, 10G and 10GB are powers of 1000, and 10GiB is a power of 1024.";

/// Pools the disks of one machine or many, and serves them as file shares and block volumes. Start with `weft serve`.
#[derive(Parser)]
#[command(name = "weft", version)]
pub struct Arguments {
    /// The node's data directory [default: ~/.local/share/weft]
    #[arg(long, global = true, env = "WEFT_DATA", value_name = "DIR", display_order = 100)]
    pub data: Option<PathBuf>,
    /// How much to log: off, error, warn, info or debug
    #[arg(long, global = true, env = "WEFT_LOG", value_name = "LEVEL", default_value = "info", display_order = 101)]
    pub log: LevelFilter,
    #[command(subcommand)]
    pub command: Command,
}

pub fn default_data() -> Option<PathBuf> {
    Some(dirs::data_dir()?.join("weft"))
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a node until Ctrl-C or SIGTERM
    #[command(after_help = SIZES)]
    Serve(Box<Serve>),
    /// Show what the data survives, what is being repaired, and what needs attention
    Status(Format),
    /// Create, list, show, change, move and delete shares
    #[command(subcommand)]
    Share(ShareCommand),
    /// Create, list, show, change, resize, move and delete block volumes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// List, drain and remove the nodes of a cluster
    #[command(subcommand)]
    Node(NodeCommand),
    /// List, add and remove disks while the pool is in use
    #[command(subcommand)]
    Disk(DiskCommand),
    /// Add, list and remove floating addresses, which move to a live node when theirs fails
    #[command(subcommand)]
    Address(AddressCommand),
    /// List the locks in a share, and free those of a dead client
    #[command(subcommand)]
    Lock(LockCommand),
    /// Read and verify all stored data now, and mend bad copies; exit 0 only if all has a good one
    Scrub {
        /// Start it, and return
        #[arg(long)]
        no_wait: bool,
    },
    /// Run a throwaway cluster on this machine until Ctrl-C. Needs the program etcd
    Playground(Playground),
    /// Verify all data of a node that is not running; exit 0 only if it is sound
    Check {
        #[command(flatten)]
        storage: Storage,
        #[command(flatten)]
        format: Format,
    },
    /// Rebuild a lost or rolled-back coordinator from the disks; in a cluster, stop all nodes and run it on each
    Recover(Box<Recover>),
    /// Prepare a cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Measure any NFS server or block device
    Bench(weft_bench::Args),
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Write a new secret key, of which every node of a cluster needs a copy
    Keygen { file: PathBuf },
    /// Make a stopped single node, with all its data, the first node of a cluster
    Migrate(Box<Migrate>),
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub storage: Storage,
    /// An address to listen on; 0.0.0.0 is all of IPv4, and :: is all. Can be repeated [default: loopback]
    #[arg(long, value_name = "IP", value_delimiter = ',', value_parser = address)]
    pub listen: Vec<IpAddr>,
    /// The port for NFS and MOUNT; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value_t = NFS_PORT)]
    pub nfs_port: u16,
    /// The portmapper's port, or off
    #[arg(long, value_name = "PORT", default_value = "111")]
    pub portmap_port: Port,
    /// NBD's port, 0 for a free one, or off [default: 10809, or off if that is taken]
    #[arg(long, value_name = "PORT")]
    pub nbd_port: Option<Port>,
    /// iSCSI's port, 0 for a free one, or off [default: 3260, or off if that is taken]
    #[arg(long, value_name = "PORT")]
    pub iscsi_port: Option<Port>,
    /// An address for the admin API, which speaks TLS beyond loopback. Can be repeated [default: loopback]
    #[arg(long, value_name = "IP", value_delimiter = ',', value_parser = address)]
    pub api_listen: Vec<IpAddr>,
    /// The admin API's port, or off
    #[arg(long, value_name = "PORT", default_value = "9440")]
    pub api_port: Port,
    /// How often all stored data is read and verified
    #[arg(long, value_name = "TIME", default_value = "7days", value_parser = duration)]
    pub scrub_every: Duration,
    /// End at once when no process has this file locked, as the playground's nodes do
    #[arg(long, value_name = "FILE", hide = true)]
    pub exit_with: Option<PathBuf>,
    #[command(flatten)]
    pub cluster: Member,
}

#[derive(Args)]
pub struct Storage {
    /// A directory to keep data in; the node remembers it. Can be repeated [default: the data directory]
    #[arg(long = "disk", value_name = "DIR[,class=fast|capacity][,size=SIZE]")]
    pub disks: Vec<DiskOption>,
    /// The limit for all caches and buffers [default: a quarter of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// How to reach the disks: io_uring where it is available, or a pool of threads
    #[arg(long, value_name = "MODE", default_value = "ring", ignore_case = true)]
    io_mode: Mode,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Ring,
    Threads,
}

impl Storage {
    pub fn memory_bytes(&self) -> u64 {
        self.memory.unwrap_or_else(default_memory_bytes)
    }

    pub fn io_mode(&self) -> IoMode {
        match self.io_mode {
            Mode::Ring => IoMode::Ring,
            Mode::Threads => IoMode::Threads,
        }
    }
}

pub fn address(text: &str) -> Result<IpAddr> {
    if text.trim().eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let address = text.trim().trim_start_matches('[').trim_end_matches(']').parse();
    address.context("give an IP address without a port, like 192.168.1.5, 0.0.0.0 or ::")
}
