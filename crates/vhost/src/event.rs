//! The eventfds by which a guest and its queues wake each other. Their flags are the front end's, and stay as they are.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use tokio::net::unix::pipe::Receiver;

use crate::error::Closed;

pub struct Event {
    file: OwnedFd,
    may_block: bool,
}

impl Event {
    /// Any other kind of file could hold up the core that writes to it.
    pub fn new(file: OwnedFd) -> Result<Self, Closed> {
        if std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?.as_os_str() != "anon_inode:[eventfd]" {
            return Err(Closed::Notifier);
        }
        Ok(Self { may_block: !fcntl_getfl(&file)?.contains(OFlags::NONBLOCK), file })
    }

    /// If its counter is full, the other side has enough to wake for.
    pub fn signal(&self) {
        let has_room = || poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1);
        if !self.may_block || has_room() {
            let _ = rustix::io::write(&self.file, &1u64.to_ne_bytes());
        }
    }

    /// On the core that will wait.
    pub fn listen(self) -> io::Result<Kicks> {
        Receiver::from_owned_fd_unchecked(self.file).map(Kicks)
    }
}

/// The counter is never read: the runtime is told of each write to it all the same, and a system call is saved.
pub struct Kicks(Receiver);

impl Kicks {
    /// Ready if there was a kick since it last was.
    pub fn poll(&self, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.0.poll_read_ready(context))?;
        let _forgotten = self.0.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Poll::Ready(Ok(()))
    }
}
