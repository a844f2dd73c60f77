//! Whole messages with their file descriptors, on a socket that never blocks the core.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::error::Closed;
use crate::wire::{HEADER_BYTES, Header, TABLE_REGIONS_MAX};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(TABLE_REGIONS_MAX));

pub struct Message {
    pub header: Header,
    pub payload: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

pub struct Channel<'a> {
    socket: &'a UnixStream,
    /// The part of the next message that has come.
    received: Vec<u8>,
    files: Vec<OwnedFd>,
}

impl<'a> Channel<'a> {
    pub fn new(socket: &'a UnixStream) -> Self {
        Self { socket, received: Vec::new(), files: Vec::new() }
    }

    /// Loses nothing if it is dropped. It never reads beyond the message, since files belong to the bytes they came with.
    pub async fn receive(&mut self) -> Result<Message, Closed> {
        self.fill(HEADER_BYTES).await?;
        let header = Header::decode(&self.received)?;
        self.fill(HEADER_BYTES + header.payload_bytes).await?;
        let payload = std::mem::take(&mut self.received).split_off(HEADER_BYTES);
        Ok(Message { header, payload, files: std::mem::take(&mut self.files) })
    }

    async fn fill(&mut self, bytes: usize) -> Result<(), Closed> {
        while self.received.len() < bytes {
            let (mut part, mut space) =
                (vec![0; bytes - self.received.len()], [MaybeUninit::uninit(); ANCILLARY_BYTES]);
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            let read = || Ok(recvmsg(self.socket, &mut [IoSliceMut::new(&mut part)], &mut ancillary, flags)?);
            let read = self.socket.async_io(Interest::READABLE, read).await?;
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(files) = message {
                    self.files.extend(files);
                }
            }
            if read.bytes == 0 {
                return Err(Closed::Left);
            } else if read.flags.contains(ReturnFlags::CTRUNC) || self.files.len() > TABLE_REGIONS_MAX {
                return Err(Closed::Descriptors);
            }
            self.received.extend(&part[..read.bytes]);
        }
        Ok(())
    }

    pub async fn send(&self, mut message: &[u8], mut file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        while !message.is_empty() {
            let sent = self.socket.async_io(Interest::WRITABLE, || try_send(self.socket, message, file)).await?;
            (message, file) = (&message[sent..], None);
        }
        Ok(())
    }
}

/// Does not wait, even if the socket is a blocking one.
pub fn try_send(socket: impl AsFd, bytes: &[u8], file: Option<BorrowedFd>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
}
