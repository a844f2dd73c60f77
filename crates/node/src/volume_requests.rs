//! What can be asked of a node about volumes, whichever nodes own them and have their clients.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use weft_fabric::NodeId;

use crate::calls::{Reports, Scope};
use crate::store::{Kind, StoreRecord};
use crate::volume::whole_sectors;
use crate::{Error, Node, Resize, StoreName, VolumeChange, VolumeClient, VolumeInfo};

impl Node {
    pub async fn volumes(self: &Arc<Self>) -> Vec<VolumeInfo> {
        self.run(async |node| node.volume_infos(&node.records(), &node.reports(node.live_nodes(), Scope::All).await))
            .await
    }

    pub async fn volume(self: &Arc<Self>, name: StoreName) -> Result<VolumeInfo, Error> {
        self.run(async move |node| node.volume_info(&name).await).await
    }

    pub async fn create_volume(self: &Arc<Self>, name: StoreName, change: VolumeChange) -> Result<VolumeInfo, Error> {
        self.run(async move |node| {
            node.catalogue.create_volume(name.clone(), change).await?;
            node.volume_info(&name).await
        })
        .await
    }

    pub async fn set_volume(self: &Arc<Self>, name: StoreName, change: VolumeChange) -> Result<VolumeInfo, Error> {
        self.run(async move |node| {
            node.catalogue.set_volume(&name, change).await?;
            node.volume_info(&name).await
        })
        .await
    }

    /// Ties the volume to the node with this id, or unties it.
    pub async fn move_volume(self: &Arc<Self>, name: StoreName, home: Option<String>) -> Result<VolumeInfo, Error> {
        self.run(async move |node| {
            node.move_store(Kind::Volume, &name, home).await?;
            node.volume_info(&name).await
        })
        .await
    }

    /// A volume that is in use only grows.
    pub async fn resize_volume(self: &Arc<Self>, name: StoreName, resize: Resize) -> Result<VolumeInfo, Error> {
        self.run(async move |node| {
            let record = node.catalogue.latest(Kind::Volume, &name).await?;
            let size_bytes = whole_sectors(resize.size_bytes)?;
            let shrink = resize.shrink && record.volume().is_some_and(|device| size_bytes < device.size_bytes);
            if shrink {
                node.require_unused(&record, "shrunk").await?;
            }
            node.catalogue.resize_volume(&name, Resize { size_bytes, shrink }).await?;
            node.volume_info(&name).await
        })
        .await
    }

    /// Only one that is not in use.
    pub async fn delete_volume(self: &Arc<Self>, name: StoreName) -> Result<(), Error> {
        self.run(async move |node| {
            let record = node.catalogue.latest(Kind::Volume, &name).await?;
            node.require_unused(&record, "deleted").await?;
            node.catalogue.remove(&record).await?;
            node.block.follow_volumes();
            Ok(())
        })
        .await
    }

    async fn require_unused(&self, record: &StoreRecord, deed: &str) -> Result<(), Error> {
        let nodes = self.live_nodes();
        let reports = self.reports(nodes.clone(), Scope::One(record.id)).await;
        if let Some(clients) = self.volume_clients(&reports).get(&record.id) {
            let clients = Vec::from_iter(clients.iter().map(ToString::to_string)).join(", ");
            return Err(Error::Taken(format!(
                "the {record} was not {deed}, as it is in use: {clients}; disconnect its clients first"
            )));
        }
        if let Some(absent) = self.fabric().absent_attendant(record.shard).filter(|node| !nodes.contains(node)) {
            return Err(Error::Taken(format!(
                "the {record} was not {deed}, as node {} had clients of it when it went down; \
                 start that node, or remove it with weft node remove",
                self.name_of(absent).unwrap_or_default()
            )));
        }
        match nodes.into_iter().find(|node| !reports.contains_key(node)) {
            Some(silent) => Err(Error::Failed(format!(
                "the {record} was not {deed}, as node {} does not answer, and may have clients of it; \
                 try again when weft node list shows that node as up or as down",
                self.name_of(silent).unwrap_or_default()
            ))),
            None => Ok(()),
        }
    }

    fn live_nodes(&self) -> BTreeSet<NodeId> {
        let live = self.fabric().nodes().into_iter().filter(|node| node.down_seconds.is_none());
        live.map(|node| node.id).chain([self.fabric().node()]).collect()
    }

    /// By the volume's id.
    fn volume_clients(&self, reports: &Reports) -> BTreeMap<u64, Vec<VolumeClient>> {
        let mut clients = BTreeMap::<_, Vec<_>>::new();
        for (&node, report) in reports {
            let node = self.name_of(node).unwrap_or_default();
            for (&(volume, protocol, address), &connections) in &report.clients {
                clients.entry(volume).or_default().push(VolumeClient {
                    node: node.clone(),
                    protocol,
                    address,
                    connections,
                });
            }
        }
        clients
    }

    async fn volume_info(&self, name: &StoreName) -> Result<VolumeInfo, Error> {
        let record = self.find(Kind::Volume, name).await?;
        let reports = self.reports(self.live_nodes(), Scope::One(record.id)).await;
        Ok(self.volume_infos(&[record], &reports).remove(0))
    }

    /// Of those of `records` that are volumes. The sockets that it names exist.
    pub(crate) fn volume_infos(&self, records: &[StoreRecord], reports: &Reports) -> Vec<VolumeInfo> {
        self.block.follow_volumes();
        let (place, doors, mut clients) = (self.placer(), self.block_addresses(), self.volume_clients(reports));
        let info = |record: &StoreRecord| {
            let (description, usage) = (record.volume_description()?, self.reported_usage(record, reports));
            let (known, access) = (usage.as_ref().ok().copied(), self.block.access(&description, &doors));
            Some(VolumeInfo {
                name: record.name.clone(),
                id: format!("{:016x}", record.id),
                serial: format!("{:032x}", description.serial),
                problem: usage.err(),
                placement: place(record),
                size_bytes: description.size_bytes,
                stored_bytes: known.map(|usage| usage.used_bytes),
                free_bytes: known.map(|usage| usage.free_bytes),
                local_read_share: known.and_then(|usage| usage.local_read_share),
                allow: description.settings.allow,
                chap_user: description.settings.chap.map(|chap| chap.user),
                max_iops: description.settings.operations_per_second,
                max_bytes_per_second: description.settings.bytes_per_second,
                clients: clients.remove(&record.id).unwrap_or_default(),
                access,
            })
        };
        records.iter().filter_map(info).collect()
    }
}
