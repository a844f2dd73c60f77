//! A disk: one flat directory of files, read and written in whole sectors.
//!
//! Nothing is durable until it is flushed. After a power loss, each sector of an unflushed write may hold the old or
//! the new bytes, and each unflushed change to the directory may or may not have happened.

mod buffer;
mod directory;
mod ring;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

pub use buffer::{Buffer, is_aligned};
pub use directory::{Directory, IoMode};

/// The unit and alignment of all offsets, lengths and buffers.
pub const SECTOR_BYTES: usize = 4096;

/// Dropping one does not cancel the operation.
pub type Io<'a, T> = LocalBoxFuture<'a, io::Result<T>>;

#[derive(Clone, Copy, Debug)]
pub struct HostSpace {
    pub total_bytes: u64,
    pub available_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// The bytes of this write, and of no other, are on stable storage when it returns.
    Now,
    Later,
}

pub trait Disk: Send + Sync {
    /// What messages call it.
    fn name(&self) -> &str;

    /// Equal for disks that fail together.
    fn device(&self) -> u64;

    /// The size of the file system that holds the directory.
    fn space(&self) -> Io<'_, HostSpace>;

    fn list(&self) -> Io<'_, Vec<String>>;

    fn open<'a>(&'a self, name: &'a str) -> Io<'a, Arc<dyn File>>;

    /// Makes or replaces a file that reads as `bytes` zeros. Its space is allocated, so writes inside it find room.
    fn create<'a>(&'a self, name: &'a str, bytes: u64) -> Io<'a, Arc<dyn File>>;

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()>;

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()>;

    /// Makes earlier creations, renames and removals durable.
    fn flush(&self) -> Io<'_, ()>;
}

pub trait File: Send + Sync {
    /// Gives an aligned buffer, which is short only at the end of the file.
    fn read(&self, offset: u64, bytes: usize) -> Io<'_, Bytes>;

    /// Writes `parts` one after another. Each must pass [`is_aligned`].
    fn write(&self, offset: u64, parts: Vec<Bytes>, flush: Flush) -> Io<'_, ()>;

    fn bytes(&self) -> Io<'_, u64>;

    fn truncate(&self, bytes: u64) -> Io<'_, ()>;

    /// Makes finished writes and the file's size durable.
    fn flush(&self) -> Io<'_, ()>;
}
