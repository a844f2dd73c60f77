//! The logical unit as one session sees it: which command runs what, its unit attentions, and the life of its RESERVE.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use weft_volume::reservation::{Access, Action, Attention, Denial, Reservations};
use weft_volume::{Attachment, Chunks, Client, Description, Error, Listing, RESERVE_LIFETIME, SECTOR_BYTES, Volumes};

use super::commands::{self, Name};
use super::{Failure, Operation, Sense, blocks, counted, inquiry, modes, reservations};
use crate::LUN;

pub struct Unit {
    attachment: Arc<Attachment>,
    descriptions: RefCell<watch::Receiver<Arc<Description>>>,
    size_bytes: Cell<u64>,
    /// What the initiator is yet to be told.
    was_resized: Cell<bool>,
    was_reset: Cell<bool>,
    /// The volume's count of resets, when the session last looked.
    resets: Cell<Option<u32>>,
    /// How often it has asked for a RESERVE since it last knew that it had none.
    reserves: Cell<u64>,
    reserving: Notify,
}

impl Unit {
    pub fn new(attachment: Arc<Attachment>) -> Self {
        let descriptions = attachment.listing().watch();
        let size_bytes = descriptions.borrow().size_bytes.into();
        Self {
            attachment,
            descriptions: descriptions.into(),
            size_bytes,
            was_resized: false.into(),
            was_reset: false.into(),
            resets: None.into(),
            reserves: 0.into(),
            reserving: Notify::new(),
        }
    }

    pub fn listing(&self) -> &Arc<Listing> {
        self.attachment.listing()
    }

    pub fn note_unread(&self, time: Duration) {
        self.attachment.note_unread(time);
    }

    pub fn prepare(&self, lun: u64, cdb: &[u8; 16]) -> Result<Operation, Sense> {
        let mut descriptions = self.descriptions.borrow_mut();
        if descriptions.has_changed().unwrap_or(false) {
            let size_bytes = descriptions.borrow_and_update().size_bytes;
            self.was_resized.update(|was_resized| was_resized | (self.size_bytes.replace(size_bytes) != size_bytes));
        }
        match Operation::parse(cdb, self.size_bytes.get()) {
            Ok(Operation::Report {
                name: name @ (Name::Inquiry | Name::ReportLuns | Name::RequestSense),
                bytes_max,
                ..
            }) => Ok(Operation::Report { name, cdb: *cdb, bytes_max, has_unit: lun == LUN }),
            _ if lun != LUN => Err(Sense::NO_SUCH_UNIT),
            operation => self.take_attention().map_or(operation, Err),
        }
    }

    /// `data` is as long as [`Operation::accepted_bytes`] says. An attention must go to [`Self::tell`].
    pub async fn execute(&self, operation: Operation, data: Bytes) -> Result<Chunks, Failure> {
        match operation {
            Operation::Read { offset, bytes } => self.attachment.read(offset, bytes).await.map_err(Failure::from),
            Operation::Write { offset, .. } if !data.is_empty() => {
                self.attachment.write(offset, data).await.map(|()| Chunks::new()).map_err(Failure::from)
            }
            // Boxed, since the others would make every command's future larger.
            Operation::Report { name, cdb, bytes_max, has_unit } => {
                Box::pin(self.report(name, &cdb, bytes_max, has_unit)).await.map(|report| cut(report, bytes_max))
            }
            _ => Box::pin(self.perform(operation, data)).await.map(|()| Chunks::new()),
        }
    }

    /// Clears the attention that the operation has met, and gives the operation's outcome.
    pub async fn tell(&self, attention: Attention, operation: Operation) -> Result<Chunks, Failure> {
        self.heed(attention).await?;
        match operation {
            Operation::Report { name: Name::RequestSense, cdb, bytes_max, .. } => {
                Ok(cut(sense_report(&cdb, attention.into()), bytes_max))
            }
            _ => Err(Failure::Attention(attention)),
        }
    }

    pub async fn settle(&self) -> Result<(), Error> {
        self.attachment.settle().await
    }

    pub async fn reset(&self) -> Result<(), Error> {
        self.apply(Action::Reset).await?;
        self.was_reset.set(true);
        // It is told only once, even if it was the holder.
        self.heed(Attention::Reset).await
    }

    /// Keeps the session's RESERVE from lapsing, until the volume cannot be reached any more.
    pub async fn keep(&self) -> Error {
        loop {
            if self.reserves.get() == 0 {
                self.reserving.notified().await;
            }
            sleep(RESERVE_LIFETIME / 5).await;
            let reserves = self.reserves.get();
            match self.apply(Action::Keep).await {
                Err(error @ Error::Ended(_)) => return error,
                Err(Error::Denied(_)) => self.reserves.update(|now| if now == reserves { 0 } else { now }),
                _ => {}
            }
        }
    }

    /// Ends the session's RESERVE, if it has one. Should no owner answer in time, that lapses by itself.
    pub async fn leave(&self, volumes: &Arc<Volumes>) {
        // Through another attachment, since the session's own changes nothing once its connection is closed.
        let Client { protocol, ref nexus, .. } = *self.attachment.client();
        let client = Client { protocol, address: None, nexus: nexus.clone(), is_connected: Box::new(|| true) };
        if self.reserves.get() > 0
            && let Ok(attachment) = volumes.attach(self.listing().clone(), client)
        {
            drop(timeout(RESERVE_LIFETIME / 5, attachment.reserve(Action::Leave)).await);
            self.reserves.set(0);
        }
    }

    fn take_attention(&self) -> Option<Sense> {
        let resized = || self.was_resized.take().then_some(Sense::CAPACITY_CHANGED);
        self.was_reset.take().then_some(Sense::RESET).or_else(resized)
    }

    async fn heed(&self, attention: Attention) -> Result<(), Error> {
        self.apply(Action::Heed(attention)).await?;
        if attention == Attention::Reset {
            self.resets.set(Some(self.attachment.reservations().await?.resets()));
        }
        Ok(())
    }

    async fn apply(&self, action: Action) -> Result<(), Error> {
        self.attachment.reserve(action).await?.map_err(Error::Denied)
    }

    /// For a command that does not reach the sectors, where the owner would check it.
    async fn check(&self, access: Access) -> Result<Reservations, Error> {
        let reservations = self.attachment.reservations().await?;
        if self.resets.replace(Some(reservations.resets())).is_some_and(|seen| seen != reservations.resets()) {
            return Err(Error::Denied(Denial::Attention(Attention::Reset)));
        }
        reservations.permits(self.attachment.client().nexus.as_ref(), access).map_err(Error::Denied)?;
        Ok(reservations)
    }

    async fn perform(&self, operation: Operation, data: Bytes) -> Result<(), Failure> {
        let volume = &*self.attachment;
        Ok(match operation {
            Operation::Verify { offset, bytes, .. } => Box::pin(blocks::verify(volume, offset, bytes, &data)).await,
            Operation::WriteSame { offset, bytes, .. } => {
                volume.repeat(offset, bytes.into(), data.first_chunk().unwrap_or(&[0; SECTOR_BYTES as usize])).await
            }
            Operation::CompareAndWrite { offset, bytes: 1.. } => volume.compare_and_write(offset, data).await,
            Operation::Unmap { .. } => match blocks::unmapped(&data, self.size_bytes.get())? {
                ranges if ranges.is_empty() => self.check(Access::Write).await.map(drop),
                ranges => blocks::unmap(volume, ranges).await,
            },
            Operation::Reserve => {
                // Before, in case it is aborted, and after, in case it was slow.
                self.note_reserve();
                self.apply(Action::Reserve).await.inspect(|()| self.note_reserve())
            }
            Operation::Release => self.apply(Action::Release).await,
            Operation::ReserveOut(service) => self.apply(service.action(&data)?).await,
            Operation::Check(access) => self.check(access).await.map(drop),
            // A write of nothing.
            _ => self.check(Access::Write).await.map(drop),
        }?)
    }

    fn note_reserve(&self) {
        self.reserves.update(|reserves| reserves + 1);
        self.reserving.notify_one();
    }

    async fn report(&self, name: Name, cdb: &[u8; 16], bytes_max: u32, has_unit: bool) -> Result<Vec<u8>, Failure> {
        let size_bytes = self.size_bytes.get();
        Ok(match name {
            Name::Inquiry => inquiry::report(cdb, has_unit.then(|| self.listing().description()).as_deref())?,
            Name::ReportLuns => match cdb[2] {
                0 | 2 => counted(&[0; 4], &LUN.to_be_bytes()),
                1 => counted(&[0; 4], &[]),
                _ => return Err(Sense::INVALID_FIELD_IN_CDB.into()),
            },
            Name::RequestSense => {
                sense_report(cdb, if has_unit { self.pending_sense().await? } else { Sense::NO_SUCH_UNIT })
            }
            Name::ReadCapacity => self.check(Access::Describe).await.map(|_| blocks::capacity(cdb, size_bytes))?,
            Name::GetLbaStatus => blocks::status(&self.attachment, cdb, bytes_max, size_bytes).await?,
            Name::ModeSense => self.check(Access::Read).await.map(|_| modes::report(cdb, size_bytes))??,
            Name::ReserveIn => match self.check(Access::Describe).await? {
                state if state.reserver().is_some() => return Err(Failure::Conflict),
                state => reservations::report(cdb, &state),
            },
            _ => self.check(Access::Describe).await.map(|_| commands::report(cdb))??,
        })
    }

    async fn pending_sense(&self) -> Result<Sense, Error> {
        match self.take_attention() {
            Some(sense) => Ok(sense),
            None => self.check(Access::Describe).await.map(|_| Sense::NONE),
        }
    }
}

fn sense_report(cdb: &[u8; 16], sense: Sense) -> Vec<u8> {
    if cdb[1] == 0 { sense.encode().into() } else { sense.encode_as_descriptors().into() }
}

fn cut(mut report: Vec<u8>, bytes_max: u32) -> Chunks {
    report.truncate(bytes_max as usize);
    Chunks::from_iter([report.into()])
}
