//! The virtio block device: its features, its configuration and its requests.

use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, BufMut, Bytes};
use weft_disk::Buffer;
use weft_socket::LARGE_RECORD_BYTES;
use weft_volume::{
    Attachment, Chunks, Error, PHYSICAL_SECTOR_BYTES, PIECE_BYTES, PieceError, REQUEST_BYTES_MAX, SECTOR_BYTES,
};

use crate::chain::{Buffers, Chain};
use crate::error::Closed;
use crate::limits::{PIECES_AT_ONCE, QUEUES_MAX, SEGMENT_BYTES_MAX, SEGMENTS_MAX, ZEROED_SECTORS_MAX};
use crate::memory::{Log, Memory};
use crate::prefetch::prefetch;
use crate::wire::CONFIG_BYTES_MAX;

const SIZE_MAX: u64 = 1 << 1;
const SEG_MAX: u64 = 1 << 2;
const BLK_SIZE: u64 = 1 << 6;
const FLUSH: u64 = 1 << 9;
const TOPOLOGY: u64 = 1 << 10;
const CONFIG_WCE: u64 = 1 << 11;
const MQ: u64 = 1 << 12;
const DISCARD: u64 = 1 << 13;
const WRITE_ZEROES: u64 = 1 << 14;
pub const FEATURES: u64 = SIZE_MAX | SEG_MAX | BLK_SIZE | FLUSH | TOPOLOGY | CONFIG_WCE | MQ | DISCARD | WRITE_ZEROES;

const T_IN: u32 = 0;
const T_OUT: u32 = 1;
const T_FLUSH: u32 = 4;
const T_GET_ID: u32 = 8;
const T_DISCARD: u32 = 11;
const T_WRITE_ZEROES: u32 = 13;

const S_OK: u8 = 0;
const S_IOERR: u8 = 1;
const S_UNSUPP: u8 = 2;

const HEADER_BYTES: usize = 16;
/// A range to discard or to zero.
const RANGE_BYTES: usize = 16;
const UNMAP: u32 = 1;
const ID_BYTES: usize = 20;

/// `virtio_blk_config`, and zeros for the fields that later versions add.
pub fn configuration(size_bytes: u64) -> [u8; CONFIG_BYTES_MAX] {
    let (mut space, physical_sectors) = ([0; CONFIG_BYTES_MAX], PHYSICAL_SECTOR_BYTES / SECTOR_BYTES);
    let mut fields = &mut space[..];
    fields.put_u64_le(size_bytes / u64::from(SECTOR_BYTES)); // capacity
    fields.put_u32_le(SEGMENT_BYTES_MAX); // size_max
    fields.put_u32_le(SEGMENTS_MAX); // seg_max
    fields.put_u32_le(0); // geometry
    fields.put_u32_le(SECTOR_BYTES); // blk_size
    fields.put_slice(&[physical_sectors.ilog2() as u8, 0]); // physical_block_exp, alignment_offset
    fields.put_u16_le(physical_sectors as u16); // min_io_size
    fields.put_u32_le(0); // opt_io_size
    fields.put_u16_le(0); // writeback
    fields.put_u16_le(QUEUES_MAX); // num_queues
    fields.put_u32_le(ZEROED_SECTORS_MAX); // max_discard_sectors
    fields.put_u32_le(1); // max_discard_seg
    fields.put_u32_le(physical_sectors); // discard_sector_alignment
    fields.put_u32_le(ZEROED_SECTORS_MAX); // max_write_zeroes_sectors
    fields.put_u32_le(1); // max_write_zeroes_seg
    fields.put_u8(1); // write_zeroes_may_unmap
    space
}

enum Failure {
    Status(u8),
    Closed(Closed),
}

const INVALID: Failure = Failure::Status(S_IOERR);

impl PieceError for Failure {
    fn is_ended(&self) -> bool {
        matches!(self, Self::Closed(_))
    }
}

impl From<Closed> for Failure {
    fn from(closed: Closed) -> Self {
        Self::Closed(closed)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Ended(ending) => Self::Closed(ending.into()),
            _ => Self::Status(S_IOERR),
        }
    }
}

/// A request that needs no more of the volume.
pub struct Done {
    pub chain: Chain,
    memory: Rc<Memory>,
    /// Of a read in one piece.
    data: Chunks,
    /// Of the writable buffers before the status, from their start.
    touched_bytes: usize,
    status: u8,
}

impl Done {
    pub fn prefetch(&self) {
        self.data.iter().take(1).for_each(|chunk| prefetch(chunk));
    }

    /// Writes the data and the status to the guest's memory.
    pub fn deliver(&self) {
        let writable = &self.chain.writable;
        copy_chunks(writable, &self.memory, 0, &self.data);
        writable.copy_in(&self.memory, writable.bytes - 1, &[self.status]);
    }

    /// The writable bytes that have a new value, up to the first that may not.
    pub fn written_bytes(&self) -> u32 {
        let data_bytes = if self.status == S_OK { self.touched_bytes } else { 0 };
        (data_bytes + usize::from(data_bytes + 1 == self.chain.writable.bytes)) as u32
    }

    pub fn mark(&self, log: &Log) -> Result<(), Closed> {
        let writable = &self.chain.writable;
        writable.mark(log, 0..self.touched_bytes)?;
        writable.mark(log, writable.bytes - 1..writable.bytes)
    }
}

/// What the request may hold of the node's memory while it runs.
pub fn buffer_bytes(chain: &Chain) -> usize {
    chain.list_bytes() + (chain.readable.bytes + chain.writable.bytes).min(PIECES_AT_ONCE * PIECE_BYTES as usize)
}

pub async fn perform(disk: &Attachment, memory: Rc<Memory>, chain: Chain) -> Result<Done, Closed> {
    let (mut touched_bytes, mut data) = (0, Chunks::default());
    let status = match (Request { disk, memory: &memory, chain: &chain }).run(&mut touched_bytes, &mut data).await {
        Ok(()) => S_OK,
        Err(Failure::Status(status)) => status,
        Err(Failure::Closed(closed)) => return Err(closed),
    };
    Ok(Done { chain, memory, data, touched_bytes, status })
}

fn copy_chunks(buffers: &Buffers, memory: &Memory, mut start: usize, chunks: &Chunks) {
    for chunk in chunks {
        buffers.copy_in(memory, start, chunk);
        start += chunk.len();
    }
}

#[derive(Clone, Copy)]
struct Request<'a> {
    disk: &'a Attachment,
    memory: &'a Memory,
    chain: &'a Chain,
}

impl Request<'_> {
    async fn run(self, touched_bytes: &mut usize, data: &mut Chunks) -> Result<(), Failure> {
        let Chain { readable, writable, is_in_memory, .. } = self.chain;
        let given_bytes = readable.bytes.checked_sub(HEADER_BYTES).filter(|_| *is_in_memory).ok_or(INVALID)?;
        let mut header = &self.fields::<HEADER_BYTES>(0)?[..];
        let (kind, _priority, sector) = (header.get_u32_le(), header.get_u32_le(), header.get_u64_le());
        match (kind, given_bytes, writable.bytes - 1) {
            (T_IN, 0, bytes) | (T_OUT, bytes, 0) => {
                if bytes > REQUEST_BYTES_MAX as usize || !bytes.is_multiple_of(SECTOR_BYTES as usize) {
                    return Err(INVALID);
                }
                *touched_bytes = writable.bytes - 1;
                match bytes <= PIECE_BYTES as usize {
                    true if kind == T_IN => {
                        *data = self.disk.read(offset_of(sector)?, bytes as u32).await?;
                        Ok(())
                    }
                    true => self.transfer(kind, offset_of(sector)?, 0..bytes).await,
                    false => Box::pin(self.transfer_pieces(kind, offset_of(sector)?, bytes)).await,
                }
            }
            // Every write that has been answered is durable.
            (T_FLUSH, 0, 0) => Ok(()),
            (T_GET_ID, 0, bytes) => {
                *touched_bytes = bytes.min(ID_BYTES);
                let id = format!("{:032x}", self.disk.listing().description().serial);
                writable.copy_in(self.memory, 0, &id.as_bytes()[..*touched_bytes]);
                Ok(())
            }
            (T_DISCARD | T_WRITE_ZEROES, RANGE_BYTES, 0) => Box::pin(self.zero(kind)).await,
            (T_IN | T_OUT | T_FLUSH | T_GET_ID | T_DISCARD | T_WRITE_ZEROES, ..) => Err(INVALID),
            _ => Err(Failure::Status(S_UNSUPP)),
        }
    }

    fn fields<const BYTES: usize>(self, start: usize) -> Result<[u8; BYTES], Closed> {
        let mut fields = [0; BYTES];
        self.chain.readable.copy_out(self.memory, start..start + BYTES, &mut &mut fields[..]);
        self.memory.loss.check().map(|()| fields)
    }

    /// Moves `part` of the request's data, which as a whole begins at `offset` in the volume.
    async fn transfer(self, kind: u32, offset: u64, part: Range<usize>) -> Result<(), Failure> {
        let offset = offset + part.start as u64;
        if kind == T_OUT {
            return Ok(self.disk.write(offset, self.own_copy(part)?).await?);
        }
        copy_chunks(&self.chain.writable, self.memory, part.start, &self.disk.read(offset, part.len() as u32).await?);
        Ok(())
    }

    async fn transfer_pieces(self, kind: u32, offset: u64, bytes: usize) -> Result<(), Failure> {
        let piece = |done: u64, bytes: u32| self.transfer(kind, offset, done as usize..done as usize + bytes as usize);
        self.disk.in_pieces(offset, bytes as u32, PIECES_AT_ONCE, piece).await
    }

    /// The guest may change its buffers at any time, so what is checksummed must be a copy.
    fn own_copy(self, part: Range<usize>) -> Result<Bytes, Closed> {
        let (readable, range) = (&self.chain.readable, HEADER_BYTES + part.start..HEADER_BYTES + part.end);
        let data = if part.len() >= LARGE_RECORD_BYTES {
            let mut buffer = Buffer::with_capacity(part.len());
            readable.copy_out(self.memory, range, &mut buffer);
            buffer.freeze()
        } else {
            let mut buffer = Vec::with_capacity(part.len());
            readable.copy_out(self.memory, range, &mut buffer);
            buffer.into()
        };
        self.memory.loss.check().map(|()| data)
    }

    async fn zero(self, kind: u32) -> Result<(), Failure> {
        let mut range = &self.fields::<RANGE_BYTES>(HEADER_BYTES)?[..];
        let (sector, sectors, flags) = (range.get_u64_le(), range.get_u32_le(), range.get_u32_le());
        if flags != 0 && (kind, flags) != (T_WRITE_ZEROES, UNMAP) {
            return Err(Failure::Status(S_UNSUPP));
        }
        Ok(self.disk.zero(offset_of(sector)?, offset_of(sectors.into())?).await?)
    }
}

fn offset_of(sector: u64) -> Result<u64, Failure> {
    sector.checked_mul(SECTOR_BYTES.into()).ok_or(INVALID)
}
