//! What holds for any content of a guest's memory. The fuzz target runs the same.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use weft_vhost::wire::{Addresses, Region};
use weft_vhost::{Chain, Layout, Memory, Ring};

pub const RING_SIZE: u16 = 8;
pub const ADDRESSES: Addresses = Addresses { available: 0, used: 32, descriptors: 128 };
pub const REGION_BYTES: u64 = 512;
/// Two that touch, and one where addresses end. They follow each other in the file.
pub const REGIONS: [u64; 3] = [0, REGION_BYTES, u64::MAX - REGION_BYTES];
pub const MEMORY_BYTES: usize = REGIONS.len() * REGION_BYTES as usize;
/// The rest of the page that is mapped, which is not the guest's.
const BEYOND: [u8; 4096 - MEMORY_BYTES] = [0xee; _];
/// Buffers may lie on the ring, so a request can make new ones without end.
const REQUESTS_MAX: usize = 32;

/// The input is a byte of options and then the guest's memory. Gives the number of requests that were served.
///
/// A chain that is accepted has a status byte, every request is answered once, and only the guest's memory is written.
pub fn serve_ring(input: &[u8]) -> usize {
    let Some((&options, content)) = input.split_first() else { return 0 };
    let (has_event_index, keeps_order, is_wrapping) = (options & 1 != 0, options & 2 != 0, options & 4 != 0);
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&content[..content.len().min(MEMORY_BYTES)], 0).unwrap();
    file.write_all_at(&BEYOND, MEMORY_BYTES as u64).unwrap();
    let (mut memory, shared) = (Memory::default(), file.try_clone().unwrap().into());
    for (index, guest_address) in (0..).zip(REGIONS) {
        let file_offset = index * REGION_BYTES;
        memory
            .add(Region { guest_address, bytes: REGION_BYTES, user_address: file_offset, file_offset }, &shared)
            .unwrap();
    }
    let layout = Layout { size: RING_SIZE, addresses: ADDRESSES, base: if is_wrapping { u16::MAX } else { 0 } };
    let mut ring = Ring::open(0, layout, &memory, None, has_event_index).unwrap();
    ring.keep_order(keeps_order).unwrap();

    let mut heads = Vec::new();
    while heads.len() < REQUESTS_MAX
        && let Ok(Some(head)) = ring.peek()
        && let Ok(chain) = Chain::walk(head, |number| ring.descriptor(number), &memory)
    {
        ring.take(head);
        heads.push(head);
        echo(&chain, &memory);
    }
    for (index, &head) in heads.iter().enumerate().rev() {
        assert!(!keeps_order || ring.unshown() == 0, "request {index} was overtaken");
        ring.answer(head, 1).unwrap();
    }
    assert_eq!((ring.unanswered(), usize::from(ring.unshown())), (0, heads.len()));
    assert_eq!(usize::from(ring.base().wrapping_sub(layout.base)), heads.len());
    ring.show().and_then(|_| ring.ask_for_kick()).unwrap();

    let mut beyond = BEYOND;
    file.read_exact_at(&mut beyond, MEMORY_BYTES as u64).unwrap();
    assert!(beyond == BEYOND);
    heads.len()
}

/// Copies the start of the readable buffers to the writable ones, and writes a status.
fn echo(Chain { readable, writable, is_in_memory, .. }: &Chain, memory: &Memory) {
    let bytes = readable.bytes.min(MEMORY_BYTES);
    let mut data = Vec::with_capacity(bytes);
    readable.copy_out(memory, 0..bytes, &mut data);
    assert!(data.len() == bytes || !is_in_memory);
    writable.copy_in(memory, 0, &data[..data.len().min(writable.bytes - 1)]);
    writable.copy_in(memory, writable.bytes - 1, &[1]);
    let mut status = Vec::with_capacity(1);
    writable.copy_out(memory, writable.bytes - 1..writable.bytes, &mut status);
    assert_eq!(status, [1]);
}
