//! Which directories are the node's disks.
//!
//! The node remembers them, so `--disk` only ever adds a disk or changes its options. A remembered directory is never
//! made again: if it is gone, its file system may just not be mounted.

use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Transaction};
use weft_disk::{Directory, Disk, IoMode};
use weft_fabric::{Access, Class, DiskConfig, DiskId, DiskState, Fabric};
use weft_runtime::World;

use crate::directory::{make_private, outwait_predecessor};
use crate::limits::DISK_MIN;
use crate::{Error, parse_size};

const KEY: &str = "node/disks";

/// `DIR[,class=fast|capacity][,size=SIZE]`
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskOption {
    path: PathBuf,
    class: Class,
    size_bytes: Option<u64>,
}

impl FromStr for DiskOption {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |fault: String| Error::Invalid(format!("{fault}; write DIR[,class=fast|capacity][,size=SIZE]"));
        let mut parts = text.split(',');
        let path = parts.next().filter(|path| !path.is_empty()).ok_or_else(|| invalid("no directory".into()))?;
        let (mut class, mut size_bytes) = (None, None);
        for part in parts {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            let is_repeated = match (key.trim().to_lowercase().as_str(), value.trim().to_lowercase().as_str()) {
                ("class", "fast") => class.replace(Class::Fast).is_some(),
                ("class", "capacity") => class.replace(Class::Capacity).is_some(),
                ("class", _) => return Err(invalid(format!("{value:?} is not a class"))),
                ("size", _) => size_bytes.replace(parse_size(value)?).is_some(),
                _ => return Err(invalid(format!("{part:?} is not an option of a disk"))),
            };
            if is_repeated {
                return Err(invalid(format!("{} is given twice", key.trim())));
            }
        }
        if let Some(size) = size_bytes.map(ByteSize).filter(|&size| size < DISK_MIN) {
            return Err(Error::Invalid(format!("{size} is too small; give at least {}", DISK_MIN.display().si())));
        }
        Ok(Self { path: path.into(), class: class.unwrap_or(Class::Fast), size_bytes })
    }
}

/// A path inside the data directory is relative to it, so that a moved or copied node never uses the original's.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Remembered(Vec<(DiskId, DiskOption)>);

impl Record for Remembered {
    const NAME: &'static str = "list of disks";
    const VERSION: u8 = 1;
}

struct Candidate {
    option: DiskOption,
    /// On this command line.
    is_given: bool,
    opened: io::Result<Arc<Directory>>,
}

pub struct Pool {
    pub fabric: Arc<Fabric>,
    /// By disk: how it does I/O, or why its directory did not open.
    pub access: Vec<(DiskId, Result<IoMode, String>)>,
}

pub async fn open_pool(
    world: &Arc<dyn World>,
    coordinator: Arc<dyn Coordinator>,
    data: &Path,
    given: &[DiskOption],
    mode: IoMode,
    access: Access,
) -> Result<Pool, Error> {
    let stored = coordinator.get(KEY).await?;
    let remembered = stored.map(|entry| Remembered::decode(&entry.value)).transpose()?.unwrap_or_default();
    let mut candidates = open_directories(data, given, &remembered, mode, access)?;
    let open = |candidates: &[Candidate]| {
        let configs = candidates.iter().filter_map(|Candidate { option, opened, .. }| {
            let disk: Arc<dyn Disk> = opened.as_ref().ok()?.clone();
            Some(DiskConfig { disk, class: option.class, size_bytes: option.size_bytes })
        });
        Fabric::open(world.clone(), coordinator.clone(), configs.collect(), access)
    };
    let fabric = match open(&candidates).await {
        // A disk was copied to a given place, or another pool has taken over a remembered one.
        Err(weft_fabric::Error::Refused(_)) if !given.is_empty() && candidates.len() > given.len() => {
            candidates.retain(|candidate| candidate.is_given);
            open(&candidates).await?
        }
        opened => opened?,
    };

    let (mut now, mut accesses, mut faults) = (Remembered::default(), Vec::new(), Vec::new());
    for disk in fabric.disks() {
        let before = remembered.0.iter().find(|(id, _)| *id == disk.id).map(|(_, option)| option.clone());
        let candidate = candidates.iter().find(|candidate| candidate.option.path == Path::new(&disk.name));
        let opened = candidate.map(|found| found.opened.as_ref().map(|disk| disk.mode()).map_err(io::Error::to_string));
        let option = match (&disk.state, candidate) {
            (DiskState::Healthy, Some(Candidate { option, .. })) => {
                let path = option.path.strip_prefix(data).unwrap_or(&option.path).to_owned();
                Some(DiskOption { path, ..*option })
            }
            _ => before,
        };
        faults.extend(fault(&disk.state, opened.as_ref()).map(|fault| format!("{:?} {fault}", disk.name)));
        now.0.extend(option.map(|option| (disk.id, option)));
        accesses.extend(opened.map(|opened| (disk.id, opened)));
    }
    if fabric.places() == 0 {
        let faults = faults.join(", ");
        return Err(Error::Failed(format!(
            "no disk is usable: {faults}; mount them, or say with --disk where they are"
        )));
    }
    if access == Access::ReadWrite && now != remembered {
        coordinator.commit(Transaction::default().put(KEY, now.encode())).await?;
    }
    Ok(Pool { fabric, access: accesses })
}

/// Completes a sentence that starts with the disk's name.
pub fn fault(state: &DiskState, opened: Option<&Result<IoMode, String>>) -> Option<String> {
    match (state, opened) {
        (DiskState::Healthy, _) => None,
        (DiskState::Failed(reason), _) => Some(format!("has failed ({reason})")),
        (DiskState::Missing, Some(Err(reason))) => Some(format!("is missing ({reason})")),
        (DiskState::Missing, Some(Ok(_))) => Some("is missing (its directory is empty: wiped, or not mounted)".into()),
        (DiskState::Missing, None) => Some("is missing".into()),
    }
}

fn open_directories(
    data: &Path,
    given: &[DiskOption],
    remembered: &Remembered,
    mode: IoMode,
    access: Access,
) -> Result<Vec<Candidate>, Error> {
    let mut known = Vec::new();
    for (_, option) in &remembered.0 {
        known.push(DiskOption { path: resolve(&data.join(&option.path))?, ..*option });
    }
    let mut options: Vec<DiskOption> = Vec::new();
    for option in given {
        let path = resolve(&option.path)?;
        if options.iter().any(|other| other.path == path) {
            return Err(Error::Invalid(format!("the disk {path:?} is given twice; give each --disk once")));
        }
        options.push(DiskOption { path, ..*option });
    }
    for option in &known {
        if options.iter().all(|other| other.path != option.path) {
            options.push(option.clone());
        }
    }
    if options.is_empty() {
        options.push(DiskOption { path: resolve(data)?, class: Class::Fast, size_bytes: None });
    }

    let mut candidates = Vec::new();
    for (index, option) in options.into_iter().enumerate() {
        let (path, is_given) = (&option.path, index < given.len());
        let is_new = known.iter().all(|other| other.path != *path);
        let may_create = is_new && access == Access::ReadWrite;
        let present = if may_create { Ok(()) } else { path.metadata().map(drop) };
        let opened = present.and_then(|()| {
            if may_create && path.exists() {
                make_private(path)?;
            }
            outwait_predecessor(|| Directory::open(path, mode))
        });
        match &opened {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && (is_given || given.is_empty()) => {
                let remedy = "stop that one, or give another --disk";
                return Err(Error::Taken(format!("the disk {path:?} is in use by another weft process; {remedy}")));
            }
            Err(error) if is_new => {
                let remedy = "give --disk a directory that you may write to, or a new name inside one";
                return Err(Error::Invalid(format!("cannot use the disk {path:?}: {error}; {remedy}")));
            }
            _ => candidates.push(Candidate { option, is_given, opened: opened.map(Arc::new) }),
        }
    }
    Ok(candidates)
}

/// One spelling for each directory, also for one that is not there.
fn resolve(path: &Path) -> Result<PathBuf, Error> {
    let absolute = std::path::absolute(path).map_err(Error::cannot(format!("find {path:?}")))?;
    let resolved = absolute.ancestors().find_map(|ancestor| {
        let rest = absolute.strip_prefix(ancestor).ok()?;
        Some(ancestor.canonicalize().ok()?.components().chain(rest.components()).collect::<PathBuf>())
    });
    let resolved = resolved.filter(|resolved| resolved.to_str().is_some());
    resolved.ok_or_else(|| Error::Invalid(format!("the path {absolute:?} is not UTF-8; rename it")))
}
