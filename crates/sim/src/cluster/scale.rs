//! A large cluster that is filled, loses a node and gains some, and how evenly it shares data, shares and repair.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use weft_fabric::Leaver;
use weft_fs::{CreateMode, NewAttributes, ROOT, Stability};
use weft_node::ShareChange;
use weft_runtime::World;

use super::{Cluster, Layout};
use crate::call::root;
use crate::workload::random_data;
use crate::{Setup, SimWorld, Tally};

const NODES: usize = 64;
const ADDED_NODES: usize = 8;
const SHARES_PER_NODE: usize = 2;
/// A share spreads them over eight extents.
const WRITES_PER_SHARE: u64 = 8;
const WRITE_BYTES: u64 = 128 << 10;

pub(crate) fn scale(world: &SimWorld) -> Result<Tally> {
    let (repair_after, config) = (Duration::from_secs(1), Setup::plain().config);
    Cluster::play(world, Layout { racks: 8, disk_bytes: 512 << 20, repair_after, config }, async |cluster| {
        cluster.grow(NODES).await?;
        cluster.fill().await?;
        cluster.weigh("fullest node when filled, % of the mean", cluster.stored_bytes()?, 150)?;

        let lost = cluster.servers.borrow_mut().remove(world.within(0..NODES as u64) as usize);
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
        let by_node = |bytes: BTreeMap<_, u64>| {
            cluster.servers().iter().map(|it| bytes.get(&it.address).copied().unwrap_or(0)).collect()
        };
        cluster.weigh("busiest source of repair, % of the mean", by_node(sent), 1000)?;
        cluster.weigh("busiest target of repair, % of the mean", by_node(fetched), 1000)?;
        fabric.remove(leaver, true).await?;
        cluster.eventually("the cluster is whole", async || cluster.is_whole().await).await?;
        cluster.weigh("fullest node after a loss, % of the mean", cluster.stored_bytes()?, 150)?;
        cluster.weigh("busiest owner after a loss, % of the mean", cluster.owned_shares()?, 150)?;

        cluster.grow(ADDED_NODES).await?;
        let has_spread = async || {
            for figures in [cluster.stored_bytes()?, cluster.owned_shares()?] {
                let (least, sum) = (figures.iter().min().context("there are nodes")?, figures.iter().sum::<u64>());
                ensure!(2 * least * figures.len() as u64 >= sum, "some have less than half their part: {figures:?}");
            }
            cluster.is_whole().await.and_then(|()| cluster.is_tidy())
        };
        cluster.eventually("the new nodes have data and shares", has_spread).await?;
        cluster.weigh("fullest node after growth, % of the mean", cluster.stored_bytes()?, 150)?;
        cluster.weigh("busiest owner after growth, % of the mean", cluster.owned_shares()?, 175)?;
        cluster.check().await
    })
}

impl Cluster {
    async fn grow(self: &Rc<Self>, nodes: usize) -> Result<()> {
        (0..nodes).for_each(|_| drop(self.add_server(1)));
        self.eventually("every node has joined", async || self.is_whole().await).await
    }

    async fn fill(&self) -> Result<()> {
        let (nodes, data) = (self.nodes()?, random_data(&self.world, WRITE_BYTES).0);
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

    fn stored_bytes(&self) -> Result<Vec<u64>> {
        let disks = self.nodes()?[0].fabric.disks();
        let stored = |node| disks.iter().filter(|disk| disk.node == node).map(|disk| disk.used_bytes).sum();
        Ok(self.servers().iter().map(|server| stored(server.id.get())).collect())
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
