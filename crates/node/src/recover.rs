//! Rebuilding a coordinator from the disks, and the records of shares and volumes from their shards.
//!
//! A shard may lie on many nodes, so it is first listed as a share named after it. Its first owner reads the true record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use weft_coordinator::record::{self, Record};
use weft_coordinator::{Coordinator, Transaction};
use weft_disk::IoMode;
use weft_fabric::{Access, Copies, Keys, NodeId, Options, Progress, Rebuild, ShardId};
use weft_fs::{Settings, members, top_of};
use weft_runtime::{RealWorld, World};

use crate::catalogue::{STARTED_KEY, Slot, stored_records};
use crate::disks::stopped::{PRIVATE_KEYS, Stopped};
use crate::limits::Memory;
use crate::served::Served;
use crate::storage::Storage;
use crate::store::{Contents, Kind, Stage, StoreRecord};
use crate::volume::Device;
use crate::{Catalogue, ClusterAccess, DataDirectory, DiskOption, Error, StoreName};

pub struct RecoveryOptions {
    /// In addition to those that the node remembers.
    pub disks: Vec<DiskOption>,
    pub io_mode: IoMode,
    pub memory_bytes: u64,
    pub cluster: Option<ClusterAccess>,
    /// Finishes although disks are missing.
    pub is_forced: bool,
}

pub struct Recovery {
    pub progress: Progress,
    /// Only on a single node.
    pub stores: Vec<Recovered>,
}

pub struct Recovered {
    pub kind: Kind,
    pub name: StoreName,
    /// Why it does not open.
    pub problem: Option<String>,
    /// What is wrong with its parts.
    pub faults: Vec<String>,
}

pub async fn recover(directory: DataDirectory, options: RecoveryOptions) -> Result<Recovery, Error> {
    let (data, world) = (directory.path().to_owned(), Arc::new(RealWorld::default()));
    let memory = Memory::divide(options.memory_bytes)?;
    let mut node = Stopped::open(&data, &options.disks, options.io_mode).await?;
    let lone_node = node.stock.lone_node()?;
    node.stock.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
    let rebuild = async |coordinator: &dyn Coordinator, stopped: &Stopped, node| {
        let (world, is_forced, private) = (&*world, options.is_forced, PRIVATE_KEYS);
        Rebuild { world, coordinator, node, is_forced, private, describe }.add(&stopped.stock).await
    };
    if let Some(access) = &options.cluster {
        if node.embedded.is_some() {
            let remedy = "leave out --etcd, or run weft cluster migrate";
            return Err(Error::Invalid(format!("{data:?} holds a single node's pool; {remedy}")));
        }
        let (etcd, _) = access.connect(false).await?;
        let known = node.membership.as_ref().map(|membership| membership.node).or(node.stock.last_node());
        let id = known.unwrap_or_else(|| NodeId(world.random()));
        let progress = rebuild(&*etcd, &node, id).await?;
        node.join(id)?;
        // A migration that was cut short may have left one.
        node.remove_embedded()?;
        return Ok(Recovery { progress, stores: Vec::new() });
    } else if node.membership.is_some() {
        return Err(Error::Invalid(format!("{data:?} is a node of a cluster; give --etcd and --cluster-key")));
    }

    let is_needed = match &node.embedded {
        Some(embedded) => node.stock.judge(&**embedded).await?.needs_rebuild()?,
        None => true,
    };
    let mut progress = Progress { is_finished: true, missing: Vec::new() };
    if is_needed {
        let missing = node.stock.absent();
        if !missing.is_empty() && !options.is_forced {
            return Err(Error::Invalid(format!(
                "the pool also had these disks: {}; name each with --disk, give --etcd if they are other nodes', \
                 or give --without-missing if they are lost for good",
                missing.join(", ")
            )));
        }
        let embedded = node.renew_embedded().await?;
        progress = rebuild(&embedded, &node, lone_node).await?;
    }
    drop(node);

    let (disks, mode, access) = (&options.disks, options.io_mode, Options::new(Access::ReadWrite));
    let storage = Storage::open(world.clone(), directory, disks, mode, memory, access, None).await?;
    let (fabric, engine) = (storage.pool.fabric.clone(), storage.engine.clone());
    let ids = stored_records(&fabric)?.into_iter().flat_map(|(record, _)| members(top_of(record.id)));
    let found = BTreeSet::from_iter(ids.map(ShardId).filter(|&shard| fabric.holder(shard).is_some()));
    let catalogue = Catalogue::open(world, fabric, engine, memory.retries_bytes, memory.shares_opening()).await?;
    let stores = catalogue.report(&found).await;
    catalogue.stop().await;
    Ok(Recovery { progress, stores })
}

fn describe(shards: &BTreeMap<ShardId, Copies>) -> Keys {
    // Ids are random, so only those of a top and its parts lie this close. Parts without a top become shares.
    let is_part = |id: u64| id != top_of(id) && shards.contains_key(&ShardId(top_of(id)));
    let has_parts = |id: u64| id == top_of(id) && members(id).skip(1).any(|part| shards.contains_key(&ShardId(part)));
    let records = shards.iter().filter(|(shard, _)| !is_part(shard.0)).map(|(&shard, &copies)| StoreRecord {
        name: format!("recovered-{shard}").parse().expect("that is a valid name"),
        id: shard.0,
        shard,
        stage: Stage::Recovering,
        copies,
        contents: Contents::Share(Settings { distributed: has_parts(shard.0), ..Settings::default() }),
        home: None,
    });
    records.map(|record| (record.key(), record.encode())).chain([(STARTED_KEY.into(), Vec::new())]).collect()
}

impl Catalogue {
    /// For [`Recovery::stores`], given the shards that were on the disks. Parts are opened only after their top.
    async fn report(&self, found: &BTreeSet<ShardId>) -> Vec<Recovered> {
        let is_awaited = |Slot { record, setback, .. }: &Slot| {
            record.is_part()
                && record.stage == Stage::Live
                && setback.is_none()
                && self.shares.by_id(record.id).is_none()
        };
        self.until(|| (!self.slots.lock().values().any(is_awaited)).then_some(())).await;
        let (parts, stores): (Vec<_>, Vec<_>) = self.list().into_iter().partition(|slot| slot.record.is_part());
        let fault = |Slot { record, setback, .. }: &Slot| {
            let index = record.id - top_of(record.id);
            match setback {
                Some(reason) => Some(format!("part {index} does not open: {reason}")),
                None => (!found.contains(&record.shard)).then(|| format!("part {index} is lost, with all its files")),
            }
        };
        let faults = |id| parts.iter().filter(|part| part.record.group() == Some(id)).filter_map(fault).collect();
        let recovered = |Slot { record, setback, .. }| Recovered {
            kind: record.kind(),
            faults: faults(record.id),
            name: record.name,
            problem: setback,
        };
        stores.into_iter().map(recovered).collect()
    }

    /// Replaces a recovered store's record with the one in its shard. It keeps its name if that one's is taken.
    pub(crate) async fn read_description(&self, listed: &StoreRecord, served: &Served) -> Result<(), Error> {
        let described = match served.description().await?.map(|bytes| StoreRecord::decode(&bytes)).transpose() {
            Err(record::Error::Malformed(_)) => None,
            decoded => decoded?,
        };
        let described = match (described, served) {
            (described, Served::Share(_)) => described.unwrap_or_else(|| listed.clone()),
            (Some(described), Served::Volume(volume)) => described.with_size(volume.size_bytes()),
            (None, Served::Volume(volume)) => {
                let contents = Contents::Volume(Device::new(&*self.world, volume.size_bytes()));
                StoreRecord { contents, ..listed.clone() }
            }
        };
        let described = StoreRecord { stage: Stage::Live, ..described };
        for part in described.parts().filter(|part| self.fabric.holder(part.shard).is_none()) {
            tracing::warn!("part {} of share {} is lost, and starts empty", part.id - described.id, described.name);
        }
        let replace = || {
            let is_unread = |value: &[u8]| StoreRecord::decode(value).is_ok_and(|it| it.stage == Stage::Recovering);
            let Some(entry) = self.fabric.entry(&listed.key()).filter(|entry| is_unread(&entry.value)) else {
                return Ok::<_, Error>(None);
            };
            let replace =
                self.with_new_parts(Transaction::default().expect(&entry.key, Some(entry.revision)), &described);
            Ok(Some(match self.fabric.entry(&described.key()) {
                None => {
                    replace.delete(entry.key).expect(described.key(), None).put(described.key(), described.encode())
                }
                Some(_) => {
                    replace.put(entry.key, StoreRecord { name: listed.name.clone(), ..described.clone() }.encode())
                }
            }))
        };
        self.fabric.change(replace).await?;
        self.refresh();
        Ok(())
    }
}
