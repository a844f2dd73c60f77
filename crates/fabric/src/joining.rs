//! Matching a node and its disks with those that the coordinator knows.
//!
//! Nothing is written until every disk has been found to belong to this coordinator.

use std::io;
use std::sync::Arc;

use weft_coordinator::record::{self, Record};
use weft_coordinator::{Coordinator, Revision, Transaction};
use weft_disk::{Disk, SECTOR_BYTES};
use weft_runtime::World;

use crate::catalogue::*;
use crate::label::{self, DiskLabel, LABEL_NAME};
use crate::limits::{LEASE_LIFETIME, TICK};
use crate::overhaul::{self, Overhaul};
use crate::store::{REPLICA_SUFFIX, Store};
use crate::{Access, Class, DiskId, DiskState, DiskStatus, Error, Fabric, NodeId, Options};

/// One transaction drains all disks of a node.
const DISKS_MAX: usize = 100;

pub(crate) const REMOVED: &str =
    "this node was removed from the cluster; to have it join again, empty its data directory and its disks";

pub struct DiskConfig {
    pub disk: Arc<dyn Disk>,
    pub class: Class,
    /// Caps all bytes in the directory. Without it, a tenth of the file system stays free.
    pub size_bytes: Option<u64>,
}

pub(crate) struct Joined {
    pub cluster: Cluster,
    pub node: NodeId,
    pub arrivals: Vec<Arrival>,
}

/// A disk that the node was given.
pub(crate) struct Arrival {
    record: DiskRecord,
    /// With the names of its files, if it can be used.
    pub store: Option<(Store, Vec<String>)>,
}

pub(crate) enum Finding {
    Labelled(DiskLabel, Vec<String>),
    Blank,
    Broken(String),
}

/// What the coordinator says before the node joins.
struct Registry<'a> {
    world: &'a dyn World,
    coordinator: &'a dyn Coordinator,
    cluster: Option<Cluster>,
    revision: Revision,
    disks: Vec<(DiskRecord, Revision)>,
    alive: Vec<String>,
}

pub(crate) async fn join(
    world: &dyn World,
    coordinator: &dyn Coordinator,
    configs: Vec<DiskConfig>,
    options: &Options,
) -> Result<Joined, Error> {
    let mut found = Vec::new();
    for config in configs {
        found.push((examine(&*config.disk).await?, config));
    }
    let mut registry = Registry::read(world, coordinator).await?;
    registry.vet(&found)?;
    let cluster = registry.found_cluster(options.access).await?;
    // A node that is alone has its cluster's id, and keeps it when others join.
    let node = options.peering.as_ref().map_or(NodeId(cluster.id), |peering| peering.node);
    let is_writable = options.access == Access::ReadWrite;
    let is_draining = is_writable && registry.enlist(node, options).await?;

    // Labels go first, since a disk that has moved leaves its old name to another.
    found.sort_by_key(|(finding, _)| !matches!(finding, Finding::Labelled(..)));
    let mut arrivals = Vec::new();
    for (finding, config) in found {
        arrivals.extend(registry.admit(node, finding, config, options.access, is_draining).await?);
    }
    for (record, revision) in registry.disks.iter().filter(|(it, _)| is_writable && it.node == node) {
        if record.state != DiskState::Missing && record.duty != Duty::Removed {
            registry.store(&DiskRecord { state: DiskState::Missing, ..record.clone() }, Some(*revision)).await?;
        }
    }
    Ok(Joined { cluster, node, arrivals })
}

impl<'a> Registry<'a> {
    async fn read(world: &'a dyn World, coordinator: &'a dyn Coordinator) -> Result<Self, Error> {
        let cluster = coordinator.get(CLUSTER_KEY).await?.map(|entry| Cluster::decode(&entry.value)).transpose()?;
        if let Some((overhaul, _)) = Overhaul::read(coordinator).await? {
            return Err(overhaul.refusal(coordinator).await?);
        }
        let mut disks = Vec::new();
        for entry in coordinator.list(DISK_PREFIX).await? {
            disks.push((DiskRecord::decode(&entry.value)?, entry.revision));
        }
        let alive = coordinator.list(ALIVE_PREFIX).await?.into_iter().map(|entry| entry.key).collect();
        Ok(Self { world, coordinator, cluster, revision: coordinator.revision().await?, disks, alive })
    }

    fn vet(&self, found: &[(Finding, DiskConfig)]) -> Result<(), Error> {
        if found.len() > DISKS_MAX {
            return Err(Error::Refused(format!("a node has at most {DISKS_MAX} disks")));
        }
        let labelled = found.iter().filter_map(|(finding, config)| match finding {
            Finding::Labelled(label, _) => Some((label, config.disk.name())),
            _ => None,
        });
        for (index, (label, name)) in labelled.clone().enumerate() {
            let twin = labelled.clone().take(index).find(|(other, _)| other.disk == label.disk);
            let is_listed = self.disks.iter().any(|(record, _)| record.id == label.disk);
            let fault = match (self.cluster, twin) {
                (None, _) => "holds a pool's data, but the coordinator is empty; \
                              start with that pool's data directory or etcd, or if that is lost, run weft recover"
                    .into(),
                (Some(cluster), _) if cluster.id != label.cluster.id => {
                    format!(
                        "belongs to another pool ({:016x}); leave it out, or empty it to use it here",
                        label.cluster.id
                    )
                }
                (Some(it), _) if (it.incarnation, self.revision) < (label.cluster.incarnation, label.revision) => {
                    "has seen a later state of the coordinator; use the newest one, not a backup, or run weft recover"
                        .into()
                }
                (Some(cluster), _) if cluster.incarnation > label.cluster.incarnation && !is_listed => {
                    "was not there when the coordinator was rebuilt; leave it out, empty it, or run weft recover".into()
                }
                (_, Some((_, twin))) => format!("is a copy of disk {twin:?}; leave one of them out"),
                _ => continue,
            };
            return Err(Error::Refused(format!("disk {name:?} {fault}")));
        }
        Ok(())
    }

    async fn found_cluster(&mut self, access: Access) -> Result<Cluster, Error> {
        loop {
            if let Some(cluster) = self.cluster {
                return Ok(cluster);
            } else if access == Access::ReadOnly {
                return Err(Error::Refused("no node has stored anything here".into()));
            }
            let cluster = Cluster { id: self.world.random(), incarnation: 1 };
            let first = overhaul::guarded(None).expect(CLUSTER_KEY, None).put(CLUSTER_KEY, cluster.encode());
            match self.coordinator.commit(first).await {
                Ok(_) | Err(weft_coordinator::Error::Conflict) => {
                    *self = Self::read(self.world, self.coordinator).await?
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Says whether the node is being drained.
    async fn enlist(&self, id: NodeId, options: &Options) -> Result<bool, Error> {
        let (key, address) = (node_key(id), options.peering.as_ref().map(|peering| peering.address));
        let deadline = self.world.monotonic() + 2 * LEASE_LIFETIME;
        loop {
            let entry = self.coordinator.get(&key).await?;
            let before = entry.as_ref().map(|entry| NodeRecord::decode(&entry.value)).transpose()?;
            if before.is_none() && self.disks.iter().any(|(disk, _)| disk.node == id && disk.duty == Duty::Removed) {
                return Err(Error::Refused(REMOVED.into()));
            }
            let is_draining = before.as_ref().is_some_and(|before| before.is_draining);
            let record =
                NodeRecord { id, name: options.name.clone(), rack: options.rack.clone(), address, is_draining };
            if before.as_ref() == Some(&record) {
                return Ok(is_draining);
            }
            let elsewhere = before.and_then(|before| before.address).filter(|&before| Some(before) != address);
            let mut put = Transaction::default().expect(&key, entry.map(|it| it.revision)).put(&key, record.encode());
            put.expectations.extend(elsewhere.map(|_| (alive_key(id), None)));
            match (self.coordinator.commit(put).await, elsewhere) {
                (Err(weft_coordinator::Error::Conflict), _) if self.world.monotonic() < deadline => {
                    self.world.sleep(TICK).await;
                }
                (Err(weft_coordinator::Error::Conflict), Some(other)) => {
                    let remedy = "stop that one, or give a new --data";
                    return Err(Error::Refused(format!(
                        "a node with this data directory's identity runs at {other}; {remedy}"
                    )));
                }
                (committed, _) => return Ok(committed.map(|_| is_draining)?),
            }
        }
    }

    /// Takes the disk's record out of `self.disks`.
    async fn admit(
        &mut self,
        node: NodeId,
        finding: Finding,
        DiskConfig { disk, class, size_bytes }: DiskConfig,
        access: Access,
        is_draining: bool,
    ) -> Result<Option<Arrival>, Error> {
        let is_this = |(record, _): &(DiskRecord, _)| match &finding {
            Finding::Labelled(label, _) => record.id == label.disk,
            _ => record.node == node && record.name == disk.name() && record.duty != Duty::Removed,
        };
        let (known, revision) = self.disks.iter().position(is_this).map(|index| self.disks.remove(index)).unzip();
        let mut id = match &finding {
            Finding::Labelled(label, _) => label.disk,
            _ => known.as_ref().map_or_else(|| DiskId(self.world.random()), |record| record.id),
        };
        let mut duty = known.as_ref().map_or(if is_draining { Duty::Draining } else { Duty::Serving }, |it| it.duty);
        let is_in_use = |it: &DiskRecord| {
            it.node != node && it.state == DiskState::Healthy && self.alive.contains(&alive_key(it.node))
        };
        let names = match finding {
            _ if duty == Duty::Removed => {
                (id, duty) = (DiskId(self.world.random()), Duty::Serving);
                Err(DiskState::Failed("it was removed from the pool; empty it to use it again".into()))
            }
            _ if known.as_ref().is_some_and(is_in_use) => {
                return Err(Error::Refused(format!("disk {:?} is a copy of one that another node uses", disk.name())));
            }
            Finding::Labelled(_, names) => Ok(names),
            Finding::Broken(reason) => Err(DiskState::Failed(reason)),
            // Wiped, or a mount point with nothing mounted on it.
            Finding::Blank if known.is_some() => Err(DiskState::Missing),
            Finding::Blank if access == Access::ReadOnly => return Ok(None),
            Finding::Blank => {
                let cluster = self.cluster.expect("the cluster exists before a disk joins");
                let labelled = DiskLabel { cluster, disk: id, revision: self.revision, epoch: 0 }.create(&*disk).await;
                labelled
                    .map(|()| Vec::new())
                    .map_err(|error| DiskState::Failed(format!("cannot write its label: {error}")))
            }
        };
        let state = names.as_ref().map_or_else(Clone::clone, |_| DiskState::Healthy);
        let record = DiskRecord { id, node, name: disk.name().to_owned(), class, device: disk.device(), state, duty };
        let is_listed = names.is_ok() || known.as_ref().is_some_and(|known| known.id == id);
        if access == Access::ReadWrite && is_listed && known.as_ref() != Some(&record) {
            self.store(&record, revision).await?;
        }
        Ok(Some(Arrival { record, store: names.ok().map(|names| (Store::new(id, disk, size_bytes), names)) }))
    }

    async fn store(&self, record: &DiskRecord, revision: Option<Revision>) -> Result<(), Error> {
        let key = disk_key(record.id);
        self.coordinator.commit(Transaction::default().expect(&key, revision).put(key, record.encode())).await?;
        Ok(())
    }
}

impl Fabric {
    /// Takes a disk into use while the node runs. A blank one is new, whatever had its name before.
    pub async fn add_disk(&self, config: DiskConfig) -> Result<DiskId, Error> {
        let (shared, name) = (&self.shared, config.disk.name().to_owned());
        let refuse = |fault: &str| Err(Error::Refused(format!("disk {name:?} {fault}")));
        let found = [(examine(&*config.disk).await?, config)];
        let mut registry = Registry::read(&*shared.world, &*shared.coordinator).await?;
        registry.vet(&found)?;
        let ([(finding, config)], stores) = (found, shared.pool.stores());
        let is_namesake =
            |(it, _): &&(DiskRecord, _)| it.node == shared.node && it.name == name && it.duty != Duty::Removed;
        let namesakes = Vec::from_iter(registry.disks.iter().filter(is_namesake).map(|(it, _)| it.id));
        match &finding {
            _ if stores.len() >= DISKS_MAX => {
                return refuse(&format!("is more than the {DISKS_MAX} that a node can have"));
            }
            Finding::Labelled(label, _) if stores.iter().any(|it| it.id == label.disk && !it.is_healthy()) => {
                return refuse("has failed; empty it to use it as a new disk, or restart the node to try it as it is");
            }
            Finding::Labelled(label, _) if stores.iter().any(|it| it.id == label.disk) => {
                return refuse("is in use already");
            }
            Finding::Broken(reason) => return refuse(&format!("cannot be used: {reason}")),
            Finding::Blank => registry.disks.clear(),
            Finding::Labelled(..) => {}
        }
        let is_draining = shared.mirror.get::<NodeRecord>(&node_key(shared.node)).is_some_and(|(it, _)| it.is_draining);
        let arrival = registry.admit(shared.node, finding, config, Access::ReadWrite, is_draining).await?;
        let arrival = arrival.expect("only a check leaves a disk out");
        if let DiskState::Failed(reason) = &arrival.record.state {
            return refuse(&format!("cannot be used: {reason}"));
        }
        let id = arrival.record.id;
        shared.catch_up().await?;
        self.strays.lock().retain(|stray| stray.name != name);
        self.attach(vec![arrival]).await;
        for other in namesakes.into_iter().filter(|&other| other != id) {
            self.supersede(other).await;
        }
        Ok(id)
    }

    /// Makes a disk missing, now that another has its path. If the coordinator does not hear, the next start tells it.
    async fn supersede(&self, disk: DiskId) {
        let (shared, key) = (&self.shared, disk_key(disk));
        shared.pool.change(|facts| {
            let facts = facts.disks.entry(disk).or_default();
            (facts.store, facts.is_given) = (None, false);
        });
        let mark = || {
            let known = shared.mirror.get::<DiskRecord>(&key).filter(|(it, _)| it.state != DiskState::Missing);
            Ok::<_, Error>(known.map(|(record, revision)| {
                let value = DiskRecord { state: DiskState::Missing, ..record }.encode();
                Transaction::default().expect(&key, Some(revision)).put(&key, value)
            }))
        };
        let _ = shared.change(mark).await;
    }

    pub(crate) async fn attach(&self, arrivals: Vec<Arrival>) {
        let shared = &self.shared;
        for Arrival { record, store } in arrivals {
            let store = store.map(|(store, names)| {
                store.take_stock(names, shared.world.monotonic(), |id| Some(self.extent(id)?.status().file_bytes));
                Arc::new(store)
            });
            if let Some(store) = store.as_ref().filter(|_| shared.may_write())
                && let Err(error) = store.note_coordinator(shared).await
            {
                store.blame(&error);
            }
            let revision = shared.mirror.revision_of(&disk_key(record.id));
            match revision {
                None => self.strays.lock().push(DiskStatus::of(&record)),
                Some(revision) => shared.pool.change(|facts| {
                    let disk = facts.disks.entry(record.id).or_default();
                    (disk.store, disk.is_given) = (store, true);
                    if !shared.may_write() {
                        disk.record = Some((Arc::new(record), revision));
                    }
                }),
            }
        }
        self.measure_all().await;
    }
}

pub(crate) async fn examine(disk: &dyn Disk) -> Result<Finding, Error> {
    let read = async {
        let names = disk.list().await?;
        let is_labelled = names.iter().any(|name| name == LABEL_NAME);
        let sector = if is_labelled { Some(disk.open(LABEL_NAME).await?.read(0, SECTOR_BYTES).await?) } else { None };
        io::Result::Ok((sector, names))
    };
    Ok(match read.await {
        Err(error) => Finding::Broken(error.to_string()),
        Ok((None, names)) if names.iter().any(|name| name.ends_with(REPLICA_SUFFIX)) => {
            Finding::Broken("it holds extents, but its label file is gone".into())
        }
        Ok((None, _)) => Finding::Blank,
        Ok((Some(sector), names)) => match label::decode(&sector) {
            Ok(label) => Finding::Labelled(label, names),
            Err(record::Error::Malformed(_)) => Finding::Broken("its label is damaged".into()),
            Err(newer) => return Err(Error::Refused(format!("disk {:?}: {newer}", disk.name()))),
        },
    })
}
