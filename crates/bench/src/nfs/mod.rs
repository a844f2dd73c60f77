//! A pipelined NFS client for one thread, with no cache. It sends no call again whose outcome is unknown.
//!
//! Use it inside [`weft_runtime::block_on`]. Every method takes `&self`: join many calls to have them in flight together.
//! [`Client`] is what all versions share, and a [`Version`] makes the single calls.

mod connection;
mod error;
mod session;
mod target;
mod v3;
mod v41;

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
pub use weft_nfs::wire::Handle;
pub use weft_nfs::wire::nfs3::{Attributes, Stability, Status, Verifier};
use weft_nfs::wire::nfs4::WriteOk as Written;
use weft_nfs::wire::rpc::{Credentials, User};

pub use self::error::Error;
pub use self::target::Target;
pub use self::v3::V3;
pub use self::v41::V41;
pub use crate::target::BadTarget;

/// What Linux asks for in one call when a program lists with glibc's buffer.
const LISTING_BYTES: u32 = 32 << 10;
const REMOVALS_IN_FLIGHT: usize = 64;

/// The calls of one version of the protocol. A file is read and written by the handle that opened or created it.
#[expect(async_fn_in_trait, reason = "the client stays on one thread")]
pub trait Version {
    const NAME: &str;
    type Handle: Clone;
    type Entry;

    async fn size(&self, file: &Self::Handle) -> Result<u64, Error>;
    async fn space(&self, root: &Self::Handle) -> Result<Space, Error>;
    async fn lookup(&self, directory: &Self::Handle, name: Bytes) -> Result<Self::Handle, Error>;
    async fn open(&self, directory: &Self::Handle, name: Bytes, writes: bool) -> Result<Self::Handle, Error>;
    async fn create(&self, directory: &Self::Handle, name: Bytes, mode: u32) -> Result<Self::Handle, Error>;
    async fn close(&self, file: &Self::Handle) -> Result<(), Error>;
    async fn mkdir(&self, directory: &Self::Handle, name: Bytes, mode: u32) -> Result<Self::Handle, Error>;
    /// As much as one call gives, and whether the file ends there.
    async fn read(&self, file: &Self::Handle, offset: u64, count: u32) -> Result<(Bytes, bool), Error>;
    fn write_bytes_max(&self, file: &Self::Handle) -> u32;
    async fn write(
        &self,
        file: &Self::Handle,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<Written, Error>;
    async fn commit(&self, file: &Self::Handle) -> Result<Verifier, Error>;
    async fn remove(&self, directory: &Self::Handle, name: Bytes) -> Result<(), Error>;
    async fn rmdir(&self, directory: &Self::Handle, name: Bytes) -> Result<(), Error>;
    async fn rename(&self, from: &Self::Handle, old: Bytes, to: &Self::Handle, new: Bytes) -> Result<(), Error>;
    async fn list(&self, directory: &Self::Handle, cursor: &Cursor) -> Result<(Vec<Self::Entry>, Cursor), Error>;
    fn name(listed: &Self::Entry) -> &Bytes;
    async fn is_directory(&self, parent: &Self::Handle, listed: &Self::Entry) -> Result<bool, Error>;
    /// Spares the server from remembering this client until its lease is over.
    async fn unmount(&self);
}

pub struct Client<V: Version = V3> {
    pub version: V,
    root: V::Handle,
}

/// A directory listing under way.
#[derive(Default)]
pub struct Cursor {
    cookie: u64,
    verifier: Verifier,
    pub ended: bool,
}

pub struct Space {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

impl<V: Version> Client<V> {
    pub fn root(&self) -> V::Handle {
        self.root.clone()
    }

    pub async fn lookup(&self, directory: &V::Handle, name: impl AsRef<[u8]>) -> Result<V::Handle, Error> {
        self.version.lookup(directory, owned(name)).await
    }

    /// A file that exists. It must not be open already.
    pub async fn open(&self, directory: &V::Handle, name: impl AsRef<[u8]>, writes: bool) -> Result<V::Handle, Error> {
        self.version.open(directory, owned(name), writes).await
    }

    /// Leaves it open. Fails if the name exists.
    pub async fn create(&self, directory: &V::Handle, name: impl AsRef<[u8]>) -> Result<V::Handle, Error> {
        self.version.create(directory, owned(name), 0o644).await
    }

    pub async fn close(&self, file: &V::Handle) -> Result<(), Error> {
        self.version.close(file).await
    }

    pub async fn mkdir(&self, directory: &V::Handle, name: impl AsRef<[u8]>) -> Result<V::Handle, Error> {
        self.version.mkdir(directory, owned(name), 0o755).await
    }

    /// In as many calls as the server needs. Short only at the end of the file.
    pub async fn read(&self, file: &V::Handle, offset: u64, count: u32) -> Result<Bytes, Error> {
        let mut whole = Vec::new();
        loop {
            let (offset, left) = (offset + whole.len() as u64, count - whole.len() as u32);
            let (part, is_end) = self.version.read(file, offset, left).await?;
            if !is_end && part.len() < left as usize {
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
        file: &V::Handle,
        mut offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<Verifier, Error> {
        let mut verifier = None;
        loop {
            let count = self.version.write_bytes_max(file).min(data.len() as u32);
            let written = self.version.write(file, offset, data.slice(..count as usize), stability).await?;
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

    pub async fn commit(&self, file: &V::Handle) -> Result<Verifier, Error> {
        self.version.commit(file).await
    }

    pub async fn remove(&self, directory: &V::Handle, name: impl AsRef<[u8]>) -> Result<(), Error> {
        self.version.remove(directory, owned(name)).await
    }

    pub async fn rmdir(&self, directory: &V::Handle, name: impl AsRef<[u8]>) -> Result<(), Error> {
        self.version.rmdir(directory, owned(name)).await
    }

    pub async fn rename(
        &self,
        from: &V::Handle,
        old_name: impl AsRef<[u8]>,
        to: &V::Handle,
        new_name: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        self.version.rename(from, owned(old_name), to, owned(new_name)).await
    }

    /// The next entries of a directory, without `.` and `..`.
    pub async fn list_more(&self, directory: &V::Handle, cursor: &mut Cursor) -> Result<Vec<V::Entry>, Error> {
        let (mut entries, next) = self.version.list(directory, cursor).await?;
        if entries.is_empty() && !next.ended {
            return Err(Error::Protocol("its listing neither goes on nor ends"));
        }
        *cursor = next;
        entries.retain(|listed| !matches!(&V::name(listed)[..], b"." | b".."));
        Ok(entries)
    }

    pub async fn list(&self, directory: &V::Handle) -> Result<Vec<V::Entry>, Error> {
        let (mut entries, mut cursor) = (Vec::new(), Cursor::default());
        while !cursor.ended {
            entries.extend(self.list_more(directory, &mut cursor).await?);
        }
        Ok(entries)
    }

    /// Removes a directory and all that is in it.
    pub async fn remove_tree(&self, parent: &V::Handle, name: &[u8]) -> Result<(), Error> {
        let directory = self.lookup(parent, name).await?;
        let mut files = Vec::new();
        for listed in self.list(&directory).await? {
            match self.version.is_directory(&directory, &listed).await? {
                true => Box::pin(self.remove_tree(&directory, V::name(&listed))).await?,
                false => files.push(V::name(&listed).clone()),
            }
        }
        let removals = stream::iter(files).map(Ok);
        removals.try_for_each_concurrent(REMOVALS_IN_FLIGHT, |name| self.version.remove(&directory, name)).await?;
        self.rmdir(parent, name).await
    }
}

fn owned(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

fn own_user() -> Credentials {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    Credentials::System(User { uid, gid, ..User::default() })
}
