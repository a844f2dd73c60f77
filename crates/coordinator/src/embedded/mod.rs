//! The coordinator of a single node: equal redb files in its data directory and on its disks.
//!
//! One thread owns the files, so no core ever waits for them, a request runs to its end even if its future is
//! dropped, and the commits that gather during one flush share the next.

mod backend;
mod files;
mod mirror;
mod replica;

use std::iter;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use futures_util::TryFutureExt;
use futures_util::stream::LocalBoxStream;
use tokio::sync::oneshot;

use self::mirror::Mirror;
use self::replica::Outcome;
use crate::{Answer, Commit, Coordinator, Entry, Error, Revision, Snapshot, Transaction};

/// Bounds the pages that one flush copies, and so the free space that the file needs.
const BATCH_REQUESTS_MAX: usize = 64;

enum Request {
    Commit(Transaction, oneshot::Sender<Outcome>),
    Read(Box<dyn FnOnce(&mut Mirror) + Send>),
}

pub struct Condition {
    /// That hold a current file.
    pub devices: usize,
    pub warnings: Vec<String>,
}

pub struct Embedded {
    /// `None` only while dropping.
    worker: Option<(mpsc::Sender<Request>, JoinHandle<()>)>,
}

impl Embedded {
    pub fn exists(directory: &Path) -> bool {
        files::ids(directory).is_ok_and(|ids| !ids.is_empty())
    }

    /// Deletes the files of every coordinator in `directory`.
    pub fn remove(directory: &Path) -> std::io::Result<()> {
        let mut paths = files::ids(directory)?.into_iter().flat_map(|id| files::paths(directory, id));
        paths.try_for_each(|path| files::remove(&path))
    }

    /// With all its files in one directory.
    pub fn open(directory: &Path) -> Result<Self, Error> {
        let mut mirror = Mirror::find(directory, Vec::new(), false)?;
        mirror.spread(Vec::new());
        Self::start(mirror)
    }

    /// The coordinator of `directory`, or else the one on `disks`, or else a new one. Blocks while it verifies the
    /// files. With `read_only` it changes nothing on any disk, and refuses commits.
    pub fn find(directory: &Path, disks: Vec<PathBuf>, read_only: bool) -> Result<Self, Error> {
        Self::start(Mirror::find(directory, disks, read_only)?)
    }

    /// Goes on with a newer file, if one of `disks` has it.
    pub async fn search(&self, disks: Vec<PathBuf>) -> Result<(), Error> {
        self.read(|mirror| mirror.search(disks)).await
    }

    /// From now on, keeps a sound file on each of up to three devices. For when `disks` are known to be its own.
    pub async fn spread(&self, disks: Vec<PathBuf>) -> Result<(), Error> {
        self.read(|mirror| {
            mirror.spread(disks);
            Ok(())
        })
        .await
    }

    pub async fn condition(&self) -> Condition {
        let condition = self.read(Mirror::condition).await;
        condition.unwrap_or_else(|error| Condition { devices: 0, warnings: vec![error.to_string()] })
    }

    fn start(mirror: Mirror) -> Result<Self, Error> {
        let (requests, received) = mpsc::channel();
        let thread = thread::Builder::new().name("coordinator".into()).spawn(move || serve(mirror, &received));
        Ok(Self { worker: Some((requests, thread.map_err(|error| Error::Unavailable(error.to_string()))?)) })
    }

    fn ask<T: 'static>(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<T, Error>>) -> Request,
    ) -> Answer<'static, T> {
        let (answer, answered) = oneshot::channel();
        if let Some((requests, _)) = &self.worker {
            let _ = requests.send(request(answer));
        }
        Box::pin(async { answered.await.map_err(|_| Error::Unavailable("its thread has ended".into()))? })
    }

    fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Mirror) -> Result<T, Error> + Send + 'static,
    ) -> Answer<'static, T> {
        self.ask(|answer| Request::Read(Box::new(move |mirror| drop(answer.send(read(mirror))))))
    }
}

fn serve(mut mirror: Mirror, requests: &mpsc::Receiver<Request>) {
    while let Ok(first) = requests.recv() {
        let (mut batch, mut answers, mut reads) = (Vec::new(), Vec::new(), Vec::new());
        for request in iter::once(first).chain(requests.try_iter()).take(BATCH_REQUESTS_MAX) {
            match request {
                Request::Commit(transaction, answer) => {
                    batch.push(transaction);
                    answers.push(answer);
                }
                Request::Read(read) => reads.push(read),
            }
        }
        if !batch.is_empty() {
            let outcomes = mirror.commit(&batch).unwrap_or_else(|error| vec![Err(error); batch.len()]);
            iter::zip(answers, outcomes).for_each(|(answer, outcome)| drop(answer.send(outcome)));
        }
        reads.into_iter().for_each(|read| read(&mut mirror));
    }
}

impl Drop for Embedded {
    /// Waits, so that the files can be opened again at once.
    fn drop(&mut self) {
        if let Some((requests, thread)) = self.worker.take() {
            drop(requests);
            let _ = thread.join();
        }
    }
}

impl Coordinator for Embedded {
    fn get<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Entry>> {
        let key = key.to_owned();
        self.read(move |mirror| mirror.read(|replica| replica.get(&key)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<Entry>> {
        let prefix = prefix.to_owned();
        self.read(move |mirror| mirror.read(|replica| replica.list(&prefix)))
    }

    fn commit(&self, transaction: Transaction) -> Answer<'_, Revision> {
        match transaction.admit() {
            // It grants no leases.
            Ok(transaction) if transaction.lease.is_some() && transaction.puts() => {
                Box::pin(async { Err(Error::Conflict) })
            }
            Ok(transaction) => self.ask(|answer| Request::Commit(transaction, answer)),
            Err(error) => Box::pin(async { Err(error) }),
        }
    }

    fn revision(&self) -> Answer<'_, Revision> {
        self.read(|mirror| Ok(mirror.revision()))
    }

    fn snapshot(&self) -> Answer<'_, Snapshot> {
        self.read(|mirror| {
            let entries = mirror.read(|replica| replica.list(""))?;
            Ok(Snapshot { revision: mirror.revision(), entries })
        })
    }

    fn watch(&self, revision: Revision) -> LocalBoxStream<'static, Result<Commit, Error>> {
        let history = self.read(Mirror::history);
        Box::pin(history.map_ok(move |history| history.watch(revision)).try_flatten_stream())
    }
}
