//! NFS version 3: admits each call to its share, runs it there, and answers with the attributes that go with it.

mod attributes;
mod convert;
mod data;
mod listing;
mod names;

use std::net::IpAddr;
use std::sync::Arc;

use weft_fs::{Caller, Error, NOBODY, Request, Share};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::limits::{LISTING_BYTES_MAX, TRANSFER_BYTES_MAX};
use crate::reach::{self, Reach};
use crate::transport::{Exchange, Unanswered};
use crate::wire::Handle;
use crate::wire::Xdr;
use crate::wire::nfs3::*;
use crate::wire::rpc::{Call, Credentials, Procedure};
pub use attributes::granted;
use convert::Aftermath;
pub use convert::{file_type, handle};
pub use data::read_directly;

/// The most that precedes a WRITE's payload, which the file system tells from others by its checksums.
const WRITE_HEAD_BYTES: usize = Handle::BYTES_MAX + 24;

pub struct Nfs3 {
    reach: Arc<Reach>,
}

/// An admitted call: the object that its first handle names, and who acts on it.
struct Target<'a> {
    exchange: &'a Exchange<'a>,
    share: Arc<Share>,
    handle: weft_fs::Handle,
    caller: Caller,
}

/// Why an operation failed.
enum Fault {
    Fs(Error),
    Protocol(Status),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Fs(error)
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        Self::Protocol(status)
    }
}

type Outcome<T> = Result<T, Fault>;

pub fn reply_bytes(exchange: &Exchange) -> usize {
    let mut arguments = exchange.arguments();
    let bytes = match exchange.call.procedure {
        Read::NUMBER => arguments.read().map(|Read { count, .. }| TRANSFER_BYTES_MAX.min(count as usize)),
        ReadDir::NUMBER => arguments.read().map(|ReadDir { count, .. }| LISTING_BYTES_MAX.min(count as usize)),
        ReadDirPlus::NUMBER => arguments.read().map(|ReadDirPlus { count, .. }| LISTING_BYTES_MAX.min(count as usize)),
        ReadLink::NUMBER => Ok(weft_fs::SYMLINK_BYTES_MAX),
        _ => Ok(0),
    };
    bytes.unwrap_or(0)
}

/// Whether an earlier attempt may have had an effect, whose result only the very same request finds.
pub fn is_change(call: &Call) -> bool {
    call.program == PROGRAM && matches!(call.procedure, SetAttr::NUMBER | Write::NUMBER..=Link::NUMBER)
}

/// It is stored, so it must stay the same from release to release.
pub fn hash_address(address: IpAddr) -> u64 {
    xxh3_64(&match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    })
}

/// The share that the call's first handle names.
pub fn share_of(exchange: &Exchange) -> Option<u64> {
    Some(weft_fs::Handle::decode(&exchange.arguments().read::<Handle>().ok()?)?.share)
}

/// Answers a call that has not reached its share.
pub fn refuse(exchange: &Exchange, status: Status) -> Result<(), Unanswered> {
    match exchange.call.procedure {
        GetAttr::NUMBER => exchange.reply(&Failure::<()>::from(status)),
        Rename::NUMBER => exchange.reply(&Failure::<RenameOk>::from(status)),
        Link::NUMBER => exchange.reply(&Failure::<LinkOk>::from(status)),
        SetAttr::NUMBER | Write::NUMBER..=RmDir::NUMBER | Commit::NUMBER => {
            exchange.reply(&Failure::<Wcc>::from(status))
        }
        _ => exchange.reply(&Failure::<Option<Attributes>>::from(status)),
    }
}

impl Nfs3 {
    pub fn new(reach: Arc<Reach>) -> Self {
        Self { reach }
    }

    /// The procedures that are boxed would make the future of every other larger, and take a flush or a scan anyway.
    pub async fn answer(&self, exchange: &Exchange<'_>) -> Result<(), Unanswered> {
        exchange.require_version(VERSION, crate::wire::nfs4::VERSION)?;
        match exchange.call.procedure {
            Null::NUMBER => exchange.reply(&()),
            GetAttr::NUMBER => self.run(exchange, attributes::get).await,
            Lookup::NUMBER => self.run(exchange, names::lookup).await,
            Access::NUMBER => self.run(exchange, attributes::access).await,
            ReadLink::NUMBER => self.run(exchange, data::read_link).await,
            Read::NUMBER => self.run(exchange, data::read).await,
            Write::NUMBER => self.run(exchange, data::write).await,
            Commit::NUMBER => self.run(exchange, data::commit).await,
            FsStat::NUMBER => self.run(exchange, attributes::usage).await,
            FsInfo::NUMBER => self.run(exchange, attributes::capabilities).await,
            PathConf::NUMBER => self.run(exchange, attributes::path_limits).await,
            ReadDir::NUMBER => Box::pin(self.run(exchange, listing::names)).await,
            ReadDirPlus::NUMBER => Box::pin(self.run(exchange, listing::names_and_attributes)).await,
            SetAttr::NUMBER => Box::pin(self.run(exchange, attributes::set)).await,
            Create::NUMBER => Box::pin(self.run(exchange, names::create)).await,
            MkDir::NUMBER => Box::pin(self.run(exchange, names::make_directory)).await,
            Symlink::NUMBER => Box::pin(self.run(exchange, names::make_symlink)).await,
            MkNod::NUMBER => Box::pin(self.run(exchange, names::make_node)).await,
            Remove::NUMBER => Box::pin(self.run(exchange, names::remove)).await,
            RmDir::NUMBER => Box::pin(self.run(exchange, names::remove_directory)).await,
            Rename::NUMBER => Box::pin(self.run(exchange, names::rename)).await,
            Link::NUMBER => Box::pin(self.run(exchange, names::link)).await,
            _ => Err(Unanswered::NO_PROCEDURE),
        }
    }

    /// Replies, unless the share is unavailable.
    async fn run<P: Procedure<Reply = Reply<T, A>>, T: Xdr, A: Aftermath>(
        &self,
        exchange: &Exchange<'_>,
        operation: impl AsyncFn(&Target, &P) -> Outcome<T>,
    ) -> Result<(), Unanswered> {
        let arguments: P = exchange.arguments().read()?;
        // The arguments of every procedure start with a handle.
        let (fault, target) = match self.admit(exchange, &exchange.arguments().read()?) {
            Ok(target) => match operation(&target, &arguments).await {
                Ok(results) => return exchange.reply(&P::Reply::Ok(results)),
                Err(fault) => (fault, Some(target)),
            },
            Err(fault) => (fault, None),
        };
        let status = match fault {
            Fault::Fs(Error::Unavailable(_)) => return Err(Unanswered::Unavailable),
            Fault::Fs(error) => {
                self.reach.log(&error, Some(exchange.link.peer));
                convert::status(error)
            }
            Fault::Protocol(status) => status,
        };
        let now = match &target {
            Some(target) => target.current().await.ok(),
            None => None,
        };
        exchange.reply(&Failure { status, attributes: A::of(now) })
    }

    fn admit<'a>(&self, exchange: &'a Exchange, handle: &Handle) -> Outcome<Target<'a>> {
        let handle = weft_fs::Handle::decode(handle).ok_or(Status::BadHandle)?;
        let share = self.reach.shares.by_handle(&handle)?;
        let mut caller = reach::caller(&exchange.call.credentials);
        share.admit(exchange.link.peer, &mut caller).map_err(|_| Status::Access)?;
        Ok(Target { exchange, share, handle, caller })
    }
}

impl Target<'_> {
    /// What a retry has in common with its original. The port is not part of it, since a new connection has another.
    /// It is stored, so the hash must stay the same from release to release.
    fn request(&self) -> Option<Request> {
        let (call, arguments) = (&self.exchange.call, self.exchange.arguments().rest());

        let uid = if let Credentials::System(user) = &call.credentials { user.uid } else { NOBODY };
        let seed = xxh3_64([call.xid, call.procedure, uid].map(u32::to_be_bytes).as_flattened());
        let bytes = if call.procedure == Write::NUMBER { WRITE_HEAD_BYTES } else { usize::MAX };
        let hash = xxh3_64_with_seed(&arguments[..bytes.min(arguments.len())], seed);
        Some(Request { client: hash_address(self.exchange.link.peer.ip()), hash })
    }

    /// The inode that a second handle names, which must be in the same file system.
    fn sibling(&self, handle: &Handle) -> Outcome<u64> {
        let handle = weft_fs::Handle::decode(handle).ok_or(Status::BadHandle)?;
        if handle.is_in_file_system_of(self.handle) { Ok(handle.inode) } else { Err(Status::XDev.into()) }
    }

    async fn current(&self) -> Outcome<Attributes> {
        Ok(self.attributes(&self.share.fs.getattr(self.handle.inode).await?))
    }
}
