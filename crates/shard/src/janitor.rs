//! Deciding when each shard checkpoints and merges.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::{Copies, Engine, Error, Shard};

pub(crate) const TICK: Duration = Duration::from_millis(250);
/// The least time between two passes, however often writers call.
pub(crate) const PAUSE: Duration = Duration::from_millis(2);
/// A shard that has not changed for this long settles, so that `df` shows what was deleted.
const IDLE: Duration = Duration::from_secs(1);
/// A shard that is never idle settles this often.
const SETTLE_INTERVAL: Duration = Duration::from_secs(30);
/// After a checkpoint or merge has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// Each needs a few MiB.
const JOBS_MAX: usize = 8;

#[derive(Default)]
pub(crate) struct Janitor {
    /// When the last settling that time alone caused began.
    last_sweep: Duration,
    /// The shard instances that are to settle.
    due: BTreeSet<u32>,
}

impl Janitor {
    pub fn pass(&mut self, engine: &Engine) {
        let (resources, mut shards) = (&engine.resources, engine.shards());
        let now = resources.world.monotonic();
        let is_sweep = now >= self.last_sweep + SETTLE_INTERVAL;
        if is_sweep {
            self.last_sweep = now;
        }
        shards.iter().for_each(|shard| shard.follow_copies());
        resources.fabric.set_live_bytes(resources.settled_bytes.get() + resources.index_bytes.get());
        let is_set = |flag: &AtomicBool| flag.load(Ordering::Acquire);
        let mut checkpoints = shards.iter().filter(|shard| is_set(&shard.upkeep.is_checkpointing)).count();
        let mut merges = shards.iter().filter(|shard| is_set(&shard.upkeep.is_merging)).count();
        let mut backlog = resources.backlog.get();
        let budget = resources.budget(resources.fabric.room(Copies::Auto));
        let average_unsettled_bytes = resources.unsettled_bytes.get() / shards.len().max(1) as u64;
        self.due.retain(|&instance| shards.iter().any(|shard| shard.instance == instance));

        shards.sort_by_cached_key(|shard| std::cmp::Reverse(shard.state.lock().load.backlog));
        for shard in shards {
            let state = shard.state.lock();
            if state.is_settled() || state.ensure_open().is_err() {
                self.due.remove(&shard.instance);
                continue;
            }
            let is_in_doubt = budget.needs_settling() && state.load.unsettled_bytes >= average_unsettled_bytes;
            if is_sweep || now >= state.last_change + IDLE {
                self.due.insert(shard.instance);
            }
            let is_settling = is_in_doubt || self.due.contains(&shard.instance);
            let needs_checkpoint = backlog >= resources.config.overlay_bytes && state.load.backlog > 0;
            let needs_merge = !state.manifest.runs.is_empty() && shard.is_merge_due(&state.manifest);
            backlog = backlog.saturating_sub(state.load.backlog);
            drop(state);
            if needs_checkpoint && checkpoints < JOBS_MAX {
                checkpoints += usize::from(start(
                    &shard,
                    |shard| &shard.upkeep.is_checkpointing,
                    async |shard| shard.checkpoint().await,
                ));
            }
            let merge = async move |shard: &Shard| match is_settling {
                true => shard.settle_evacuating(&BTreeSet::new()).await,
                false => shard.merge(&BTreeSet::new()).await,
            };
            if (is_settling || needs_merge)
                && merges < JOBS_MAX
                && start(&shard, |shard| &shard.upkeep.is_merging, merge)
            {
                merges += 1;
                self.due.remove(&shard.instance);
            }
        }
    }
}

/// Runs `job` in the background with `flag` set, unless it is set already.
fn start(
    shard: &Arc<Shard>,
    flag: fn(&Shard) -> &AtomicBool,
    job: impl AsyncFnOnce(&Shard) -> Result<(), Error> + 'static,
) -> bool {
    if flag(shard).swap(true, Ordering::AcqRel) {
        return false;
    }
    let owned = shard.clone();
    shard.world().spawn(Box::pin(async move {
        let shard = owned;
        if let Err(error) = job(&shard).await
            && shard.failure().is_none()
        {
            tracing::warn!(shard = %shard.id(), %error, "the index cannot be written now");
            shard.world().sleep(RETRY_PAUSE).await;
        }
        flag(&shard).store(false, Ordering::Release);
        shard.resources.janitor_needed.notify_one();
    }));
    true
}
