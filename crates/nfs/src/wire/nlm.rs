//! The network lock manager, version 4 (X/Open XNFS, and RFC 1813, appendix II).
//!
//! The first five procedures also exist as messages, which have no results. A message is answered by a call back.

use super::{Decoder, Malformed, Opaque, Sink, Xdr};

pub const PROGRAM: u32 = 100_021;
pub const VERSION: u32 = 4;

/// `netobj`, and the names of hosts.
pub type Object = Opaque<1024>;

procedures! { PROGRAM, VERSION;
    0: Null => (),
    1: Test => TestAnswer,
    2: Lock => Answer,
    3: Cancel => Answer,
    4: Unlock => Answer,
    5: Granted => Answer,
    6: TestMessage => (),
    7: LockMessage => (),
    8: CancelMessage => (),
    9: UnlockMessage => (),
    10: GrantedMessage => (),
    11: TestResult => (),
    12: LockResult => (),
    13: CancelResult => (),
    14: UnlockResult => (),
    15: GrantedResult => (),
    20: Share => ShareAnswer,
    21: Unshare => ShareAnswer,
    22: UnmonitoredLock => Answer,
    23: FreeAll => (),
}

unions! {
    #[derive(Copy)]
    Status {
        Granted = 0, Denied = 1, NoLocks = 2, Blocked = 3, Grace = 4, Deadlock = 5, RoFs = 6, Stale = 7, FBig = 8,
        Failed = 9,
    }
    /// `fsh4_mode` and `fsh4_access`
    #[derive(Copy)]
    Uses { Neither = 0, Read = 1, Write = 2, Both = 3 }
}

structs! {
    /// `nlm4_lock`. With 0 bytes it has no end.
    Region { host: Object, file: Object, owner: Object, process: u32, offset: u64, bytes: u64 }
    Holder { is_exclusive: bool, process: u32, owner: Object, offset: u64, bytes: u64 }
    Answer { cookie: Object, status: Status }

    Null {}
    Test { cookie: Object, is_exclusive: bool, region: Region }
    /// `state` is the number that the host's status monitor changes at each boot.
    Lock { cookie: Object, blocks: bool, is_exclusive: bool, region: Region, is_reclaim: bool, state: u32 }
    Cancel { cookie: Object, blocks: bool, is_exclusive: bool, region: Region }
    Unlock { cookie: Object, region: Region }
    Granted { lock: Test }

    TestMessage { test: Test }
    LockMessage { lock: Lock }
    CancelMessage { cancel: Cancel }
    UnlockMessage { unlock: Unlock }
    GrantedMessage { lock: Test }
    TestResult { answer: TestAnswer }
    LockResult { answer: Answer }
    CancelResult { answer: Answer }
    UnlockResult { answer: Answer }
    GrantedResult { answer: Answer }

    /// `nlm4_share`
    Reservation { host: Object, file: Object, owner: Object, deny: Uses, access: Uses }
    Share { cookie: Object, reservation: Reservation, is_reclaim: bool }
    Unshare { share: Share }
    ShareAnswer { answer: Answer, sequence: u32 }
    UnmonitoredLock { lock: Lock }
    FreeAll { host: Object, state: u32 }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TestAnswer {
    pub answer: Answer,
    /// There exactly if the status is [`Status::Denied`].
    pub holder: Option<Holder>,
}

impl Xdr for TestAnswer {
    fn encode(&self, sink: &mut impl Sink) {
        self.answer.encode(sink);
        self.holder.iter().for_each(|holder| holder.encode(sink));
    }

    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let answer: Answer = input.read()?;
        Ok(Self { holder: (answer.status == Status::Denied).then(|| input.read()).transpose()?, answer })
    }
}
