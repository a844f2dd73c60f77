//! The coordinator's files on the host: their names, and how one appears and goes.
//!
//! A name holds the coordinator's random id, so a file of another pool is told from ours without opening it, and also
//! when either is damaged.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::replica::Replica;

/// A directory holds at most two files of a coordinator.
pub fn paths(directory: &Path, id: u64) -> [PathBuf; 2] {
    [1, 2].map(|number| directory.join(format!("coordinator-{id:016x}-{number}.redb")))
}

/// Of each file in `directory`.
pub fn ids(directory: &Path) -> io::Result<Vec<u64>> {
    let id = |path: PathBuf| {
        let id = u64::from_str_radix(path.file_name()?.to_str()?.split('-').nth(1)?, 16).ok()?;
        paths(directory, id).contains(&path).then_some(id)
    };
    fs::read_dir(directory)?.filter_map(|entry| entry.map(|entry| id(entry.path())).transpose()).collect()
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().expect("a file is in a directory")
}

/// Replaces `path` with a copy of `source`, or an empty coordinator. It gets its name only when it is whole.
pub fn make(path: &Path, source: Option<&Path>) -> Result<Replica, redb::Error> {
    remove(path)?;
    let draft = path.with_extension("draft");
    let made = (|| {
        match source {
            Some(source) => drop(fs::copy(source, &draft)?),
            None => Replica::create(&draft)?,
        }
        let replica = Replica::open(&draft)?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(directory_of(path))?.sync_all()?;
        Ok(replica)
    })();
    made.inspect_err(|_| drop(fs::remove_file(draft)))
}

pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.and_then(|()| File::open(directory_of(path))?.sync_all()),
    }
}
