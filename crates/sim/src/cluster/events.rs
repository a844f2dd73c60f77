//! The faults that strike a cluster, and what its administrator does meanwhile.
//!
//! Any of them may overlap, but nothing is destroyed unless the cluster has just said that it would survive that.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use weft_disk::Disk;
use weft_fabric::{Leaver, NodeId};
use weft_node::Resize;
use weft_runtime::World;

use super::hosts::{VOLUME, VOLUME_BYTES};
use super::server::{Node, Run, Server};
use super::story::{NODES_MAX, NODES_MIN, Story, copies};
use crate::disk::{Faults, SimDisk};
use crate::process::Life;
use crate::{Operation, network};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Kill,
    PowerLoss,
    Blackout,
    Freeze,
    Stop,
    Partition,
    Isolation,
    CoordinatorCut,
    CoordinatorOutage,
    LateCommits,
    BadNetwork,
    Tie,
    Absence,
    Rush,
    Reboot,
    FullPool,
    MovedDisk,
    DiskErrors,
    HungDisk,
    SlowDisk,
    FullDisk,
    Rot,
    WipedDisk,
    WipedNode,
    Drain,
    NewDisk,
    NewNode,
    Copies,
    Scrub,
    PassingShare,
    HeldUpWrite,
    Growth,
}

use Event::*;

#[rustfmt::skip]
pub(crate) const OUTAGES: &[Event] = &[
    Kill, PowerLoss, Blackout, Freeze, Stop, Partition, Isolation, CoordinatorCut, CoordinatorOutage, LateCommits,
    BadNetwork, Tie, Absence, Rush,
];
#[rustfmt::skip]
pub(crate) const OTHER_EVENTS: &[Event] = &[
    Reboot, DiskErrors, HungDisk, SlowDisk, FullDisk, Rot, WipedDisk, WipedNode, Drain, NewDisk, NewNode, Copies, Scrub,
    PassingShare, FullPool, MovedDisk,
];

/// Only for a story with a volume.
pub(crate) const VOLUME_EVENTS: &[Event] = &[HeldUpWrite, Growth];

impl Story {
    pub async fn strike(self: &Rc<Self>, event: Event) -> Result<()> {
        let (cluster, world) = (&self.cluster, &self.world);
        let destroys = matches!(event, Rot | WipedDisk | WipedNode);
        if (destroys || matches!(event, Absence | HeldUpWrite)) && self.copies_min == 1 {
            return Ok(());
        } else if destroys || matches!(event, Reboot | Absence | FullPool | MovedDisk | HeldUpWrite) {
            self.recover().await.with_context(|| format!("before {event:?}"))?;
        }
        // So that it meets calls at every stage.
        let lead = Duration::from_micros(world.scaled(200..5000));
        self.users.hurry(lead + Duration::from_millis(1));
        cluster.pause(lead).await?;
        let server = self.victim();
        let disk = world.pick(&server.disks());
        tracing::info!(?event, node = server.number, id = %server.id.get(), disk = disk.name());
        match event {
            Kill | PowerLoss | Blackout | Freeze | Stop => self.interrupt(event, server),
            Partition | Isolation | CoordinatorCut | CoordinatorOutage | LateCommits | BadNetwork => {
                self.disconnect(event, server)
            }
            DiskErrors | HungDisk | SlowDisk | FullDisk => self.spoil(event, disk),
            Rot | WipedDisk | WipedNode => self.destroy(event, server, disk)?,
            Absence => self.do_without(&server).await?,
            Rush => self.users.hurry(Duration::from_millis(world.scaled(5..150))),
            FullPool => self.fill_pool().await?,
            MovedDisk => self.move_disk(server, disk).await?,
            Reboot => self.reboot(&server).await?,
            HeldUpWrite => self.hold_up_write(&server).await?,
            Tie | Drain | NewDisk | NewNode | Copies | Scrub | PassingShare | Growth => self.administer(event, server),
        }
        Ok(())
    }

    /// More often than not an owner, or the node that has just changed something.
    fn victim(&self) -> Rc<Server> {
        let (servers, owner) = (self.cluster.servers(), self.cluster.openings(self.world.pick(&self.shares)).pop());
        let owns = |server: &&Rc<Server>| server.run().zip(owner.as_ref()).is_some_and(|(a, b)| Rc::ptr_eq(&a, &b.0));
        let (owner, busiest) =
            (servers.iter().find(owns), servers.iter().max_by_key(|it| *it.coordinator.last_sent.lock()));
        let owns_volume = |it: &&Rc<Server>| it.node().is_some_and(|node| !node.open_volumes().is_empty());
        let owner = servers.iter().find(owns_volume).or(owner);
        self.world.pick(&[owner, busiest, None]).cloned().unwrap_or_else(|| self.world.pick(&servers))
    }

    /// Ends a fault after a while, or leaves that to the recovery.
    fn later(self: &Rc<Self>, undo: impl FnOnce(&Self) + 'static) {
        let (story, pause) = (self.clone(), self.world.sleep(self.span() * self.world.pick(&[1, 1, 2, 2, 4, 100])));
        let recoveries = self.recoveries.get();
        self.world.spawn(Box::pin(async move {
            pause.await;
            if story.recoveries.get() == recoveries {
                undo(&story);
            }
        }));
    }

    fn restart_later(self: &Rc<Self>, server: Rc<Server>) {
        self.later(move |story| {
            tracing::info!(node = server.number, "starts unless it runs");
            story.cluster.start(&server);
        });
    }

    fn interrupt(self: &Rc<Self>, event: Event, server: Rc<Server>) {
        let cluster = &self.cluster;
        match event {
            Kill => {
                cluster.count("kills", 1);
                server.set_life(Life::Ended);
            }
            PowerLoss => {
                cluster.count("power losses", 1);
                cluster.cut_power(&server);
            }
            Blackout => {
                cluster.count("power losses of all nodes", 1);
                for server in cluster.servers() {
                    cluster.cut_power(&server);
                    self.restart_later(server);
                }
            }
            Freeze => {
                cluster.count("freezes", 1);
                server.set_life(Life::Frozen);
                let server = server.clone();
                self.later(move |_| server.set_life(Life::Running));
            }
            _ => self.command(&server, "graceful stops", async |run, node| {
                node.catalogue.hand_over_all().await;
                node.catalogue.stop().await;
                run.process.set_life(Life::Ended);
                Ok(())
            }),
        }
        self.restart_later(server);
    }

    fn disconnect(self: &Rc<Self>, event: Event, server: Rc<Server>) {
        let (cluster, world) = (&self.cluster, &self.world);
        if matches!(event, Partition | Isolation) {
            cluster.count("partitions", 1);
            let (mut near, mut far) = (vec![server.address], Vec::new());
            for other in cluster.servers().iter().filter(|other| other.address != server.address) {
                match world.within(0..if event == Partition { 5 } else { 1 }) {
                    0..3 => far.push(other.address),
                    3 => near.push(other.address),
                    _ => {}
                }
            }
            let (cuts_out, cuts_in) = world.pick(&[(true, true), (true, true), (true, false), (false, true)]);
            let pairs = near.iter().flat_map(|&near| far.iter().map(move |&far| (near, far)));
            let cuts = pairs.flat_map(|(near, far)| [cuts_out.then_some((near, far)), cuts_in.then_some((far, near))]);
            let cuts: Vec<_> = cuts.flatten().collect();
            tracing::info!(?cuts);
            cluster.network.state().faults.cuts.extend(&cuts);
            self.later(move |story| story.cluster.network.state().faults.cuts.retain(|cut| !cuts.contains(cut)));
        }
        match event {
            Isolation | CoordinatorCut => {
                cluster.count("nodes cut off from the coordinator", 1);
                server.coordinator.set_cut_off(true);
                self.later(move |story| {
                    if story.world.one_in(2) {
                        story.cluster.coordinator.compact();
                    }
                    server.coordinator.set_cut_off(false);
                });
            }
            CoordinatorOutage => {
                cluster.count("outages of the coordinator", 1);
                cluster.coordinator.set_down(true);
                self.later(|story| story.cluster.coordinator.set_down(false));
            }
            LateCommits => {
                cluster.count("spells of late commits", 1);
                cluster.coordinator.state.lock().errors = Some(world.scaled(2..20));
                self.later(|story| story.cluster.coordinator.state.lock().errors = None);
            }
            BadNetwork => {
                cluster.count("spells of lost and late messages", 1);
                cluster.network.state().faults.mishaps = Some(world.scaled(3..100));
                self.later(|story| story.cluster.network.state().faults.mishaps = None);
            }
            _ => {}
        }
    }

    fn spoil(self: &Rc<Self>, event: Event, disk: SimDisk) {
        use Operation::*;
        let (world, mut faults) = (&self.world, Faults::default());
        disk.state().faults = Faults::default();
        match event {
            DiskErrors if world.one_in(4) => faults.is_dead = true,
            DiskErrors => {
                let operation = world.pick(&[Read, Write, FlushWrite, FlushFile, FlushDirectory, Directory]);
                faults.errors = vec![(operation, world.scaled(1..20))];
            }
            HungDisk => faults.is_hung = true,
            SlowDisk => faults.slowness_micros = Some(world.scaled(10_000..1_000_000)),
            _ => faults.foreign_bytes = disk.available_bytes().saturating_sub(world.scaled(1..1 << 20)),
        }
        self.cluster.count("disks that failed, hung, were slow or filled up", 1);
        self.users.excuses_io_errors.update(|excuses| excuses || event == DiskErrors);
        // A new disk with no room for its label cannot join.
        let cannot_join = event == FullDisk && !disk.state().medium.files.contains_key(weft_fabric::LABEL_NAME);
        self.may_lack_disks.update(|may| may || cannot_join || matches!(event, DiskErrors | HungDisk));
        tracing::info!(?faults);
        disk.state().faults = faults;
        self.later(move |_| disk.state().faults = Faults::default());
    }

    fn destroy(self: &Rc<Self>, event: Event, server: Rc<Server>, disk: SimDisk) -> Result<()> {
        let (cluster, id) = (&self.cluster, self.cluster.disk_id(&disk)?);
        if event == Rot {
            // Rot in the last append of an open extent cannot be told from a torn write without the other copy.
            let mut sealed = cluster.sealed_files(id)?;
            sealed.retain(|name, _| disk.state().medium.files.contains_key(name));
            for _ in (0..self.world.scaled(1..30)).filter(|_| !sealed.is_empty()) {
                disk.state().medium.flip_bit(&self.world, |name| sealed.contains_key(name));
                cluster.count("bits flipped", 1);
                self.has_rot.set(true);
            }
            return Ok(());
        }
        cluster.cut_power(&server);
        let leaver = if event == WipedDisk {
            cluster.count("disks wiped", 1);
            server.disks.borrow_mut().retain(|other| other.device() != disk.device());
            server.disks.borrow_mut().push(cluster.new_disk());
            Leaver::Disk(id)
        } else {
            cluster.count("nodes wiped", 1);
            server.disks().iter().for_each(|disk| *disk.state() = Default::default());
            Leaver::Node(server.id.replace(NodeId(self.world.random())))
        };
        self.lost.borrow_mut().push(leaver);
        self.restart_later(server);
        Ok(())
    }

    /// To another node, which may have the other copies of what it holds.
    async fn move_disk(self: &Rc<Self>, from: Rc<Server>, disk: SimDisk) -> Result<()> {
        let to = self.world.pick(&self.cluster.servers());
        if from.disks().len() > 1 {
            self.cluster.count("disks moved", 1);
            self.cluster.cut_power(&from);
            // While its node has a lease, the disk is taken for a copy.
            self.cluster.pause(Duration::from_secs(3)).await?;
            from.disks.borrow_mut().retain(|other| other.device() != disk.device());
            to.disks.borrow_mut().push(disk.clone());
            self.cluster.cut_power(&to);
            self.cluster.start(&to);
            self.cluster.eventually("a moved disk is in use", async || self.cluster.disk_id(&disk)).await?;
            self.restart_later(from);
        }
        Ok(())
    }

    fn administer(self: &Rc<Self>, event: Event, server: Rc<Server>) {
        let (cluster, world) = (self.cluster.clone(), &self.world);
        let (desk, share, servers) =
            (world.pick(&cluster.servers()), world.pick(&self.shares), cluster.servers().len());
        match event {
            Tie => {
                let home = (!world.one_in(4)).then(|| world.pick(&cluster.servers()).id.get());
                self.command(&desk, "ties", async move |_, node| Ok(node.catalogue.tie(&share.parse()?, home).await?));
            }
            Copies => {
                let change = copies(world, self.copies_min);
                let set = async move |_: &Run, node: Node| Ok(node.catalogue.set(&share.parse()?, change).await?);
                self.command(&desk, "changes of copies", set);
            }
            Growth => {
                let resize = Resize { size_bytes: VOLUME_BYTES + world.monotonic().as_secs() * 4096, shrink: false };
                let grow =
                    async move |_: &Run, it: Node| Ok(it.catalogue.resize_volume(&VOLUME.parse()?, resize).await?);
                self.command(&desk, "volumes grown", grow);
            }
            Scrub => self.command(&desk, "scrubs", async |_, node| Ok(node.fabric.start_scrubbing().await?)),
            PassingShare => {
                let (change, stay) = (copies(world, self.copies_min), self.span());
                self.command(&desk, "shares made and deleted", async move |run, node| {
                    let created = node.catalogue.create("passing".parse()?, change).await;
                    run.world.sleep(stay).await;
                    Ok(node.catalogue.delete(&"passing".parse()?).await.and(created)?)
                });
            }
            NewNode if servers < NODES_MAX => {
                cluster.count("nodes added", 1);
                cluster.add_server(1);
            }
            NewDisk if server.disks().len() < 3 => {
                let disk = cluster.new_disk();
                self.may_lack_disks.set(true);
                server.disks.borrow_mut().push(disk.clone());
                self.command(&server, "disks added", async move |run, node| {
                    Ok(node.fabric.add_disk(cluster.disk_config(&disk, run)).await.map(drop)?)
                });
            }
            Drain => {
                let spare_disk = server.disks().get(1).and_then(|disk| cluster.disk_id(disk).ok()).map(Leaver::Disk);
                let spare_node = (servers > NODES_MIN).then(|| Leaver::Node(server.id.get()));
                if let Some(leaver) = self.draining.get() {
                    self.command(&desk, "drains called off", async move |_, it| Ok(it.fabric.resume(leaver).await?));
                } else if let Some(leaver) = spare_disk.filter(|_| world.one_in(2)).or(spare_node).or(spare_disk) {
                    self.draining.set(Some(leaver));
                    self.command(&desk, "drains", async move |_, node| Ok(node.fabric.drain(leaver).await?));
                }
            }
            _ => {}
        }
    }

    /// Runs on the server if that is up. Among faults it may fail, but it must end.
    fn command(
        &self,
        server: &Server,
        event: &'static str,
        work: impl AsyncFnOnce(&Run, Node) -> Result<()> + 'static,
    ) {
        let (Some(run), Some(node)) = (server.run(), server.node()) else { return };
        let (cluster, command) = (self.cluster.clone(), self.commands.clone());
        run.world.clone().spawn(Box::pin(async move {
            let outcome = work(&run, node).await;
            tracing::info!(event, outcome = ?outcome.as_ref().map_err(ToString::to_string));
            cluster.count(event, outcome.is_ok().into());
            drop(command);
        }));
    }

    pub fn end_faults(&self) {
        let cluster = &self.cluster;
        self.recoveries.update(|count| count + 1);
        cluster.network.state().faults = network::Faults::default();
        cluster.coordinator.state.lock().errors = None;
        cluster.coordinator.set_down(false);
        for server in cluster.servers() {
            server.coordinator.set_cut_off(false);
            server.disks().iter().for_each(|disk| disk.state().faults = Faults::default());
            server.set_life(Life::Running);
            cluster.start(&server);
        }
    }
}
