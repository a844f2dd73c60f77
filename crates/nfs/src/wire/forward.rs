//! What precedes a client's call on its way from the node that received it, the front, to its share's owner.
//!
//! A small call follows in the message's head. A large one is the end of its body, after as many zeros as make that
//! whole sectors, so that a WRITE's payload is aligned as it is when it comes from a socket.
//!
//! The answer is the reply with its record marker, in head and body. An empty one means that the call must be sent again.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::{Decoder, Malformed, Sink, Xdr};

unions! {
    /// By version.
    Envelope { First(forwarded: Forwarded) = 1 }
}

structs! {
    Forwarded { client: SocketAddr, front: u64, share: u64, epoch: u64, generation: Generation, record_bytes: u32 }
    /// Of a front's attachment to a share. The counter starts anew with the front's process.
    #[derive(Copy, Default, PartialOrd, Ord)]
    Generation { session: u64, counter: u64 }
}

impl Xdr for SocketAddr {
    fn encode(&self, sink: &mut impl Sink) {
        match self.ip() {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets().encode(sink),
            IpAddr::V6(address) => address.octets().encode(sink),
        }
        u32::from(self.port()).encode(sink);
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let address = Ipv6Addr::from(input.read::<[u8; 16]>()?).to_canonical();
        Ok(Self::new(address, input.read::<u32>()?.try_into().map_err(|_| Malformed)?))
    }
}
