//! Why a front end is cut off, and why a queue is given up.

use std::io;

use weft_volume::Ending;

use crate::limits::{CHAIN_DESCRIPTORS_MAX, GUEST_BYTES_MAX, QUEUES_MAX, REGIONS_MAX};
use crate::wire::Malformed;

/// The connection is closed. Requests without an answer stay on record for the next one.
#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error("it has closed its connection")]
    Left,
    #[error(transparent)]
    Ended(#[from] Ending),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("a message came with the wrong number of file descriptors")]
    Descriptors,
    #[error("a queue's notifier is not an eventfd")]
    Notifier,
    #[error("it asked for features that were not offered: {0:#x}")]
    Features(u64),
    #[error("a disk has at most {QUEUES_MAX} queues")]
    NoSuchQueue,
    #[error("a ring's size must be a power of two, and fit the record of requests in flight")]
    RingSize,
    #[error("a ring is not aligned, or not inside one region of the guest's memory")]
    RingAddress,
    #[error("it changed a ring that is running")]
    Running,
    #[error("a region of memory is empty, overlaps another, or is not there to be removed")]
    Region,
    #[error("a guest has at most {REGIONS_MAX} regions of memory, with {} TiB", GUEST_BYTES_MAX >> 40)]
    GuestTooLarge,
    #[error("this node has mapped as much memory of guests as it can")]
    NodeFull,
    #[error("its memory is not from memfd, tmpfs or hugetlbfs; use QEMU's memory-backend-memfd")]
    NotMemory,
    #[error("a file of its memory is shorter than it says")]
    ShortFile,
    #[error("a file of its memory has shrunk, or has run out of pages")]
    MemoryLost,
    #[error("its log of dirty pages is too short for its memory")]
    ShortLog,
    #[error("its record of requests in flight is too short, or not of this version")]
    Record,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Closed {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Self::Left,
            _ => Self::Io(error),
        }
    }
}

impl From<rustix::io::Errno> for Closed {
    fn from(error: rustix::io::Errno) -> Self {
        io::Error::from(error).into()
    }
}

/// A request that has no place for an answer. Its queue takes no more until the guest resets the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("it offers more requests than its ring holds")]
    Overrun,
    #[error("a descriptor's number is beyond its table")]
    Number,
    #[error("a chain loops, or has more than {CHAIN_DESCRIPTORS_MAX} descriptors")]
    Endless,
    #[error("an indirect table is nested, chained, empty or of an odd length")]
    Indirect,
    #[error("a buffer to read follows one to write")]
    Order,
    #[error("a request has no status byte")]
    NoStatus,
    #[error("an indirect table or a status byte is outside its memory")]
    Outside,
}
