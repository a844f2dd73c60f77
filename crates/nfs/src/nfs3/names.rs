//! The procedures that find, add, move and remove names.

use weft_fs::{self as fs, CreateMode, Created, Special};

use super::convert::{handle, new_attributes};
use super::{Outcome, Target};
use crate::wire::nfs3::*;

pub async fn lookup(target: &Target<'_>, call: &Lookup) -> Outcome<LookupOk> {
    let found = target.share.fs.lookup(&target.caller, target.handle.inode, &call.place.name).await?;
    Ok(LookupOk {
        object: handle(target.handle.to(found.attributes.inode)),
        attributes: Some(target.attributes(&found.attributes)),
        directory: Some(target.attributes(&found.directory)),
    })
}

pub async fn create(target: &Target<'_>, Create { place, how }: &Create) -> Outcome<CreateOk> {
    let (mode, new) = match how {
        CreateHow::Unchecked(new) => (CreateMode::Unchecked, new_attributes(new)?),
        CreateHow::Guarded(new) => (CreateMode::Guarded, new_attributes(new)?),
        CreateHow::Exclusive(verifier) => (CreateMode::Exclusive(*verifier), fs::NewAttributes::default()),
    };
    let Target { share, caller, handle, .. } = target;
    Ok(created(target, share.fs.create(caller, target.request(), handle.inode, &place.name, mode, &new).await?))
}

pub async fn make_directory(target: &Target<'_>, call: &MkDir) -> Outcome<CreateOk> {
    let (Target { share, caller, handle, .. }, new) = (target, new_attributes(&call.attributes)?);
    Ok(created(target, share.fs.mkdir(caller, target.request(), handle.inode, &call.place.name, &new).await?))
}

pub async fn make_symlink(target: &Target<'_>, call: &Symlink) -> Outcome<CreateOk> {
    let (Target { share, caller, handle, .. }, new) = (target, new_attributes(&call.attributes)?);
    Ok(created(
        target,
        share.fs.symlink(caller, target.request(), handle.inode, &call.place.name, &call.target, &new).await?,
    ))
}

pub async fn make_node(target: &Target<'_>, MkNod { place, node }: &MkNod) -> Outcome<CreateOk> {
    let device = |node: &DeviceNode| fs::Device { major: node.device.major, minor: node.device.minor };
    let (special, new) = match node {
        Node::Block(node) => (Special::Block(device(node)), &node.attributes),
        Node::Character(node) => (Special::Character(device(node)), &node.attributes),
        Node::Socket(new) => (Special::Socket, new),
        Node::Fifo(new) => (Special::Fifo, new),
        Node::Regular | Node::Directory | Node::Symlink => return Err(Status::BadType.into()),
    };
    let (Target { share, caller, handle, .. }, new) = (target, new_attributes(new)?);
    Ok(created(target, share.fs.mknod(caller, target.request(), handle.inode, &place.name, special, &new).await?))
}

pub async fn link(target: &Target<'_>, Link { place, .. }: &Link) -> Outcome<LinkOk> {
    let (Target { share, caller, handle, .. }, directory) = (target, target.sibling(&place.directory)?);
    let linked = created(target, share.fs.link(caller, target.request(), handle.inode, directory, &place.name).await?);
    Ok(LinkOk { attributes: linked.attributes, directory: linked.directory })
}

pub async fn remove(target: &Target<'_>, Remove { place }: &Remove) -> Outcome<Wcc> {
    Ok(target.wcc(&target.share.fs.remove(&target.caller, target.request(), target.handle.inode, &place.name).await?))
}

pub async fn remove_directory(target: &Target<'_>, RmDir { place }: &RmDir) -> Outcome<Wcc> {
    Ok(target.wcc(&target.share.fs.rmdir(&target.caller, target.request(), target.handle.inode, &place.name).await?))
}

pub async fn rename(target: &Target<'_>, Rename { from, to }: &Rename) -> Outcome<RenameOk> {
    let (from, to) = ((target.handle.inode, &from.name[..]), (target.sibling(&to.directory)?, &to.name[..]));
    let (from, to) = target.share.fs.rename(&target.caller, target.request(), from, to).await?;
    Ok(RenameOk { from: target.wcc(&from), to: target.wcc(&to) })
}

fn created(target: &Target, created: Created) -> CreateOk {
    CreateOk {
        object: Some(handle(target.handle.to(created.inode))),
        attributes: created.attributes.map(|attributes| target.attributes(&attributes)),
        directory: target.wcc(&created.directory),
    }
}
