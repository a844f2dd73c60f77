//! The wire format of RFC 7143, for targets and initiators alike: headers, framing with digests, and text keys.

mod framing;
mod headers;
pub mod text;

pub use framing::{DIGEST_BYTES, Digests, Lengths, Malformed, padding};
pub use headers::*;
