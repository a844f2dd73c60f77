//! Hosts that use one volume through any node, and turn to another when a request takes too long.
//!
//! A request that is given up stays in its node, which learns no more than that the connection is closed. Each host
//! follows a model of its own sectors, and writes a register that all read. All advance one chain by compare and write.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use tokio::sync::oneshot;
use weft_runtime::{World, within};
use weft_volume::{Attachment, Client, Error, Protocol};

use super::Cluster;
use super::history::History;
use super::server::{Run, Server};
use super::users::Users;
use crate::Sabotage;
use crate::workload::random_data;

pub(super) const VOLUME: &str = "disk";
pub(super) const VOLUME_BYTES: u64 = 1 << 40;
const HOSTS: u64 = 2;
const SECTOR: usize = 512;
/// Host n has sector n as its register.
const CHAIN_OFFSET: u64 = 4096;
pub(super) const SPARE_OFFSET: u64 = 8192;
/// Each host's own sectors lie across a boundary that pointers do not cross.
const OWN_BYTES: usize = 48 << 10;
const REQUEST_PATIENCE_MILLIS_MAX: u64 = 8000;
/// Between closing one connection and using another that was open already: a ticket's life by the slowest clock.
const PATH_SWITCH: Duration = Duration::from_millis(1100);

/// A connection to one node.
pub(super) struct Path {
    run: Rc<Run>,
    attachment: Arc<Attachment>,
    is_open: Arc<AtomicBool>,
}

struct Shared {
    users: Rc<Users>,
    registers: Vec<RefCell<History>>,
    chain: RefCell<Chain>,
}

/// What has been answered about the sector that is changed only by compare and write.
#[derive(Default)]
struct Chain {
    successors: BTreeMap<u64, u64>,
    seen: BTreeSet<u64>,
    refused: BTreeSet<u64>,
}

struct Host {
    shared: Rc<Shared>,
    number: u64,
    /// The first is in use.
    paths: RefCell<Vec<Rc<Path>>>,
    /// A host that stays with one node draws the volume there.
    home: Cell<Option<usize>>,
    model: RefCell<Vec<u8>>,
}

impl Path {
    pub fn open(cluster: &Cluster, server: &Server) -> Option<Self> {
        let (run, volumes) = (server.run()?, server.node()?.catalogue.volumes.clone());
        let is_open = Arc::new(AtomicBool::new(true));
        let (seen, is_deaf) = (is_open.clone(), cluster.network.state().sabotage == Some(Sabotage::UnheardCloses));
        let client = Client {
            protocol: Protocol::Iscsi,
            address: Some([10, 0, 0, 1].into()),
            nexus: None,
            is_connected: Box::new(move || is_deaf || seen.load(Ordering::Relaxed)),
        };
        Some(Self { run, attachment: volumes.attach(volumes.by_name(VOLUME)?, client).ok()?, is_open })
    }

    /// The request runs in the node for as long as that lives, whether or not anybody waits for it.
    pub fn send<T: 'static>(
        &self,
        request: impl AsyncFnOnce(&Attachment) -> Result<T, Error> + 'static,
    ) -> oneshot::Receiver<Result<T, Error>> {
        let (attachment, (sender, receiver)) = (self.attachment.clone(), oneshot::channel());
        self.run.world.spawn(Box::pin(async move { drop(sender.send(request(&attachment).await)) }));
        receiver
    }
}

pub(super) fn start(users: &Rc<Users>) {
    let registers = (0..HOSTS).map(|_| History::new().into()).collect();
    let shared = Rc::new(Shared { users: users.clone(), registers, chain: RefCell::default() });
    let world = &users.cluster.world;
    let home = world.one_in(2).then(|| world.within(0..3) as usize);
    for number in 0..HOSTS {
        let (paths, model) = (RefCell::default(), vec![0; OWN_BYTES].into());
        users.spawn(Host { shared: shared.clone(), number, paths, home: home.into(), model }.work());
    }
}

pub(super) fn filled(value: u64) -> Bytes {
    value.to_le_bytes().repeat(SECTOR / 8).into()
}

pub(super) async fn read_value(disk: &Attachment, offset: u64) -> Result<u64, Error> {
    let found = disk.read(offset, SECTOR as u32).await?.concat();
    let value = u64::from_le_bytes(*found.first_chunk().expect("a read is never short"));
    assert!(found == filled(value), "a sector holds parts of several values");
    Ok(value)
}

impl Host {
    async fn work(self) -> Result<()> {
        let users = &self.shared.users;
        while !users.is_ending() {
            match users.cluster.world.within(0..6) {
                0 => self.write_register().await?,
                1 => self.read_register(users.cluster.world.within(0..HOSTS)).await?,
                2 => self.advance_chain().await?,
                3 => self.verify().await?,
                _ => self.change_own().await?,
            }
            users.rest().await;
        }
        // Whatever was given up has had its chance to land.
        users.cluster.world.sleep(PATH_SWITCH).await;
        for register in 0..HOSTS {
            self.read_register(register).await?;
        }
        self.advance_chain().await?;
        self.verify().await
    }

    async fn path(&self) -> Rc<Path> {
        let cluster = &self.shared.users.cluster;
        while self.paths.borrow().is_empty() {
            let servers = cluster.servers();
            let first = self.home.get().and_then(|home| servers.get(home).cloned());
            let first = first.unwrap_or_else(|| cluster.world.pick(&servers));
            let spare = cluster.world.one_in(2).then(|| cluster.world.pick(&servers));
            let paths = [first].into_iter().chain(spare).filter_map(|server| Path::open(cluster, &server));
            self.paths.replace(paths.map(Rc::new).collect());
            // As multipath does. After this first request the path fences nothing any more.
            self.paths.borrow().iter().skip(1).for_each(|spare| drop(spare.send(async |disk| disk.map(0, 0).await)));
            if self.paths.borrow().is_empty() {
                self.home.set(None);
                cluster.world.sleep(Duration::from_millis(200)).await;
            }
        }
        self.paths.borrow()[0].clone()
    }

    /// `None` if the request was given up, or failed for a reason that the story excuses.
    async fn attempt<T: 'static>(
        &self,
        request: impl AsyncFnOnce(&Attachment) -> Result<T, Error> + 'static,
    ) -> Result<Option<T>> {
        let (users, path) = (&self.shared.users, self.path().await);
        let (cluster, world) = (&users.cluster, &users.cluster.world);
        let patience = Duration::from_millis(world.scaled(1..REQUEST_PATIENCE_MILLIS_MAX));
        match within(world, patience, path.send(request)).await {
            Some(Ok(Ok(answer))) => {
                cluster.count("volume requests", 1);
                return Ok(Some(answer));
            }
            Some(Ok(Err(Error::Ended(_)))) => cluster.count("volume connections that a node closed", 1),
            Some(Ok(Err(Error::Damaged(reason)))) => users.excuse(weft_fs::Error::Io(reason).into())?,
            Some(Ok(Err(Error::NoSpace))) => users.excuse(weft_fs::Error::NoSpace.into())?,
            Some(Ok(Err(error))) => bail!("a host is told: {error}"),
            Some(Err(_)) | None => cluster.count("volume requests given up", 1),
        }
        path.is_open.store(false, Ordering::Relaxed);
        self.paths.borrow_mut().remove(0);
        let has_spare = !self.paths.borrow().is_empty();
        world.sleep(if has_spare { PATH_SWITCH } else { Duration::from_millis(world.scaled(1..400)) }).await;
        Ok(None)
    }

    async fn insist<T: 'static>(
        &self,
        request: impl AsyncFnOnce(&Attachment) -> Result<T, Error> + Clone + 'static,
    ) -> Result<T> {
        loop {
            if let Some(answer) = self.attempt(request.clone()).await? {
                return Ok(answer);
            }
        }
    }

    async fn write_register(&self) -> Result<()> {
        let (history, offset) = (&self.shared.registers[self.number as usize], self.number * SECTOR as u64);
        let value = history.borrow_mut().begin_write();
        self.insist(async move |disk| disk.write(offset, filled(value)).await).await?;
        history.borrow_mut().end(value, value).context("a volume's register")
    }

    async fn read_register(&self, register: u64) -> Result<()> {
        let history = &self.shared.registers[register as usize];
        let started = history.borrow_mut().now();
        let value = self.insist(async move |disk| read_value(disk, register * SECTOR as u64).await).await?;
        history.borrow_mut().end(started, value).context("a volume's register")
    }

    async fn advance_chain(&self) -> Result<()> {
        let before = self.insist(async |disk| read_value(disk, CHAIN_OFFSET).await).await?;
        let after = self.shared.users.cluster.world.random();
        let swap = async move |disk: &Attachment| match disk
            .compare_and_write(CHAIN_OFFSET, [filled(before), filled(after)].concat().into())
            .await
        {
            Err(Error::Miscompare { .. }) => Ok(false),
            swapped => swapped.map(|()| true),
        };
        let has_swapped = self.attempt(swap).await?;
        let chain = &mut *self.shared.chain.borrow_mut();
        chain.seen.insert(before);
        match has_swapped {
            Some(true) => ensure!(chain.successors.insert(before, after).is_none(), "two writes compared one value"),
            Some(false) => drop(chain.refused.insert(after)),
            None => {}
        }
        ensure!(chain.seen.is_disjoint(&chain.refused), "a compare and write was refused, and has happened");
        Ok(())
    }

    fn own_offset(&self) -> u64 {
        VOLUME_BYTES - ((self.number + 1) << 20) - OWN_BYTES as u64 / 2
    }

    async fn change_own(&self) -> Result<()> {
        let world = &self.shared.users.cluster.world;
        let bytes = SECTOR * world.scaled(1..(OWN_BYTES / SECTOR) as u64) as usize;
        let start = SECTOR * world.within(0..((OWN_BYTES - bytes) / SECTOR + 1) as u64) as usize;
        let offset = self.own_offset() + start as u64;
        if world.one_in(4) {
            self.model.borrow_mut()[start..][..bytes].fill(0);
            return self.insist(async move |disk| disk.zero(offset, bytes as u64).await).await;
        }
        let data = random_data(world, bytes as u64).0;
        self.model.borrow_mut()[start..][..bytes].copy_from_slice(&data);
        self.insist(async move |disk| disk.write(offset, data).await).await
    }

    async fn verify(&self) -> Result<()> {
        let offset = self.own_offset();
        let found = self.insist(async move |disk| disk.read(offset, OWN_BYTES as u32).await).await?.concat();
        ensure!(found == *self.model.borrow(), "a volume differs from what its host has written");
        let mut rest = &found[..];
        for run in self.insist(async move |disk| disk.map(offset, OWN_BYTES as u64).await).await? {
            let covered = rest.split_off(..run.bytes as usize).context("a map goes past its range")?;
            ensure!(!run.is_hole || covered.iter().all(|&byte| byte == 0), "data is called a hole");
        }
        Ok(())
    }
}
