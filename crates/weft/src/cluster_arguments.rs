//! The options by which a command reaches a cluster, and those of a node in one.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use weft_node::{ClusterAccess, ClusterOptions, EtcdOptions, PEER_PORT};

use crate::arguments::address;

const NAME_BYTES_MAX: usize = 64;

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Access {
    /// The members of the etcd that coordinates the cluster
    #[arg(long, value_name = "URL[,URL...]", requires = "cluster_key")]
    etcd: Vec<String>,
    /// The file from `weft cluster keygen`, the same on every node
    #[arg(long, value_name = "FILE", requires = "etcd")]
    cluster_key: Option<PathBuf>,
    /// What all of this cluster's keys in etcd start with [default: /weft/]
    #[arg(long, value_name = "TEXT", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// The authority that signed etcd's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A certificate to show to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user to sign in to etcd as
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// Holds that user's password on its first line
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Member {
    #[command(flatten)]
    access: Access,
    /// The address on which this node talks to the others [default: the one that clients use]
    #[arg(long, value_name = "IP", value_parser = address, requires = "etcd")]
    peer_listen: Option<IpAddr>,
    /// The port for other nodes; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value_t = PEER_PORT)]
    peer_port: u16,
    /// What commands call this node [default: its peer address]
    #[arg(long, value_name = "NAME", value_parser = name, requires = "etcd")]
    name: Option<String>,
    /// Nodes of one rack may fail together, so copies go to different racks
    #[arg(long, value_name = "NAME", value_parser = name, requires = "etcd")]
    rack: Option<String>,
    /// With fewer healthy nodes, writes wait, unless their share asks for fewer copies
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(1..=3))]
    min_copies: u8,
    /// How long another node may be down before its copies are made again
    #[arg(long, value_name = "TIME", default_value = "1min", value_parser = duration)]
    repair_after: Duration,
}

impl Access {
    /// `None` without `--etcd`.
    pub fn resolve(self) -> Result<Option<ClusterAccess>> {
        let Some(key_file) = self.cluster_key else { return Ok(None) };
        let read = |path: PathBuf| std::fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"));
        let first_line =
            |text: String| text.trim_start_matches('\u{feff}').lines().next().unwrap_or_default().to_owned();
        let etcd = EtcdOptions {
            endpoints: self.etcd,
            prefix: self.etcd_prefix.unwrap_or_default(),
            ca_file: self.etcd_ca,
            certificate_file: self.etcd_cert,
            key_file: self.etcd_key,
            user: self.etcd_user,
            password: self.etcd_password_file.map(read).transpose()?.map(first_line),
            ..EtcdOptions::default()
        };
        Ok(Some(ClusterAccess { etcd, key_file }))
    }
}

impl Member {
    pub fn resolve(self) -> Result<Option<ClusterOptions>> {
        let Self { access, peer_listen: peer_ip, peer_port, name, rack, min_copies, repair_after } = self;
        Ok(access.resolve()?.map(|access| ClusterOptions {
            access,
            peer_ip,
            peer_port,
            name,
            rack,
            min_copies,
            repair_after,
        }))
    }
}

pub fn duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(&text.trim().to_lowercase()).context("write it like 30s, 10min or 7days")
}

/// In lower case, so that `A` and `a` are one rack.
fn name(text: &str) -> Result<String> {
    let name = text.trim().to_lowercase();
    let is_plain = name.chars().all(|it| it.is_alphanumeric() || " -_.:/".contains(it));
    ensure!(
        is_plain && (1..=NAME_BYTES_MAX).contains(&name.len()),
        "give up to {NAME_BYTES_MAX} letters, digits and -_.:/"
    );
    Ok(name)
}
