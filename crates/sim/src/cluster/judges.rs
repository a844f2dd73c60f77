//! What must hold of a cluster that has recovered, by its own word and by what the coordinator and the disks hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use weft_coordinator::record::Record;
use weft_disk::Disk;
use weft_fabric::{Copies, DiskId, EXTENT_PREFIX, ExtentRecord, ExtentState, Health, ShardId};
use weft_fs::Fs;
use weft_shard::Shard;

use super::Cluster;
use super::server::Node;
use super::story::Story;
use crate::disk::SimDisk;

const REPLICA_SUFFIX: &str = ".extent";

impl Story {
    pub async fn judge(&self) -> Result<()> {
        let cluster = &self.cluster;
        let is_settled = async || cluster.is_whole().await.and_then(|()| cluster.is_tidy());
        cluster.eventually("the cluster is whole and tidy", is_settled).await?;
        cluster.eventually("the checker finds nothing", async || cluster.check().await).await?;
        let epochs = cluster.served_shards()?.iter().map(|shard| shard.epoch() - 1).sum();
        cluster.count("changes of owner", epochs);
        Ok(())
    }
}

impl Cluster {
    /// By the names of their files.
    pub(super) fn extents(&self) -> Result<BTreeMap<String, ExtentRecord>> {
        let name = |key: &str| format!("{}{REPLICA_SUFFIX}", &key[EXTENT_PREFIX.len()..]);
        let entries = self.coordinator.peek(EXTENT_PREFIX);
        entries.iter().map(|entry| Ok((name(&entry.key), ExtentRecord::decode(&entry.value)?))).collect()
    }

    /// The sealed extents that the disk has, with no copy missing or on its way.
    pub(super) fn sealed_files(&self, disk: DiskId) -> Result<BTreeMap<String, ExtentRecord>> {
        let mut extents = self.extents()?;
        extents.retain(|_, it| is_sealed(it) && it.replicas.contains(&disk) && it.lagging.is_empty());
        Ok(extents)
    }

    pub(super) fn disk_id(&self, disk: &SimDisk) -> Result<DiskId> {
        let has_it = |disks: Vec<SimDisk>| disks.iter().any(|it| it.device() == disk.device());
        let server = self.servers().into_iter().find(|server| has_it(server.disks())).context("a disk has no node")?;
        let statuses = server.node().context("a disk's node is down")?.fabric.disks();
        let status = statuses.iter().find(|it| it.node == server.id.get() && it.name == disk.name());
        Ok(status.context("a disk is not in use")?.id)
    }

    /// Fails unless each share is open on exactly one node.
    pub(super) fn served(&self) -> Result<Vec<Arc<Fs>>> {
        let nodes = self.nodes()?;
        let open: Vec<_> = nodes.iter().flat_map(|node| node.catalogue.shares.list()).collect();
        for known in nodes[0].catalogue.shares.list_known() {
            let failures: Vec<_> =
                open.iter().filter(|it| it.id == known.id).map(|it| it.fs.shard().failure()).collect();
            ensure!(failures == [None], "share {} is open {} times: {failures:?}", known.name, failures.len());
        }
        Ok(open.iter().map(|share| share.fs.clone()).collect())
    }

    /// Those of shares and volumes. Fails unless each is open on exactly one node.
    fn served_shards(&self) -> Result<Vec<Arc<Shard>>> {
        let nodes = self.nodes()?;
        let volumes: Vec<_> = nodes.iter().flat_map(Node::open_volumes).map(|it| it.shard().clone()).collect();
        for listed in nodes[0].catalogue.volumes.list().iter().map(|listing| listing.description()) {
            let failures: Vec<_> = volumes.iter().filter(|it| it.id().0 == listed.id).map(|it| it.failure()).collect();
            ensure!(failures == [None], "volume {} is open {} times: {failures:?}", listed.name, failures.len());
        }
        Ok(self.served()?.iter().map(|fs| fs.shard().clone()).chain(volumes).collect())
    }

    /// Every share is served, and every node says that everything has all its copies.
    pub(super) async fn is_whole(&self) -> Result<()> {
        let nodes = self.nodes()?;
        for node in &nodes {
            ensure!(node.fabric.halted().is_none(), "a node has halted: {:?}", node.fabric.halted());
            ensure!(node.fabric.has_lease(), "a node has no lease");
            ensure!(
                node.fabric.places() == nodes.len() && node.fabric.disks().iter().all(|it| it.is_up),
                "{:?}",
                node.fabric.disks()
            );
        }
        self.served_shards()?;
        for node in &nodes {
            let health = node.fabric.health().await;
            let Health { is_current, degraded_extents, lost_extents, damaged_extents, .. } = health;
            ensure!(is_current && degraded_extents + lost_extents + damaged_extents == 0, "{health:?}");
        }
        Ok(())
    }

    /// The disks hold exactly what the coordinator lists, in the right number and racks, and no job is half done.
    pub(super) fn is_tidy(&self) -> Result<()> {
        let (mut files, mut places) = (BTreeSet::new(), BTreeMap::new());
        for server in self.servers() {
            for disk in server.disks() {
                let id = self.disk_id(&disk)?;
                places.insert(id, (server.number, server.rack.clone()));
                let medium = &disk.state().medium;
                files.extend(medium.files.keys().filter(|it| it.ends_with(REPLICA_SUFFIX)).map(|it| (it.clone(), id)));
            }
        }
        let (shards, all_racks) = (self.served_shards()?, BTreeSet::from_iter(places.values().map(|(_, rack)| rack)));
        for (name, record) in self.extents()? {
            let mut shards = shards.iter();
            let shard = shards.find(|it| name.starts_with(&it.id().to_string())).context("an extent has no share")?;
            let is_in_use = record.state == ExtentState::Open && name.contains(&format!("-{:08x}", shard.epoch()));
            let is_at_rest = record.incoming.is_none() && record.doomed.is_empty() && record.lagging.is_empty();
            let nodes: BTreeSet<_> = record.replicas.iter().filter_map(|disk| places.get(disk)).collect();
            let has_files = record.replicas.iter().all(|&disk| files.remove(&(name.clone(), disk)));
            let (asked, racks) = (self.copies(shard.id())?, BTreeSet::from_iter(nodes.iter().map(|(_, rack)| rack)));
            let is_apart = [nodes.len(), record.replicas.len()] == [asked; 2]
                && (is_in_use || racks.len() == asked.min(all_racks.len()));
            ensure!((is_sealed(&record) || is_in_use) && is_at_rest && is_apart && has_files, "{name} is {record:x?}");
        }
        match files.first() {
            Some((name, disk)) => bail!("the coordinator does not list {name} on disk {disk}"),
            None => Ok(()),
        }
    }

    fn copies(&self, shard: ShardId) -> Result<usize> {
        let stored = self.coordinator.peek(&format!("copies/{shard}")).pop();
        Ok(stored.map_or(Ok(Copies::Auto), |entry| Copies::decode(&entry.value))?.within(self.servers.borrow().len()))
    }

    /// Reads every copy of all that is in use.
    pub(super) async fn check(&self) -> Result<()> {
        let mut findings = Vec::new();
        for shard in self.served_shards()? {
            let report = shard.check().await;
            findings.extend(report.problems.into_iter().chain(report.warnings));
        }
        for fs in self.served()? {
            findings.extend(fs.check().await);
        }
        ensure!(findings.is_empty(), "the checker found {findings:?}");
        Ok(())
    }
}

fn is_sealed(record: &ExtentRecord) -> bool {
    matches!(record.state, ExtentState::Sealed { .. })
}
