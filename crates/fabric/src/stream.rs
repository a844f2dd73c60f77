//! An endless log made of extents.
//!
//! When an extent is full or a replica fails, the stream seals it and goes on in a new one on healthy disks. Extents
//! are used in order of sequence. A busy stream has the next one ready. An idle one holds none open, but for a journal
//! in a cluster, whose replicas vouch for the owner while the coordinator cannot.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use weft_runtime::World;

use crate::append::{Draft, Kind};
use crate::limits::{CONFIRMATION_PATIENCE, RETRY_PAUSE};
use crate::tail::{OVERHEAD_BYTES, Slot, Tail};
use crate::{Address, Error, Owner, StreamKind};

/// Extents start small, so that hundreds of shards are cheap, and double while they fill quickly.
const EXTENT_BYTES_FIRST: u32 = 4 << 20;
/// What an idle journal keeps open.
const STANDBY_EXTENT_BYTES: u32 = 256 << 10;
const EXTENT_BYTES_MAX: u32 = 256 << 20;
/// Zeros are written in vain if the traffic stops.
const ZEROED_EXTENT_BYTES_MAX: u32 = 16 << 20;
/// A journal's extents are cleaned more often, and replayed.
const JOURNAL_EXTENT_BYTES_MAX: u32 = 64 << 20;
const HALF_FULL_QUICKLY: Duration = Duration::from_secs(2);
/// In a small pool extents are smaller, so that the cleaner has a choice and open extents hold little.
const EXTENTS_PER_POOL_MIN: u64 = 128;
const EXTENTS_IN_FREE_SPACE_MIN: u64 = 16;
const EXTENT_BYTES_MIN: u64 = 64 << 10;
/// A journal whose appends are smaller on average is bound by the time of a flush, and gains from zeroed space.
const SLOW_APPEND_BYTES: u32 = 64 << 10;

/// After one to two of these without an append, the stream records that its last one was acknowledged.
const QUIET_INTERVAL: Duration = Duration::from_millis(400);
const QUIET_INTERVALS_BEFORE_SEAL: u32 = 50;
/// An append that finds no extent for this long gives up, unless it waits for the rest of a cluster.
const APPEND_PATIENCE: Duration = Duration::from_secs(5);

pub struct Stream {
    owner: Arc<Owner>,
    kind: StreamKind,
    state: Mutex<State>,
    /// The next extent. Held while one is made, which keeps them in order.
    spare: tokio::sync::Mutex<Option<Arc<Tail>>>,
    /// Read-locked by seals that run in the background.
    sealing: Arc<tokio::sync::RwLock<()>>,
    /// When the last question began that the replicas answered with no fence. Held while one is asked.
    confirmed_since: tokio::sync::Mutex<Duration>,
}

struct State {
    tail: Option<Arc<Tail>>,
    next_bytes: u32,
    has_asked_for_spare: bool,
    is_watched: bool,
    quiet_intervals: u32,
}

/// An acknowledged append.
pub struct Appended {
    /// Of the payload.
    pub address: Address,
    /// Where the next append to this extent would be.
    pub end: Address,
    /// With header, summary and padding.
    pub total_bytes: u32,
}

impl Stream {
    pub fn new(owner: Arc<Owner>, kind: StreamKind) -> Arc<Self> {
        let state = State {
            tail: None,
            next_bytes: EXTENT_BYTES_FIRST,
            has_asked_for_spare: false,
            is_watched: false,
            quiet_intervals: 0,
        };
        let stream = Arc::new(Self {
            owner,
            kind,
            state: Mutex::new(state),
            spare: tokio::sync::Mutex::new(None),
            sealing: Arc::default(),
            confirmed_since: tokio::sync::Mutex::default(),
        });
        if stream.stands_by() {
            stream.start_watch(&mut stream.state.lock());
        }
        stream
    }

    /// Stores `summary`, which a [`crate::Walk`] gives back, and `chunks` as one payload. A single aligned chunk is not
    /// copied. The future must be driven to its end, or the extent is sealed early.
    pub async fn append(self: &Arc<Self>, summary: &[u8], chunks: &[Bytes]) -> Result<Appended, Error> {
        let draft = Draft::new(Kind::Content, summary, chunks);
        let (mut attempts, mut deadline) = (0, None);
        loop {
            self.owner.enter()?;
            let error = match self.reserve(&draft).await {
                Ok((tail, slot)) => match slot.write(&draft).await {
                    Some(offset) => {
                        let (start, total_bytes) =
                            (Address { extent: tail.extent.id.sequence, offset }, draft.header.total_bytes());
                        let address = start.plus(draft.header.payload_start());
                        return Ok(Appended { address, end: start.plus(total_bytes), total_bytes });
                    }
                    None => Error::Unavailable("writes to the disks fail".into()),
                },
                Err(error) => error,
            };
            attempts += 1;
            let (fabric, now) = (&self.owner.fabric, self.world().monotonic());
            let gives_up = match error {
                // The index can be written later, but a shard whose journal or data is refused must stop.
                Error::NoSpace if self.kind == StreamKind::Index => attempts > 1,
                Error::Unavailable(_) | Error::Coordinator(_) if fabric.is_clustered() => false,
                _ => now >= *deadline.get_or_insert(now + APPEND_PATIENCE) || fabric.places() == 0,
            };
            if gives_up {
                return Err(error);
            } else if attempts > 1 {
                self.world().sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// For a journal. Succeeds if no later owner can have served the shard before this call.
    pub async fn confirm(&self) -> Result<(), Error> {
        let called = self.world().monotonic();
        while !self.owner.is_surely_current() {
            self.owner.enter()?;
            let mut confirmed_since = self.confirmed_since.lock().await;
            let (now, tail) = (self.world().monotonic(), self.state.lock().tail.clone());
            if *confirmed_since > called {
                break;
            } else if now >= called + CONFIRMATION_PATIENCE {
                return Err(Error::Unavailable("this node is cut off, and cannot tell whether it is the owner".into()));
            } else if let Some(tail) = tail
                && tail.is_unfenced().await
            {
                *confirmed_since = now;
                break;
            }
            drop(confirmed_since);
            self.world().sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    /// Seals everything and gives up the spare. A later append starts a new extent.
    pub async fn seal(&self) -> Result<(), Error> {
        let tails = {
            let mut spare = self.spare.lock().await;
            let mut state = self.state.lock();
            state.next_bytes = EXTENT_BYTES_FIRST;
            [state.tail.take(), spare.take()]
        };
        join_all(tails.iter().flatten().map(|tail| tail.seal())).await.into_iter().collect::<Result<(), _>>()?;
        drop(self.sealing.write().await);
        Ok(())
    }

    fn world(&self) -> &dyn World {
        &*self.owner.shared().world
    }

    async fn reserve(self: &Arc<Self>, draft: &Draft<'_>) -> Result<(Arc<Tail>, Slot), Error> {
        if let Some(reserved) = self.try_reserve(draft) {
            return Ok(reserved);
        }
        Box::pin(async {
            let mut spare = self.spare.lock().await;
            loop {
                if let Some(reserved) = self.try_reserve(draft) {
                    return Ok(reserved);
                }
                let next = match spare.take() {
                    Some(next) => Ok(next),
                    None => self.create(draft.header.total_bytes(), false).await,
                };
                self.go_on_in(next).await?;
            }
        })
        .await
    }

    /// The old tail stays while the coordinator is away, so that it can vouch for the owner. The caller holds `spare`.
    async fn go_on_in(self: &Arc<Self>, next: Result<Arc<Tail>, Error>) -> Result<(), Error> {
        let full = match &next {
            Err(Error::Coordinator(_)) => None,
            _ => {
                let mut state = self.state.lock();
                state.has_asked_for_spare = false;
                self.start_watch(&mut state);
                std::mem::replace(&mut state.tail, next.clone().ok())
            }
        };
        if let Some(full) = full {
            self.seal_in_background(full).await;
        }
        next.map(drop)
    }

    fn stands_by(&self) -> bool {
        self.kind == StreamKind::Journal && self.owner.fabric.is_clustered()
    }

    fn start_watch(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.is_watched, true) {
            self.world().spawn(Box::pin(watch(Arc::downgrade(self), self.owner.shared().world.clone())));
        }
    }

    /// Gives up extents that are idle or on the wrong disks, and confirms the last append.
    async fn look_over(self: &Arc<Self>, tail: Option<Arc<Tail>>, quiet_intervals: u32) {
        let is_unconfirmed = |tail: &&Arc<Tail>| quiet_intervals > 1 && tail.usage().is_unconfirmed;
        let (confirmation, mut is_confirmed) = (Draft::new(Kind::Confirmation, &[], &[]), true);
        if let Some(tail) = tail.as_ref().filter(is_unconfirmed) {
            is_confirmed = match tail.reserve(&confirmation) {
                Some(slot) => slot.write(&confirmation).await.is_some(),
                None => false,
            };
        }
        let Ok(mut spare) = self.spare.try_lock() else { return };
        if self.state.lock().tail.as_ref().map(Arc::as_ptr) != tail.as_ref().map(Arc::as_ptr) {
            return;
        }
        let is_idle = |tail: &Arc<Tail>| {
            quiet_intervals > QUIET_INTERVALS_BEFORE_SEAL && (tail.usage().appends > 0 || !self.stands_by())
        };
        let is_spent = tail.as_ref().is_none_or(|tail| !is_confirmed || !tail.is_sound() || is_idle(tail));
        if let Some(unused) = spare.take_if(|spare| is_spent || !spare.is_sound()) {
            self.seal_in_background(unused).await;
        }
        if is_spent {
            self.state.lock().next_bytes = EXTENT_BYTES_FIRST;
            let next = match self.stands_by() {
                true => {
                    Tail::create(&self.owner, self.kind, STANDBY_EXTENT_BYTES.min(self.next_extent_bytes()), false)
                        .await
                }
                false => Err(Error::NoSpace),
            };
            let _ = self.go_on_in(next).await;
        }
    }

    fn try_reserve(self: &Arc<Self>, draft: &Draft<'_>) -> Option<(Arc<Tail>, Slot)> {
        let mut state = self.state.lock();
        let tail = state.tail.clone()?;
        let slot = tail.reserve(draft)?;
        state.quiet_intervals = 0;
        let usage = tail.usage();
        if usage.bytes > tail.file_bytes / 2 && !std::mem::replace(&mut state.has_asked_for_spare, true) {
            let is_zeroed = self.kind == StreamKind::Journal && usage.bytes / usage.appends < SLOW_APPEND_BYTES;
            if self.world().monotonic() < usage.since + HALF_FULL_QUICKLY {
                let most = match self.kind {
                    _ if is_zeroed => ZEROED_EXTENT_BYTES_MAX,
                    StreamKind::Journal => JOURNAL_EXTENT_BYTES_MAX,
                    _ => EXTENT_BYTES_MAX,
                };
                state.next_bytes = most.min(state.next_bytes * 2);
            }

            self.world().spawn(Box::pin(self.clone().make_spare(draft.header.total_bytes(), is_zeroed)));
        }
        Some((tail, slot))
    }

    async fn make_spare(self: Arc<Self>, append_bytes: u32, is_zeroed: bool) {
        let mut spare = self.spare.lock().await;
        // An extent that is sized for one append would take room for which nobody was admitted.
        let is_useful = append_bytes + OVERHEAD_BYTES <= self.next_extent_bytes();
        if is_useful && spare.is_none() && self.state.lock().tail.is_some() {
            // The append that needs the extent will try again, and report what is wrong.
            *spare = self.create(append_bytes, is_zeroed).await.ok();
        }
    }

    async fn create(&self, append_bytes: u32, is_zeroed: bool) -> Result<Arc<Tail>, Error> {
        Tail::create(&self.owner, self.kind, (append_bytes + OVERHEAD_BYTES).max(self.next_extent_bytes()), is_zeroed)
            .await
    }

    fn next_extent_bytes(&self) -> u32 {
        let room = self.owner.room();
        let fair_bytes =
            (room.capacity_bytes / EXTENTS_PER_POOL_MIN).min(room.emergency_free_bytes / EXTENTS_IN_FREE_SPACE_MIN);
        1 << fair_bytes.clamp(EXTENT_BYTES_MIN, self.state.lock().next_bytes.into()).ilog2()
    }

    async fn seal_in_background(&self, tail: Arc<Tail>) {
        let sealing = self.sealing.clone().read_owned().await;
        self.world().spawn(Box::pin(async move {
            // If it fails, the owner finds the extent left over.
            let _ = tail.seal().await;
            drop(sealing);
        }));
    }
}

/// Runs while the stream has a tail or should have one.
async fn watch(stream: Weak<Stream>, world: Arc<dyn World>) {
    loop {
        world.sleep(QUIET_INTERVAL).await;
        let Some(stream) = stream.upgrade().filter(|stream| stream.owner.enter().is_ok()) else { return };
        let (tail, quiet_intervals) = {
            let mut state = stream.state.lock();
            state.quiet_intervals = state.quiet_intervals.saturating_add(1);
            state.is_watched = state.tail.is_some() || stream.stands_by();
            if !state.is_watched {
                return;
            }
            (state.tail.clone(), state.quiet_intervals)
        };
        stream.look_over(tail, quiet_intervals).await;
    }
}
