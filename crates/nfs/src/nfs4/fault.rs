//! Why an operation fails.

use weft_fs::Error;

use crate::wire::Malformed;
use crate::wire::nfs4::Status;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Status(Status),
    /// The operation has written what goes with it.
    Explained(Status),
    /// No node has the share open.
    Unavailable,
}

pub type Outcome<T = ()> = Result<T, Fault>;

pub fn require(holds: bool, otherwise: Status) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

impl Fault {
    pub fn status(self) -> Status {
        match self {
            Self::Status(status) | Self::Explained(status) => status,
            Self::Unavailable => Status::Delay,
        }
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Malformed> for Fault {
    fn from(_: Malformed) -> Self {
        Status::BadXdr.into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Status(match error {
            Error::Unavailable(_) => return Self::Unavailable,
            Error::NotPermitted => Status::Perm,
            Error::AccessDenied => Status::Access,
            Error::NotFound => Status::NoEnt,
            Error::Exists => Status::Exist,
            Error::NotDirectory => Status::NotDir,
            Error::IsDirectory => Status::IsDir,
            Error::NotEmpty => Status::NotEmpty,
            Error::Invalid => Status::Inval,
            Error::NameTooLong => Status::NameTooLong,
            Error::TooLarge => Status::FBig,
            Error::TooManyLinks => Status::MLink,
            Error::NoSpace => Status::NoSpc,
            Error::Quota => Status::DQuot,
            Error::Stale => Status::Stale,
            Error::Busy | Error::Changed | Error::Delegated => Status::Delay,
            Error::Reserved => Status::ShareDenied,
            Error::Grace => Status::Grace,
            Error::Expired => Status::Expired,
            Error::TooManyHolds => Status::Resource,
            Error::ReadOnly => Status::RoFs,
            Error::NoAttribute => Status::NoXattr,
            Error::AttributeTooLarge => Status::XattrTooBig,
            Error::PastEnd => Status::NxIo,
            Error::Io(_) => Status::Io,
        })
    }
}
