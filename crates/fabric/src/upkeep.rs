//! Looking after this node's disks: whether they work, how much room they have, and the orders to delete from them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::{join_all, select};
use futures_util::{FutureExt, StreamExt, stream};
use weft_coordinator::Transaction;
use weft_coordinator::record::Record;
use weft_disk::SECTOR_BYTES;

use crate::catalogue::{DiskRecord, Duty, ExtentRecord, disk_key};
use crate::fabric::Pause;
use crate::host::Replica;
use crate::label::LABEL_NAME;
use crate::limits::{HANG_TIME_MAX, WATCH_INTERVAL};
use crate::member::{Member, Standing};
use crate::roster::ROSTER_NAME;
use crate::store::Store;
use crate::{Error, Extent, Fabric};

/// So that their flushes are shared.
pub(crate) const DELETIONS_AT_ONCE: usize = 16;

impl Fabric {
    pub(crate) fn start_upkeep(self: &Arc<Self>) {
        let mut repaired_bytes = 0;
        self.repeat(async move |fabric| {
            let total_bytes = fabric.shared.repaired_bytes.load(Ordering::Relaxed);
            let rate = (total_bytes - std::mem::replace(&mut repaired_bytes, total_bytes)) / WATCH_INTERVAL.as_secs();
            let smoothed = &fabric.repaired_bytes_per_second;
            smoothed.store((smoothed.load(Ordering::Relaxed) + rate) / 2, Ordering::Relaxed);
            fabric.shared.pool.stores().into_iter().for_each(|store| fabric.probe(store));
            fabric.pause(WATCH_INTERVAL)
        });
        self.repeat(async |fabric| {
            for store in fabric.shared.pool.stores() {
                let _ = fabric.publish_state(&store).await;
            }
            fabric.pause(WATCH_INTERVAL / 4)
        });
        self.repeat(async |fabric| {
            let mirror = &fabric.shared.mirror;
            let doomed = std::mem::take(&mut *mirror.doomed.lock());
            let purge = async |extent: Arc<Extent>| {
                if extent.purge().await.is_err() {
                    mirror.doomed.lock().insert(extent.id);
                }
            };
            let extents = stream::iter(doomed.into_iter().filter_map(|id| fabric.extent(id)));
            extents.for_each_concurrent(DELETIONS_AT_ONCE, purge).await;
            let ordered = Box::pin(mirror.has_doomed.clone().notified_owned());
            Pause(select(ordered, fabric.shared.world.sleep(WATCH_INTERVAL)).map(drop).boxed_local())
        });
    }

    /// In a task of its own, so that a disk that hangs holds up no other.
    fn probe(self: &Arc<Self>, store: Arc<Store>) {
        let (fabric, now) = (self.clone(), self.shared.world.monotonic());
        let since = *store.probed_since.lock();
        match since {
            Some(since)
                if now > since + HANG_TIME_MAX
                    && self.shared.pool.stores().len() + usize::from(self.is_clustered()) > 1 =>
            {
                store.blame(&io::Error::other("it does not answer"));
            }
            None if store.is_healthy() => {
                *store.probed_since.lock() = Some(now);
                self.shared.world.spawn(Box::pin(async move {
                    if let Err(error) = fabric.look_after(&store, now).await {
                        store.blame(&error);
                    }
                    *store.probed_since.lock() = None;
                    fabric.shared.pool.summarise();
                }));
            }
            _ => {}
        }
    }

    async fn look_after(&self, store: &Arc<Store>, now: Duration) -> io::Result<()> {
        let shared = &self.shared;
        if shared.pool.map().standing(store.id) == Standing::Removed {
            shared.pool.change(|facts| facts.disks.entry(store.id).or_default().store = None);
            store.release_recycled(Duration::MAX).await?;
            let _ = store.disk.remove(ROSTER_NAME).await;
            return if store.is_empty() { store.disk.remove(LABEL_NAME).await } else { Ok(()) };
        }
        store.gates.lock().retain(|id, gate| Arc::strong_count(gate) > 1 || self.unsealed.lock().contains(id));
        // Writes to open files go on succeeding when their directory has been deleted.
        let _ = store.disk.open(LABEL_NAME).await?.read(0, SECTOR_BYTES).await;
        store.release_recycled(now).await?;
        store.note_coordinator(shared).await?;
        self.measure(store).await
    }

    pub(crate) async fn measure(&self, store: &Store) -> io::Result<()> {
        let stores = self.shared.pool.stores();
        let sharers = stores.iter().filter(|it| it.is_healthy() && it.disk.device() == store.disk.device()).count();
        store.measure(sharers.max(1) as u64).await
    }

    pub(crate) async fn measure_all(&self) {
        let measure = async |store: &Arc<Store>| self.measure(store).await.map_err(|error| store.blame(&error));
        join_all(self.shared.pool.stores().iter().filter(|store| store.is_healthy()).map(measure)).await;
        self.shared.pool.summarise();
    }

    /// Tells the other nodes that a disk has failed.
    async fn publish_state(&self, store: &Store) -> Result<(), Error> {
        let key = disk_key(store.id);
        let build = || {
            let Some((record, revision)) = self.shared.mirror.get::<DiskRecord>(&key) else { return Ok(None) };
            let is_news =
                record.state != store.state() && record.node == self.shared.node && record.duty != Duty::Removed;
            let value = DiskRecord { state: store.state(), ..record }.encode();
            Ok(is_news.then(|| Transaction::default().expect(&key, Some(revision)).put(&key, value)))
        };
        self.shared.change(build).await.map(drop)
    }
}

impl Extent {
    /// Deletes the doomed files on this node's disks, and strikes them from the record.
    pub(crate) async fn purge(&self) -> Result<(), Error> {
        let (map, mut deleted, mut gates) = (self.shared.pool.map(), Vec::new(), Vec::new());
        for disk in self.record().doomed {
            let member = map.members.get(&disk).filter(|member| member.is_up());
            let Some(store) = member.and_then(Member::store) else { continue };
            let replica = Replica { extent: self, store };
            let mut permit = replica.gate().write_owned().await;
            // Only this node can make it a replica again, and not while the gate is held.
            if self.record().doomed.contains(&disk) {
                *permit = None;
                let delete = async {
                    store.note_coordinator(&self.shared).await?;
                    store.delete(self.id, self.shared.world.monotonic()).await
                };
                deleted.extend(replica.blamed(delete).await.is_ok().then_some(disk));
                gates.push(permit);
            }
        }
        let strike = |record: &mut ExtentRecord| {
            record.doomed.retain(|disk| !deleted.contains(disk));
            Ok(Transaction::default())
        };
        self.update(strike).await?;
        let is_left = |disk| map.members.get(disk).and_then(Member::store).is_some_and(|store| store.is_healthy());
        if self.record().doomed.iter().any(is_left) { Err(Error::Unavailable("a file is left".into())) } else { Ok(()) }
    }
}
