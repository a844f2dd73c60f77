//! A volume on the node that owns it: opening it, its size, and which call runs what.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_shard::{Answer, Intent, Sequence, Shard, Transaction, View};

use crate::call::{Call, Once, Operation, Reply, Round, Setback};
use crate::gate::Gate;
use crate::layout::{self, Header, Root};
use crate::reservation::{Action, Denial};
use crate::{Error, OpenError, RESERVE_LIFETIME};

pub struct Volume {
    pub(crate) shard: Arc<Shard>,
    pub(crate) gate: Mutex<Gate>,
}

impl Volume {
    /// Makes an empty volume in a new shard, or opens the one that an earlier attempt made.
    pub async fn create(shard: Arc<Shard>, size_bytes: u64) -> Result<Arc<Self>, OpenError> {
        let create = |txn: &mut Transaction| match Root::Header.load(txn)? {
            Some(_) => Ok(()),
            None => Root::Header.store(txn, &Header { size_bytes }.encode()),
        };
        shard.change(Intent::Add { bytes: 0 }, Answer::WhenDurable, create).await?;
        Self::open(shard).await
    }

    /// Changes nothing, so it may be tried on any shard.
    pub async fn open(shard: Arc<Shard>) -> Result<Arc<Self>, OpenError> {
        fn load<T: Record>(view: &mut View, root: Root) -> Result<Option<T>, OpenError> {
            Ok(root.load(view)?.map(|bytes| T::decode(&bytes)).transpose()?)
        }
        let read = |view: &mut View| {
            Ok::<_, OpenError>(Gate {
                size_bytes: load::<Header>(view, Root::Header)?.ok_or(OpenError::Missing)?.size_bytes,
                round: Round { epoch: shard.epoch(), number: 0 },
                writer: load(view, Root::Writer)?.unwrap_or_default(),
                reservations: load(view, Root::Reservations)?.unwrap_or_default(),
                kept: shard.world().monotonic(),
                ..Gate::default()
            })
        };
        let gate = shard.read(read).await?.into();
        Ok(Arc::new(Self { shard, gate }))
    }

    pub fn shard(&self) -> &Arc<Shard> {
        &self.shard
    }

    /// The true size. Other nodes learn it from the owner's announcement.
    pub fn size_bytes(&self) -> u64 {
        self.gate.lock().size_bytes
    }

    /// What lies beyond a smaller size is gone, so it reads as zeros if the volume grows again.
    pub async fn resize(&self, size_bytes: u64) -> Result<(), weft_shard::Error> {
        self.change_size(|_| size_bytes).await
    }

    /// A volume that is larger stays so, even if it has only just grown.
    pub async fn grow(&self, size_bytes: u64) -> Result<(), weft_shard::Error> {
        self.change_size(|present| present.max(size_bytes)).await
    }

    /// Whether it has data in `extents` that no disk gives, or an index that cannot be read. It reads the whole index.
    pub async fn is_damaged(&self, extents: &BTreeSet<Sequence>) -> Result<bool, weft_shard::Error> {
        let mut survey = self.shard.survey(layout::data(0)..=layout::data(self.size_bytes()));
        while let Some(unreadable) = survey.unreadable_objects(extents).await? {
            if !unreadable.is_empty() {
                return Ok(true);
            }
        }
        Ok(survey.is_partial)
    }

    async fn change_size(&self, new: impl Fn(u64) -> u64) -> Result<(), weft_shard::Error> {
        let resize = |txn: &mut Transaction| {
            let size_bytes = new(self.size_bytes());
            Root::Header.store(txn, &Header { size_bytes }.encode())?;
            txn.erase(layout::data(size_bytes), u64::MAX);
            self.gate.lock().size_bytes = size_bytes;
            Ok(())
        };
        self.shard.change(Intent::Release, Answer::WhenDurable, resize).await
    }

    /// The node's own record of the volume, kept here so that the disks alone say what they hold.
    pub async fn description(&self) -> Result<Option<Vec<u8>>, weft_shard::Error> {
        self.shard.read(|view| Root::Description.load(view)).await
    }

    pub async fn set_description(&self, description: &[u8]) -> Result<(), weft_shard::Error> {
        if self.description().await?.as_deref() == Some(description) {
            return Ok(());
        }
        self.shard.change(Intent::Release, Answer::WhenDurable, |txn| Root::Description.store(txn, description)).await
    }

    /// The reads and writes that have come through each node since the last call.
    pub fn take_traffic(&self) -> Vec<(u64, u64)> {
        self.review_reads();
        std::mem::take(&mut self.gate.lock().traffic).into_vec()
    }

    pub(crate) async fn perform(&self, call: &Call, data: &Bytes) -> Result<Reply, Setback> {
        let result = match &call.operation {
            &Operation::Read { offset, bytes } => self.read(call, offset, bytes).await,
            &Operation::Write { offset } => self.write(call, offset, data).await,
            // Boxed, since the others would make every request's future larger.
            &Operation::Zero { offset, bytes } => Box::pin(self.zero(call, offset, bytes)).await,
            &Operation::Map { offset, bytes } => Box::pin(self.map(call, offset, bytes)).await,
            &Operation::CompareAndWrite { offset, once } => {
                Box::pin(self.compare_and_write(call, offset, data, once)).await
            }
            Operation::Reserve { action, once } => Box::pin(self.reserve(call, action, *once)).await,
            Operation::Reservations => Box::pin(self.reservations()).await,
            &Operation::Renew(fence) => {
                let renew = |_: &mut View| {
                    let mut gate = self.gate.lock();
                    gate.fence(fence);
                    Ok(Reply::Granted(gate.ticket(self.shard.world().monotonic())))
                };
                Box::pin(self.shard.read(renew)).await
            }
            Operation::Flush => Ok(Box::pin(self.shard.flush()).await.map(|()| Reply::Flushed)?),
        };
        let may_rest_on_reserve = matches!(
            result,
            Err(Setback::Failed(Error::Denied(Denial::Conflict)))
                | Ok(Reply::Reserved(_, Err(Denial::Conflict)) | Reply::Reservations(_))
        );
        if may_rest_on_reserve && Box::pin(self.lapse()).await? { Err(Setback::Away) } else { result }
    }

    /// Ends a RESERVE that is no longer kept, and says whether there was one.
    async fn lapse(&self) -> Result<bool, Setback> {
        let now = self.shard.world().monotonic();
        let is_due = |gate: &Gate| gate.reservations.reserver().is_some() && now > gate.kept + RESERVE_LIFETIME;
        if !is_due(&self.gate.lock()) {
            return Ok(false);
        }
        let revoke = |txn: &mut Transaction| {
            let mut gate = self.gate.lock();
            if is_due(&gate) {
                let mut after = gate.reservations.clone();
                after.revoke();
                Root::Reservations.store(txn, &after.encode())?;
                gate.reservations = after;
            }
            Ok(true)
        };
        self.shard.change(Intent::Release, Answer::WhenDurable, revoke).await
    }

    async fn reservations(&self) -> Result<Reply, Setback> {
        let look = |_: &mut View| Ok::<_, Setback>(Box::new(self.gate.lock().reservations.clone()));
        let reservations = self.shard.read(look).await?;
        self.shard.flush().await?;
        Ok(Reply::Reservations(reservations))
    }

    async fn reserve(&self, call: &Call, action: &Action, once: Once) -> Result<Reply, Setback> {
        let (nexus, key) = (call.nexus.as_ref(), layout::result(call.front.node, once));
        let reserve = |txn: &mut Transaction| {
            let (earlier, now) = (once.result(txn, key)?, self.shard.world().monotonic());
            let mut gate = self.gate.lock();
            let grant = gate.require_timely(call, now)?;
            if let Some(outcome) = earlier {
                return Ok(Reply::Reserved(grant, outcome));
            }
            let mut after = gate.reservations.clone();
            let outcome = after.apply(nexus, action);
            if outcome.is_ok() && matches!(action, Action::Reserve | Action::Keep) {
                gate.kept = now;
            }
            if after != gate.reservations {
                Root::Reservations.store(txn, &after.encode())?;
                once.remember(txn, key, &outcome)?;
                gate.reservations = after;
            }
            Ok(Reply::Reserved(grant, outcome))
        };
        self.shard.change(Intent::Release, Answer::WhenDurable, reserve).await
    }
}
