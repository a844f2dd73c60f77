//! The three steps by which changes settle: a checkpoint stores them as a run, a merge takes runs into the base tree,
//! and then the extents that nothing needs any more are dropped.
//!
//! The shard uses a new manifest only once the coordinator has it, so what is in memory is always what a restart
//! would find.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use futures_util::future::join_all;
use tokio::sync::Mutex;
use weft_fabric::{ExtentStatus, Sequence};

use crate::index::{self, Ledger, Pager, Pins, TreeWriter};
use crate::manifest::{Manifest, Run};
use crate::shard::{Recent, State};
use crate::statistics::Running;
use crate::{Error, Shard};

/// While merges fail, as they do when a disk with the only copy is away, runs may pile up to this many times their limit.
const RUNS_OVERDRAFT: usize = 16;
/// A merge is due when it may be expected to write no more than this many times what the runs hold.
const MERGE_AMPLIFICATION: u64 = 4;
/// A minute's worth for a shard that is not short of space.
const FAILED_MERGES_MAX: u64 = 12;
const DROPS_AT_ONCE: usize = 16;
/// What the next owner reads of runs in a few milliseconds.
const HANDED_RUN_BYTES_MAX: u64 = 1 << 20;
/// Of a handover: one while the shard still serves, and one when it has closed.
const LAST_CHECKPOINTS: usize = 2;

#[derive(Default)]
pub(crate) struct Upkeep {
    checkpointing: Mutex<()>,
    /// Also held while extents are dropped.
    merging: Mutex<()>,
    publishing: Mutex<()>,
    last_merge_bytes: AtomicU64,
    /// In a row, for a page that its disks did not give.
    failed_merges: AtomicU64,
    pub dropped_bytes: AtomicU64,
    /// Set while a task of the janitor's does that.
    pub is_checkpointing: AtomicBool,
    pub is_merging: AtomicBool,
}

impl Shard {
    /// Checkpoints, merges and drops dead extents now. All of it also happens unasked.
    pub async fn settle(self: &Arc<Self>) -> Result<(), Error> {
        let shard = self.clone();
        crate::engine::detached(self.world(), async move { shard.settle_evacuating(&BTreeSet::new()).await }).await
    }

    /// Also moves the index pages out of `evacuated`.
    pub(crate) async fn settle_evacuating(&self, evacuated: &BTreeSet<Sequence>) -> Result<(), Error> {
        let checkpointed = self.checkpoint().await;
        self.merge(evacuated).await.and(checkpointed)
    }

    /// Checkpoints, and merges if the next owner would have much to read, or the last checkpoints would have to.
    pub(crate) async fn shorten_opening(&self) -> Result<(), Error> {
        self.checkpoint().await?;
        let manifest = self.state.lock().manifest.clone();
        let is_crowded = manifest.runs.len() + LAST_CHECKPOINTS > self.resources.config.runs_max;
        if is_crowded || manifest.runs.iter().map(Run::page_bytes).sum::<u64>() > HANDED_RUN_BYTES_MAX {
            self.merge(&BTreeSet::new()).await?;
        }
        Ok(())
    }

    pub(crate) fn is_merge_due(&self, manifest: &Manifest) -> bool {
        let run_bytes: u64 = manifest.runs.iter().map(Run::page_bytes).sum();
        let is_cheap = run_bytes * MERGE_AMPLIFICATION > self.upkeep.last_merge_bytes.load(Ordering::Relaxed);
        is_cheap || manifest.runs.len() > self.resources.config.runs_max / 2
    }

    pub(crate) async fn checkpoint(&self) -> Result<(), Error> {
        let _checkpointing = self.upkeep.checkpointing.lock().await;
        let (runs, runs_max) = (self.state.lock().manifest.runs.len(), self.resources.config.runs_max);
        if runs >= runs_max
            && let Err(error) = self.merge(&BTreeSet::new()).await
            && runs >= runs_max * RUNS_OVERDRAFT
        {
            return Err(self.fail(error));
        }
        let left_over = self.state.lock().frozen.clone();
        if let Some(left_over) = left_over {
            self.store_run(&left_over).await?;
        }
        let frozen = {
            let mut state = self.state.lock();
            if state.recent.overlay.is_empty() || state.failure.is_some() {
                return state.failure.clone().map_or(Ok(()), Err);
            }
            let frozen = Arc::new(std::mem::take(&mut state.recent));
            state.frozen.insert(frozen).clone()
        };
        self.store_run(&frozen).await
    }

    async fn store_run(&self, frozen: &Recent) -> Result<(), Error> {
        let _running = Running::new(&self.resources.statistics, |statistics| &mut statistics.checkpoints);
        let (_token, position) = (self.state.lock().in_flight.token(), frozen.position);
        let mut writer = TreeWriter::new(self);
        for entry in frozen.overlay.iter() {
            writer.push(entry);
            writer.breathe().await?;
        }
        let (root, ledger) = writer.finish().await?;
        let root = root.expect("the overlay has entries");
        let run = Run { root, pages: ledger.live_bytes.clone(), added_bytes: frozen.added_bytes };
        let add_run = |manifest: &mut Manifest| {
            manifest.runs.insert(0, run);
            manifest.position = position;
        };
        self.publish(&ledger, add_run, |state| state.frozen = None).await
    }

    pub(crate) async fn merge(&self, evacuated: &BTreeSet<Sequence>) -> Result<(), Error> {
        let _merging = self.upkeep.merging.lock().await;
        let merged = self.merge_runs(evacuated).await;
        let failures = &self.upkeep.failed_merges;
        let is_unreadable = matches!(merged, Err(Error::Damaged(_)));
        failures.store(if is_unreadable { failures.load(Ordering::Relaxed) + 1 } else { 0 }, Ordering::Relaxed);
        // Also after a failure, which leaves dead pages behind and may have been for want of room.
        self.drop_dead_extents().await.and(merged)
    }

    async fn merge_runs(&self, evacuated: &BTreeSet<Sequence>) -> Result<(), Error> {
        let (manifest, _token) = {
            let state = self.state.lock();
            state.failure.clone().map_or(Ok((state.manifest.clone(), state.in_flight.token())), Err)?
        };
        if manifest.runs.is_empty() && evacuated.is_empty() {
            return Ok(());
        }
        let _running = Running::new(&self.resources.statistics, |statistics| &mut statistics.merges);
        let runs: Vec<_> = manifest.runs.iter().map(|run| run.root).collect();
        let (base, mut ledger) = index::merge(self, manifest.base, &runs, evacuated).await?;
        for &run in &runs {
            let pages = Pager::new(self, &mut Pins::default()).list_pages(run).await.unwrap_or_default();
            ledger.retired.extend(pages.iter().map(|(page, _)| page.address));
        }
        let replace_runs = |newest: &mut Manifest| {
            newest.retire_runs(runs.len());
            (newest.base, newest.merged) = (base, manifest.position);
        };
        self.publish(&ledger, replace_runs, |_| ()).await?;
        self.upkeep.last_merge_bytes.store(ledger.written_bytes, Ordering::Relaxed);
        ledger.retired.iter().for_each(|&page| self.resources.pages.remove(self.instance, page));
        Ok(())
    }

    /// Reads all the runs' pages. If one has no good copy, goes back to the base tree, from where the journal is replayed.
    pub(crate) async fn distrust_damaged_runs(&self) {
        let mut manifest = Manifest::clone(&self.state.lock().manifest);
        for root in manifest.runs.iter().map(|run| run.root).collect::<Vec<_>>() {
            if let Err(error) = Pager::new(self, &mut Pins::default()).load_tree(root).await {
                tracing::warn!(shard = %self.id(), %error, "recent index pages are made again from the journal");
                manifest.retire_runs(manifest.runs.len());
                manifest.position = manifest.merged;
                return self.state.lock().install(manifest);
            }
        }
    }

    /// Whether merges have failed for so long that a page which a disk does not give is taken as lost.
    pub(crate) fn has_given_up_on_unreadable_pages(&self) -> bool {
        self.upkeep.failed_merges.load(Ordering::Relaxed) >= FAILED_MERGES_MAX
    }

    async fn publish(
        &self,
        ledger: &Ledger,
        change: impl FnOnce(&mut Manifest),
        also: impl FnOnce(&mut State),
    ) -> Result<(), Error> {
        let _publishing = self.upkeep.publishing.lock().await;
        let mut manifest = {
            let state = self.state.lock();
            state.failure.clone().map_or(Ok(state.manifest.clone()), Err)?
        };
        let next = Arc::make_mut(&mut manifest);
        next.count(ledger);
        change(next);
        next.fragmented = self.fragmented.lock().series();
        let root = next.append(&self.streams.index).await?;
        // After an error the coordinator may have either manifest, so nothing may be dropped on the word of one.
        self.owner.set_checkpoint(root).await.map_err(|error| self.fail(error.into()))?;
        let mut state = self.state.lock();
        state.install(Arc::unwrap_or_clone(manifest));
        also(&mut state);
        self.report_load(&mut state);
        self.resources.progress.notify_waiters();
        Ok(())
    }

    /// The sealed extents whose live bytes are known, with those bytes.
    pub(crate) fn settled_extents(&self) -> Vec<(ExtentStatus, u64)> {
        let extents = self.owner.extents();
        let (manifest, named) = {
            let state = self.state.lock();
            (state.manifest.clone(), state.named.clone())
        };
        let settled = extents.into_iter().filter(|status| status.is_sealed && !named.contains_key(&status.sequence));
        settled.map(|status| (status, manifest.needed_bytes(status.sequence).unwrap_or(0))).collect()
    }

    async fn drop_dead_extents(&self) -> Result<(), Error> {
        let dead = || -> BTreeSet<_> {
            self.settled_extents()
                .into_iter()
                .filter(|&(_, live_bytes)| live_bytes == 0)
                .map(|(status, _)| status.sequence)
                .collect()
        };
        let suspects = dead();
        if suspects.is_empty() {
            return Ok(());
        }
        // Some only look dead because what was appended to them has not reached the index yet.
        let drained = self.state.lock().in_flight.drain();
        drained.await;
        let dead: Vec<_> = dead().intersection(&suspects).copied().collect();
        self.failure().map_or(Ok(()), Err)?;
        let drop_one = async |&sequence: &Sequence| {
            let extent = self.owner.extent(sequence)?;

            self.owner.drop_extent(&extent).await?;
            self.upkeep.dropped_bytes.fetch_add(extent.status().file_bytes.into(), Ordering::Relaxed);
            Ok(())
        };
        for some in dead.chunks(DROPS_AT_ONCE) {
            join_all(some.iter().map(drop_one)).await.into_iter().collect::<Result<(), Error>>()?;
        }
        Ok(())
    }
}
