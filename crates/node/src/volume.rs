//! A volume as administrators change and see it, and its part of the coordinator's record.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;

use bytesize::ByteSize;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weft_runtime::World;
use weft_volume::{Chap, Description, Protocol, SECTOR_BYTES, Settings, VOLUME_BYTES_MAX};

use crate::limits::{CHAP_SECRET_BYTES, CHAP_USER_BYTES};
use crate::store::{Contents, Kind, StoreRecord, networks, present, require_few};
use crate::{BlockAccess, Error, Placement, StoreName};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub serial: u128,
    /// As the owner has last announced it. The true size is in the shard.
    pub size_bytes: u64,
    pub settings: Settings,
}

/// What is absent stays as it is. In JSON, `null` is the inner `None`: no CHAP, no limit, or automatic copies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VolumeChange {
    /// Only for a new volume, which needs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size_bytes: Option<u64>,
    /// Replaces the list. With an empty one, only Unix sockets reach the volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<IpNet>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub chap: Option<Option<Chap>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub max_iops: Option<Option<NonZeroU64>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub max_bytes_per_second: Option<Option<NonZeroU64>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "present")]
    pub copies: Option<Option<u8>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub size_bytes: u64,
    /// Without it, a smaller size is refused.
    #[serde(default)]
    pub shrink: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeInfo {
    pub name: StoreName,
    pub id: String,
    pub serial: String,
    /// Why it is not being served.
    pub problem: Option<String>,
    #[serde(flatten)]
    pub placement: Placement,
    pub size_bytes: u64,
    /// Of one copy. These two are `None` while the volume does not answer.
    pub stored_bytes: Option<u64>,
    /// What the pool has room for.
    pub free_bytes: Option<u64>,
    /// From 0 to 1: of the bytes read lately, those served on the client's node. `None` until its owner has had a read.
    pub local_read_share: Option<f64>,
    pub allow: Vec<IpNet>,
    pub chap_user: Option<String>,
    pub max_iops: Option<NonZeroU64>,
    pub max_bytes_per_second: Option<NonZeroU64>,
    /// On all the nodes that answer.
    pub clients: Vec<VolumeClient>,
    #[serde(flatten)]
    pub access: BlockAccess,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeClient {
    /// The name of the node that it is connected to.
    pub node: String,
    pub protocol: Protocol,
    /// `None` on a Unix socket.
    pub address: Option<IpAddr>,
    pub connections: usize,
}

impl fmt::Display for VolumeClient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, protocol, address, connections } = self;
        match address {
            Some(address) => write!(formatter, "{protocol} from {address} through node {node}")?,
            None => write!(formatter, "{protocol} on a Unix socket of node {node}")?,
        }
        if *connections > 1 { write!(formatter, " ({connections} connections)") } else { Ok(()) }
    }
}

impl Device {
    /// With a new serial, and closed to the network.
    pub fn new(world: &dyn World, size_bytes: u64) -> Self {
        let serial = u128::from(world.random()) << 64 | u128::from(world.random());
        Self { serial, size_bytes, settings: Settings::default() }
    }
}

impl StoreRecord {
    /// `None` for a share.
    pub fn volume_description(&self) -> Option<Description> {
        let Device { serial, size_bytes, settings } = self.volume()?.clone();
        Some(Description { id: self.id, name: self.name.to_string(), serial, size_bytes, settings })
    }

    pub fn with_size(mut self, size_bytes: u64) -> Self {
        if let Contents::Volume(device) = &mut self.contents {
            device.size_bytes = size_bytes;
        }
        self
    }
}

impl VolumeChange {
    pub(crate) fn apply(self, mut record: StoreRecord) -> Result<StoreRecord, Error> {
        let Contents::Volume(Device { settings, .. }) = &mut record.contents else {
            return Err(record.is_no(Kind::Volume));
        };
        if self.size_bytes.is_some() {
            return Err(Error::Invalid("a volume's size is changed with weft volume resize".into()));
        }
        if let Some(allow) = self.allow {
            settings.allow = networks(&allow);
        }
        require_few(Kind::Volume, settings.allow.len())?;
        if let Some(chap) = self.chap {
            settings.chap = chap.map(checked).transpose()?;
        }
        settings.operations_per_second = self.max_iops.unwrap_or(settings.operations_per_second);
        settings.bytes_per_second = self.max_bytes_per_second.unwrap_or(settings.bytes_per_second);
        record.with_copies(self.copies)
    }
}

/// No message shows the secret.
fn checked(chap: Chap) -> Result<Chap, Error> {
    for (what, text, lengths) in
        [("user name", &chap.user, CHAP_USER_BYTES), ("secret", &chap.secret, CHAP_SECRET_BYTES)]
    {
        if !lengths.contains(&text.len()) || text.contains(char::is_control) {
            let (least, most) = lengths.into_inner();
            return Err(Error::Invalid(format!("a CHAP {what} is one line of {least} to {most} bytes of text")));
        }
    }
    Ok(chap)
}

/// The size that a volume gets when `bytes` are asked for.
pub fn whole_sectors(bytes: u64) -> Result<u64, Error> {
    let most = ByteSize(VOLUME_BYTES_MAX);
    match bytes {
        1..=VOLUME_BYTES_MAX => Ok(bytes.next_multiple_of(SECTOR_BYTES.into())),
        _ => Err(Error::Invalid(format!("a volume has more than 0 bytes and at most {most:.0}, not {bytes} bytes"))),
    }
}
