//! Memory that another process shares with this one, and may change or take away at any moment.
//!
//! No reference to its plain bytes is ever made: they are copied in and out, or used as atomics. If its file shrinks,
//! an access raises SIGBUS. The handler then reports a [`Loss`], and puts an empty page there so that the access ends.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicUsize, compiler_fence, fence};
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use bytes::BufMut;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::error::Closed;
use crate::limits::{GUEST_BYTES_MAX, MAPPED_BYTES_MAX, MAPPINGS_MAX};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);
static MAPPED_BYTES: AtomicUsize = AtomicUsize::new(0);
static FORMER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

thread_local! {
    /// The mapping that this thread is in the middle of using.
    static IN_USE: Cell<*const Mapping> = const { Cell::new(ptr::null()) };
}

/// Whether any mapping of one front end has lost a page. From then on all of them are left alone, and read as zeros.
#[derive(Clone, Default)]
pub struct Loss(Arc<AtomicBool>);

impl Loss {
    /// If this passes, all that was read before it was real.
    pub fn check(&self) -> Result<(), Closed> {
        fence(Acquire);
        if self.0.load(Relaxed) { Err(Closed::MemoryLost) } else { Ok(()) }
    }
}

pub struct Mapping {
    /// The address of the whole pages that are mapped, and their length.
    pages: usize,
    pages_bytes: usize,
    page_bytes: usize,
    /// The part of them that was asked for.
    start: usize,
    bytes: usize,
    loss: Loss,
}

impl Mapping {
    pub fn new(file: &OwnedFd, offset: u64, bytes: u64, loss: &Loss) -> Result<Self, Closed> {
        // Only files in memory know seals. With any other, a page fault would hold up the core for a disk or a server.
        rustix::fs::fcntl_get_seals(file).map_err(|_| Closed::NotMemory)?;
        let status = rustix::fs::fstat(file)?;
        if bytes > GUEST_BYTES_MAX {
            return Err(Closed::GuestTooLarge);
        } else if offset.saturating_add(bytes) > status.st_size as u64 {
            return Err(Closed::ShortFile);
        }
        FORMER_HANDLER.get_or_init(install_handler);
        let (page_bytes, bytes) = (status.st_blksize as usize, bytes as usize);
        let skipped = offset as usize % page_bytes;
        let (pages_bytes, first) = ((skipped + bytes).next_multiple_of(page_bytes), offset - skipped as u64);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let pages = unsafe { mmap(ptr::null_mut(), pages_bytes, ACCESS, MapFlags::SHARED, file, first) }?;
        // SAFETY: it changes no content. It keeps the guest's secrets out of this process's core dumps.
        let _ = unsafe { madvise(pages, pages_bytes, Advice::LinuxDontDump) };
        let pages = pages.expose_provenance();
        let mapping = Self { pages, pages_bytes, page_bytes, start: pages + skipped, bytes, loss: loss.clone() };
        let (count, total) = (MAPPINGS.fetch_add(1, Relaxed), MAPPED_BYTES.fetch_add(pages_bytes, Relaxed));
        if count < MAPPINGS_MAX && total + pages_bytes <= MAPPED_BYTES_MAX {
            Ok(mapping)
        } else {
            Err(Closed::NodeFull)
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the numbers of [`Self::load`] and [`Self::store`] may lie there.
    pub fn is_aligned(&self, at: usize) -> bool {
        (self.start + at).is_multiple_of(align_of::<AtomicU16>())
    }

    pub fn read<const BYTES: usize>(&self, at: usize) -> [u8; BYTES] {
        let mut array = [0; BYTES];
        // SAFETY: `access` vouches for the source, which cannot overlap the array. Any bytes are valid.
        self.access(at, BYTES, |source| unsafe { ptr::copy_nonoverlapping(source, array.as_mut_ptr(), BYTES) });
        array
    }

    /// `buffer` must have room for `bytes` in one piece.
    pub fn append_to(&self, at: usize, bytes: usize, buffer: &mut impl BufMut) {
        let room = buffer.chunk_mut()[..bytes].as_mut_ptr();
        // SAFETY: `access` vouches for the source. The room has that length, is private, and is filled before it counts.
        self.access(at, bytes, |source| unsafe {
            ptr::copy_nonoverlapping(source, room, bytes);
            buffer.advance_mut(bytes);
        });
    }

    pub fn write(&self, at: usize, data: &[u8]) {
        // SAFETY: `access` vouches for the target, and no slice points into a mapping.
        self.access(at, data.len(), |target| unsafe { ptr::copy_nonoverlapping(data.as_ptr(), target, data.len()) });
    }

    /// A little-endian number. What was written before it was stored is visible afterwards.
    pub fn load(&self, at: usize) -> u16 {
        u16::from_le(self.with_number(at, |number| number.load(Acquire)))
    }

    pub fn store(&self, at: usize, value: u16) {
        self.with_number(at, |number| number.store(value.to_le(), Release));
    }

    pub fn set_bits(&self, at: usize, bits: u8) {
        // SAFETY: `access` vouches for the byte, and the reference ends with the call.
        self.access(at, 1, |byte| unsafe { AtomicU8::from_ptr(byte) }.fetch_or(bits, SeqCst));
    }

    fn with_number<T: Default>(&self, at: usize, work: impl FnOnce(&AtomicU16) -> T) -> T {
        assert!(self.is_aligned(at));
        // SAFETY: `access` vouches for the two bytes, they are aligned, and the reference ends with the call.
        self.access(at, 2, |number| work(unsafe { AtomicU16::from_ptr(number.cast()) }))
    }

    /// Gives `work` a pointer that is valid for `bytes`. Accesses are made in program order, which a crash relies on.
    #[inline]
    fn access<T: Default>(&self, at: usize, bytes: usize, work: impl FnOnce(*mut u8) -> T) -> T {
        assert!(at <= self.bytes && bytes <= self.bytes - at);
        if self.loss.0.load(Relaxed) {
            return T::default();
        }
        IN_USE.set(self);
        compiler_fence(SeqCst);
        let result = work(ptr::with_exposed_provenance_mut(self.start + at));
        compiler_fence(SeqCst);
        IN_USE.set(ptr::null());
        result
    }

    /// Says whether the address was in this mapping, and can be used now.
    fn replace_page(&self, address: usize) -> bool {
        let Some(at) = address.checked_sub(self.pages).filter(|&at| at < self.pages_bytes) else { return false };
        // First, so that another thread that reads the new page also sees the loss.
        self.loss.0.store(true, SeqCst);
        let page = ptr::with_exposed_provenance_mut(address - at % self.page_bytes);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the page belongs to this mapping, whose content may change at any time anyway.
        unsafe { mmap_anonymous(page, self.page_bytes, ACCESS, flags) }.is_ok()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped these pages, and no pointer to them outlives an access.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.pages), self.pages_bytes) };
        MAPPINGS.fetch_sub(1, Relaxed);
        MAPPED_BYTES.fetch_sub(self.pages_bytes, Relaxed);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`. The handler has the signature that SA_SIGINFO asks for, and uses only
    // atomics, a thread-local without a destructor, and system calls.
    unsafe {
        let (mut action, mut former): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        assert_eq!(libc::sigaction(libc::SIGBUS, &action, &mut former), 0);
        former
    }
}

extern "C" fn on_bus_error(signal: c_int, information: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes valid information, and IN_USE is set only while the interrupted code borrows a mapping.
    let (address, mapping) = unsafe { ((*information).si_addr().addr(), IN_USE.get().as_ref()) };
    if !mapping.is_some_and(|mapping| mapping.replace_page(address))
        && let Some(former) = FORMER_HANDLER.get()
    {
        // SAFETY: this handler was in place before. The fault is none of a guest's, and now happens again under it.
        unsafe { libc::sigaction(signal, former, ptr::null_mut()) };
    }
}
