//! The latest commits, in bounded memory, and the watches that read them. A watch skips nothing: it fails instead.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::stream::{self, LocalBoxStream};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Commit, Error, Revision};

/// Thousands of ordinary commits, or a few of the largest. A watcher that falls further behind takes a snapshot.
const BYTES_MAX: usize = 4 << 20;
/// About what the vectors and the allocator add to a commit and to each of its changes.
const OVERHEAD_BYTES: usize = 80;

#[derive(Default)]
pub struct History {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// All after `forgotten`.
    commits: VecDeque<Commit>,
    bytes: usize,
    forgotten: Revision,
    latest: Revision,
    fault: Option<Error>,
}

impl History {
    pub fn record(&self, commit: Commit) {
        self.change(|state| {
            state.latest = commit.revision;
            state.bytes += bytes(&commit);
            state.commits.push_back(commit);
            state.forget_while(|state| state.bytes > BYTES_MAX);
        });
    }

    /// Watches from before `revision` fail from now on. It may be one that was never recorded.
    pub fn forget(&self, revision: Revision) {
        self.change(|state| {
            state.forget_while(|state| state.commits[0].revision <= revision);
            state.forgotten = state.forgotten.max(revision);
            state.latest = state.latest.max(revision);
        });
    }

    /// While there is a fault, a watch ends with it instead of waiting.
    pub fn set_fault(&self, fault: Option<Error>) {
        self.change(|state| state.fault = fault);
    }

    /// Waits for the first commit after `revision`.
    pub async fn after(&self, revision: Revision) -> Result<Commit, Error> {
        loop {
            let changed = self.changed.notified();
            if let Some(next) = self.state.lock().after(revision) {
                return next;
            }
            changed.await;
        }
    }

    pub(crate) fn watch(self: Arc<Self>, revision: Revision) -> LocalBoxStream<'static, Result<Commit, Error>> {
        Box::pin(stream::try_unfold((self, revision), async |(history, revision)| {
            let commit = history.after(revision).await?;
            let revision = commit.revision;
            Ok(Some((commit, (history, revision))))
        }))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_waiters();
    }
}

impl State {
    fn after(&self, revision: Revision) -> Option<Result<Commit, Error>> {
        if !(self.forgotten..=self.latest).contains(&revision) {
            return Some(Err(Error::Compacted));
        }
        let next = self.commits.get(self.commits.partition_point(|commit| commit.revision <= revision));
        next.cloned().map(Ok).or_else(|| self.fault.clone().map(Err))
    }

    fn forget_while(&mut self, goes_on: impl Fn(&Self) -> bool) {
        while !self.commits.is_empty() && goes_on(self) {
            let commit = self.commits.pop_front().expect("it is not empty");
            self.bytes -= bytes(&commit);
            self.forgotten = commit.revision;
        }
    }
}

fn bytes(commit: &Commit) -> usize {
    crate::changed_bytes(&commit.changes) + (commit.changes.len() + 1) * OVERHEAD_BYTES
}
