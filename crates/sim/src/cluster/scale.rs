//! A large cluster that is filled, loses a node and gains some, and how evenly it shares data, shares and repair.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::BufMut;
use futures_util::future::try_join_all;
use weft_disk::Buffer;
use weft_fabric::{ExtentState, Leaver};
use weft_fs::{CreateMode, NewAttributes, ROOT, Stability};
use weft_node::ShareChange;
use weft_runtime::World;

use super::server::Server;
use super::{Cluster, Layout};
use crate::call::root;
use crate::workload::random_data;
use crate::{Setup, SimWorld, Tally};

const SHARES_PER_NODE: usize = 4;
/// A share spreads them over eight extents.
const WRITES_PER_SHARE: u64 = 8;
const WRITE_BYTES: u64 = 768 << 10;

pub(crate) fn scale(world: &SimWorld, nodes: usize) -> Result<Tally> {
    let (repair_after, config) = (Duration::from_secs(1), Setup::plain().config);
    Cluster::play(world, Layout { racks: 8, disk_bytes: 1 << 30, repair_after, config }, async |cluster| {
        cluster.grow(nodes).await?;
        cluster.fill().await?;
        cluster.weigh("fullest node when filled, % of the mean", cluster.stored_bytes()?, 160)?;

        let lost = cluster.servers.borrow_mut().remove(world.within(0..nodes as u64) as usize);
        cluster.network.state().copied_bytes.clear();
        cluster.cut_power(&lost);
        let (fabric, leaver) = (cluster.nodes()?[0].fabric.clone(), Leaver::Node(lost.id.get()));
        let is_repaired =
            async || (fabric.remaining_bytes(leaver).await == 0).then_some(()).context("copies are missing");
        cluster.eventually("the lost node's copies are made again", is_repaired).await?;
        let (mut sent, mut fetched) = (BTreeMap::new(), BTreeMap::new());
        for (&(from, to), bytes) in &cluster.network.state().copied_bytes {
            *sent.entry(from).or_insert(0) += bytes;
            *fetched.entry(to).or_insert(0) += bytes;
        }
        // There are only a few dozen extents to share out, so chance counts the more, the more nodes there are.
        let repair_percent_max = 300 + 10 * nodes as u64;
        let by_node = |bytes: BTreeMap<_, u64>| {
            cluster.servers().iter().map(|it| bytes.get(&it.address).copied().unwrap_or(0)).collect()
        };
        cluster.weigh("busiest source of repair, % of the mean", by_node(sent), repair_percent_max)?;
        cluster.weigh("busiest target of repair, % of the mean", by_node(fetched), repair_percent_max)?;
        fabric.remove(leaver, true).await?;
        cluster.eventually("the cluster is whole", async || cluster.is_whole().await).await?;
        cluster.weigh("fullest node after a loss, % of the mean", cluster.stored_bytes()?, 160)?;
        cluster.weigh("busiest owner after a loss, % of the mean", cluster.owned_shares()?, 160)?;

        cluster.grow(nodes / 8).await?;
        let has_spread = async || {
            for figures in [cluster.stored_bytes()?, cluster.owned_shares()?] {
                let (least, sum) = (figures.iter().min().context("there are nodes")?, figures.iter().sum::<u64>());
                ensure!(2 * least * figures.len() as u64 >= sum, "some have less than half their part: {figures:?}");
            }
            cluster.is_whole().await.and_then(|()| cluster.is_tidy())
        };
        cluster.eventually("the new nodes have data and shares", has_spread).await?;
        cluster.weigh("fullest node after growth, % of the mean", cluster.stored_bytes()?, 160)?;
        cluster.weigh("busiest owner after growth, % of the mean", cluster.owned_shares()?, 160)?;
        cluster.check().await
    })
}

impl Cluster {
    pub(super) async fn grow(self: &Rc<Self>, nodes: usize) -> Result<()> {
        (0..nodes).for_each(|_| drop(self.add_server(1)));
        self.eventually("every node has joined", async || self.is_whole().await).await
    }

    async fn fill(&self) -> Result<()> {
        // Aligned, so that every disk holds the same memory.
        let mut data = Buffer::with_capacity(WRITE_BYTES as usize);
        data.put(random_data(&self.world, WRITE_BYTES).0);
        let (nodes, data) = (self.nodes()?, data.freeze());
        let fill = async |number: usize| {
            let (catalogue, name) = (&nodes[number % nodes.len()].catalogue, format!("share{number}"));
            catalogue.create(name.parse()?, ShareChange::default()).await?;
            let (_, fs) = self.openings(&name).pop().context("a new share is not served")?;
            let inode =
                fs.create(&root(), None, ROOT, b"file", CreateMode::Guarded, &NewAttributes::default()).await?.inode;
            for index in 0..WRITES_PER_SHARE {
                fs.write(&root(), None, inode, index * WRITE_BYTES, data.clone(), Stability::Stable).await?;
                self.world.sleep(Duration::from_millis(100)).await;
            }
            anyhow::Ok(())
        };
        try_join_all((0..nodes.len() * SHARES_PER_NODE).map(fill)).await?;
        // Until idle extents are sealed and cut to size.
        self.pause(Duration::from_secs(25)).await
    }

    /// Without open extents, which hold next to nothing here.
    fn stored_bytes(&self) -> Result<Vec<u64>> {
        let extents = self.extents()?;
        let stored = |server: &Rc<Server>| {
            let disk = self.disk_id(&server.disks()[0])?;
            let held = extents.values().filter(|it| it.state != ExtentState::Open && it.replicas.contains(&disk));
            Ok(held.map(|it| u64::from(it.file_bytes)).sum())
        };
        self.servers().iter().map(stored).collect()
    }

    fn owned_shares(&self) -> Result<Vec<u64>> {
        Ok(self.nodes()?.iter().map(|node| node.catalogue.shares.list().len() as u64).collect())
    }

    /// Reports the largest figure in percent of the mean.
    fn weigh(&self, what: &'static str, figures: Vec<u64>, percent_max: u64) -> Result<()> {
        let (most, sum) = (figures.iter().max().context("there are nodes")?, figures.iter().sum::<u64>());
        let percent = (100 * most * figures.len() as u64).checked_div(sum).with_context(|| format!("no {what}"))?;
        tracing::info!(what, percent, ?figures);
        self.count(what, percent);
        ensure!(percent <= percent_max, "{what}: {percent}, of {figures:?}");
        Ok(())
    }
}
