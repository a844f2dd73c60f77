//! What a node's shards share: caches, the memory for changes, and the pool's space. And who may take more of them.
//!
//! Of the pool's capacity a reserve is kept for checkpoints, cleaning and deletes. A tenth of the rest is slack, without
//! which the cleaner would have to move everything to gain anything. What remains is what users see.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use weft_fabric::{Fabric, Room};
use weft_runtime::World;

use crate::cache::DataCache;
use crate::footprint::Footprint;
use crate::index::PageCache;
use crate::{Config, Error, Statistics};

const RESERVED_FRACTION: u64 = 32;
/// A few of the largest writes. A pool too small for that reserves a quarter.
const RESERVED_BYTES_MIN: u64 = 16 << 20;
/// Many of the largest extents.
const RESERVED_BYTES_MAX: u64 = 16 << 30;
const SLACK_FRACTION: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Stores up to this much, and is refused when the pool is full.
    Add { bytes: u64 },
    /// Gives space back, and may use the reserve for that.
    Release,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    /// Overwritten and deleted data leaves this figure at the next merge, within seconds.
    pub used_bytes: u64,
}

/// A sum over all shards.
#[derive(Default)]
pub(crate) struct Gauge(AtomicU64);

impl Gauge {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn replace(&self, before: u64, after: u64) {
        if before != after {
            self.0.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
        }
    }
}

/// One shard's part of each gauge. Space is counted with its copies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    /// What a checkpoint would relieve, in bytes of overlay.
    pub backlog: u64,
    /// Live at the last merge.
    pub settled_bytes: u64,
    /// Added since. Some of it has replaced other data.
    pub unsettled_bytes: u64,
    /// A merge may need this much again before it frees anything.
    pub index_bytes: u64,
    /// That those were counted with.
    pub copies: u64,
}

/// The cleaner's rounds, which writers wait for when space is short.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rounds {
    pub begun: u64,
    pub ended: u64,
    /// Whether the last one that ended found nothing to settle or to clean.
    pub was_fruitless: bool,
    /// Whether it left changes unsettled because it could not write the index.
    pub was_stuck: bool,
}

pub(crate) enum Admission {
    Granted,
    Refused(Error),
    AfterProgress,
    AfterCleaning,
}

pub(crate) struct Resources {
    pub world: Arc<dyn World>,
    pub fabric: Arc<Fabric>,
    pub config: Config,
    pub pages: PageCache,
    pub data: DataCache,
    /// Taken from the caches, because the process holds more memory than is accounted for.
    pub withheld_bytes: AtomicU64,
    pub dirty_bytes: Gauge,
    pub reading_ahead_bytes: Gauge,
    pub backlog: Gauge,
    pub settled_bytes: Gauge,
    pub unsettled_bytes: Gauge,
    pub index_bytes: Gauge,
    /// Dirty data or the backlog has shrunk, or a shard has closed.
    pub progress: Notify,
    pub janitor_needed: Notify,
    pub cleaner_needed: Notify,
    /// A writer waits for space.
    pub is_starving: AtomicBool,
    pub rounds: watch::Sender<Rounds>,
    pub statistics: Mutex<Statistics>,
}

impl Resources {
    pub fn new(world: Arc<dyn World>, fabric: Arc<Fabric>, config: Config) -> Self {
        Self {
            world,
            fabric,
            pages: PageCache::new(&config),
            data: DataCache::default(),
            config,
            withheld_bytes: AtomicU64::new(0),
            dirty_bytes: Gauge::default(),
            reading_ahead_bytes: Gauge::default(),
            backlog: Gauge::default(),
            settled_bytes: Gauge::default(),
            unsettled_bytes: Gauge::default(),
            index_bytes: Gauge::default(),
            progress: Notify::new(),
            janitor_needed: Notify::new(),
            cleaner_needed: Notify::new(),
            is_starving: AtomicBool::new(false),
            rounds: watch::Sender::default(),
            statistics: Mutex::default(),
        }
    }

    pub fn replace_load(&self, before: Load, after: Load) {
        self.backlog.replace(before.backlog, after.backlog);
        self.settled_bytes.replace(before.settled_bytes, after.settled_bytes);
        self.unsettled_bytes.replace(before.unsettled_bytes, after.unsettled_bytes);
        self.index_bytes.replace(before.index_bytes, after.index_bytes);
    }

    /// What the index pages leave of the cache memory.
    pub fn data_cache_bytes(&self) -> u64 {
        self.config.cache_bytes().saturating_sub(self.pages.bytes() + self.withheld_bytes.load(Ordering::Relaxed))
    }

    pub fn trim_cache(&self) {
        self.data.trim(self.data_cache_bytes());
    }

    /// The pool as a shard with this `room` sees it.
    pub fn budget(&self, room: Room) -> Budget {
        let capacity_bytes = room.capacity_bytes;
        let reserved_bytes =
            (capacity_bytes / RESERVED_FRACTION).clamp(RESERVED_BYTES_MIN.min(capacity_bytes / 4), RESERVED_BYTES_MAX);
        let index_bytes = self.index_bytes.get() / room.copies;
        let (open_bytes, dirty_bytes) = (capacity_bytes - reserved_bytes, self.dirty_bytes.get());
        Budget {
            reserved_bytes,
            total_bytes: open_bytes - open_bytes / SLACK_FRACTION,
            settled_bytes: self.settled_bytes.get() / room.copies + index_bytes + room.foreign_bytes,
            unsettled_bytes: self.unsettled_bytes.get() / room.copies + dirty_bytes,
            free_bytes: room.free_bytes.saturating_sub(reserved_bytes + index_bytes + dirty_bytes),
            emergency_free_bytes: room.emergency_free_bytes.saturating_sub(dirty_bytes),
            open_bytes,
            index_bytes,
        }
    }

    /// `last_round` is the cleaner's latest, if the caller has waited for a whole one.
    pub fn admit(&self, room: Room, own: &Footprint, intent: Intent, last_round: Option<Rounds>) -> Admission {
        let budget = self.budget(room);
        // What others have under way may be overwrites, which take no room once they are settled.
        let is_hopeless =
            last_round.is_some_and(|round| round.was_stuck || (round.was_fruitless && budget.unsettled_bytes == 0));
        let (is_granted, is_full) = match intent {
            Intent::Add { bytes } => {
                let fits = |used_bytes| used_bytes + bytes < budget.total_bytes;
                let is_granted = fits(budget.settled_bytes + budget.unsettled_bytes) && bytes < budget.free_bytes;
                (is_granted, last_round.is_some() && !fits(budget.settled_bytes))
            }
            Intent::Release => {
                let needed_bytes = budget.reserved_bytes / if is_hopeless { 8 } else { 2 };
                (budget.emergency_free_bytes > needed_bytes, false)
            }
        };
        match (is_granted, is_full || is_hopeless) {
            _ if !room.is_writable && self.fabric.is_clustered() => Admission::AfterProgress,
            (true, _) if self.is_behind(own, intent) => Admission::AfterProgress,
            (true, _) => Admission::Granted,
            _ if self.fabric.places() == 0 => Admission::Refused(Error::Unavailable("no disk is healthy".into())),
            // An application takes a refusal as final, so room that is only out of reach is waited for.
            (false, true) if !is_full && room.is_awaiting_disks => Admission::AfterProgress,
            (false, true) => Admission::Refused(Error::NoSpace),
            (false, false) => Admission::AfterCleaning,
        }
    }

    /// Waits for a round of cleaning that begins after this call.
    pub async fn await_cleaning(&self) -> Rounds {
        let mut rounds = self.rounds.subscribe();
        let begun = rounds.borrow().begun;
        self.is_starving.store(true, Ordering::SeqCst);
        self.cleaner_needed.notify_one();
        *rounds.wait_for(|rounds| rounds.ended > begun).await.expect("the sender is alive")
    }
}

/// Sizes for one copy.
#[derive(Debug)]
pub(crate) struct Budget {
    pub reserved_bytes: u64,
    /// The capacity without the reserve.
    pub open_bytes: u64,
    /// And without the slack: what may be live.
    pub total_bytes: u64,
    /// With the index counted twice.
    pub settled_bytes: u64,
    pub unsettled_bytes: u64,
    /// Not taken by extents, and not reserved.
    pub free_bytes: u64,
    pub emergency_free_bytes: u64,
    pub index_bytes: u64,
}

impl Budget {
    pub fn space(&self) -> Space {
        Space {
            total_bytes: self.total_bytes,
            used_bytes: self.total_bytes.min(self.settled_bytes + self.unsettled_bytes),
        }
    }

    /// The part of the reserve that is left after a merge has taken its room. Writers cannot take it away.
    pub fn spare_reserve_bytes(&self) -> u64 {
        self.emergency_free_bytes.saturating_sub(self.index_bytes).min(self.reserved_bytes)
    }

    /// Whether the doubt about what is live is large, compared with the room that is surely left.
    pub fn needs_settling(&self) -> bool {
        self.unsettled_bytes > (self.total_bytes.saturating_sub(self.settled_bytes) / 3).max(self.reserved_bytes / 8)
    }

    /// The free space that the cleaner keeps ahead of writers. The rest may be garbage, which is cheaper to clean later.
    pub fn wanted_free_bytes(&self) -> u64 {
        (self.open_bytes.saturating_sub(self.settled_bytes) / 5).min(RESERVED_BYTES_MAX)
    }
}
