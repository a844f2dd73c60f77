//! The arguments and results of operations on clients, sessions, opens and locks, and the callbacks.

use bytes::Bytes;

use super::super::rpc::User;
use super::super::{Array, Opaque};
use super::attribute::{Ace, Time};
use super::{Attributes, Bitmap, ChangeInfo, Handle, Name, NetAddress, Status, Verifier};

pub const EXCHANGE_SUPPORTS_REFERRALS: u32 = 1;
pub const EXCHANGE_WITHOUT_PNFS: u32 = 0x1_0000;
pub const EXCHANGE_UPDATES: u32 = 0x4000_0000;
pub const EXCHANGE_IS_CONFIRMED: u32 = 0x8000_0000;
/// All that a client of 4.1 may set, and what 4.2 adds.
pub const EXCHANGE_FLAGS: u32 = 0x4007_0103;
pub const EXCHANGE_FENCES: u32 = 4;

pub const SESSION_BACKCHANNEL: u32 = 2;
pub const SESSION_FLAGS: u32 = 7;
/// In a [`Binding`]. A client may also leave the choice to the server.
pub const FORE: u32 = 1;
pub const BACK: u32 = 2;

pub const SEQUENCE_CALLBACK_PATH_DOWN: u32 = 1;
pub const SEQUENCE_DELEGATION_REVOKED: u32 = 0x40;

pub const WANT_MASK: u32 = 0xff00;
pub const WANT_WRITE_DELEGATION: u32 = 0x200;
pub const WANT_NO_DELEGATION: u32 = 0x400;
pub const WANT_CANCEL: u32 = 0x500;
pub const OPEN_MUST_CONFIRM: u32 = 2;
pub const OPEN_POSIX_LOCKS: u32 = 4;

structs! {
    /// Weft fills the opaque part with the client's id and a serial.
    #[derive(Copy, Default)]
    Stateid { seqid: u32, client: u64, serial: u32 }
    #[derive(Copy)]
    SessionId { client: u64, serial: u64 }
    Owner { client: u64, name: Name }

    SetClientId { verifier: Verifier, name: Name, program: u32, callback: NetAddress, ident: u32 }
    ClientIdOk { client: u64, confirmation: Verifier }
    ExchangeId { verifier: Verifier, name: Name, flags: u32, protection: Protection, software: Option<Software> }
    Software { domain: Bytes, name: Bytes, date: Time }
    ExchangeIdOk {
        client: u64,
        sequence: u32,
        flags: u32,
        protection: Protection,
        server_minor: u64,
        server_major: Name,
        scope: Name,
        software: Option<Software>,
    }
    SecretParameters {
        operations: (Bitmap, Bitmap),
        hashes: Array<Bytes, 16>,
        ciphers: Array<Bytes, 16>,
        window: u32,
        handles: u32,
    }
    #[derive(Copy)]
    Channel {
        padding: u32,
        request_bytes_max: u32,
        reply_bytes_max: u32,
        cached_bytes_max: u32,
        operations_max: u32,
        slots: u32,
        rdma_reads: Option<u32>,
    }
    CallbackProgram { program: u32, security: Array<CallbackSecurity, 16> }
    SystemUser { stamp: u32, machine: Opaque<255>, user: User }
    CreateSession { client: u64, sequence: u32, flags: u32, fore: Channel, back: Channel, callback: CallbackProgram }
    #[derive(Copy)]
    CreateSessionOk { session: SessionId, sequence: u32, flags: u32, fore: Channel, back: Channel }
    Binding { session: SessionId, direction: u32, uses_rdma: bool }
    #[derive(Copy)]
    Sequence { session: SessionId, sequence: u32, slot: u32, highest_slot: u32, caches: bool }
    SequenceOk { session: SessionId, sequence: u32, slot: u32, highest_slot: u32, target_slot: u32, flags: u32 }

    Open { seqid: u32, access: u32, deny: u32, owner: Owner, create: Option<CreateHow>, claim: Claim }
    OpenOk { stateid: Stateid, directory: ChangeInfo, flags: u32, set: Bitmap, delegation: Delegation }
    ReadDelegation { stateid: Stateid, is_recalled: bool, permissions: Ace }
    ConfirmOpen { stateid: Stateid, seqid: u32 }
    Downgrade { stateid: Stateid, seqid: u32, access: u32, deny: u32 }
    Close { seqid: u32, stateid: Stateid }

    Lock { kind: LockKind, is_reclaim: bool, offset: u64, bytes: u64, locker: Locker }
    NewLocker { open_seqid: u32, open: Stateid, seqid: u32, owner: Owner }
    KnownLocker { stateid: Stateid, seqid: u32 }
    TestLock { kind: LockKind, offset: u64, bytes: u64, owner: Owner }
    Unlock { kind: LockKind, seqid: u32, stateid: Stateid, offset: u64, bytes: u64 }
    /// Follows [`Status::Denied`].
    Denied { offset: u64, bytes: u64, kind: LockKind, owner: Owner }

    /// The callbacks' program has the number that the client chooses.
    CallbackNull {}
    Callback { tag: Bytes, minor_version: u32, ident: u32, operations: Array<CallbackOperation, 2> }
    CallbackSequence { sequence: Sequence, referring_calls: Array<u32, 0> }
    Recall { stateid: Stateid, truncates: bool, file: Handle }
    /// As far as the first operation's status.
    CallbackReply { status: Result<(), Status>, tag: Bytes, operations: u32, first: (u32, Result<(), Status>) }
}

procedures! {
    0, 1;
    0: CallbackNull => (),
    1: Callback => CallbackReply,
}

unions! {
    Protection {
        None = 0,
        MachineCredentials(operations: (Bitmap, Bitmap)) = 1,
        Secret(parameters: SecretParameters) = 2,
    }
    CallbackSecurity { None = 0, System(user: SystemUser) = 1, Gss(handles: (u32, (Bytes, Bytes))) = 6 }
    CreateHow {
        Unchecked(attributes: Attributes) = 0,
        Guarded(attributes: Attributes) = 1,
        Exclusive(verifier: Verifier) = 2,
        ExclusiveWith(both: (Verifier, Attributes)) = 3,
    }
    Claim {
        Name(name: Bytes) = 0,
        Previous(delegation_kind: u32) = 1,
        DelegatedName(both: (Stateid, Bytes)) = 2,
        PreviouslyDelegatedName(name: Bytes) = 3,
        Handle = 4,
        DelegatedHandle(stateid: Stateid) = 5,
        PreviouslyDelegatedHandle = 6,
    }
    /// Without those for writing.
    Delegation { None = 0, Read(delegation: ReadDelegation) = 1, Refused(why: NoDelegation) = 3 }
    #[derive(Copy)]
    NoDelegation { NotWanted = 0, Contention(will_push: bool) = 1, NotForWriting = 4, Cancelled = 7 }
    #[derive(Copy)]
    LockKind { Read = 1, Write = 2, ReadWaiting = 3, WriteWaiting = 4 }
    Locker { Known(locker: KnownLocker) = 0, New(locker: NewLocker) = 1 }
    CallbackOperation { Recall(recall: Recall) = 4, Sequence(sequence: CallbackSequence) = 11 }
}

impl Stateid {
    pub const ANONYMOUS: Self = Self { seqid: 0, client: 0, serial: 0 };
    pub const BYPASS: Self = Self { seqid: u32::MAX, client: u64::MAX, serial: u32::MAX };
    /// From 4.1 on: the one that an earlier operation of the compound gave.
    pub const CURRENT: Self = Self { seqid: 1, ..Self::ANONYMOUS };
    pub const INVALID: Self = Self { seqid: u32::MAX, ..Self::ANONYMOUS };
}
