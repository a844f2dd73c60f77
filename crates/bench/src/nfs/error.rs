//! Why a call failed, in a user's words.

use rustix::io::Errno;
use weft_nfs::wire::nfs3::{Failure, Status};
use weft_nfs::wire::rpc::ReplyError;
use weft_nfs::wire::{Malformed, mount};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the server answered: {}", in_words(*.0))]
    Status(Status),
    /// One that NFSv3 does not have.
    #[error("the server answered with the NFSv4 error {0}")]
    Status4(u32),
    /// Whether the calls in flight took effect is unknown.
    #[error("the connection failed: {0}")]
    Connection(String),
    #[error("the server refused the mount: {}", refusal_in_words(*.0))]
    Mount(mount::Status),
    #[error("no port is known for {0} ({1}): give the ports, as in nfs://HOST:2049/PATH?mountport=2049")]
    NoPort(&'static str, String),
    #[error(transparent)]
    Reply(#[from] ReplyError),
    #[error("the server broke the protocol: {0}")]
    Protocol(&'static str),
}

fn in_words(status: Status) -> String {
    let errno = match status {
        Status::Perm => Errno::PERM,
        Status::NoEnt => Errno::NOENT,
        Status::Io => Errno::IO,
        Status::Access => Errno::ACCESS,
        Status::Exist => Errno::EXIST,
        Status::NotDir => Errno::NOTDIR,
        Status::IsDir => Errno::ISDIR,
        Status::Inval => Errno::INVAL,
        Status::FBig => Errno::FBIG,
        Status::NoSpc => Errno::NOSPC,
        Status::RoFs => Errno::ROFS,
        Status::MLink => Errno::MLINK,
        Status::NameTooLong => Errno::NAMETOOLONG,
        Status::NotEmpty => Errno::NOTEMPTY,
        Status::DQuot => Errno::DQUOT,
        Status::Stale | Status::BadHandle => Errno::STALE,
        Status::NotSupp => Errno::OPNOTSUPP,
        Status::ServerFault => Errno::REMOTEIO,
        Status::Jukebox => Errno::AGAIN,
        _ => return format!("an error that no request here should cause ({status:?})"),
    };
    errno.to_string()
}

fn refusal_in_words(status: mount::Status) -> &'static str {
    match status {
        mount::Status::Perm | mount::Status::Access => "check that it admits this address and source port",
        mount::Status::Io | mount::Status::ServerFault => "it cannot serve that path now; see its log",
        _ => "it exports no such directory; check the path",
    }
}

impl<A> From<Failure<A>> for Error {
    fn from(failure: Failure<A>) -> Self {
        Self::Status(failure.status)
    }
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Self::Reply(malformed.into())
    }
}
