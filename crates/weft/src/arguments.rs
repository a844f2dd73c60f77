//! The command line. The doc comments here are its help.

use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;
use weft_node::{DiskOption, IoMode, Port, ShareChange, ShareName, default_memory_bytes, parse_size};

use crate::cluster_arguments::{Member, duration};

const SIZES: &str = "In sizes, 10G and 10GB are powers of 1000, and 10GiB is a power of 1024.";

/// Pools a machine's disks and serves them as file shares. Start with `weft serve`.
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
    /// Show what the data survives, and the node's disks, shares and ports
    Status(Format),
    /// Create, list, show, change and delete shares
    #[command(subcommand)]
    Share(ShareCommand),
    /// Verify all data of a node that is not running; exit 0 only if it is sound
    Check {
        #[command(flatten)]
        storage: Storage,
        #[command(flatten)]
        format: Format,
    },
    /// Prepare a cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Measure any NFS server
    Bench(weft_bench::Args),
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Write a new secret key, of which every node of a cluster needs a copy
    Keygen { file: PathBuf },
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
    #[arg(long, value_name = "PORT", default_value_t = 2049)]
    pub nfs_port: u16,
    /// The portmapper's port, or off
    #[arg(long, value_name = "PORT", default_value = "111")]
    pub portmap_port: Port,
    /// The admin API's port on loopback, or off
    #[arg(long, value_name = "PORT", default_value = "9440")]
    pub api_port: Port,
    /// How often all stored data is read and verified
    #[arg(long, value_name = "TIME", default_value = "7days", value_parser = duration)]
    pub scrub_every: Duration,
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

#[derive(Subcommand)]
pub enum ShareCommand {
    /// Make an empty share, and print how to mount it
    #[command(after_help = SIZES)]
    Create(ShareSettings),
    /// List the shares
    List(Format),
    /// Show a share's settings and use, and how to mount it
    Show {
        name: ShareName,
        #[command(flatten)]
        format: Format,
    },
    /// Change a share's settings; they hold at once, also for clients that have mounted it
    #[command(after_help = SIZES)]
    Set(ShareSettings),
    /// Delete a share and all its files, for good
    Delete {
        name: ShareName,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct ShareSettings {
    /// Up to 64 letters, digits, '-', '_' and '.'
    pub name: ShareName,
    /// A network or address that clients may come from, or loopback, as at first. Can be repeated; replaces the list
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    allow: Option<Vec<Allowed>>,
    /// Let a client's root act as root
    #[arg(long)]
    no_root_squash: bool,
    /// Treat a client's root as nobody, as at first
    #[arg(long, conflicts_with = "no_root_squash")]
    root_squash: bool,
    /// Take requests from any port, so that every user of an admitted machine can claim any identity
    #[arg(long)]
    any_port: bool,
    /// Take requests only from ports below 1024, as at first
    #[arg(long, conflicts_with = "any_port")]
    reserved_port: bool,
    /// The most that the share may hold, or none, as at first
    #[arg(long, value_name = "SIZE", value_parser = quota, allow_hyphen_values = true)]
    quota: Option<Quota>,
    /// Copies to keep on different devices: 1 to 3, or auto (two once there are two devices), as at first
    #[arg(long, value_name = "N", value_parser = copies)]
    copies: Option<Copies>,
    #[command(flatten)]
    pub format: Format,
}

// Behind these names, clap does not take the inner `Option` for an optional value.
type Allowed = Option<IpNet>;
type Quota = Option<NonZeroU64>;
type Copies = Option<u8>;

impl ShareSettings {
    pub fn change(&self) -> ShareChange {
        let allow = self.allow.as_ref().map(|allowed| {
            let mut networks: Vec<_> = allowed.iter().flatten().copied().collect();
            // An empty list means loopback; any other has to name it.
            if allowed.contains(&None) && !networks.is_empty() {
                networks.extend(["127.0.0.0/8", "::1/128"].map(|network| network.parse::<IpNet>().expect("valid")));
            }
            networks
        });
        ShareChange {
            allow,
            root_squash: (self.root_squash || self.no_root_squash).then_some(self.root_squash),
            reserved_port: (self.reserved_port || self.any_port).then_some(self.reserved_port),
            quota_bytes: self.quota,
            copies: self.copies,
        }
    }
}

/// `None` for one of `words`, in any case.
fn unless<T>(words: &[&str], text: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    (!words.contains(&&*text.trim().to_lowercase())).then(|| parse(text.trim())).transpose()
}

pub fn address(text: &str) -> Result<IpAddr> {
    if text.trim().eq_ignore_ascii_case("localhost") {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let address = text.trim().trim_start_matches('[').trim_end_matches(']').parse();
    address.context("give an IP address without a port, like 192.168.1.5, 0.0.0.0 or ::")
}

fn network(text: &str) -> Result<Allowed> {
    unless(&["loopback", "localhost"], text, |text| {
        let parts: Vec<_> = text.split('/').map(str::trim).collect();
        // The standard library refuses `010.0.0.1`, which other tools would read as octal.
        let network = address(parts[0]).ok().and_then(|address| match parts[1..] {
            [] => Some(address.into()),
            [prefix] => IpNet::new(address, prefix.parse().ok()?).ok(),
            _ => None,
        });
        network.context("give a network like 192.168.1.0/24 or fd00::/64, one IP address, or loopback")
    })
}

fn quota(text: &str) -> Result<Quota> {
    unless(&["none"], text, |text| Ok(parse_size(text)?.try_into()?))
}

fn copies(text: &str) -> Result<Copies> {
    unless(&["auto"], text, |text| text.parse().context("give a small number, or auto"))
}
