//! The model's actions as calls to the file system, and the file system's contents as a model.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use weft_fs::{Caller, CreateMode, Error, Fs, Kind, NewAttributes, Page, Request, Special};

use crate::model::{Action, BLOCK_BYTES, NEW_MODE, Node, Path, Tree, name, name_number};

pub(crate) fn root() -> Caller {
    Caller::new(0, 0)
}

pub(crate) async fn resolve(fs: &Fs, mut inode: u64, path: &[u16]) -> Result<u64, Error> {
    for &number in path {
        inode = fs.lookup(&root(), inode, &name(number)).await?.attributes.inode;
    }
    Ok(inode)
}

/// An action with its paths turned into inode numbers, which a client can send again after a crash.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub path: Path,
    pub action: Action,
    request: Request,
    /// What the path names, or its directory if the action is about the name. Only this call changes it.
    pub inode: u64,
    /// The directory of the second path.
    to_directory: u64,
}

impl Call {
    pub async fn new(fs: &Fs, top: u64, path: Path, action: Action, request: Request) -> Result<Self, Error> {
        let is_about_name =
            matches!(action, Action::Make(..) | Action::Rename(_) | Action::Remove | Action::RemoveDirectory);
        let inode = resolve(fs, top, &path[..path.len() - usize::from(is_about_name)]).await?;
        let to_directory = match &action {
            Action::Link(to) | Action::Rename(to) => resolve(fs, top, &to[..to.len() - 1]).await?,
            _ => top,
        };
        Ok(Self { path, action, request, inode, to_directory })
    }

    /// Gives whether the file system took it for a retry.
    pub async fn send(&self, fs: &Fs) -> Result<bool, Error> {
        let last = |path: &Path| name(path[path.len() - 1]);
        let (root, request, inode, name) = (&root(), Some(self.request), self.inode, &last(&self.path)[..]);
        let with_mode = |mode| NewAttributes { mode: Some(mode), ..NewAttributes::default() };
        let new = &with_mode(NEW_MODE);
        let change = match &self.action {
            Action::Make(kind, target) => {
                let created = match kind {
                    Kind::File => fs.create(root, request, inode, name, CreateMode::Guarded, new).await,
                    Kind::Directory => fs.mkdir(root, request, inode, name, new).await,
                    Kind::Symlink => fs.symlink(root, request, inode, name, &target.0, new).await,
                    _ => fs.mknod(root, request, inode, name, Special::Fifo, new).await,
                };
                created?.directory
            }
            Action::Link(to) => fs.link(root, request, inode, self.to_directory, &last(to)).await?.directory,
            Action::Rename(to) => fs.rename(root, request, (inode, name), (self.to_directory, &last(to))).await?.0,
            Action::Remove => fs.remove(root, request, inode, name).await?,
            Action::RemoveDirectory => fs.rmdir(root, request, inode, name).await?,
            Action::Write(offset, data, stability) => {
                fs.write(root, request, inode, *offset, data.0.clone(), *stability).await?.file
            }
            Action::Truncate(size_bytes) => {
                let new = NewAttributes { size_bytes: Some(*size_bytes), ..NewAttributes::default() };
                fs.setattr(root, request, inode, &new, None).await?
            }
            Action::ChangeMode(mode) => fs.setattr(root, request, inode, &with_mode(*mode), None).await?,
            Action::Commit => return fs.commit(inode).await.map(|_| false),
        };
        Ok(change.before.is_none())
    }
}

/// Reads the whole tree below `top`. Of a sparse file's far parts, it reads those where a candidate has data.
///
/// `on_damage` may excuse a block that cannot be read, which then counts as what the first candidate has there.
pub(crate) async fn observe(
    fs: &Fs,
    top: u64,
    near_bytes: u64,
    candidates: &[&Tree],
    mut on_damage: impl FnMut(Error) -> Result<(), Error>,
) -> anyhow::Result<Tree> {
    let (mut tree, mut directories) = (Tree::default(), vec![(Path::new(), top)]);
    while let Some((parent, directory)) = directories.pop() {
        for (name, inode) in list(fs, directory).await? {
            let path = [&parent[..], &[name_number(&name).context("a name is garbled")?]].concat();
            let attributes = fs.lookup(&root(), directory, &name).await?.attributes;
            ensure!(attributes.inode == inode, "{path:?} is listed with another inode than it has");
            ensure!(tree.names.insert(path.clone(), inode).is_none(), "{path:?} is listed twice");
            let mut node = Node::new(attributes.kind, attributes.mode);
            match attributes.kind {
                Kind::Directory => directories.push((path, inode)),
                Kind::Symlink => node.write(0, &fs.readlink(inode).await?.1),
                Kind::File => {
                    let mut blocks: BTreeSet<_> =
                        (0..attributes.size_bytes.min(near_bytes).div_ceil(BLOCK_BYTES)).collect();
                    blocks.extend(
                        candidates.iter().filter_map(|tree| tree.node(&path)).flat_map(|node| node.blocks.keys()),
                    );
                    for offset in blocks.into_iter().map(|index| index * BLOCK_BYTES) {
                        match fs.read(&root(), inode, offset, BLOCK_BYTES as u32).await {
                            Ok(read) => node.write(offset, &read.chunks.concat()),
                            Err(error) => {
                                on_damage(error)?;
                                let expected = candidates[0].node(&path).context("a file should not exist")?;
                                node.write(offset, &expected.read(offset, BLOCK_BYTES));
                            }
                        }
                    }
                    node.size_bytes = attributes.size_bytes;
                }
                _ => {}
            }
            tree.nodes.insert(inode, node.into());
        }
    }
    Ok(tree)
}

/// In several small pages, and without "." and "..".
async fn list(fs: &Fs, directory: u64) -> Result<Vec<(Vec<u8>, u64)>, Error> {
    let (mut page, mut entries) =
        (Page { cookie: 2, bytes_max: 1000, bytes_per_entry: 50, attributes: true }, Vec::new());
    loop {
        let listing = fs.readdir(&root(), directory, page).await?;
        for entry in listing.entries {
            page.cookie = entry.cookie;
            entries.push((entry.name.to_vec(), entry.inode));
        }
        if listing.end {
            return Ok(entries);
        }
    }
}
