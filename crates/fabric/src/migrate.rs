//! Moving a single node's coordinator into an empty etcd.
//!
//! Until the disks have the new incarnation, the old coordinator is the true one and the copy can be made anew. From
//! then on it is refused as too old. Only after that does the copy let nodes in, so the two never serve together.

use weft_coordinator::record::Record;
use weft_coordinator::{Coordinator, Revision};

use crate::catalogue::{CLUSTER_KEY, Cluster};
use crate::label::DiskLabel;
use crate::overhaul::{self, Overhaul, Phase, another_pool};
use crate::{Error, Stock, Verdict};

/// A copy that lacks only the last step.
pub struct Migration {
    cluster: Cluster,
    revision: Revision,
}

impl Stock {
    /// The keys in `private` are neither copied nor taken for a sign that `to` is in use.
    pub async fn copy_coordinator(
        &self,
        from: &dyn Coordinator,
        to: &dyn Coordinator,
        private: &[&str],
    ) -> Result<(), Error> {
        self.ensure_whole()?;
        let (verdict, stored) = (self.judge(from).await?, from.get(CLUSTER_KEY).await?);
        let Some(stored) = stored.filter(|_| verdict != Verdict::Unsound) else {
            return Err(Error::Refused(
                "the node's coordinator is older than its disks; run weft recover first".into(),
            ));
        };
        let (cluster, mut present) = (Cluster::decode(&stored.value)?, to.snapshot().await?.entries);
        present.retain(|entry| !private.contains(&entry.key.as_str()));
        let before = match Overhaul::read(to).await? {
            Some((Overhaul { cluster: other, .. }, _)) if other.id != cluster.id => return Err(another_pool(other.id)),
            Some((Overhaul { phase: Phase::Copying | Phase::Copied(_), .. }, revision)) => Some(revision),
            None if present.is_empty() => None,
            _ => {
                let remedy = "give an --etcd-prefix that is not in use";
                return Err(Error::Refused(format!("this etcd already holds a cluster, or other keys; {remedy}")));
            }
        };
        let begin = Overhaul { cluster, phase: Phase::Copying }.after(before).expect(CLUSTER_KEY, None);
        let (revision, snapshot) = (Some(to.commit(begin).await?), from.snapshot().await?);
        let mut present = to.snapshot().await?.entries;
        present.retain(|entry| !private.contains(&entry.key.as_str()));
        let wanted = snapshot.entries.into_iter().map(|entry| (entry.key, entry.value));
        let wanted = wanted.filter(|(key, _)| key != CLUSTER_KEY && !private.contains(&key.as_str()));
        overhaul::replace(to, revision, present.into_iter(), wanted.collect()).await?;
        to.commit(Overhaul { cluster, phase: Phase::Copied(snapshot.revision) }.after(revision)).await?;
        Ok(())
    }

    /// Gives the disks to the copy for good. `None` if that serves already.
    pub async fn leave_coordinator(&self, to: &dyn Coordinator) -> Result<Option<Migration>, Error> {
        let id = self.lone_node()?.0;
        let (before, copied, revision) = match Overhaul::read(to).await? {
            Some((Overhaul { cluster, phase: Phase::Copied(copied) }, revision)) if cluster.id == id => {
                (cluster, copied, revision)
            }
            None if self.judge(to).await? != Verdict::Unsound => return Ok(None),
            _ => return Err(no_copy()),
        };
        self.ensure_whole()?;
        let cluster = Cluster { incarnation: before.incarnation + 1, ..before };
        let is_covered = |label: DiskLabel| {
            (label.cluster.incarnation, label.revision) <= (before.incarnation, copied)
                || (label.cluster, label.revision) == (cluster, 0)
        };
        if !self.disks.iter().all(|held| is_covered(held.label)) {
            return Err(no_copy());
        }
        for held in &self.disks {
            let disk = &*held.config.disk;
            let failed = |error| Error::Unavailable(format!("cannot write the label of {:?}: {error}", disk.name()));
            DiskLabel { cluster, revision: 0, ..held.label }.update(disk).await.map_err(failed)?;
        }
        Ok(Some(Migration { cluster, revision }))
    }

    /// A disk that stayed behind would still accept the old coordinator.
    fn ensure_whole(&self) -> Result<(), Error> {
        self.lone_node()?;
        let (absent, remedy) = (self.absent().join(", "), "mount them, or start the node and run weft disk remove");
        if absent.is_empty() { Ok(()) } else { Err(Error::Refused(format!("disks are missing: {absent}; {remedy}"))) }
    }
}

impl Migration {
    pub async fn finish(self, to: &dyn Coordinator) -> Result<(), Error> {
        overhaul::end(to, self.revision, self.cluster).await
    }
}

fn no_copy() -> Error {
    let remedy = "give the same --etcd and --etcd-prefix as before or, if that is lost, run weft recover";
    Error::Refused(format!("this node has moved to a cluster, but not to this etcd; {remedy}"))
}
