//! The key that keeps nodes away from a coordinator while it is filled, by a migration or by a recovery.
//!
//! It takes the place of the `cluster` key until one last transaction swaps them. Every change in between expects it
//! unchanged, so a step that is repeated or comes late cannot touch a coordinator that serves.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Entry, Revision, TRANSACTION_OPERATIONS_MAX, Transaction};

use crate::catalogue::{CLUSTER_KEY, Cluster};
use crate::{Error, Keys};

pub(crate) const OVERHAUL_KEY: &str = "overhaul";
/// So that they share the coordinator's flushes.
const COMMITS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Overhaul {
    /// As it was before.
    pub cluster: Cluster,
    pub phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Copying,
    /// With the embedded coordinator's revision.
    Copied(Revision),
    /// With a random number that tells this recovery's scans from an earlier one's.
    Scanning(u64),
    /// No more scans are taken.
    Scanned(u64),
}

impl Record for Overhaul {
    const NAME: &'static str = "overhaul record";
    const VERSION: u8 = 1;
}

impl Overhaul {
    pub async fn read(coordinator: &dyn Coordinator) -> Result<Option<(Self, Revision)>, Error> {
        let entry = coordinator.get(OVERHAUL_KEY).await?;
        Ok(entry.map(|entry| Self::decode(&entry.value).map(|it| (it, entry.revision))).transpose()?)
    }

    /// Stores it in place of the one at `revision`.
    pub fn after(self, revision: Option<Revision>) -> Transaction {
        guarded(revision).put(OVERHAUL_KEY, self.encode())
    }

    /// What a node is told that comes meanwhile.
    pub async fn refusal(self, coordinator: &dyn Coordinator) -> Result<Error, Error> {
        let missing = match self.phase {
            Phase::Copying | Phase::Copied(_) => {
                let remedy = "run weft cluster migrate on that node until it succeeds";
                return Ok(Error::Refused(format!("a single node is being moved into this etcd; {remedy}")));
            }
            Phase::Scanning(attempt) => crate::rebuild::unscanned(coordinator, attempt).await?,
            Phase::Scanned(_) => Vec::new(),
        };
        let remedy = match missing.is_empty() {
            true => "run weft recover again to finish".into(),
            false => format!("run weft recover for the disks that it still needs: {}", missing.join(", ")),
        };
        Ok(Error::Refused(format!("the coordinator is being rebuilt; {remedy}")))
    }
}

pub(crate) fn guarded(revision: Option<Revision>) -> Transaction {
    Transaction::default().expect(OVERHAUL_KEY, revision)
}

/// Lets nodes in.
pub(crate) async fn end(coordinator: &dyn Coordinator, revision: Revision, cluster: Cluster) -> Result<(), Error> {
    coordinator.commit(guarded(Some(revision)).delete(OVERHAUL_KEY).put(CLUSTER_KEY, cluster.encode())).await?;
    Ok(())
}

/// Turns `present` into `wanted`.
pub(crate) async fn replace(
    coordinator: &dyn Coordinator,
    revision: Option<Revision>,
    present: impl Iterator<Item = Entry>,
    mut wanted: Keys,
) -> Result<(), Error> {
    let mut changes = Vec::new();
    for Entry { key, value, .. } in present.filter(|entry| entry.key != OVERHAUL_KEY) {
        match wanted.get(&key) {
            Some(same) if *same == value => drop(wanted.remove(&key)),
            Some(_) => {}
            None => changes.push((key, None)),
        }
    }
    changes.extend(wanted.into_iter().map(|(key, value)| (key, Some(value))));
    let commits = stream::iter(changes.chunks(TRANSACTION_OPERATIONS_MAX))
        .map(|changes| coordinator.commit(Transaction { changes: changes.to_vec(), ..guarded(revision) }));
    Ok(commits.buffer_unordered(COMMITS_AT_ONCE).map_ok(drop).try_collect().await?)
}

pub(crate) fn another_pool(id: u64) -> Error {
    let remedy = "give this pool's data directory or etcd, or an --etcd-prefix that is not in use";
    Error::Refused(format!("the coordinator belongs to another pool ({id:016x}); {remedy}"))
}
