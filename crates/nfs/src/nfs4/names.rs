//! The operations that find, add, move and remove names.

use bytes::Bytes;
use tokio::time::Instant;
use weft_fs::{self as fs, Change, Error, Handle, Kind, NAME_BYTES_MAX, ROOT, Special};

use super::PSEUDO_ROOT;
use super::compound::Compound;
use super::fault::{Fault, Outcome, require};
use crate::reach::steps::{self, Made};
use crate::wire::Words;
use crate::wire::nfs4::{ChangeInfo, Create, CreateOk, Device, Node, Rename, Status};
use crate::wire::rpc::{AUTH_NONE, AUTH_SYS};

/// Any bytes will do, UTF-8 or not.
pub fn component(name: &Bytes) -> Outcome<Bytes> {
    require(!name.is_empty(), Status::Inval)?;
    require(name.len() <= NAME_BYTES_MAX, Status::NameTooLong)?;
    require(!matches!(&name[..], b"." | b".."), Status::BadName)?;
    require(!name.iter().any(|byte| matches!(byte, b'/' | 0)), Status::BadChar)?;
    Ok(name.clone())
}

pub fn change_info(Change { before, after }: &Change) -> ChangeInfo {
    let [old, new] = [before, after].map(|attributes| attributes.map_or(0, |attributes| attributes.change));
    ChangeInfo { is_atomic: before.is_some() && after.is_some(), before: old, after: new }
}

impl Compound<'_> {
    pub async fn not_a_directory(&self, object: Handle) -> Fault {
        match Box::pin(self.ask(object, &steps::GetAttr {})).await {
            Ok(attributes) if attributes.kind == Kind::Symlink => Status::Symlink.into(),
            _ => Status::NotDir.into(),
        }
    }

    async fn find(&self, directory: Handle, name: Bytes) -> Outcome<(Handle, fs::Attributes)> {
        if directory == PSEUDO_ROOT {
            return Box::pin(self.find_share(&name)).await;
        }
        match self.ask(directory, &steps::Lookup { name }).await {
            Ok(attributes) => Ok((directory.to(attributes.inode), attributes)),
            Err(Error::NotDirectory) => Err(self.not_a_directory(directory).await),
            Err(error) => Err(error.into()),
        }
    }

    async fn find_share(&self, name: &[u8]) -> Outcome<(Handle, fs::Attributes)> {
        if let Some(found) = self.find_referred(name).await? {
            return Ok(found);
        }
        let share = self.known_share(name).await?;
        // Linux follows a referral only if its path starts with the very name that was mounted.
        require(!share.settings.distributed || share.name.as_bytes() == name, Status::NoEnt)?;
        self.top_of(share.id).await
    }

    pub async fn known_share(&self, name: &[u8]) -> Outcome<fs::Known> {
        let reach = &self.nfs.reach;
        if reach.shares.id_of(name).is_none()
            && !reach.has_caught_up(Instant::now() + reach.limits.reopen_timeout).await
        {
            return Err(Fault::Unavailable);
        }
        Ok(reach.shares.id_of(name).and_then(|id| reach.shares.known(id)).ok_or(Status::NoEnt)?)
    }

    pub async fn top_of(&self, share: u64) -> Outcome<(Handle, fs::Attributes)> {
        let handle = self.nfs.reach.shares.known(share).ok_or(Status::NoEnt)?.root();
        Ok((handle, self.ask(handle, &steps::GetAttr {}).await?))
    }

    pub async fn lookup(&mut self, name: &Bytes) -> Outcome {
        let directory = self.handle()?;
        let (handle, attributes) = self.find(directory, component(name)?).await?;
        self.go_to(handle, Some(attributes));
        if directory.top == ROOT && handle.top != ROOT {
            Box::pin(self.cross(directory, name)).await;
        }
        Ok(())
    }

    pub async fn lookup_parent(&mut self) -> Outcome {
        let directory = self.shared(Status::NoEnt)?;
        let (handle, attributes) = self.find(directory, Bytes::from_static(b"..")).await?;
        if directory.inode == ROOT {
            self.go_to(PSEUDO_ROOT, None)
        } else {
            self.go_to(handle, Some(attributes))
        }
        Ok(())
    }

    pub async fn security(&mut self, name: &Bytes) -> Outcome {
        match self.find(self.handle()?, component(name)?).await {
            Err(fault) if fault == Status::Symlink.into() => Err(Status::NotDir.into()),
            found => found.and_then(|_| self.flavors()),
        }
    }

    pub async fn security_without_name(&mut self, of_parent: bool) -> Outcome {
        self.handle()?;
        if of_parent {
            self.lookup_parent().await?;
        }
        self.flavors()
    }

    fn flavors(&mut self) -> Outcome {
        self.current.take_if(|_| self.minor > 0);
        self.reply(&Words::from_slice(&[AUTH_SYS, AUTH_NONE]))
    }

    pub async fn create(&mut self, create: &Create) -> Outcome {
        let directory = self.shared(Status::RoFs)?;
        let device = |&Device { major, minor }| fs::Device { major, minor };
        let what = match &create.what {
            Node::Directory => Made::Directory,
            Node::Symlink(target) => Made::Symlink(target.clone()),
            Node::Block(number) => Made::Special(Special::Block(device(number))),
            Node::Character(number) => Made::Special(Special::Character(device(number))),
            Node::Socket => Made::Special(Special::Socket),
            Node::Fifo => Made::Special(Special::Fifo),
            Node::Regular | Node::AttributeDirectory | Node::NamedAttribute => return Err(Status::BadType.into()),
        };
        let make = steps::Make { name: component(&create.name)?, what, new: self.new_attributes(&create.attributes)? };
        let created = self.change(directory, &make, Bytes::new()).await?;
        self.go_to(directory.to(created.inode), created.attributes);
        self.reply(&CreateOk { directory: change_info(&created.directory), set: create.attributes.present })
    }

    /// The current file, and the inode of the saved one, which must be in the same file system.
    pub fn pair(&self) -> Outcome<(Handle, u64)> {
        let saved = self.saved.ok_or(Status::NoFileHandle)?.handle;
        let current = self.shared(Status::RoFs)?;
        require(saved.is_in_file_system_of(current), Status::XDev)?;
        Ok((current, saved.inode))
    }

    pub async fn link(&mut self, name: &Bytes) -> Outcome {
        let (directory, inode) = self.pair()?;
        let linked = self.change(directory, &steps::Link { inode, name: component(name)? }, Bytes::new()).await?;
        self.reply(&change_info(&linked.directory))
    }

    pub async fn remove(&mut self, name: &Bytes) -> Outcome {
        let directory = self.shared(Status::RoFs)?;
        let removed = self.change(directory, &steps::Remove { name: component(name)? }, Bytes::new()).await?;
        self.reply(&change_info(&removed))
    }

    pub async fn rename(&mut self, Rename { from, to }: &Rename) -> Outcome {
        let (target, directory) = self.pair()?;
        let rename = steps::Rename { directory, from: component(from)?, to: component(to)? };
        let (from, to) = self.change(target, &rename, Bytes::new()).await?;
        self.reply(&(change_info(&from), change_info(&to)))
    }
}
