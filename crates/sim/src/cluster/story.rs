//! A small cluster under load, the events that strike it, and its recovery.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use weft_fabric::{EXTENT_PREFIX, Leaver};
use weft_node::{ShareChange, VolumeChange};
use weft_runtime::within;

use super::events::Event;
use super::hosts::{self, VOLUME, VOLUME_BYTES};
use super::users::Users;
use super::{Cluster, Layout};
use crate::{Sabotage, Setup, SimWorld, Tally};

pub(super) const NODES_MIN: usize = 3;
pub(super) const NODES_MAX: usize = 5;
/// Long enough for idle streams to be sealed, owners to be evened out and a hung disk to be retired.
const LONG_WAIT: Duration = Duration::from_secs(70);
const SEEDS_PER_LONG_WAIT: u64 = 50;

pub(super) struct Story {
    pub cluster: Rc<Cluster>,
    pub world: SimWorld,
    pub users: Rc<Users>,
    /// Those that have users.
    pub shares: Vec<&'static str>,
    /// With 1, nothing may be destroyed.
    pub copies_min: u8,
    /// Wiped, and still to be removed.
    pub lost: RefCell<Vec<Leaver>>,
    pub draining: Cell<Option<Leaver>>,
    pub has_rot: Cell<bool>,
    /// The share with the file that fills the pool.
    pub ballast: Cell<Option<&'static str>>,
    /// Whether a node has had cause to retire a disk, or has not heard of a new one.
    pub may_lack_disks: Cell<bool>,
    pub recoveries: Cell<u64>,
    /// A clone is held by each command under way.
    pub commands: Rc<()>,
}

/// Each seed draws on a few of the `events`, so that those meet each other often.
pub(crate) fn endure(world: &SimWorld, events: &[Event], sabotage: Option<Sabotage>) -> Result<Tally> {
    let mut config = Setup::cramped(world, 0).config;
    config.large_write_bytes = world.scaled(4 << 10..32 << 10) as usize;
    let layout = Layout {
        racks: world.pick(&[0, 0, 2, 3]),
        disk_bytes: world.within(8..16) << 20,
        repair_after: Duration::from_secs(world.pick(&[0, 2, 10, 60])),
        config,
    };
    let has_volume = events.contains(&Event::HeldUpWrite);
    let events: Vec<_> = (0..world.within(2..8)).map(|_| world.pick(events)).collect();
    Cluster::play(world, layout, async |cluster| {
        cluster.network.state().sabotage = sabotage;
        cluster.coordinator.state.lock().lease_boast = (sabotage == Some(Sabotage::ShortLeases)).then_some(100);
        let story = Story::begin(cluster, &events).await.context("at the start")?;
        if has_volume {
            story.add_volume().await.context("at the start")?;
        }
        for _ in 0..world.within(2..12) {
            if world.one_in(2) {
                // Takeovers, seals and repairs are too brief to be left to chance.
                let change =
                    cluster.coordinator.next_change(world.pick(&["owner/", "owner/", EXTENT_PREFIX, "alive/"]));
                within(world, story.span(), change).await;
            } else {
                cluster.pause(story.span()).await?;
            }
            story.strike(world.pick(&events)).await?;
        }
        cluster.pause(story.span() * world.pick(&[1, 1, 1, 2])).await?;
        if world.one_in(SEEDS_PER_LONG_WAIT) {
            cluster.pause(LONG_WAIT).await?;
        }
        story.recover().await?;
        story.users.finish().await?;
        story.judge().await
    })
}

impl Story {
    async fn begin(cluster: &Rc<Cluster>, events: &[Event]) -> Result<Rc<Self>> {
        let world = cluster.world.clone();
        for _ in 0..world.pick(&[NODES_MIN, NODES_MIN, NODES_MIN + 1, NODES_MAX]) {
            cluster.add_server(world.pick(&[1, 1, 2]));
        }
        cluster.eventually("the cluster has formed", async || cluster.is_whole().await).await?;
        let (shares, copies_min) =
            (["default", "second"][..world.pick(&[1, 1, 2])].to_vec(), world.pick(&[1, 2, 2, 2]));
        for &share in &shares {
            let (catalogue, change) = (world.pick(&cluster.nodes()?).catalogue, copies(&world, copies_min));
            match share {
                "default" => catalogue.set(&share.parse()?, change).await?,
                _ => catalogue.create(share.parse()?, change).await?,
            }
            let is_served = async || (!cluster.openings(share).is_empty()).then_some(()).context("it is not");
            cluster.eventually("a new share is served", is_served).await?;
        }
        let users =
            Users::start(cluster, &shares, events.iter().any(|it| matches!(it, Event::FullDisk | Event::FullPool)))
                .await?;
        let (cluster, (lost, draining, has_rot, ballast, may_lack_disks, recoveries, commands)) =
            (cluster.clone(), Default::default());
        Ok(Rc::new(Self {
            cluster,
            world,
            users,
            shares,
            copies_min,
            lost,
            draining,
            has_rot,
            ballast,
            may_lack_disks,
            recoveries,
            commands,
        }))
    }

    async fn add_volume(&self) -> Result<()> {
        let (nodes, allow) = (self.cluster.nodes()?, Some(vec!["10.0.0.0/8".parse()?]));
        let (size_bytes, copies) = (Some(VOLUME_BYTES), copies(&self.world, self.copies_min).copies);
        let change = VolumeChange { size_bytes, allow, copies, ..VolumeChange::default() };
        self.world.pick(&nodes).catalogue.create_volume(VOLUME.parse()?, change).await?;
        let is_listed = async || nodes.iter().try_for_each(|it| it.catalogue.volumes.by_name(VOLUME).map(drop));
        self.cluster.eventually("a volume is listed", async || is_listed().await.context("it is not")).await?;
        hosts::start(&self.users);
        Ok(())
    }

    /// Often too short for a lease to end, and often long enough.
    pub fn span(&self) -> Duration {
        Duration::from_millis(if self.world.one_in(2) {
            self.world.scaled(1..2000)
        } else {
            self.world.within(1500..5000)
        })
    }
}

/// Any number from `least` on.
pub(super) fn copies(world: &SimWorld, least: u8) -> ShareChange {
    ShareChange { copies: Some(world.pick(&[Some(least), Some(least), None, Some(3)])), ..ShareChange::default() }
}
