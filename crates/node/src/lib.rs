//! One node: it opens a data directory and its disks, keeps the shares open, and serves them.
//!
//! The engine's background work and all administration run on the first core. Connections go to every core.

mod addressed;
mod affected;
mod calls;
mod catalogue;
mod check;
mod cluster;
mod directory;
mod disk_changes;
mod disk_option;
mod disks;
mod distributed;
mod error;
mod findings;
mod floating;
mod inventory;
mod limits;
mod listen;
mod locks;
mod membership;
mod migrate;
mod mounting;
mod nfs;
mod node;
mod pool_requests;
mod recover;
mod share;
mod share_requests;
mod status;
mod storage;
mod supervisor;

pub use catalogue::Catalogue;
pub use check::{CheckReport, check};
pub use cluster::{ClusterAccess, ClusterOptions};
pub use directory::{DataDirectory, SOCKET_NAME, TOKEN_NAME};
pub use disk_option::{DiskOption, NewDisk};
pub use distributed::{DirectoryInfo, Distribution, PartInfo};
pub use error::Error;
pub use floating::{AddressInfo, FloatingAddress};
pub use inventory::{DiskCondition, DiskInfo, NodeInfo, NodeState, word};
pub use limits::{default_memory_bytes, parse_size};
pub use listen::{Port, Sockets, accept};
pub use locks::{LockClient, LockInfo, Locks};
pub use migrate::migrate;
pub use mounting::{Invitation, NfsAccess, NfsMount, reachable};
pub use node::{Node, Options};
pub use pool_requests::{Drain, Part};
pub use recover::{Recovery, RecoveryOptions, recover};
pub use share::{ShareChange, ShareInfo, ShareName};
pub use status::{Service, Status};
pub use weft_disk::IoMode;
pub use weft_etcd::Options as EtcdOptions;
pub use weft_transport::{ClusterKey, PORT as PEER_PORT};
