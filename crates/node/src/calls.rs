//! What only one node knows or can do, and how the others ask it. Every call has a deadline.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::future::{LocalBoxFuture, join, join_all};
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_fabric::{DiskId, NodeId};
use weft_transport::{Handler, Lane, Message, Network, Service};
use weft_volume::Protocol;

use crate::affected::Affected;
use crate::catalogue::Slot;
use crate::limits::{DISK_ADDITION_PATIENCE, REPORT_PATIENCE, SHARE_TIMEOUT};
use crate::served::Served;
use crate::store::Stage;
use crate::{DiskOption, Error, Node, addressed};

#[derive(Serialize, Deserialize)]
enum Request {
    Report(Scope),
    AddDisk(DiskOption),
    /// For an iSCSI initiator that has reached this address.
    Portal(IpAddr),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The store with this id.
    One(u64),
    All,
    /// Also what damage has hit.
    AllAndDamage,
}

impl Scope {
    fn covers(self, store: u64) -> bool {
        !matches!(self, Self::One(id) if id != store)
    }
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Report(Report),
    Added(DiskId),
    Failed(Error),
    Portal(Option<SocketAddr>),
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
    /// By id, for the stores that it owns: their use, or why they are not served.
    pub stores: BTreeMap<u64, Result<Usage, String>>,
    /// The connections that it has to volumes, by the volume's id and the client.
    pub clients: BTreeMap<(u64, Protocol, Option<IpAddr>), usize>,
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
    pub local_read_share: Option<f64>,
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

    pub(crate) async fn portal_of(&self, node: NodeId, beside: IpAddr) -> Option<SocketAddr> {
        if let Ok(Reply::Portal(portal)) = self.call(node, Request::Portal(beside)).await { portal } else { None }
    }

    async fn call(&self, to: NodeId, request: Request) -> Result<Reply, Error> {
        let Some((cluster, _)) = self.cluster.as_ref().filter(|_| to != self.fabric().node()) else {
            return self.answer(request).await;
        };
        let failed = |fault: String| Error::Failed(format!("node {} {fault}", self.name_of(to).unwrap_or_default()));
        let address = self.fabric().address_of(to).ok_or_else(|| failed("is down; start it first".into()))?;
        let patience = if matches!(request, Request::AddDisk(_)) { DISK_ADDITION_PATIENCE } else { REPORT_PATIENCE };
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
            Request::Portal(beside) => Reply::Portal(self.portal(beside)),
        })
    }

    async fn report(&self, scope: Scope) -> Report {
        let (fabric, mut slots) = (self.fabric(), self.catalogue.list());
        slots.retain(|slot| fabric.holder(slot.record.shard).is_none_or(|holder| holder == fabric.node()));
        slots.retain(|slot| scope.covers(slot.record.id));
        let usages = join_all(slots.iter().map(async |slot| (slot.record.id, self.usage(slot).await)));
        let affected =
            async { if scope == Scope::AllAndDamage { self.affected(&slots).await } else { Affected::default() } };
        let ((usages, affected), (damaged_reads, healed_reads)) = (join(usages, affected).await, fabric.bad_reads());
        let (stores, clients) = (usages.into_iter().collect(), self.clients(scope));
        Report { stores, clients, affected, damaged_reads, healed_reads }
    }

    /// One that has hung up does not count, even if this node has yet to notice.
    fn clients(&self, scope: Scope) -> BTreeMap<(u64, Protocol, Option<IpAddr>), usize> {
        let mut clients = BTreeMap::new();
        for listing in self.catalogue.volumes.list() {
            let id = listing.description().id;
            let attachments = if scope.covers(id) { listing.attachments() } else { Vec::new() };
            for client in attachments.iter().map(|it| it.client()).filter(|client| (client.is_connected)()) {
                *clients.entry((id, client.protocol, client.address.map(|it| it.to_canonical()))).or_default() += 1;
            }
        }
        clients
    }

    async fn usage(&self, Slot { record, setback, .. }: &Slot) -> Result<Usage, String> {
        let served = match (setback, self.catalogue.served(record)) {
            (Some(setback), _) => return Err(setback.clone()),
            (None, None) if record.stage == Stage::Deleting => return Err("it is being deleted".into()),
            (None, None) => return Err("it is being opened".into()),
            (None, Some(served)) => served,
        };
        let (shard, space) = (served.shard(), served.shard().space());
        let (used_bytes, free_bytes, files) = match &served {
            Served::Share(fs) => {
                let usage =
                    async { if record.is_part() { fs.usage_within(u64::MAX).await } else { fs.statfs().await } };
                let usage = tokio::time::timeout(SHARE_TIMEOUT, usage).await;
                let usage = usage.map_err(|_| "its disks do not answer")?.map_err(|error| error.to_string())?;
                (usage.used_bytes, usage.free_bytes, usage.files)
            }
            Served::Volume(volume) => match shard.failure() {
                Some(failure) => return Err(failure.to_string()),
                None => (
                    shard.stored_bytes().min(volume.size_bytes()),
                    space.total_bytes.saturating_sub(space.used_bytes),
                    0,
                ),
            },
        };
        let local_read_share = if let Served::Volume(volume) = &served { volume.local_read_share() } else { None };
        Ok(Usage { used_bytes, free_bytes, files, is_nearly_full: is_nearly_full(space), local_read_share })
    }

    async fn affected(&self, slots: &[Slot]) -> Affected {
        let mut extents = self.fabric().health().await.troubled;
        let troubled = slots.iter().filter_map(|Slot { record, .. }| Some((record, extents.remove(&record.shard)?)));
        let troubled = Vec::from_iter(troubled);
        self.searches.keep_only(|store| troubled.iter().any(|(record, _)| record.id == store));
        let search = async |(record, extents)| match self.catalogue.served(record) {
            Some(served) => self.searches.affected(record, served, &extents).await,
            None => Affected::UNKNOWN,
        };
        Affected::merge(join_all(troubled.into_iter().map(search)).await)
    }
}

pub fn is_nearly_full(space: weft_shard::Space) -> bool {
    space.used_bytes > space.total_bytes / 10 * 9
}
