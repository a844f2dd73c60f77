//! What a node says about itself and its pool. It answers from what it knows, also while etcd or other nodes do not.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use weft_fabric::{Copies, Health};

use crate::affected::Affected;
use crate::calls::{Reports, Scope, is_nearly_full};
use crate::findings::{self, ETCD_UNREACHABLE};
use crate::inventory::{disk_infos, node_infos};
use crate::limits::{POLL_INTERVAL, SETTLING_PATIENCE};
use crate::storage::Storage;
use crate::store::StoreRecord;
use crate::{AddressInfo, DiskCondition, DiskInfo, Node, NodeInfo, NodeState, ShareInfo, VolumeInfo};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// There are no warnings.
    pub healthy: bool,
    /// What the data survives now, in words.
    pub protection: String,
    /// Of disks, or of whole nodes in a cluster.
    pub failures_survived: usize,
    /// `None` without racks.
    pub rack_failures_survived: Option<usize>,
    /// What repair is doing and could do, in words.
    pub healing: Vec<String>,
    /// Whether every copy could be made again after the loss of the fullest node, or device on a single node.
    pub has_room_to_heal: bool,
    /// What repair and drains have yet to copy.
    pub repairing_bytes: u64,
    /// `None` until the rate is known.
    pub repair_seconds_left: Option<u64>,
    /// Copies on a node that may come back.
    pub awaited_bytes: u64,
    /// Copies for which there is no room.
    pub unplaced_bytes: u64,
    /// Each says what is wrong and what to do.
    pub warnings: Vec<String>,
    /// As `/SHARE/PATH`, those with data that no disk gives.
    pub affected_files: Vec<String>,
    pub may_have_more_affected_files: bool,
    /// The names of those with such data.
    pub affected_volumes: Vec<String>,
    pub is_coordinator_reached: bool,
    pub version: String,
    pub cluster: String,
    pub data_directory: PathBuf,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub cores: usize,
    pub memory_bytes: u64,
    /// These two count every copy.
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub extents: u64,
    pub degraded_extents: u64,
    pub lost_extents: u64,
    pub damaged_extents: u64,
    /// These two count on each node since its start.
    pub damaged_reads: u64,
    pub healed_reads: u64,
    /// Reads of other nodes' shares for which this node took the bytes from the replicas, since its start.
    pub direct_reads: u64,
    pub nodes: Vec<NodeInfo>,
    pub disks: Vec<DiskInfo>,
    pub shares: Vec<ShareInfo>,
    pub volumes: Vec<VolumeInfo>,
    /// The floating ones.
    pub addresses: Vec<AddressInfo>,
    pub nfs: Service,
    pub portmap: Service,
    pub nbd: Service,
    pub iscsi: Service,
    /// `None` on a node that is in no cluster.
    pub peers: Option<Service>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    /// `None` while it is off.
    pub port: Option<u16>,
    pub addresses: Vec<IpAddr>,
    /// Why it is off, or who serves it in the node's place.
    pub note: Option<String>,
}

impl Service {
    pub fn off(reason: impl Into<String>) -> Self {
        Self { note: Some(reason.into()), ..Self::default() }
    }
}

impl Node {
    pub async fn status(self: &Arc<Self>) -> Status {
        self.run(async |node| node.gather_status(false).await).await
    }

    /// For a node that has just started. It waits a little for the lease, the peers and the shares, and does not warn
    /// of the copies that are being made because the node is new or was away.
    pub async fn first_status(self: &Arc<Self>) -> Status {
        self.run(async |node| {
            let (fabric, deadline) = (node.fabric(), Instant::now() + SETTLING_PATIENCE);
            loop {
                let status = node.gather_status(true).await;
                let is_known = |disk: &DiskInfo| disk.state != DiskCondition::Unreachable;
                let has_peers = status.nodes.iter().all(|node| match node.state {
                    NodeState::Down => true,
                    NodeState::Unreachable => false,
                    _ => status.disks.iter().filter(|disk| disk.node_id == node.id).all(is_known),
                });
                // No share opens until more nodes have started.
                let is_early = !fabric.room(Copies::Auto).is_writable;
                let is_served = is_early
                    || status.shares.iter().all(|share| share.problem.is_none())
                        && status.volumes.iter().all(|volume| volume.problem.is_none());
                let is_settled = status.is_coordinator_reached && has_peers && is_served;
                if !fabric.is_clustered() || status.healthy && is_settled || Instant::now() > deadline {
                    return status;
                } else if is_settled {
                    // Its extents may have been counted before the last peer was heard.
                    return node.gather_status(true).await;
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        })
        .await
    }

    pub(crate) fn hears_coordinator(&self, health: &Health) -> bool {
        health.is_current && self.fabric().has_lease()
    }

    async fn gather_status(&self, is_starting: bool) -> Status {
        let Storage { world, pool, engine, directory, .. } = &self.storage;
        let (fabric, records) = (&pool.fabric, self.records());
        let mut health = fabric.health().await;
        let scope = if health.troubled.is_empty() { Scope::All } else { Scope::AllAndDamage };
        let reports =
            self.reports(fabric.nodes().iter().map(|node| node.id).chain([fabric.node()]).collect(), scope).await;
        health.damaged_reads = reports.values().map(|report| report.damaged_reads).sum();
        health.healed_reads = reports.values().map(|report| report.healed_reads).sum();
        let (nodes, disks, shares) =
            (node_infos(pool, &records), disk_infos(pool), self.share_infos(&records, &reports));
        let (affected, is_coordinator_reached) =
            (self.all_affected(&records, &health, &reports), self.hears_coordinator(&health));

        let mut warnings = Vec::from_iter((!is_coordinator_reached).then(|| ETCD_UNREACHABLE.to_owned()));
        warnings.extend(findings::node_warnings(&nodes, &disks));
        warnings.extend(findings::disk_warnings(&disks, fabric.is_clustered()));
        warnings.extend(findings::damage_warnings(&health, &affected));
        warnings.extend(findings::degraded_warning(&health).filter(|_| !is_starting || health.unplaced_bytes > 0));
        let mut is_coordinator_exposed = false;
        if let Some(embedded) = &pool.embedded {
            let coordinator = embedded.condition().await;
            is_coordinator_exposed = coordinator.devices <= health.failures_survived;
            health.failures_survived = health.failures_survived.min(coordinator.devices.saturating_sub(1));
            warnings.extend(coordinator.warnings);
        }
        warnings.extend(self.room_warnings(&records, &reports, &disks, &health));
        let unserved =
            |record| Some(format!("{record} is not served: {}", self.reported_usage(record, &reports).err()?));
        warnings.extend(records.iter().filter(|record| !record.is_part()).filter_map(unserved));
        let volumes = self.volume_infos(&records, &reports);
        warnings.extend(self.block.warnings());
        let addresses = self.floating.infos();
        warnings.extend(addresses.iter().filter_map(AddressInfo::warning));

        let (space, cluster) = (engine.space(), self.cluster.as_ref().map(|(cluster, _)| cluster));
        Status {
            healthy: warnings.is_empty(),
            protection: findings::protection(&health, &disks, is_coordinator_exposed),
            failures_survived: health.failures_survived,
            rack_failures_survived: health.rack_failures_survived,
            healing: findings::healing(&health, cluster.map(|it| it.options.repair_after).unwrap_or_default()),
            has_room_to_heal: health.has_room_to_heal,
            repairing_bytes: health.repairing_bytes,
            repair_seconds_left: findings::repair_seconds_left(&health),
            awaited_bytes: health.awaited_bytes,
            unplaced_bytes: health.unplaced_bytes,
            warnings,
            affected_files: affected.files,
            may_have_more_affected_files: affected.is_partial,
            affected_volumes: affected.volumes,
            is_coordinator_reached,
            version: env!("CARGO_PKG_VERSION").into(),
            cluster: format!("{:016x}", fabric.cluster_id()),
            data_directory: directory.path().to_owned(),
            pid: std::process::id(),
            uptime_seconds: world.monotonic().as_secs(),
            cores: self.cores.len(),
            memory_bytes: self.memory_bytes,
            total_bytes: space.total_bytes,
            used_bytes: space.used_bytes,
            extents: health.extents,
            degraded_extents: health.degraded_extents,
            lost_extents: health.lost_extents,
            damaged_extents: health.damaged_extents,
            damaged_reads: health.damaged_reads,
            healed_reads: health.healed_reads,
            direct_reads: engine.statistics().direct_reads,
            nodes,
            disks,
            shares,
            volumes,
            addresses,
            nfs: self.nfs.service.clone(),
            portmap: self.nfs.portmap.clone(),
            nbd: self.block.listeners.nbd.clone(),
            iscsi: self.block.listeners.iscsi.clone(),
            peers: cluster.map(|cluster| cluster.service.clone()),
        }
    }

    fn all_affected(&self, records: &[StoreRecord], health: &Health, reports: &Reports) -> Affected {
        let mut troubled = records.iter().filter(|record| health.troubled.contains_key(&record.shard));
        let unknown = troubled.any(|record| self.reported_usage(record, reports).is_err()).then_some(Affected::UNKNOWN);
        Affected::merge(reports.values().map(|report| report.affected.clone()).chain(unknown))
    }

    fn room_warnings(
        &self,
        records: &[StoreRecord],
        reports: &Reports,
        disks: &[DiskInfo],
        health: &Health,
    ) -> Vec<String> {
        let stores = || records.iter().filter(|record| !record.is_part());
        let waiting = Vec::from_iter(stores().filter(|record| !self.fabric().room(record.copies).is_writable));
        let min_copies = self.cluster.as_ref().map_or(1, |(cluster, _)| cluster.options.min_copies);
        if let Some(warning) = findings::waiting_warning(&waiting, health, min_copies) {
            vec![warning]
        } else if is_nearly_full(self.storage.engine.space()) {
            vec!["the pool is more than 90% full; delete files, or add a disk with weft disk add".into()]
        } else {
            let full = stores().filter(|record| self.reported_usage(record, reports).is_ok_and(|it| it.is_nearly_full));
            full.map(|store| findings::uneven_warning(store, disks, health)).collect()
        }
    }
}
