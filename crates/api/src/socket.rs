//! The Unix socket in the data directory.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixSocket, UnixStream};
use weft_node::SOCKET_NAME;

use crate::CONNECTIONS_MAX;

/// A socket's address holds 107 bytes, so it goes through a descriptor of the directory, valid while that is open.
fn address(directory: &Path) -> io::Result<(OwnedFd, String)> {
    let handle = rustix::fs::open(directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let address = format!("/proc/self/fd/{}/{SOCKET_NAME}", handle.as_raw_fd());
    Ok((handle, address))
}

/// The caller holds the directory's lock, so a socket that is there is a dead node's.
pub fn listen(directory: &Path) -> io::Result<UnixListener> {
    let (_handle, address) = address(directory)?;
    remove(directory)?;
    let socket = UnixSocket::new_stream()?;
    // Linux gives the file this mode as it makes it, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(address)?;
    socket.listen(16 * CONNECTIONS_MAX as u32)
}

pub fn remove(directory: &Path) -> io::Result<()> {
    match fs::remove_file(directory.join(SOCKET_NAME)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub async fn connect(directory: &Path) -> io::Result<UnixStream> {
    let (_handle, address) = address(directory)?;
    UnixStream::connect(address).await
}
