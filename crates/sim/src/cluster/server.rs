//! One of a cluster's machines: its disks and address, which last, and the process that runs on them.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use weft_fabric::{Access, Class, DiskConfig, Fabric, NodeId, Options, Peering};
use weft_fs::Fs;
use weft_node::Catalogue;
use weft_runtime::World;
use weft_shard::Engine;
use weft_volume::Volume;

use super::Cluster;
use crate::disk::SimDisk;
use crate::process::{Life, Process};
use crate::{SimCoordinator, SimWorld};

const RETRIES_BYTES: u64 = 1 << 20;
const OPENINGS_MAX: usize = 2;
/// As a service manager's, after a start has failed.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Server {
    pub number: usize,
    pub id: Cell<NodeId>,
    pub address: SocketAddr,
    pub rack: Option<String>,
    pub disks: RefCell<Vec<SimDisk>>,
    pub coordinator: SimCoordinator,
    pub run: RefCell<Option<Rc<Run>>>,
}

/// One process.
pub(super) struct Run {
    pub process: Arc<Process>,
    pub world: SimWorld,
    /// Once it has started.
    pub node: OnceCell<Node>,
}

#[derive(Clone)]
pub(super) struct Node {
    pub fabric: Arc<Fabric>,
    pub catalogue: Arc<Catalogue>,
}

impl Run {
    /// The share's file system, if this process has it open, whether or not it still should.
    pub fn share(&self, name: &str) -> Option<Arc<Fs>> {
        let shares = self.node.get()?.catalogue.shares.list();
        shares.iter().find(|share| share.name == name).map(|share| share.fs.clone())
    }
}

impl Node {
    pub fn open_volumes(&self) -> Vec<Arc<Volume>> {
        self.catalogue.volumes.list().iter().filter_map(|listing| listing.volume()).collect()
    }
}

impl Server {
    pub fn run(&self) -> Option<Rc<Run>> {
        self.run.borrow().clone().filter(|run| run.process.life() != Life::Ended)
    }

    pub fn node(&self) -> Option<Node> {
        self.run()?.node.get().cloned()
    }

    pub fn disks(&self) -> Vec<SimDisk> {
        self.disks.borrow().clone()
    }

    pub fn set_life(&self, life: Life) {
        self.run().inspect(|run| run.process.set_life(life));
    }
}

impl Cluster {
    /// Does nothing if it runs.
    pub(super) fn start(self: &Rc<Self>, server: &Rc<Server>) {
        if server.run().is_some() {
            return;
        }
        self.network.state().faults.silent.remove(&server.address);
        let process = Process::new(&self.world, server.number);
        let run = Rc::new(Run { world: self.world.of(process.clone()), process, node: OnceCell::new() });
        server.run.replace(Some(run.clone()));
        let (cluster, server) = (self.clone(), server.clone());
        run.world.clone().spawn(Box::pin(async move {
            let Err(error) = cluster.boot(&server, &run).await else { return };
            tracing::info!(%error, "the start has failed");
            if let Some(weft_fabric::Error::Refused(_)) = error.downcast_ref() {
                cluster.fail(anyhow!("node {} refuses to start: {error}", server.number));
            }
            run.world.sleep(RESTART_PAUSE).await;
            server.set_life(Life::Ended);
            cluster.start(&server);
        }));
    }

    async fn boot(&self, server: &Server, run: &Run) -> Result<()> {
        let (world, coordinator) = (Arc::new(run.world.clone()), Arc::new(server.coordinator.clone()));
        let network = self.network.bind(server.address, run.process.clone());
        let peering = Peering {
            node: server.id.get(),
            address: server.address,
            network: network.clone(),
            leases: coordinator.clone(),
        };
        let options = Options {
            name: format!("node{}", server.number),
            rack: server.rack.clone(),
            peering: Some(peering),
            repair_after: self.layout.repair_after,
            ..Options::new(Access::ReadWrite)
        };
        let disks = server.disks().iter().map(|disk| self.disk_config(disk, run)).collect();
        let fabric = Fabric::open(world.clone(), coordinator, disks, options).await?;
        world.spawn(Box::pin(Fabric::keep_alive(Arc::downgrade(&fabric), async || ())));
        let engine = Engine::start(world.clone(), fabric.clone(), self.layout.config.clone());
        let catalogue = Catalogue::open(world, fabric.clone(), engine, RETRIES_BYTES, OPENINGS_MAX).await?;
        catalogue.join(network);
        run.node.get_or_init(|| Node { fabric, catalogue });
        Ok(())
    }

    pub(super) fn disk_config(&self, disk: &SimDisk, run: &Run) -> DiskConfig {
        let size_bytes = Some(self.layout.disk_bytes);
        DiskConfig { disk: Arc::new(disk.used_in(&run.world)), class: Class::Fast, size_bytes }
    }

    pub(super) fn cut_power(&self, server: &Server) {
        server.set_life(Life::Ended);
        self.network.state().faults.silent.insert(server.address);
        server.disks().iter().for_each(|disk| disk.state().medium.lose_power(&self.world));
    }
}
