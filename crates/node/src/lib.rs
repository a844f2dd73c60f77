//! One node: it opens a data directory and its disks, keeps the shares open, and serves them.
//!
//! The engine's background work and all administration run on the first core. Connections go to every core.

mod catalogue;
mod check;
mod cluster;
mod directory;
mod disks;
mod error;
mod limits;
mod listen;
mod membership;
mod mounting;
mod nfs;
mod node;
mod share;
mod status;
mod storage;
mod supervisor;

pub use catalogue::Catalogue;
pub use check::{CheckReport, check};
pub use cluster::{ClusterAccess, ClusterOptions};
pub use directory::{DataDirectory, SOCKET_NAME, TOKEN_NAME};
pub use disks::DiskOption;
pub use error::Error;
pub use limits::{default_memory_bytes, parse_size};
pub use listen::{Port, Sockets, accept};
pub use mounting::{Invitation, NfsAccess, NfsMount};
pub use node::{Node, Options};
pub use share::{ShareChange, ShareInfo, ShareName};
pub use status::{DiskInfo, Service, Status};
pub use weft_disk::IoMode;
pub use weft_etcd::Options as EtcdOptions;
pub use weft_transport::{ClusterKey, PORT as PEER_PORT};
