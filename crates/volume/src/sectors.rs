//! Reading and changing a volume's bytes, on its owner.

use std::ops::ControlFlow;

use bytes::Bytes;
use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};
use weft_shard::{Answer, Intent, Transaction, View};

use crate::call::{Call, Once, Reply, Setback};
use crate::gate::Gate;
use crate::limits::MAPPED_POINTERS_MAX;
use crate::reservation::Access;
use crate::{Error, PIECE_BYTES, SECTOR_BYTES, Volume, layout};

/// Neighbouring bytes that are all data, or all a hole, which reads as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub bytes: u64,
    pub is_hole: bool,
}

/// Compares `stored` with `expected` from `at` on, which starts over at its end. If it is empty, all is equal.
pub fn compare(stored: &[Bytes], expected: &[u8], mut at: usize) -> Result<(), Error> {
    for mut chunk in stored.iter().map(|chunk| &chunk[..]) {
        while !chunk.is_empty() && !expected.is_empty() {
            at %= expected.len();
            let (part, rest) = chunk.split_at(chunk.len().min(expected.len() - at));
            if !expected[at..].starts_with(part) {
                let equal = part.iter().zip(&expected[at..]).take_while(|(stored, expected)| stored == expected);
                return Err(Error::Miscompare { offset: (at + equal.count()) as u32 });
            }
            (chunk, at) = (rest, at + part.len());
        }
    }
    Ok(())
}

/// An entry in [`Gate::compared`], which leaves with it.
struct Comparison<'a> {
    volume: &'a Volume,
    number: u64,
}

impl Drop for Comparison<'_> {
    fn drop(&mut self) {
        self.volume.gate.lock().compared.retain(|(number, _)| *number != self.number);
    }
}

impl Volume {
    /// Counts a request that moves `bytes`, and gives it its turn.
    fn enter(&self, call: &Call, bytes: usize) -> Result<MutexGuard<'_, Gate>, Setback> {
        if bytes > PIECE_BYTES as usize {
            return Err(Error::TooLarge.into());
        }
        let mut gate = self.gate.lock();
        if !call.is_paid {
            gate.count(call.front.node);
            if gate.pace.is_limited() {
                let wait = gate.pace.book(self.shard.world().monotonic(), bytes as u64);
                if !wait.is_zero() {
                    return Err(Setback::Paced(wait));
                }
            }
        }
        Ok(gate)
    }

    /// A refusal may follow from a change that a crash could still undo, or from what only a former owner believes.
    async fn refuse(&self, error: Error) -> Result<Reply, Setback> {
        self.shard.flush().await?;
        self.shard.read(|_| Err(error.clone().into())).await
    }

    pub(crate) async fn read(&self, call: &Call, offset: u64, bytes: u32) -> Result<Reply, Setback> {
        let permitted = {
            let mut gate = self.enter(call, bytes as usize)?;
            gate.nearness.current.bytes += u64::from(bytes);
            gate.permit(call, Access::Read, offset, bytes.into())
        };
        if let Err(error) = permitted {
            return Box::pin(self.refuse(error)).await;
        }
        let located = self.shard.read(|view| view.locate(layout::data(offset), bytes)).await?;
        Ok(Reply::Data(self.shard.fetch(located).await?))
    }

    pub(crate) async fn write(&self, call: &Call, offset: u64, data: &Bytes) -> Result<Reply, Setback> {
        drop(self.enter(call, data.len())?);
        let (prepared, bytes) = (self.shard.prepare(layout::data(offset), data.clone()), data.len() as u64);
        let write = |txn: &mut Transaction| {
            txn.write(&prepared)?;
            self.gate.lock().pass(txn, call, (offset, bytes), self.shard.world().monotonic())
        };
        self.shard.change(Intent::Add { bytes }, Answer::WhenDurable, write).await.map(Reply::Changed)
    }

    pub(crate) async fn zero(&self, call: &Call, offset: u64, bytes: u64) -> Result<Reply, Setback> {
        drop(self.enter(call, 0)?);
        let zero = |txn: &mut Transaction| {
            txn.erase(layout::data(offset), bytes);
            self.gate.lock().pass(txn, call, (offset, bytes), self.shard.world().monotonic())
        };
        self.shard.change(Intent::Release, Answer::WhenDurable, zero).await.map(Reply::Changed)
    }

    /// The old bytes may have to come from a disk, so it compares without a lock, and again if they change meanwhile.
    pub(crate) async fn compare_and_write(
        &self,
        call: &Call,
        offset: u64,
        data: &Bytes,
        once: Once,
    ) -> Result<Reply, Setback> {
        drop(self.enter(call, data.len())?);
        let (bytes, key, world) = (data.len() / 2, layout::result(call.front.node, once), self.shard.world());
        let prepared = self.shard.prepare(layout::data(offset), data.slice(bytes..2 * bytes));
        if self.shard.read_latest(|view| once.result::<()>(view, key)).await?.is_some() {
            return self.gate.lock().require_timely(call, world.monotonic()).map(Reply::Changed);
        }
        loop {
            let comparison = match self.begin_comparison(call, offset, bytes as u64) {
                Ok(comparison) => comparison,
                Err(error) => return self.refuse(error).await,
            };
            let located = self.shard.read_latest(|view| view.locate(layout::data(offset), bytes as u32)).await?;
            compare(&self.shard.fetch(located).await?, data, 0)?;
            let write = |txn: &mut Transaction| {
                let mut gate = self.gate.lock();
                if !gate.compared.iter().any(|(number, _)| *number == comparison.number) {
                    return gate.require_timely(call, world.monotonic()).map(|_| None);
                }
                txn.write(&prepared)?;
                once.remember(txn, key, &())?;
                gate.pass(txn, call, (offset, bytes as u64), world.monotonic()).map(Some)
            };
            let intent = Intent::Add { bytes: bytes as u64 };
            if let Some(grant) = self.shard.change(intent, Answer::WhenDurable, write).await? {
                return Ok(Reply::Changed(grant));
            }
        }
    }

    fn begin_comparison(&self, call: &Call, offset: u64, bytes: u64) -> Result<Comparison<'_>, Error> {
        let gate = &mut *self.gate.lock();
        let range = gate.permit(call, Access::Write, offset, bytes)?;
        gate.comparisons += 1;
        gate.compared.push((gate.comparisons, range));
        Ok(Comparison { volume: self, number: gate.comparisons })
    }

    pub(crate) async fn map(&self, call: &Call, offset: u64, bytes: u64) -> Result<Reply, Setback> {
        let permitted = self.gate.lock().permit(call, Access::Read, offset, bytes);
        let range = match permitted {
            Ok(range) => range,
            Err(error) => return self.refuse(error).await,
        };
        let map = |view: &mut View| {
            let (mut runs, mut end, mut pointers) = (Vec::<Run>::new(), range.start, 0);
            let mut extend = |to: u64, is_hole| {
                let bytes = to.min(range.end).saturating_sub(end);
                end += bytes;
                match runs.last_mut() {
                    Some(last) if last.is_hole == is_hole => last.bytes += bytes,
                    _ => runs.extend((bytes > 0).then_some(Run { bytes, is_hole })),
                }
            };
            let sector = u64::from(SECTOR_BYTES);
            view.mapped(layout::data(offset), bytes, |data| {
                extend(data.start / sector * sector, true);
                extend(data.end.next_multiple_of(sector), false);
                pointers += 1;
                if pointers < MAPPED_POINTERS_MAX { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            if pointers < MAPPED_POINTERS_MAX {
                extend(range.end, true);
            }
            Ok(Reply::Map(runs))
        };
        self.shard.read(map).await
    }
}
