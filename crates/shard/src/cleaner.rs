//! Deciding what the cleaner moves, over all of a node's shards.
//!
//! Garbage is cheapest to clean late, so while clients are busy it only keeps a margin of free space ahead of them. When
//! they are quiet it empties sparse extents, to give the host its space back, and sorts what was written at random.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weft_fabric::{ExtentStatus, Sequence, StreamKind};

use crate::resources::Budget;
use crate::{Copies, Engine, Error, IO_BYTES_MAX, Shard};

pub(crate) const TICK: Duration = Duration::from_secs(1);
/// Clients are quiet below this many operations a second.
const QUIET_RATE: u64 = 200;
const QUIET_TIME_MIN: Duration = Duration::from_secs(2);
/// Streams seal themselves well within this of their last append. After that, a look would find nothing new.
const SURVEY_TIME_MAX: Duration = Duration::from_secs(60);
/// When space is short, an extent is worth cleaning if one part in this many is dead.
const DEAD_FRACTION_MIN: u64 = 16;
/// What a round's own index pages and half-empty extents may cost. It must gain more.
const ROUND_COST_BYTES: u64 = 64 << 10;
/// For each shard, since each opens new extents for it.
const QUIET_GAIN_BYTES_MIN: u64 = 1 << 20;
/// A round ends after moving this much, so that what it has emptied is freed and waiting writers are answered.
const ROUND_BYTES_MAX: u64 = 1 << 30;
const CHUNKS_SORTED_AT_ONCE: usize = 2;
/// Before an extent that could not be emptied is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Quiet,
    Short,
    Starving,
}

#[derive(Default)]
pub(crate) struct Cleaner {
    /// The clients' operations at the last look, and its time.
    operations: (u64, Duration),
    last_busy: Duration,
    last_fruitless: Duration,
    /// Extents, by shard instance, and until when they are left alone.
    tried: BTreeMap<(u32, Sequence), Duration>,
}

struct Victim {
    shard: Arc<Shard>,
    status: ExtentStatus,
    /// What its live data will take elsewhere.
    cost_bytes: u64,
    /// The dead bytes gained for each byte moved, with a bonus for age: old data will not die by itself soon.
    merit: f64,
}

/// What a round has done.
#[derive(Debug, Default)]
struct Outcome {
    has_settled: bool,
    has_tried: bool,
    has_failed: bool,
    moved_bytes: u64,
    dropped_bytes: u64,
}

impl Outcome {
    async fn settle(&mut self, shard: &Shard, urgency: Urgency, evacuated: &BTreeSet<Sequence>) {
        if shard.failure().is_some() {
            return;
        }
        let dropped_bytes = || shard.upkeep.dropped_bytes.load(Ordering::Relaxed);
        let (was_settled, dropped_before) = (shard.state.lock().is_settled(), dropped_bytes());
        let settled = match urgency {
            Urgency::Quiet => shard.merge(evacuated).await,
            _ => shard.settle_evacuating(evacuated).await,
        };
        let is_done = note(shard, settled);
        self.has_settled |= is_done && !was_settled;
        self.has_failed |= !is_done;
        self.dropped_bytes += dropped_bytes() - dropped_before;
    }
}

impl Cleaner {
    /// Does one round if there is cause. Returns whether another should follow at once.
    pub async fn pass(&mut self, engine: &Engine) -> bool {
        let (resources, shards) = (&engine.resources, engine.shards());
        let now = resources.world.monotonic();
        let is_quiet = self.is_quiet(engine);
        let is_short =
            shards.iter().map(|shard| budget(shard)).any(|budget| budget.free_bytes < budget.wanted_free_bytes());
        let urgency = if resources.is_starving.swap(false, Ordering::SeqCst) {
            Urgency::Starving
        } else if is_short && now >= self.last_fruitless + TICK {
            Urgency::Short
        } else {
            Urgency::Quiet
        };
        let has_news = |shard: &Arc<Shard>| {
            now < shard.state.lock().last_change + SURVEY_TIME_MAX || !shard.fragmented.lock().is_empty()
        };
        // Another node's writers may need the room of garbage that has lain here for long.
        let is_overdue =
            urgency == Urgency::Short && resources.fabric.is_clustered() && now >= self.last_fruitless + 5 * TICK;
        let has_cause = is_overdue || ((is_quiet || urgency == Urgency::Short) && shards.iter().any(has_news));
        if urgency != Urgency::Starving && !has_cause {
            return false;
        }

        self.tried.retain(|_, &mut until| now < until);
        let outcome = if urgency == Urgency::Starving {
            resources.rounds.send_modify(|rounds| rounds.begun += 1);
            let outcome = self.relieve(engine, &shards).await;
            tracing::debug!(?outcome, budget = ?resources.budget(resources.fabric.room(Copies::Auto)), "cleaned for waiting writers");
            resources.rounds.send_modify(|rounds| {
                rounds.ended = rounds.begun;
                rounds.was_fruitless = !(outcome.has_settled || outcome.has_tried);
                rounds.was_stuck = outcome.has_failed && !outcome.has_settled && outcome.dropped_bytes == 0;
            });
            outcome
        } else {
            let (mut outcome, mut victims) = (Outcome::default(), self.choose(&shards, urgency));
            if victims.is_empty() {
                for shard in &shards {
                    outcome.settle(shard, urgency, &BTreeSet::new()).await;
                }
                victims = self.choose(&shards, urgency);
            }
            self.clean(engine, victims, urgency, &mut outcome).await;
            outcome
        };
        let is_fruitful = outcome.dropped_bytes > outcome.moved_bytes + ROUND_COST_BYTES / 2;
        if !is_fruitful {
            self.last_fruitless = resources.world.monotonic();
        }
        is_fruitful || (is_quiet && urgency != Urgency::Starving && self.sort(engine, &shards).await)
    }

    fn is_quiet(&mut self, engine: &Engine) -> bool {
        let now = engine.resources.world.monotonic();
        let operations: u64 = engine.shards().iter().map(|shard| shard.state.lock().operations).sum();
        let (before, since) = self.operations;
        if operations.saturating_sub(before) > QUIET_RATE * (now - since).as_secs().max(1) {
            (self.operations, self.last_busy) = ((operations, now), now);
        } else if now >= since + TICK {
            self.operations = (operations, now);
        }
        now >= self.last_busy + QUIET_TIME_MIN
    }

    /// Tries what is cheapest first. Garbage shows only when it is settled, and is cleaned only when it is sealed.
    async fn relieve(&mut self, engine: &Engine, shards: &[Arc<Shard>]) -> Outcome {
        let mut outcome = Outcome::default();
        for shard in shards {
            shard.follow_copies();
            note(shard, shard.flush().await);
            outcome.settle(shard, Urgency::Starving, &BTreeSet::new()).await;
        }
        // Enough for the largest write, and for the extent that it may need.
        let is_enough = |budget: Budget| budget.free_bytes >= (budget.reserved_bytes / 2).max(2 * IO_BYTES_MAX as u64);
        if shards.iter().all(|shard| is_enough(budget(shard))) {
            return outcome;
        }
        let mut victims = self.choose(shards, Urgency::Starving);
        if victims.is_empty() {
            for shard in shards {
                note(shard, shard.seal_streams().await);
                outcome.settle(shard, Urgency::Starving, &BTreeSet::new()).await;
            }
            victims = self.choose(shards, Urgency::Starving);
        }
        self.clean(engine, victims, Urgency::Starving, &mut outcome).await;
        outcome
    }

    async fn clean(&mut self, engine: &Engine, victims: Vec<Victim>, urgency: Urgency, outcome: &mut Outcome) {
        let mut cleaned = BTreeMap::<u32, (Arc<Shard>, BTreeSet<Sequence>)>::new();
        let (mut tried, mut index_bytes) = (Vec::new(), 0);
        for Victim { shard, status, cost_bytes, .. } in victims {
            // Nothing is freed before the round's merge, and writers go on taking room meanwhile.
            let budget = budget(&shard);
            let has_room = index_bytes + cost_bytes + budget.reserved_bytes / 2 <= budget.spare_reserve_bytes();
            // Otherwise each round would clean the small index extent that the last has left, without end.
            let pays_alone = u64::from(status.file_bytes) > cost_bytes + ROUND_COST_BYTES / 2;
            if (!has_room && !tried.is_empty()) || (urgency == Urgency::Quiet && !self.is_quiet(engine)) {
                break;
            } else if !has_room && !pays_alone {
                continue;
            }
            tried.push((shard.instance, status.sequence));
            outcome.moved_bytes += cost_bytes;
            let (_, index_extents) = cleaned.entry(shard.instance).or_insert_with(|| (shard.clone(), BTreeSet::new()));
            if status.stream == StreamKind::Index {
                index_extents.insert(status.sequence);
                index_bytes += cost_bytes;
            } else {
                outcome.has_failed |= !note(&shard, shard.evacuate(status.sequence).await);
            }
        }
        for (shard, index_extents) in cleaned.values() {
            outcome.settle(shard, Urgency::Short, index_extents).await;
        }
        outcome.has_tried = !tried.is_empty();
        let until = engine.resources.world.monotonic() + if outcome.has_failed { TICK } else { RETRY_PAUSE };
        self.tried.extend(tried.into_iter().map(|extent| (extent, until)));
    }

    /// The best extents to clean, as many as there is need and room for.
    fn choose(&self, shards: &[Arc<Shard>], urgency: Urgency) -> Vec<Victim> {
        let dead_fraction_min = if urgency == Urgency::Quiet { 2 } else { DEAD_FRACTION_MIN };
        let mut victims = Vec::new();
        for shard in shards.iter().filter(|shard| shard.failure().is_none()) {
            let (extents, others) = (shard.settled_extents(), victims.len());
            for (rank, &(status, live_bytes)) in extents.iter().enumerate() {
                let cost_bytes = footprint_bytes(live_bytes);
                let dead_bytes = u64::from(status.file_bytes).saturating_sub(cost_bytes);
                if dead_bytes * dead_fraction_min >= status.file_bytes.into()
                    && !self.tried.contains_key(&(shard.instance, status.sequence))
                {
                    let age = 1.0 - rank as f64 / extents.len() as f64;
                    victims.push(Victim {
                        shard: shard.clone(),
                        status,
                        cost_bytes,
                        merit: dead_bytes as f64 / cost_bytes as f64 * (1.0 + age / 2.0),
                    });
                }
            }
            let gain_bytes: u64 =
                victims[others..].iter().map(|it| u64::from(it.status.file_bytes) - it.cost_bytes).sum();
            if urgency == Urgency::Quiet && gain_bytes < QUIET_GAIN_BYTES_MIN {
                victims.truncate(others);
            }
        }
        victims.sort_by(|one, other| other.merit.total_cmp(&one.merit));
        let (mut moved_bytes, mut gained_bytes) = (0, 0);
        victims.retain(|victim| {
            let budget = budget(&victim.shard);
            let is_needed =
                urgency == Urgency::Quiet || gained_bytes < (budget.wanted_free_bytes() / 2).max(2 * ROUND_COST_BYTES);
            let is_taken =
                is_needed && moved_bytes < ROUND_BYTES_MAX && victim.cost_bytes <= budget.spare_reserve_bytes() / 2;
            if is_taken {
                moved_bytes += victim.cost_bytes;
                gained_bytes += u64::from(victim.status.file_bytes) - victim.cost_bytes;
            }
            is_taken
        });
        if gained_bytes < ROUND_COST_BYTES { Vec::new() } else { victims }
    }

    /// Sorts fragmented chunks while clients are quiet and there is room. Returns whether it did any.
    async fn sort(&mut self, engine: &Engine, shards: &[Arc<Shard>]) -> bool {
        let mut has_sorted = false;
        // Asking whether all is quiet looks at every shard, so it must not be done for each.
        for shard in shards.iter().filter(|shard| !shard.fragmented.lock().is_empty()) {
            let has_room = || budget(shard).free_bytes > budget(shard).wanted_free_bytes() / 2;
            while self.is_quiet(engine) && has_room() && !engine.resources.is_starving.load(Ordering::SeqCst) {
                let chunks = shard.fragmented.lock().take(CHUNKS_SORTED_AT_ONCE);
                if chunks.is_empty() || shard.failure().is_some() {
                    break;
                }
                note(shard, shard.sort_chunks(&chunks).await);
                has_sorted = true;
            }
        }
        has_sorted
    }
}

/// With padding and a header, and the label and seal of an extent that it may fill alone. Without those, what was just
/// moved could look worth moving again.
fn footprint_bytes(live_bytes: u64) -> u64 {
    let sector = weft_disk::SECTOR_BYTES as u64;
    live_bytes.next_multiple_of(sector) + sector + (live_bytes / 4).min(3 * sector)
}

fn budget(shard: &Shard) -> Budget {
    shard.resources.budget(shard.owner.room())
}

/// Returns whether it succeeded.
fn note(shard: &Shard, result: Result<(), Error>) -> bool {
    result.inspect_err(|error| tracing::debug!(shard = %shard.id(), %error, "cleaning was cut short")).is_ok()
}
