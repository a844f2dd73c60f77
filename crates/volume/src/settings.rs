//! What every node knows of a volume, whichever owns it.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    /// That of its shard.
    pub id: u64,
    pub name: String,
    /// Random, and the same on every path and for ever. Device ids and serial numbers are made from it.
    pub serial: u128,
    /// As the owner has announced it. A multiple of [`crate::SECTOR_BYTES`].
    pub size_bytes: u64,
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// While it is empty, only Unix sockets reach the volume.
    pub allow: Vec<IpNet>,
    /// What iSCSI initiators must prove on top of that. NBD cannot, so it then reaches the volume only by Unix socket.
    pub chap: Option<Chap>,
    pub operations_per_second: Option<NonZeroU64>,
    pub bytes_per_second: Option<NonZeroU64>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chap {
    pub user: String,
    pub secret: String,
}

impl fmt::Debug for Chap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Chap").field("user", &self.user).finish_non_exhaustive()
    }
}

impl Settings {
    pub(crate) fn limits(&self) -> [Option<NonZeroU64>; 2] {
        [self.operations_per_second, self.bytes_per_second]
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        self.allow.iter().any(|network| network.contains(&address.to_canonical()))
    }
}
