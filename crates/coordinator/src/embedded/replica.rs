//! One redb file with every key. If it opens, all its pages were verified against redb's tree of checksums.
//!
//! Table `entries` maps a key to its revision and value. Table `header` has one row, a [`Header`].

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::backend::GuardedFile;
use crate::record::Record;
use crate::{Entry, Error, Revision, Transaction};

const ENTRIES: TableDefinition<&str, (Revision, &[u8])> = TableDefinition::new("entries");
const HEADER: TableDefinition<(), &[u8]> = TableDefinition::new("header");

/// Holds the branches of a million keys. The kernel caches the leaves.
const CACHE_BYTES: usize = 1 << 20;
/// A killed process lets go of its files one by one.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Header {
    revision: Revision,
}

impl Record for Header {
    const NAME: &'static str = "coordinator file";
    const VERSION: u8 = 1;
}

pub type Outcome = Result<Revision, Error>;

pub struct Replica {
    database: Database,
}

impl Replica {
    pub fn create(path: &Path) -> Result<(), redb::Error> {
        let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(path)?;
        let transaction = Self::on(GuardedFile::new(file)?)?.begin_write()?;
        transaction.open_table(ENTRIES)?;
        finish(transaction, 0)
    }

    pub fn open(path: &Path) -> Result<Self, redb::Error> {
        let (file, started) = (File::options().read(true).write(true).open(path)?, Instant::now());
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if started.elapsed() > LOCK_PATIENCE {
                return Err(redb::Error::DatabaseAlreadyOpen);
            }
            thread::sleep(LOCK_PATIENCE / 100);
        }
        Self::on(GuardedFile::new(file)?)
    }

    /// redb has to write to a file that was not closed, so this works on a copy in memory.
    pub fn open_untouched(path: &Path) -> Result<Self, redb::Error> {
        let (bytes, memory) = (fs::read(path)?, InMemoryBackend::new());
        memory.set_len(bytes.len() as u64).and_then(|()| memory.write(0, &bytes)).map_err(redb::StorageError::from)?;
        Self::on(memory)
    }

    fn on(backend: impl StorageBackend) -> Result<Self, redb::Error> {
        let mut builder = Database::builder();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        Ok(Self { database: builder.create_with_backend(backend)? })
    }

    /// The inner error says that the file is sound but not of this release.
    pub fn revision(&self) -> Result<Outcome, redb::Error> {
        let row = self.database.begin_read()?.open_table(HEADER)?.get_owned(())?;
        let header = Header::decode(row.as_ref().map_or(&[], |row| row.value()));
        Ok(header.map(|header| header.revision).map_err(Error::from))
    }

    pub fn get(&self, key: &str) -> Result<Option<Entry>, redb::Error> {
        Ok(self.database.begin_read()?.open_table(ENTRIES)?.get(key)?.map(|row| entry(key, row.value())))
    }

    pub fn list(&self, prefix: &str) -> Result<Vec<Entry>, redb::Error> {
        let mut entries = Vec::new();
        for row in self.database.begin_read()?.open_table(ENTRIES)?.range(prefix..)? {
            let (key, row) = row?;
            if !key.value().starts_with(prefix) {
                break;
            }
            entries.push(entry(key.value(), row.value()));
        }
        Ok(entries)
    }

    /// Applies `batch` on top of `revision` with one flush. `outcomes` is whole before anything can become durable.
    pub fn apply(
        &self,
        batch: &[Transaction],
        mut revision: Revision,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<(), redb::Error> {
        outcomes.clear();
        let write = self.begin_write()?;
        let mut entries = write.open_table(ENTRIES)?;
        'batch: for transaction in batch {
            for (key, expected) in &transaction.expectations {
                if entries.get(key.as_str())?.map(|row| row.value().0) != *expected {
                    outcomes.push(Err(Error::Conflict));
                    continue 'batch;
                }
            }
            revision += 1;
            for (key, value) in &transaction.changes {
                match value {
                    Some(value) => entries.insert(key.as_str(), (revision, value.as_slice()))?,
                    None => entries.remove(key.as_str())?,
                };
            }
            outcomes.push(Ok(revision));
        }
        drop(entries);
        if outcomes.iter().any(Result::is_ok) { finish(write, revision) } else { Ok(write.abort()?) }
    }

    fn begin_write(&self) -> Result<WriteTransaction, redb::Error> {
        let mut transaction = self.database.begin_write()?;
        // With one phase, redb takes a damaged commit for a torn one and falls back to the one before.
        transaction.set_two_phase_commit(true);
        Ok(transaction)
    }
}

fn finish(transaction: WriteTransaction, revision: Revision) -> Result<(), redb::Error> {
    transaction.open_table(HEADER)?.insert((), Header { revision }.encode().as_slice())?;
    Ok(transaction.commit()?)
}

fn entry(key: &str, (revision, value): (Revision, &[u8])) -> Entry {
    Entry { key: key.to_owned(), value: value.to_vec(), revision }
}
