//! This machine's interfaces: which one an address belongs on, and putting it there. Every call may block.
//!
//! A floating address is known by its short lifetime, also one that an earlier process or another node has left.

use std::net::IpAddr;
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, AddressScope, CacheInfo,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{InterfaceFlags, if_indextoname};
use nix::sys::socket::LinkAddr;
use rustix::io::retry_on_intr;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::thread::{CapabilitySet, capabilities};

use super::address::is_reserved;
use super::limits::LIFETIME_SECONDS;
use super::records::Obstacle;

/// The kernel puts no more than this in one datagram.
const DATAGRAM_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Interfaces {
    /// The machine's own addresses.
    own: Vec<Assigned>,
    /// With whether each is running.
    links: Vec<(LinkAddr, bool)>,
    is_permitted: bool,
}

struct Assigned {
    address: IpNet,
    index: u32,
    is_global: bool,
    is_floating: bool,
    is_secondary: bool,
}

/// Where an address belongs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Site {
    pub link: LinkAddr,
    /// With the prefix that it has on the interface.
    pub address: IpNet,
}

pub struct Fit {
    pub site: Site,
    /// With the prefix of its network.
    pub address: IpNet,
    pub is_running: bool,
}

impl Interfaces {
    pub fn read() -> io::Result<Self> {
        let link = |it: nix::ifaddrs::InterfaceAddress| {
            Some((*it.address?.as_link_addr()?, it.flags.contains(InterfaceFlags::IFF_RUNNING)))
        };
        Ok(Self {
            own: assigned()?.into_iter().filter(|it| !it.is_floating).collect(),
            links: getifaddrs()?.filter_map(link).collect(),
            is_permitted: capabilities(None)?.effective.contains(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW),
        })
    }

    /// An interface fits if its network has the address, or if the address's network has the interface.
    pub fn fit(&self, wanted: IpNet) -> Result<Fit, Obstacle> {
        let ip = wanted.addr();
        if self.own.iter().any(|own| own.address.addr() == ip) {
            return Err(Obstacle::Own);
        }
        let near = self.own.iter().filter(|own| own.address.contains(&ip) || wanted.contains(&own.address.addr()));
        let linked = near.filter(|own| own.is_global).filter_map(|own| {
            let &(link, is_running) = self.links.iter().find(|(link, _)| link.ifindex() == own.index as usize)?;
            Some((own.address, link, is_running))
        });
        let best = linked.max_by_key(|&(own, _, is_running)| (own.contains(&ip), is_running, own.prefix_len()));
        let (own, link, is_running) = best.ok_or(Obstacle::NoInterface)?;
        if is_reserved(own, ip) {
            return Err(Obstacle::Reserved);
        } else if !self.is_permitted {
            return Err(Obstacle::NotPermitted);
        }
        let in_own_network = IpNet::new_assert(ip, own.prefix_len());
        // Neither form changes a route. The first makes it a secondary address, which no client on this machine gets
        // as its source. IPv6 has no such thing.
        let site = Site { link, address: if ip.is_ipv4() && own.contains(&ip) { in_own_network } else { ip.into() } };
        Ok(Fit { site, address: if wanted == ip.into() { in_own_network } else { wanted }, is_running })
    }
}

impl Site {
    /// Adds the address, or starts its lifetime anew. It is never preferred as a source, and is usable at once.
    pub fn renew(self) -> io::Result<()> {
        let (mut message, mut lifetimes) = (self.message(), CacheInfo::default());
        lifetimes.ifa_valid = LIFETIME_SECONDS;
        message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        if self.address.addr().is_ipv6() {
            message.attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        }
        ask(RouteNetlinkMessage::NewAddress(message), NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE).map(drop)
    }

    pub fn remove(self) -> io::Result<()> {
        ask(RouteNetlinkMessage::DelAddress(self.message()), NLM_F_ACK).map(drop)
    }

    /// Where the setting cannot be changed, as in some containers, the address must go all the same.
    fn remove_and_promote(self) -> io::Result<()> {
        let name = if_indextoname(self.link.ifindex() as u32)?;
        let setting = format!("/proc/sys/net/ipv4/conf/{}/promote_secondaries", name.to_string_lossy());
        let before = fs::read(&setting).and_then(|before| fs::write(&setting, "1").map(|()| before));
        let removed = self.remove();
        before.and_then(|before| fs::write(&setting, before)).and(removed)
    }

    fn message(self) -> AddressMessage {
        let (mut message, ip) = (AddressMessage::default(), self.address.addr());
        message.header.family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        message.header.prefix_len = self.address.prefix_len();
        message.header.index = self.link.ifindex() as u32;
        message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        message
    }
}

/// Removes those that are primary addresses. One becomes so if it is renewed or promoted while the machine's own is
/// away, as in a restart of the network. It is then the source of connections, and its end removes the own one too.
pub fn step_aside(sites: &[Site]) -> io::Result<()> {
    let is_primary = |it: &&Assigned| !it.is_secondary && it.address.prefix_len() < it.address.max_prefix_len();
    let site_of = |it: &Assigned| {
        sites
            .iter()
            .find(|site| it.is_floating && (site.address, site.link.ifindex()) == (it.address, it.index as usize))
    };
    // Each removal may promote the next.
    for _ in sites {
        let Some(site) = assigned()?.iter().filter(is_primary).find_map(site_of) else { break };
        site.remove_and_promote()?;
    }
    Ok(())
}

/// The floating addresses on this machine's interfaces, whichever node has put them there.
pub fn floating_here() -> Vec<IpAddr> {
    assigned().unwrap_or_default().iter().filter(|it| it.is_floating).map(|it| it.address.addr()).collect()
}

fn assigned() -> io::Result<Vec<Assigned>> {
    let describe = |message| {
        let RouteNetlinkMessage::NewAddress(AddressMessage { header, attributes, .. }) = message else { return None };
        let (mut ip, mut is_floating) = (None, false);
        for attribute in attributes {
            match attribute {
                // Where there are both, the second is the far end of a tunnel.
                AddressAttribute::Local(local) => ip = Some(local),
                AddressAttribute::Address(address) => ip = ip.or(Some(address)),
                AddressAttribute::CacheInfo(lifetimes) => is_floating = lifetimes.ifa_valid <= LIFETIME_SECONDS,
                _ => {}
            }
        }
        let (address, is_global) = (IpNet::new(ip?, header.prefix_len).ok()?, header.scope == AddressScope::Universe);
        let is_secondary = header.flags.contains(AddressHeaderFlags::Secondary);
        Some(Assigned { address, index: header.index, is_global, is_floating, is_secondary })
    };
    let listed = ask(RouteNetlinkMessage::GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
    Ok(listed.into_iter().filter_map(describe).collect())
}

/// `flags` must ask for an acknowledgement or a dump, since either has an end.
fn ask(request: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<RouteNetlinkMessage>> {
    let socket = net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let (mut request, mut buffer, mut answers) = (NetlinkMessage::from(request), vec![0; DATAGRAM_BYTES], Vec::new());
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let sent = &mut buffer[..request.buffer_len()];
    request.serialize(sent);
    net::send(&socket, sent, SendFlags::empty())?;
    loop {
        let (received, _) = retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..received];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(|error| io::Error::other(error.to_string()))?;
            rest = rest.get((message.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(answer) => answers.push(answer),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => return Ok(answers),
            }
        }
    }
}
