//! Events that strike a whole cluster alone, so that more can be asked of it than that it recovers.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;
use weft_fabric::{COPIES_MAX, ExtentRecord, Leaver, ShardId};
use weft_fs::{CreateMode, Error, Fs, NewAttributes, ROOT, Stability};
use weft_runtime::{World, within};

use super::hosts::{Path, SPARE_OFFSET, filled, read_value};
use super::server::{Node, Server};
use super::story::Story;
use crate::call::root;
use crate::process::Life;
use crate::workload::random_data;

/// A lease's end, the age that a session needs for a takeover, and a few timeouts.
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(15);
const CALL_PATIENCE: Duration = Duration::from_secs(2);
const BALLAST_NAME: &[u8] = b"ballast";
const BALLAST_WRITE_BYTES: u64 = 256 << 10;

impl Story {
    /// Sends a call to the share's latest owner until that answers.
    async fn call<T>(&self, what: &str, share: &str, call: impl AsyncFn(&Fs) -> Result<T, Error>) -> Result<T> {
        let attempt = async || {
            let (run, fs) = self.cluster.openings(share).pop().context("it is open nowhere")?;
            Ok(within(&self.world, CALL_PATIENCE, run.process.host(call(&fs)))
                .await
                .flatten()
                .context("it is silent")??)
        };
        self.cluster.eventually(what, attempt).await
    }

    /// Writes until the pool refuses, which it must not do much before `df` says so.
    pub async fn fill_pool(&self) -> Result<()> {
        let (share, data) = (self.world.pick(&self.shares), random_data(&self.world, BALLAST_WRITE_BYTES).0);
        let new = NewAttributes::default();
        let create = async |fs: &Fs| fs.create(&root(), None, ROOT, BALLAST_NAME, CreateMode::Unchecked, &new).await;
        let inode = self.call("a file is made", share, create).await?.inode;
        self.ballast.set(Some(share));
        for offset in (0..).step_by(data.len()) {
            let write =
                async |fs: &Fs| match fs.write(&root(), None, inode, offset, data.clone(), Stability::Stable).await {
                    Err(Error::NoSpace) => Ok(Some(fs.shard().space())),
                    written => written.map(|_| None),
                };
            if let Some(space) = self.call("a write is answered", share, write).await? {
                ensure!(space.used_bytes > space.total_bytes / 2, "a write was refused at {space:?}");
                break;
            }
        }
        self.cluster.count("pools filled", 1);
        Ok(())
    }

    pub async fn empty_pool(&self) -> Result<()> {
        let Some(share) = self.ballast.take() else { return Ok(()) };
        let remove = async |fs: &Fs| match fs.remove(&root(), None, ROOT, BALLAST_NAME).await {
            Err(Error::NotFound) => Ok(()),
            removed => removed.map(drop),
        };
        self.call("a file is deleted from a full pool", share, remove).await
    }

    /// Takes a node of a whole cluster away in one of several ways, and sees that every share is soon served without it.
    pub async fn do_without(&self, server: &Server) -> Result<()> {
        let (cluster, way) = (&self.cluster, self.world.within(0..7));
        tracing::info!(way);
        self.may_lack_disks.update(|may| may || way == 3);
        match way {
            0 => server.set_life(Life::Ended),
            1 => server.set_life(Life::Frozen),
            2 => cluster.cut_power(server),
            3 => server.disks().iter().for_each(|disk| disk.state().faults.is_hung = true),
            _ => {
                server.coordinator.set_cut_off(way != 4);
                for other in cluster.servers().iter().filter(|_| way != 5) {
                    let cuts = [(server.address, other.address), (other.address, server.address)];
                    cluster.network.state().faults.cuts.extend(cuts);
                }
            }
        }
        let started = self.world.monotonic();
        for share in &self.shares {
            let new = NewAttributes { mode: Some(0o777), ..NewAttributes::default() };
            let change = async |fs: &Fs| fs.setattr(&root(), None, ROOT, &new, None).await;
            self.call("a share is served without a node", share, change).await?;
        }
        let pause = self.world.monotonic() - started;
        ensure!(pause < FAILOVER_TIME_MAX, "the shares took {pause:.1?} to be served without a node");
        cluster.count("nodes done without", 1);
        if way <= 2 && cluster.layout.repair_after < FAILOVER_TIME_MAX && cluster.servers().len() > COPIES_MAX.into() {
            let fabric = cluster.servers().iter().filter(|it| it.number != server.number).find_map(|it| it.node());
            let (fabric, leaver) = (fabric.context("no node is left")?.fabric, Leaver::Node(server.id.get()));
            let is_repaired =
                async || (fabric.remaining_bytes(leaver).await == 0).then_some(()).context("some are missing");
            cluster.eventually("a lost node's copies are made again", is_repaired).await?;
            cluster.count("nodes whose copies were made again unasked", 1);
        }
        Ok(())
    }

    /// Takes a node of a whole cluster down for longer than its lease, and sees that nothing is copied for that.
    pub async fn reboot(&self, server: &Rc<Server>) -> Result<()> {
        let (cluster, downtime) = (&self.cluster, Duration::from_secs(3));
        if cluster.layout.repair_after < 2 * downtime {
            return Ok(());
        }
        let disk = self.world.pick(&server.disks());
        let id = cluster.disk_id(&disk)?;
        cluster.cut_power(server);
        // Moves that are under way may end.
        cluster.pause(downtime / 3).await?;
        let (before, files) = (cluster.sealed_files(id)?, disk.state().medium.files.clone());
        let changes = |name: &str| files.get(name).map(|file| file.lock().last_change);
        let changes_before: Vec<_> = before.keys().map(|name| changes(name)).collect();
        cluster.pause(downtime).await?;
        for (name, record) in cluster.sealed_files(id)? {
            let is_kept = |old: &ExtentRecord| record.disks().all(|new| old.disks().any(|it| it == new));
            ensure!(before.get(&name).is_none_or(is_kept), "{name} was copied while its node rebooted");
        }
        self.recover().await?;
        let after = cluster.sealed_files(id)?;
        for (name, changes_before) in before.keys().zip(changes_before).filter(|(name, _)| after.contains_key(*name)) {
            // A scrub that goes on may write a missing seal mark, and cut the file.
            let is_kept = changes(name).zip(changes_before).is_some_and(|(now, before)| now <= before + 2);
            ensure!(is_kept, "{name} was written anew after a reboot");
            cluster.count("replicas that outlasted a reboot", 1);
        }
        Ok(())
    }

    /// A node's whole machine stands still with a write in it, and never hears that the host has closed its connection.
    pub async fn hold_up_write(&self, server: &Server) -> Result<()> {
        let (cluster, world) = (&self.cluster, &self.world);
        let other = cluster.servers().into_iter().find(|it| it.number != server.number).context("no other node")?;
        let (started, [first, held, last]) = (world.monotonic(), [(); 3].map(|()| world.random()));
        let write = |path: &Path, value| path.send(async move |disk| disk.write(SPARE_OFFSET, filled(value)).await);
        let answer = async |sent: oneshot::Receiver<Result<(), weft_volume::Error>>| {
            within(world, FAILOVER_TIME_MAX, sent).await.context("a write is not answered")?.context("its node ended")
        };
        // An earlier outage may still end a node's lease, and with it a connection.
        let store = async |server: &Server, mut path: Option<Path>, value| loop {
            let open = path.take().or_else(|| Path::open(cluster, server)).context("a node lacks the volume")?;
            match answer(write(&open, value)).await? {
                Err(weft_volume::Error::Ended(_)) => {}
                // The room of what another node has just deleted comes back at its next merge.
                Err(weft_volume::Error::NoSpace) if world.monotonic() < started + FAILOVER_TIME_MAX => {
                    self.users.excuse(Error::NoSpace.into())?;
                    cluster.pause(CALL_PATIENCE).await?;
                }
                written => return anyhow::Ok(written.map(|()| open)?),
            }
        };
        let (next, stalled) = (store(&other, None, first).await?, store(server, None, first).await?);
        let has_rested = world.one_in(2);
        cluster.pause(Duration::from_secs(2) * has_rested.into()).await?;
        let late = write(&stalled, held);
        if world.one_in(2) {
            world.sleep(Duration::from_micros(world.scaled(1..2000))).await;
        }
        server.set_life(Life::Frozen);
        cluster.pause(Duration::from_secs(5)).await?;
        let Node { fabric, catalogue } = other.node().context("a node has ended")?;
        let shard = ShardId(catalogue.volumes.list()[0].description().id);
        ensure!(!has_rested || fabric.absent_attendant(shard).is_some(), "a volume in use could be deleted");
        let next = store(&other, Some(next), held).await?;
        let next = store(&other, Some(next), last).await?;
        server.set_life(Life::Running);
        cluster.count("held-up writes that were refused", answer(late).await?.is_err().into());
        let found = next.send(async |disk| read_value(disk, SPARE_OFFSET).await).await??;
        ensure!(found == last, "a write that was held up in a stalled node has landed late");
        Ok(())
    }
}
