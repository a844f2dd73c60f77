//! Unix sockets that only the node's own user can open, in a directory whose path may be of any length.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixSocket, UnixStream};

/// Connections that wait to be accepted.
const BACKLOG: u32 = 1024;

/// A socket's address holds 107 bytes, so it goes through a descriptor of the directory, valid while that is open.
fn address(directory: &Path, name: &str) -> io::Result<(OwnedFd, String)> {
    let handle = rustix::fs::open(directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let address = format!("/proc/self/fd/{}/{name}", handle.as_raw_fd());
    Ok((handle, address))
}

/// The caller holds the data directory's lock, so a socket that is there is a dead node's.
pub fn listen(directory: &Path, name: &str) -> io::Result<UnixListener> {
    let (_handle, address) = address(directory, name)?;
    remove(directory, name)?;
    let socket = UnixSocket::new_stream()?;
    // Linux gives the file this mode as it makes it, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub fn remove(directory: &Path, name: &str) -> io::Result<()> {
    match fs::remove_file(directory.join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub async fn connect(directory: &Path, name: &str) -> io::Result<UnixStream> {
    let (_handle, address) = address(directory, name)?;
    UnixStream::connect(address).await
}
