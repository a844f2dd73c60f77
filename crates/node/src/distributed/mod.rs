//! Distributed shares. The coordinator has one record for each, which stands for its parts too.
//!
//! Each part gets a slot like any share's, so it is owned, opened, moved and deleted by the same steps.

mod courier;
mod heat;
mod overview;

use std::sync::{Arc, Weak};

use weft_coordinator::Transaction;
use weft_fabric::ShardId;
use weft_fs::{Courier, Family, members, top_of};
use weft_runtime::within;

use crate::limits::{POLL_INTERVAL, SHARE_CHANGE_PATIENCE};
use crate::store::{Contents, Stage, StoreRecord};
use crate::{Catalogue, Error};
pub(crate) use courier::Call;
pub use courier::Peering;
pub use overview::{DirectoryInfo, Distribution, PartInfo};

impl StoreRecord {
    /// For a new one.
    pub fn distributed(mut self) -> Self {
        if let Contents::Share(settings) = &mut self.contents {
            (self.id, self.shard, settings.distributed) = (top_of(self.id), ShardId(top_of(self.id)), true);
        }
        self
    }

    pub fn is_distributed(&self) -> bool {
        self.share().is_some_and(|settings| settings.distributed)
    }

    pub fn is_part(&self) -> bool {
        self.is_distributed() && self.id != top_of(self.id)
    }

    /// None, unless it is a distributed share's own record.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        let ids = (self.is_distributed() && !self.is_part()).then(|| members(self.id).skip(1));
        ids.into_iter().flatten().map(|id| Self { id, shard: ShardId(id), home: None, ..self.clone() })
    }

    /// The shards that it is spread evenly with. Each share's parts are, whatever else their nodes own.
    pub fn group(&self) -> Option<u64> {
        self.is_part().then(|| top_of(self.id))
    }
}

impl Catalogue {
    /// The record of a share, and those of its parts that are not deleted yet.
    pub(crate) fn with_parts(&self, record: StoreRecord) -> Vec<StoreRecord> {
        let is_left = |part: &StoreRecord| part.stage != Stage::Deleting || self.fabric.holder(part.shard).is_some();
        record.parts().filter(is_left).chain([record.clone()]).collect()
    }

    /// Adds the shards that its parts lack, and deals them out to the nodes in turn.
    pub(crate) fn with_new_parts(&self, transaction: Transaction, record: &StoreRecord) -> Transaction {
        let mut nodes = self.willing_nodes();
        nodes.extend(nodes.is_empty().then(|| self.fabric.node()));
        let missing = record.parts().filter(|part| self.fabric.holder(part.shard).is_none());
        let add =
            |transaction, (part, &node): (StoreRecord, _)| self.fabric.with_shard_of(transaction, part.shard, node);
        missing.zip(nodes.iter().cycle()).fold(transaction, add)
    }

    fn willing_nodes(&self) -> Vec<weft_fabric::NodeId> {
        self.fabric.nodes().iter().filter(|node| node.is_reached && !node.is_draining).map(|node| node.id).collect()
    }

    pub(crate) fn courier(self: &Arc<Self>) -> Weak<dyn Courier> {
        Arc::<Self>::downgrade(self)
    }

    /// Waits until each part of a new share has its file system.
    pub(crate) async fn await_parts(self: &Arc<Self>, record: &StoreRecord) -> Result<(), Error> {
        let family = Family::new(record.id, self.courier());
        let is_wanted = || self.slots.lock().get(&record.id).is_some_and(|slot| slot.record.stage == Stage::Creating);
        let all = async {
            for part in record.parts() {
                while family.loads(part.id - record.id).await.is_err() && is_wanted() {
                    self.world.sleep(POLL_INTERVAL).await;
                }
            }
        };
        let late = || Error::Failed("not all of the share's parts have opened; see weft status".into());
        within(&*self.world, SHARE_CHANGE_PATIENCE, all).await.ok_or_else(late)
    }
}
