//! A guest's memory and its virtio driver, set up in QEMU's order. It sleeps on interrupts and kicks only when asked to,
//! so a wrong suppression of either makes a test hang.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::front::*;

pub const LOG_ALL: u64 = 1 << 26;
pub const EVENT_IDX: u64 = 1 << 29;
/// Also indirect descriptors, protocol features and version 1.
pub const USUAL_FEATURES: u64 = EVENT_IDX | 1 << 28 | 1 << 30 | 1 << 32;

pub const MEMORY_BYTES: u64 = 128 << 20;
/// Where the front end pretends to have mapped the guest's address 0.
pub const USER_ADDRESS: u64 = 0x7f00_0000_0000;
pub const RING_SIZE: u16 = 128;
/// Below it lie the rings.
const HEAP: u64 = 1 << 20;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const OK: u8 = 0;
pub const IOERR: u8 = 1;
pub const UNSUPP: u8 = 2;
/// What buffers hold before the device writes to them.
pub const UNTOUCHED: u8 = 0xee;

/// An address, a length and flags.
pub type Buffer = (u64, u32, u16);

pub struct Guest {
    pub front: Front,
    pub memory: File,
    pub features: u64,
    pub queues: Vec<Queue>,
    /// The one that is driven.
    pub current: usize,
    /// The record of requests in flight, and its description.
    pub record: (File, Vec<u8>),
    heap: u64,
}

pub struct Queue {
    pub table: u64,
    pub available: u64,
    pub used: u64,
    pub kick: File,
    pub call: File,
    pub error: File,
    pub offered: u16,
    pub reaped: u16,
    next_descriptor: u16,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub head: u16,
    pub data: u64,
    pub status: u64,
}

pub fn descriptor((address, bytes, flags): Buffer, next: u16) -> Vec<u8> {
    [&address.to_le_bytes()[..], &bytes.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()].concat()
}

/// The descriptors of a chain that begins at `first` in its table.
pub fn linked(first: u16, buffers: &[Buffer]) -> Vec<u8> {
    let link = |(index, &(address, bytes, flags)): (usize, &Buffer)| {
        descriptor((address, bytes, flags | u16::from(index + 1 < buffers.len())), first + index as u16 + 1)
    };
    buffers.iter().enumerate().flat_map(link).collect()
}

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

/// Of the guest's one file, at the same offset.
pub fn region(address: u64, bytes: u64) -> Vec<u8> {
    longs(&[address, bytes, USER_ADDRESS + address, address])
}

impl Guest {
    pub fn boot(front: Front, features: u64, queues: u16) -> Self {
        let layout = [&longs(&[0, 0])[..], &queues.to_ne_bytes(), &RING_SIZE.to_ne_bytes(), &[0; 4]].concat();
        front.send(&message(GET_INFLIGHT_FD, VERSION, &layout), &[]);
        let (layout, record) = front.reply(GET_INFLIGHT_FD);
        let queue = |table: u64| {
            let (available, used, kick, call, error) = (table + 0x1000, table + 0x2000, event(), event(), event());
            Queue { table, available, used, kick, call, error, offered: 0, reaped: 0, next_descriptor: 0 }
        };
        let (queues, record) = ((0..queues).map(|it| queue(u64::from(it) << 14)).collect(), (record.unwrap(), layout));
        let guest = Self { front, memory: memory_file(MEMORY_BYTES), features, queues, current: 0, record, heap: HEAP };
        guest.start();
        guest
    }

    /// Like QEMU after it has lost a back end, it takes each ring's used index as its base.
    pub fn start(&self) {
        self.front.tell(SET_FEATURES, &longs(&[self.features]), &[]);
        self.front.tell(SET_INFLIGHT_FD, &self.record.1, &[&self.record.0]);
        self.front.tell(SET_MEM_TABLE, &[words(&[1, 0]), region(0, MEMORY_BYTES)].concat(), &[&self.memory]);
        for (index, queue) in (0..).zip(&self.queues) {
            self.front.tell(SET_VRING_NUM, &words(&[index, RING_SIZE.into()]), &[]);
            self.front.tell(SET_VRING_BASE, &words(&[index, self.number(queue.used + 2).into()]), &[]);
            self.set_addresses(index, None);
            self.front.tell(SET_VRING_KICK, &longs(&[index.into()]), &[&queue.kick]);
            self.front.tell(SET_VRING_ERR, &longs(&[index.into()]), &[&queue.error]);
            self.front.tell(SET_VRING_ENABLE, &words(&[index, 1]), &[]);
            self.front.tell(SET_VRING_CALL, &longs(&[index.into()]), &[&queue.call]);
        }
    }

    pub fn set_addresses(&self, index: u32, logged: Option<u64>) {
        let queue = &self.queues[index as usize];
        let parts = longs(&[queue.table, queue.used, queue.available].map(|address| USER_ADDRESS + address));
        let payload = [words(&[index, logged.is_some().into()]), parts, longs(&[logged.unwrap_or(0)])].concat();
        self.front.tell(SET_VRING_ADDR, &payload, &[]);
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.front.tell(SET_VRING_ENABLE, &words(&[self.current as u32, is_enabled.into()]), &[]);
    }

    pub fn queue(&self) -> &Queue {
        &self.queues[self.current]
    }

    pub fn poke(&self, address: u64, data: &[u8]) {
        self.memory.write_all_at(data, address).unwrap();
    }

    pub fn peek(&self, address: u64, bytes: usize) -> Vec<u8> {
        let mut data = vec![0; bytes];
        self.memory.read_exact_at(&mut data, address).unwrap();
        data
    }

    pub fn number(&self, address: u64) -> u16 {
        u16::from_le_bytes(self.peek(address, 2).try_into().unwrap())
    }

    /// Puts the data on pages of its own.
    pub fn place(&mut self, data: &[u8], flags: u16) -> Buffer {
        let address = self.heap;
        self.heap += (data.len() as u64 + 1).next_multiple_of(4096);
        self.poke(address, data);
        (address, data.len() as u32, flags)
    }

    /// Gives the first one's number. Descriptors are used round and round.
    pub fn describe(&mut self, buffers: &[Buffer]) -> u16 {
        let (queue, count) = (&mut self.queues[self.current], buffers.len() as u16);
        let head = if queue.next_descriptor + count > RING_SIZE { 0 } else { queue.next_descriptor };
        queue.next_descriptor = head + count;
        self.poke(self.queue().table + u64::from(head) * 16, &linked(head, buffers));
        head
    }

    pub fn offer(&mut self, head: u16) {
        let &Queue { available, used, offered, .. } = self.queue();
        self.poke(available + 4 + u64::from(offered % RING_SIZE) * 2, &head.to_le_bytes());
        let set_index = || self.poke(available + 2, &offered.wrapping_add(1).to_le_bytes());
        if offered % 256 == 255 {
            // A write to the file may change the index's two bytes one by one.
            self.set_enabled(false);
            set_index();
            self.set_enabled(true);
        } else {
            set_index();
        }
        self.queues[self.current].offered = offered.wrapping_add(1);
        fence(SeqCst);
        let is_wanted = match self.features & EVENT_IDX {
            0 => self.number(used) & 1 == 0,
            _ => self.number(used + 4 + u64::from(RING_SIZE) * 8) == offered,
        };
        if is_wanted {
            self.kick();
        }
    }

    pub fn kick(&self) {
        (&self.queue().kick).write_all(&1u64.to_ne_bytes()).unwrap();
    }

    /// Waits for the next answer, and gives its head and length.
    #[track_caller]
    pub fn reap(&mut self) -> (u16, u32) {
        let &Queue { available, used, reaped, .. } = self.queue();
        self.poke(available + 4 + u64::from(RING_SIZE) * 2, &reaped.to_le_bytes());
        fence(SeqCst);
        while self.number(used + 2) == reaped {
            await_event(&self.queue().call);
        }
        self.queues[self.current].reaped = reaped.wrapping_add(1);
        let entry = used + 4 + u64::from(reaped % RING_SIZE) * 8;
        (self.number(entry), u32::from_le_bytes(self.peek(entry + 4, 4).try_into().unwrap()))
    }

    /// Sends a chain whose last byte is the status, and gives that.
    #[track_caller]
    pub fn perform(&mut self, buffers: &[Buffer]) -> u8 {
        let (head, &(address, bytes, _)) = (self.describe(buffers), buffers.last().unwrap());
        self.offer(head);
        assert_eq!(self.reap().0, head);
        self.peek(address + u64::from(bytes) - 1, 1)[0]
    }

    /// A header, the data and a status, as Linux makes them. It is not offered yet.
    pub fn prepare(&mut self, kind: u32, sector: u64, data: &[u8], flags: u16) -> Request {
        let buffers = [self.place(&header(kind, sector), 0), self.place(data, flags), self.place(&[UNTOUCHED], WRITE)];
        Request { head: self.describe(&buffers), data: buffers[1].0, status: buffers[2].0 }
    }

    pub fn begin_write(&mut self, offset: u64, data: &[u8]) -> Request {
        let request = self.prepare(OUT, offset / 512, data, 0);
        self.offer(request.head);
        request
    }

    pub fn begin_read(&mut self, offset: u64, bytes: usize) -> Request {
        let request = self.prepare(IN, offset / 512, &vec![UNTOUCHED; bytes], WRITE);
        self.offer(request.head);
        request
    }

    pub fn status(&self, request: Request) -> u8 {
        self.peek(request.status, 1)[0]
    }

    /// Gives the status, and what the data's buffer holds then.
    #[track_caller]
    pub fn request(&mut self, kind: u32, sector: u64, data: &[u8], flags: u16) -> (u8, Vec<u8>) {
        let request = self.prepare(kind, sector, data, flags);
        self.offer(request.head);
        assert_eq!(self.reap().0, request.head);
        (self.status(request), self.peek(request.data, data.len()))
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) {
        let request = self.begin_write(offset, data);
        assert_eq!((self.reap(), self.status(request)), ((request.head, 1), OK));
    }

    #[track_caller]
    pub fn read(&mut self, offset: u64, bytes: usize) -> Vec<u8> {
        let request = self.begin_read(offset, bytes);
        assert_eq!((self.reap(), self.status(request)), ((request.head, bytes as u32 + 1), OK));
        self.peek(request.data, bytes)
    }

    /// Whether the first queue has that request on record.
    pub fn is_in_flight(&self, head: u16) -> bool {
        let mut flag = [0];
        self.record.0.read_exact_at(&mut flag, 16 + u64::from(head) * 16).unwrap();
        flag == [1]
    }
}
