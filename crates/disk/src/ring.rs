//! Reads and writes through the calling thread's own io_uring.
//!
//! The ring owns an operation's file and buffers until the kernel is done with them, so a caller may be dropped at
//! any time. One task per thread submits whatever the other tasks queued since it last ran, in one system call.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{BufMut, Bytes};
use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::{Errno, ReadWriteFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::Buffer;

/// Operations in the kernel at once, per thread. More wait in the backlog; their callers' budgets bound it.
const DEPTH: usize = 256;

thread_local! {
    static CURRENT: RefCell<Weak<RefCell<Ring>>> = const { RefCell::new(Weak::new()) };
}

/// Whether this process may use io_uring, with the operations of Linux 5.6.
pub fn is_available() -> bool {
    let mut probe = io_uring::Probe::new();
    IoUring::new(2).and_then(|ring| ring.submitter().register_probe(&mut probe)).is_ok()
        && probe.is_supported(opcode::Read::CODE)
}

/// One `pread` into the unfilled part of `buffer`.
pub async fn read(file: Arc<File>, offset: u64, mut buffer: Buffer) -> io::Result<Buffer> {
    let spare = buffer.spare_capacity_mut();
    let entry = opcode::Read::new(types::Fd(file.as_raw_fd()), spare.as_mut_ptr().cast(), spare.len() as u32);
    let (count, memory) = run(entry.offset(offset).build(), file, Memory::Read(buffer)).await?;
    let Memory::Read(mut buffer) = memory else { unreachable!("an operation gets its own memory back") };
    // SAFETY: the kernel has filled `count` bytes.
    unsafe { buffer.advance_mut(count) };
    Ok(buffer)
}

/// One `pwritev2`. Gives the number of bytes written.
pub async fn write(file: Arc<File>, offset: u64, parts: Vec<Bytes>, flags: ReadWriteFlags) -> io::Result<usize> {
    // SAFETY: the slices point into `parts`, which stay with them, and neither moves when the vectors do.
    let extend = |part: &Bytes| IoSlice::new(unsafe { std::slice::from_raw_parts(part.as_ptr(), part.len()) });
    let slices: Vec<IoSlice<'static>> = parts.iter().map(extend).collect();
    let entry = opcode::Writev::new(types::Fd(file.as_raw_fd()), slices.as_ptr().cast(), slices.len() as u32);
    let entry = entry.offset(offset).rw_flags(flags.bits() as i32).build();
    Ok(run(entry, file, Memory::Write { _slices: slices, _parts: parts }).await?.0)
}

enum Memory {
    Read(Buffer),
    Write { _slices: Vec<IoSlice<'static>>, _parts: Vec<Bytes> },
}

struct Operation {
    _file: Arc<File>,
    memory: Memory,
    done: oneshot::Sender<(i32, Memory)>,
}

/// `entry` may point only into `memory` and name only `file`.
async fn run(entry: squeue::Entry, file: Arc<File>, memory: Memory) -> io::Result<(usize, Memory)> {
    let (done, result) = oneshot::channel();
    {
        let ring = current()?;
        let mut ring = ring.borrow_mut();
        ring.backlog.push_back((entry, Operation { _file: file, memory, done }));
        if let Some(driver) = ring.driver.take() {
            driver.wake();
        }
    }
    let (result, memory) = result.await.map_err(|_| io::Error::other("the I/O ring has stopped"))?;
    let count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
    Ok((count, memory))
}

fn current() -> io::Result<Rc<RefCell<Ring>>> {
    if let Some(ring) = CURRENT.with_borrow(Weak::upgrade) {
        return Ok(ring);
    }
    let uring = IoUring::new(DEPTH as u32)?;
    // SAFETY: the descriptor stays open for as long as it is registered; see the order of `Ring`'s fields.
    let completions = unsafe { AsyncFd::register_with_interest(uring.as_raw_fd(), Interest::READABLE) }?;
    let ring = Rc::new(RefCell::new(Ring {
        completions,
        uring,
        slots: (0..DEPTH).map(|_| None).collect(),
        free_slots: (0..DEPTH).collect(),
        backlog: VecDeque::new(),
        driver: None,
    }));
    CURRENT.set(Rc::downgrade(&ring));
    let driven = ring.clone();
    tokio::task::spawn_local(poll_fn(move |context| driven.borrow_mut().drive(context)));
    Ok(ring)
}

struct Ring {
    /// Declared before the ring, so that it is deregistered while the descriptor is open.
    completions: AsyncFd<RawFd>,
    uring: IoUring,
    slots: Vec<Option<Operation>>,
    free_slots: Vec<usize>,
    backlog: VecDeque<(squeue::Entry, Operation)>,
    driver: Option<Waker>,
}

impl Ring {
    fn drive(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(Ok(mut ready)) = self.completions.poll_read_ready(context) {
            ready.clear_ready();
        }
        self.reap();
        self.submit();
        self.reap();
        if !self.uring.submission().is_empty() || !(self.backlog.is_empty() || self.free_slots.is_empty()) {
            context.waker().wake_by_ref();
        }
        self.driver = Some(context.waker().clone());
        Poll::Pending
    }

    fn submit(&mut self) {
        let mut queue = self.uring.submission();
        while let Some(&slot) = self.free_slots.last()
            && let Some((entry, operation)) = self.backlog.pop_front()
        {
            self.free_slots.pop();
            self.slots[slot] = Some(operation);
            // SAFETY: the slot keeps the entry's file and memory until its completion is reaped.
            unsafe { queue.push(&entry.user_data(slot as u64)) }.expect("the queue has room for every slot");
        }
        let is_empty = queue.is_empty();
        drop(queue);
        if !is_empty && let Err(error) = self.uring.submit() {
            let passing = matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::AGAIN | Errno::BUSY));
            assert!(passing, "io_uring refused valid entries: {error}");
        }
    }

    fn reap(&mut self) {
        for completion in self.uring.completion() {
            let slot = completion.user_data() as usize;
            let operation = self.slots[slot].take().expect("one completion for each operation");
            self.free_slots.push(slot);
            let _ = operation.done.send((completion.result(), operation.memory));
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        while self.free_slots.len() < DEPTH {
            match self.uring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    // The kernel may still write to these buffers.
                    return std::mem::forget(std::mem::take(&mut self.slots));
                }
                _ => self.reap(),
            }
        }
    }
}
