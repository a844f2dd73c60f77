//! The commands for shares. The doc comments here are their help.

use std::num::NonZeroU64;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use ipnet::IpNet;
use weft_node::{ShareChange, StoreName, parse_size};

use crate::arguments::{Format, SIZES, address};

#[derive(Subcommand)]
pub enum ShareCommand {
    /// Make an empty share, and print how to mount it
    #[command(after_help = SIZES)]
    Create {
        #[command(flatten)]
        settings: ShareSettings,
        /// Spread the top-level directories over all nodes. Files cannot be renamed or linked between them
        #[arg(long)]
        distributed: bool,
    },
    /// List the shares
    List(Format),
    /// Show a share's settings and use, and how to mount it
    Show {
        name: StoreName,
        #[command(flatten)]
        format: Format,
    },
    /// Change a share's settings; they hold at once, also for clients that have mounted it
    #[command(after_help = SIZES)]
    Set(ShareSettings),
    /// Tie a share to a node, which then owns it whenever it is up. Clients carry on
    Move {
        name: StoreName,
        /// A node's name, address or id, or any to let the cluster choose again
        node: String,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a share and all its files, for good
    Delete {
        name: StoreName,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct ShareSettings {
    /// Up to 64 letters, digits, '-', '_' and '.'
    pub name: StoreName,
    /// A network or address that clients may come from, or loopback, as at first. Can be repeated; replaces the list
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = network)]
    allow: Option<Vec<Allowed>>,
    /// Like --allow, for clients that may only read; or none, as at first. Can be repeated; replaces the list
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = networks)]
    read_only: Option<Vec<Networks>>,
    /// Let a client's root act as root
    #[arg(long)]
    no_root_squash: bool,
    /// Treat a client's root as the anonymous user, as at first
    #[arg(long, conflicts_with = "no_root_squash")]
    root_squash: bool,
    /// Treat every user as the anonymous user
    #[arg(long)]
    squash_all: bool,
    /// Let users act as themselves, as at first
    #[arg(long, conflicts_with = "squash_all")]
    no_squash_all: bool,
    /// The anonymous user's number; 65534 at first
    #[arg(long, value_name = "UID", value_parser = id, allow_hyphen_values = true)]
    anonymous_uid: Option<u32>,
    /// The number of that user's group; 65534 at first
    #[arg(long, value_name = "GID", value_parser = id, allow_hyphen_values = true)]
    anonymous_gid: Option<u32>,
    /// Take requests from any port, so that every user of an admitted machine can claim any identity
    #[arg(long)]
    any_port: bool,
    /// Take requests only from ports below 1024, as at first
    #[arg(long, conflicts_with = "any_port")]
    reserved_port: bool,
    /// The most that the share may hold, or none, as at first
    #[arg(long, value_name = "SIZE", value_parser = size_limit, allow_hyphen_values = true)]
    quota: Option<Limit>,
    /// Copies to keep on different devices: 1 to 3, or auto (two once there are two devices), as at first
    #[arg(long, value_name = "N", value_parser = copies)]
    copies: Option<Copies>,
    #[command(flatten)]
    pub format: Format,
}

// Behind these names, clap does not take the inner `Option` for an optional value.
type Allowed = Option<IpNet>;
pub type Networks = Vec<IpNet>;
pub type Limit = Option<NonZeroU64>;
pub type Copies = Option<u8>;

impl ShareSettings {
    pub fn change(&self) -> ShareChange {
        let allow = self.allow.as_ref().map(|allowed| {
            let mut networks: Vec<_> = allowed.iter().flatten().copied().collect();
            // An empty list means loopback; any other has to name it.
            if allowed.contains(&None) && !networks.is_empty() {
                networks.extend(loopback());
            }
            networks
        });
        ShareChange {
            allow,
            read_only: self.read_only.as_ref().map(|readers| readers.concat()),
            squash_all: (self.squash_all || self.no_squash_all).then_some(self.squash_all),
            anonymous_uid: self.anonymous_uid,
            anonymous_gid: self.anonymous_gid,
            root_squash: (self.root_squash || self.no_root_squash).then_some(self.root_squash),
            reserved_port: (self.reserved_port || self.any_port).then_some(self.reserved_port),
            quota_bytes: self.quota,
            copies: self.copies,
            distributed: None,
        }
    }
}

/// `None` for one of `words`, in any case.
pub fn unless<T>(words: &[&str], text: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    (!words.contains(&&*text.trim().to_lowercase())).then(|| parse(text.trim())).transpose()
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

fn loopback() -> Vec<IpNet> {
    ["127.0.0.0/8", "::1/128"].map(|network| network.parse().expect("valid")).into()
}

pub fn networks(text: &str) -> Result<Networks> {
    let networks = unless(&["none"], text, |text| Ok(network(text)?.map_or_else(loopback, |network| vec![network])));
    Ok(networks?.unwrap_or_default())
}

fn id(text: &str) -> Result<u32> {
    text.trim().parse().ok().context("give a number, as id -u or id -g prints it on a client")
}

pub fn size_limit(text: &str) -> Result<Limit> {
    unless(&["none"], text, |text| Ok(parse_size(text)?.try_into()?))
}

pub fn copies(text: &str) -> Result<Copies> {
    unless(&["auto"], text, |text| text.parse().context("give a small number, or auto"))
}
