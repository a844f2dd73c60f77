//! A share as administrators name, change and see it, and as the coordinator stores it.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{COPIES_MAX, Copies, NodeId, ShardId};
use weft_fs::Settings;

use crate::limits::{ALLOWED_NETWORKS_MAX, SHARE_NAME_BYTES_MAX};
use crate::{Distribution, Error, NfsAccess};

pub const KEY_PREFIX: &str = "share/";

/// Needs no quoting in a path, a URL or a shell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ShareName(String);

impl ShareName {
    /// Names that differ only in case are one name, as they are to SMB.
    pub(crate) fn folded(&self) -> String {
        self.0.to_ascii_lowercase()
    }
}

impl TryFrom<String> for ShareName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if starts_well && is_plain && name.len() <= SHARE_NAME_BYTES_MAX {
            return Ok(Self(name));
        }
        Err(Error::Invalid(format!(
            "a share's name is 1 to {SHARE_NAME_BYTES_MAX} of A-Z, a-z, 0-9, '-', '_' and '.', and starts with a letter or digit"
        )))
    }
}

impl FromStr for ShareName {
    type Err = Error;

    /// Also as it stands in a mount command.
    fn from_str(name: &str) -> Result<Self, Error> {
        name.trim_matches('/').to_owned().try_into()
    }
}

impl fmt::Display for ShareName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// What is absent stays as it is. In JSON, `null` is the inner `None`: no quota, or automatic copies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ShareChange {
    /// Replaces the list. An empty one admits only loopback.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<IpNet>>,
    /// Replaces the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<Vec<IpNet>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root_squash: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub squash_all: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anonymous_uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anonymous_gid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_port: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub quota_bytes: Option<Option<NonZeroU64>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub copies: Option<Option<u8>>,
    /// Only for a new share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distributed: Option<bool>,
}

fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareInfo {
    pub name: ShareName,
    pub id: String,
    /// Why it is not being served.
    pub problem: Option<String>,
    /// The names of the node that owns it, and of the one that it is tied to.
    pub owner: Option<String>,
    pub home: Option<String>,
    #[serde(flatten)]
    pub settings: Settings,
    /// As asked for; `None` is two as soon as there are two devices.
    pub copies: Option<u8>,
    /// What new data gets with the disks that work now.
    pub copies_now: usize,
    /// These three are `None` while the share does not answer.
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub files: Option<u64>,
    pub nfs: NfsAccess,
    /// Only of a distributed share, and not in lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub distribution: Option<Distribution>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Its shard may not exist yet.
    Creating,
    Live,
    /// Its shard may be partly gone.
    Deleting,
    /// Found by a recovery. The true record is still to be read from its shard.
    Recovering,
}

/// Stored under `share/` and its folded name, and as the description in the share's own shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareRecord {
    pub name: ShareName,
    /// Random, so that a handle from a deleted share never reaches a new one. It is also the shard's, so that a
    /// recovery knows it at once and no client is told that its handles are stale.
    pub id: u64,
    pub shard: ShardId,
    pub stage: Stage,
    pub copies: Copies,
    pub settings: Settings,
    /// The node that owns it whenever it is up.
    pub home: Option<NodeId>,
}

impl Record for ShareRecord {
    const NAME: &'static str = "share record";
    const VERSION: u8 = 1;
}

impl ShareRecord {
    pub fn key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.name.folded())
    }

    pub fn changed(mut self, change: ShareChange) -> Result<Self, Error> {
        let settings = &mut self.settings;
        if change.distributed.is_some_and(|distributed| distributed != settings.distributed) {
            return Err(Error::Invalid(
                "only a new share can be distributed, and stays so; copy the files to one".into(),
            ));
        }
        for (list, networks) in [(&mut settings.allow, change.allow), (&mut settings.read_only, change.read_only)] {
            if let Some(networks) = networks {
                *list = networks.iter().map(canonical).collect();
                list.sort();
                list.dedup();
            }
        }
        if settings.allow.len() + settings.read_only.len() > ALLOWED_NETWORKS_MAX {
            return Err(Error::Invalid(format!(
                "a share admits at most {ALLOWED_NETWORKS_MAX} networks; use wider ones"
            )));
        }
        if [change.anonymous_uid, change.anonymous_gid].contains(&Some(u32::MAX)) {
            return Err(Error::Invalid(format!("an anonymous id is 0 to {}", u32::MAX - 1)));
        }
        settings.anonymous_uid = change.anonymous_uid.unwrap_or(settings.anonymous_uid);
        settings.anonymous_gid = change.anonymous_gid.unwrap_or(settings.anonymous_gid);
        settings.squash_all = change.squash_all.unwrap_or(settings.squash_all);
        settings.root_squash = change.root_squash.unwrap_or(settings.root_squash);
        settings.reserved_port = change.reserved_port.unwrap_or(settings.reserved_port);
        settings.quota_bytes = change.quota_bytes.map_or(settings.quota_bytes, |quota| quota.map(u64::from));
        self.copies = match change.copies {
            None => self.copies,
            Some(None) => Copies::Auto,
            Some(Some(count @ 1..=COPIES_MAX)) => Copies::Exactly(count),
            Some(Some(count)) => {
                return Err(Error::Invalid(format!("a share has 1 to {COPIES_MAX} copies, not {count}")));
            }
        };
        Ok(self)
    }
}

/// Without host bits, and as IPv4 if it is mapped, since clients' addresses are compared in that form.
fn canonical(network: &IpNet) -> IpNet {
    let (address, host_bits) = (network.network().to_canonical(), network.max_prefix_len() - network.prefix_len());
    IpNet::new_assert(address, IpNet::from(address).max_prefix_len() - host_bits)
}
