//! What a node does with the replicas on its own disks, for any owner.
//!
//! Only the epoch that has a replica's permit can append to it. Permits live in memory, so a restart fences every
//! replica, and a fence needs no write to outlast one. A file is made only while this node's view of the coordinator
//! lists it, so a request that comes late leaves none behind.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::{BufMut, Bytes};
use tokio::sync::RwLock;
use weft_disk::{Buffer, File, Flush, is_aligned};

use crate::append::{APPEND_BYTES_MAX, Draft, Header, Kind, SECTOR};
use crate::catalogue::State;
use crate::request::{Fault, Operation};
use crate::store::Store;
use crate::{Extent, label};

/// Small enough that a journal write behind one of them hardly waits.
const ZEROING_BYTES: u32 = 256 << 10;
const SEARCH_BYTES: u32 = 1 << 20;

/// Read-locked by each write to a replica, and write-locked to change who may write.
pub(crate) type Gate = Arc<RwLock<Option<Permit>>>;

pub(crate) struct Permit {
    epoch: u32,
    file: Arc<dyn File>,
    /// No append reaches past this.
    end: AtomicU32,
}

/// A length and a body, as far as the operation has them.
pub(crate) type Outcome = Result<(u32, Bytes), Fault>;

/// An extent on one local disk.
#[derive(Clone, Copy)]
pub(crate) struct Replica<'a> {
    pub extent: &'a Extent,
    pub store: &'a Store,
}

impl Replica<'_> {
    pub async fn perform(self, operation: Operation, body: Vec<Bytes>) -> Outcome {
        let length = match operation {
            Operation::Read { offset, bytes, is_background } => {
                return Ok((0, self.read(offset, bytes, is_background).await?));
            }
            Operation::Fence { epoch } => return Ok((Box::pin(self.fence(epoch)).await?, Bytes::new())),
            _ if !self.may_write() => Err(Fault::Io(format!("disk {:?} takes no writes", self.store.disk.name()))),
            _ if !body.iter().all(|part| is_aligned(part)) => Err(Fault::Refused),
            Operation::Create { epoch, is_zeroed } => Box::pin(self.create(epoch, is_zeroed)).await,
            Operation::Append { epoch, offset } => self.append(epoch, offset, body).await,
            Operation::Confirm { epoch } => permitted(&*self.gate().read().await, epoch).map(drop),
            Operation::Seal { epoch, length, acknowledged, file_bytes } => {
                let gate = self.gate();
                let mut permit = gate.write().await;
                let file = permitted(&permit, epoch)?.file.clone();
                *permit = None;
                self.blamed(Box::pin(self.mark(&*file, length, acknowledged, file_bytes))).await
            }
            Operation::Mend { offset } => Box::pin(self.mend(offset, body)).await,
        };
        length.map(|()| (0, Bytes::new()))
    }

    pub async fn read(self, offset: u32, bytes: u32, is_background: bool) -> Result<Bytes, Fault> {
        if !offset.is_multiple_of(SECTOR) || !bytes.is_multiple_of(SECTOR) || bytes as usize > 2 * APPEND_BYTES_MAX {
            return Err(Fault::Refused);
        } else if !is_background {
            self.extent.shared.note_client();
        }
        let read = async { self.store.open(self.extent.id).await?.read(offset.into(), bytes as usize).await };
        read.await.map_err(|error| self.store.fault(&error))
    }

    pub fn gate(self) -> Gate {
        self.store.gates.lock().entry(self.extent.id).or_default().clone()
    }

    pub async fn blamed<T>(self, change: impl Future<Output = io::Result<T>>) -> Result<T, Fault> {
        change.await.map_err(|error| {
            let fault = self.store.blame(&error);
            self.extent.shared.pool.summarise();
            fault
        })
    }

    pub async fn has_label(self) -> bool {
        let sector = self.read(0, SECTOR, true).await.unwrap_or_default();
        label::decode(&sector).is_ok_and(|label: label::ReplicaLabel| label == self.extent.label())
    }

    /// Makes the file's name and label durable, and all that was written to it.
    pub async fn label(self, file: &dyn File) -> io::Result<()> {
        file.write(0, vec![label::encode(&self.extent.label())], Flush::Later).await?;
        file.flush().await?;
        self.store.disk.flush().await
    }

    /// The mark is flushed before the file is cut, so that a cut file without one always means a loss.
    pub async fn mark(self, file: &dyn File, length: u32, acknowledged: u32, file_bytes: u32) -> io::Result<()> {
        let mark = Draft::new(Kind::Seal, &[], &[]).encode(self.extent.site(length), acknowledged);
        file.write(length.into(), mark, Flush::Now).await?;
        if file_bytes == length + SECTOR { self.store.resize(self.extent.id, file, file_bytes).await } else { Ok(()) }
    }

    fn may_write(self) -> bool {
        self.store.is_healthy() && self.extent.shared.may_write()
    }

    /// Whether `epoch` is the newest that this node knows of, and the coordinator lists this replica as unsealed.
    fn may_permit(self, epoch: u32) -> Result<(), Fault> {
        let (record, owner) = (self.extent.record(), self.extent.shared.owner_record(self.extent.id.shard));
        let is_unsealed = matches!(record.state, State::Creating | State::Open);
        let is_newest = owner.is_some_and(|(owner, _)| owner.epoch == epoch);
        if is_unsealed && is_newest && record.replicas.contains(&self.store.id) { Ok(()) } else { Err(Fault::Refused) }
    }

    async fn create(self, epoch: u32, is_zeroed: bool) -> Result<(), Fault> {
        let (gate, shared) = (self.gate(), &self.extent.shared);
        let mut permit = gate.write().await;
        self.may_permit(epoch)?;
        if self.extent.state() != State::Creating {
            return Err(Fault::Refused);
        }
        let file_bytes = self.extent.status().file_bytes;
        let create = async {
            self.store.note_coordinator(shared).await?;
            let fresh = self.store.create(self.extent.id, file_bytes).await?;
            if is_zeroed && !fresh.is_recycled {
                let zeros = zeros();
                for offset in (0..file_bytes).step_by(ZEROING_BYTES as usize) {
                    let part = zeros.slice(..ZEROING_BYTES.min(file_bytes - offset) as usize);
                    fresh.file.write(offset.into(), vec![part], Flush::Later).await?;
                }
            }
            self.label(&*fresh.file).await.map(|()| fresh.file)
        };
        *permit = Some(Permit { epoch, file: self.blamed(create).await?, end: AtomicU32::new(SECTOR) });
        Ok(())
    }

    async fn append(self, epoch: u32, offset: u32, body: Vec<Bytes>) -> Result<(), Fault> {
        self.extent.shared.note_client();
        let gate = self.gate();
        let permit = gate.read().await;
        let Permit { file, end, .. } = permitted(&permit, epoch)?;
        end.fetch_max(self.end_of(offset, &body)?, Ordering::Relaxed);
        self.blamed(file.write(offset.into(), body, Flush::Now)).await
    }

    async fn mend(self, offset: u32, body: Vec<Bytes>) -> Result<(), Fault> {
        let gate = self.gate();
        let _permit = gate.read().await;
        let record = self.extent.record();
        if !record.replicas.contains(&self.store.id) && record.incoming != Some(self.store.id) {
            return Err(Fault::Refused);
        }
        self.end_of(offset, &body)?;
        let file = self.store.open(self.extent.id).await.map_err(|error| self.store.fault(&error))?;
        self.blamed(file.write(offset.into(), body, Flush::Now)).await
    }

    fn end_of(self, offset: u32, body: &[Bytes]) -> Result<u32, Fault> {
        let end = u64::from(offset) + body.iter().map(|part| part.len() as u64).sum::<u64>();
        let is_inside = offset.is_multiple_of(SECTOR) && end <= self.extent.status().file_bytes.into();
        if is_inside { Ok(end as u32) } else { Err(Fault::Refused) }
    }

    async fn fence(self, epoch: u32) -> Result<u32, Fault> {
        let gate = self.gate();
        let mut permit = gate.write().await;
        self.may_permit(epoch)?;
        let known_end = permit.take().map(|permit| permit.end.into_inner());
        let file = self.store.open(self.extent.id).await.map_err(|error| self.store.fault(&error))?;
        if self.may_write() {
            // After a kill, appends may be in a volatile cache. If this fails the disk is retired, but can be read.
            let _ = self.blamed(file.flush()).await;
        }
        let end = match known_end {
            Some(end) => end,
            None => self.search_end(&*file).await,
        };
        *permit = Some(Permit { epoch, file, end: end.into() });
        Ok(end)
    }

    /// Looks for the last append from the end of the file. What cannot be read may hold one.
    async fn search_end(self, file: &dyn File) -> u32 {
        let file_bytes = self.extent.status().file_bytes;
        for start in (0..file_bytes.div_ceil(SEARCH_BYTES)).rev().map(|index| index * SEARCH_BYTES) {
            let bytes = SEARCH_BYTES.min(file_bytes - start) as usize;
            let Some(piece) = file.read(start.into(), bytes).await.ok().filter(|piece| piece.len() == bytes) else {
                return file_bytes;
            };
            for (index, sector) in piece.chunks(SECTOR as usize).enumerate().rev() {
                let offset = start + index as u32 * SECTOR;
                if let Some(header) = Header::parse(sector, self.extent.site(offset)) {
                    return offset + header.total_bytes();
                }
            }
        }
        SECTOR
    }
}

fn permitted(permit: &Option<Permit>, epoch: u32) -> Result<&Permit, Fault> {
    permit.as_ref().filter(|permit| permit.epoch == epoch).ok_or(Fault::Refused)
}

fn zeros() -> Bytes {
    let mut zeros = Buffer::with_capacity(ZEROING_BYTES as usize);
    zeros.put_bytes(0, ZEROING_BYTES as usize);
    zeros.freeze()
}
