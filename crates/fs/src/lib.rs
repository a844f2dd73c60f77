//! What a file share means, once, for every file protocol: names, permissions, quotas and retry protection.
//!
//! An [`Fs`] keeps one file system in one shard, and each of its operations is one transaction there. It behaves as
//! Linux's NFS server does on ext4. A [`Share`] gives it a name and decides who may reach it.

mod acl;
mod affected;
mod attributes;
mod check;
mod data;
mod direct;
mod distributed;
mod entry;
mod error;
mod fold;
mod fs;
mod handle;
mod holds;
mod inode;
mod layout;
mod limits;
mod listing;
mod names;
mod permission;
mod remove;
mod retry;
mod routes;
mod setattr;
mod share;
mod sparse;
mod xattr;

pub use acl::{Ace, Who};
pub use affected::Affected;
pub use attributes::{Attributes, Change, Device, Kind, NewAttributes, NewTime, Time};
pub use data::{Read, Stability, Written};
pub use direct::{Directions, Inquiry};
pub use distributed::{Courier, Family, Load, member_of, members, top_of};
pub use error::Error;
pub use fs::{Fs, Usage};
pub use handle::Handle;
pub use holds::{
    Conflict, Holder, Holders, Identity, ListedLock, Lock, LockKind, Locker, News, Open, Range, Sharing, Tenure,
};
pub use limits::*;
pub use listing::{Listed, Listing, Page};
pub use names::{CreateMode, Created, Found, Special};
pub use permission::{Caller, NOBODY, Permissions};
pub use retry::{Request, RetryMemory};
pub use routes::Routes;
pub use share::{Known, RESERVED_PORT_END, Refusal, Settings, Share, Shares};
pub use xattr::XattrMode;

/// The inode number of every share's top directory.
pub const ROOT: u64 = 1;
