//! Finding the checkpoint in the index extents, after the coordinator was rebuilt without it.
//!
//! The newest manifest is the one, unless it was never published and a later owner has dropped its pages. Then the one
//! before is, and the journal shows that: no older manifest is used unless it leads to at least the newest's record.

use std::collections::BTreeSet;

use weft_coordinator::record::Record;
use weft_fabric::{Sequence, Step, StreamKind, checksum};

use crate::index::Purpose;
use crate::manifest::{Manifest, Root};
use crate::{Error, Shard};

impl Shard {
    /// Leaves the shard replayed, and the coordinator with its checkpoint.
    pub(crate) async fn salvage(&self) -> Result<(), Error> {
        match self.find_manifests().await? {
            (None, whole) => self.resume(whole.unwrap_or_default()).await?,
            (Some(newest), whole) => match self.resume(whole.unwrap_or_default()).await {
                Ok(()) if self.state.lock().journal.acknowledged.record >= newest.position.record => {}
                // So the newest was in use, and what it lacks is lost. That costs only the keys concerned.
                Ok(()) | Err(Error::Damaged(_)) => {
                    tracing::error!(shard = %self.id(), "some extents are on none of the disks that were recovered");
                    self.resume(newest).await?;
                }
                Err(error) => return Err(error),
            },
        }
        let (root, records) = {
            let state = self.state.lock();
            (state.manifest.root, state.journal.acknowledged.record)
        };
        if records == 0 && !self.owner.extents().iter().all(|status| status.stream == StreamKind::Journal) {
            // As an empty shard it would drop them.
            return Err(Error::Damaged("its index and journal are on none of the disks that were recovered".into()));
        }
        match root.filter(|_| !self.resources.fabric.is_read_only()) {
            Some(root) => Ok(self.owner.set_checkpoint(root.encode()).await?),
            None => Ok(()),
        }
    }

    /// The newest manifest if it names an extent that does not exist, and the newest that names none.
    async fn find_manifests(&self) -> Result<(Option<Manifest>, Option<Manifest>), Error> {
        let (extents, mut newest) = (self.owner.extents(), None);
        let present: BTreeSet<Sequence> = extents.iter().map(|status| status.sequence).collect();
        for status in extents.iter().rev().filter(|status| status.stream == StreamKind::Index) {
            let extent = self.owner.extent(status.sequence)?;
            let (mut walk, mut steps) = (extent.clone().walk(0)?, Vec::new());
            while let Some(step) = walk.next().await {
                match step {
                    Step::Append(found) if matches!(Purpose::decode(&found.summary)?, Purpose::Pages) => {}
                    // Without the window that the summary lies in.
                    Step::Append(mut found) => {
                        found.summary = bytes::Bytes::new();
                        steps.push(Step::Append(found));
                    }
                    gap => steps.push(gap),
                }
            }
            for step in steps.into_iter().rev() {
                let (offset, found) = match step {
                    Step::Gap { offset, .. } => (offset, None),
                    Step::Append(found) => match extent.read_payload(&found).await.map_err(Error::from) {
                        Err(Error::Damaged(_)) => (found.payload.offset, None),
                        read => (found.payload.offset, Some((found.payload, read?))),
                    },
                };
                let Some((address, bytes)) = found else {
                    let what = format!("byte {offset} of index extent {} may hold its checkpoint", status.sequence);
                    if walk.has_lost_a_disk() {
                        return Err(Error::Unavailable(format!("{what}, and a disk with a copy does not answer")));
                    } else if newest.is_none() && !extent.may_be_torn(offset) {
                        return Err(Error::Damaged(format!("{what}, and has no good copy")));
                    }
                    continue;
                };
                let root = Root { address, bytes: bytes.len() as u32, checksum: checksum(&bytes) };
                let manifest = Manifest { root: Some(root), ..Manifest::decode(&bytes)? };
                if manifest.live_bytes.keys().all(|extent| present.contains(extent)) {
                    return Ok((newest, Some(manifest)));
                }
                newest.get_or_insert(manifest);
            }
        }
        Ok((newest, None))
    }
}
