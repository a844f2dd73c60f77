//! Two replicas, so that damage to one file loses nothing.
//!
//! A commit is answered when every file that exists has it. A file that falls behind is removed before the next
//! answer, so no stale file can ever be the only sound one. This also covers the one bit that redb does not
//! checksum, which selects the newest commit or the one before: the other file is then newer, and wins.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, thread};

use super::replica::{Outcome, Replica};
use crate::{Error, Revision, Transaction};

const FILE_NAMES: [&str; 2] = ["coordinator-1.redb", "coordinator-2.redb"];
/// A file gets its real name only when it is whole.
const DRAFT_NAME: &str = "coordinator.draft";

pub struct Mirror {
    directory: PathBuf,
    read_only: bool,
    /// All at `revision`. Empty after a failure that reopening did not cure.
    replicas: Vec<Replica>,
    revision: Revision,
    /// What is wrong with a file that is not in use.
    pub warning: Option<String>,
}

pub fn exists(directory: &Path) -> bool {
    FILE_NAMES.iter().any(|name| directory.join(name).try_exists().unwrap_or(true))
}

impl Mirror {
    pub fn open(directory: &Path, read_only: bool) -> Result<Self, Error> {
        let mut mirror =
            Self { directory: directory.to_owned(), read_only, replicas: Vec::new(), revision: 0, warning: None };
        if !read_only && !exists(directory) {
            for name in FILE_NAMES {
                Replica::create(&directory.join(DRAFT_NAME)).map_err(|error| mirror.unavailable(error))?;
                mirror.publish_draft(name)?;
            }
        }
        mirror.reopen()?;
        Ok(mirror)
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn read<T>(&mut self, read: impl Fn(&Replica) -> Result<T, redb::Error>) -> Result<T, Error> {
        if let Some(Ok(found)) = self.replicas.first().map(&read) {
            return Ok(found);
        }
        self.reopen()?;
        read(&self.replicas[0]).map_err(|error| self.unavailable(error))
    }

    pub fn commit(&mut self, batch: &[Transaction]) -> Result<Vec<Outcome>, Error> {
        if self.read_only {
            return Err(self.unavailable("it is open for reading only"));
        }
        if self.replicas.is_empty() {
            self.reopen()?;
        }
        let (before, mut outcomes) = (self.revision, Vec::new());
        let mut attempts_left = 2;
        while let Err(error) = self.apply(batch, &mut outcomes) {
            self.reopen()?;
            attempts_left -= 1;
            if self.revision > before {
                break;
            } else if attempts_left == 0 {
                return Err(self.unavailable(error));
            }
        }
        Ok(outcomes)
    }

    fn apply(&mut self, batch: &[Transaction], outcomes: &mut Vec<Outcome>) -> Result<(), redb::Error> {
        self.replicas[0].apply(batch, self.revision, outcomes)?;
        if let Some(second) = self.replicas.get(1) {
            second.apply(batch, self.revision, &mut Vec::new())?;
        }
        self.revision += outcomes.iter().flatten().count() as Revision;
        Ok(())
    }

    /// Verifies both files, takes the newest sound one, and makes the other equal to it.
    fn reopen(&mut self) -> Result<(), Error> {
        self.replicas.clear();
        self.warning = None;
        let [first, second] = thread::scope(|scope| {
            let this = &*self;
            let loads = FILE_NAMES.map(|name| scope.spawn(move || this.load(name)));
            loads.map(|load| load.join().expect("loading does not panic"))
        });
        let mut files = [(FILE_NAMES[0], first?), (FILE_NAMES[1], second?)];
        files.sort_by_key(|(_, loaded)| loaded.as_ref().ok().map(|(_, revision)| *revision));
        let [(other_name, other), (best_name, best)] = files;
        let (best, revision) = match best {
            Ok((_, revision)) if revision < self.revision => {
                return Err(Error::Damaged(format!("{} has gone back in time", self.describe(best_name))));
            }
            Ok(loaded) => loaded,
            Err(error) => {
                let (path, other) = (self.describe(best_name), other.err().map(|error| error.to_string()));
                return Err(Error::Damaged(format!("{path}: {error}; {other_name}: {}", other.unwrap_or_default())));
            }
        };
        let other = match other {
            Ok((other, other_revision)) if other_revision == revision => Some(other),
            // A crash between the two commits leaves this, so it is no news.
            Ok(behind) => {
                drop(behind);
                self.rebuild(other_name, best_name)?
            }
            Err(error) => {
                let warning = format!("{} is unusable, and its twin is sound: {error}", self.describe(other_name));
                if !self.read_only {
                    tracing::warn!("{warning}; rebuilding it");
                }
                self.warning = Some(warning);
                self.rebuild(other_name, best_name)?
            }
        };
        self.replicas.extend([Some(best), other].into_iter().flatten());
        self.revision = revision;
        Ok(())
    }

    /// The outer error forbids going on with the other file.
    fn load(&self, name: &str) -> Result<Result<(Replica, Revision), redb::Error>, Error> {
        let open = if self.read_only { Replica::open_untouched } else { Replica::open };
        match open(&self.directory.join(name)).and_then(|replica| Ok((replica.revision()?, replica))) {
            Ok((revision, replica)) => Ok(Ok((replica, revision?))),
            Err(error) => Ok(Err(error)),
        }
    }

    /// Gives `None` if the file is gone and could not be made again.
    fn rebuild(&mut self, name: &str, source: &str) -> Result<Option<Replica>, Error> {
        if self.read_only {
            return Ok(None);
        }
        let path = self.directory.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => self.flush_directory(),
        }
        .map_err(|error| self.unavailable(error))?;
        let draft = self.directory.join(DRAFT_NAME);
        let copied = fs::copy(self.directory.join(source), &draft).map_err(redb::Error::from);
        match copied.and_then(|_| Replica::open(&draft)) {
            Ok(replica) => {
                self.publish_draft(name)?;
                self.warning = None;
                Ok(Some(replica))
            }
            Err(error) => {
                let _ = fs::remove_file(draft);
                let warning = format!("{} cannot be rebuilt, so its twin is alone: {error}", path.display());
                tracing::warn!("{warning}");
                self.warning = Some(warning);
                Ok(None)
            }
        }
    }

    fn publish_draft(&self, name: &str) -> Result<(), Error> {
        let draft = self.directory.join(DRAFT_NAME);
        let flushed = File::open(&draft).and_then(|file| file.sync_all());
        let renamed = flushed.and_then(|()| fs::rename(draft, self.directory.join(name)));
        renamed.and_then(|()| self.flush_directory()).map_err(|error| self.unavailable(error))
    }

    fn flush_directory(&self) -> io::Result<()> {
        File::open(&self.directory)?.sync_all()
    }

    fn describe(&self, name: &str) -> String {
        self.directory.join(name).display().to_string()
    }

    fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        Error::Unavailable(format!("{}: {cause}", self.directory.display()))
    }
}
