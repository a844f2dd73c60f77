//! NFS version 3, with MOUNT and the portmapper.

use bytes::Bytes;
use weft_nfs::TRANSFER_BYTES_MAX;
use weft_nfs::wire::nfs3::{self, Attributes, CreateHow, EntryPlus, FileType, NewAttributes, Place};
use weft_nfs::wire::rpc::{Credentials, Procedure, ReplyError};
use weft_nfs::wire::{Handle, Opaque, mount, portmap};

use super::connection::Connections;
use super::{Client, Cursor, Error, LISTING_BYTES, Space, Stability, Target, Verifier, Version, Written, own_user};

/// Reading, changing, extending and running: what Linux asks about a file.
pub const FILE_ACCESS: u32 = 0x2d;

pub struct V3 {
    connections: Connections,
    /// Of one call.
    read_bytes_max: u32,
    write_bytes_max: u32,
}

impl Client<V3> {
    /// Mounts as the user who runs this process.
    pub async fn mount(target: &Target, connection_count: usize) -> Result<Self, Error> {
        // A server that is given by its port may have MOUNT there too, as Weft does, and the portmapper may be another's.
        let root = match find_root(target, target.mount_port.or(target.nfs_port)).await {
            Err(Error::Reply(ReplyError::NotRun(_))) if target.mount_port.is_none() => find_root(target, None).await,
            found => found,
        }?;
        let port = find_port(target, target.nfs_port, "NFS", nfs3::PROGRAM).await?;
        let connections = Connections::open(&target.host, port, &own_user(), connection_count).await?;
        let limits = connections.call(nfs3::FsInfo { root }).await??;
        let [read_bytes_max, write_bytes_max] =
            [limits.reads, limits.writes].map(|limits| limits.bytes_max.clamp(1, TRANSFER_BYTES_MAX as u32));
        Ok(Self { version: V3 { connections, read_bytes_max, write_bytes_max }, root })
    }

    /// Any procedure.
    pub fn call<P: Procedure>(&self, arguments: P) -> impl Future<Output = Result<P::Reply, Error>> {
        self.version.connections.call(arguments)
    }

    pub async fn getattr(&self, object: &Handle) -> Result<Attributes, Error> {
        self.version.getattr(object).await
    }
}

impl V3 {
    async fn getattr(&self, object: &Handle) -> Result<Attributes, Error> {
        Ok(self.connections.call(nfs3::GetAttr { object: *object }).await??)
    }

    /// A server may leave a handle out of a reply.
    async fn handle_of(&self, given: Option<Handle>, parent: &Handle, name: Bytes) -> Result<Handle, Error> {
        match given {
            Some(handle) => Ok(handle),
            None => self.lookup(parent, name).await,
        }
    }
}

impl Version for V3 {
    const NAME: &str = "3";
    type Handle = Handle;
    type Entry = EntryPlus;

    async fn size(&self, file: &Handle) -> Result<u64, Error> {
        Ok(self.getattr(file).await?.size)
    }

    async fn space(&self, root: &Handle) -> Result<Space, Error> {
        let usage = self.connections.call(nfs3::FsStat { root: *root }).await??;
        Ok(Space { total_bytes: usage.total_bytes, available_bytes: usage.available_bytes })
    }

    async fn lookup(&self, directory: &Handle, name: Bytes) -> Result<Handle, Error> {
        Ok(self.connections.call(nfs3::Lookup { place: place(directory, name) }).await??.object)
    }

    async fn open(&self, directory: &Handle, name: Bytes, _writes: bool) -> Result<Handle, Error> {
        let object = self.lookup(directory, name).await?;
        self.connections.call(nfs3::Access { object, access: FILE_ACCESS }).await??;
        Ok(object)
    }

    async fn create(&self, directory: &Handle, name: Bytes, mode: u32) -> Result<Handle, Error> {
        let create = nfs3::Create { place: place(directory, name.clone()), how: CreateHow::Guarded(with_mode(mode)) };
        self.handle_of(self.connections.call(create).await??.object, directory, name).await
    }

    async fn close(&self, _: &Handle) -> Result<(), Error> {
        Ok(())
    }

    async fn mkdir(&self, directory: &Handle, name: Bytes, mode: u32) -> Result<Handle, Error> {
        let make = nfs3::MkDir { place: place(directory, name.clone()), attributes: with_mode(mode) };
        self.handle_of(self.connections.call(make).await??.object, directory, name).await
    }

    async fn read(&self, file: &Handle, offset: u64, count: u32) -> Result<(Bytes, bool), Error> {
        let read = nfs3::Read { file: *file, offset, count: count.min(self.read_bytes_max) };
        let mut read = self.connections.call(read).await??;
        Ok((read.data.pop().unwrap_or_default(), read.eof))
    }

    fn write_bytes_max(&self, _: &Handle) -> u32 {
        self.write_bytes_max
    }

    async fn write(&self, file: &Handle, offset: u64, data: Bytes, stability: Stability) -> Result<Written, Error> {
        let write = nfs3::Write { file: *file, offset, count: data.len() as u32, stability, data };
        let nfs3::WriteOk { count, committed, verifier, .. } = self.connections.call(write).await??;
        Ok(Written { count, committed, verifier })
    }

    async fn commit(&self, file: &Handle) -> Result<Verifier, Error> {
        Ok(self.connections.call(nfs3::Commit { file: *file, offset: 0, count: 0 }).await??.verifier)
    }

    async fn remove(&self, directory: &Handle, name: Bytes) -> Result<(), Error> {
        self.connections.call(nfs3::Remove { place: place(directory, name) }).await??;
        Ok(())
    }

    async fn rmdir(&self, directory: &Handle, name: Bytes) -> Result<(), Error> {
        self.connections.call(nfs3::RmDir { place: place(directory, name) }).await??;
        Ok(())
    }

    async fn rename(&self, from: &Handle, old_name: Bytes, to: &Handle, new_name: Bytes) -> Result<(), Error> {
        self.connections.call(nfs3::Rename { from: place(from, old_name), to: place(to, new_name) }).await??;
        Ok(())
    }

    async fn list(&self, directory: &Handle, cursor: &Cursor) -> Result<(Vec<EntryPlus>, Cursor), Error> {
        let (&Cursor { cookie, verifier, .. }, count) = (cursor, LISTING_BYTES);
        let arguments = nfs3::ReadDirPlus { directory: *directory, cookie, verifier, directory_count: count, count };
        let page = self.connections.call(arguments).await??;
        let cookie = page.entries.0.last().map_or(cookie, |last| last.entry.cookie);
        Ok((page.entries.0, Cursor { cookie, verifier: page.verifier, ended: page.eof }))
    }

    fn name(listed: &EntryPlus) -> &Bytes {
        &listed.entry.name
    }

    async fn is_directory(&self, parent: &Handle, listed: &EntryPlus) -> Result<bool, Error> {
        let attributes = match listed.attributes {
            Some(attributes) => attributes,
            None => self.getattr(&self.lookup(parent, listed.entry.name.clone()).await?).await?,
        };
        Ok(attributes.file_type == FileType::Directory)
    }

    async fn unmount(&self) {}
}

fn place(directory: &Handle, name: Bytes) -> Place {
    Place { directory: *directory, name }
}

fn with_mode(mode: u32) -> NewAttributes {
    NewAttributes { mode: Some(mode), ..NewAttributes::default() }
}

async fn find_root(target: &Target, given_port: Option<u16>) -> Result<Handle, Error> {
    let port = find_port(target, given_port, "MOUNT", mount::PROGRAM).await?;
    let connection = Connections::open(&target.host, port, &own_user(), 1).await?;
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
    let asked = async {
        Connections::open(&target.host, portmap::PORT, &Credentials::None, 1)
            .await?
            .call(portmap::GetPort { mapping })
            .await
    };
    match asked.await.map(u16::try_from) {
        Ok(Ok(port @ 1..)) => Ok(port),
        Ok(_) => Err(Error::NoPort(name, "the portmapper does not list it".to_owned())),
        Err(error) => Err(Error::NoPort(name, format!("asking the portmapper, {error}"))),
    }
}
