//! Counts of the engine's work, over all shards and since it started.

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub checkpoints: Activity,
    pub merges: Activity,
    /// Journal and data extents whose live data the cleaner moved.
    pub cleanings: Activity,
    pub page_misses: u64,
    /// Reads of other nodes' shards that were answered from the replicas or the cache.
    pub direct_reads: u64,
    /// In pages, of the highest tree written.
    pub tree_height_max: u8,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub running: u64,
    pub ended: u64,
}

/// Counts an activity as running until it is dropped.
pub(crate) struct Running<'a> {
    statistics: &'a Mutex<Statistics>,
    activity: fn(&mut Statistics) -> &mut Activity,
}

impl<'a> Running<'a> {
    pub fn new(statistics: &'a Mutex<Statistics>, activity: fn(&mut Statistics) -> &mut Activity) -> Self {
        activity(&mut statistics.lock()).running += 1;
        Self { statistics, activity }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let statistics = &mut *self.statistics.lock();
        let activity = (self.activity)(statistics);
        activity.running -= 1;
        activity.ended += 1;
    }
}
