//! The eventfds by which a guest and its queues wake each other. Their flags are the front end's, and stay as they are.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::task::{Context, Poll, ready};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::unix::pipe::Receiver;

use crate::error::Closed;

pub struct Event {
    file: OwnedFd,
}

impl Event {
    /// Any other kind of file could hold up the core that writes to it.
    pub fn new(file: OwnedFd) -> Result<Self, Closed> {
        if std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?.as_os_str() != "anon_inode:[eventfd]" {
            return Err(Closed::Notifier);
        }
        Ok(Self { file })
    }

    /// If its counter is full, the other side has enough to wake for.
    ///
    /// A write would then wait, unless O_NONBLOCK is set, which the front end can clear at any time. Linux refuses
    /// RWF_NOWAIT for writes to an eventfd, so a front end that fills it between these two calls is not guarded against.
    pub fn signal(&self) {
        if poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1) {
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
