//! What shares and volumes have in common, and the record that the coordinator keeps of each. Either is a store.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{COPIES_MAX, Copies, NodeId, ShardId};
use weft_fs::Settings;

use crate::Error;
use crate::limits::{ALLOWED_NETWORKS_MAX, NAME_BYTES_MAX};
use crate::volume::Device;

pub const KEY_PREFIX: &str = "store/";

/// Needs no quoting in a path, a URL or a shell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct StoreName(String);

impl StoreName {
    /// Names that differ only in case are one name, as they are to SMB.
    pub(crate) fn folded(&self) -> String {
        self.0.to_ascii_lowercase()
    }
}

impl TryFrom<String> for StoreName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if starts_well && is_plain && name.len() <= NAME_BYTES_MAX {
            return Ok(Self(name));
        }
        Err(Error::Invalid(format!(
            "a name is 1 to {NAME_BYTES_MAX} of A-Z, a-z, 0-9, '-', '_' and '.', and starts with a letter or digit"
        )))
    }
}

impl FromStr for StoreName {
    type Err = Error;

    /// Also as it stands in a mount command.
    fn from_str(name: &str) -> Result<Self, Error> {
        name.trim_matches('/').to_owned().try_into()
    }
}

impl fmt::Display for StoreName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Share,
    Volume,
}

impl fmt::Display for Kind {
    /// As in the commands.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Share => "share",
            Self::Volume => "volume",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    /// The names of the node that owns it, and of the one that it is tied to.
    pub owner: Option<String>,
    pub home: Option<String>,
    /// As asked for; `None` is two as soon as there are two devices.
    pub copies: Option<u8>,
    /// What new data gets with the disks that work now.
    pub copies_now: usize,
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

/// Stored under `store/` and its folded name, and as the description in its own shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreRecord {
    pub name: StoreName,
    /// Random, so that a handle from a deleted share never reaches a new one. It is also the shard's, so that a
    /// recovery knows it at once and no client is told that its handles are stale.
    pub id: u64,
    pub shard: ShardId,
    pub stage: Stage,
    pub copies: Copies,
    pub contents: Contents,
    /// The node that owns it whenever it is up.
    pub home: Option<NodeId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Contents {
    Share(Settings),
    Volume(Device),
}

impl Record for StoreRecord {
    const NAME: &'static str = "record of a share or volume";
    const VERSION: u8 = 1;
}

impl fmt::Display for StoreRecord {
    /// Like `share default`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.kind(), self.name)
    }
}

impl StoreRecord {
    pub fn key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.name.folded())
    }

    pub fn kind(&self) -> Kind {
        match self.contents {
            Contents::Share(_) => Kind::Share,
            Contents::Volume(_) => Kind::Volume,
        }
    }

    pub fn share(&self) -> Option<&Settings> {
        if let Contents::Share(settings) = &self.contents { Some(settings) } else { None }
    }

    pub fn volume(&self) -> Option<&Device> {
        if let Contents::Volume(device) = &self.contents { Some(device) } else { None }
    }

    /// For a command that is meant for the other kind.
    pub fn is_no(&self, wanted: Kind) -> Error {
        let (name, kind) = (&self.name, self.kind());
        Error::NotFound(format!("{name} is a {kind}, not a {wanted}; use weft {kind}, as in weft {kind} show {name}"))
    }

    /// The inner `None` is automatic.
    pub fn with_copies(self, copies: Option<Option<u8>>) -> Result<Self, Error> {
        let copies = match copies {
            None => self.copies,
            Some(None) => Copies::Auto,
            Some(Some(count @ 1..=COPIES_MAX)) => Copies::Exactly(count),
            Some(Some(count)) => {
                return Err(Error::Invalid(format!("a {} has 1 to {COPIES_MAX} copies, not {count}", self.kind())));
            }
        };
        Ok(Self { copies, ..self })
    }
}

/// Tells a field that is `null` from one that is absent.
pub fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// In order, and each once.
pub fn networks(given: &[IpNet]) -> Vec<IpNet> {
    let mut networks = Vec::from_iter(given.iter().map(canonical));
    networks.sort();
    networks.dedup();
    networks
}

pub fn require_few(kind: Kind, networks: usize) -> Result<(), Error> {
    let refusal = || Error::Invalid(format!("a {kind} admits at most {ALLOWED_NETWORKS_MAX} networks; use wider ones"));
    (networks <= ALLOWED_NETWORKS_MAX).then_some(()).ok_or_else(refusal)
}

/// Without host bits, and as IPv4 if it is mapped, since clients' addresses are compared in that form.
fn canonical(network: &IpNet) -> IpNet {
    let (address, host_bits) = (network.network().to_canonical(), network.max_prefix_len() - network.prefix_len());
    IpNet::new_assert(address, IpNet::from(address).max_prefix_len() - host_bits)
}
