//! The commands for volumes. The doc comments here are their help.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use weft_node::{Chap, StoreName, VolumeChange, parse_size};

use crate::arguments::{Format, SIZES};
use crate::share_arguments::{Copies, Limit, Networks, copies, networks, size_limit, unless};
use crate::terminal::read_secret;
use crate::volume_image::{Export, Import};

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make a volume of zeros, which takes space only as it is written, and print how to attach it
    #[command(after_help = SIZES)]
    Create {
        /// Up to 64 letters, digits, '-', '_' and '.'
        name: StoreName,
        #[command(flatten)]
        size: Size,
        #[command(flatten)]
        settings: VolumeSettings,
    },
    /// List the volumes
    List(Format),
    /// Show a volume's size, settings and clients, and how to attach it
    Show {
        name: StoreName,
        #[command(flatten)]
        format: Format,
    },
    /// Change a volume's settings; they hold at once, and clients that are no longer admitted are cut off
    #[command(after_help = SIZES)]
    Set {
        name: StoreName,
        #[command(flatten)]
        settings: VolumeSettings,
    },
    /// Make a volume larger, also while it is in use, or smaller
    #[command(after_help = SIZES)]
    Resize {
        name: StoreName,
        #[command(flatten)]
        size: Size,
        /// Permit a smaller size, which destroys what lies beyond it. The volume must have no clients
        #[arg(long)]
        shrink: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Tie a volume to a node, which then owns it whenever it is up. Clients carry on
    Move {
        name: StoreName,
        /// A node's name, address or id, or any to let the cluster choose again
        node: String,
        #[command(flatten)]
        format: Format,
    },
    /// Make a volume from a raw or qcow2 image, of the image's size. It needs qemu-img
    #[command(after_help = SIZES)]
    Import(Import),
    /// Write a volume to a raw or qcow2 image, with its holes. It needs qemu-img
    Export(Export),
    /// Delete a volume that has no clients, with all its data, for good
    Delete {
        name: StoreName,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct Size {
    /// Like 10G, 10 GiB or 1.5tb, and up to 64 TiB. It is rounded up to whole sectors of 512 bytes
    #[arg(value_name = "SIZE", required = true, num_args = 1..=2, allow_negative_numbers = true)]
    words: Vec<String>,
}

impl Size {
    /// The unit may be a word of its own.
    pub fn bytes(&self) -> Result<u64> {
        Ok(parse_size(&self.words.join(" "))?)
    }
}

#[derive(Args)]
pub struct VolumeSettings {
    /// A network or address that may use NBD and iSCSI, or loopback; or none, as at first. Can be repeated; replaces the list
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = networks)]
    allow: Option<Vec<Networks>>,
    /// Have iSCSI initiators log in with this name and a secret. NBD then works only on its Unix socket
    #[arg(long, value_name = "USER", requires = "chap_secret_stdin")]
    chap_user: Option<String>,
    /// Read the secret from standard input: 12 to 255 bytes, and for Windows 12 to 16
    #[arg(long, requires = "chap_user")]
    chap_secret_stdin: bool,
    /// Ask for no secret, as at first
    #[arg(long, conflicts_with = "chap_user")]
    no_chap: bool,
    /// The most reads and writes a second, or none, as at first
    #[arg(long, value_name = "N", value_parser = operations, allow_hyphen_values = true)]
    max_iops: Option<Limit>,
    /// The most bytes a second, or none, as at first
    #[arg(long, value_name = "SIZE", value_parser = rate, allow_hyphen_values = true)]
    max_rate: Option<Limit>,
    /// Copies to keep on different devices: 1 to 3, or auto (two once there are two devices), as at first
    #[arg(long, value_name = "N", value_parser = copies)]
    copies: Option<Copies>,
    #[command(flatten)]
    pub format: Format,
}

impl VolumeSettings {
    /// It reads the secret, if one is to be given.
    pub fn change(&self) -> Result<VolumeChange> {
        let chap = match self.chap_user.clone() {
            Some(user) => Some(Some(Chap { user, secret: read_secret("CHAP secret")? })),
            None => self.no_chap.then_some(None),
        };
        Ok(VolumeChange {
            size_bytes: None,
            allow: self.allow.as_ref().map(|networks| networks.concat()),
            chap,
            max_iops: self.max_iops,
            max_bytes_per_second: self.max_rate,
            copies: self.copies,
        })
    }
}

fn operations(text: &str) -> Result<Limit> {
    unless(&["none"], text, |text| text.parse().ok().context("give a whole number above 0, or none"))
}

fn rate(text: &str) -> Result<Limit> {
    size_limit(text.trim().trim_end_matches("/s"))
}
