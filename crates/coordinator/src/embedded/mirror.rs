//! Several replicas, so that neither damage to a file nor the loss of a device loses anything.
//!
//! One is in the data directory and the others on disks, each on a device of its own; with one device, two share a
//! directory. A commit is answered when every file in use has it. A file that falls behind is removed before the next
//! answer if its device still allows that. The newest sound file wins, which also covers the one bit that redb does
//! not checksum, which selects the newest commit or the one before.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, iter, thread};

use super::Condition;
use super::files::{self, directory_of};
use super::replica::{Outcome, Replica};
use crate::{Commit, Error, History, Revision, Transaction};

/// As many as the most copies that data can have.
const DEVICES_MAX: usize = 3;

pub struct Mirror {
    id: u64,
    read_only: bool,
    /// Where files are looked for. The first is the data directory.
    searched: Vec<PathBuf>,
    /// The disks that may be given a file. Until they are known, no file is replaced or removed.
    homes: Option<Vec<PathBuf>>,
    /// All at `revision`. Empty after a failure that reopening did not cure.
    replicas: Vec<(PathBuf, Replica)>,
    revision: Revision,
    /// What is wrong with the files that are not in use.
    faults: Vec<String>,
    /// Ends at `revision`.
    history: Arc<History>,
}

impl Mirror {
    pub fn find(directory: &Path, disks: Vec<PathBuf>, read_only: bool) -> Result<Self, Error> {
        let mut ids = match files::ids(directory) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unavailable(directory, error)),
            ids => BTreeSet::from_iter(ids.unwrap_or_default()),
        };
        let mut remedy = "it holds the coordinators of several pools; move the others' files away";
        if ids.is_empty() {
            ids.extend(disks.iter().flat_map(|disk| files::ids(disk).unwrap_or_default()));
            remedy = "it has none, and the disks hold those of several pools; give the disks of only one";
        }
        let id = ids.first().copied().unwrap_or_else(|| RandomState::new().hash_one(directory));
        if ids.len() > 1 {
            return Err(unavailable(directory, remedy));
        } else if ids.is_empty() && !read_only {
            files::make(&files::paths(directory, id)[0], None).map_err(|error| unavailable(directory, error))?;
        }
        let (searched, replicas, faults) = (vec![directory.to_owned()], Vec::new(), Vec::new());
        let mut mirror =
            Self { id, read_only, searched, homes: None, replicas, revision: 0, faults, history: Arc::default() };
        mirror.search(disks)?;
        Ok(mirror)
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn history(&mut self) -> Result<Arc<History>, Error> {
        self.ensure_open().map(|()| self.history.clone())
    }

    pub fn condition(&mut self) -> Result<Condition, Error> {
        self.keep_only(|path, _| path.is_file());
        self.ensure_open()?;
        let devices = BTreeSet::from_iter(self.replicas.iter().filter_map(|(path, _)| device(path).ok())).len();
        let warning = |fault| format!("a copy of the coordinator is not in use: {fault}");
        Ok(Condition { devices, warnings: self.faults.iter().map(warning).collect() })
    }

    pub fn read<T>(&mut self, read: impl Fn(&Replica) -> Result<T, redb::Error>) -> Result<T, Error> {
        if let Some(Ok(found)) = self.replicas.first().map(|(_, replica)| read(replica)) {
            return Ok(found);
        }
        self.reopen()?;
        read(&self.replicas[0].1).map_err(|error| unavailable(&self.replicas[0].0, error))
    }

    pub fn commit(&mut self, batch: &[Transaction]) -> Result<Vec<Outcome>, Error> {
        if self.read_only {
            return Err(unavailable(&self.searched[0], "it is open for reading only"));
        }
        self.ensure_open()?;
        let (before, mut outcomes, mut fault) = (self.revision, Vec::new(), String::new());
        for _ in 0..2 {
            self.keep_only(|path, replica| {
                let mut found = Vec::new();
                // Writes to an open file go on succeeding when it has been deleted.
                let applied = replica.apply(batch, before, &mut found).and_then(|()| Ok(device(path)?));
                if found.len() == batch.len() {
                    outcomes = found;
                }
                applied.map_err(|error| fault = error.to_string()).is_ok()
            });
            if !self.replicas.is_empty() {
                for (transaction, outcome) in iter::zip(batch, &outcomes) {
                    if let Ok(revision) = *outcome {
                        self.revision = revision;
                        self.history.record(Commit { revision, changes: transaction.changes.clone() });
                    }
                }
                return Ok(outcomes);
            }
            self.reopen()?;
            if self.revision > before {
                return Ok(outcomes);
            }
        }
        Err(unavailable(&self.searched[0], fault))
    }

    /// Verifies the files that are not in use, also those on `disks`, and goes on with the newest sound ones.
    pub fn search(&mut self, disks: Vec<PathBuf>) -> Result<(), Error> {
        self.include(&disks);
        let open = if self.read_only { Replica::open_untouched } else { Replica::open };
        let load = |path: PathBuf| (open(&path).and_then(|replica| Ok((replica.revision()?, replica))), path);
        let loaded: Vec<_> = thread::scope(|scope| {
            let loads: Vec<_> = self.unused().into_iter().map(|path| scope.spawn(move || load(path))).collect();
            loads.into_iter().map(|load| load.join().expect("loading does not panic")).collect()
        });
        self.faults.clear();
        for (loaded, path) in loaded {
            match loaded {
                Ok((revision, replica)) => {
                    let revision = revision?;
                    if revision > self.revision {
                        self.replicas.clear();
                        self.revision = revision;
                        self.history.forget(revision);
                    }
                    // A crash between two files' commits leaves one behind, so that is no news.
                    self.replicas.extend((revision == self.revision).then_some((path, replica)));
                }
                Err(redb::Error::DatabaseAlreadyOpen) => return Err(unavailable(&path, "another process uses it")),
                Err(error) => self.faults.push(format!("{}: {error}", path.display())),
            }
        }
        if self.replicas.is_empty() {
            let faults: String = self.faults.iter().map(|fault| format!("{fault}; ")).collect();
            return Err(Error::Damaged(format!(
                "{faults}{} has no sound and current file; if the pool has disks on other devices, name them with --disk",
                self.searched[0].display()
            )));
        }
        self.history.set_fault(None);
        Ok(())
    }

    pub fn spread(&mut self, disks: Vec<PathBuf>) {
        if !self.read_only {
            self.include(&disks);
            self.homes = Some(disks);
            self.mend();
        }
    }

    fn include(&mut self, disks: &[PathBuf]) {
        for disk in disks {
            if !self.searched.contains(disk) {
                self.searched.push(disk.clone());
            }
        }
    }

    fn uses(&self, path: &Path) -> bool {
        self.replicas.iter().any(|(used, _)| used == path)
    }

    fn unused(&self) -> Vec<PathBuf> {
        let paths = self.searched.iter().flat_map(|directory| files::paths(directory, self.id));
        paths.filter(|path| !self.uses(path) && path.try_exists().unwrap_or(true)).collect()
    }

    fn ensure_open(&mut self) -> Result<(), Error> {
        if self.replicas.is_empty() { self.reopen() } else { Ok(()) }
    }

    fn reopen(&mut self) -> Result<(), Error> {
        self.replicas.clear();
        self.search(Vec::new()).inspect_err(|error| {
            self.replicas.clear();
            // The files may have a commit that no watch has seen.
            self.history.set_fault(Some(error.clone()));
        })?;
        self.mend();
        Ok(())
    }

    fn keep_only(&mut self, mut is_sound: impl FnMut(&Path, &Replica) -> bool) {
        let count = self.replicas.len();
        self.replicas.retain(|(path, replica)| is_sound(path, replica));
        if self.replicas.len() < count {
            self.mend();
        }
    }

    /// Makes the files that are lacking, and then removes all others.
    fn mend(&mut self) {
        let (Some(homes), Some((source, _))) = (&self.homes, self.replicas.first()) else { return };
        let present = self.replicas.iter().map(|(path, _)| directory_of(path));
        let present = present.filter(|directory| homes.iter().any(|home| home == directory));
        let others = present.chain(homes.iter().map(PathBuf::as_path));
        let directories: Vec<_> = iter::once(&*self.searched[0]).chain(others).map(Path::to_owned).collect();
        let (source, mut kept, mut devices) = (source.clone(), Vec::new(), Vec::new());
        self.faults.drain(..).for_each(|fault| tracing::warn!("replacing a copy of the coordinator: {fault}"));
        for directory in directories {
            let [first, second] = files::paths(&directory, self.id);
            let (path, device) =
                (if self.uses(&first) || !self.uses(&second) { first } else { second }, device(&directory).ok());
            if devices.len() < DEVICES_MAX && !devices.contains(&device) && self.provide(&path, &source) {
                devices.push(device);
                kept.push(path);
            }
        }
        if let [only] = &kept[..] {
            let twins = files::paths(directory_of(only), self.id);
            kept = twins.into_iter().filter(|path| self.provide(path, &source)).collect();
        }
        if !kept.is_empty() {
            self.replicas.retain(|(path, _)| kept.contains(path));
        }
        for path in self.unused() {
            self.faults.extend(files::remove(&path).err().map(|error| format!("cannot remove {path:?}: {error}")));
        }
        self.faults.dedup();
        self.faults.iter().for_each(|fault| tracing::warn!("a copy of the coordinator is not in use: {fault}"));
    }

    /// Says whether `path` is in use afterwards.
    fn provide(&mut self, path: &Path, source: &Path) -> bool {
        if !self.uses(path) {
            match files::make(path, Some(source)) {
                Ok(replica) => self.replicas.push((path.to_owned(), replica)),
                Err(error) => self.faults.push(format!("cannot make {path:?}: {error}")),
            }
        }
        self.uses(path)
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.history.set_fault(Some(unavailable(&self.searched[0], "it was closed")));
        // One that never held anything must not make its directory look like a pool's.
        if self.revision == 0 && !self.read_only {
            self.replicas.iter().for_each(|(path, _)| drop(files::remove(path)));
        }
    }
}

fn device(path: &Path) -> io::Result<u64> {
    Ok(path.metadata()?.dev())
}

fn unavailable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("{}: {cause}", path.display()))
}
