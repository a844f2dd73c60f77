//! A volume whose client moves from node to node, and when its owner and its data must follow or stay.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join;
use weft_fabric::{ExtentRecord, ExtentState, Leaver, StreamKind};
use weft_runtime::World;
use weft_shard::Config;

use super::server::Server;
use super::tenants::{Job, MIB, Tenant};
use super::{Cluster, Layout};
use crate::{Setup, SimWorld, Tally};

const NAME: &str = "disk";
const VOLUME_BYTES: u32 = 24 * MIB;
/// Two seconds, the spell in which the client moved, the supervisor's timers, a slow clock and late commits.
const FOLLOWING_TIME_MAX: Duration = Duration::from_secs(4);
/// Less than any timer. Not every seed can keep it, since a commit may take 300 ms to reach a node.
const SHORT_PAUSE: Duration = Duration::from_millis(40);
/// Several times what a volume takes to follow.
const WHILE: Duration = Duration::from_secs(6);

pub(crate) fn locality(world: &SimWorld) -> Result<Tally> {
    // No cache, so that every read shows where the data is.
    let config = Config { memory_bytes: MIB.into(), ..Setup::plain().config };
    let layout =
        Layout { racks: world.pick(&[0, 2]), disk_bytes: 1 << 30, repair_after: Duration::from_secs(60), config };
    Cluster::play(world, layout, async |cluster| {
        cluster.grow(4).await?;
        let mut servers = cluster.servers();
        cluster.follow_writer(&servers[0], &servers[1]).await?;
        cluster.new_tenant(&servers[0], NAME, VOLUME_BYTES).await?.pass(true).await?;
        // So that the client goes to the node with the least of the data.
        let extents = cluster.data_extents()?;
        servers[1..].sort_by_key(|it| extents.values().filter(|record| cluster.has(it, record)).count());
        let tenant = cluster.tenant(&servers[1], NAME).await?;
        tenant.work_until(Job::LIGHT_READS, || tenant.volume().is_some()).await.context("following a reader")?;
        cluster.bring_data(&servers[1], &tenant).await?;
        cluster.stay(&servers, &tenant).await?;
        cluster.outlive_owner(&servers, tenant).await
    })
}

impl Cluster {
    async fn follow_writer(&self, first: &Server, server: &Server) -> Result<()> {
        self.new_tenant(first, "busy", VOLUME_BYTES).await?.pass(true).await?;
        let tenant = self.tenant(server, "busy").await?;
        let (started, job) = (self.world.monotonic(), Job { depth: 4, ..Job::LIGHT_WRITES });
        let times = tenant.work_until(job, || tenant.volume().is_some()).await.context("following a writer")?;
        let (time, pause) = (self.world.monotonic() - started, *times.last().context("nothing was written")?);
        self.count("ms until a volume has followed its client", time.as_millis() as u64);
        self.count("ms of the longest write meanwhile", pause.as_millis() as u64);
        self.count("handovers with a short pause", (pause < SHORT_PAUSE).into());
        ensure!(time <= FOLLOWING_TIME_MAX, "the volume took {time:?} to follow");

        let shard = tenant.volume().context("the volume has left again")?.shard().clone();
        tenant.work_for(Job { bytes: MIB, ..Job::LIGHT_WRITES }, Duration::from_millis(20)).await?;
        let (mut new, epoch) = (self.extents()?, format!("{}-{:08x}", shard.id(), shard.epoch()));
        new.retain(|name, record| name.starts_with(&epoch) && record.state != ExtentState::Dropped);
        ensure!(new.len() >= 2 && new.values().all(|it| self.has(server, it)), "new writes went to {new:x?}");
        Ok(server.node().context("the node is down")?.catalogue.delete_volume(&"busy".parse()?).await?)
    }

    async fn bring_data(&self, server: &Server, tenant: &Tenant) -> Result<()> {
        let volume = tenant.volume().context("the volume has left again")?;
        let remote =
            || Ok::<_, anyhow::Error>(self.data_extents()?.values().filter(|it| !self.has(server, it)).count());
        let before = remote()?;
        tenant.pass(false).await?;
        self.pause(WHILE).await?;
        let share = volume.local_read_share().context("there were no reads")?;
        ensure!(remote()? == before, "a single pass has left {} of {before} extents on other nodes", remote()?);
        ensure!(before == 0 || share < 1.0, "{before} extents are on other nodes, and all reads were local");
        self.count("extents that one pass left on other nodes", before as u64);

        let is_local = || volume.local_read_share() == Some(1.0);
        tenant.work_until(Job::LIGHT_READS, is_local).await.context("making the reads local")?;
        let rack_of = |record: &ExtentRecord| {
            let holders = self.servers().into_iter().filter(|it| self.has(it, record));
            BTreeSet::from_iter(holders.map(|it| it.rack.clone().ok_or(it.number)))
        };
        for (name, record) in self.data_extents()? {
            ensure!(record.replicas.len() == 2 && rack_of(&record).len() == 2, "{name} is {record:x?}");
        }
        Ok(())
    }

    /// The volume is on the second server.
    async fn stay(&self, servers: &[Rc<Server>], tenant: &Tenant) -> Result<()> {
        let epoch = || tenant.volume().map(|volume| volume.shard().epoch());
        let (before, other) = (epoch(), self.tenant(&servers[2], NAME).await?);
        let desk = servers[1].node().context("the node is down")?;
        try_join(other.work_for(Job::LIGHT_READS, WHILE), tenant.work_for(Job::LIGHT_READS, WHILE)).await?;
        let share = tenant.volume().and_then(|volume| volume.local_read_share());
        ensure!(share.is_some_and(|it| (0.3..0.7).contains(&it)), "with half forwarded, the local share is {share:?}");
        ensure!(epoch() == before, "a volume that is used through two nodes has moved");

        let leaver = Leaver::Node(servers[2].id.get());
        desk.fabric.drain(leaver).await?;
        other.work_for(Job::LIGHT_READS, WHILE).await?;
        ensure!(epoch() == before, "the volume has gone to a node that drains");
        desk.catalogue.tie_volume(&NAME.parse()?, Some(servers[1].id.get())).await?;
        desk.fabric.resume(leaver).await?;
        other.work_for(Job::LIGHT_READS, WHILE).await?;
        ensure!(epoch() == before, "a volume that is tied has moved");

        let mut idle = Vec::new();
        for name in ["second", "third", "fourth"] {
            idle.push(self.new_tenant(&servers[1], name, MIB).await?);
        }
        self.pause(Duration::from_secs(45)).await?;
        ensure!(idle.iter().all(|it| it.volume().is_some()), "a volume was taken from its idle client");
        Ok(())
    }

    /// The volume is tied to the second server.
    async fn outlive_owner(&self, servers: &[Rc<Server>], tenant: Tenant) -> Result<()> {
        let epoch = tenant.volume().context("the volume has left")?.shard().epoch();
        drop(tenant);
        let heir = self.tenant(&servers[self.world.pick(&[0, 2, 3])], NAME).await?;
        self.cut_power(&servers[1]);
        heir.work_for(Job::LIGHT_WRITES, Duration::from_millis(1)).await?;
        let is_heir = heir.volume().is_some_and(|volume| volume.shard().epoch() == epoch + 1);
        is_heir.then_some(()).context("a dead node's volume did not go straight to its client")
    }

    fn data_extents(&self) -> Result<BTreeMap<String, ExtentRecord>> {
        let mut extents = self.extents()?;
        extents.retain(|_, record| record.stream == StreamKind::Data && record.state != ExtentState::Dropped);
        Ok(extents)
    }

    fn has(&self, server: &Server, record: &ExtentRecord) -> bool {
        self.disk_id(&server.disks()[0]).is_ok_and(|disk| record.replicas.contains(&disk))
    }
}
