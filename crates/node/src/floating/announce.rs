//! The packets that tell a network, and the last holder's clients, that an address has moved.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;

use nix::libc::ARPHRD_ETHER;
use nix::sys::socket::{MsgFlags, sendto};
use socket2::{Domain, Protocol, Socket, Type};

use super::connections::Connection;
use super::interfaces::Site;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// Any other shows that a router has passed the packet on, and it is ignored.
const NEIGHBOUR_HOP_LIMIT: u32 = 255;

type Mac = [u8; 6];

/// Its socket receives nothing. It is kept because closing one waits for the kernel's next grace period.
pub struct Announcer(Socket);

impl Announcer {
    pub fn open() -> io::Result<Self> {
        Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None).map(Self)
    }

    /// Has the neighbours that know the address send to this machine. Only Ethernet has such neighbours.
    pub fn announce(&self, Site { link, address }: Site) -> io::Result<()> {
        let Some(mac) = link.addr().filter(|_| link.hatype() == ARPHRD_ETHER) else { return Ok(()) };
        match address.addr() {
            IpAddr::V4(ip) => sendto(self.0.as_raw_fd(), &gratuitous_arp(mac, ip), &link, MsgFlags::empty())?,
            IpAddr::V6(ip) => {
                let socket = raw_socket(ip.into(), Protocol::ICMPV6)?;
                socket.set_multicast_hops_v6(NEIGHBOUR_HOP_LIMIT)?;
                socket.set_multicast_loop_v6(false)?;
                let all = SocketAddrV6::new(ALL_NODES, 0, 0, link.ifindex() as u32);
                socket.send_to(&advertisement(mac, ip), &all.into())?
            }
        };
        Ok(())
    }
}

/// A client that waits for a reply sends nothing, so it would not learn that its connection is gone. An acknowledgement
/// that is out of order makes it send one with the right numbers, which this machine's kernel answers with a reset.
/// A connection that works is not harmed.
pub fn tickle(address: IpAddr, connections: &[Connection]) -> io::Result<()> {
    let socket = raw_socket(address, Protocol::TCP)?;
    for &Connection { client, port } in connections {
        let segment = acknowledgement(SocketAddr::new(address, port), client);
        // One client without a route must not keep the others waiting.
        let _ = socket.send_to(&segment, &SocketAddr::new(client.ip(), 0).into());
    }
    Ok(())
}

fn raw_socket(source: IpAddr, protocol: Protocol) -> io::Result<Socket> {
    let source = SocketAddr::new(source, 0);
    let socket = Socket::new(Domain::for_address(source), Type::RAW.nonblocking(), Some(protocol))?;
    socket.bind(&source.into()).map(|()| socket)
}

/// A broadcast frame that asks for the sender's own address (RFC 5227, section 2.3).
fn gratuitous_arp(mac: Mac, ip: Ipv4Addr) -> Vec<u8> {
    let (ether_type, request_for_ipv4_on_ethernet) = ([0x08, 0x06], [0, 1, 0x08, 0x00, 6, 4, 0, 1]);
    let ip = ip.octets();
    [&[0xff; 6][..], &mac, &ether_type, &request_for_ipv4_on_ethernet, &mac, &ip, &[0; 6], &ip].concat()
}

/// An unsolicited neighbour advertisement (RFC 4861, section 7.2.6). The kernel fills in the checksum.
fn advertisement(mac: Mac, ip: Ipv6Addr) -> Vec<u8> {
    let (head, overrides, target_link_address) = ([136, 0, 0, 0], [0x20, 0, 0, 0], [2, 1]);
    [&head[..], &overrides, &ip.octets(), &target_link_address, &mac].concat()
}

/// A TCP header with only the ACK flag, and both numbers 0.
fn acknowledgement(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    let (ports, length_flags_window) = ([from, to].map(|end| end.port().to_be_bytes()), [5 << 4, 0x10, 0xff, 0xff]);
    let mut header = [ports.as_flattened(), &[0; 8], &length_flags_window, &[0; 4]].concat();
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    // The pseudo-headers of both families have the same sum: the addresses, the protocol and the length.
    let covered = [&octets(from)[..], &octets(to), &[0, 6, 0, header.len() as u8], &header].concat();
    let add = |sum: u16, word: &[u8; 2]| {
        let (sum, has_carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(has_carry)
    };
    let checksum = !covered.as_chunks().0.iter().fold(0, add);
    header[16..18].copy_from_slice(&checksum.to_be_bytes());
    header
}
