//! One open shard: its state, the lock that orders it, and the two ways in.
//!
//! An operation runs under the lock and never waits there. If it lacks a page, the page is loaded and the operation
//! runs again from the start. Its result is given out only when everything that it depends on is durable.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join, join_all, select};
use parking_lot::Mutex;
use weft_fabric::{Copies, Owner, Sequence, ShardId, Stream, StreamKind};
use weft_runtime::{World, within};

use crate::cache::Shelf;
use crate::checkpoint::Upkeep;
use crate::footprint::Footprint;
use crate::fragmented::Fragmented;
use crate::in_flight::{InFlight, Token};
use crate::index::{Child, Overlay, Pager, Pins};
use crate::journal::{Journal, Outcome};
use crate::key::Span;
use crate::manifest::{Manifest, Position};
use crate::prepare::Failures;
use crate::read_ahead::Trails;
use crate::record::RecordNumber;
use crate::resources::{Admission, Load, Resources, Rounds};
use crate::view::Change;
use crate::{Error, Intent, Space, Transaction, View};

/// Data extents that are open at once, so that one file uses many disks.
const LANES_MAX: usize = 8;
/// A writer that has waited this many in vain is refused, although others keep the cleaner busy.
const CLEANING_ROUNDS_MAX: u32 = 1000;
const ADMISSION_INTERVAL: Duration = Duration::from_millis(250);
/// Clients wait for a shard that closes, and a takeover would not take longer.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);
/// Large writes are not replayed, but a checkpoint after this many replays' worth lets overwritten ones be dropped.
const LARGE_BYTES_PER_REPLAY_BYTE: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Also waits for all earlier changes, even if the closure made none.
    WhenDurable,
    /// A crash may undo the change until [`Shard::flush`] has returned. Readers see it from now on.
    AtOnce,
}

pub struct Shard {
    pub(crate) resources: Arc<Resources>,
    pub(crate) owner: Arc<Owner>,
    /// Tells this opening of the shard from all others in the caches.
    pub(crate) instance: u32,
    pub(crate) streams: Streams,
    pub(crate) state: Mutex<State>,
    pub(crate) upkeep: Upkeep,
    pub(crate) trails: Mutex<Trails>,
    pub(crate) fragmented: Mutex<Fragmented>,
    pub(crate) compression_failures: Failures,
    pub(crate) footprint: Footprint,
}

pub(crate) struct Streams {
    pub journal: Arc<Stream>,
    pub data: Vec<Arc<Stream>>,
    /// For what the cleaner moves, which has outlived its neighbours and so is kept apart from new data.
    pub cold: Arc<Stream>,
    pub index: Arc<Stream>,
}

/// Acknowledged changes that no checkpoint has yet.
#[derive(Default)]
pub(crate) struct Recent {
    pub overlay: Overlay,
    pub journal_bytes: u64,
    pub large_bytes: u64,
    /// The most that they can add to the shard's live bytes.
    pub added_bytes: u64,
    /// Of the last of them.
    pub position: Position,
}

#[derive(Default)]
pub(crate) struct State {
    pub journal: Journal,
    pub recent: Recent,
    /// What the checkpoint under way is writing, or what the last one could not write.
    pub frozen: Option<Arc<Recent>>,
    /// The durable checkpoint, and two things derived from it.
    pub manifest: Arc<Manifest>,
    pub trees: Vec<Child>,
    live_bytes: u64,
    /// The last record that lies in, or points into, each extent. Until that is merged, its live bytes may be too low.
    pub named: BTreeMap<Sequence, RecordNumber>,
    pub in_flight: InFlight,
    pub load: Load,
    pub last_change: Duration,
    pub operations: u64,
    is_closing: bool,
    pub failure: Option<Error>,
    /// Kept for its allocation.
    changes: Vec<Change>,
}

enum Attempt<T> {
    Done(T, Option<Outcome>),
    Missed(Token),
}

impl Shard {
    pub(crate) async fn open(
        resources: Arc<Resources>,
        id: ShardId,
        copies: Copies,
        instance: u32,
    ) -> Result<Arc<Self>, Error> {
        let owner = resources.fabric.own(id, copies).await?;
        let stream = |kind| Stream::new(owner.clone(), kind);
        let lanes = (resources.fabric.devices() / owner.room().copies as usize).clamp(1, LANES_MAX);
        let streams = Streams {
            journal: stream(StreamKind::Journal),
            data: (0..lanes).map(|_| stream(StreamKind::Data)).collect(),
            cold: stream(StreamKind::Data),
            index: stream(StreamKind::Index),
        };
        let (state, upkeep, trails, fragmented, compression_failures, footprint) = Default::default();
        let shard = Self {
            resources,
            owner,
            instance,
            streams,
            state,
            upkeep,
            trails,
            fragmented,
            compression_failures,
            footprint,
        };
        match shard.owner.checkpoint() {
            Some(root) if root.is_empty() => shard.salvage().await?,
            _ => shard.resume(Manifest::load(&shard.owner).await?).await?,
        }
        shard.report_load(&mut shard.state.lock());
        Ok(Arc::new(shard))
    }

    /// Starts from `manifest`, whatever was tried before, and replays what follows it.
    pub(crate) async fn resume(&self, manifest: Manifest) -> Result<(), Error> {
        let mut state = State { last_change: self.world().monotonic(), ..State::default() };
        // Nothing says which extents the runs point into.
        let with_data = self.owner.extents().into_iter().filter(|status| status.stream != StreamKind::Index);
        state.named = with_data.map(|status| (status.sequence, manifest.position.record)).collect();
        *self.fragmented.lock() = Fragmented::from_series(&manifest.fragmented);
        state.install(manifest);
        *self.state.lock() = state;
        self.distrust_damaged_runs().await;
        self.replay().await
    }

    pub fn id(&self) -> ShardId {
        self.owner.shard()
    }

    /// Grows each time that the shard is opened.
    pub fn epoch(&self) -> u64 {
        self.owner.epoch()
    }

    pub fn world(&self) -> &dyn World {
        &*self.resources.world
    }

    /// The whole pool, in bytes that this shard's user can store.
    pub fn space(&self) -> Space {
        self.resources.budget(self.owner.room()).space()
    }

    /// Of one copy, with the index. What was overwritten or erased still counts until it is merged into the base tree.
    pub fn stored_bytes(&self) -> u64 {
        let load = self.state.lock().load;
        (load.settled_bytes + load.unsettled_bytes).checked_div(load.copies).unwrap_or(0)
    }

    /// New writes follow at once, and older data in the background.
    pub async fn set_copies(&self, copies: Copies) -> Result<(), Error> {
        if copies != self.owner.copies() {
            self.owner.set_copies(copies).await?;
            self.report_load(&mut self.state.lock());
        }
        Ok(())
    }

    /// Why the shard has given up, if it has. Opening it again recovers all that was acknowledged.
    pub fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone().or(self.owner.is_fenced().then_some(Error::Closed))
    }

    /// Runs `read` on a consistent view. It runs again whenever it has missed a page, whatever it returned.
    pub async fn read<T, E: From<Error>>(&self, read: impl FnMut(&mut View<'_>) -> Result<T, E>) -> Result<T, E> {
        self.view(true, false, read).await
    }

    /// Like [`Shard::read`], but it sees every change so far, and waits for those that it has seen.
    pub async fn read_latest<T, E: From<Error>>(
        &self,
        read: impl FnMut(&mut View<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.view(true, true, read).await
    }

    /// Whether a change could be made now without waiting for nodes or disks.
    pub fn is_writable(&self) -> bool {
        self.owner.room().is_writable
    }

    /// Whether it is open only to be checked, so that any change would stop it.
    pub fn is_read_only(&self) -> bool {
        self.resources.fabric.is_read_only()
    }

    /// For the engine's own work, to which writes that were answered early need not be visible.
    pub(crate) async fn read_durable<T>(
        &self,
        read: impl FnMut(&mut View<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.view(false, false, read).await
    }

    async fn view<T, E: From<Error>>(
        &self,
        is_client: bool,
        is_latest: bool,
        mut read: impl FnMut(&mut View<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut pins = Pins::default();
        loop {
            let attempt = {
                let mut state = self.state.lock();
                state.ensure_open()?;
                state.operations += u64::from(is_client);
                // Nobody has been told of the other pending changes, so this read may come before them.
                let sees_pending = is_latest || (is_client && state.journal.pending().any(|batch| batch.has_early));
                let mut view = View::new(&state, sees_pending, Pager::new(self, &mut pins));
                let result = read(&mut view);
                if view.pager.has_missed() {
                    Attempt::Missed(state.in_flight.token())
                } else {
                    Attempt::Done(result, view.dependency())
                }
            };
            match attempt {
                Attempt::Missed(_token) => Box::pin(Pager::new(self, &mut pins).load_missed()).await,
                Attempt::Done(result, dependency) => {
                    return self.release(dependency, is_client).await.map_err(E::from).and(result);
                }
            }
        }
    }

    /// Like [`Shard::read`]. If `change` succeeds without having missed a page, all that it asked for happens at once.
    pub async fn change<T, E: From<Error>>(
        self: &Arc<Self>,
        intent: Intent,
        answer: Answer,
        change: impl FnMut(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.transact(Some(intent), answer, change).await
    }

    /// Without an intent, the change is the engine's own and does not wait for room.
    pub(crate) async fn transact<T, E: From<Error>>(
        self: &Arc<Self>,
        intent: Option<Intent>,
        answer: Answer,
        mut change: impl FnMut(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (mut pins, mut last_round, mut rounds) = (Pins::default(), None, 0);
        loop {
            let progress = self.resources.progress.notified();
            let admission = intent.map_or(Admission::Granted, |intent| {
                self.resources.admit(self.owner.room(), &self.footprint, intent, last_round.take())
            });
            match admission {
                Admission::Granted | Admission::Refused(_) => {
                    let refusal = if let Admission::Refused(error) = admission { Some(error) } else { None };
                    match self.attempt(intent.is_some(), refusal, answer, &mut pins, &mut change)? {
                        Attempt::Missed(_token) => Box::pin(Pager::new(self, &mut pins).load_missed()).await,
                        Attempt::Done(result, dependency) => {
                            return self.release(dependency, intent.is_some()).await.map_err(E::from).and(result);
                        }
                    }
                }
                Admission::AfterProgress => {
                    self.state.lock().ensure_open()?;
                    // With a limit, since the pool may also fill up or fail meanwhile.
                    select(pin!(progress), self.world().sleep(ADMISSION_INTERVAL)).await;
                }
                Admission::AfterCleaning => {
                    self.state.lock().ensure_open()?;
                    let round = Box::pin(self.resources.await_cleaning()).await;
                    rounds += 1;
                    last_round = Some(Rounds { was_stuck: round.was_stuck || rounds >= CLEANING_ROUNDS_MAX, ..round });
                }
            }
        }
    }

    fn attempt<T, E: From<Error>>(
        self: &Arc<Self>,
        is_client: bool,
        refusal: Option<Error>,
        answer: Answer,
        pins: &mut Pins,
        change: &mut impl FnMut(&mut Transaction<'_>) -> Result<T, E>,
    ) -> Result<Attempt<Result<T, E>>, Error> {
        let state = &mut *self.state.lock();
        state.ensure_open()?;
        state.operations += u64::from(is_client);
        let mut changes = std::mem::take(&mut state.changes);
        let (result, dependency, has_missed) = {
            let mut transaction =
                Transaction { view: View::new(state, true, Pager::new(self, pins)), changes: &mut changes, refusal };
            (change(&mut transaction), transaction.dependency(), transaction.pager.has_missed())
        };
        if has_missed {
            return Ok(Attempt::Missed(state.in_flight.token()));
        }
        // An early answer may show other early changes, but none whose maker still waits.
        let dependency =
            dependency.filter(|_| result.is_err() || state.journal.pending().any(|batch| batch.has_awaited));
        if result.is_ok() && !changes.is_empty() {
            self.gather(state, &mut changes, answer);
            state.changes = changes;
        }
        Ok(Attempt::Done(result, if answer == Answer::AtOnce { dependency } else { state.journal.newest_outcome() }))
    }

    /// Waits until every change so far is durable.
    pub async fn flush(&self) -> Result<(), Error> {
        let newest = {
            let state = self.state.lock();
            state.failure.clone().map_or(Ok(state.journal.newest_outcome()), Err)?
        };
        self.release(newest, false).await
    }

    /// Waits until a result may be given out: what it shows is durable, and for a client, no other node has served since.
    async fn release(&self, dependency: Option<Outcome>, is_client: bool) -> Result<(), Error> {
        if let Some(outcome) = dependency {
            outcome.wait().await.as_ref().map_err(Error::clone)?;
        }
        if is_client && !self.owner.is_surely_current() {
            Box::pin(self.streams.journal.confirm()).await?;
        }
        Ok(())
    }

    /// Refuses new operations, and leaves the next owner nothing to recover or replay.
    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.state.lock().is_closing = true;
        let closed = async {
            self.flush().await?;
            let index = async {
                if !self.resources.fabric.is_read_only() {
                    self.checkpoint().await?;
                }
                Ok(self.streams.index.seal().await?)
            };
            // All at once, since clients wait.
            let (index, others) = join(index, seal(self.streams.without_index())).await;
            others.and(index)
        };
        let closed = self.unless_stuck(closed).await;
        self.abandon();
        closed
    }

    /// In a cluster, a write waits for other nodes without end, and the next owner can recover instead.
    pub(crate) async fn unless_stuck(&self, work: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if !self.resources.fabric.is_clustered() {
            return work.await;
        }
        let patience = if self.owner.room().is_writable { CLOSING_PATIENCE } else { Duration::ZERO };
        within(self.world(), patience, work).await.unwrap_or(Ok(()))
    }

    /// Ends all work, as a crash would.
    pub(crate) fn abandon(&self) {
        self.fail(Error::Closed);
        self.owner.fence();
        self.resources.pages.forget_shard(self.instance);
        for shelf in [Shelf::Objects(self.instance), Shelf::Extents(self.instance)] {
            self.resources.data.update(shelf, [(Span::ALL, None)]);
        }
    }

    /// Gives up for good, and returns what callers are told from now on.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let mut state = self.state.lock();
        if state.failure.is_none() && error != Error::Closed {
            tracing::error!(shard = %self.id(), %error, "the shard stops, and must be opened again");
        }
        // Changes under way may have happened, which no other kind of error allows.
        let failure = if error == Error::Closed { error } else { Error::Unavailable(error.to_string()) };
        let failure = state.failure.get_or_insert(failure).clone();
        self.report_load(&mut state);
        self.resources.progress.notify_waiters();
        failure
    }

    pub(crate) async fn seal_streams(&self) -> Result<(), Error> {
        seal(self.streams.without_index().chain([&self.streams.index])).await
    }

    /// For a shard that does not change while disks come and go.
    pub(crate) fn follow_copies(&self) {
        let state = &mut *self.state.lock();
        if state.load.copies != self.owner.room().copies {
            self.report_load(state);
        }
    }

    /// Brings the shard's part of the node's gauges up to date.
    pub(crate) fn report_load(&self, state: &mut State) {
        let (config, room) = (&self.resources.config, self.owner.room());
        let mut load = Load { copies: room.copies, ..Load::default() };
        if state.failure.is_none() {
            for recent in [Some(&state.recent), state.frozen.as_deref()].into_iter().flatten() {
                let replay_bytes = recent.journal_bytes + recent.large_bytes / LARGE_BYTES_PER_REPLAY_BYTE;
                load.backlog +=
                    recent.overlay.memory_bytes().max(replay_bytes * config.overlay_bytes / config.replay_bytes);
                load.unsettled_bytes += recent.added_bytes * room.copies;
            }
            load.unsettled_bytes += state.manifest.runs.iter().map(|run| run.added_bytes).sum::<u64>() * room.copies;
            load.settled_bytes = state.live_bytes * room.copies;
            load.index_bytes = state.manifest.page_bytes * room.copies;
        }
        self.footprint.backlog.replace(state.load.backlog, load.backlog);
        self.resources.replace_load(std::mem::replace(&mut state.load, load), load);
        let budget = self.resources.budget(room);
        if self.resources.backlog.get() >= config.overlay_bytes || budget.needs_settling() {
            self.resources.janitor_needed.notify_one();
        }
        if budget.free_bytes < budget.wanted_free_bytes() {
            self.resources.cleaner_needed.notify_one();
        }
    }
}

impl Streams {
    fn without_index(&self) -> impl Iterator<Item = &Arc<Stream>> {
        [&self.journal, &self.cold].into_iter().chain(&self.data)
    }
}

async fn seal(streams: impl Iterator<Item = &Arc<Stream>>) -> Result<(), Error> {
    Ok(join_all(streams.map(|stream| stream.seal())).await.into_iter().collect::<Result<(), _>>()?)
}

impl State {
    pub fn ensure_open(&self) -> Result<(), Error> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None if self.is_closing => Err(Error::Closed),
            None => Ok(()),
        }
    }

    pub fn install(&mut self, manifest: Manifest) {
        self.trees = manifest.trees();
        self.live_bytes = manifest.live_bytes.values().sum();
        self.named.retain(|_, &mut record| record > manifest.merged.record);
        self.manifest = Arc::new(manifest);
    }

    /// Whether the base tree has every acknowledged change.
    pub fn is_settled(&self) -> bool {
        self.manifest.merged.record == self.journal.acknowledged.record
    }
}
