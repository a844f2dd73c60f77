//! The data directory, and the lock by which one process at a time has it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_coordinator::Embedded;

use crate::Error;
use crate::limits::PREDECESSOR_PATIENCE;

/// Holds the process id of its holder. The directory's own lock is left to the disk that it may also be.
const LOCK_NAME: &str = "lock";

/// The lock is held until the last clone is dropped.
#[derive(Clone)]
pub struct DataDirectory {
    path: PathBuf,
    _lock: Arc<File>,
}

impl DataDirectory {
    /// Makes the directory if there is none.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| make_private(path));
        made.map_err(|error| unusable(path, &error))?;
        let directory = Self::lock(path)?;
        if !Embedded::exists(path) {
            // A power loss must not take the way to the data. One that cannot be read was not made just now.
            for ancestor in directory.path.ancestors().filter_map(|ancestor| File::open(ancestor).ok()) {
                let _ = ancestor.sync_all();
            }
        }
        Ok(directory)
    }

    /// Only a directory in which a node has run.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if !Embedded::exists(path) {
            return Err(Error::NotFound(format!("{path:?} is not a node's data directory; name one with --data")));
        }
        Self::lock(path)
    }

    /// Absolute, and without symbolic links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn lock(path: &Path) -> Result<Self, Error> {
        let lock_path = path.join(LOCK_NAME);
        let locked = (|| {
            let mut lock = File::options().write(true).create(true).truncate(false).mode(0o600).open(&lock_path)?;
            outwait_predecessor(|| lock.try_lock().map_err(TryLockError::into))?;
            // Only a courtesy, which must not stop a node on a full file system.
            let _ = lock.write_all(format!("{:<10}\n", std::process::id()).as_bytes());
            io::Result::Ok(Self { path: path.canonicalize()?, _lock: lock.into() })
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
