//! What only one node knows or can do, and how the others ask it. Every call has a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::{LocalBoxFuture, join, join_all};
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{DiskId, NodeId};
use weft_transport::{Handler, Lane, Message, Network, Service};

use crate::affected::Affected;
use crate::catalogue::Slot;
use crate::limits::{DISK_ADDITION_PATIENCE, REPORT_PATIENCE, SHARE_TIMEOUT};
use crate::share::Stage;
use crate::{DiskOption, Error, Node, addressed};

#[derive(Serialize, Deserialize)]
enum Request {
    Report(Scope),
    AddDisk(DiskOption),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Share(u64),
    Shares,
    SharesAndFiles,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Report(Report),
    Added(DiskId),
    Failed(Error),
}

impl Record for Request {
    const NAME: &'static str = "admin request";
    const VERSION: u8 = 1;
}

impl Record for Reply {
    const NAME: &'static str = "admin reply";
    const VERSION: u8 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// By id, for the shares that it owns: their use, or why they are not served.
    pub shares: BTreeMap<u64, Result<Usage, String>>,
    pub affected: Affected,
    pub damaged_reads: u64,
    pub healed_reads: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub files: u64,
    pub is_nearly_full: bool,
}

/// Of the nodes that answered.
pub type Reports = BTreeMap<NodeId, Report>;

impl Handler for Node {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(self.run(async move |node| {
            let reply = async { node.answer(addressed::request(&request, node.fabric().node())?).await }.await;
            Message { head: reply.unwrap_or_else(Reply::Failed).encode().into(), body: Vec::new() }
        }))
    }
}

impl Node {
    pub(crate) async fn reports(&self, nodes: BTreeSet<NodeId>, scope: Scope) -> Reports {
        let ask = async |node| match self.call(node, Request::Report(scope)).await {
            Ok(Reply::Report(report)) => Some((node, report)),
            _ => None,
        };
        join_all(nodes.into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    pub(crate) async fn add_disk_on(&self, node: NodeId, disk: DiskOption) -> Result<DiskId, Error> {
        match self.call(node, Request::AddDisk(disk)).await? {
            Reply::Added(id) => Ok(id),
            _ => Err(Error::Failed("the node gave the answer to another question".into())),
        }
    }

    async fn call(&self, to: NodeId, request: Request) -> Result<Reply, Error> {
        let Some((cluster, _)) = self.cluster.as_ref().filter(|_| to != self.fabric().node()) else {
            return self.answer(request).await;
        };
        let failed = |fault: String| Error::Failed(format!("node {} {fault}", self.name_of(to).unwrap_or_default()));
        let address = self.fabric().address_of(to).ok_or_else(|| failed("is down; start it first".into()))?;
        let patience = if matches!(request, Request::Report(_)) { REPORT_PATIENCE } else { DISK_ADDITION_PATIENCE };
        let message = addressed::message(to, request);
        let reply =
            tokio::time::timeout(patience, cluster.peers.call(address, Service::Admin, Lane::Forwarded, message));
        let reply = reply.await.map_err(|_| failed("did not answer in time; see weft status".into()))?;
        match Reply::decode(&reply.map_err(|error| failed(format!("did not answer: {error}")))?.head)? {
            Reply::Failed(error) => Err(error),
            reply => Ok(reply),
        }
    }

    async fn answer(&self, request: Request) -> Result<Reply, Error> {
        Ok(match request {
            Request::Report(scope) => Reply::Report(self.report(scope).await),
            Request::AddDisk(disk) => Reply::Added(self.storage.pool.add(disk).await?),
        })
    }

    async fn report(&self, scope: Scope) -> Report {
        let (fabric, mut slots) = (self.fabric(), self.catalogue.list());
        slots.retain(|slot| fabric.holder(slot.record.shard).is_none_or(|holder| holder == fabric.node()));
        slots.retain(|slot| !matches!(scope, Scope::Share(id) if id != slot.record.id));
        let usages = join_all(slots.iter().map(async |slot| (slot.record.id, self.usage(slot).await)));
        let affected =
            async { if scope == Scope::SharesAndFiles { self.affected(&slots).await } else { Affected::default() } };
        let ((usages, affected), (damaged_reads, healed_reads)) = (join(usages, affected).await, fabric.bad_reads());
        Report { shares: usages.into_iter().collect(), affected, damaged_reads, healed_reads }
    }

    async fn usage(&self, Slot { record, setback, .. }: &Slot) -> Result<Usage, String> {
        let share = match (setback, self.catalogue.shares.by_id(record.id)) {
            (Some(setback), _) => return Err(setback.clone()),
            (None, None) if record.stage == Stage::Deleting => return Err("it is being deleted".into()),
            (None, None) => return Err("it is being opened".into()),
            (None, Some(share)) => share,
        };
        let usage =
            async { if record.is_part() { share.fs.usage_within(u64::MAX).await } else { share.fs.statfs().await } };
        let usage = tokio::time::timeout(SHARE_TIMEOUT, usage).await;
        let weft_fs::Usage { used_bytes, free_bytes, files, .. } =
            usage.map_err(|_| "its disks do not answer")?.map_err(|error| error.to_string())?;
        Ok(Usage { used_bytes, free_bytes, files, is_nearly_full: is_nearly_full(share.fs.shard().space()) })
    }

    async fn affected(&self, slots: &[Slot]) -> Affected {
        let mut troubled = self.fabric().health().await.troubled;
        let troubled: BTreeMap<_, _> =
            slots.iter().filter_map(|slot| Some((slot.record.id, troubled.remove(&slot.record.shard)?))).collect();
        self.searches.keep_only(|share| troubled.contains_key(&share));
        let search = async |(&share, extents)| match self.catalogue.shares.by_id(share) {
            Some(share) => self.searches.affected(share, extents).await,
            None => Affected::UNKNOWN,
        };
        Affected::merge(join_all(troubled.iter().map(search)).await)
    }
}

pub fn is_nearly_full(space: weft_shard::Space) -> bool {
    space.used_bytes > space.total_bytes / 10 * 9
}
