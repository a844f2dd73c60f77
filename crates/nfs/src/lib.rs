//! NFSv3, MOUNT and the portmapper.
//!
//! [`wire`] declares the messages. `transport` moves them within bounded memory and knows no program. `nfs3`, `mount`
//! and `portmap` are the programs, and [`Server`] puts them on ports. `cluster` takes a call to the node where its
//! share is open. What a request means is up to `weft_fs`.

mod cluster;
mod limits;
mod mount;
mod nfs3;
mod nfs4;
mod nlm;
mod nsm;
mod portmap;
mod reach;
mod rpcbind;
mod server;
mod transport;
pub mod wire;

pub use limits::{Limits, RECORD_BYTES_MAX, TRANSFER_BYTES_MAX};
pub use rpcbind::{Registration, RegistrationError, Rpcbind};
pub use server::{Port, Server};
pub use wire::portmap::PORT as PORTMAP_PORT;

/// The well-known port of NFS, where MOUNT is served too.
pub const PORT: u16 = 2049;
