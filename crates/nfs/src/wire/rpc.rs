//! The headers of ONC RPC version 2 (RFC 5531).

use bytes::Bytes;

use super::{Decoder, Malformed, Sink, Words, Xdr};

pub const VERSION: u32 = 2;
pub const AUTH_NONE: u32 = 0;
pub const AUTH_SYS: u32 = 1;
const AUTH_BYTES_MAX: usize = 400;
const MACHINE_NAME_BYTES_MAX: usize = 255;

/// The arguments of one remote procedure.
pub trait Procedure: Xdr {
    const PROGRAM: u32;
    const VERSION: u32;
    const NUMBER: u32;
    type Reply: Xdr;
}

structs! {
    /// What precedes a procedure's arguments.
    Call {
        xid: u32,
        direction: Direction,
        rpc_version: u32,
        program: u32,
        version: u32,
        procedure: u32,
        credentials: Credentials,
        verifier: Credentials,
    }
    /// What precedes a procedure's results.
    Reply { xid: u32, direction: Direction, outcome: Outcome }
    Accepted { verifier: Credentials, status: AcceptStatus }
    #[derive(Copy)]
    Versions { low: u32, high: u32 }
    /// The body of `AUTH_SYS`, after its stamp and machine name, which mean nothing to a server.
    #[derive(Default)]
    User { uid: u32, gid: u32, groups: Words }
}

unions! {
    #[derive(Copy)]
    Direction { Call = 0, Reply = 1 }
    Outcome { Accepted(accepted: Accepted) = 0, Denied(denial: Denial) = 1 }
    #[derive(Copy)]
    AcceptStatus {
        Success = 0,
        ProgramUnavailable = 1,
        ProgramMismatch(versions: Versions) = 2,
        ProcedureUnavailable = 3,
        GarbageArguments = 4,
        SystemError = 5,
    }
    #[derive(Copy)]
    Denial { RpcMismatch(versions: Versions) = 0, Authentication(status: AuthStatus) = 1 }
    #[derive(Copy)]
    AuthStatus {
        Ok = 0,
        BadCredentials = 1,
        RejectedCredentials = 2,
        BadVerifier = 3,
        RejectedVerifier = 4,
        TooWeak = 5,
        InvalidResponse = 6,
        Failed = 7,
        KerberosGeneric = 8,
        TimeExpired = 9,
        TicketFile = 10,
        Undecodable = 11,
        NetworkAddress = 12,
        GssCredentials = 13,
        GssContext = 14,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Credentials {
    None,
    System(User),
    /// Another flavour, or `AUTH_SYS` with a malformed body.
    Unusable {
        flavor: u32,
    },
}

impl Xdr for Credentials {
    #[inline]
    fn encode(&self, sink: &mut impl Sink) {
        const NO_STAMP_AND_NO_NAME: [u8; 8] = [0; 8];
        match self {
            Self::None => [AUTH_NONE, 0].iter().for_each(|word| word.encode(sink)),
            Self::Unusable { flavor } => [*flavor, 0].iter().for_each(|word| word.encode(sink)),
            Self::System(user) => {
                AUTH_SYS.encode(sink);
                ((NO_STAMP_AND_NO_NAME.len() + user.encoded_bytes()) as u32).encode(sink);
                NO_STAMP_AND_NO_NAME.encode(sink);
                user.encode(sink);
            }
        }
    }

    #[inline]
    fn decode(input: &mut Decoder) -> Result<Self, Malformed> {
        let flavor = input.read()?;
        let mut body = input.opaque(AUTH_BYTES_MAX)?;
        let mut user = || {
            let (_stamp, _machine) = (body.read::<u32>()?, body.opaque(MACHINE_NAME_BYTES_MAX)?);
            body.read()
        };
        Ok(match flavor {
            AUTH_NONE => Self::None,
            AUTH_SYS => user().map_or(Self::Unusable { flavor }, Self::System),
            _ => Self::Unusable { flavor },
        })
    }
}

impl Call {
    pub fn of<P: Procedure>(xid: u32, credentials: Credentials) -> Self {
        Self {
            xid,
            direction: Direction::Call,
            rpc_version: VERSION,
            program: P::PROGRAM,
            version: P::VERSION,
            procedure: P::NUMBER,
            credentials,
            verifier: Credentials::None,
        }
    }
}

impl Reply {
    #[inline]
    pub fn new(xid: u32, outcome: impl Into<Outcome>) -> Self {
        Self { xid, direction: Direction::Reply, outcome: outcome.into() }
    }
}

impl From<AcceptStatus> for Outcome {
    #[inline]
    fn from(status: AcceptStatus) -> Self {
        Self::Accepted(Accepted { verifier: Credentials::None, status })
    }
}

impl From<Denial> for Outcome {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

/// Why a reply holds no results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReplyError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the server did not run the call: {0:?}")]
    NotRun(AcceptStatus),
    #[error("the server denied the call: {0:?}")]
    Denied(Denial),
}

/// The transaction id that every call and reply starts with.
pub fn xid(record: &Bytes) -> Result<u32, Malformed> {
    Decoder::new(record).read()
}

pub fn is_reply(record: &Bytes) -> bool {
    matches!(Decoder::new(record).read::<(u32, Direction)>(), Ok((_, Direction::Reply)))
}

/// The results in a reply to `P`.
pub fn decode_reply<P: Procedure>(record: &Bytes) -> Result<P::Reply, ReplyError> {
    let mut input = Decoder::new(record);
    match input.read()? {
        Reply { direction: Direction::Call, .. } => Err(Malformed.into()),
        Reply { outcome: Outcome::Denied(denial), .. } => Err(ReplyError::Denied(denial)),
        Reply { outcome: Outcome::Accepted(Accepted { status, .. }), .. } => match status {
            AcceptStatus::Success => Ok(input.read()?),
            _ => Err(ReplyError::NotRun(status)),
        },
    }
}
