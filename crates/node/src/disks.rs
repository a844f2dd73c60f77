//! Which directories are the node's disks.
//!
//! The node remembers them, so `--disk` only ever adds a disk or changes its options. A remembered directory is never
//! made again: if it is gone, its file system may just not be mounted. It is forgotten once no data needs it.

use std::collections::BTreeMap;
pub mod stopped;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Embedded, Transaction};
use weft_disk::{Directory, Disk, IoMode};
use weft_fabric::{Access, Class, DiskConfig, DiskId, DiskState, DiskStatus, Fabric, Options};
use weft_runtime::World;

use crate::directory::{make_private, outwait_predecessor};
use crate::disk_option::resolve;
use crate::membership::Membership;
use crate::{DiskOption, Error};

pub const KEY: &str = "given-disks";

/// A path inside the data directory is relative to it, so that a moved or copied node never uses the original's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Remembered(pub Vec<(DiskId, DiskOption)>);

impl Record for Remembered {
    const NAME: &'static str = "list of disks";
    const VERSION: u8 = 1;
}

impl Remembered {
    async fn load(coordinator: &Embedded) -> Result<Self, Error> {
        let stored = coordinator.get(KEY).await?.map(|entry| Self::decode(&entry.value)).transpose()?;
        stored.unwrap_or_default().without_removed(coordinator).await
    }

    /// A disk may be removed while its node is down, and its empty directory must not then pass for a new disk.
    async fn without_removed(mut self, coordinator: &dyn Coordinator) -> Result<Self, Error> {
        let removed = weft_fabric::removed_disks(coordinator).await?;
        self.0.retain(|(id, _)| !removed.contains(id));
        Ok(self)
    }
}

struct Candidate {
    option: DiskOption,
    /// On this command line.
    is_given: bool,
    opened: io::Result<Arc<Directory>>,
}

pub struct Pool {
    /// `None` in a cluster.
    pub embedded: Option<Arc<Embedded>>,
    pub fabric: Arc<Fabric>,
    /// By disk: how it does I/O, or why its directory did not open.
    pub access: Mutex<BTreeMap<DiskId, Result<IoMode, String>>>,
    /// Each is locked for as long as the fabric keeps it.
    pub directories: Mutex<BTreeMap<PathBuf, Weak<Directory>>>,
    /// Held throughout a change.
    pub remembered: tokio::sync::Mutex<Remembered>,
    pub data: PathBuf,
    pub mode: IoMode,
    given: Vec<DiskOption>,
}

impl Pool {
    /// Without a missing one that nobody asks for and no data needs.
    pub fn all_disks(&self) -> Vec<DiskStatus> {
        let mut disks = self.fabric.disks();
        disks.retain(|disk| disk.state != DiskState::Missing || disk.is_needed || self.is_given(disk));
        disks
    }

    /// On this node's command line.
    pub fn is_given(&self, disk: &DiskStatus) -> bool {
        disk.node == self.fabric.node() && self.given.iter().any(|option| option.path == Path::new(&disk.name))
    }

    /// This node's.
    pub fn disks(&self) -> Vec<DiskStatus> {
        self.all_disks().into_iter().filter(|disk| disk.node == self.fabric.node()).collect()
    }

    /// Completes a sentence that starts with the disk's name.
    pub fn fault(&self, disk: &DiskStatus) -> Option<String> {
        Some(match (&disk.state, self.access.lock().get(&disk.id)) {
            (DiskState::Healthy, _) => return None,
            (DiskState::Failed(reason), _) => format!("has failed ({reason})"),
            (DiskState::Missing, Some(Err(reason))) => format!("is missing ({reason})"),
            (DiskState::Missing, Some(Ok(_))) => "is missing (its directory is empty: wiped, or not mounted)".into(),
            (DiskState::Missing, None) => "is missing".into(),
        })
    }
}

pub async fn open_pool(
    world: &Arc<dyn World>,
    data: &Path,
    given: &[DiskOption],
    mode: IoMode,
    options: Options,
    etcd: Option<Arc<dyn Coordinator>>,
) -> Result<Pool, Error> {
    let (search, membership) = (Search::new(data, given, mode, options.access)?, Membership::load(data)?);
    match (etcd, membership) {
        (Some(etcd), membership) => open_in_cluster(world, search, options, etcd, membership).await,
        (None, None) => open_alone(world, search, options).await,
        (None, Some(_)) => {
            Err(Error::Invalid(format!("{data:?} is a node of a cluster; give --etcd and --cluster-key")))
        }
    }
}

async fn open_in_cluster(
    world: &Arc<dyn World>,
    mut search: Search<'_>,
    options: Options,
    etcd: Arc<dyn Coordinator>,
    membership: Option<Membership>,
) -> Result<Pool, Error> {
    let (data, node) = (search.data, options.peering.as_ref().expect("a node in a cluster has peers").node);
    let (is_new, remembered) = (membership.is_none(), membership.map(|it| it.disks).unwrap_or_default());
    search.open_remembered(&remembered.clone().without_removed(&*etcd).await?)?;
    search.open_given(is_new)?;
    let fabric = Fabric::open(world.clone(), etcd, search.configs(), options).await?;
    let (pool, now) = search.to_pool(fabric, None, &remembered);
    if is_new || now != remembered {
        Membership { node, disks: now }.store(data)?;
    }
    Ok(pool)
}

async fn open_alone(world: &Arc<dyn World>, mut search: Search<'_>, options: Options) -> Result<Pool, Error> {
    let (data, mut coordinator) = (search.data, search.open_all().await?);
    let open = |coordinator: &Arc<Embedded>, search: &Search| {
        Fabric::open(world.clone(), coordinator.clone(), search.configs(), options.clone())
    };
    let fabric = match open(&coordinator, &search).await {
        Err(weft_fabric::Error::Refused(reason)) if coordinator.revision().await? == 0 => {
            let remedy =
                "if only that is lost, give --disk for each disk that is left: one on another device has a copy";
            return Err(Error::Invalid(format!("{reason}. The data directory was {data:?}; {remedy}")));
        }
        // A disk was copied to a given place, or another pool has taken over a remembered one.
        Err(weft_fabric::Error::Refused(_)) if (1..search.candidates.len()).contains(&search.given.len()) => {
            drop(coordinator);
            search.candidates.retain(|candidate| candidate.is_given);
            coordinator = search.find_coordinator()?;
            open(&coordinator, &search).await?
        }
        opened => opened?,
    };
    let remembered = Remembered::load(&coordinator).await?;
    let (pool, now) = search.to_pool(fabric, Some(coordinator.clone()), &remembered);
    let disks = pool.disks();
    if pool.fabric.places() == 0 {
        let mut faults: Vec<_> =
            disks.iter().filter_map(|disk| Some(format!("{:?} {}", disk.name, pool.fault(disk)?))).collect();
        if faults.is_empty() {
            faults.extend(search.candidates.iter().map(|candidate| format!("{:?} is missing", candidate.option.path)));
        }
        let faults = faults.join(", ");
        return Err(Error::Failed(format!(
            "no disk is usable: {faults}; mount them, or say with --disk where they are"
        )));
    }
    pool.spread_coordinator().await?;
    if options.access == Access::ReadWrite && now != remembered {
        coordinator.commit(Transaction::default().put(KEY, now.encode())).await?;
    }
    Ok(pool)
}

/// Finds the disks and the coordinator, each of which says where the other is.
struct Search<'a> {
    data: &'a Path,
    given: Vec<DiskOption>,
    mode: IoMode,
    access: Access,
    candidates: Vec<Candidate>,
}

impl<'a> Search<'a> {
    fn new(data: &'a Path, options: &[DiskOption], mode: IoMode, access: Access) -> Result<Self, Error> {
        let mut given: Vec<DiskOption> = Vec::new();
        for option in options {
            let path = resolve(&option.path)?;
            if given.iter().any(|other| other.path == path) {
                return Err(Error::Invalid(format!("the disk {path:?} is given twice; give each --disk once")));
            }
            given.push(DiskOption { path, ..*option });
        }
        Ok(Self { data, given, mode, access, candidates: Vec::new() })
    }

    async fn open_all(&mut self) -> Result<Arc<Embedded>, Error> {
        for option in self.given.clone().iter().filter(|option| option.has_coordinator()) {
            self.open(option, false)?;
        }
        let coordinator = self.find_coordinator()?;
        // A disk may hold a newer file, which remembers other disks.
        let known = loop {
            let count = self.candidates.len();
            let known = self.open_remembered(&Remembered::load(&coordinator).await?)?;
            if self.candidates.len() == count {
                break known;
            }
            coordinator.search(self.locked()).await?;
        };
        self.candidates.retain(|candidate| candidate.is_given || known.contains(&candidate.option.path));
        self.open_given(true)?;
        Ok(coordinator)
    }

    fn open_remembered(&mut self, remembered: &Remembered) -> Result<Vec<PathBuf>, Error> {
        let open = |(_, option): &(DiskId, DiskOption)| {
            let option = DiskOption { path: resolve(&self.data.join(&option.path))?, ..*option };
            self.open(&option, false).map(|()| option.path)
        };
        remembered.0.iter().map(open).collect()
    }

    /// With `needs_one` and no other disk, the data directory is the disk.
    fn open_given(&mut self, needs_one: bool) -> Result<(), Error> {
        for option in self.given.clone() {
            self.open(&option, true)?;
        }
        if needs_one && self.candidates.is_empty() {
            self.open(&DiskOption { path: resolve(self.data)?, class: Class::Fast, size_bytes: None }, true)?;
        }
        Ok(())
    }

    fn configs(&self) -> Vec<DiskConfig> {
        let configs = self.candidates.iter().filter_map(|Candidate { option, opened, .. }| {
            let disk: Arc<dyn Disk> = opened.as_ref().ok()?.clone();
            Some(DiskConfig { disk, class: option.class, size_bytes: option.size_bytes })
        });
        configs.collect()
    }

    /// Also gives what to remember from now on.
    fn to_pool(&self, fabric: Arc<Fabric>, embedded: Option<Arc<Embedded>>, before: &Remembered) -> (Pool, Remembered) {
        let opened = self.candidates.iter().filter_map(|it| Some((it.option.path.clone(), it.opened.as_ref().ok()?)));
        let directories = Mutex::new(opened.map(|(path, directory)| (path, Arc::downgrade(directory))).collect());
        let (data, mode, given) = (self.data.to_owned(), self.mode, self.given.clone());
        let (access, remembered, mut now) = <(_, _, Remembered)>::default();
        let mut pool = Pool { embedded, fabric, access, directories, remembered, data, mode, given };
        for disk in pool.disks() {
            let candidate = self.candidates.iter().find(|candidate| candidate.option.path == Path::new(&disk.name));
            let opened =
                candidate.map(|found| found.opened.as_ref().map(|disk| disk.mode()).map_err(io::Error::to_string));
            let option = match (&disk.state, candidate) {
                (DiskState::Healthy, Some(Candidate { option, .. })) => Some(option.within(self.data)),
                _ => before.0.iter().find(|(id, _)| *id == disk.id).map(|(_, option)| option.clone()),
            };
            now.0.extend(option.map(|option| (disk.id, option)));
            pool.access.get_mut().extend(opened.map(|opened| (disk.id, opened)));
        }
        *pool.remembered.get_mut() = now.clone();
        (pool, now)
    }

    fn find_coordinator(&self) -> Result<Arc<Embedded>, Error> {
        Ok(Arc::new(Embedded::find(self.data, self.locked(), self.access == Access::ReadOnly)?))
    }

    fn locked(&self) -> Vec<PathBuf> {
        self.candidates.iter().filter(|found| found.opened.is_ok()).map(|found| found.option.path.clone()).collect()
    }

    /// Does nothing the second time. Options on the command line replace those that are remembered.
    fn open(&mut self, option: &DiskOption, is_new: bool) -> Result<(), Error> {
        let path = &option.path;
        if self.candidates.iter().any(|candidate| candidate.option.path == *path) {
            return Ok(());
        }
        let given = self.given.iter().find(|given| given.path == *path);
        let (option, is_given) = (given.unwrap_or(option).clone(), given.is_some());
        let may_create = is_new && self.access == Access::ReadWrite;
        let present = if may_create { Ok(()) } else { path.metadata().map(drop) };
        let opened = present.and_then(|()| {
            if may_create && path.exists() {
                make_private(path)?;
            }
            outwait_predecessor(|| Directory::open(path, self.mode))
        });
        match &opened {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && (is_given || self.given.is_empty()) => {
                let remedy = "stop that one, or give another --disk";
                return Err(Error::Taken(format!("the disk {path:?} is in use by another weft process; {remedy}")));
            }
            Err(error) if is_new => {
                let remedy = "give --disk a directory that you may write to, or a new name inside one";
                return Err(Error::Invalid(format!("cannot use the disk {path:?}: {error}; {remedy}")));
            }
            _ => self.candidates.push(Candidate { option, is_given, opened: opened.map(Arc::new) }),
        }
        Ok(())
    }
}
