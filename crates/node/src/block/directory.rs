//! The directory of the volumes' Unix sockets, and paths to them that fit into a socket's address.
//!
//! Where the true path is too long, clients get one through a link in a short directory of the user's own. The link's
//! name follows from the data directory, so a guest finds its socket again after a restart.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tokio::net::UnixListener;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, unix};

pub const SOCKETS_NAME: &str = "sockets";
pub const NBD_SOCKET: &str = "nbd.sock";
/// Of a Unix socket's address, without the zero at its end.
const PATH_BYTES_MAX: usize = 107;
/// For the links' directory: the first that will do. Only root can use the first, which no cleaner empties.
const SHORT_PLACES: [&str; 2] = ["/run", "/tmp"];

pub fn vhost_socket(volume: &str) -> String {
    format!("{volume}.vhost")
}

pub struct SocketDirectory {
    path: PathBuf,
    /// Once a socket has needed it.
    link: Mutex<Option<PathBuf>>,
}

impl SocketDirectory {
    /// Removes the sockets that a dead node has left.
    pub fn open(data: &Path) -> Result<Self, Error> {
        let this = Self { path: data.join(SOCKETS_NAME), link: Mutex::default() };
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&this.path).and_then(|()| this.empty());
        made.map_err(Error::cannot(format!("use {:?} for sockets", this.path)))?;
        Ok(this)
    }

    pub fn listen(&self, name: &str) -> Result<UnixListener, Error> {
        // A guest that is waiting may be using the link.
        self.address(name);
        unix::listen(&self.path, name).map_err(Error::cannot(format!("listen on {:?}", self.path.join(name))))
    }

    /// The path to give to clients.
    pub fn address(&self, name: &str) -> PathBuf {
        let path = self.path.join(name);
        if path.as_os_str().len() <= PATH_BYTES_MAX && path.to_str().is_some() {
            return path;
        }
        let mut link = self.link.lock();
        if !link.as_ref().is_some_and(|link| self.is_linked(link)) {
            *link = SHORT_PLACES.iter().find_map(|place| self.link_in(place).ok());
        }
        link.as_ref().map_or(path, |link| link.join(name))
    }

    pub fn remove(&self, name: &str) {
        let _ = unix::remove(&self.path, name);
    }

    pub fn close(&self) {
        let _ = self.empty().and_then(|()| fs::remove_dir(&self.path));
        let _ = self.link.lock().take().map(fs::remove_file);
    }

    fn empty(&self) -> io::Result<()> {
        let entries = fs::read_dir(&self.path)?.flatten();
        let mut sockets = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()));
        sockets.try_for_each(|socket| fs::remove_file(socket.path()))
    }

    fn is_linked(&self, link: &Path) -> bool {
        fs::read_link(link).is_ok_and(|target| target == self.path)
    }

    /// With the longest user id and the longest name, a path through it has just 107 bytes.
    fn link_in(&self, place: &str) -> io::Result<PathBuf> {
        let user = rustix::process::geteuid().as_raw();
        let own = Path::new(place).join(format!("weft-{user}"));
        let _ = DirBuilder::new().mode(0o700).create(&own);
        let found = own.symlink_metadata()?;
        // Whoever could change it could lead a guest to another disk.
        if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let link = own.join(format!("{:015x}", xxh3_64(self.path.as_os_str().as_bytes()) >> 4));
        if !self.is_linked(&link) {
            symlink(&self.path, &link)?;
        }
        Ok(link)
    }
}
