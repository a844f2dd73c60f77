//! Making a coordinator anew from the disks.
//!
//! Each node stores a scan of its disks in the coordinator. Once the last is there, the scans are frozen, and all keys
//! follow from them alone. So any number of nodes may repeat any step at once, and nothing that the coordinator held
//! before is believed. No disk is written to.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Entry, Revision};
use weft_runtime::World;

use crate::catalogue::*;
use crate::limits::{LEASE_LIFETIME, TICK};
use crate::overhaul::{self, Overhaul, Phase, another_pool, guarded};
use crate::reckoning::{Scan, reckon};
use crate::roster::Roster;
use crate::stock::{Held, Sighting, has_replica, replicas_among};
use crate::store::Store;
use crate::{Copies, DiskState, Error, Fabric, NodeId, ShardId, Stock};

const SCAN_PREFIX: &str = "scanned/";
/// Up to half a megabyte.
const SIGHTINGS_PER_KEY: usize = 8192;
const SIGHTINGS_AT_ONCE: usize = 16;

/// With their values.
pub type Keys = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Sound,
    /// Since the node last ran.
    Rebuilt,
    /// It is empty, or knows less than the disks.
    Unsound,
}

pub struct Rebuild<'a> {
    pub world: &'a dyn World,
    pub coordinator: &'a dyn Coordinator,
    /// Whose the disks are.
    pub node: NodeId,
    /// Finishes although disks are missing.
    pub is_forced: bool,
    /// Keys that stay as they are.
    pub private: &'a [&'a str],
    /// Gives the keys of the layers above, for the shards that were found. The same on every node.
    pub describe: fn(&BTreeMap<ShardId, Copies>) -> Keys,
}

pub struct Progress {
    pub is_finished: bool,
    /// The disks that are still needed, or that this call has finished without.
    pub missing: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Sightings(Vec<Sighting>);

impl Record for Sightings {
    const NAME: &'static str = "list of replicas";
    const VERSION: u8 = 1;
}

fn scans_of(attempt: u64) -> String {
    format!("{SCAN_PREFIX}{attempt:016x}/")
}

fn heads_of(attempt: u64) -> String {
    format!("{}disk/", scans_of(attempt))
}

fn sightings_of(attempt: u64, scan: &Scan) -> String {
    format!("{}replicas/{}/", scans_of(attempt), scan.record.id)
}

pub(crate) async fn unscanned(coordinator: &dyn Coordinator, attempt: u64) -> Result<Vec<String>, Error> {
    let heads = coordinator.list(&heads_of(attempt)).await?;
    let scans = heads.iter().map(|entry| Scan::decode(&entry.value)).collect::<Result<Vec<_>, _>>()?;
    let present = Vec::from_iter(scans.iter().map(|scan| scan.record.id));
    Ok(Roster::absent(scans.iter().filter_map(|scan| scan.roster.as_ref()), &present))
}

impl Stock {
    /// Refuses the coordinator of another pool.
    pub async fn judge(&self, coordinator: &dyn Coordinator) -> Result<Verdict, Error> {
        let (id, snapshot) = (self.lone_node()?.0, coordinator.snapshot().await?);
        let get = |key: &str| {
            let index = snapshot.entries.binary_search_by(|entry| entry.key.as_str().cmp(key)).ok()?;
            Some(&snapshot.entries[index].value[..])
        };
        let Some(cluster) = get(CLUSTER_KEY).map(Cluster::decode).transpose()? else { return Ok(Verdict::Unsound) };
        if cluster.id != id {
            return Err(another_pool(cluster.id));
        }
        let mut verdict = Verdict::Rebuilt;
        for held @ Held { label, .. } in &self.disks {
            let record = get(&disk_key(label.disk)).map(DiskRecord::decode).transpose()?;
            if (cluster.incarnation, snapshot.revision) < (label.cluster.incarnation, label.revision)
                || (cluster.incarnation > label.cluster.incarnation && record.is_none())
            {
                return Ok(Verdict::Unsound);
            } else if cluster.incarnation > label.cluster.incarnation
                || record.is_some_and(|it| it.duty == Duty::Removed)
            {
                continue;
            }
            verdict = Verdict::Sound;
            let is_listed = |&extent: &_| {
                let record = get(&extent_key(extent)).and_then(|value| ExtentRecord::decode(value).ok());
                record.is_some_and(|record| record.disks().any(|disk| disk == label.disk))
            };
            if has_replica(&*held.config.disk, held.replicas.iter().copied().filter(|it| !is_listed(it))).await {
                return Ok(Verdict::Unsound);
            }
        }
        Ok(verdict)
    }
}

impl Fabric {
    /// Before any disk is written to, since a new extent might get the name of one that is not listed.
    pub(crate) async fn vet_replicas(&self, store: &Store, names: &[String]) -> Result<(), Error> {
        let is_listed = |id| self.extent(id).is_some_and(|extent| extent.record().disks().any(|disk| disk == store.id));
        if !has_replica(&*store.disk, replicas_among(names).filter(|&id| !is_listed(id))).await {
            return Ok(());
        }
        let (name, remedy) = (store.disk.name(), "if either is from a backup, use the newest one, or run weft recover");
        Err(Error::Refused(format!("disk {name:?} has data that the coordinator does not know; {remedy}")))
    }
}

impl Verdict {
    /// Refuses a sound coordinator.
    pub fn needs_rebuild(self) -> Result<bool, Error> {
        if self != Self::Sound {
            return Ok(self == Self::Unsound);
        }
        let remedy = "start the node with weft serve; if another node is refused, run weft recover there first";
        Err(Error::Refused(format!("the coordinator is sound: it knows all that these disks do; {remedy}")))
    }
}

impl Rebuild<'_> {
    /// Adds the disks, and finishes if they were the last.
    pub async fn add(&self, stock: &Stock) -> Result<Progress, Error> {
        let (coordinator, id, mut has_taken_part) = (self.coordinator, stock.lone_node()?.0, false);
        let mut missing = Vec::new();
        loop {
            let step = match Overhaul::read(coordinator).await? {
                None if !stock.judge(coordinator).await?.needs_rebuild()? => {
                    let scans = coordinator.list(SCAN_PREFIX).await?;
                    overhaul::replace(coordinator, None, scans.into_iter(), BTreeMap::new()).await?;
                    return Ok(Progress { is_finished: true, missing });
                }
                None if has_taken_part => {
                    let remedy = "to take them in, run weft recover again on every node, first on this one";
                    return Err(Error::Refused(format!("the recovery was finished without these disks; {remedy}")));
                }
                None => self.begin(stock).await,
                Some((Overhaul { cluster, .. }, _)) if cluster.id != id => return Err(another_pool(cluster.id)),
                Some((Overhaul { cluster, phase: Phase::Scanning(attempt) }, revision)) => {
                    has_taken_part = true;
                    let stored = self.store_scans(stock, attempt, revision).await;
                    missing = unscanned(coordinator, attempt).await?;
                    let freeze = Overhaul { cluster, phase: Phase::Scanned(attempt) }.after(Some(revision));
                    match stored {
                        Ok(()) if !missing.is_empty() && !self.is_forced => {
                            // Unless another node has finished, and taken the scans away.
                            match coordinator.commit(guarded(Some(revision))).await {
                                Ok(_) => return Ok(Progress { is_finished: false, missing }),
                                Err(error) => Err(error.into()),
                            }
                        }
                        Ok(()) => coordinator.commit(freeze).await.map(drop).map_err(Error::from),
                        failed => failed,
                    }
                }
                Some((Overhaul { cluster, phase: Phase::Scanned(attempt) }, revision)) => {
                    has_taken_part = true;
                    self.finish(cluster, attempt, revision).await
                }
                Some((migration, _)) => return Err(migration.refusal(coordinator).await?),
            };
            match step {
                Err(Error::Coordinator(weft_coordinator::Error::Conflict)) => missing.clear(),
                step => step?,
            }
        }
    }

    async fn begin(&self, stock: &Stock) -> Result<(), Error> {
        // A restored etcd gives the leases in its backup a new life.
        let deadline = self.world.monotonic() + 3 * LEASE_LIFETIME;
        while let alive @ 1.. = self.coordinator.list(ALIVE_PREFIX).await?.len() {
            if self.world.monotonic() >= deadline {
                return Err(Error::Refused(format!("{alive} of the cluster's nodes still run; stop them all first")));
            }
            self.world.sleep(TICK).await;
        }
        let stored = self.coordinator.get(CLUSTER_KEY).await?;
        // Another node may have done it all meanwhile.
        if stock.judge(self.coordinator).await? != Verdict::Unsound {
            return Ok(());
        }
        let cluster = match &stored {
            Some(entry) => Cluster::decode(&entry.value)?,
            None => stock.disks[0].label.cluster,
        };
        let begin = Overhaul { cluster, phase: Phase::Scanning(self.world.random()) }.after(None);
        let begin = begin.expect(CLUSTER_KEY, stored.map(|entry| entry.revision)).delete(CLUSTER_KEY);
        Ok(self.coordinator.commit(begin).await.map(drop)?)
    }

    async fn store_scans(&self, stock: &Stock, attempt: u64, revision: Revision) -> Result<(), Error> {
        let put = async |key: String, value| self.coordinator.commit(guarded(Some(revision)).put(key, value)).await;
        for held @ Held { config, label, roster, replicas } in &stock.disks {
            let (name, device, node) = (config.disk.name().to_owned(), config.disk.device(), self.node);
            let (state, duty) = (DiskState::Healthy, Duty::Serving);
            let record = DiskRecord { id: label.disk, node, name, class: config.class, device, state, duty };
            let scan = Scan { record, label: *label, roster: roster.clone() };
            let mut replicas = replicas.clone();
            replicas.sort();
            for (index, extents) in replicas.chunks(SIGHTINGS_PER_KEY).enumerate() {
                let sightings = stream::iter(extents).map(|&extent| held.sight(extent)).buffered(SIGHTINGS_AT_ONCE);
                let sightings = Sightings(sightings.try_collect().await?);
                put(format!("{}{index}", sightings_of(attempt, &scan)), sightings.encode()).await?;
            }
            // Last, since it says that the disk is done.
            put(format!("{}{}", heads_of(attempt), label.disk), scan.encode()).await?;
        }
        Ok(())
    }

    async fn finish(&self, before: Cluster, attempt: u64, revision: Revision) -> Result<(), Error> {
        let (entries, prefix) = (self.coordinator.snapshot().await?.entries, scans_of(attempt));
        let (stored, mut present): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| it.key.starts_with(&prefix));
        present.retain(|entry| !self.private.contains(&entry.key.as_str()));
        let under = |prefix: String| stored.iter().filter(move |entry: &&Entry| entry.key.starts_with(&prefix));
        let mut scans = Vec::new();
        for head in under(heads_of(attempt)) {
            let (scan, mut sightings) = (Scan::decode(&head.value)?, Vec::new());
            for entry in under(sightings_of(attempt, &scan)) {
                sightings.extend(Sightings::decode(&entry.value)?.0);
            }
            scans.push((scan, sightings));
        }
        let labelled = scans.iter().map(|(scan, _)| scan.label.cluster.incarnation);
        let cluster = Cluster { incarnation: labelled.fold(before.incarnation, u64::max) + 1, ..before };
        let (mut keys, shards) = reckon(&scans);
        keys.extend((self.describe)(&shards));
        overhaul::replace(self.coordinator, Some(revision), present.into_iter(), keys).await?;
        overhaul::end(self.coordinator, revision, cluster).await
    }
}
