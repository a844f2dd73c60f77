//! A cluster's coordinator: a client of etcd 3.4 or later, over its gRPC API.
//!
//! All I/O runs on one thread of its own, so calls work from any core, a busy core delays none of them, and a call runs
//! to its end even if its future is dropped. No transaction is sent again once it may have happened.

mod keys;
mod leases;
mod local;
mod member;
mod members;
mod options;
mod watch;
mod wire;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures_util::stream::{self, LocalBoxStream};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot};
use weft_coordinator::{Answer, Commit, Coordinator, Entry, Error, Lease, Leases, Revision, Snapshot, Transaction};

use self::keys::Keys;
use self::leases::Lessor;
pub use self::local::{LaunchError, LocalEtcd, LocalOptions};
use self::member::Failure;
use self::members::Members;
pub use self::options::Options;

/// Beyond these, a watcher that is behind makes etcd hold the rest.
const WATCH_COMMITS_MAX: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("{0}")]
    Options(String),
    /// Trying again does not help.
    #[error("cannot use etcd: {0}")]
    Refused(String),
    #[error("cannot reach etcd: {0}")]
    Unreachable(String),
}

pub struct Etcd {
    runtime: Handle,
    keys: Arc<Keys>,
    lessor: Arc<Lessor>,
    /// The thread ends when this is dropped.
    _running: oneshot::Sender<()>,
}

impl Etcd {
    /// Succeeds once one member has answered, and gives up after a few seconds.
    pub async fn connect(options: Options) -> Result<Self, ConnectError> {
        let (endpoints, prefix) = (options.endpoints()?, options.prefix()?);
        let (runtime, running) =
            start_thread().map_err(|error| ConnectError::Refused(format!("cannot start a thread: {error}")))?;
        let (credentials, cluster) = (options.credentials()?, Arc::default());
        // Leases have connections of their own, so that no renewal waits behind a large answer.
        let [for_keys, for_leases] = [(); 2].map(|()| Members::new(&endpoints, &prefix, &credentials, &cluster));
        let (keys, lessor) = (Arc::new(Keys::new(for_keys, prefix)), Arc::new(Lessor::new(for_leases)));
        let etcd = Self { runtime, keys, lessor, _running: running };
        let greeting = etcd.with_keys(|keys| async move { Ok(keys.members.greet().await) }).await;
        match greeting.unwrap_or_else(|error| Err(Failure::Final(error))) {
            Ok(()) => {}
            Err(Failure::Passing(cause)) if !cause.contains(member::CERTIFICATE_ADVICE) => {
                return Err(ConnectError::Unreachable(cause));
            }
            Err(failure) => return Err(ConnectError::Refused(failure.cause())),
        }
        etcd.runtime.spawn(etcd.keys.clone().compact_forever(options.history));
        Ok(etcd)
    }

    fn run<T: Send + 'static>(&self, work: impl Work<T>) -> Answer<'static, T> {
        let task = self.runtime.spawn(work);
        Box::pin(async { Ok(task.await.map_err(|_| closed())??) })
    }

    fn with_keys<T: Send + 'static, W: Work<T>>(&self, work: impl FnOnce(Arc<Keys>) -> W) -> Answer<'static, T> {
        self.run(work(self.keys.clone()))
    }
}

trait Work<T>: Future<Output = Result<T, Failure>> + Send + 'static {}
impl<T, W: Future<Output = Result<T, Failure>> + Send + 'static> Work<T> for W {}

fn start_thread() -> std::io::Result<(Handle, oneshot::Sender<()>)> {
    let (runtime, (running, ended)) = (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
    let handle = runtime.handle().clone();
    thread::Builder::new().name("etcd".into()).spawn(move || runtime.block_on(ended))?;
    Ok((handle, running))
}

fn closed() -> Error {
    Error::Unavailable("the connection to etcd was closed".into())
}

impl Coordinator for Etcd {
    fn get<'a>(&'a self, key: &'a str) -> Answer<'a, Option<Entry>> {
        let key = key.to_owned();
        self.with_keys(|keys| async move { keys.get(&key).await })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<Entry>> {
        let prefix = prefix.to_owned();
        self.with_keys(|keys| async move { Ok(keys.list(&prefix).await?.entries) })
    }

    fn commit(&self, transaction: Transaction) -> Answer<'_, Revision> {
        self.with_keys(|keys| async move { keys.commit(transaction).await })
    }

    fn revision(&self) -> Answer<'_, Revision> {
        self.with_keys(|keys| async move { keys.revision().await })
    }

    fn snapshot(&self) -> Answer<'_, Snapshot> {
        self.with_keys(|keys| async move { keys.list("").await })
    }

    fn watch(&self, revision: Revision) -> LocalBoxStream<'static, Result<Commit, Error>> {
        let (sender, commits) = mpsc::channel(WATCH_COMMITS_MAX);
        let end = self.with_keys(|keys| async move { watch::follow(&keys, revision, sender).await });
        Box::pin(stream::try_unfold((commits, end), async |(mut commits, end)| match commits.recv().await {
            Some(commit) => Ok(Some((commit, (commits, end)))),
            None => Err(end.await.err().unwrap_or_else(closed)),
        }))
    }
}

impl Leases for Etcd {
    fn grant(&self, lifetime: Duration) -> Answer<'_, (Lease, Duration)> {
        let lessor = self.lessor.clone();
        self.run(async move { lessor.grant(lifetime).await })
    }

    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        let lessor = self.lessor.clone();
        self.run(async move { lessor.renew(lease).await })
    }

    fn revoke(&self, lease: Lease) -> Answer<'_, ()> {
        let lessor = self.lessor.clone();
        self.run(async move { lessor.revoke(lease).await })
    }
}
