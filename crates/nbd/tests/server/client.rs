//! A blocking client that can also send what it should not.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use weft_nbd::wire::{
    BASE_ALLOCATION, Chunk, ClientFlags, Context, ContextRequest, DataHead, ErrorHead, Extent, Greeting, InfoRequest,
    OptionReply, OptionRequest, Request, SimpleReply, chunk, chunk_flag, command, option, option_reply, state,
};

use crate::node::PATIENCE;

pub struct Client {
    /// Any stream socket: only calls that all kinds have are used.
    pub stream: UnixStream,
}

/// An option's replies before the final one, or its error and the text.
pub type Replies = Result<Vec<Vec<u8>>, (u32, String)>;

pub fn request(command: u16, offset: u64, length: u32) -> Request {
    Request { flags: 0, command, cookie: offset ^ 0x5eed, offset, length }
}

impl Client {
    pub fn unannounced(socket: OwnedFd) -> Self {
        let client = Self { stream: socket.into() };
        client.stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(Greeting::decode(&mut &client.take(Greeting::BYTES)[..]), Some(Greeting { flags: 3 }));
        client
    }

    pub fn greet(socket: OwnedFd) -> Self {
        let client = Self::unannounced(socket);
        client.send(&[&ClientFlags { flags: 3 }.encode()]);
        client
    }

    pub fn send(&self, parts: &[&[u8]]) {
        (&self.stream).write_all(&parts.concat()).unwrap();
    }

    pub fn take(&self, bytes: usize) -> Vec<u8> {
        let mut taken = vec![0; bytes];
        (&self.stream).read_exact(&mut taken).unwrap();
        taken
    }

    /// Waits for the end, which must come before any more bytes.
    pub fn is_closed(&self) -> bool {
        let read = (&self.stream).read(&mut [0]);
        read.map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |bytes| bytes == 0)
    }

    pub fn send_option(&self, option: u32, data: &[u8]) {
        self.send(&[&OptionRequest { option, length: data.len() as u32 }.encode(), data]);
    }

    pub fn option(&self, option: u32, data: &[u8]) -> Replies {
        self.send_option(option, data);
        let mut replies = Vec::new();
        loop {
            let reply = OptionReply::decode(&mut &self.take(OptionReply::BYTES)[..]).unwrap();
            assert_eq!(reply.option, option);
            match (reply.kind, self.take(reply.length as usize)) {
                (option_reply::ACK, _) => return Ok(replies),
                (kind @ option_reply::ERR.., text) => return Err((kind, String::from_utf8(text).unwrap())),
                (_, data) => replies.push(data),
            }
        }
    }

    pub fn ask(&self, option: u32, name: &str) -> Replies {
        self.option(option, &InfoRequest { name: name.as_bytes(), wanted: Vec::new() }.encode())
    }

    pub fn structured(self, name: &str) -> Self {
        self.option(option::STRUCTURED_REPLY, &[]).unwrap();
        let request = ContextRequest { name: name.as_bytes(), queries: vec![BASE_ALLOCATION] };
        assert_eq!(self.option(option::SET_META_CONTEXT, &request.encode()).unwrap().len(), 1);
        self
    }

    pub fn go(self, name: &str) -> Self {
        self.ask(option::GO, name).unwrap();
        self
    }

    /// The cookie, and the payload or the error. A simple reply is taken to have `data_bytes` unless it is an error.
    pub fn reply(&self, data_bytes: u32) -> (u64, Result<Vec<u8>, u32>) {
        let mut head = self.take(SimpleReply::BYTES);
        if let Some(SimpleReply { error, cookie }) = SimpleReply::decode(&mut &head[..]) {
            return (cookie, if error == 0 { Ok(self.take(data_bytes as usize)) } else { Err(error) });
        }
        head.extend(self.take(Chunk::BYTES - SimpleReply::BYTES));
        let Chunk { flags, kind, cookie, length } = Chunk::decode(&mut &head[..]).unwrap();
        assert!(flags == chunk_flag::DONE || (flags, kind) == (0, chunk::OFFSET_DATA));
        let mut payload = &self.take(length as usize)[..];
        match kind {
            chunk::ERROR => {
                let ErrorHead { error, length } = ErrorHead::decode(&mut payload).unwrap();
                assert!(length > 0 && payload.len() == usize::from(length));
                return (cookie, Err(error));
            }
            chunk::OFFSET_DATA => {
                assert_eq!(request(0, DataHead::decode(&mut payload).unwrap().offset, 0).cookie, cookie)
            }
            chunk::BLOCK_STATUS => assert_eq!(Context::decode(&mut payload), Some(Context { id: 1 })),
            _ => assert_eq!((kind, length), (chunk::NONE, 0)),
        }
        let (last_cookie, end) = if flags == 0 { self.reply(0) } else { (cookie, Ok(Vec::new())) };
        assert_eq!(last_cookie, cookie);
        (cookie, end.map(|_| payload.to_vec()))
    }

    pub fn call(&self, request: Request, payload: &[u8]) -> Result<Vec<u8>, u32> {
        self.send(&[&request.encode(), payload]);
        let (cookie, outcome) = self.reply(if request.command == command::READ { request.length } else { 0 });
        assert_eq!(cookie, request.cookie);
        outcome
    }

    pub fn run(&self, command: u16, flags: u16, offset: u64, length: u32) -> Result<Vec<u8>, u32> {
        self.call(Request { flags, ..request(command, offset, length) }, &[])
    }

    pub fn read(&self, offset: u64, length: u32) -> Vec<u8> {
        self.run(command::READ, 0, offset, length).unwrap()
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), u32> {
        self.call(request(command::WRITE, offset, data.len() as u32), data).map(drop)
    }

    /// The length of each extent, and whether it is a hole.
    pub fn map(&self, flags: u16, offset: u64, length: u32) -> Vec<(u32, bool)> {
        let mut extents = &self.run(command::BLOCK_STATUS, flags, offset, length).unwrap()[..];
        let extents = std::iter::from_fn(|| Extent::decode(&mut extents));
        extents.map(|extent| (extent.length, extent.state == state::HOLE | state::ZERO)).collect()
    }
}
