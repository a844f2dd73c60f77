//! NFS versions 4.0 (RFC 7530), 4.1 (RFC 8881) and 4.2 (RFC 7862, with 8275 and 8276).
//!
//! A call is a [`CompoundHead`] and so many [`Operation`]s. A reply is a [`ReplyHead`] and, for each operation that
//! ran, its number and a `Result` of its `Ok` structure, if it has one, and a [`Status`].

pub mod attribute;
mod files;
mod state;

use bytes::Bytes;

use super::{Array, Opaque};
pub use attribute::{Attributes, Bitmap};
pub use files::*;
pub use state::*;

pub const PROGRAM: u32 = super::nfs3::PROGRAM;
pub const VERSION: u32 = 4;
pub const MINOR_VERSION_MAX: u32 = 2;
pub const COMPOUND: u32 = 1;
pub const ILLEGAL: u32 = 10044;

pub type Handle = Opaque<128>;
pub type Name = Opaque<1024>;
pub type Verifier = [u8; 8];

structs! {
    CompoundHead { tag: Bytes, minor_version: u32, operations: u32 }
    /// A status of `None` is success.
    ReplyHead { status: Result<(), Status>, tag: Bytes, operations: u32 }
    /// A whole call, for clients.
    Compound { tag: Bytes, minor_version: u32, operations: Array<Operation, { usize::MAX }> }
    Null {}
}

procedures! {
    PROGRAM, VERSION;
    0: Null => (),
    1: Compound => ReplyHead,
}

unions! {
    /// Those that Weft implements.
    Operation {
        Access(bits: u32) = 3,
        Close(close: Close) = 4,
        Commit(range: Commit) = 5,
        Create(create: Create) = 6,
        ReturnDelegation(stateid: Stateid) = 8,
        GetAttr(wanted: Bitmap) = 9,
        GetHandle = 10,
        Link(name: Bytes) = 11,
        Lock(lock: Lock) = 12,
        TestLock(test: TestLock) = 13,
        Unlock(unlock: Unlock) = 14,
        Lookup(name: Bytes) = 15,
        LookupParent = 16,
        VerifyDifferent(attributes: Attributes) = 17,
        Open(open: Open) = 18,
        ConfirmOpen(confirm: ConfirmOpen) = 20,
        Downgrade(downgrade: Downgrade) = 21,
        PutHandle(handle: Handle) = 22,
        PutPublicHandle = 23,
        PutRootHandle = 24,
        Read(read: Read) = 25,
        ReadDir(read: ReadDir) = 26,
        ReadLink = 27,
        Remove(name: Bytes) = 28,
        Rename(rename: Rename) = 29,
        Renew(client: u64) = 30,
        RestoreHandle = 31,
        SaveHandle = 32,
        Security(name: Bytes) = 33,
        SetAttr(set: SetAttr) = 34,
        SetClientId(set: SetClientId) = 35,
        ConfirmClientId(confirm: ClientIdOk) = 36,
        Verify(attributes: Attributes) = 37,
        Write(write: Write) = 38,
        ReleaseLockOwner(owner: Owner) = 39,
        ControlBackchannel(callback: CallbackProgram) = 40,
        BindConnection(binding: Binding) = 41,
        ExchangeId(exchange: ExchangeId) = 42,
        CreateSession(create: CreateSession) = 43,
        DestroySession(session: SessionId) = 44,
        FreeStateid(stateid: Stateid) = 45,
        SecurityWithoutName(of_parent: bool) = 52,
        Sequence(sequence: Sequence) = 53,
        TestStateids(stateids: Array<Stateid, 256>) = 55,
        DestroyClientId(client: u64) = 57,
        ReclaimComplete(of_one_file_system: bool) = 58,
        Allocate(range: FileRange) = 59,
        Copy(copy: CopyRange) = 60,
        Deallocate(range: FileRange) = 62,
        Seek(seek: Seek) = 69,
        GetXattr(name: Bytes) = 72,
        SetXattr(set: SetXattr) = 73,
        ListXattrs(list: ListXattrs) = 74,
        RemoveXattr(name: Bytes) = 75,
    }
    /// Without success, and those that Weft never gives.
    #[derive(Copy)]
    Status {
        Perm = 1, NoEnt = 2, Io = 5, NxIo = 6, Access = 13, Exist = 17, XDev = 18, NotDir = 20, IsDir = 21, Inval = 22,
        FBig = 27, NoSpc = 28, RoFs = 30, MLink = 31, NameTooLong = 63, NotEmpty = 66, DQuot = 69, Stale = 70,
        BadHandle = 10001, BadCookie = 10003, NotSupp = 10004, TooSmall = 10005, ServerFault = 10006, BadType = 10007,
        Delay = 10008, Same = 10009, Denied = 10010, Expired = 10011, Locked = 10012, Grace = 10013,
        ShareDenied = 10015, ClientIdInUse = 10017, Resource = 10018, Moved = 10019, NoFileHandle = 10020,
        MinorVersionMismatch = 10021, StaleClientId = 10022, StaleStateid = 10023, OldStateid = 10024,
        BadStateid = 10025, BadSeqid = 10026, NotSame = 10027, Symlink = 10029, RestoreFh = 10030, AttrNotSupp = 10032,
        NoGrace = 10033, ReclaimBad = 10034, ReclaimConflict = 10035, BadXdr = 10036, LocksHeld = 10037, OpenMode = 10038, BadOwner = 10039,
        BadChar = 10040, BadName = 10041, OpIllegal = 10044, CallbackPathDown = 10048, BadSession = 10052,
        BadSlot = 10053, CompleteAlready = 10054, ConnectionNotBound = 10055, SeqMisordered = 10063,
        SequencePos = 10064, RequestTooBig = 10065, ReplyTooBig = 10066, ReplyTooBigToCache = 10067,
        RetryUncachedReply = 10068, TooManyOps = 10070, OpNotInSession = 10071, ClientIdBusy = 10074,
        SeqFalseRetry = 10076, EncryptionUnsupported = 10079, NotOnlyOp = 10081, WrongType = 10083,
        DelegationRevoked = 10087, UnionNotSupp = 10090, NoXattr = 10095, XattrTooBig = 10096,
    }
}
