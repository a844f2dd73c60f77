//! A vhost-user-blk back end: a virtual machine's virtio disk, served from the guest's own memory.
//!
//! The front end, such as QEMU, sends control messages on a Unix socket. They share the guest's memory and start
//! queues, each of which then runs as one task on some core. A guest is not trusted, and a front end only
//! not to fill an eventfd at the moment when it is signalled.

mod block;
mod chain;
mod channel;
mod device;
mod error;
mod event;
mod inflight;
mod limits;
mod mapping;
mod memory;
mod prefetch;
mod queue;
mod recipe;
mod ring;
mod session;
pub mod wire;

pub use chain::Chain;
pub use limits::{CHAIN_DESCRIPTORS_MAX, QUEUES_MAX, REGIONS_MAX};
pub use memory::Memory;
pub use recipe::Recipe;
pub use ring::{Layout, Ring};
pub use session::Server;
