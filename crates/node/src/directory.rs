//! The data directory, and the lock by which one process at a time has it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use weft_coordinator::Embedded;

use crate::limits::PREDECESSOR_PATIENCE;
use crate::membership::Membership;
use crate::{DiskOption, Error};

/// Holds the process id of its holder. The directory's own lock is left to the disk that it may also be.
const LOCK_NAME: &str = "lock";
/// The id is padded, so that it always covers the one before.
const LOCK_BYTES: usize = 11;
pub const TOKEN_NAME: &str = "token";
pub const SOCKET_NAME: &str = "api.sock";

/// The lock is held until the last clone is dropped.
#[derive(Clone)]
pub struct DataDirectory {
    path: PathBuf,
    _lock: Option<Arc<File>>,
}

impl DataDirectory {
    /// Makes the directory if there is none.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| make_private(path));
        made.map_err(|error| unusable(path, &error))?;
        let is_new = !is_node(path);
        if is_new {
            refuse_foreign_files(path)?;
        }
        let directory = Self::lock(path)?;
        if is_new {
            // A power loss must not take the way to the data. One that cannot be read was not made just now.
            for ancestor in directory.path.ancestors().filter_map(|ancestor| File::open(ancestor).ok()) {
                let _ = ancestor.sync_all();
            }
        }
        Ok(directory)
    }

    /// Only a directory in which a node has run. If it is lost, `disks` can stand in for it, under their own locks.
    pub fn open(path: &Path, disks: &[DiskOption]) -> Result<Self, Error> {
        if is_node(path) {
            Self::lock(path)
        } else if disks.iter().any(DiskOption::has_coordinator) {
            Ok(Self { path: std::path::absolute(path).map_err(|error| unusable(path, &error))?, _lock: None })
        } else {
            let remedy = "name one with --data or, if it is lost, the disks that are left with --disk";
            Err(Error::NotFound(format!("{path:?} is not a node's data directory; {remedy}")))
        }
    }

    /// Absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn lock(path: &Path) -> Result<Self, Error> {
        let lock_path = path.join(LOCK_NAME);
        let locked = (|| {
            let flags = OFlags::NOFOLLOW.bits() as i32;
            let mut lock = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .custom_flags(flags)
                .open(&lock_path)?;
            outwait_predecessor(|| lock.try_lock().map_err(TryLockError::into))?;
            // Only a courtesy, which must not stop a node on a full file system.
            let _ = lock.write_all(format!("{:<1$}\n", std::process::id(), LOCK_BYTES - 1).as_bytes());
            io::Result::Ok(Self { path: path.canonicalize()?, _lock: Some(lock.into()) })
        })();
        locked.map_err(|error| {
            if error.kind() != io::ErrorKind::WouldBlock {
                return unusable(path, &error);
            }
            let pid = fs::read_to_string(&lock_path).ok().and_then(|text| text.trim().parse::<u32>().ok());
            let holder = pid.map_or("another weft process".into(), |pid| format!("another weft process (pid {pid})"));
            Error::Taken(format!("the data directory {path:?} is in use by {holder}; stop it, or give another --data"))
        })
    }
}

fn is_node(path: &Path) -> bool {
    Embedded::exists(path) || Membership::exists(path)
}

/// A start that was refused leaves such files too, but then the lock, which comes first, has its exact form.
fn refuse_foreign_files(path: &Path) -> Result<(), Error> {
    let lock = path.join(LOCK_NAME);
    let is_ours = lock.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == LOCK_BYTES as u64)
        && fs::read_to_string(lock).is_ok_and(|text| text.ends_with(" \n") && text.trim().parse::<u32>().is_ok());
    match [LOCK_NAME, TOKEN_NAME, SOCKET_NAME].iter().find(|name| path.join(name).symlink_metadata().is_ok()) {
        Some(name) if !is_ours => Err(Error::Taken(format!(
            "{path:?} is not a node's data directory, and a node would overwrite its file {name:?}; \
             give --data a new directory, or move that file away"
        ))),
        _ => Ok(()),
    }
}

fn unusable(path: &Path, error: &io::Error) -> Error {
    Error::Invalid(format!("cannot use {path:?} as the data directory: {error}; give --data a directory that you own"))
}

/// Closes an empty directory to others. One that holds something may be shared, as `/tmp` is, and keeps its mode.
pub fn make_private(path: &Path) -> io::Result<()> {
    const STICKY: u32 = 0o1000;
    let is_empty = fs::read_dir(path)?.flatten().all(|entry| entry.file_name() == "lost+found");
    if is_empty && fs::metadata(path)?.permissions().mode() & STICKY == 0 {
        // Only the owner may; the files inside are private in any case.
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
    }
    Ok(())
}

/// Blocks while `claim` finds a lock or port taken, for as long as a process may need to die.
pub fn outwait_predecessor<T>(mut claim: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + PREDECESSOR_PATIENCE;
    loop {
        match claim() {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::AddrInUse)
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            claimed => return claimed,
        }
    }
}
