//! How a client mounts a share: which of the node's addresses to use, and with what options.

use std::net::{IpAddr, Ipv4Addr};

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weft_fabric::NodeId;
use weft_fs::Settings;

use crate::floating::floating_here;
use crate::{Node, Service, StoreName};

/// Where clients look unless they are told another.
const NFS_PORT: u16 = 2049;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NfsAccess {
    pub mount: NfsMount,
    /// Present while the node listens beyond loopback but the share admits nobody from there.
    pub invitation: Option<Invitation>,
    /// The share admits only other machines, and the node listens only on loopback.
    pub is_unreachable: bool,
}

/// The arguments of Linux's `mount -t nfs`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NfsMount {
    pub source: String,
    pub options: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    /// The network that the node is on.
    pub allow: IpNet,
    /// What works there once the share admits it.
    pub mount: NfsMount,
}

/// The machine's own addresses on which `service` can be reached now, with the prefixes of their networks; IPv4 first.
pub fn reachable(service: &Service) -> Vec<IpNet> {
    let network = |interface: &Interface| match &interface.addr {
        IfAddr::V4(found) => IpNet::new(found.ip.into(), found.prefixlen).ok(),
        IfAddr::V6(found) => IpNet::new(found.ip.into(), found.prefixlen).ok(),
    };
    let (mut interfaces, floating) = (if_addrs::get_if_addrs().unwrap_or_default(), floating_here());
    interfaces.retain(|interface| !interface.is_link_local() && !floating.contains(&interface.ip()));
    interfaces.sort_by_key(|interface| (interface.ip().is_ipv6(), !interface.is_oper_up()));
    let local: Vec<_> = interfaces.iter().filter_map(network).collect();
    let of_listener = |&listener: &IpAddr| -> Vec<IpNet> {
        if listener.is_unspecified() {
            return local.iter().filter(|own| listener.is_ipv6() || own.addr().is_ipv4()).copied().collect();
        }
        vec![local.iter().find(|own| own.addr() == listener).copied().unwrap_or(listener.into())]
    };
    service.addresses.iter().flat_map(of_listener).collect()
}

/// The addresses that clients can mount now.
pub(crate) struct Mountable {
    floating: Vec<(IpNet, NodeId)>,
    own: Vec<IpNet>,
}

impl Mountable {
    pub fn of(node: &Node) -> Self {
        Self { floating: node.floating.held(), own: reachable(&node.nfs.service) }
    }

    /// Floating ones first, since they outlive a node, and of those the owner's, since it need not forward.
    pub fn best_first(&self, owner: Option<NodeId>) -> Vec<IpNet> {
        let mut floating = self.floating.clone();
        floating.sort_by_key(|&(address, holder)| (address.addr().is_ipv6(), Some(holder) != owner));
        floating.into_iter().map(|(address, _)| address).chain(self.own.iter().copied()).collect()
    }
}

impl NfsAccess {
    /// Prefers an address on a network that the share admits, so that the command works as it stands.
    pub(crate) fn new(name: &StoreName, settings: &Settings, reachable: &[IpNet], port: u16) -> Self {
        let is_admitted = |own: &IpNet| {
            settings.allows(own.addr()) || settings.allow.iter().chain(&settings.read_only).any(|net| own.contains(net))
        };
        let outside = reachable.iter().find(|own| !own.addr().is_loopback());
        let best = reachable.iter().min_by_key(|own| (!is_admitted(own), own.addr().is_loopback()));
        let invitation = |own: &IpNet| Invitation { allow: own.trunc(), mount: NfsMount::new(name, own.addr(), port) };
        Self {
            mount: NfsMount::new(name, best.map_or(Ipv4Addr::LOCALHOST.into(), IpNet::addr), port),
            invitation: outside.filter(|_| settings.allow.is_empty() && settings.read_only.is_empty()).map(invitation),
            is_unreachable: outside.is_none() && !reachable.iter().any(is_admitted),
        }
    }
}

impl NfsMount {
    /// NFSv4 needs no portmapper.
    fn new(name: &StoreName, address: IpAddr, port: u16) -> Self {
        let (source, transport) = match address {
            IpAddr::V4(_) => (format!("{address}:/{name}"), ""),
            IpAddr::V6(_) => (format!("[{address}]:/{name}"), ",proto=tcp6"),
        };
        let port = if port == NFS_PORT { String::new() } else { format!(",port={port}") };
        Self { source, options: format!("vers=4.2{transport}{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(reachable: &[&str], allow: &[&str]) -> NfsAccess {
        let parse = |networks: &[&str]| networks.iter().map(|network| network.parse().unwrap()).collect::<Vec<_>>();
        let settings = Settings { allow: parse(allow), ..Settings::default() };
        NfsAccess::new(&"s".parse().unwrap(), &settings, &parse(reachable), 2049)
    }

    #[test]
    fn the_address_is_one_that_admitted_clients_can_use() {
        let all = ["127.0.0.1/8", "10.0.0.5/24", "10.1.0.5/24", "fd00::5/64"];
        for (allow, source) in [
            (&[][..], "127.0.0.1:/s"),
            (&["10.1.0.77/32"], "10.1.0.5:/s"),
            (&["0.0.0.0/0"], "10.0.0.5:/s"),
            (&["192.168.0.0/16"], "10.0.0.5:/s"),
            (&["fd00::/8"], "[fd00::5]:/s"),
        ] {
            assert_eq!(access(&all, allow).mount.source, source);
        }
    }

    #[test]
    fn the_options_name_only_what_is_unusual() {
        let options = |ip: &str, port| NfsMount::new(&"s".parse().unwrap(), ip.parse().unwrap(), port).options;
        assert_eq!(options("10.0.0.5", 2049), "vers=4.2");
        assert_eq!(options("fd00::5", 2050), "vers=4.2,proto=tcp6,port=2050");
    }

    #[test]
    fn it_says_what_keeps_other_machines_out() {
        assert_eq!(access(&["10.0.0.5/24"], &[]).invitation.unwrap().allow.to_string(), "10.0.0.0/24");
        assert_eq!(access(&["127.0.0.1/8"], &[]).invitation, None);
        assert!(access(&["127.0.0.1/8"], &["10.0.0.0/8"]).is_unreachable);
        assert!(!access(&["127.0.0.1/8"], &[]).is_unreachable);
    }
}
