//! The stories that the simulation plays, and what must hold in each.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use weft_disk::Disk;
use weft_fabric::{Access, Copies, DiskState, ShardId};
use weft_fs::{Error, Kind, Stability};
use weft_runtime::World;

use crate::model::{Action, Data};
use crate::trial::{Trial, is_io_error};
use crate::workload::random_data;
use crate::{Node, Operation, Setup, SimWorld, Tally, cluster};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Scenario {
    /// Power losses and kills at any moment lose nothing that was promised
    PowerLoss,
    /// Nor do errors from disks and the coordinator, followed by a crash
    IoErrors,
    /// Flipped bits give right data from another copy, or an error
    BitRot,
    /// With two copies a disk may die, go missing or be wiped, and writes go on
    DiskLoss,
    /// A full pool refuses writes, still reads and deletes, and gets its space back
    FullPool,
    /// Deleting a share, however often it is cut short, removes all of it and nothing else
    Deletion,
    /// While nodes crash, freeze and are cut off, a cluster's answers are linearizable and nothing is lost
    Failover,
    /// The same while disks fail too, nodes are wiped and an administrator works; then the cluster heals
    Cluster,
    /// All that with a volume, whose hosts give up on requests and turn to other nodes: no write lands late
    Volumes,
    /// A volume and the data that it reads follow its client, and stay where they must
    Locality,
    /// A flood on one volume leaves a neighbour its latency, or its half of the disks
    Fairness,
    /// Data, owners and repair spread evenly over 64 nodes
    Scale,
    /// The same over 16
    SmallScale,
}

/// A promise that the simulated world breaks, as if the engine had left a safeguard out. Some seeds must then fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Disks report success for this kind of flush without doing it.
    IgnoredFlush(Operation),
    /// An owner hears that a replica has obeyed when it has refused.
    IgnoredFences,
    /// Leases end far sooner than their holders are told.
    ShortLeases,
    /// The network answers an append before it has delivered it.
    EarlyAnswers,
    /// A node takes every connection of a volume's hosts for open.
    UnheardCloses,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub tally: Tally,
    /// Equal for equal seeds.
    pub trace: u64,
}

/// For what the node must do unaided, in virtual time.
const PATIENCE_SECONDS: u64 = 120;
/// Most seeds shrink the tuning, but the values that ship must work too.
const SEEDS_PER_SHIPPED_TUNING: u64 = 16;
const NO_EXCUSE: fn(&anyhow::Error) -> bool = |_| false;

impl Scenario {
    pub fn run(self, seed: u64, sabotage: Option<Sabotage>) -> Result<Outcome> {
        let world = SimWorld::new(seed);
        let alone = |play| self.run_alone(&world, seed, sabotage, play);
        let tally = match self {
            Self::PowerLoss => alone(power_loss),
            Self::IoErrors => alone(io_errors),
            Self::BitRot => alone(bit_rot),
            Self::DiskLoss => alone(disk_loss),
            Self::FullPool => alone(full_pool),
            Self::Deletion => alone(deletion),
            Self::Failover => cluster::endure(&world, cluster::OUTAGES, sabotage),
            Self::Cluster => cluster::endure(&world, &[cluster::OUTAGES, cluster::OTHER_EVENTS].concat(), sabotage),
            Self::Volumes => {
                use cluster::{OTHER_EVENTS, OUTAGES, VOLUME_EVENTS};
                let events = [OUTAGES, OUTAGES, OTHER_EVENTS, VOLUME_EVENTS, VOLUME_EVENTS].concat();
                cluster::endure(&world, &events, sabotage)
            }
            Self::Locality => cluster::locality(&world),
            Self::Fairness => cluster::fairness(&world),
            Self::Scale => cluster::scale(&world, 64),
            Self::SmallScale => cluster::scale(&world, 16),
        };
        Ok(Outcome { tally: tally?, trace: world.trace() })
    }

    fn run_alone(
        self,
        world: &SimWorld,
        seed: u64,
        sabotage: Option<Sabotage>,
        play: fn(&mut Trial) -> Result<()>,
    ) -> Result<Tally> {
        let mut setup = Setup::cramped(world, world.within(if self == Self::DiskLoss { 2..4 } else { 1..4 }));
        if self == Self::DiskLoss {
            setup.copies = Copies::Auto;
        }
        if seed % SEEDS_PER_SHIPPED_TUNING == SEEDS_PER_SHIPPED_TUNING - 1 {
            setup.config = Setup::plain().config;
        }
        let mut trial = Trial::new(world, setup);
        if let Some(Sabotage::IgnoredFlush(flush)) = sabotage {
            trial.machine.disks.iter().for_each(|disk| disk.state().faults.ignored_flush = Some(flush));
        }
        play(&mut trial)?;
        Ok(trial.into_tally())
    }
}

fn power_loss(trial: &mut Trial) -> Result<()> {
    let world = trial.world.clone();
    for round in 0..world.within(3..7) {
        let mut play = || {
            let mut node = trial.start().context("start")?;
            if world.one_in(8) {
                world.pick(&trial.machine.disks).remove_recycled_files();
            }
            trial.work_a_while(&node, NO_EXCUSE)?;
            if world.one_in(4) {
                trial.resume(&mut node, world.one_in(2)).context("resuming")?;
                trial.work_a_while(&node, NO_EXCUSE)?;
            }
            if world.one_in(8) {
                // Idle streams seal themselves, and the cleaner tidies up.
                world.crash_after(Some(world.scaled(10..3000)));
                trial.machine.run_until_crash(world.sleep(Duration::from_secs(40)).map(Ok))?;
            }
            ensure!(has_all_disks(&node), "a sound disk was retired: {:?}", node.fabric.disks());
            trial.crash(Some(node));
            anyhow::Ok(())
        };
        play().with_context(|| format!("round {round}"))?;
    }
    carry_on(trial)
}

fn has_all_disks(node: &Node) -> bool {
    node.fabric.disks().iter().all(|disk| disk.state == DiskState::Healthy)
}

/// Every scenario ends with a node that works, and whose clean stop keeps everything.
fn carry_on(trial: &mut Trial) -> Result<()> {
    let node = trial.start().context("last start but one")?;
    trial.work(&node, 5, NO_EXCUSE).context("last round")?;
    trial.come_to_rest(node)?;
    trial.start().context("last start").map(drop)
}

fn io_errors(trial: &mut Trial) -> Result<()> {
    use Operation::*;
    let world = trial.world.clone();
    for round in 0..3 {
        let mut node = trial.start().with_context(|| format!("start {round}"))?;
        for disk in &trial.machine.disks {
            let operation = world.pick(&[Read, Write, FlushWrite, FlushFile, FlushDirectory, Directory]);
            disk.state().faults.errors = vec![(operation, world.scaled(5..500))];
        }
        trial.machine.coordinator.state.lock().errors = world.one_in(3).then(|| world.scaled(10..200));
        trial.work_a_while(&node, is_io_error).with_context(|| format!("round {round}"))?;
        trial.machine.disks.iter().for_each(|disk| disk.state().faults.errors.clear());
        trial.machine.coordinator.state.lock().errors = None;
        if world.one_in(2) && has_all_disks(&node) {
            trial.resume(&mut node, true).with_context(|| format!("reopening after round {round}"))?;
            trial.work_a_while(&node, is_io_error)?;
        }
        trial.crash(Some(node));
    }
    carry_on(trial)
}

fn bit_rot(trial: &mut Trial) -> Result<()> {
    let node = trial.start()?;
    trial.work(&node, trial.world.within(20..120), NO_EXCUSE)?;
    let has_spare_copy = trial.health(&node)?.failures_survived > 0;
    trial.come_to_rest(node)?;
    let disk = trial.world.pick(&trial.machine.disks);
    for _ in 0..trial.world.scaled(1..if has_spare_copy { 100 } else { 10 }) {
        disk.state().medium.flip_bit(&trial.world, |_| true);
        trial.tally.add("bits flipped", 1);
    }
    if has_spare_copy {
        return carry_on(trial);
    }
    for _ in 0..2 {
        let boot = trial.machine.boot(Access::ReadWrite);
        let Ok(node) = trial.machine.run(async { Ok(boot.await) })? else {
            trial.tally.add("starts refused for damage", 1);
            break;
        };
        verify_despite_damage(trial, &node)?;
        // Merging and cleaning must not turn damage into wrong bytes either.
        trial.work(&node, 60, is_io_error)?;
        if node.shares.iter().any(|fs| fs.shard().failure().is_some()) {
            trial.tally.add("shards stopped by damage", 1);
            break;
        }
        trial.come_to_rest(node)?;
    }
    Ok(())
}

fn verify_despite_damage(trial: &mut Trial, node: &Node) -> Result<()> {
    let errors = Cell::new(0);
    let excuse = |error| {
        errors.set(errors.get() + 1);
        if let Error::Io(_) = error { Ok(()) } else { Err(error) }
    };
    match trial.verify(node, excuse) {
        Err(error) if is_io_error(&error) => errors.set(errors.get() + 1),
        verified => verified?,
    }
    trial.tally.add("reads refused for damage", errors.get());
    let problems = trial.machine.run(async { Ok(node.check().await) })?;
    ensure!(errors.get() == 0 || !problems.is_empty(), "the checker missed damage that a read met");
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Dead,
    Missing,
    Wiped,
}

fn disk_loss(trial: &mut Trial) -> Result<()> {
    let (world, mut healthy) = (trial.world.clone(), trial.machine.disks.clone());
    let mut node = trial.start()?;
    loop {
        let victim = healthy.swap_remove(world.within(0..healthy.len() as u64) as usize);
        if world.one_in(2) {
            let (doomed, pause) = (victim.clone(), world.sleep(Duration::from_micros(world.scaled(1000..3_000_000))));
            world.spawn(Box::pin(async move {
                pause.await;
                doomed.state().faults.is_dead = true;
            }));
        }
        trial.work_a_while(&node, NO_EXCUSE)?;
        trial.crash(Some(node));
        trial.tally.add("disks that died at work", victim.state().faults.is_dead.into());
        let (fate, all_disks) = (world.pick(&[Fate::Dead, Fate::Missing, Fate::Wiped]), trial.machine.disks.clone());
        match fate {
            Fate::Dead => victim.state().faults.is_dead = true,
            Fate::Missing => trial.machine.disks.retain(|disk| disk.device() != victim.device()),
            Fate::Wiped => *victim.state() = Default::default(),
        }
        trial.tally.add("disks lost", 1);
        node = trial.start().context("start without a disk")?;
        trial.work(&node, 20, NO_EXCUSE).context("work without a disk")?;
        if fate != Fate::Wiped && world.one_in(2) {
            trial.crash(Some(node));
            victim.state().faults.is_dead = false;
            trial.machine.disks = all_disks;
            healthy.push(victim);
            trial.tally.add("disks that came back stale", 1);
            node = trial.start().context("start with the disk back")?;
        } else if healthy.len() == 1 {
            trial.crash(Some(node));
            return carry_on(trial);
        }
        let is_repaired = async || node.fabric.health().await.failures_survived > 0;
        let repaired = trial.wait_until("everything has two copies again", PATIENCE_SECONDS, is_repaired);
        repaired.with_context(|| format!("{:?} of {:?}", trial.health(&node), node.fabric.disks()))?;
        trial.tally.add("pools repaired", 1);
    }
}

fn deletion(trial: &mut Trial) -> Result<()> {
    let doomed = ShardId(2);
    trial.machine.setup.shares = 2;
    let mut node = trial.start()?;
    trial.work_a_while(&node, NO_EXCUSE)?;
    trial.machine.setup.shares = 1;
    trial.clients = trial.clients.drain(..).step_by(2).collect();
    loop {
        trial.world.crash_after(Some(trial.world.scaled(5..2000)));
        let deleted = trial.machine.run_until_crash(async { Ok(node.engine.delete(doomed).await?) })?;
        trial.crash(Some(node));
        if deleted.is_some() {
            break;
        }
        trial.tally.add("crashes in a deletion", 1);
        node = trial.start()?;
    }
    for disk in &trial.machine.disks {
        let is_left = |name: &&String| name.starts_with(&doomed.to_string()) && name.ends_with(".extent");
        let left = disk.state().medium.files.keys().find(is_left).cloned();
        ensure!(left.is_none(), "{left:?} is still there");
    }
    carry_on(trial)
}

fn full_pool(trial: &mut Trial) -> Result<()> {
    let node = trial.start()?;
    if !trial.machine.setup.is_capped {
        for disk in &trial.machine.disks {
            let bytes = disk.available_bytes() / 4;
            disk.state().faults.foreign_bytes = bytes;
        }
        trial.tally.add("hosts filled by others", 1);
    }
    fill(trial, &node)?;
    trial.crash(Some(node));

    let node = trial.start().context("start when full")?;
    empty(trial, &node)?;
    fill(trial, &node).context("second fill")?;
    empty(trial, &node)?;
    trial.crash(Some(node));
    carry_on(trial)
}

/// Deletes what [`fill`] wrote, and waits for the space.
fn empty(trial: &mut Trial, node: &Node) -> Result<()> {
    let (fs, client) = (node.share_of(0), &mut trial.clients[0]);
    trial.machine.run(async {
        for path in client.tree.names.clone().into_keys() {
            client.perform(fs, path, Action::Remove).await.context("deleting")?;
        }
        Ok(())
    })?;
    let space = || fs.shard().space();
    trial.wait_until("the space is back", PATIENCE_SECONDS, async || space().used_bytes < space().total_bytes / 4)
}

/// Writes big files and then tiny ones, each until the pool refuses, which it must not do much before `df` says so.
fn fill(trial: &mut Trial, node: &Node) -> Result<()> {
    let (fs, client, world) = (node.share_of(0), &mut trial.clients[0], &trial.world);
    trial.machine.run(async {
        let (mut names, mut stored_bytes) = (0..u16::MAX / 2, 0);
        for file_bytes in [world.scaled(100_000..600_000), world.scaled(300..3000)] {
            loop {
                let path = vec![names.next().context("the pool never fills")?];
                let write = Action::Write(0, random_data(world, file_bytes), Stability::Stable);
                let make = Action::Make(Kind::File, Data::default());
                if !client.perform(fs, path.clone(), make).await? || !client.perform(fs, path, write).await? {
                    break;
                }
                stored_bytes += file_bytes;
            }
        }
        let pool_bytes = fs.shard().space().total_bytes;
        ensure!(stored_bytes > pool_bytes * 3 / 4, "a pool of {pool_bytes} bytes was full after {stored_bytes}");
        Ok(())
    })
}
