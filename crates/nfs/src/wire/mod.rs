//! The messages of every RPC program, each declared once for encoder and decoder, client and server.
//!
//! Decoding never panics, never allocates from a length that the peer sent, and gives names and payloads as slices of
//! the record. A client appends calls with [`Records::call`], writes the encoder out as a [`bytes::Buf`], cuts what
//! comes back into records with a [`Framer`], and reads each with [`rpc::decode_reply`].

#[macro_use]
mod declare;
pub mod forward;
mod framer;
pub mod mount;
pub mod nfs3;
pub mod nfs4;
pub mod nlm;
pub mod nsm;
pub mod portmap;
pub mod rpc;
mod xdr;

pub use framer::{Framer, MARKER_BYTES, Oversized, Records};
pub use weft_socket::{Frame, SendQueue as Encoder};
pub use xdr::{Array, Chunks, Decoder, Handle, List, Malformed, Opaque, Sink, Words, Xdr, encode_slice};
