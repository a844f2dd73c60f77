//! The engine's limits, and how it divides its memory.

/// The longest read or write. Protocols ask for at most 1 MiB.
pub const IO_BYTES_MAX: usize = 4 << 20;
/// A symbolic link's target fits, and a page of such items stays below the 64 KiB that its offsets can reach.
pub const ITEM_BYTES_MAX: usize = 8 << 10;

#[derive(Clone, Debug)]
pub struct Config {
    /// For the caches and everything below.
    pub memory_bytes: u64,
    /// Changes held in overlays, over all shards, at which a checkpoint starts. At twice this, writers wait.
    pub overlay_bytes: u64,
    /// Journal bytes to replay, over all shards, at which a checkpoint starts. At twice this, writers wait.
    pub replay_bytes: u64,
    /// Accepted and not yet durable, over all shards. At most 32 MiB, as one append must take it.
    pub dirty_bytes: u64,
    /// The usual size of an index page. At most 16 KiB.
    pub page_bytes: usize,
    /// A write that stores this much gets an append to a data extent, instead of a place in the journal's.
    pub large_write_bytes: usize,
    /// Every look-up may have to search each run, so at this many a checkpoint waits for a merge.
    pub runs_max: usize,
}

impl Config {
    pub fn for_memory(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            overlay_bytes: (memory_bytes / 24).min(32 << 20),
            replay_bytes: 256 << 20,
            dirty_bytes: (memory_bytes / 24).min(32 << 20),
            page_bytes: 6 << 10,
            large_write_bytes: 128 << 10,
            runs_max: 8,
        }
    }

    /// For data and index pages together. The rest is for overlays, dirty data, the cleaner and the allocator.
    pub(crate) fn cache_bytes(&self) -> u64 {
        let spare_bytes = self.memory_bytes / 8 + (self.memory_bytes / 4).min(32 << 20);
        (self.memory_bytes - spare_bytes).saturating_sub(2 * (self.overlay_bytes + self.dirty_bytes))
    }
}
