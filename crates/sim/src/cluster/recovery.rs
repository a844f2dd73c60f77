//! Bringing a cluster back to full health. An administrator does only what needs one: starting nodes, restarting those
//! that have retired a disk, removing what was wiped or drained, and asking for a scrub after rot.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use weft_disk::Disk;
use weft_fabric::{DiskState, Error, Leaver};

use super::server::{Node, Server};
use super::story::Story;
use crate::process::Life;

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
        self.empty_pool().await?;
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
            let healthy = known.iter().filter(|it| it.node == server.id.get() && it.state == DiskState::Healthy);
            let healthy: Vec<_> = healthy.map(|it| &it.name[..]).collect();
            server.disks().iter().all(|disk| healthy.contains(&disk.name()))
        };
        for server in self.cluster.servers() {
            if server.node().is_some_and(|node| !uses_all_disks(&server, node)) {
                ensure!(self.may_lack_disks.get(), "node {} has given up a sound disk", server.number);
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
}
