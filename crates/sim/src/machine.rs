//! A server: its disks and coordinator, which last, and the node that runs on them until it is killed.

use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use weft_fabric::{Access, Class, Copies, DiskConfig, Fabric, Options, ShardId};
use weft_fs::Fs;
use weft_shard::{Config, Engine};

use crate::SimWorld;
use crate::coordinator::SimCoordinator;
use crate::disk::SimDisk;
use crate::world::Executor;

#[derive(Clone)]
pub struct Setup {
    pub disks: u64,
    pub disk_bytes: u64,
    /// Whether `disk_bytes` is the node's limit on a larger host file system, or that file system's size.
    pub is_capped: bool,
    pub copies: Copies,
    pub shares: u64,
    pub config: Config,
}

impl Setup {
    /// One share on one roomy disk, tuned as shipped.
    pub fn plain() -> Self {
        let config = Config::for_memory(256 << 20);
        Self { disks: 1, disk_bytes: 4 << 30, is_capped: true, copies: Copies::Auto, shares: 1, config }
    }

    /// So small that everything the engine does happens often.
    pub(crate) fn cramped(world: &SimWorld, disks: u64) -> Self {
        Self {
            disks,
            disk_bytes: world.within(12..24) << 20,
            is_capped: world.one_in(2),
            copies: world.pick(&[Copies::Auto, Copies::Auto, Copies::Exactly(1), Copies::Exactly(3)]),
            shares: world.pick(&[1, 1, 2]),
            config: Config {
                memory_bytes: world.scaled(256 << 10..16 << 20),
                overlay_bytes: world.scaled(4 << 10..64 << 10),
                replay_bytes: world.scaled(256 << 10..4 << 20),
                dirty_bytes: world.scaled(64 << 10..2 << 20),
                page_bytes: world.scaled(256..4096) as usize,
                large_write_bytes: world.scaled(8 << 10..256 << 10) as usize,
                runs_max: world.within(2..9) as usize,
            },
        }
    }
}

pub struct Node {
    pub fabric: Arc<Fabric>,
    pub engine: Arc<Engine>,
    pub shares: Vec<Arc<Fs>>,
}

impl Node {
    /// Makes those that are new, and takes over from those that are open.
    pub(crate) async fn open_shares(&mut self, count: u64, copies: Copies) -> Result<()> {
        self.shares.clear();
        for id in 1..=count {
            let shard = self.engine.create(ShardId(id), copies).await.context("opening a shard")?;
            self.shares.push(Fs::open(shard).await.context("opening a file system")?);
        }
        Ok(())
    }

    /// Makes all that has been answered durable.
    pub(crate) async fn flush(&self) -> Result<()> {
        try_join_all(self.shares.iter().map(|fs| fs.shard().flush())).await?;
        Ok(())
    }

    /// What `weft check` would report as problems.
    pub async fn check(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for fs in &self.shares {
            problems.extend(fs.shard().check().await.problems);
            problems.extend(fs.check().await);
        }
        problems
    }
}

/// A thread can have only one at a time.
pub struct Machine {
    pub world: SimWorld,
    pub(crate) setup: Setup,
    /// Those that the node is given.
    pub(crate) disks: Vec<SimDisk>,
    pub(crate) coordinator: SimCoordinator,
    executor: Executor,
}

impl Machine {
    pub fn new(world: SimWorld, setup: Setup) -> Self {
        let host_bytes = setup.disk_bytes * if setup.is_capped { 4 } else { 1 };
        let disks = (0..setup.disks).map(|device| SimDisk::new(world.clone(), device, host_bytes)).collect();
        let coordinator = SimCoordinator::embedded(world.clone());
        Self { executor: Executor::new(world.clone()), world, setup, disks, coordinator }
    }

    /// Starts a node and opens its shares.
    pub fn boot(&self, access: Access) -> impl Future<Output = Result<Node>> + use<> {
        let (world, coordinator) = (Arc::new(self.world.clone()), Arc::new(self.coordinator.clone()));
        let Setup { disk_bytes, is_capped, copies, shares: count, config, .. } = self.setup.clone();
        let size_bytes = is_capped.then_some(disk_bytes);
        let disks =
            self.disks.iter().map(|disk| DiskConfig { disk: Arc::new(disk.clone()), class: Class::Fast, size_bytes });
        let disks = disks.collect();
        async move {
            let fabric = Fabric::open(world.clone(), coordinator, disks, Options::new(access))
                .await
                .context("opening the fabric")?;
            let engine = Engine::start(world, fabric.clone(), config);
            let mut node = Node { fabric, engine, shares: Vec::new() };
            node.open_shares(count, copies).await?;
            Ok(node)
        }
    }

    /// Runs `main` beside the node's tasks. Gives `None` if the time for a crash came first, and an error if it hangs.
    pub fn run_until_crash<T>(&mut self, main: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        self.executor.run(pin!(main))?.transpose()
    }

    /// Runs `main` to its end, and calls off any crash that was due.
    pub fn run<T>(&mut self, main: impl Future<Output = Result<T>>) -> Result<T> {
        self.world.crash_after(None);
        self.run_until_crash(main)?.context("a crash was set off")
    }

    /// Ends the process, whose [`Node`] must have been dropped. The disks keep what they have not flushed.
    pub fn kill(&mut self) {
        self.executor.kill();
    }

    pub fn lose_power(&mut self) {
        self.kill();
        self.disks.iter().for_each(|disk| disk.state().medium.lose_power(&self.world));
    }
}

#[cfg(test)]
mod tests {
    use weft_fs::{CreateMode, NewAttributes, ROOT};

    use super::*;
    use crate::call::root;

    #[test]
    fn the_only_disk_is_waited_for_however_slow_it_is() {
        let mut machine = Machine::new(SimWorld::new(0), Setup { disks: 1, ..Setup::plain() });
        let node = machine.run(machine.boot(Access::ReadWrite)).unwrap();
        machine.disks[0].state().faults.slowness_micros = Some(4_000_000);
        let work = async {
            for name in b'a'..=b'z' {
                node.shares[0]
                    .create(&root(), None, ROOT, &[name], CreateMode::Guarded, &NewAttributes::default())
                    .await?;
                anyhow::ensure!(node.fabric.places() == 1, "the disk is avoided");
            }
            Ok(())
        };
        machine.run(work).unwrap();
    }
}
