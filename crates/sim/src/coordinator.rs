//! A coordinator in memory, which takes every liberty that etcd does.
//!
//! A commit takes effect between two steps, so one in flight at a crash may have happened. It has no task of its own:
//! whoever looks at it first does what has become due.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{Either, select};
use futures_util::stream::{self, LocalBoxStream};
use parking_lot::{Mutex, MutexGuard};
use weft_coordinator::record::Record;
use weft_coordinator::{
    Answer, Commit, Coordinator, Entry, Error, History, Lease, Leases, Revision, Snapshot, Transaction,
};
use weft_fabric::{EXTENT_PREFIX, ExtentRecord};
use weft_runtime::World;

use crate::SimWorld;

/// etcd's, with its default election timeout.
const LIFETIME_MIN: Duration = Duration::from_secs(2);
/// A lease's end is due up to this late, and watches look this often, which together is etcd's half second.
const LATENESS_MILLIS_MAX: u64 = 250;
/// How long a call or a watch takes to give up.
const TIMEOUT_MILLIS_MAX: u64 = 2000;
const LANDING_MILLIS_MAX: u64 = 10_000;
/// One in so many commits is followed by a compaction.
const COMPACTION_ODDS: u64 = 200;

#[derive(Default)]
pub(crate) struct State {
    entries: BTreeMap<String, Entry>,
    pub revision: Revision,
    /// One in so many commits reports a failure, whether or not it happened.
    pub errors: Option<u64>,
    /// Says that a lease lasts this many times as long as it does.
    pub lease_boast: Option<u32>,
    /// Whether it is a server of its own, where commits outlive their senders and others raise the revision too.
    is_remote: bool,
    is_down: bool,
    leases: BTreeMap<Lease, Term>,
    leases_granted: u64,
    leased_keys: BTreeMap<String, Lease>,
    /// Commits that were reported as failed, and when they land.
    stragglers: Vec<(Duration, Transaction)>,
    history: Arc<History>,
}

struct Term {
    lifetime: Duration,
    expiry: Duration,
    lateness: Duration,
}

/// One node's connection. A clone is the same connection.
#[derive(Clone)]
pub struct SimCoordinator {
    world: SimWorld,
    pub(crate) state: Arc<Mutex<State>>,
    is_cut_off: Arc<AtomicBool>,
    /// When this connection last sent a change.
    pub(crate) last_sent: Arc<Mutex<Duration>>,
}

impl SimCoordinator {
    /// A single node's.
    pub fn embedded(world: SimWorld) -> Self {
        Self { world, state: Arc::default(), is_cut_off: Arc::default(), last_sent: Arc::default() }
    }

    /// A cluster's.
    pub fn etcd(world: SimWorld) -> Self {
        let coordinator = Self::embedded(world);
        coordinator.state.lock().is_remote = true;
        coordinator
    }

    /// Another node's connection to the same coordinator.
    pub fn connect(&self) -> Self {
        Self { is_cut_off: Arc::default(), last_sent: Arc::default(), ..self.clone() }
    }

    /// For this connection alone.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.store(is_cut_off, Ordering::Relaxed);
    }

    /// For all connections. After an outage, either a new leader extends all leases or the old one ends those due.
    pub fn set_down(&self, is_down: bool) {
        let mut state = self.current();
        if state.is_down && !is_down && self.world.one_in(2) {
            state.leases.values_mut().for_each(|term| term.expiry = self.world.monotonic() + term.lifetime);
        }
        state.is_down = is_down;
    }

    /// What it holds at this moment.
    pub(crate) fn peek(&self, prefix: &str) -> Vec<Entry> {
        self.current().entries.values().filter(|entry| entry.key.starts_with(prefix)).cloned().collect()
    }

    /// Ends at the next change to a key that starts with `prefix`.
    pub(crate) async fn next_change(&self, prefix: &str) {
        let (history, mut revision) = {
            let state = self.current();
            (state.history.clone(), state.revision)
        };
        while let Ok(commit) = history.after(revision).await
            && commit.changes.iter().all(|(key, _)| !key.starts_with(prefix))
        {
            revision = commit.revision;
        }
    }

    /// Leaves no commit on its way.
    pub(crate) fn land_stragglers(&self) {
        self.state.lock().stragglers.iter_mut().for_each(|(landing, _)| *landing = Duration::ZERO);
        drop(self.current());
    }

    /// Every watch that is behind must take a snapshot.
    pub(crate) fn compact(&self) {
        let state = self.current();
        state.history.forget(state.revision);
    }

    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if !state.is_down {
            state.catch_up(&self.world);
        }
        state
    }

    fn is_heard(&self) -> bool {
        !self.current().is_down && !self.is_cut_off.load(Ordering::Relaxed)
    }

    fn millis_below(&self, millis: u64) -> Duration {
        Duration::from_millis(self.world.within(1..millis))
    }

    /// A message on its way there or back.
    async fn travel(&self, what: impl Hash) -> Result<(), Error> {
        self.world.step(what).await;
        self.hear().await
    }

    /// A short silence is only a delay.
    async fn hear(&self) -> Result<(), Error> {
        if !self.is_heard() {
            self.world.sleep(self.millis_below(TIMEOUT_MILLIS_MAX)).await;
        }
        if self.is_heard() { Ok(()) } else { Err(timeout()) }
    }

    fn call<'a, T: 'a>(&'a self, work: impl FnOnce(&mut State) -> T + 'a) -> Answer<'a, T> {
        Box::pin(async move {
            self.travel(()).await?;
            let answer = work(&mut self.current());
            if self.state.lock().is_remote {
                self.travel(()).await?;
            }
            Ok(answer)
        })
    }

    async fn carry(&self, transaction: &Transaction) -> Result<(), Error> {
        self.travel(&transaction.changes).await?;
        let fails = self.state.lock().errors.is_some_and(|count| self.world.one_in(count));
        if fails { Err(timeout()) } else { Ok(()) }
    }

    async fn send(self, transaction: Transaction) -> Result<Revision, Error> {
        let (transaction, was_heard) = (transaction.admit()?, self.is_heard());
        if let Err(error) = self.carry(&transaction).await {
            let mut state = self.state.lock();
            if state.is_remote && was_heard && self.world.one_in(2) {
                let delay = Duration::from_millis(self.world.scaled(1..LANDING_MILLIS_MAX));
                state.stragglers.push((self.world.monotonic() + delay, transaction));
            }
            return Err(error);
        }
        let revision = self.current().apply(&self.world, &transaction);
        self.carry(&transaction).await.and(revision)
    }

    /// The commit after `revision`, and the revision up to which commits have arrived with it and so do not lag again.
    async fn deliver(&self, revision: Revision, arrived: Revision) -> Result<(Commit, Revision), Error> {
        let history = self.state.lock().history.clone();
        loop {
            self.hear().await?;
            let next = pin!(history.after(revision));
            let Either::Left((commit, _)) =
                select(next, self.world.sleep(self.millis_below(LATENESS_MILLIS_MAX))).await
            else {
                continue;
            };
            let (commit, latest) = (commit?, self.state.lock().revision);
            if commit.revision <= arrived {
                return Ok((commit, arrived));
            }
            let micros = self.world.scaled(if self.world.one_in(50) { 1000..300_000 } else { 5..1000 });
            self.world.sleep(Duration::from_micros(micros)).await;
            return self.hear().await.map(|()| (commit, latest));
        }
    }
}

fn describe(key: &str, value: Option<&[u8]>) -> String {
    match value {
        Some(value) if key.starts_with(EXTENT_PREFIX) => format!("{:x?}", ExtentRecord::decode(value)),
        _ => format!("{:?}", value.map(|value| value.escape_ascii().to_string())),
    }
}

fn timeout() -> Error {
    Error::Unavailable("simulated timeout".into())
}

impl State {
    fn catch_up(&mut self, world: &SimWorld) {
        let now = world.monotonic();
        let ended = self.leases.iter().filter(|(_, term)| term.expiry + term.lateness <= now).map(|(&lease, _)| lease);
        for lease in Vec::from_iter(ended) {
            self.end(world, lease);
        }
        for (_, transaction) in Vec::from_iter(self.stragglers.extract_if(.., |(landing, _)| *landing <= now)) {
            let _ = self.apply(world, &transaction);
        }
    }

    fn end(&mut self, world: &SimWorld, lease: Lease) {
        self.leases.remove(&lease);
        let keys = self.leased_keys.iter().filter(|(_, held)| **held == lease).map(|(key, _)| key);
        let deletes = keys.fold(Transaction::default(), Transaction::delete);
        self.apply(world, &deletes).expect("it expects nothing");
    }

    fn apply(&mut self, world: &SimWorld, transaction: &Transaction) -> Result<Revision, Error> {
        let Transaction { expectations, changes, lease } = transaction;
        if expectations.iter().any(|(key, revision)| self.entries.get(key).map(|entry| entry.revision) != *revision)
            || lease.is_some_and(|lease| transaction.puts() && !self.leases.contains_key(&lease))
        {
            return Err(Error::Conflict);
        }
        let changes = changes.iter().filter(|(key, value)| value.is_some() || self.entries.contains_key(key));
        let (changes, revision) = (Vec::from_iter(changes.cloned()), self.revision + 1);
        if changes.is_empty() {
            return Ok(0);
        }
        for (key, value) in changes.clone() {
            tracing::trace!(revision, key, value = describe(&key, value.as_deref()));
            match lease.filter(|_| value.is_some()) {
                Some(lease) => self.leased_keys.insert(key.clone(), lease),
                None => self.leased_keys.remove(&key),
            };
            match value {
                Some(value) => self.entries.insert(key.clone(), Entry { key, value, revision }),
                None => self.entries.remove(&key),
            };
        }
        self.history.record(Commit { revision, changes });
        self.revision = revision;
        if world.one_in(COMPACTION_ODDS) {
            self.history.forget(revision.saturating_sub(world.scaled(1..100) - 1));
        }
        // Another user of the same etcd, whose commits no watch delivers.
        if self.is_remote && world.one_in(10) {
            self.revision += 1;
            self.history.record(Commit { revision: self.revision, changes: Vec::new() });
        }
        Ok(revision)
    }
}

impl Coordinator for SimCoordinator {
    fn get<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Entry>> {
        self.call(move |state| state.entries.get(key).cloned())
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<Entry>> {
        self.call(move |state| state.entries.values().filter(|entry| entry.key.starts_with(prefix)).cloned().collect())
    }

    fn commit(&self, transaction: Transaction) -> Answer<'_, Revision> {
        *self.last_sent.lock() = self.world.monotonic();
        self.world.detach(self.clone().send(transaction))
    }

    fn revision(&self) -> Answer<'_, Revision> {
        self.call(|state| state.revision)
    }

    fn snapshot(&self) -> Answer<'_, Snapshot> {
        self.call(|state| Snapshot { revision: state.revision, entries: state.entries.values().cloned().collect() })
    }

    fn watch(&self, revision: Revision) -> LocalBoxStream<'static, Result<Commit, Error>> {
        Box::pin(stream::try_unfold((self.clone(), revision, 0), async |(coordinator, mut revision, mut arrived)| {
            loop {
                let commit;
                (commit, arrived) = coordinator.deliver(revision, arrived).await?;
                revision = commit.revision;
                if !commit.changes.is_empty() {
                    return Ok(Some((commit, (coordinator, revision, arrived))));
                }
            }
        }))
    }
}

impl Leases for SimCoordinator {
    fn grant(&self, lifetime: Duration) -> Answer<'_, (Lease, Duration)> {
        self.call(move |state| {
            let lifetime = Duration::from_secs_f64(lifetime.as_secs_f64().ceil()).max(LIFETIME_MIN);
            let (expiry, lateness) = (self.world.monotonic() + lifetime, self.millis_below(LATENESS_MILLIS_MAX));
            state.leases_granted += 1;
            state.leases.insert(Lease(state.leases_granted), Term { lifetime, expiry, lateness });
            (Lease(state.leases_granted), lifetime * state.lease_boast.unwrap_or(1))
        })
    }

    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        self.call(move |state| {
            let now = self.world.monotonic();
            match state.leases.get_mut(&lease).filter(|term| now < term.expiry) {
                Some(term) => term.expiry = now + term.lifetime,
                None => state.end(&self.world, lease),
            }
            state.leases.contains_key(&lease)
        })
    }

    fn revoke(&self, lease: Lease) -> Answer<'_, ()> {
        self.call(move |state| state.end(&self.world, lease))
    }
}
