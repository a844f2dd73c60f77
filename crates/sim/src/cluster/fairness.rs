//! A flood on one volume, on slow disks or a slow network, and what is left for its neighbour.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join;
use weft_shard::Config;

use super::tenants::{Job, MIB, Tenant};
use super::{Cluster, Layout};
use crate::{Setup, SimWorld, Tally};

/// So a MiB takes 10 ms, and the flood's queue 640 ms.
const BYTES_PER_SECOND: u32 = 100 * MIB;
const WRITES: Job = Job { writes: true, bytes: MIB, depth: 64, pause: Duration::ZERO };
const READS: Job = Job { writes: false, ..WRITES };
/// Far more than a flood asks for at once, since reads of the same place share one.
const FLOODED_BYTES: u32 = 128 * MIB;
const DURATION: Duration = Duration::from_millis(1500);
/// A little more than the flood's window takes: at a disk, and on the way to an owner.
const LATENCY_MAX: Duration = Duration::from_millis(50);
const FORWARDED_LATENCY_MAX: Duration = Duration::from_millis(100);
/// With no cache, a read waits for two index pages first.
const READ_LATENCY_MAX: Duration = LATENCY_MAX.saturating_mul(3);
const SHARE_PERCENT_MIN: u64 = 35;

pub(crate) fn fairness(world: &SimWorld) -> Result<Tally> {
    // No cache, and as much dirty data as any node has.
    let config = Config { memory_bytes: MIB.into(), dirty_bytes: (32 * MIB).into(), ..Setup::plain().config };
    let layout = Layout { racks: 0, disk_bytes: 8 << 30, repair_after: Duration::from_secs(60), config };
    Cluster::play(world, layout, async |cluster| {
        cluster.grow(2).await?;
        let servers = cluster.servers();
        let flood = cluster.new_tenant(&servers[0], "flood", FLOODED_BYTES).await?;
        let near = cluster.new_tenant(&servers[0], "near", 16 * MIB).await?;
        let far = cluster.new_tenant(&servers[1], "far", 16 * MIB).await?;
        flood.pass(true).await?;
        near.pass(true).await?;

        let slow_disks = |rate| servers.iter().for_each(|it| it.disks()[0].state().faults.bytes_per_second = rate);
        slow_disks(Some(BYTES_PER_SECOND));
        // Within one volume nothing is shared out, which shows what the others are spared.
        let (own, _) = beside((&flood, Job::LIGHT_WRITES), (&flood, WRITES)).await?;
        let median = own[own.len() / 2];
        cluster.judge_figure(
            "ms of a small write within the flood",
            median.as_millis() as u64,
            median > 4 * LATENCY_MAX,
        );
        cluster
            .time("ms of a small write beside large ones", LATENCY_MAX, (&near, Job::LIGHT_WRITES), (&flood, WRITES))
            .await?;
        cluster.time("ms of one from another owner", LATENCY_MAX, (&far, Job::LIGHT_WRITES), (&flood, WRITES)).await?;
        cluster
            .time("ms of a small read beside large ones", READ_LATENCY_MAX, (&near, Job::LIGHT_READS), (&flood, READS))
            .await?;
        let (lesser, greater) = beside((&near, Job { depth: 8, ..WRITES }), (&flood, WRITES)).await?;
        // Without those that were still under way at the end.
        let (lesser, greater) = (lesser.len() - 8, greater.len() - WRITES.depth);
        let percent = (100 * lesser / (lesser + greater)) as u64;
        cluster.judge_figure(
            "% of the writes for a queue of 8 beside one of 64",
            percent,
            percent >= SHARE_PERCENT_MIN,
        );

        slow_disks(None);
        cluster.network.state().faults.bytes_per_second = Some(BYTES_PER_SECOND);
        let desk = servers[0].node().context("the node is down")?.catalogue;
        for name in ["flood", "near"] {
            desk.tie_volume(&name.parse()?, Some(servers[0].id.get())).await?;
        }
        let (flood, near) = (cluster.tenant(&servers[1], "flood").await?, cluster.tenant(&servers[1], "near").await?);
        cluster
            .time(
                "ms of a forwarded write beside large ones",
                FORWARDED_LATENCY_MAX,
                (&near, Job::LIGHT_WRITES),
                (&flood, WRITES),
            )
            .await
    })
}

/// The times of the requests that each of the two makes. Both have just written, and so have tickets.
async fn beside(first: (&Tenant, Job), second: (&Tenant, Job)) -> Result<(Vec<Duration>, Vec<Duration>)> {
    for tenant in [first.0, second.0] {
        tenant.work_for(Job::LIGHT_WRITES, Duration::from_millis(1)).await?;
    }
    try_join(first.0.work_for(first.1, DURATION), second.0.work_for(second.1, DURATION)).await
}

impl Cluster {
    /// The light tenant's median, while the flood must keep most of the bandwidth.
    async fn time(
        &self,
        what: &'static str,
        most: Duration,
        light: (&Tenant, Job),
        flood: (&Tenant, Job),
    ) -> Result<()> {
        let (light, flood) = beside(light, flood).await?;
        let (median, flood_bytes) = (light[light.len() / 2], (flood.len() - WRITES.depth) as f64 * f64::from(MIB));
        self.judge_figure(what, median.as_millis() as u64, median <= most);
        let used = flood_bytes / DURATION.as_secs_f64() / f64::from(BYTES_PER_SECOND);
        ensure!(used > 0.7, "{what}: the flood got {used:.2} of the bandwidth");
        Ok(())
    }

    fn judge_figure(&self, what: &'static str, figure: u64, is_fair: bool) {
        tracing::info!(what, figure);
        self.count(what, figure);
        if !is_fair {
            self.fail(anyhow::anyhow!("{what}: {figure}"));
        }
    }
}
