//! An endless log made of extents.
//!
//! When an extent is full or a replica fails, the stream seals it and goes on in a new one on healthy disks. Extents
//! are used in order of sequence. A busy stream has the next one ready; an idle one holds none open.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use weft_runtime::World;

use crate::append::{Draft, Kind};
use crate::tail::{OVERHEAD_BYTES, Slot, Tail};
use crate::{Address, Error, Owner, StreamKind};

/// Extents start small, so that hundreds of shards are cheap, and double while they fill quickly.
const EXTENT_BYTES_FIRST: u32 = 4 << 20;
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
/// An append that finds no extent for `ATTEMPTS_MAX` times this long gives up.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const ATTEMPTS_MAX: u32 = 50;

pub struct Stream {
    owner: Arc<Owner>,
    kind: StreamKind,
    state: Mutex<State>,
    /// The next extent. Held while one is made, which keeps them in order.
    spare: tokio::sync::Mutex<Option<Arc<Tail>>>,
    /// Read-locked by seals that run in the background.
    sealing: Arc<tokio::sync::RwLock<()>>,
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
        Arc::new(Self {
            owner,
            kind,
            state: Mutex::new(state),
            spare: tokio::sync::Mutex::new(None),
            sealing: Arc::default(),
        })
    }

    /// Stores `summary`, which a [`crate::Walk`] gives back, and `chunks` as one payload. A single aligned chunk is not
    /// copied. The future must be driven to its end, or the extent is sealed early.
    pub async fn append(self: &Arc<Self>, summary: &[u8], chunks: &[Bytes]) -> Result<Appended, Error> {
        let draft = Draft::new(Kind::Content, summary, chunks);
        let mut attempts = 0;
        loop {
            let working = self.owner.enter()?;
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
            drop(working);
            attempts += 1;
            self.owner.fabric.shared.pool.summarise();
            // The index can be written later, but a shard whose journal or data is refused must stop.
            let can_wait = self.kind == StreamKind::Index && matches!(error, Error::NoSpace) && attempts > 1;
            if can_wait || attempts == ATTEMPTS_MAX || self.owner.fabric.places() == 0 {
                return Err(error);
            } else if attempts > 1 {
                self.world().sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// Seals everything and gives up the spare. A later append starts a new extent.
    pub async fn seal(&self) -> Result<(), Error> {
        let tails = {
            let mut spare = self.spare.lock().await;
            let mut state = self.state.lock();
            state.next_bytes = EXTENT_BYTES_FIRST;
            [state.tail.take(), spare.take()]
        };
        for tail in tails.into_iter().flatten() {
            tail.seal(&self.owner).await?;
        }
        drop(self.sealing.write().await);
        Ok(())
    }

    fn world(&self) -> &dyn World {
        &*self.owner.fabric.shared.world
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
                let full = self.state.lock().tail.take();
                if let Some(full) = full {
                    self.seal_in_background(full).await;
                }
                let next = match spare.take() {
                    Some(next) => next,
                    None => self.create(draft.header.total_bytes(), false).await?,
                };
                let mut state = self.state.lock();
                (state.tail, state.has_asked_for_spare) = (Some(next), false);
                if !std::mem::replace(&mut state.is_watched, true) {
                    self.world().spawn(Box::pin(watch(Arc::downgrade(self), self.owner.fabric.shared.world.clone())));
                }
            }
        })
        .await
    }

    fn try_reserve(self: &Arc<Self>, draft: &Draft<'_>) -> Option<(Arc<Tail>, Slot)> {
        let copies = self.owner.room().copies;
        let mut state = self.state.lock();
        let tail = state.tail.clone()?;
        let slot = tail.reserve(draft, copies)?;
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
        let (owner, sealing) = (self.owner.clone(), self.sealing.clone().read_owned().await);
        self.world().spawn(Box::pin(async move {
            note_failed_seal(tail.seal(&owner).await);
            drop(sealing);
        }));
    }
}

/// Runs while the stream has a tail.
async fn watch(stream: Weak<Stream>, world: Arc<dyn World>) {
    loop {
        world.sleep(QUIET_INTERVAL).await;
        let Some(stream) = stream.upgrade() else { return };
        let (tail, quiet_intervals) = {
            let mut state = stream.state.lock();
            state.quiet_intervals += 1;
            state.is_watched = state.tail.is_some();
            let Some(tail) = state.tail.clone() else { return };
            (tail, state.quiet_intervals)
        };
        if quiet_intervals > QUIET_INTERVALS_BEFORE_SEAL {
            note_failed_seal(stream.seal().await);
        } else if quiet_intervals > 1 && tail.usage().is_unconfirmed {
            let Ok(_working) = stream.owner.enter() else { return };
            let draft = Draft::new(Kind::Confirmation, &[], &[]);
            let is_written = match tail.reserve(&draft, stream.owner.room().copies) {
                Some(slot) => slot.write(&draft).await.is_some(),
                None => false,
            };
            if !is_written {
                note_failed_seal(stream.seal().await);
            }
        }
    }
}

fn note_failed_seal(sealed: Result<(), Error>) {
    match sealed {
        Ok(()) | Err(Error::Fenced) => {}
        Err(error) => tracing::warn!(%error, "an extent stays open until its shard is opened again"),
    }
}
