//! Sending an operation to a replica, wherever it is, and deciding when it is too late.
//!
//! A disk that answers others is busy, not late. One that answers nobody is avoided until its node reports it well.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use weft_coordinator::record::Record;
use weft_runtime::{LocalBoxFuture, within};
use weft_transport::{Handler, Lane, Load, Message, Service, Turn, Turns};

use crate::host::{Outcome, Replica};
use crate::limits::{SILENT_TICKS_MAX, SILENT_TICKS_MAX_ALONE, TICK, TICKS_MAX};
use crate::member::{Member, Route};
use crate::request::{Fault, Operation, Reply, Request};
use crate::store::Store;
use crate::{Extent, Fabric, StreamKind};

/// A longer read would hold up the journals.
const URGENT_READ_BYTES_MAX: u32 = 64 << 10;
/// A journal with a longer append is busy, and would hold up the quiet ones.
const URGENT_APPEND_BYTES_MAX: usize = 256 << 10;

impl Extent {
    /// Whole sectors from one replica; short at the end of its file.
    pub(crate) async fn read_sectors(
        self: &Arc<Self>,
        member: &Member,
        offset: u32,
        bytes: u32,
        is_background: bool,
    ) -> Result<Bytes, Fault> {
        match member.store() {
            Some(store) if self.is_irreplaceable(member) => {
                let _turn = self.take_turn(&store.turns, Operation::Read { offset, bytes, is_background }, 0).await;
                Replica { extent: self, store }.read(offset, bytes, is_background).await
            }
            _ => Ok(self.ask(member, Operation::Read { offset, bytes, is_background }, Vec::new()).await?.1),
        }
    }

    pub(crate) async fn ask(self: &Arc<Self>, member: &Member, operation: Operation, body: Vec<Bytes>) -> Outcome {
        let (shared, pulse) = (&self.shared, &member.pulse);
        let mut work = self.send(member, operation, body)?;
        if self.is_irreplaceable(member) {
            return work.await;
        }
        let silent_ticks_max = match operation {
            Operation::Create { is_zeroed: true, .. } | Operation::Fence { .. } | Operation::Seal { .. } => TICKS_MAX,
            Operation::Read { is_background: true, .. } => TICKS_MAX,
            _ if shared.peering.is_none() => SILENT_TICKS_MAX_ALONE,
            _ => SILENT_TICKS_MAX << pulse.strikes.load(Ordering::Relaxed),
        };
        let (alarms, mut answers) = (pulse.alarms.load(Ordering::Relaxed), pulse.answers.load(Ordering::Relaxed));
        let mut silent_ticks = 0;
        for _ in 0..TICKS_MAX {
            if let Some(outcome) = within(&*shared.world, TICK, &mut work).await {
                let is_write = !matches!(operation, Operation::Read { .. } | Operation::Fence { .. });
                match &outcome {
                    Err(Fault::Unreachable(_)) if member.store().is_none() => shared.pool.suspect(member.id(), false),
                    Err(Fault::Io(_)) if is_write && member.store().is_none() => {
                        shared.pool.suspect(member.id(), false)
                    }
                    _ => drop(pulse.answers.fetch_add(1, Ordering::Relaxed)),
                }
                return outcome;
            }
            let answers_before = std::mem::replace(&mut answers, pulse.answers.load(Ordering::Relaxed));
            silent_ticks = if answers == answers_before { silent_ticks + 1 } else { 0 };
            let is_doubted = pulse.alarms.load(Ordering::Relaxed) != alarms
                || (!member.is_up() && member.store().is_none() && silent_ticks >= SILENT_TICKS_MAX);
            if silent_ticks >= silent_ticks_max || is_doubted {
                break;
            }
        }
        shared.pool.suspect(member.id(), true);
        if member.store().is_some() {
            // It holds the replica's gate for as long as the disk may still write.
            shared.world.spawn(Box::pin(async move { drop(work.await) }));
        }
        Err(Fault::Unreachable(format!("disk {:?} does not answer", member.record.name)))
    }

    /// Waits until the shard has room for the operation in a queue that it may share with others.
    async fn take_turn(&self, turns: &Turns, operation: Operation, body_bytes: usize) -> Option<Turn> {
        let (tenant, now) = (self.id.shard.0, self.shared.world.monotonic());
        let (load, bytes) = match operation {
            Operation::Read { bytes, is_background: false, .. } => (Load::Reads, bytes as usize),
            Operation::Append { .. } if self.status().stream != StreamKind::Journal => (Load::Writes, body_bytes),
            Operation::Append { .. } => {
                turns.pass(tenant, now);
                return None;
            }
            _ => return None,
        };
        Some(turns.take(tenant, load, bytes, now).await)
    }

    async fn perform_on(&self, store: &Store, operation: Operation, body: Vec<Bytes>) -> Outcome {
        let _turn = self.take_turn(&store.turns, operation, body.iter().map(Bytes::len).sum()).await;
        Replica { extent: self, store }.perform(operation, body).await
    }

    /// Whether giving up on the disk would leave nothing else to try.
    fn is_irreplaceable(&self, member: &Member) -> bool {
        let pool = &self.shared.pool;
        self.shared.peering.is_none()
            && member.store().is_some()
            && pool.map().sound().all(|it| it.place == member.place)
    }

    fn send(
        self: &Arc<Self>,
        member: &Member,
        operation: Operation,
        body: Vec<Bytes>,
    ) -> Result<LocalBoxFuture<'static, Outcome>, Fault> {
        let (address, peering) = match (&member.route, &self.shared.peering) {
            (Route::Local(store), _) => {
                let (extent, store) = (self.clone(), store.clone());
                return Ok(Box::pin(async move { extent.perform_on(&store, operation, body).await }));
            }
            (Route::Remote(address), Some(peering)) => (*address, peering),
            _ => return Err(Fault::Unreachable(format!("disk {:?} is missing", member.record.name))),
        };
        let body_bytes = body.iter().map(Bytes::len).sum();
        let (lane, revision) = match operation {
            Operation::Create { .. } | Operation::Fence { .. } => (Lane::Urgent, self.shared.mirror.revision()),
            Operation::Read { is_background: true, .. } | Operation::Mend { .. } => (Lane::Background, 0),
            Operation::Read { bytes, .. } if bytes > URGENT_READ_BYTES_MAX => (Lane::Bulk, 0),
            Operation::Append { .. } if self.status().stream != StreamKind::Journal => (Lane::Bulk, 0),
            Operation::Append { .. } if body_bytes > URGENT_APPEND_BYTES_MAX => (Lane::Bulk, 0),
            _ => (Lane::Urgent, 0),
        };
        let head = Request::Replica { disk: member.id(), extent: self.id, revision, operation }.encode().into();
        let (extent, pulse, network) = (self.clone(), member.pulse.clone(), peering.network.clone());
        Ok(Box::pin(async move {
            let _turn = extent.take_turn(&pulse.turns, operation, body_bytes).await;
            let call = network.call(address, Service::Fabric, lane, Message { head, body });
            let mut reply = call.await.map_err(|error| Fault::Unreachable(error.to_string()))?;
            match Reply::decode(&reply.head) {
                Ok(Reply::Replica(length)) => Ok((length?, reply.body.pop().unwrap_or_default())),
                _ => Err(Fault::Unreachable(format!(
                    "the node at {address} gave an answer that this release cannot read"
                ))),
            }
        }))
    }
}

impl Handler for Fabric {
    fn handle(self: Arc<Self>, Message { head, body }: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let outcome = match Request::decode(&head) {
                Ok(Request::Report) => {
                    return Message { head: Reply::Report(self.report()).encode().into(), body: Vec::new() };
                }
                Ok(Request::Replica { disk, extent, revision, operation }) => {
                    let served = async {
                        let unreachable = |reason: String| Fault::Unreachable(reason);
                        self.shared.await_revision(revision).await.map_err(|error| unreachable(error.to_string()))?;
                        let store = self.shared.pool.map().members.get(&disk).and_then(Member::store).cloned();
                        let store = store.ok_or_else(|| unreachable(format!("disk {disk} is not on its node")))?;
                        let extent = self.extent(extent).ok_or(Fault::Refused)?;
                        extent.perform_on(&store, operation, body).await
                    };
                    served.await
                }
                Err(error) => Err(Fault::Unreachable(error.to_string())),
            };
            let body = outcome.iter().map(|(_, body)| body.clone()).filter(|body| !body.is_empty()).collect();
            Message { head: Reply::Replica(outcome.map(|(length, _)| length)).encode().into(), body }
        })
    }
}
