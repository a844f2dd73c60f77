//! A pipelined NFSv3 client for one thread, with no cache and no retries.
//!
//! Use it inside [`weft_runtime::block_on`]. Every method takes `&self`: join many calls to have them in flight together.

mod connection;
mod target;

use std::cell::Cell;
use std::net::SocketAddr;

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use weft_nfs::TRANSFER_BYTES_MAX;
pub use weft_nfs::wire::Handle;
use weft_nfs::wire::nfs3::{self, CreateHow, EntryPlus, Failure, FileType, NewAttributes, Place};
pub use weft_nfs::wire::nfs3::{Attributes, Stability, Status, Verifier};
use weft_nfs::wire::rpc::{Credentials, Procedure, ReplyError, User};
use weft_nfs::wire::{Opaque, mount, portmap};

use self::connection::Connection;
pub use self::target::{BadTarget, Target};

/// What Linux asks for in one READDIRPLUS when a program lists with glibc's buffer.
const LISTING_BYTES: u32 = 32 << 10;
const REMOVALS_IN_FLIGHT: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the server answered: {}", in_words(*.0))]
    Status(Status),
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

pub struct Client {
    connections: Vec<Connection>,
    turn: Cell<usize>,
    root: Handle,
    /// Of one call.
    read_bytes_max: u32,
    write_bytes_max: u32,
}

/// A directory listing under way.
#[derive(Default)]
pub struct Cursor {
    cookie: u64,
    verifier: Verifier,
    pub ended: bool,
}

impl Client {
    /// Mounts as the user who runs this process.
    pub async fn mount(target: &Target, connection_count: usize) -> Result<Self, Error> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let credentials = Credentials::System(User { uid, gid, ..User::default() });

        // A server that is given by its port may have MOUNT there too, as Weft does, and the portmapper may be another's.
        let root = match find_root(target, target.mount_port.or(target.nfs_port), &credentials).await {
            Err(Error::Reply(ReplyError::NotRun(_))) if target.mount_port.is_none() => {
                find_root(target, None, &credentials).await
            }
            found => found,
        }?;
        let port = find_port(target, target.nfs_port, "NFS", nfs3::PROGRAM).await?;
        let (first, address) = open(target, port, &credentials).await?;
        let limits = first.call(nfs3::FsInfo { root }).await??;
        let [read_bytes_max, write_bytes_max] =
            [limits.reads, limits.writes].map(|limits| limits.bytes_max.clamp(1, TRANSFER_BYTES_MAX as u32));
        let mut connections = vec![first];
        while connections.len() < connection_count {
            connections.push(Connection::open(address, credentials.clone()).await?);
        }
        Ok(Self { connections, turn: Cell::new(0), root, read_bytes_max, write_bytes_max })
    }

    pub fn root(&self) -> Handle {
        self.root
    }

    /// Any procedure. Connections take turns, as with Linux's `nconnect`.
    pub fn call<P: Procedure>(&self, arguments: P) -> impl Future<Output = Result<P::Reply, Error>> {
        self.connections[self.turn.replace((self.turn.get() + 1) % self.connections.len())].call(arguments)
    }

    pub async fn getattr(&self, object: &Handle) -> Result<Attributes, Error> {
        Ok(self.call(nfs3::GetAttr { object: *object }).await??)
    }

    pub async fn fsstat(&self) -> Result<nfs3::FsStatOk, Error> {
        Ok(self.call(nfs3::FsStat { root: self.root }).await??)
    }

    pub async fn lookup(&self, directory: &Handle, name: impl AsRef<[u8]>) -> Result<Handle, Error> {
        Ok(self.call(nfs3::Lookup { place: place(directory, name) }).await??.object)
    }

    /// Fails if the name exists.
    pub async fn create(&self, directory: &Handle, name: impl AsRef<[u8]>) -> Result<Handle, Error> {
        let how = CreateHow::Guarded(with_mode(0o644));
        let created = self.call(nfs3::Create { place: place(directory, &name), how }).await??;
        self.handle_of(created.object, directory, name).await
    }

    pub async fn mkdir(&self, directory: &Handle, name: impl AsRef<[u8]>) -> Result<Handle, Error> {
        let created = self.call(nfs3::MkDir { place: place(directory, &name), attributes: with_mode(0o755) }).await??;
        self.handle_of(created.object, directory, name).await
    }

    /// A server may leave a handle out of a reply.
    async fn handle_of(&self, given: Option<Handle>, parent: &Handle, name: impl AsRef<[u8]>) -> Result<Handle, Error> {
        match given {
            Some(handle) => Ok(handle),
            None => self.lookup(parent, name).await,
        }
    }

    /// In as many calls as the server needs. Short only at the end of the file.
    pub async fn read(&self, file: &Handle, offset: u64, count: u32) -> Result<Bytes, Error> {
        let mut whole = Vec::new();
        loop {
            let (offset, left) = (offset + whole.len() as u64, count - whole.len() as u32);
            let mut read =
                self.call(nfs3::Read { file: *file, offset, count: left.min(self.read_bytes_max) }).await??;
            let part = read.data.pop().unwrap_or_default();
            if !read.eof && part.len() < left as usize {
                if part.is_empty() {
                    return Err(Error::Protocol("a read neither goes on nor ends"));
                }
                whole.extend_from_slice(&part);
            } else {
                return Ok(if whole.is_empty() { part } else { [&whole, &part[..]].concat().into() });
            }
        }
    }

    /// In as many calls as the server needs. Fails unless it says that all is at least as stable as was asked.
    pub async fn write(
        &self,
        file: &Handle,
        mut offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<Verifier, Error> {
        let mut verifier = None;
        loop {
            let count = self.write_bytes_max.min(data.len() as u32);
            let part = nfs3::Write { file: *file, offset, count, stability, data: data.slice(..count as usize) };
            let written = self.call(part).await??;
            if !(count.min(1)..=count).contains(&written.count) {
                return Err(Error::Protocol("it took none of a write, or more than all"));
            } else if (written.committed as u8) < stability as u8 {
                return Err(Error::Protocol("it answered a stable write before making it stable"));
            }
            // The first, so that a restart between two parts shows at the commit.
            let first = *verifier.get_or_insert(written.verifier);
            data.advance(written.count as usize);
            offset += u64::from(written.count);
            if data.is_empty() {
                return Ok(first);
            }
        }
    }

    pub async fn commit(&self, file: &Handle) -> Result<Verifier, Error> {
        Ok(self.call(nfs3::Commit { file: *file, offset: 0, count: 0 }).await??.verifier)
    }

    pub async fn remove(&self, directory: &Handle, name: impl AsRef<[u8]>) -> Result<(), Error> {
        self.call(nfs3::Remove { place: place(directory, name) }).await??;
        Ok(())
    }

    pub async fn rmdir(&self, directory: &Handle, name: impl AsRef<[u8]>) -> Result<(), Error> {
        self.call(nfs3::RmDir { place: place(directory, name) }).await??;
        Ok(())
    }

    pub async fn rename(
        &self,
        from: &Handle,
        old_name: impl AsRef<[u8]>,
        to: &Handle,
        new_name: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        self.call(nfs3::Rename { from: place(from, old_name), to: place(to, new_name) }).await??;
        Ok(())
    }

    /// The next entries of a directory, without `.` and `..`.
    pub async fn list_more(&self, directory: &Handle, cursor: &mut Cursor) -> Result<Vec<EntryPlus>, Error> {
        let (&Cursor { cookie, verifier, .. }, count) = (&*cursor, LISTING_BYTES);
        let arguments = nfs3::ReadDirPlus { directory: *directory, cookie, verifier, directory_count: count, count };
        let page = self.call(arguments).await??;
        let mut entries = page.entries.0;
        let cookie = match entries.last() {
            Some(last) => last.entry.cookie,
            None if page.eof => cookie,
            None => return Err(Error::Protocol("its listing neither goes on nor ends")),
        };
        *cursor = Cursor { cookie, verifier: page.verifier, ended: page.eof };
        entries.retain(|listed| !matches!(&*listed.entry.name, b"." | b".."));
        Ok(entries)
    }

    pub async fn list(&self, directory: &Handle) -> Result<Vec<EntryPlus>, Error> {
        let (mut entries, mut cursor) = (Vec::new(), Cursor::default());
        while !cursor.ended {
            entries.extend(self.list_more(directory, &mut cursor).await?);
        }
        Ok(entries)
    }

    /// Removes a directory and all that is in it.
    pub async fn remove_tree(&self, parent: &Handle, name: &[u8]) -> Result<(), Error> {
        let directory = self.lookup(parent, name).await?;
        let mut files = Vec::new();
        for EntryPlus { entry, attributes, .. } in self.list(&directory).await? {
            let attributes = match attributes {
                Some(attributes) => attributes,
                None => self.getattr(&self.lookup(&directory, &entry.name).await?).await?,
            };
            match attributes.file_type {
                FileType::Directory => Box::pin(self.remove_tree(&directory, &entry.name)).await?,
                _ => files.push(entry.name),
            }
        }
        let removals = stream::iter(files).map(Ok);
        removals.try_for_each_concurrent(REMOVALS_IN_FLIGHT, |name| self.remove(&directory, name)).await?;
        self.rmdir(parent, name).await
    }
}

fn place(directory: &Handle, name: impl AsRef<[u8]>) -> Place {
    Place { directory: *directory, name: Bytes::copy_from_slice(name.as_ref()) }
}

fn with_mode(mode: u32) -> NewAttributes {
    NewAttributes { mode: Some(mode), ..NewAttributes::default() }
}

/// Connects to the first of the host's addresses that answers.
async fn open(target: &Target, port: u16, credentials: &Credentials) -> Result<(Connection, SocketAddr), Error> {
    let unknown = |cause: String| Error::Connection(format!("cannot find the host {:?}: {cause}", target.host));
    let addresses = tokio::net::lookup_host((target.host.as_str(), port)).await;
    let mut failure = unknown("it has no address".to_owned());
    for address in addresses.map_err(|error| unknown(error.to_string()))? {
        match Connection::open(address, credentials.clone()).await {
            Ok(connection) => return Ok((connection, address)),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn find_root(target: &Target, given_port: Option<u16>, credentials: &Credentials) -> Result<Handle, Error> {
    let port = find_port(target, given_port, "MOUNT", mount::PROGRAM).await?;
    let (connection, _) = open(target, port, credentials).await?;
    let path = Opaque(target.path.clone().into());
    let root = connection.call(mount::Mount { path: path.clone() }).await?.map_err(Error::Mount)?.root;
    // The handle stays good. This only takes us off the list that `showmount` prints.
    connection.call(mount::Unmount { path }).await?;
    Ok(root)
}

async fn find_port(target: &Target, given: Option<u16>, name: &'static str, program: u32) -> Result<u16, Error> {
    if let Some(port) = given {
        return Ok(port);
    }
    let mapping = portmap::Mapping { program, version: nfs3::VERSION, protocol: portmap::TCP, port: 0 };
    let asked =
        async { open(target, portmap::PORT, &Credentials::None).await?.0.call(portmap::GetPort { mapping }).await };
    match asked.await.map(u16::try_from) {
        Ok(Ok(port @ 1..)) => Ok(port),
        Ok(_) => Err(Error::NoPort(name, "the portmapper does not list it".to_owned())),
        Err(error) => Err(Error::NoPort(name, format!("asking the portmapper, {error}"))),
    }
}
