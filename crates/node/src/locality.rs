//! Telling the fabric where the volumes' clients are. It then decides which node should own each.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weft_fabric::{NodeId, ShardId};

use crate::Catalogue;
use crate::limits::TRAFFIC_INTERVAL;

impl Catalogue {
    pub(crate) fn start_following_clients(self: &Arc<Self>) {
        let (this, world) = (Arc::downgrade(self), self.world.clone());
        self.world.spawn(Box::pin(async move {
            while let Some(this) = this.upgrade().filter(|it| !it.is_stopped.load(Ordering::Acquire)) {
                this.report_clients();
                drop(this);
                world.sleep(TRAFFIC_INTERVAL).await;
            }
        }));
    }

    fn report_clients(&self) {
        let mut attended = Vec::new();
        for listing in self.volumes.list() {
            let shard = ShardId(listing.description().id);
            attended.extend((!listing.attachments().is_empty()).then_some(shard));
            if let Some(traffic) = listing.volume().map(|volume| volume.take_traffic()) {
                self.fabric.note_traffic(shard, traffic.into_iter().map(|(node, requests)| (NodeId(node), requests)));
            }
        }
        self.fabric.set_attended(attended);
    }
}
