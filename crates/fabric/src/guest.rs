//! Reading the extents of a shard that another node owns.
//!
//! Nothing keeps such an extent from being dropped or moved meanwhile, and this node may not have heard of either. So a
//! copy that is absent or wrong proves nothing here: it is neither reported nor overwritten.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::catalogue::State;
use crate::{Error, ExtentId, Fabric, Owner, Sequence};

/// Names one extent for good, even if its shard is deleted and another is made with the same id.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ExtentMark {
    pub id: ExtentId,
    /// Random, so it tells extents apart by itself.
    pub salt: u64,
}

impl Owner {
    pub fn mark(&self, sequence: Sequence) -> Result<ExtentMark, Error> {
        self.extent(sequence).map(|extent| ExtentMark { id: extent.id, salt: extent.stored.lock().0.salt })
    }
}

impl Fabric {
    /// Acknowledged bytes from the first replica that `is_right` accepts, beginning with this node's own.
    pub async fn read_as_guest(
        &self,
        mark: ExtentMark,
        offset: u32,
        bytes: u32,
        is_right: impl Fn(&[u8]) -> bool,
    ) -> Option<Bytes> {
        let extent = self.extent(mark.id).filter(|extent| extent.stored.lock().0.salt == mark.salt)?;
        for member in extent.sound_members(offset) {
            match extent.read_from(&member, offset, bytes).await {
                // Its file may hold other bytes by now.
                _ if extent.state() == State::Dropped => break,
                Ok(copy) if is_right(&copy) => return Some(copy),
                // Repair goes by the replica's own checksums, as a scrub does.
                _ if member.store().is_some() => self.shared.doubt(extent.id),
                _ => {}
            }
        }
        None
    }
}
