//! How a client reaches a volume through this node, and what keeps others out.

use std::net::SocketAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use weft_iscsi::{LUN, target_name};
use weft_volume::Description;

use super::Block;
use super::directory::{NBD_SOCKET, vhost_socket};
use crate::{Node, Service, reachable};

/// What a path must not have in a URI's query.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockAccess {
    /// Over TCP if the volume and the node permit that, and otherwise through the socket.
    pub nbd_uri: String,
    pub nbd_socket: PathBuf,
    /// `None` without an allow list, or with the port off.
    pub iscsi_url: Option<String>,
    pub vhost_socket: PathBuf,
    /// A network that the node is on, while the volume has no allow list.
    pub invitation: Option<IpNet>,
    /// What keeps out clients that the allow list admits. Each says what to do.
    pub obstacles: Vec<String>,
}

impl Node {
    /// With the prefixes of their networks. Floating ones come first, since they outlive the node.
    pub(crate) fn block_addresses(&self) -> Vec<IpNet> {
        let floating = self.floating.held().into_iter().filter(|&(_, holder)| holder == self.fabric().node());
        floating.map(|(address, _)| address).chain(reachable(&self.nfs.service)).collect()
    }
}

impl Block {
    /// Prefers one of `addresses` that is on a network which the volume admits.
    pub fn access(&self, volume: &Description, addresses: &[IpNet]) -> BlockAccess {
        let (Description { name, settings, .. }, listeners) = (volume, &self.listeners);
        let is_admitted = |own: &IpNet| settings.allows(own.addr()) || settings.allow.iter().any(|it| own.contains(it));
        let best = addresses.iter().min_by_key(|own| (!is_admitted(own), own.addr().is_loopback()));
        let outside = addresses.iter().find(|own| !own.addr().is_loopback());
        let is_listed = !settings.allow.is_empty();
        let portal = |service: &Service| Some(SocketAddr::new(best.filter(|_| is_listed)?.addr(), service.port?));

        let nbd_socket = self.directory.address(NBD_SOCKET);
        let nbd_uri = match portal(&listeners.nbd).filter(|_| settings.chap.is_none()) {
            Some(portal) => format!("nbd://{portal}/{name}"),
            None => {
                format!("nbd+unix:///{name}?socket={}", utf8_percent_encode(&nbd_socket.to_string_lossy(), ESCAPED))
            }
        };
        let mut obstacles = Vec::new();
        if is_listed {
            let off =
                |(protocol, service): (_, &Service)| Some(format!("{protocol} is off: {}", service.note.as_ref()?));
            obstacles
                .extend([("NBD over TCP", &listeners.nbd), ("iSCSI", &listeners.iscsi)].into_iter().filter_map(off));
            obstacles.extend(settings.chap.as_ref().map(|_| UNPROVEN.into()));
            obstacles.extend((outside.is_none() && !addresses.iter().any(is_admitted)).then(|| UNREACHABLE.into()));
        }
        BlockAccess {
            nbd_uri,
            nbd_socket,
            iscsi_url: portal(&listeners.iscsi).map(|portal| format!("iscsi://{portal}/{}/{LUN}", target_name(volume))),
            vhost_socket: self.directory.address(&vhost_socket(name)),
            invitation: outside.filter(|_| !is_listed).map(IpNet::trunc),
            obstacles,
        }
    }
}

const UNPROVEN: &str = "NBD cannot prove the CHAP secret, so it works only on its Unix socket (unless --no-chap)";
const UNREACHABLE: &str =
    "the node listens only on loopback, which the volume does not admit; restart it with --listen 0.0.0.0";
