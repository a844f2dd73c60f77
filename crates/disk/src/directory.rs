//! The real disk. File contents go through io_uring or the thread pool; directory calls always use the pool.
#![allow(unsafe_code)]

use std::fs::{self, DirBuilder};
use std::io::{self, IoSlice};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use rustix::fs::{AtFlags, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

use crate::{Buffer, Disk, File, Flush, HostSpace, Io, SECTOR_BYTES, is_aligned, ring};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoMode {
    /// io_uring, where the kernel and its sandbox allow it and the file system does direct I/O.
    Ring,
    Threads,
}

pub struct Directory {
    name: String,
    handle: Arc<fs::File>,
    device: u64,
    mode: IoMode,
    flags: OFlags,
}

/// An empty file that shows whether the file system does direct I/O.
const PROBE_NAME: &str = "probe";

impl Directory {
    /// Makes the directory if its parent exists, and locks it. Fails with [`io::ErrorKind::WouldBlock`] if it is in use.
    pub fn open(path: &Path, preferred: IoMode) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(path) {
            Ok(()) => fs::File::open(path.join(".."))?.sync_all()?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let handle = fs::File::from(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?);
        rustix::fs::flock(&handle, FlockOperation::NonBlockingLockExclusive)?;
        let buffered = OFlags::RDWR | OFlags::CLOEXEC;
        let flags = match open_at(&handle, PROBE_NAME, buffered | OFlags::DIRECT | OFlags::CREATE) {
            Ok(_) => buffered | OFlags::DIRECT,
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => buffered,
            Err(error) => return Err(error),
        };
        let mode = if flags.contains(OFlags::DIRECT) && ring::is_available() { preferred } else { IoMode::Threads };
        let device = handle.metadata()?.dev();
        Ok(Self { name: path.display().to_string(), handle: Arc::new(handle), device, mode, flags })
    }

    pub fn mode(&self) -> IoMode {
        self.mode
    }

    pub fn is_direct(&self) -> bool {
        self.flags.contains(OFlags::DIRECT)
    }

    fn wrap(&self, handle: fs::File) -> Arc<dyn File> {
        Arc::new(OpenFile { handle: Arc::new(handle), mode: self.mode })
    }
}

fn open_at(directory: &fs::File, name: &str, flags: OFlags) -> io::Result<fs::File> {
    Ok(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn blocking<T: Send + 'static>(
    handle: &Arc<fs::File>,
    call: impl FnOnce(&fs::File) -> io::Result<T> + Send + 'static,
) -> Io<'static, T> {
    let handle = handle.clone();
    Box::pin(async move { tokio::task::spawn_blocking(move || call(&handle)).await? })
}

impl Disk for Directory {
    fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> u64 {
        self.device
    }

    fn space(&self) -> Io<'_, HostSpace> {
        blocking(&self.handle, |directory| {
            let host = rustix::fs::fstatvfs(directory)?;
            Ok(HostSpace { total_bytes: host.f_blocks * host.f_frsize, available_bytes: host.f_bavail * host.f_frsize })
        })
    }

    fn list(&self) -> Io<'_, Vec<String>> {
        blocking(&self.handle, |directory| {
            let mut names = Vec::new();
            for entry in rustix::fs::Dir::read_from(directory)? {
                names.push(entry?.file_name().to_string_lossy().into_owned());
            }
            names.retain(|name| ![".", "..", PROBE_NAME].contains(&name.as_str()));
            Ok(names)
        })
    }

    fn open<'a>(&'a self, name: &'a str) -> Io<'a, Arc<dyn File>> {
        let (name, flags) = (name.to_owned(), self.flags);
        let opened = blocking(&self.handle, move |directory| open_at(directory, &name, flags));
        Box::pin(async move { Ok(self.wrap(opened.await?)) })
    }

    fn create<'a>(&'a self, name: &'a str, bytes: u64) -> Io<'a, Arc<dyn File>> {
        let (name, flags) = (name.to_owned(), self.flags | OFlags::CREATE | OFlags::TRUNC);
        let created = blocking(&self.handle, move |directory| {
            let file = open_at(directory, &name, flags)?;
            match rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)) {
                Err(Errno::OPNOTSUPP) => file.set_len(bytes)?,
                allocated => allocated?,
            }
            Ok(file)
        });
        Box::pin(async move { Ok(self.wrap(created.await?)) })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        let (from, to) = (from.to_owned(), to.to_owned());
        blocking(&self.handle, move |directory| Ok(rustix::fs::renameat(directory, from, directory, to)?))
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        let name = name.to_owned();
        blocking(&self.handle, move |directory| Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?))
    }

    fn flush(&self) -> Io<'_, ()> {
        blocking(&self.handle, fs::File::sync_all)
    }
}

struct OpenFile {
    handle: Arc<fs::File>,
    mode: IoMode,
}

impl OpenFile {
    async fn read_once(&self, offset: u64, mut buffer: Buffer) -> io::Result<Buffer> {
        if self.mode == IoMode::Ring {
            return ring::read(self.handle.clone(), offset, buffer).await;
        }
        blocking(&self.handle, move |file| {
            let count = rustix::io::retry_on_intr(|| {
                rustix::io::pread(file, buffer.spare_capacity_mut(), offset).map(|(filled, _)| filled.len())
            })?;
            // SAFETY: the kernel has filled `count` bytes.
            unsafe { buffer.advance_mut(count) };
            Ok(buffer)
        })
        .await
    }

    async fn write_once(&self, offset: u64, parts: Vec<Bytes>, flags: ReadWriteFlags) -> io::Result<usize> {
        if self.mode == IoMode::Ring {
            return ring::write(self.handle.clone(), offset, parts, flags).await;
        }
        blocking(&self.handle, move |file| {
            let slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
            Ok(rustix::io::retry_on_intr(|| rustix::io::pwritev2(file, &slices, offset, flags))?)
        })
        .await
    }
}

impl File for OpenFile {
    fn read(&self, offset: u64, bytes: usize) -> Io<'_, Bytes> {
        assert!(offset.is_multiple_of(SECTOR_BYTES as u64) && bytes.is_multiple_of(SECTOR_BYTES) && bytes > 0);
        Box::pin(async move {
            let mut buffer = Buffer::with_capacity(bytes);
            loop {
                let before = buffer.len();
                buffer = self.read_once(offset + before as u64, buffer).await?;
                if buffer.len() == bytes || buffer.len() == before || !is_aligned(&buffer) {
                    return Ok(buffer.freeze());
                }
            }
        })
    }

    fn write(&self, mut offset: u64, mut parts: Vec<Bytes>, flush: Flush) -> Io<'_, ()> {
        assert!(offset.is_multiple_of(SECTOR_BYTES as u64) && parts.iter().all(|part| is_aligned(part)));
        let flags = if flush == Flush::Now { ReadWriteFlags::DSYNC } else { ReadWriteFlags::empty() };
        Box::pin(async move {
            while !parts.is_empty() {
                let mut count = self.write_once(offset, parts.clone(), flags).await?;
                if count == 0 {
                    return Err(io::ErrorKind::WriteZero.into());
                }
                offset += count as u64;
                parts.retain_mut(|part| {
                    let written = count.min(part.len());
                    part.advance(written);
                    count -= written;
                    !part.is_empty()
                });
            }
            Ok(())
        })
    }

    fn bytes(&self) -> Io<'_, u64> {
        blocking(&self.handle, |file| Ok(file.metadata()?.len()))
    }

    fn truncate(&self, bytes: u64) -> Io<'_, ()> {
        blocking(&self.handle, move |file| file.set_len(bytes))
    }

    fn flush(&self) -> Io<'_, ()> {
        blocking(&self.handle, fs::File::sync_all)
    }
}
