//! An iSCSI target for block volumes (RFC 7143), with the commands of a thin SCSI disk (SPC-4 and SBC-3).
//!
//! Each volume is a target with one logical unit, and each node a portal group. A session has one connection, and
//! error recovery level 0: after any fault of the transport the initiator logs in again.

mod chap;
mod discovery;
mod keys;
mod limits;
mod link;
mod login;
mod management;
mod memory;
mod names;
mod scsi;
mod server;
mod session;
mod tasks;
mod transfer;
pub mod wire;

pub use keys::Parameters;
pub use limits::{PINGS_MAX, SEGMENT_BYTES_MAX, TRANSFER_BYTES_MAX, WINDOW};
pub use names::{LUN, Portal, Portals, target_name};
pub use scsi::{Operation, Sense};
pub use server::Server;
