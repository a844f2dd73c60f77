//! Sending a client to the owner of a distributed share's top-level directory (RFC 8881, section 11).
//!
//! Only a look-up from the share's top directory is referred, and only by withholding the handle. Whoever has a handle
//! is served by any node. The referral's path is `/SHARE@INODE`, which does not pass the top directory, so it is never
//! referred onwards, and holds whatever the directory is renamed to.

use std::net::IpAddr;

use bytes::Bytes;
use weft_fs::{Attributes, Error, Handle, INODE_NUMBER_END, Listed, ROOT};

use super::compound::Compound;
use super::fault::Outcome;
use crate::reach::steps;
use crate::wire::Array;
use crate::wire::nfs4::Status;
use crate::wire::nfs4::attribute::{Bitmap, FSID, MOUNTED_ON_FILEID, READ_ERROR};

/// No share has it in its name.
const SEPARATOR: char = '@';
/// What is told of a file system that is elsewhere.
const OF_ABSENT: Bitmap = Bitmap::of(&[FSID, READ_ERROR, MOUNTED_ON_FILEID]);

type Names = Array<Bytes, 2>;
/// `fs_locations4`: the file system's path here, and for each place its servers and the path there.
pub type Locations = (Names, Array<(Names, Names), 1>);

/// The current file is a top-level directory that was just looked up.
pub struct Crossing {
    name: Bytes,
    door: Option<IpAddr>,
}

pub fn fsid(handle: &Handle) -> (u64, u64) {
    (handle.share, handle.snapshot ^ handle.top)
}

impl Compound<'_> {
    pub async fn cross(&mut self, directory: Handle, name: &Bytes) {
        if let Ok(found) = self.handle() {
            self.crossing = Some(Box::new(Crossing { name: name.clone(), door: self.door(directory, found).await }));
        }
    }

    pub fn is_referred(&self) -> bool {
        self.crossing.as_ref().is_some_and(|crossing| crossing.door.is_some())
    }

    /// Clients go to the usual port, so one that came by another may be behind a relay.
    async fn door(&self, directory: Handle, found: Handle) -> Option<IpAddr> {
        let local = self.exchange.link.local;
        let is_junction = directory.top == ROOT && found.share != directory.share;
        let cluster = self.nfs.reach.cluster.get().filter(|_| is_junction && local.port() == crate::PORT)?;
        cluster.routes.door(found.share, local.ip()).await
    }

    /// A client asks for this in a second compound. If the owner has changed to this node since, it is sent here.
    pub fn locations(&self, handle: Handle) -> Outcome<Locations> {
        let share = self.nfs.reach.shares.known(handle.share).ok_or(Status::Stale)?.name;
        let crossing = self.crossing.as_ref().filter(|_| self.handle() == Ok(handle));
        let there = if handle.top == ROOT { share.clone() } else { format!("{share}{SEPARATOR}{}", handle.top) };
        let there = vec![Bytes::from(there)];
        let here = crossing.map_or_else(|| there.clone(), |crossing| vec![share.into(), crossing.name.clone()]);
        let server = crossing.and_then(|crossing| crossing.door).unwrap_or(self.exchange.link.local.ip());
        Ok((Array(here), Array(vec![(Array(vec![server.to_string().into()]), Array(there))])))
    }

    /// `None` unless the name is a referral's path.
    pub async fn find_referred(&self, name: &[u8]) -> Outcome<Option<(Handle, Attributes)>> {
        let Some((share, inode)) = str::from_utf8(name).ok().and_then(|name| name.split_once(SEPARATOR)) else {
            return Ok(None);
        };
        let top = self.known_share(share.as_bytes()).await?.root();
        let inode = inode.parse().ok().filter(|&inode| inode < INODE_NUMBER_END);
        let handle = inode.map(|inode| top.to(inode)).filter(|handle| handle.share != top.share);
        // Only a handle that could be read back is given out.
        let handle = handle.filter(|&handle| Handle::decode(&handle.encode()) == Some(handle)).ok_or(Status::NoEnt)?;
        // The path is no way round the right to search the top directory.
        self.ask(top, &steps::Lookup { name: Bytes::from_static(b".") }).await?;
        match self.ask(handle, &steps::GetAttr {}).await {
            Err(Error::Stale) => Err(Status::NoEnt.into()),
            found => Ok(Some((handle, found?))),
        }
    }

    /// Adds the attributes of a listed entry if a look-up would refer it. Linux would otherwise keep its handle, and
    /// drop the mount below it at the next look-up that gives none.
    pub async fn add_if_referred(&mut self, directory: Handle, entry: &Listed, wanted: Bitmap) -> bool {
        let handle = directory.to(entry.inode);
        if !wanted.has(READ_ERROR) || self.door(directory, handle).await.is_none() {
            return false;
        }
        let told = Bitmap(wanted.0 & OF_ABSENT.0);
        self.out.add(&told);
        let length_at = self.out.blank();
        for number in told.numbers() {
            match number {
                FSID => self.out.add(&fsid(&handle)),
                READ_ERROR => self.out.add(&Status::Moved),
                _ => self.out.add(&entry.inode),
            }
        }
        self.out.fill(length_at, &(self.out.after(length_at).len() as u32));
        true
    }
}
