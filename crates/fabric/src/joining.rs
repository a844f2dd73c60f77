//! Matching the disks that a node was given with those that the coordinator knows.
//!
//! Nothing is written until every disk has been found to belong to this coordinator.

use std::io;
use std::sync::Arc;

use weft_coordinator::record::{self, Record};
use weft_coordinator::{Coordinator, Transaction};
use weft_disk::{Disk, SECTOR_BYTES};
use weft_runtime::World;

use crate::catalogue::{CLUSTER_KEY, Cluster, DISK_PREFIX, DiskRecord, disk_key};
use crate::label::{self, DiskLabel, LABEL_NAME};
use crate::member::{Member, REPLICA_SUFFIX};
use crate::{Access, Class, DiskId, DiskState, Error};

pub struct DiskConfig {
    pub disk: Arc<dyn Disk>,
    pub class: Class,
    /// Caps all bytes in the directory. Without it, a tenth of the file system stays free.
    pub size_bytes: Option<u64>,
}

/// A member, and the files on its disk.
pub(crate) type Joined = (Arc<Member>, Vec<String>);

enum Finding {
    Labelled(DiskLabel, Vec<String>),
    Blank,
    Broken(String),
}

pub(crate) async fn join(
    world: &dyn World,
    coordinator: &dyn Coordinator,
    configs: Vec<DiskConfig>,
    access: Access,
) -> Result<(Cluster, Vec<Joined>), Error> {
    let cluster = coordinator.get(CLUSTER_KEY).await?.map(|entry| Cluster::decode(&entry.value)).transpose()?;
    let revision = coordinator.revision().await?;
    let mut found: Vec<(DiskConfig, Finding)> = Vec::new();
    for config in configs {
        let finding = examine(&*config.disk).await?;
        if let Finding::Labelled(label, _) = &finding {
            let twin = found
                .iter()
                .find(|(_, other)| matches!(other, Finding::Labelled(other, _) if other.disk == label.disk));
            vet(config.disk.name(), label, cluster, revision, twin.map(|(twin, _)| twin.disk.name()))?;
        }
        found.push((config, finding));
    }
    let cluster = match cluster {
        Some(cluster) => cluster,
        None if access == Access::ReadOnly => return Err(Error::Refused("no node has stored anything here".into())),
        None => {
            let cluster = Cluster { id: world.random(), incarnation: 1 };
            coordinator
                .commit(Transaction::default().expect(CLUSTER_KEY, None).put(CLUSTER_KEY, cluster.encode()))
                .await?;
            cluster
        }
    };

    let entries = coordinator.list(DISK_PREFIX).await?;
    let mut unseen = entries.iter().map(|entry| DiskRecord::decode(&entry.value)).collect::<Result<Vec<_>, _>>()?;
    let mut take = |wanted: &dyn Fn(&DiskRecord) -> bool| Some(unseen.remove(unseen.iter().position(wanted)?));
    // Labels go first, since a disk that has moved leaves its old name to another.
    found.sort_by_key(|(_, finding)| !matches!(finding, Finding::Labelled(..)));
    let mut joined = Vec::new();
    for (DiskConfig { disk, class, size_bytes }, finding) in found {
        let known = match &finding {
            Finding::Labelled(label, _) => take(&|record| record.id == label.disk),
            _ => take(&|record| record.name == disk.name()),
        };
        let id = match &finding {
            Finding::Labelled(label, _) => label.disk,
            _ => known.as_ref().map_or_else(|| DiskId(world.random()), |record| record.id),
        };
        let names = match finding {
            Finding::Labelled(_, names) => Ok(names),
            Finding::Broken(reason) => Err(DiskState::Failed(reason)),
            // Wiped, or a mount point with nothing mounted on it.
            Finding::Blank if known.is_some() => Err(DiskState::Missing),
            Finding::Blank if access == Access::ReadOnly => continue,
            Finding::Blank => match (DiskLabel { cluster, disk: id, revision }).create(&*disk).await {
                Ok(()) => Ok(Vec::new()),
                Err(error) => Err(DiskState::Failed(format!("cannot write its label: {error}"))),
            },
        };
        let record = DiskRecord { id, name: disk.name().to_owned(), class };
        if access == Access::ReadWrite && names.is_ok() && known.as_ref() != Some(&record) {
            coordinator.commit(Transaction::default().put(disk_key(id), record.encode())).await?;
        }
        let usable = names.as_ref().map(|_| disk).map_err(Clone::clone);
        joined.push((Arc::new(Member::new(record, usable, size_bytes)), names.unwrap_or_default()));
    }
    joined.extend(unseen.into_iter().map(|record| (Arc::new(Member::absent(record)), Vec::new())));
    Ok((cluster, joined))
}

async fn examine(disk: &dyn Disk) -> Result<Finding, Error> {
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

fn vet(
    name: &str,
    label: &DiskLabel,
    cluster: Option<Cluster>,
    revision: u64,
    twin: Option<&str>,
) -> Result<(), Error> {
    let fault = match (cluster, twin) {
        (None, _) => "holds a pool's data, but the coordinator is empty; start with that pool's data directory".into(),
        (Some(cluster), _) if cluster.id != label.cluster.id => {
            format!("belongs to another pool ({:016x}); leave it out, or empty it to use it here", label.cluster.id)
        }
        (Some(cluster), _) if (cluster.incarnation, revision) < (label.cluster.incarnation, label.revision) => format!(
            "has seen revision {} of the coordinator, which is now at {revision}; start with the newest data directory, not a backup",
            label.revision
        ),
        (_, Some(twin)) => format!("is a copy of disk {twin:?}; leave one of them out"),
        _ => return Ok(()),
    };
    Err(Error::Refused(format!("disk {name:?} {fault}")))
}
