//! NFS version 4.1, in the compounds that Linux sends. A handle knows its server, since a referral leads to another.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use bytes::Bytes;
use weft_nfs::TRANSFER_BYTES_MAX;
use weft_nfs::wire::nfs3::FileType;
use weft_nfs::wire::nfs4::attribute::*;
use weft_nfs::wire::nfs4::{self, Operation as Op, Stateid};
use weft_nfs::wire::{Array, Decoder, Malformed, Opaque, Xdr, portmap};

use super::session::{Results, STATUS_MOVED, Server};
use super::v3::FILE_ACCESS;
use super::{Client, Cursor, Error, LISTING_BYTES, Space, Stability, Target, Verifier, Version, Written, owned};

/// What Linux asks for after a write and at a close.
const CHANGED: Bitmap = Bitmap::of(&[CHANGE, SIZE, SPACE_USED, CTIME, MTIME]);
/// What it asks for otherwise,
const USUAL: Bitmap = Bitmap(
    CHANGED.0 | Bitmap::of(&[TYPE, FSID, FILEID, MODE, LINKS, OWNER, GROUP, DEVICE, ATIME, MOUNTED_ON_FILEID]).0,
);
/// and in a listing.
const LISTED: Bitmap = Bitmap(USUAL.0 | Bitmap::of(&[READ_ERROR, HANDLE]).0);
const OPEN_TO_READ: u32 = 1;
const OPEN_TO_READ_AND_WRITE: u32 = 3;
/// That one look-up may lead through. Linux follows two.
const REFERRALS_MAX: usize = 8;

type Names = Array<Bytes, 512>;
/// `fs_locations4`: the path here, and for each other place its servers and the path there.
type Locations = (Names, Array<(Names, Names), 64>);

pub struct V41 {
    /// By host and port.
    servers: RefCell<BTreeMap<(String, u16), Rc<Server>>>,
    /// The target's, which also holds where a referral names none.
    port: u16,
    connection_count: usize,
}

#[derive(Clone)]
pub struct Object {
    server: Rc<Server>,
    handle: nfs4::Handle,
    stateid: Stateid,
}

impl Object {
    /// Takes the result of a GETFH, whose slice would keep the whole batch of replies.
    fn new(server: &Rc<Server>, results: &mut Results) -> Result<Self, Malformed> {
        let handle = Opaque(owned(results.take::<nfs4::Handle>()?.0));
        Ok(Self { server: server.clone(), handle, stateid: Stateid::ANONYMOUS })
    }

    fn put(&self) -> Op {
        Op::PutHandle(self.handle.clone())
    }

    /// Gives the result of the one operation.
    async fn run<T: Xdr>(&self, operation: Op, caches: bool) -> Result<T, Error> {
        self.server.run(&[self.put(), operation], caches, second).await
    }

    /// The values of exactly these attributes.
    async fn attributes<T: Xdr>(&self, numbers: &[u32]) -> Result<T, Error> {
        exactly(numbers, &self.run(Op::GetAttr(Bitmap::of(numbers)), false).await?)
    }

    async fn open(&self, name: Bytes, access: u32, create: Option<nfs4::CreateHow>) -> Result<Self, Error> {
        let owner = nfs4::Owner { client: self.server.client, name: Opaque("open".into()) };
        let open = nfs4::Open { seqid: 0, access, deny: 0, owner, create, claim: nfs4::Claim::Name(name) };
        let operations = [self.put(), Op::Open(open), Op::GetHandle, Op::Access(FILE_ACCESS), Op::GetAttr(USUAL)];
        let read = |results: &mut Results| {
            let stateid = second::<nfs4::OpenOk>(results)?.stateid;
            Ok(Self { stateid, ..Self::new(&self.server, results)? })
        };
        self.server.run(&operations, true, read).await
    }
}

/// The result after that of a PUTFH.
fn second<T: Xdr>(results: &mut Results) -> Result<T, Malformed> {
    results.take::<()>()?;
    results.take()
}

fn exactly<T: Xdr>(numbers: &[u32], given: &Attributes) -> Result<T, Error> {
    if given.present != Bitmap::of(numbers) {
        return Err(Error::Protocol("it lacks an attribute that Linux uses"));
    }
    Ok(Decoder::new(&given.values).read()?)
}

fn with_mode(mode: u32) -> Attributes {
    Attributes { present: Bitmap::of(&[MODE]), values: owned(mode.to_be_bytes()) }
}

/// A referral names a host, or an address that may be followed by the two bytes of a port.
fn host_and_port(server: &Bytes, usual_port: u16) -> (String, u16) {
    let text = String::from_utf8_lossy(server);
    match portmap::socket_address(&Opaque(server.clone())).filter(|_| text.parse::<IpAddr>().is_err()) {
        Some(address) => (address.ip().to_string(), address.port()),
        None => (text.trim_matches(['[', ']']).to_owned(), usual_port),
    }
}

impl Client<V41> {
    /// Mounts as the user who runs this process, with so many connections to each server.
    pub async fn mount_v41(target: &Target, connection_count: usize) -> Result<Self, Error> {
        let port = target.nfs_port.unwrap_or(weft_nfs::PORT);
        let version = V41 { servers: RefCell::default(), port, connection_count };
        let path: Vec<_> = target.path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(owned).collect();
        match version.walk((target.host.clone(), port), &path, REFERRALS_MAX).await {
            Ok(root) => Ok(Self { version, root }),
            Err(error) => {
                version.unmount().await;
                Err(error)
            }
        }
    }
}

impl V41 {
    /// From a server's root.
    async fn walk(&self, place: (String, u16), path: &[Bytes], referrals_left: usize) -> Result<Object, Error> {
        let known = self.servers.borrow().get(&place).cloned();
        let server = match known {
            Some(server) => server,
            None => Server::connect(&place.0, place.1, self.connection_count).await?,
        };
        self.servers.borrow_mut().insert(place, server.clone());
        let read = |results: &mut Results| results.take().and_then(|()| Object::new(&server, results));
        let mut object = server.run(&[Op::PutRootHandle, Op::GetHandle], false, read).await?;
        for name in path {
            object = self.enter(&object, name.clone(), referrals_left).await?;
        }
        let (reads, writes): (u64, u64) = object.attributes(&[READ_MAX, WRITE_MAX]).await?;
        for (limit, bytes) in [(&object.server.read_bytes_max, reads), (&object.server.write_bytes_max, writes)] {
            limit.update(|limit| bytes.min(limit.into()).clamp(1, TRANSFER_BYTES_MAX as u64) as u32);
        }
        Ok(object)
    }

    async fn enter(&self, directory: &Object, name: Bytes, referrals_left: usize) -> Result<Object, Error> {
        let operations = [directory.put(), Op::Lookup(name.clone()), Op::GetHandle, Op::GetAttr(USUAL)];
        let read = |results: &mut Results| second(results).and_then(|()| Object::new(&directory.server, results));
        match directory.server.run(&operations, false, read).await {
            Err(Error::Status4(STATUS_MOVED)) => Box::pin(self.follow(directory, name, referrals_left)).await,
            found => found,
        }
    }

    /// To the first place that answers.
    async fn follow(&self, directory: &Object, name: Bytes, referrals_left: usize) -> Result<Object, Error> {
        let left = referrals_left.checked_sub(1).ok_or(Error::Protocol("its referrals go round in a circle"))?;
        let operations = [directory.put(), Op::Lookup(name), Op::GetAttr(Bitmap::of(&[LOCATIONS]))];
        let read = |results: &mut Results| second(results).and_then(|()| results.take());
        let (_, places): Locations = exactly(&[LOCATIONS], &directory.server.run(&operations, false, read).await?)?;
        let mut failure = Error::Protocol("a referral names no server");
        for (server, path) in places.0.iter().flat_map(|(servers, path)| servers.0.iter().map(move |one| (one, path))) {
            match self.walk(host_and_port(server, self.port), &path.0, left).await {
                Err(error @ Error::Connection(_)) => failure = error,
                outcome => return outcome,
            }
        }
        Err(failure)
    }
}

impl Version for V41 {
    const NAME: &str = "4.1";
    type Handle = Object;
    type Entry = nfs4::Entry;

    async fn size(&self, file: &Object) -> Result<u64, Error> {
        let Attributes { values, .. } = file.run(Op::GetAttr(USUAL), false).await?;
        // Every server has these three, and they come first.
        let (_type, (_change, size)): (u32, (u64, u64)) = Decoder::new(&values).read()?;
        Ok(size)
    }

    async fn space(&self, root: &Object) -> Result<Space, Error> {
        let (available_bytes, total_bytes) = root.attributes(&[SPACE_AVAILABLE, SPACE_TOTAL]).await?;
        Ok(Space { total_bytes, available_bytes })
    }

    async fn lookup(&self, directory: &Object, name: Bytes) -> Result<Object, Error> {
        self.enter(directory, name, REFERRALS_MAX).await
    }

    async fn open(&self, directory: &Object, name: Bytes, writes: bool) -> Result<Object, Error> {
        directory.open(name, if writes { OPEN_TO_READ_AND_WRITE } else { OPEN_TO_READ }, None).await
    }

    async fn create(&self, directory: &Object, name: Bytes, mode: u32) -> Result<Object, Error> {
        directory.open(name, OPEN_TO_READ_AND_WRITE, Some(nfs4::CreateHow::Guarded(with_mode(mode)))).await
    }

    async fn close(&self, file: &Object) -> Result<(), Error> {
        let close = Op::Close(nfs4::Close { seqid: 0, stateid: file.stateid });
        file.server.run(&[file.put(), Op::GetAttr(CHANGED), close], true, |_| Ok(())).await
    }

    /// The new directory may be on another server, which only a look-up tells.
    async fn mkdir(&self, directory: &Object, name: Bytes, mode: u32) -> Result<Object, Error> {
        let create = nfs4::Create { what: nfs4::Node::Directory, name: name.clone(), attributes: with_mode(mode) };
        directory.run::<()>(Op::Create(create), true).await?;
        self.lookup(directory, name).await
    }

    async fn read(&self, file: &Object, offset: u64, count: u32) -> Result<(Bytes, bool), Error> {
        let read = nfs4::Read { stateid: file.stateid, offset, count: count.min(file.server.read_bytes_max.get()) };
        let (is_end, data) = file.run(Op::Read(read), false).await?;
        Ok((data, is_end))
    }

    fn write_bytes_max(&self, file: &Object) -> u32 {
        file.server.write_bytes_max.get()
    }

    async fn write(&self, file: &Object, offset: u64, data: Bytes, stability: Stability) -> Result<Written, Error> {
        let write = Op::Write(nfs4::Write { stateid: file.stateid, offset, stability, data });
        file.server.run(&[file.put(), write, Op::GetAttr(CHANGED)], true, second).await
    }

    async fn commit(&self, file: &Object) -> Result<Verifier, Error> {
        file.run(Op::Commit(nfs4::Commit { offset: 0, count: 0 }), true).await
    }

    async fn remove(&self, directory: &Object, name: Bytes) -> Result<(), Error> {
        directory.run(Op::Remove(name), true).await
    }

    async fn rmdir(&self, directory: &Object, name: Bytes) -> Result<(), Error> {
        self.remove(directory, name).await
    }

    async fn rename(&self, from: &Object, old: Bytes, to: &Object, new: Bytes) -> Result<(), Error> {
        let operations = [from.put(), Op::SaveHandle, to.put(), Op::Rename(nfs4::Rename { from: old, to: new })];
        from.server.run(&operations, true, |_| Ok(())).await
    }

    async fn list(&self, directory: &Object, cursor: &Cursor) -> Result<(Vec<nfs4::Entry>, Cursor), Error> {
        let (&Cursor { cookie, verifier, .. }, count) = (cursor, LISTING_BYTES);
        let read = nfs4::ReadDir { cookie, verifier, directory_count: count, count, wanted: LISTED };
        let page: nfs4::ReadDirOk = directory.run(Op::ReadDir(read), false).await?;
        let cookie = page.entries.0.last().map_or(cookie, |last| last.cookie);
        Ok((page.entries.0, Cursor { cookie, verifier: page.verifier, ended: page.eof }))
    }

    fn name(listed: &nfs4::Entry) -> &Bytes {
        &listed.name
    }

    /// A referral has no type.
    async fn is_directory(&self, _: &Object, listed: &nfs4::Entry) -> Result<bool, Error> {
        let Attributes { present, values } = &listed.attributes;
        Ok(!present.has(TYPE) || Decoder::new(values).read() == Ok(FileType::Directory))
    }

    async fn unmount(&self) {
        for server in self.servers.take().into_values() {
            // What is left ends with the lease.
            let _ = server.leave().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_referral_may_name_a_port() {
        for (server, host, port) in [
            ("filer", "filer", 7),
            ("10.0.0.1", "10.0.0.1", 7),
            ("10.0.0.1.8.2", "10.0.0.1", 2050),
            ("[fd00::1]", "fd00::1", 7),
            ("fd00::1.8.1", "fd00::1", 2049),
        ] {
            assert_eq!(host_and_port(&server.into(), 7), (host.to_owned(), port));
        }
    }
}
