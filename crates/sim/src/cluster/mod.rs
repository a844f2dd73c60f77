//! Several nodes, wired as `weft serve` wires them, on one network and one coordinator.
//!
//! `story` strikes them with `events` and `drills`, while `users` and `hosts` work and `history` notes what they were told. Then `recovery` ends
//! every fault, and `judges` says what must hold.

mod drills;
mod events;
mod fairness;
mod fronts;
mod history;
mod hosts;
mod judges;
mod locality;
mod recovery;
mod scale;
mod server;
mod story;
mod tenants;
mod users;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use weft_fabric::NodeId;
use weft_fs::Fs;
use weft_runtime::World;
use weft_shard::Config;

pub(crate) use self::events::{OTHER_EVENTS, OUTAGES, VOLUME_EVENTS};
pub(crate) use self::fairness::fairness;
pub(crate) use self::locality::locality;
pub(crate) use self::scale::scale;
use self::server::{Node, Run, Server};
pub(crate) use self::story::endure;
use crate::disk::SimDisk;
use crate::network::SimNetwork;
use crate::world::Executor;
use crate::{SimCoordinator, SimWorld, Tally};

/// For what the cluster must do unaided once no fault is left. Repair's longest pause is a minute.
const PATIENCE: Duration = Duration::from_secs(150);

struct Layout {
    /// None if 0.
    racks: usize,
    disk_bytes: u64,
    repair_after: Duration,
    config: Config,
}

struct Cluster {
    world: SimWorld,
    layout: Layout,
    network: SimNetwork,
    coordinator: SimCoordinator,
    /// Without those that were removed.
    servers: RefCell<Vec<Rc<Server>>>,
    servers_made: Cell<usize>,
    disks_made: Cell<u64>,
    /// The first thing that a task has found wrong.
    failure: RefCell<Option<Error>>,
    tally: RefCell<Tally>,
}

impl Cluster {
    fn play(world: &SimWorld, layout: Layout, story: impl AsyncFnOnce(&Rc<Self>) -> Result<()>) -> Result<Tally> {
        let (network, coordinator) = (SimNetwork::new(world.clone()), SimCoordinator::etcd(world.clone()));
        let (servers, servers_made, disks_made, failure, tally) = Default::default();
        let world = world.clone();
        let cluster =
            Rc::new(Self { world, layout, network, coordinator, servers, servers_made, disks_made, failure, tally });
        Executor::new(cluster.world.clone()).run(pin!(story(&cluster)))?.context("a crash was set off")??;
        cluster.count("requests that ran after their callers gave up", cluster.network.state().late_requests);
        cluster.count("seconds", cluster.world.monotonic().as_secs());
        cluster.failure.take().map_or(Ok(cluster.tally.take()), Err)
    }

    fn add_server(self: &Rc<Self>, disks: u64) -> Rc<Server> {
        let number = self.servers_made.replace(self.servers_made.get() + 1);
        let server = Rc::new(Server {
            number,
            id: NodeId(self.world.random()).into(),
            address: SocketAddr::from(([127, 0, 0, number as u8], 9441)),
            rack: number.checked_rem(self.layout.racks).map(|rack| format!("rack{rack}")),
            disks: RefCell::new((0..disks).map(|_| self.new_disk()).collect()),
            coordinator: self.coordinator.connect(),
            run: RefCell::default(),
        });
        self.servers.borrow_mut().push(server.clone());
        self.start(&server);
        server
    }

    fn new_disk(&self) -> SimDisk {
        let device = self.disks_made.replace(self.disks_made.get() + 1);
        SimDisk::new(self.world.clone(), device, 4 * self.layout.disk_bytes)
    }

    fn servers(&self) -> Vec<Rc<Server>> {
        self.servers.borrow().clone()
    }

    /// Fails unless every one has started.
    fn nodes(&self) -> Result<Vec<Node>> {
        self.servers().iter().map(|it| it.node().with_context(|| format!("node {} is down", it.number))).collect()
    }

    /// Every process that has the share open, the latest owner last.
    fn openings(&self, share: &str) -> Vec<(Rc<Run>, Arc<Fs>)> {
        let open = |server: &Rc<Server>| server.run().and_then(|run| run.share(share).map(|fs| (run, fs)));
        let mut openings: Vec<_> = self.servers.borrow().iter().filter_map(open).collect();
        openings.sort_by_key(|(_, fs)| fs.shard().epoch());
        openings
    }

    fn count(&self, event: &'static str, count: u64) {
        self.tally.borrow_mut().add(event, count);
    }

    fn fail(&self, error: Error) {
        tracing::error!("{error:#}");
        self.failure.borrow_mut().get_or_insert(error.context(format!("at {:.3?}", self.world.monotonic())));
    }

    /// Fails if something has gone wrong meanwhile.
    async fn pause(&self, duration: Duration) -> Result<()> {
        self.world.sleep(duration).await;
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Tries until `attempt` succeeds, less and less often.
    async fn eventually<T>(&self, what: &str, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = self.world.monotonic();
        loop {
            let (outcome, waited) = (attempt().await, self.world.monotonic() - started);
            if outcome.is_ok() || waited > PATIENCE {
                return outcome.with_context(|| format!("waited from {started:.3?} in vain until {what}"));
            }
            self.pause(Duration::from_millis(20) + waited / 8).await?;
        }
    }
}
