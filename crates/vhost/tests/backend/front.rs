//! A front end's socket, written from the specification and not from the back end's own types.

use std::fs::File;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, RecvAncillaryMessage, RecvFlags, SendAncillaryMessage, SendFlags};

use crate::PATIENCE;

pub const GET_FEATURES: u32 = 1;
pub const SET_FEATURES: u32 = 2;
pub const SET_MEM_TABLE: u32 = 5;
pub const SET_LOG_BASE: u32 = 6;
pub const SET_VRING_NUM: u32 = 8;
pub const SET_VRING_ADDR: u32 = 9;
pub const SET_VRING_BASE: u32 = 10;
pub const GET_VRING_BASE: u32 = 11;
pub const SET_VRING_KICK: u32 = 12;
pub const SET_VRING_CALL: u32 = 13;
pub const SET_VRING_ERR: u32 = 14;
pub const SET_VRING_ENABLE: u32 = 18;
pub const SET_BACKEND_REQ_FD: u32 = 21;
pub const GET_CONFIG: u32 = 24;
pub const GET_INFLIGHT_FD: u32 = 31;
pub const SET_INFLIGHT_FD: u32 = 32;
pub const ADD_MEM_REG: u32 = 37;
pub const REM_MEM_REG: u32 = 38;

pub const VERSION: u32 = 1;
pub const NEED_REPLY: u32 = 8;

pub struct Front {
    pub socket: UnixStream,
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub fn longs(longs: &[u64]) -> Vec<u8> {
    longs.iter().flat_map(|long| long.to_ne_bytes()).collect()
}

pub fn message(request: u32, flags: u32, payload: &[u8]) -> Vec<u8> {
    [&words(&[request, flags, payload.len() as u32]), payload].concat()
}

pub fn memory_file(bytes: u64) -> File {
    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(bytes).unwrap();
    file
}

/// A blocking one, as libblkio's are.
pub fn event() -> File {
    eventfd(0, EventfdFlags::CLOEXEC).unwrap().into()
}

#[track_caller]
pub fn await_event(mut event: &File) {
    let patience = PATIENCE.try_into().unwrap();
    assert_eq!(poll(&mut [PollFd::new(event, PollFlags::IN)], Some(&patience)), Ok(1), "no signal came");
    event.read_exact(&mut [0; 8]).unwrap();
}

impl Front {
    pub fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket }
    }

    pub fn send(&self, bytes: &[u8], files: &[&File]) {
        let files: Vec<BorrowedFd> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); 256];
        let mut ancillary = net::SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(&files)));
        net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL).unwrap();
    }

    #[track_caller]
    pub fn reply(&self, request: u32) -> (Vec<u8>, Option<File>) {
        let (mut header, mut space) = ([0; 12], [MaybeUninit::uninit(); 64]);
        let mut ancillary = net::RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut header)], &mut ancillary, RecvFlags::WAITALL).unwrap();
        assert_eq!(header[..8], words(&[request, VERSION | 4]));
        let mut payload = vec![0; u32::from_ne_bytes(header[8..].try_into().unwrap()) as usize];
        (&self.socket).read_exact(&mut payload).unwrap();
        let file = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        (payload, file.map(File::from))
    }

    #[track_caller]
    pub fn ask(&self, request: u32, payload: &[u8], files: &[&File]) -> Vec<u8> {
        self.send(&message(request, VERSION | NEED_REPLY, payload), files);
        self.reply(request).0
    }

    #[track_caller]
    pub fn tell(&self, request: u32, payload: &[u8], files: &[&File]) {
        assert_eq!(self.ask(request, payload, files), [0; 8], "request {request}");
    }

    #[track_caller]
    pub fn assert_refuses(&self, request: u32, payload: &[u8], files: &[&File]) {
        assert_eq!(self.ask(request, payload, files), longs(&[1]), "request {request} with {payload:?}");
        self.assert_closed();
    }

    #[track_caller]
    pub fn assert_closed(&self) {
        let read = (&self.socket).read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(read, Ok(0) | Err(ErrorKind::ConnectionReset)), "{read:?}");
    }
}
