//! The arguments and results of operations on names, attributes and data.

use bytes::Bytes;

use super::super::{Array, Chunks, List};
use super::{Attributes, Bitmap, Stateid, Verifier};
pub use crate::wire::nfs3::{Device, Stability};

/// The access bits of RFC 8276. The lower ones are those of version 3.
pub const ACCESS_XATTR_READ: u32 = 0x40;
pub const ACCESS_XATTR_WRITE: u32 = 0x80;
pub const ACCESS_XATTR_LIST: u32 = 0x100;

structs! {
    AccessOk { supported: u32, granted: u32 }
    SetAttr { stateid: Stateid, attributes: Attributes }
    #[derive(Copy, Default)]
    ChangeInfo { is_atomic: bool, before: u64, after: u64 }

    Create { what: Node, name: Bytes, attributes: Attributes }
    CreateOk { directory: ChangeInfo, set: Bitmap }
    Rename { from: Bytes, to: Bytes }
    ReadDir { cookie: u64, verifier: Verifier, directory_count: u32, count: u32, wanted: Bitmap }
    Entry { cookie: u64, name: Bytes, attributes: Attributes }
    ReadDirOk { verifier: Verifier, entries: List<Entry>, eof: bool }

    Read { stateid: Stateid, offset: u64, count: u32 }
    ReadOk { eof: bool, data: Chunks }
    Write { stateid: Stateid, offset: u64, stability: Stability, data: Bytes }
    WriteOk { count: u32, committed: Stability, verifier: Verifier }
    Commit { offset: u64, count: u32 }
    FileRange { stateid: Stateid, offset: u64, bytes: u64 }
    Seek { stateid: Stateid, offset: u64, content: u32 }
    SeekOk { eof: bool, offset: u64 }
    CopyRange {
        source: Stateid,
        target: Stateid,
        from: u64,
        to: u64,
        bytes: u64,
        is_consecutive: bool,
        is_synchronous: bool,
        servers: Array<Server, 16>,
    }
    CopyOk {
        callback: Option<Stateid>,
        bytes: u64,
        committed: Stability,
        verifier: Verifier,
        is_consecutive: bool,
        is_synchronous: bool,
    }
    NetAddress { netid: Bytes, address: Bytes }

    SetXattr { option: u32, name: Bytes, value: Bytes }
    ListXattrs { cookie: u64, count: u32 }
    ListXattrsOk { cookie: u64, names: Array<Bytes, { usize::MAX }>, eof: bool }
}

unions! {
    Node {
        Regular = 1,
        Directory = 2,
        Block(device: Device) = 3,
        Character(device: Device) = 4,
        Symlink(target: Bytes) = 5,
        Socket = 6,
        Fifo = 7,
        AttributeDirectory = 8,
        NamedAttribute = 9,
    }
    Server { Name(name: Bytes) = 1, Url(url: Bytes) = 2, Address(address: NetAddress) = 3 }
}
