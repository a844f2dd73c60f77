//! The portmapper (version 2) and rpcbind (versions 3 and 4) of RFC 1833.

use std::net::SocketAddr;

use super::{List, Opaque};

pub const PROGRAM: u32 = 100_000;
pub const PORT: u16 = 111;
pub const TCP: u32 = 6;
pub const UDP: u32 = 17;

/// The protocol sets no limit. The longest in use are paths of Unix sockets.
pub type Text = Opaque<255>;

procedures! { PROGRAM, 2;
    0: Null => (),
    1: SetPort => bool,
    2: UnsetPort => bool,
    3: GetPort => u32,
    4: DumpPorts => List<Mapping>,
}

// Version 3 has those up to 6, under the same numbers.
procedures! { PROGRAM, 4;
    1: Set => bool,
    2: Unset => bool,
    3: GetAddress => Text,
    4: Dump => List<Binding>,
    6: GetTime => u32,
    9: GetVersionAddress => Text,
    11: GetAddressList => List<Endpoint>,
}

structs! {
    Mapping { program: u32, version: u32, protocol: u32, port: u32 }
    Null {}
    SetPort { mapping: Mapping }
    UnsetPort { mapping: Mapping }
    GetPort { mapping: Mapping }
    DumpPorts {}

    /// `rpcb`
    Binding { program: u32, version: u32, netid: Text, address: Text, owner: Text }
    /// `rpcb_entry`
    Endpoint { address: Text, netid: Text, semantics: u32, family: Text, protocol: Text }
    Set { binding: Binding }
    Unset { binding: Binding }
    GetAddress { binding: Binding }
    Dump {}
    GetTime {}
    GetVersionAddress { binding: Binding }
    GetAddressList { binding: Binding }
}

/// The IP address as text, followed by the two bytes of the port (RFC 5665, section 5.2.3).
pub fn universal_address(address: SocketAddr) -> Text {
    let [high, low] = address.port().to_be_bytes();
    Opaque(format!("{}.{high}.{low}", address.ip()).into())
}

/// The inverse of [`universal_address`].
pub fn socket_address(universal: &Text) -> Option<SocketAddr> {
    let (rest, low) = str::from_utf8(&universal.0).ok()?.rsplit_once('.')?;
    let (ip, high) = rest.rsplit_once('.')?;
    Some(SocketAddr::new(ip.parse().ok()?, u16::from_be_bytes([high.parse().ok()?, low.parse().ok()?])))
}
