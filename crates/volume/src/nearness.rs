//! How much of what a volume's clients have read lately was served on their own node.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Volume;
use crate::limits::{READ_SPELL, READ_SPELLS};

#[derive(Default)]
pub struct Nearness {
    pub current: Reads,
    since: Duration,
    /// The last spells that had reads, so that an idle volume keeps its figure.
    earlier: VecDeque<Reads>,
}

#[derive(Clone, Copy, Default)]
pub struct Reads {
    pub bytes: u64,
    /// Of those, for clients of other nodes.
    pub forwarded_bytes: u64,
    /// From other nodes' disks, for any client.
    remote_bytes: u64,
}

impl Volume {
    /// From 0 to 1, by bytes: the part of recent reads that were neither forwarded nor fetched from another node's disk.
    /// `None` if nothing was read since this node opened the volume.
    pub fn local_read_share(&self) -> Option<f64> {
        self.review_reads();
        let nearness = &self.gate.lock().nearness;
        let sum = |part: fn(&Reads) -> u64| nearness.earlier.iter().chain([&nearness.current]).map(part).sum::<u64>();
        let bytes = Some(sum(|reads| reads.bytes)).filter(|&bytes| bytes > 0)?;
        // What is read ahead counts before it is asked for, and may never be.
        let without = |part| bytes.saturating_sub(sum(part)) as f64 / bytes as f64;
        Some(without(|reads| reads.forwarded_bytes) * without(|reads| reads.remote_bytes))
    }

    pub(crate) fn review_reads(&self) {
        let (now, Nearness { current, since, earlier }) =
            (self.shard.world().monotonic(), &mut self.gate.lock().nearness);
        current.remote_bytes += self.shard.take_remote_bytes();
        if now >= *since + READ_SPELL && current.bytes > 0 {
            *since = now;
            earlier.truncate(READ_SPELLS - 1);
            earlier.push_front(std::mem::take(current));
        }
    }
}
