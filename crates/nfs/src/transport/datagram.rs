//! RPC over UDP, for programs whose calls are rare and small. A few run at a time.
//!
//! A reply leaves from the address that its call came to, since clients ignore any other. Broadcasts get none.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::libc::{in_pktinfo, in6_pktinfo};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, sockopt};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::{Exchange, Link, Programs};
use crate::limits::{AMPLIFICATION_MAX, DATAGRAMS_MAX, SMALL_BYTES};
use crate::wire::MARKER_BYTES;
use crate::wire::rpc::AcceptStatus;

struct Datagram {
    payload: Bytes,
    peer: SocketAddr,
    destination: Destination,
}

enum Destination {
    V4(in_pktinfo),
    V6(in6_pktinfo),
}

/// Ends only if the socket cannot be set up or read.
pub async fn serve_datagrams(socket: std::net::UdpSocket, programs: &impl Programs) -> io::Result<()> {
    let bound = socket.local_addr()?;
    match bound {
        SocketAddr::V4(_) => socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => socket::setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    let serve = async |datagram: Datagram| {
        if let Some(reply) = answer(&datagram, bound.port(), programs).await
            && let Err(error) = send(&socket, &datagram, &reply)
        {
            tracing::debug!("could not answer {} over UDP: {error}", datagram.peer);
        }
    };
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = running.next() => {}
            received = socket.async_io(Interest::READABLE, || receive(&socket)), if running.len() < DATAGRAMS_MAX => {
                running.extend(received?.map(&serve));
                tokio::task::yield_now().await;
            }
        }
    }
}

async fn answer(datagram: &Datagram, port: u16, programs: &impl Programs) -> Option<Bytes> {
    let local: IpAddr = match datagram.destination {
        Destination::V4(info) => Ipv4Addr::from_bits(u32::from_be(info.ipi_addr.s_addr)).into(),
        Destination::V6(info) => info.ipi6_addr.s6_addr.into(),
    };
    let link = Link::new(datagram.peer, SocketAddr::new(local, port));
    let exchange = Exchange::parse(&link, datagram.payload.clone()).ok()?;
    exchange.complete(programs).await.ok()?;
    if link.output.borrow().remaining() - MARKER_BYTES > AMPLIFICATION_MAX * datagram.payload.len() {
        link.output.take();
        exchange.send(AcceptStatus::SystemError, &());
    }
    let mut record = link.output.take();
    record.advance(MARKER_BYTES);
    Some(record.copy_to_bytes(record.remaining()))
}

/// `None` for a datagram that is too long to be a call.
fn receive(socket: &UdpSocket) -> io::Result<Option<Datagram>> {
    let (mut payload, mut control) = (vec![0; SMALL_BYTES], nix::cmsg_space!(in6_pktinfo));
    let mut parts = [IoSliceMut::new(&mut payload)];
    let message =
        socket::recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    let destination = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => Some(Destination::V4(info)),
        ControlMessageOwned::Ipv6PacketInfo(info) => Some(Destination::V6(info)),
        _ => None,
    });
    let peer = message.address.filter(|_| !message.flags.contains(MsgFlags::MSG_TRUNC)).and_then(|address| {
        address.as_sockaddr_in().map(|&v4| v4.into()).or(address.as_sockaddr_in6().map(|&v6| v6.into()))
    });
    let bytes = message.bytes;
    payload.truncate(bytes);
    Ok(peer.zip(destination).map(|(peer, destination)| Datagram { payload: payload.into(), peer, destination }))
}

/// The kernel refuses a broadcast address as the source. Routing chooses the interface.
fn send(socket: &UdpSocket, call: &Datagram, reply: &[u8]) -> nix::Result<usize> {
    let source = match call.destination {
        Destination::V4(info) => {
            ControlMessage::Ipv4PacketInfo(&in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: info.ipi_addr, ..info })
        }
        Destination::V6(info) => ControlMessage::Ipv6PacketInfo(&in6_pktinfo { ipi6_ifindex: 0, ..info }),
    };
    let peer = SockaddrStorage::from(call.peer);
    socket::sendmsg(socket.as_raw_fd(), &[IoSlice::new(reply)], &[source], MsgFlags::empty(), Some(&peer))
}
