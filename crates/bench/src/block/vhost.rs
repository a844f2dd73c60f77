//! A virtio-blk driver with one queue, over vhost-user. Like a guest, it polls briefly before it waits for an interrupt.

#![expect(unsafe_code, reason = "the buffers are memory that is shared with the server")]

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blkio::{Blkio, Blkioq, ReqFlags};
use bytes::Bytes;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::yield_now;

use super::{ANSWERS_PER_TURN, Device, Shape};
use crate::calls::Calls;
use crate::content::{BLOCK_BYTES, NOISE_BYTES};
use crate::profile::{LARGE_DEPTH, SMALL_DEPTH};

/// The size and number of the small buffers, and of the large ones: one for each request that a profile has in flight.
const BUFFERS: [(usize, usize); 2] = [(2 * BLOCK_BYTES, SMALL_DEPTH), (NOISE_BYTES, LARGE_DEPTH)];
/// Longer than a sleeping core takes to wake, which would otherwise leave a fast server without work.
const POLLING_TIME: Duration = Duration::from_micros(100);

pub struct Vhost<'a> {
    /// An answer is zero, or a negated errno.
    calls: Calls<i32>,
    interrupt: AsyncFd<RawFd>,
    /// The addresses of the buffers that are not in use.
    free: [RefCell<Vec<usize>>; 2],
    write_flags: ReqFlags,
    polled: &'a Cell<Duration>,
    queue: RefCell<Blkioq>,
    device: Blkio,
}

/// Belongs to one request, and then to whoever looks at what was read.
struct Buffer<'a> {
    address: usize,
    bytes: usize,
    free: &'a RefCell<Vec<usize>>,
}

impl Deref for Buffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is mapped while `free` is borrowed, and its request is answered, so nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.free.borrow_mut().push(self.address);
    }
}

impl<'a> Vhost<'a> {
    /// Adds the time that it spends polling in vain to `polled`.
    pub fn open(socket: &Path, polled: &'a Cell<Duration>) -> Result<Self> {
        let mut device = Blkio::new("virtio-blk-vhost-user")?;
        device.set_str("path", &socket.to_string_lossy())?;
        device.connect().with_context(|| format!("cannot connect to {socket:?} as a vhost-user socket"))?;
        let queue = device.start()?.queues.pop().context("the device has no queue")?;
        let region = device.alloc_mem_region(BUFFERS.iter().map(|(bytes, count)| bytes * count).sum())?;
        device.map_mem_region(&region)?;
        let mut end = region.addr;
        let free = BUFFERS.map(|(bytes, count)| {
            end += bytes * count;
            RefCell::new((1..=count).map(|number| end - number * bytes).collect())
        });
        let interrupt = queue.get_completion_fd().context("the queue has no interrupt")?;
        Ok(Self {
            calls: Calls::new(),
            // SAFETY: the queue keeps it open, and is dropped later.
            interrupt: unsafe { AsyncFd::register_with_interest(interrupt, Interest::READABLE) }?,
            free,
            // virtio has no such flag, so the library follows the write with a flush.
            write_flags: if device.get_bool("flush-needed")? { ReqFlags::FUA } else { ReqFlags::empty() },
            polled,
            queue: RefCell::new(queue),
            device,
        })
    }

    fn buffer(&self, bytes: usize) -> Buffer<'_> {
        let kind = BUFFERS.iter().position(|&(size, _)| bytes <= size).expect("no request exceeds the noise");
        let address = self.free[kind].borrow_mut().pop().expect("no profile is deeper than there are buffers");
        Buffer { address, bytes, free: &self.free[kind] }
    }

    async fn request(&self, submit: impl FnOnce(&mut Blkioq, usize)) -> Result<()> {
        let pending = self.calls.begin();
        submit(&mut self.queue.borrow_mut(), pending.id as usize);
        // Tells the server, if it has asked to be told.
        self.queue.borrow_mut().do_io(&mut [], 0, None, None)?;
        let status = pending.answer().await?;
        ensure!(status == 0, "the server answered: {}", io::Error::from_raw_os_error(-status));
        Ok(())
    }

    /// Tells whether there were answers.
    fn deliver(&self) -> io::Result<bool> {
        let mut answers = [const { MaybeUninit::uninit() }; ANSWERS_PER_TURN];
        let count = self.queue.borrow_mut().do_io(&mut answers, 0, None, None).map_err(io::Error::other)?;
        for answer in &answers[..count] {
            // SAFETY: `do_io` has filled in so many.
            let answer = unsafe { answer.assume_init_ref() };
            self.calls.deliver(answer.user_data as u32, answer.ret);
        }
        Ok(count > 0)
    }

    fn poll(&self) -> io::Result<bool> {
        let (start, mut has_answers) = (Instant::now(), false);
        while !has_answers && !self.calls.is_empty() && start.elapsed() < POLLING_TIME {
            std::hint::spin_loop();
            has_answers = self.deliver()?;
        }
        self.polled.update(|time| time + start.elapsed());
        Ok(has_answers)
    }

    async fn receive(&self) -> io::Result<Infallible> {
        loop {
            if !(self.deliver()? || self.poll()?) {
                self.queue.borrow_mut().set_completion_fd_enabled(true);
                while !self.deliver()? {
                    self.interrupt.readable().await?.clear_ready();
                    // SAFETY: the queue keeps it open.
                    let interrupt = unsafe { BorrowedFd::borrow_raw(*self.interrupt.get_ref()) };
                    // This only resets its counter, which may be zero already.
                    let _ = rustix::io::read(interrupt, &mut [0; 8]);
                }
                self.queue.borrow_mut().set_completion_fd_enabled(false);
            }
            yield_now().await;
        }
    }
}

impl Device for Vhost<'_> {
    const PROTOCOL: &'static str = "vhost-user-blk";

    async fn drive(&self) {
        self.calls.drive(self.receive()).await;
    }

    async fn shape(&self) -> Result<Shape> {
        Ok(Shape {
            size_bytes: self.device.get_u64("capacity")?,
            sector_bytes: self.device.get_i32("request-alignment")? as u32,
            transfer_bytes_max: self.device.get_i32("max-segment-len")? as u64,
            discard_bytes_max: self.device.get_u64("max-discard-len")?,
        })
    }

    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>> {
        let buffer = self.buffer(bytes);
        self.request(|queue, id| queue.read(offset, buffer.address as *mut u8, bytes, id, ReqFlags::empty())).await?;
        Ok(buffer)
    }

    async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        let buffer = self.buffer(data.len());
        let address = buffer.address as *mut u8;
        // SAFETY: the buffer is this request's alone, and at least as long as the data.
        unsafe { address.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        drop(data);
        self.request(|queue, id| queue.write(offset, address, buffer.bytes, id, self.write_flags)).await
    }

    async fn discard(&self, offset: u64, bytes: u64) -> Result<()> {
        self.request(|queue, id| queue.discard(offset, bytes, id, ReqFlags::empty())).await
    }

    async fn close(&self) {}
}
