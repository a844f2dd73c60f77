//! A floating address as an administrator writes it.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Error;

/// One that clients can connect to. Without a prefix, it has the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct FloatingAddress(pub(super) IpNet);

impl FloatingAddress {
    pub fn ip(self) -> IpAddr {
        self.0.addr()
    }
}

impl FromStr for FloatingAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
        let Some(network) = bare.parse().ok().or_else(|| bare.parse::<IpAddr>().ok().map(IpNet::from)) else {
            return Err(Error::Invalid(format!(
                "{text:?} is not an address; write it like 10.0.0.50, 10.0.0.50/24 or fd00::50/64"
            )));
        };
        let fault = match network.addr() {
            ip if ip.is_loopback() => "is a loopback address",
            ip if ip.is_multicast() => "is a multicast address",
            ip if ip.is_unspecified() => "stands for any address",
            ip if ip != ip.to_canonical() => "is an IPv4 address in IPv6's form",
            IpAddr::V4(ip) if ip.is_broadcast() => "is the broadcast address",
            IpAddr::V4(ip) if ip.is_link_local() => "is a link-local address",
            IpAddr::V6(ip) if ip.is_unicast_link_local() => "is a link-local address",
            _ if network.prefix_len() == 0 => "has a prefix of 0",
            ip if is_reserved(network, ip) => "is reserved in its network",
            _ => return Ok(Self(network)),
        };
        Err(Error::Invalid(format!("{bare} {fault}; give an unused address of the clients' network")))
    }
}

/// The first address names the network, and in IPv4 the last is for broadcasts. The smallest networks have neither.
pub fn is_reserved(network: IpNet, ip: IpAddr) -> bool {
    network.prefix_len() + 1 < network.max_prefix_len()
        && (ip == network.network() || (ip.is_ipv4() && ip == network.broadcast()))
}

impl TryFrom<String> for FloatingAddress {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<FloatingAddress> for String {
    fn from(address: FloatingAddress) -> Self {
        address.0.to_string()
    }
}
