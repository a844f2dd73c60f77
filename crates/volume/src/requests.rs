//! What a block protocol can ask of its attachment. Offsets and lengths are in bytes, and need no alignment.

use std::sync::atomic::Ordering;

use bytes::{BufMut, Bytes};
use futures_util::future::join_all;
use weft_disk::Buffer;
use weft_shard::Chunks;

use crate::call::{Once, Operation, Reply};
use crate::limits::SLOTS;
use crate::reservation::{Action, Outcome, Reservations};
use crate::{
    Attachment, COMPARED_BYTES_MAX, Error, PIECE_BYTES, REPEATED_BYTES_MAX, REQUEST_BYTES_MAX, Run, SECTOR_BYTES, merge,
};

impl Attachment {
    /// Exactly `bytes`, which are at most [`REQUEST_BYTES_MAX`].
    pub async fn read(&self, offset: u64, bytes: u32) -> Result<Chunks, Error> {
        if bytes <= PIECE_BYTES {
            return self.read_piece(offset, bytes).await;
        }
        let pieces = self.pieces(offset, bytes.into(), REQUEST_BYTES_MAX.into())?;
        let read = join_all(pieces.map(|(done, bytes)| self.read_piece(offset + done, bytes))).await;
        Ok(read.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    /// At most [`REQUEST_BYTES_MAX`]. Large data reaches the disk and the cache uncopied if it is aligned in memory, and
    /// is then kept, so it should share its buffer with nothing else.
    pub async fn write(&self, offset: u64, data: Bytes) -> Result<(), Error> {
        if data.len() <= PIECE_BYTES as usize {
            return self.write_piece(offset, data).await;
        }
        let pieces = self.pieces(offset, data.len() as u64, REQUEST_BYTES_MAX.into())?;
        // Copies, since one piece in the cache would pin the buffer of them all.
        let part = |done: u64, bytes: u32| own_copy(&data[done as usize..][..bytes as usize]);
        merge(join_all(pieces.map(|(done, bytes)| self.write_piece(offset + done, part(done, bytes)))).await)
    }

    /// Makes a range of any length a hole, in constant time. It also works in a full pool.
    pub async fn zero(&self, offset: u64, bytes: u64) -> Result<(), Error> {
        self.perform(Operation::Zero { offset, bytes }, Bytes::new()).await.map(drop)
    }

    /// Fills up to [`REPEATED_BYTES_MAX`] with one sector again and again, or any length if it holds only zeros.
    pub async fn repeat(&self, offset: u64, bytes: u64, sector: &[u8; SECTOR_BYTES as usize]) -> Result<(), Error> {
        if sector.iter().all(|&byte| byte == 0) {
            return self.zero(offset, bytes).await;
        }
        let pieces = self.pieces(offset, bytes, REPEATED_BYTES_MAX)?;
        let data = Bytes::from(sector.repeat(bytes.min(PIECE_BYTES.into()).div_ceil(SECTOR_BYTES.into()) as usize));
        for (done, bytes) in pieces {
            self.write_piece(offset + done, data.slice(..bytes as usize)).await?;
        }
        Ok(())
    }

    /// `data` is the expected bytes and then as many new ones, at most [`COMPARED_BYTES_MAX`] of each. No other change
    /// comes between the comparison and the write, through any node, and it happens once.
    pub async fn compare_and_write(&self, offset: u64, data: Bytes) -> Result<(), Error> {
        if data.len() > 2 * COMPARED_BYTES_MAX as usize {
            return Err(Error::TooLarge);
        }
        self.perform_once(|once| Operation::CompareAndWrite { offset, once }, data).await.map(drop)
    }

    /// The data and holes from `offset` on, to whole sectors. If the range has many, only its start is covered.
    pub async fn map(&self, offset: u64, bytes: u64) -> Result<Vec<Run>, Error> {
        match self.perform(Operation::Map { offset, bytes }, Bytes::new()).await? {
            Reply::Map(runs) => Ok(runs),
            _ => Err(mismatch()),
        }
    }

    pub async fn reservations(&self) -> Result<Reservations, Error> {
        match self.perform(Operation::Reservations, Bytes::new()).await? {
            Reply::Reservations(reservations) => Ok(*reservations),
            _ => Err(mismatch()),
        }
    }

    /// Applies the action for the client's nexus, once and durably.
    pub async fn reserve(&self, action: Action) -> Result<Outcome, Error> {
        match self.perform_once(|once| Operation::Reserve { action: action.into(), once }, Bytes::new()).await? {
            Reply::Reserved(_, outcome) => Ok(outcome),
            _ => Err(mismatch()),
        }
    }

    async fn read_piece(&self, offset: u64, bytes: u32) -> Result<Chunks, Error> {
        match self.perform(Operation::Read { offset, bytes }, Bytes::new()).await? {
            Reply::Data(chunks) => Ok(chunks),
            _ => Err(mismatch()),
        }
    }

    async fn write_piece(&self, offset: u64, data: Bytes) -> Result<(), Error> {
        self.perform(Operation::Write { offset }, data).await.map(drop)
    }

    async fn perform_once(&self, operation: impl FnOnce(Once) -> Operation, data: Bytes) -> Result<Reply, Error> {
        let slot = self.listing.next_slot.fetch_add(1, Ordering::Relaxed) % SLOTS;
        let _held = self.listing.slots[slot].lock().await;
        self.perform(operation(Once { slot: slot as u8, id: self.volumes.world.random() }), data).await
    }
}

fn own_copy(data: &[u8]) -> Bytes {
    let mut buffer = Buffer::with_capacity(data.len());
    buffer.put_slice(data);
    buffer.freeze()
}

fn mismatch() -> Error {
    Error::Damaged("the volume's owner gave the answer to another question".into())
}
