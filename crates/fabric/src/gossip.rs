//! Asking every live node for its figures, which also shows which nodes and disks this one can reach.
//!
//! Figures never go through the coordinator, and nothing that keeps data safe depends on them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use futures_util::future::select;
use parking_lot::Mutex;
use weft_coordinator::record::Record;
use weft_runtime::within;
use weft_transport::{Lane, Message, Service};

use crate::fabric::Pause;
use crate::limits::{REPORT_INTERVAL, REPORT_INTERVAL_PER_NODE, SILENT_TICKS_MAX, TICK, WATCH_INTERVAL};
use crate::request::{Reply, Report, Request};
use crate::store::Store;
use crate::{Fabric, NodeId};

impl Fabric {
    pub(crate) fn report(&self) -> Report {
        let (now, mut stores) = (self.shared.world.monotonic(), self.shared.pool.stores());
        stores.retain(|store| store.is_healthy());
        let is_prompt = |it: &Arc<Store>| it.probed_since.lock().is_none_or(|since| now < since + WATCH_INTERVAL);
        // Where there is nothing else to write to, a slow disk is waited for.
        if self.is_clustered() || stores.iter().any(is_prompt) {
            stores.retain(is_prompt);
        }
        let unreached = self.shared.pool.look(|facts| {
            let silent = facts.nodes.values().filter(|it| it.down_since.is_none() && it.report.is_none());
            silent.map(|it| it.record.id).collect()
        });
        let attended = self.succession.lock().following.attended.clone();
        Report {
            node: self.shared.node,
            has_lease: self.shared.has_lease(),
            unreached,
            disks: stores.iter().filter(|_| self.shared.may_write()).map(|store| (store.id, store.size())).collect(),
            live_bytes: self.live_bytes.load(Ordering::Relaxed),
            repaired_bytes_per_second: self.repaired_bytes_per_second.load(Ordering::Relaxed),
            attended,
        }
    }

    pub(crate) fn start_gossip(self: &Arc<Self>) {
        let asked = Arc::new(Mutex::new(BTreeSet::new()));
        self.repeat(async move |fabric| {
            let (shared, changed) = (&fabric.shared, fabric.changed());
            shared.pool.hear(shared.node, Some(fabric.report()));
            let peers: Vec<_> = shared.pool.look(|facts| {
                let live = facts.nodes.values().filter(|it| it.down_since.is_none() && it.record.id != shared.node);
                live.filter_map(|it| Some((it.record.id, it.record.address?))).collect()
            });
            for &(node, address) in peers.iter().filter(|(node, _)| asked.lock().insert(*node)) {
                let (fabric, asked) = (fabric.clone(), asked.clone());
                shared.world.spawn(Box::pin(async move {
                    fabric.shared.pool.hear(node, fabric.ask_for_report(node, address).await);
                    asked.lock().remove(&node);
                }));
            }
            if !fabric.is_clustered() {
                return fabric.pause(WATCH_INTERVAL);
            }
            // A node that has just joined is asked at once, but a burst of changes counts as one.
            let least = REPORT_INTERVAL_PER_NODE * peers.len() as u32;
            let (least, usual) = (shared.world.sleep(least), shared.world.sleep(REPORT_INTERVAL));
            Pause(Box::pin(least.then(|()| select(changed, usual)).map(drop)))
        });
    }

    async fn ask_for_report(&self, node: NodeId, address: SocketAddr) -> Option<Report> {
        let request = Message { head: Request::Report.encode().into(), body: Vec::new() };
        let mut call = self.shared.peering.as_ref()?.network.call(address, Service::Fabric, Lane::Urgent, request);
        for _ in 0..SILENT_TICKS_MAX {
            if let Some(reply) = within(&*self.shared.world, TICK, &mut call).await {
                let Reply::Report(report) = Reply::decode(&reply.ok()?.head).ok()? else { return None };
                return (report.node == node).then_some(report);
            }
        }
        None
    }
}
