//! A machine with clients, and the steps that scenarios are made of.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use weft_fabric::{Access, Health};
use weft_fs::{Error, Fs};
use weft_runtime::World;
use weft_shard::Statistics;

use crate::client::Client;
use crate::{Machine, Node, Setup, SimWorld, Tally};

/// Starts that are cut short in a row.
const INTERRUPTED_STARTS_MAX: u32 = 3;

pub(crate) struct Trial {
    pub world: SimWorld,
    pub machine: Machine,
    pub clients: Vec<Client>,
    pub tally: Tally,
    is_formatted: bool,
}

impl Node {
    pub(crate) fn share_of(&self, client: usize) -> &Fs {
        &self.shares[client % self.shares.len()]
    }
}

/// Whether the file system said that it could not do its job, which is not the same as doing it wrongly.
pub(crate) fn is_io_error(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Io(_) | Error::Unavailable(_)))
}

impl Trial {
    pub fn new(world: &SimWorld, setup: Setup) -> Self {
        let clients = (0..world.within(2..7) as u16).map(|number| Client::new(world.clone(), number)).collect();
        let machine = Machine::new(world.clone(), setup);
        Self { world: world.clone(), machine, clients, tally: Tally::default(), is_formatted: false }
    }

    /// Starts the node, often after crashing it on the way, and checks all that it holds.
    pub fn start(&mut self) -> Result<Node> {
        if self.is_formatted && self.world.one_in(6) {
            self.check_offline().context("offline check")?;
        }
        for _ in (0..INTERRUPTED_STARTS_MAX).take_while(|_| self.world.one_in(2)).collect::<Vec<_>>() {
            self.world.crash_after(Some(self.world.within(10..200)));
            let node = self.machine.run_until_crash(self.machine.boot(Access::ReadWrite))?;
            self.tally.add(
                if self.is_formatted { "crashes in recovery" } else { "crashes in the first start" },
                node.is_none().into(),
            );
            self.crash(node);
        }
        let node = self.machine.run(self.machine.boot(Access::ReadWrite))?;
        self.is_formatted = true;
        self.verify(&node, Err)?;
        self.check(&node)?;
        Ok(node)
    }

    pub fn verify(&mut self, node: &Node, on_damage: impl Fn(Error) -> Result<(), Error>) -> Result<()> {
        let verified =
            self.clients.iter_mut().enumerate().map(|(index, client)| client.verify(node.share_of(index), &on_damage));
        self.machine.run(try_join_all(verified)).map(drop)
    }

    fn check(&mut self, node: &Node) -> Result<()> {
        let problems = self.machine.run(async { Ok(node.check().await) })?;
        ensure!(problems.is_empty(), "the checker found {problems:?}");
        Ok(())
    }

    fn check_offline(&mut self) -> Result<()> {
        let changes = |machine: &Machine| {
            machine.coordinator.state.lock().revision
                + machine.disks.iter().map(|disk| disk.state().changes).sum::<u64>()
        };
        let before = changes(&self.machine);
        let node = self.machine.run(self.machine.boot(Access::ReadOnly))?;
        self.check(&node)?;
        drop(node);
        self.machine.kill();
        ensure!(changes(&self.machine) == before, "it wrote something");
        self.tally.add("offline checks", 1);
        Ok(())
    }

    /// Has every client make up to `calls` calls, unless a crash comes first. Clients that `is_excused` stop early.
    pub fn work(&mut self, node: &Node, calls: u64, is_excused: fn(&anyhow::Error) -> bool) -> Result<()> {
        let pool_bytes = node.shares[0].shard().space().total_bytes;
        let budget_bytes = pool_bytes / self.world.within(2..8) / self.clients.len() as u64;
        let clients = self.clients.iter_mut().enumerate().map(async |(index, client)| {
            match client.work(node.share_of(index), calls, budget_bytes).await {
                Err(error) if is_excused(&error) => client.tally.add("clients stopped by an I/O error", 1),
                other => other?,
            }
            Ok(())
        });
        self.machine.run_until_crash(try_join_all(clients)).map(drop)
    }

    /// Works until a random step of I/O, where the clients' calls are dropped. Cleaning is too brief to be left to chance.
    pub fn work_a_while(&mut self, node: &Node, is_excused: fn(&anyhow::Error) -> bool) -> Result<()> {
        self.world.crash_after(Some(self.world.within(1..self.world.pick(&[300, 5000, 10_000]))));
        let (world, engine, is_working) = (self.world.clone(), node.engine.clone(), Arc::new(()));
        let (round, cleanings) =
            (Arc::downgrade(&is_working), engine.statistics().cleanings.ended + world.within(0..40));
        self.world.spawn(Box::pin(async move {
            while round.strong_count() > 0 {
                if engine.statistics().cleanings.ended > cleanings {
                    return world.crash_after(Some(world.scaled(1..200)));
                }
                world.sleep(Duration::from_millis(2)).await;
            }
        }));
        self.work(node, 1000, is_excused)
    }

    /// Goes on without a restart: as if the clients had reconnected, or else with the shards opened anew.
    pub fn resume(&mut self, node: &mut Node, reopens: bool) -> Result<()> {
        if reopens {
            let Setup { shares, copies, .. } = self.machine.setup;
            self.machine.run(node.open_shares(shares, copies))?;
        } else {
            self.machine.run(node.flush())?;
            self.clients.iter_mut().for_each(Client::expect_no_loss);
        }
        self.tally.add(if reopens { "takeovers" } else { "reconnections" }, 1);
        self.verify(node, Err)
    }

    /// A power loss, or a kill whose unflushed writes are left for a later power loss.
    pub fn crash(&mut self, node: Option<Node>) {
        if let Some(node) = node {
            self.count(&node);
        }
        if self.world.one_in(4) {
            self.tally.add("kills", 1);
            self.machine.kill();
        } else {
            self.tally.add("power losses", 1);
            self.machine.lose_power();
        }
        self.world.shift_clock(self.world.within(0..2000) as i64 - 1000);
    }

    /// Stops cleanly, or commits and stays idle for so long that even the last append is known to be whole. Then crashes.
    pub fn come_to_rest(&mut self, node: Node) -> Result<()> {
        let world = self.world.clone();
        self.machine.run(async {
            if world.one_in(2) {
                node.engine.stop().await;
            } else {
                node.flush().await?;
                world.sleep(Duration::from_secs(3)).await;
            }
            Ok(())
        })?;
        self.clients.iter_mut().for_each(Client::expect_no_loss);
        self.crash(Some(node));
        Ok(())
    }

    /// Looks once a second, for at most `seconds`.
    pub fn wait_until(&mut self, what: &str, seconds: u64, holds: impl AsyncFn() -> bool) -> Result<()> {
        let world = self.world.clone();
        self.machine.run(async {
            for _ in 0..seconds {
                if holds().await {
                    return Ok(());
                }
                world.sleep(Duration::from_secs(1)).await;
            }
            bail!("waited {seconds} s in vain until {what}")
        })
    }

    pub fn health(&mut self, node: &Node) -> Result<Health> {
        self.machine.run(node.fabric.health().map(Ok))
    }

    /// Notes what the node has done, and is doing at the moment.
    fn count(&mut self, node: &Node) {
        let Statistics { checkpoints, merges, cleanings, page_misses, tree_height_max, .. } = node.engine.statistics();
        for (activity, ended, interrupted) in [
            (checkpoints, "checkpoints", "crashes in a checkpoint"),
            (merges, "merges", "crashes in a merge"),
            (cleanings, "extents cleaned", "crashes in cleaning"),
        ] {
            self.tally.add(ended, activity.ended);
            self.tally.add(interrupted, activity.running.min(1));
        }
        self.tally.add("index pages missed", page_misses);
        self.tally.add("runs with trees of three levels or more", (tree_height_max >= 3).into());
        self.tally
            .add("reads healed from another copy", node.fabric.health().now_or_never().map_or(0, |it| it.healed_reads));
    }

    pub fn into_tally(mut self) -> Tally {
        self.clients.iter().for_each(|client| self.tally.merge(&client.tally));
        self.tally.add("files recycled", self.machine.disks.iter().map(|disk| disk.state().recycled_files).sum());
        self.tally
    }
}
