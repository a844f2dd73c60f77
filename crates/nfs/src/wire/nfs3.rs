//! NFS version 3 (RFC 1813). A procedure's arguments are named after it, and its results add `Ok`.

use bytes::Bytes;

use super::{Chunks, Decoder, Handle, List, Malformed, Sink, Xdr};

pub const PROGRAM: u32 = 100_003;
pub const VERSION: u32 = 3;

pub const ACCESS_READ: u32 = 0x01;
pub const ACCESS_LOOKUP: u32 = 0x02;
pub const ACCESS_MODIFY: u32 = 0x04;
pub const ACCESS_EXTEND: u32 = 0x08;
pub const ACCESS_DELETE: u32 = 0x10;
pub const ACCESS_EXECUTE: u32 = 0x20;

pub const FSF_LINK: u32 = 0x01;
pub const FSF_SYMLINK: u32 = 0x02;
pub const FSF_HOMOGENEOUS: u32 = 0x08;
pub const FSF_CANSETTIME: u32 = 0x10;

pub type Verifier = [u8; 8];

/// A procedure's results `T`, or a status and the attributes `A` that go with a failure.
pub type Reply<T, A> = Result<T, Failure<A>>;

procedures! { PROGRAM, VERSION;
    0: Null => (),
    1: GetAttr => Reply<Attributes, ()>,
    2: SetAttr => Reply<Wcc, Wcc>,
    3: Lookup => Reply<LookupOk, Option<Attributes>>,
    4: Access => Reply<AccessOk, Option<Attributes>>,
    5: ReadLink => Reply<ReadLinkOk, Option<Attributes>>,
    6: Read => Reply<ReadOk, Option<Attributes>>,
    7: Write => Reply<WriteOk, Wcc>,
    8: Create => Reply<CreateOk, Wcc>,
    9: MkDir => Reply<CreateOk, Wcc>,
    10: Symlink => Reply<CreateOk, Wcc>,
    11: MkNod => Reply<CreateOk, Wcc>,
    12: Remove => Reply<Wcc, Wcc>,
    13: RmDir => Reply<Wcc, Wcc>,
    14: Rename => Reply<RenameOk, RenameOk>,
    15: Link => Reply<LinkOk, LinkOk>,
    16: ReadDir => Reply<ReadDirOk, Option<Attributes>>,
    17: ReadDirPlus => Reply<ReadDirPlusOk, Option<Attributes>>,
    18: FsStat => Reply<FsStatOk, Option<Attributes>>,
    19: FsInfo => Reply<FsInfoOk, Option<Attributes>>,
    20: PathConf => Reply<PathConfOk, Option<Attributes>>,
    21: Commit => Reply<CommitOk, Wcc>,
}

unions! {
    /// `nfsstat3`, without `NFS3_OK`.
    #[derive(Copy)]
    Status {
        Perm = 1, NoEnt = 2, Io = 5, NxIo = 6, Access = 13, Exist = 17, XDev = 18, NoDev = 19, NotDir = 20, IsDir = 21,
        Inval = 22, FBig = 27, NoSpc = 28, RoFs = 30, MLink = 31, NameTooLong = 63, NotEmpty = 66, DQuot = 69,
        Stale = 70, Remote = 71, BadHandle = 10001, NotSync = 10002, BadCookie = 10003, NotSupp = 10004,
        TooSmall = 10005, ServerFault = 10006, BadType = 10007, Jukebox = 10008,
    }
    #[derive(Copy)]
    FileType { Regular = 1, Directory = 2, Block = 3, Character = 4, Symlink = 5, Socket = 6, Fifo = 7 }
    #[derive(Copy, Default)]
    SetTime { #[default] Keep = 0, ServerTime = 1, ClientTime(time: Time) = 2 }
    #[derive(Copy)]
    Stability { Unstable = 0, DataSync = 1, FileSync = 2 }
    CreateHow {
        Unchecked(attributes: NewAttributes) = 0,
        Guarded(attributes: NewAttributes) = 1,
        Exclusive(verifier: Verifier) = 2,
    }
    /// `mknoddata3`
    Node {
        Regular = 1,
        Directory = 2,
        Block(device: DeviceNode) = 3,
        Character(device: DeviceNode) = 4,
        Symlink = 5,
        Socket(attributes: NewAttributes) = 6,
        Fifo(attributes: NewAttributes) = 7,
    }
}

structs! {
    #[derive(Copy, Default, PartialOrd, Ord)]
    Time { seconds: u32, nanos: u32 }
    #[derive(Copy, Default)]
    Device { major: u32, minor: u32 }
    /// `fattr3`
    #[derive(Copy)]
    Attributes {
        file_type: FileType,
        mode: u32,
        links: u32,
        uid: u32,
        gid: u32,
        size: u64,
        used: u64,
        device: Device,
        fsid: u64,
        fileid: u64,
        atime: Time,
        mtime: Time,
        ctime: Time,
    }
    #[derive(Copy)]
    WccAttributes { size: u64, mtime: Time, ctime: Time }
    /// Weak cache consistency: an object just before and just after a change.
    #[derive(Copy, Default)]
    Wcc { before: Option<WccAttributes>, after: Option<Attributes> }
    /// `sattr3`
    #[derive(Copy, Default)]
    NewAttributes {
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: SetTime,
        mtime: SetTime,
    }
    /// `diropargs3`
    Place { directory: Handle, name: Bytes }
    DeviceNode { attributes: NewAttributes, device: Device }

    Null {}
    GetAttr { object: Handle }
    SetAttr { object: Handle, attributes: NewAttributes, guard_ctime: Option<Time> }
    Lookup { place: Place }
    LookupOk { object: Handle, attributes: Option<Attributes>, directory: Option<Attributes> }
    Access { object: Handle, access: u32 }
    AccessOk { attributes: Option<Attributes>, access: u32 }
    ReadLink { link: Handle }
    ReadLinkOk { attributes: Option<Attributes>, target: Bytes }
    Read { file: Handle, offset: u64, count: u32 }
    ReadOk { attributes: Option<Attributes>, count: u32, eof: bool, data: Chunks }
    Write { file: Handle, offset: u64, count: u32, stability: Stability, data: Bytes }
    WriteOk { wcc: Wcc, count: u32, committed: Stability, verifier: Verifier }
    Commit { file: Handle, offset: u64, count: u32 }
    CommitOk { wcc: Wcc, verifier: Verifier }

    Create { place: Place, how: CreateHow }
    MkDir { place: Place, attributes: NewAttributes }
    Symlink { place: Place, attributes: NewAttributes, target: Bytes }
    MkNod { place: Place, node: Node }
    CreateOk { object: Option<Handle>, attributes: Option<Attributes>, directory: Wcc }
    Remove { place: Place }
    RmDir { place: Place }
    Rename { from: Place, to: Place }
    #[derive(Default)]
    RenameOk { from: Wcc, to: Wcc }
    Link { file: Handle, place: Place }
    #[derive(Default)]
    LinkOk { attributes: Option<Attributes>, directory: Wcc }

    ReadDir { directory: Handle, cookie: u64, verifier: Verifier, count: u32 }
    Entry { fileid: u64, name: Bytes, cookie: u64 }
    ReadDirOk { attributes: Option<Attributes>, verifier: Verifier, entries: List<Entry>, eof: bool }
    ReadDirPlus { directory: Handle, cookie: u64, verifier: Verifier, directory_count: u32, count: u32 }
    EntryPlus { entry: Entry, attributes: Option<Attributes>, object: Option<Handle> }
    ReadDirPlusOk { attributes: Option<Attributes>, verifier: Verifier, entries: List<EntryPlus>, eof: bool }

    FsStat { root: Handle }
    FsStatOk {
        attributes: Option<Attributes>,
        total_bytes: u64,
        free_bytes: u64,
        available_bytes: u64,
        total_files: u64,
        free_files: u64,
        available_files: u64,
        invariant_seconds: u32,
    }
    FsInfo { root: Handle }
    Transfers { bytes_max: u32, bytes_preferred: u32, bytes_multiple: u32 }
    FsInfoOk {
        attributes: Option<Attributes>,
        reads: Transfers,
        writes: Transfers,
        listing_bytes_preferred: u32,
        file_bytes_max: u64,
        time_delta: Time,
        properties: u32,
    }
    PathConf { object: Handle }
    PathConfOk {
        attributes: Option<Attributes>,
        links_max: u32,
        name_bytes_max: u32,
        no_truncation: bool,
        chown_restricted: bool,
        case_insensitive: bool,
        case_preserving: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server answered {status:?}")]
pub struct Failure<A> {
    pub status: Status,
    pub attributes: A,
}

impl<A: Default> From<Status> for Failure<A> {
    fn from(status: Status) -> Self {
        Self { status, attributes: A::default() }
    }
}

impl<A: Xdr> Xdr for Failure<A> {
    fn encode(&self, sink: &mut impl Sink) {
        self.status.encode(sink);
        self.attributes.encode(sink);
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self { status: input.read()?, attributes: input.read()? })
    }
}
