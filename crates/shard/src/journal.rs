//! Group commit and replay.
//!
//! Changes gather in a batch, which is a small overlay above the index. There is no timer: whatever gathered during one
//! flush is the next record. A large write goes to a data extent at once, and its batch waits for that before it is
//! written. Only an acknowledged record enters the index proper, exactly as it would in a replay.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{SetOnce, oneshot};
use weft_fabric::{Address, ExtentStatus, Sequence, Step, StreamKind};

use crate::cache::Shelf;
use crate::entry::{Entry, Generation, Value};
use crate::fetch::joined;
use crate::in_flight::Token;
use crate::index::Overlay;
use crate::key::Span;
use crate::manifest::Position;
use crate::record::{self, OWN_PAYLOAD, RecordNumber};
use crate::shard::State;
use crate::view::Change;
use crate::{Answer, Error, Prepared, Shard};

/// Once a batch is durable: where its own payload and each of its large writes have landed.
pub(crate) type Outcome = Arc<SetOnce<Result<Vec<Address>, Error>>>;

#[derive(Default)]
pub(crate) struct Batch {
    pub overlay: Overlay,
    pub outcome: Outcome,
    /// Whether a change in it was answered already.
    pub has_early: bool,
    /// Whether a change in it waits to be answered.
    pub has_awaited: bool,
}

/// What only the flusher needs of a batch.
#[derive(Default)]
struct Cargo {
    /// What the data cache must learn, in order.
    contents: Vec<(Span, Option<Bytes>)>,
    small_writes: Vec<Bytes>,
    payload_bytes: u32,
    large_writes: Vec<oneshot::Receiver<Result<Address, Error>>>,
    /// The most that it can add to the shard's live bytes.
    added_bytes: u64,
    large_bytes: u64,
    dirty_bytes: u64,
    _token: Option<Token>,
}

#[derive(Default)]
pub(crate) struct Journal {
    gathering: Batch,
    cargo: Cargo,
    flushing: Option<Arc<Batch>>,
    has_flusher: bool,
    pub acknowledged: Position,
    next_lane: usize,
}

impl Journal {
    /// Newest first.
    pub fn pending(&self) -> impl Iterator<Item = &Batch> {
        Some(&self.gathering).filter(|batch| !batch.overlay.is_empty()).into_iter().chain(self.flushing.as_deref())
    }

    pub fn newest_outcome(&self) -> Option<Outcome> {
        self.pending().next().map(|batch| batch.outcome.clone())
    }
}

impl Shard {
    /// Adds one transaction's changes to the gathering batch.
    pub(crate) fn gather(self: &Arc<Self>, state: &mut State, changes: &mut Vec<Change>, answer: Answer) {
        let (generation, journal) = (state.manifest.generation, &mut state.journal);
        let dirty_before = journal.cargo.dirty_bytes;
        for change in changes.drain(..) {
            match change {
                Change::Set(span, value) => {
                    journal.cargo.contents.extend((value == Value::Hole).then_some((span, None)));
                    journal.add(Entry { span, generation, value }, true);
                }
                Change::Move(entry) => journal.add(entry, false),
                Change::Write(data) => self.gather_write(journal, data, generation),
            }
        }
        self.replace_dirty_bytes(dirty_before, journal.cargo.dirty_bytes);
        journal.cargo._token.get_or_insert_with(|| state.in_flight.token());
        journal.gathering.has_early |= answer == Answer::AtOnce;
        journal.gathering.has_awaited |= answer == Answer::WhenDurable;
        if !std::mem::replace(&mut journal.has_flusher, true) {
            self.world().spawn(Box::pin(self.clone().flush_batches()));
        }
    }

    fn gather_write(
        self: &Arc<Self>,
        journal: &mut Journal,
        Prepared { mut entries, stored, plain }: Prepared,
        generation: Generation,
    ) {
        let (cargo, bytes) = (&mut journal.cargo, stored.len() as u64);
        entries.iter_mut().for_each(|entry| entry.generation = generation);
        cargo.added_bytes += bytes;
        cargo.dirty_bytes += plain.len() as u64;
        cargo.contents.push((joined(&entries), (bytes > 0).then_some(plain)));
        let provisional = if stored.len() < self.resources.config.large_write_bytes {
            let offset = cargo.payload_bytes;
            cargo.payload_bytes += stored.len() as u32;
            cargo.small_writes.push(stored);
            Address { extent: OWN_PAYLOAD, offset }
        } else {
            journal.next_lane = (journal.next_lane + 1) % self.streams.data.len();
            let (shard, lane, summary) = (self.clone(), journal.next_lane, record::encode(0, &entries));
            let (sender, receiver) = oneshot::channel();
            self.world().spawn(Box::pin(async move {
                let appended = shard.streams.data[lane].append(&summary, &[stored]).await;
                let _ = sender.send(appended.map(|appended| appended.address).map_err(Error::from));
            }));
            cargo.large_writes.push(receiver);
            cargo.large_bytes += bytes;
            Address { extent: Sequence(cargo.large_writes.len() as u64), offset: 0 }
        };
        for mut entry in entries {
            record::resolve(&mut entry, &[provisional]);
            journal.add(entry, true);
        }
    }

    async fn flush_batches(self: Arc<Self>) {
        loop {
            let (batch, mut cargo, number, failure) = {
                let state = &mut *self.state.lock();
                let journal = &mut state.journal;
                journal.has_flusher = !journal.gathering.overlay.is_empty();
                if !journal.has_flusher {
                    return;
                }
                let batch = journal.flushing.insert(Arc::new(std::mem::take(&mut journal.gathering))).clone();
                (batch, std::mem::take(&mut journal.cargo), journal.acknowledged.record + 1, state.failure.clone())
            };
            let outcome = match failure {
                None => self.flush_batch(&batch, &mut cargo, number).await,
                Some(failure) => Err(failure),
            };
            // Later batches were built on this one.
            let outcome = outcome.map_err(|error| self.fail(error));
            let _ = batch.outcome.set(outcome);
            self.replace_dirty_bytes(cargo.dirty_bytes, 0);
            self.resources.progress.notify_waiters();
        }
    }

    async fn flush_batch(&self, batch: &Batch, cargo: &mut Cargo, number: u64) -> Result<Vec<Address>, Error> {
        let mut payloads = vec![Address { extent: OWN_PAYLOAD, offset: 0 }];
        for large_write in cargo.large_writes.drain(..) {
            payloads.push(large_write.await.unwrap_or(Err(Error::Closed))?);
        }
        let mut entries: Vec<_> = batch.overlay.iter().cloned().collect();
        entries.iter_mut().for_each(|entry| record::resolve(entry, &payloads));
        let appended = self.streams.journal.append(&record::encode(number, &entries), &cargo.small_writes).await?;
        payloads[0] = appended.address;
        entries.iter_mut().for_each(|entry| record::resolve(entry, &payloads[..1]));

        let mut state = self.state.lock();
        state.journal.flushing = None;
        state.apply(Position { record: number, next: appended.end }, entries, appended.total_bytes);
        state.recent.added_bytes += cargo.added_bytes;
        state.recent.large_bytes += cargo.large_bytes;
        state.last_change = self.world().monotonic();
        self.report_load(&mut state);

        self.resources.data.update(Shelf::Objects(self.instance), cargo.contents.drain(..));
        drop(state);
        self.resources.trim_cache();
        Ok(payloads)
    }

    /// Applies the records that follow the checkpoint.
    pub(crate) async fn replay(&self) -> Result<(), Error> {
        let start = {
            let state = &mut *self.state.lock();
            state.journal.acknowledged = state.manifest.position;
            state.manifest.position
        };
        let (mut expected, mut gap, mut last) = (start.record + 1, None, None);
        for (sequence, end) in self.journal_extents(start.next.extent).await? {
            let offset = if sequence == start.next.extent { start.next.offset } else { 0 };
            let mut walk = self.owner.extent(sequence)?.walk(offset)?;
            while let Some(step) = walk.next().await {
                let found = match step {
                    Step::Append(found) => found,
                    Step::Gap { offset, .. } => {
                        gap = gap.or(Some((Address { extent: sequence, offset }, walk.has_lost_a_disk())));
                        continue;
                    }
                };
                let (number, entries) = record::decode(&found.summary, found.payload)?;
                if number >= end {
                    break;
                } else if number > expected {
                    return Err(unreadable(expected, gap.unwrap_or((found.payload, false))));
                } else if number == expected {
                    let record = (Position { record: number, next: found.end }, entries, found.total_bytes());
                    last.replace(record).into_iter().for_each(|earlier| self.state.lock().redo(earlier));
                    (expected, gap) = (number + 1, None);
                }
            }
        }
        // An owner that never saw this record has dropped its data, and a recovery found it on a stale replica.
        let is_stray =
            |entry: &Entry| entry.pointer().is_some_and(|it| self.owner.extent(it.stored.address.extent).is_err());
        match last {
            Some((position, entries, _)) if entries.iter().any(is_stray) => {
                tracing::warn!(shard = %self.id(), position.record, "the last record is left out, as its data is gone")
            }
            last => last.into_iter().for_each(|last| self.state.lock().redo(last)),
        }
        gap.map_or(Ok(()), |gap| Err(unreadable(expected, gap)))
    }

    /// Each with the first number that a later extent has. A record that was not acknowledged is written again there,
    /// or its number is given to another by the next owner, so from that number on the earlier extent does not count.
    async fn journal_extents(&self, first: Sequence) -> Result<Vec<(Sequence, RecordNumber)>, Error> {
        let mut statuses = self.owner.extents();
        statuses.retain(|status| status.stream == StreamKind::Journal && status.sequence >= first);
        let (mut extents, mut end) = (Vec::new(), RecordNumber::MAX);
        while let Some(ExtentStatus { sequence, .. }) = statuses.pop() {
            extents.push((sequence, end));
            if statuses.is_empty() {
                break;
            }
            let mut walk = self.owner.extent(sequence)?.walk(0)?;
            while let Some(step) = walk.next().await {
                match step {
                    Step::Append(found) => {
                        end = end.min(record::decode(&found.summary, found.payload)?.0);
                        break;
                    }
                    Step::Gap { .. } if walk.has_lost_a_disk() => {
                        return Err(Error::Unavailable(format!(
                            "a disk with journal extent {sequence} does not answer"
                        )));
                    }
                    Step::Gap { .. } => {}
                }
            }
        }
        extents.reverse();
        Ok(extents)
    }
}

fn unreadable(number: u64, (near, may_pass): (Address, bool)) -> Error {
    let reason = format!("journal record {number}, near {near}, has no good copy on the disks that are present");
    if may_pass { Error::Unavailable(reason) } else { Error::Damaged(reason) }
}

impl Journal {
    fn add(&mut self, entry: Entry, is_new: bool) {
        // Twice, as the pool's budget counts the index.
        self.cargo.added_bytes += if is_new { 2 * entry.encoded_bytes() } else { 0 };
        self.cargo.dirty_bytes += entry.memory_bytes();
        self.gathering.overlay.insert(entry);
    }
}

impl State {
    fn redo(&mut self, (position, entries, journal_bytes): (Position, Vec<Entry>, u32)) {
        let data_bytes = |entry: &Entry| entry.pointer().map_or(0, |pointer| pointer.stored.live_bytes(entry.span));
        self.recent.added_bytes += entries.iter().map(|it| data_bytes(it) + 2 * it.encoded_bytes()).sum::<u64>();
        self.apply(position, entries, journal_bytes);
    }

    fn apply(&mut self, position: Position, entries: Vec<Entry>, journal_bytes: u32) {
        let mut last_named = position.next.extent;
        self.named.insert(last_named, position.record);
        for entry in entries {
            if let Some(extent) =
                entry.pointer().map(|pointer| pointer.stored.address.extent).filter(|&extent| extent != last_named)
            {
                self.named.insert(extent, position.record);
                last_named = extent;
            }
            self.recent.overlay.insert(entry);
        }
        self.recent.journal_bytes += u64::from(journal_bytes);
        (self.journal.acknowledged, self.recent.position) = (position, position);
    }
}
