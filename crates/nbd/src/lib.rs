//! The NBD protocol: every volume is an export of its name.
//!
//! [`wire`] declares the messages. `handshake` finds the volume, `session` turns requests into calls of its attachment,
//! and [`Server`] runs both on a socket. What a request means is up to `weft_volume`.

mod farewell;
mod handshake;
mod limits;
mod long_read;
mod reply;
mod server;
mod session;
pub mod wire;

pub use server::Server;

/// The well-known port.
pub const PORT: u16 = 10809;
