//! What targets, portals and the paths to them are called. Every node comes to the same names, and they never change.

use std::net::{IpAddr, SocketAddr};

use futures_util::future::LocalBoxFuture;
use weft_volume::Description;
use weft_volume::reservation::Nexus;

/// The one logical unit of every target.
pub const LUN: u64 = 0;

/// Under the top-level domain that is reserved for private use.
const AUTHORITY: &str = "iqn.2026-01.internal.weft";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portal {
    pub port: u64,
    pub address: SocketAddr,
}

/// Where the cluster's nodes serve iSCSI.
pub trait Portals: Send + Sync {
    /// The id of the target port at one of this node's addresses. It must stay the same for as long as that address is
    /// in use, since reservations rest on it.
    fn port(&self, address: IpAddr) -> u64;

    /// The target port of every live node, at an address within reach of a client that has reached `beside`.
    fn all(&self, beside: IpAddr) -> LocalBoxFuture<'_, Vec<Portal>>;
}

/// An iSCSI name has neither capitals nor `_`. The serial number tells apart what looks the same then, as it does the
/// volumes of two clusters.
pub fn target_name(volume: &Description) -> String {
    format!("{AUTHORITY}:{}:{:016x}", volume.name.to_ascii_lowercase().replace('_', "-"), volume.serial as u64)
}

/// Also the relative target port, which may not be zero. Nothing depends on two target ports having different ones.
pub fn portal_group(port: u64) -> u16 {
    (port.wrapping_sub(1) % u64::from(u16::MAX)) as u16 + 1
}

pub fn nexus(initiator: &str, isid: [u8; 6], port: u64) -> Nexus {
    Nexus(format!("{},i,{},{port}", initiator.to_lowercase(), crate::wire::text::hexadecimal(&isid)).into())
}

/// The name of its initiator port, and its relative target port.
pub fn ports(nexus: &Nexus) -> (&str, u16) {
    let (initiator, port) = nexus.0.rsplit_once(',').unwrap_or_default();
    (initiator, port.parse().map_or(0, portal_group))
}
