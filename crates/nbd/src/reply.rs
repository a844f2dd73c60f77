//! Encodes the outcome of a request as one simple reply or one chunk.

use weft_socket::{Closed, SendQueue};
use weft_volume::{Chunks, Error, PieceError, Run};

use crate::handshake::ALLOCATION_CONTEXT;
use crate::limits::MESSAGE_BYTES_MAX;
use crate::wire::error::{EINVAL, EIO, ENOSPC, EOVERFLOW, EPERM};
use crate::wire::{Chunk, DataHead, ErrorHead, Extent, Request, SimpleReply, chunk, chunk_flag, command, state};

pub enum Answer {
    Done,
    /// All that a read asked for, and not nothing.
    Data(Chunks),
    Map(Vec<Run>),
}

#[derive(Clone)]
pub enum Fault {
    Invalid(&'static str),
    Volume(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Volume(error)
    }
}

impl PieceError for Fault {
    fn is_ended(&self) -> bool {
        matches!(self, Self::Volume(error) if error.is_ended())
    }
}

pub struct Reply<'a> {
    pub output: &'a mut SendQueue,
    pub request: &'a Request,
    pub is_structured: bool,
}

impl Reply<'_> {
    /// Fails if there must be no reply.
    pub fn send(mut self, outcome: Result<Answer, Fault>) -> Result<(), Closed> {
        let command = self.request.command;
        match outcome {
            Ok(Answer::Done) if self.is_structured && command == command::READ => self.chunk(chunk::NONE, &[], 0),
            Ok(Answer::Done) => self.simple(0),
            Ok(Answer::Data(data)) => {
                self.begin_data(chunk_flag::DONE);
                self.output.share(&data);
            }
            Ok(Answer::Map(runs)) => {
                self.chunk(chunk::BLOCK_STATUS, &ALLOCATION_CONTEXT.encode(), runs.len() * Extent::BYTES);
                for Run { bytes, is_hole } in runs {
                    let state = if is_hole { state::HOLE | state::ZERO } else { 0 };
                    self.output.put(&Extent { length: bytes as u32, state }.encode());
                }
            }
            Err(Fault::Invalid(text)) => self.error(EINVAL, text),
            Err(Fault::Volume(error)) => {
                let number = match error {
                    Error::Ended(ending) => return Err(Closed::because(ending)),
                    Error::OutOfRange if matches!(command, command::WRITE | command::WRITE_ZEROES) => ENOSPC,
                    Error::TooLarge if self.is_structured && command == command::READ => EOVERFLOW,
                    Error::OutOfRange | Error::TooLarge => EINVAL,
                    Error::NoSpace => ENOSPC,
                    Error::Denied(_) => EPERM,
                    _ => EIO,
                };
                self.error(number, &error.to_string());
            }
        }
        Ok(())
    }

    /// What precedes all the data of a read. Without DONE in `flags`, a structured reply needs another chunk.
    pub fn begin_data(&mut self, flags: u16) {
        if !self.is_structured {
            return self.simple(0);
        }
        let Request { cookie, offset, length, .. } = *self.request;
        let length = DataHead::BYTES as u32 + length;
        self.output.put(&Chunk { flags, kind: chunk::OFFSET_DATA, cookie, length }.encode());
        self.output.put(&DataHead { offset }.encode());
    }

    fn error(&mut self, error: u32, text: &str) {
        if !self.is_structured {
            return self.simple(error);
        }
        let text = &text[..text.floor_char_boundary(MESSAGE_BYTES_MAX)];
        self.chunk(chunk::ERROR, &ErrorHead { error, length: text.len() as u16 }.encode(), text.len());
        self.output.put(text.as_bytes());
    }

    fn simple(&mut self, error: u32) {
        self.output.put(&SimpleReply { error, cookie: self.request.cookie }.encode());
    }

    fn chunk(&mut self, kind: u16, head: &[u8], following_bytes: usize) {
        let (cookie, length) = (self.request.cookie, (head.len() + following_bytes) as u32);
        self.output.put(&Chunk { flags: chunk_flag::DONE, kind, cookie, length }.encode());
        self.output.put(head);
    }
}
