//! A portmapper that knows only this node's programs. Nothing can register with it, and it forwards no calls.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::SystemTime;

use crate::transport::{Exchange, Unanswered};
use crate::wire::portmap::*;
use crate::wire::rpc::Procedure;
use crate::wire::{List, Opaque, mount, nfs3, nfs4, nlm, nsm};

/// A list of every service at the longest address.
pub const REPLY_BYTES_MAX: usize = 2048;
/// `NC_TPI_CLTS` and `NC_TPI_COTS_ORD`.
const CONNECTIONLESS: u32 = 1;
const ORDERLY_CONNECTIONS: u32 = 3;

/// One version of a program on one transport.
#[derive(Clone, Copy)]
pub struct Service {
    program: u32,
    version: u32,
    protocol: u32,
    address: SocketAddr,
}

impl Service {
    /// All that is on the NFS port.
    pub fn of_node(nfs: SocketAddr) -> impl Iterator<Item = Self> {
        let others = [(mount::PROGRAM, mount::VERSION), (nlm::PROGRAM, nlm::VERSION), (nsm::PROGRAM, nsm::VERSION)];
        let others =
            others.into_iter().flat_map(|(program, version)| [(program, version, TCP), (program, version, UDP)]);
        Self::at(
            nfs,
            [nfs3::VERSION, nfs4::VERSION].map(|version| (nfs3::PROGRAM, version, TCP)).into_iter().chain(others),
        )
    }

    fn at(bound: SocketAddr, offers: impl Iterator<Item = (u32, u32, u32)>) -> impl Iterator<Item = Self> {
        let also_v4 = (bound.ip() == Ipv6Addr::UNSPECIFIED).then_some(IpAddr::V4(Ipv4Addr::UNSPECIFIED));
        offers.flat_map(move |(program, version, protocol)| {
            let addresses = also_v4.into_iter().chain([bound.ip().to_canonical()]);
            addresses.map(move |ip| Self { program, version, protocol, address: SocketAddr::new(ip, bound.port()) })
        })
    }

    pub fn binding(self) -> Binding {
        let (address, netid) = (universal_address(self.address), text(self.netid()));
        Binding { program: self.program, version: self.version, netid, address, owner: text("weft") }
    }

    fn mapping(self) -> Mapping {
        let port = self.address.port().into();
        Mapping { program: self.program, version: self.version, protocol: self.protocol, port }
    }

    fn endpoint(self) -> Endpoint {
        let (semantics, protocol) =
            if self.protocol == TCP { (ORDERLY_CONNECTIONS, "tcp") } else { (CONNECTIONLESS, "udp") };
        Endpoint {
            address: universal_address(self.address),
            netid: text(self.netid()),
            semantics,
            family: text(if self.address.is_ipv4() { "inet" } else { "inet6" }),
            protocol: text(protocol),
        }
    }

    fn netid(self) -> &'static str {
        match (self.protocol, self.address) {
            (TCP, SocketAddr::V4(_)) => "tcp",
            (TCP, SocketAddr::V6(_)) => "tcp6",
            (_, SocketAddr::V4(_)) => "udp",
            (_, SocketAddr::V6(_)) => "udp6",
        }
    }
}

fn text(text: &'static str) -> Text {
    Opaque(text.into())
}

pub fn answer(exchange: &Exchange, nfs: SocketAddr, reliable: bool) -> Result<(), Unanswered> {
    exchange.require_version(2, 4)?;
    let local = exchange.link.local;
    let own = [4, 3, 2].into_iter().flat_map(|version| [TCP, UDP].map(|protocol| (PROGRAM, version, protocol)));
    let all: Vec<_> = Service::at(SocketAddr::new(nfs.ip(), local.port()), own).chain(Service::of_node(nfs)).collect();
    // As the caller reaches them: in its address family, and at the address that it used.
    let reachable = |program| {
        let services = all.iter().filter(move |one| one.program == program && one.address.is_ipv4() == local.is_ipv4());
        services.map(|&one| Service { address: SocketAddr::new(local.ip(), one.address.port()), ..one })
    };
    // Any version of a program gives its port. The program then tells the caller which versions it has.
    let find = |program, protocol, version: Option<u32>| {
        reachable(program).find(|one| one.protocol == protocol && version.is_none_or(|version| version == one.version))
    };
    let address = |wanted: Binding, exact: bool| {
        let protocol = match &wanted.netid.0[..] {
            b"tcp" | b"tcp6" => TCP,
            b"udp" | b"udp6" => UDP,
            _ if reliable => TCP,
            _ => UDP,
        };
        let found = find(wanted.program, protocol, exact.then_some(wanted.version));
        found.map(|one| universal_address(one.address)).unwrap_or_default()
    };
    match (exchange.call.version, exchange.call.procedure) {
        (_, Null::NUMBER) => exchange.reply(&()),
        (_, Set::NUMBER | Unset::NUMBER) => exchange.reply(&false),
        (2, GetPort::NUMBER) => exchange.serve(|GetPort { mapping }| {
            find(mapping.program, mapping.protocol, None).map_or(0, |one| one.mapping().port)
        }),
        (2, DumpPorts::NUMBER) => exchange.serve(|DumpPorts {}| {
            let family = all.iter().filter(|one| one.address.is_ipv4() == local.is_ipv4());
            List(family.map(|one| one.mapping()).collect())
        }),
        (3.., GetAddress::NUMBER) => exchange.serve(|GetAddress { binding }| address(binding, false)),
        (3.., Dump::NUMBER) => exchange.serve(|Dump {}| List(all.iter().map(|one| one.binding()).collect())),
        (3.., GetTime::NUMBER) => {
            exchange.serve(|GetTime {}| SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as u32))
        }
        (4, GetVersionAddress::NUMBER) => exchange.serve(|GetVersionAddress { binding }| address(binding, true)),
        (4, GetAddressList::NUMBER) => exchange.serve(|GetAddressList { binding }| {
            let versions = reachable(binding.program).filter(|one| one.version == binding.version);
            List(versions.map(Service::endpoint).collect())
        }),
        _ => Err(Unanswered::NO_PROCEDURE),
    }
}
