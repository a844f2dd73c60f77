//! Bringing a cluster back to full health. An administrator does only what needs one: starting nodes, restarting those
//! that have retired a disk, removing what was wiped or drained, and asking for a scrub after rot.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use weft_disk::Disk;
use weft_fabric::{DiskState, Error, Leaver};
use weft_fs::{NewAttributes, ROOT};
use weft_runtime::{World, within};

use super::server::{Node, Server};
use super::story::Story;
use crate::call::root;
use crate::process::Life;

/// A lease's end, the age that a session needs for a takeover, and a few timeouts.
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(15);

impl Story {
    pub async fn recover(&self) -> Result<()> {
        let cluster = &self.cluster;
        tracing::info!("all faults end");
        self.end_faults();
        let have_ended =
            async || (Rc::strong_count(&self.commands) == 1).then_some(()).context("one is still under way");
        cluster.eventually("every command has ended", have_ended).await?;
        cluster.coordinator.land_stragglers();
        cluster.eventually("every node runs with all its disks", async || self.revive()).await?;
        for leaver in self.lost.take() {
            let remove = async || Ok(self.desk()?.fabric.remove(leaver, true).await?);
            cluster.eventually("what was wiped is removed", remove).await?;
        }
        if let Some(leaver) = self.draining.take() {
            self.end_drain(leaver).await?;
        }
        let is_whole = async || self.revive().and(cluster.is_whole().await);
        cluster.eventually("the cluster is whole", is_whole).await?;
        if self.has_rot.take() {
            self.scrub().await?;
            cluster.eventually("the cluster is whole after a scrub", is_whole).await?;
        }
        Ok(())
    }

    fn desk(&self) -> Result<Node> {
        Ok(self.world.pick(&self.cluster.nodes()?))
    }

    fn revive(&self) -> Result<()> {
        let uses_all_disks = |server: &Server, node: Node| {
            let known = node.fabric.disks();
            let mut healthy = known.iter().filter(|it| it.node == server.id.get() && it.state == DiskState::Healthy);
            let healthy: Vec<_> = healthy.by_ref().map(|it| &it.name[..]).collect();
            server.disks().iter().all(|disk| healthy.contains(&disk.name()))
        };
        for server in self.cluster.servers() {
            if server.node().is_some_and(|node| !uses_all_disks(&server, node)) {
                tracing::info!(node = server.number, "restarts for its disks");
                server.set_life(Life::Ended);
            }
            self.cluster.start(&server);
        }
        self.cluster.nodes().map(drop)
    }

    async fn end_drain(&self, leaver: Leaver) -> Result<()> {
        let cluster = &self.cluster;
        let order = async || {
            let fabric = self.desk()?.fabric;
            match fabric.drain(leaver).await {
                Err(Error::Refused(_)) => Ok(fabric.resume(leaver).await.map(|()| false)?),
                drained => Ok(drained.map(|()| true)?),
            }
        };
        if !cluster.eventually("the drain is ordered or called off", order).await? {
            return Ok(());
        }
        let device = |server: &Server| {
            server
                .disks()
                .iter()
                .find(|disk| cluster.disk_id(disk).ok().map(Leaver::Disk) == Some(leaver))
                .map(Disk::device)
        };
        let removed_device = cluster.servers().iter().find_map(|server| device(server));
        let remove = async || Ok(self.desk()?.fabric.remove(leaver, false).await?);
        cluster.eventually("what was drained is removed", remove).await?;
        cluster.count("nodes and disks drained and removed", 1);
        for server in cluster.servers.borrow_mut().extract_if(.., |it| Leaver::Node(it.id.get()) == leaver) {
            cluster.cut_power(&server);
        }
        for server in cluster.servers() {
            server.disks.borrow_mut().retain(|disk| Some(disk.device()) != removed_device);
        }
        Ok(())
    }

    async fn scrub(&self) -> Result<()> {
        let (cluster, fabric) = (&self.cluster, self.desk()?.fabric);
        cluster.eventually("a scrub is ordered", async || Ok(fabric.start_scrubbing().await?)).await?;
        let has_ended =
            async || fabric.disks().iter().all(|disk| !disk.is_scrubbing).then_some(()).context("it goes on");
        cluster.eventually("the scrub has ended", has_ended).await?;
        for node in cluster.nodes()? {
            cluster.count("copies mended", node.fabric.health().await.healed_reads);
        }
        cluster.eventually("every copy is right", async || cluster.check().await).await
    }

    /// Takes a node of a whole cluster away in one of several ways, and sees that every share is soon served without it.
    pub async fn do_without(&self, server: &Server) -> Result<()> {
        let (cluster, way) = (&self.cluster, self.world.within(0..7));
        tracing::info!(way);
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
            let write = async || {
                let (run, fs) = cluster.openings(share).pop().context("it is open nowhere")?;
                let (caller, new) = (root(), NewAttributes { mode: Some(0o777), ..NewAttributes::default() });
                let change = run.process.host(fs.setattr(&caller, None, ROOT, &new, None));
                Ok(within(&self.world, Duration::from_secs(1), change).await.flatten().context("it is silent")??)
            };
            cluster.eventually("a share is served without a node", write).await?;
        }
        let pause = self.world.monotonic() - started;
        ensure!(pause < FAILOVER_TIME_MAX, "the shares took {pause:.1?} to be served without a node");
        cluster.count("nodes done without", 1);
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
            let is_kept = |old: &weft_fabric::ExtentRecord| record.disks().all(|new| old.disks().any(|it| it == new));
            ensure!(before.get(&name).is_none_or(is_kept), "{name} was copied while its node rebooted");
        }
        self.recover().await?;
        let after = cluster.sealed_files(id)?;
        for (name, changes_before) in before.keys().zip(changes_before).filter(|(name, _)| after.contains_key(*name)) {
            ensure!(changes(name) == changes_before, "{name} was written anew after a reboot");
            cluster.count("replicas that outlasted a reboot", 1);
        }
        Ok(())
    }
}
