//! Clients that go to any node that has their share open, a stale owner too, and try again until they are answered.
//!
//! Some share a few registers, whose answers must be linearizable. The others each follow a model of their own files.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{Either, select};
use tokio::sync::{Notify, oneshot};
use weft_fs::{CreateMode, Error, Fs, NewAttributes, ROOT, Request, Stability};
use weft_runtime::{World, within};

use super::Cluster;
use super::history::History;
use super::server::Run;
use crate::call::root;
use crate::client::Client;

/// Small files make seeds cheap, and the tuning is smaller still.
const NEAR_BYTES: u64 = 64 << 10;
const BUDGET_BYTES: u64 = 128 << 10;
/// Two in one sector, and one that is mostly too large for the journal. Each holds one word again and again.
const REGISTERS: [(u64, usize); 3] = [(0, 8), (8, 200), (4096, 12 << 10)];
const RETRY_PAUSE_MILLIS_MAX: u64 = 400;
const CALL_PATIENCE_MILLIS_MAX: u64 = 3000;

pub(super) struct Users {
    pub cluster: Rc<Cluster>,
    /// Until then nobody pauses.
    rush_end: Cell<Duration>,
    rush: Notify,
    is_ending: Cell<bool>,
    working: Cell<usize>,
    /// Disks have been made to give errors, so every copy of something may.
    pub excuses_io_errors: Cell<bool>,
    /// Others may fill the disks.
    excuses_lack_of_room: bool,
}

struct Register {
    share: &'static str,
    inode: u64,
    offset: u64,
    bytes: usize,
    history: RefCell<History>,
}

impl Users {
    pub async fn start(cluster: &Rc<Cluster>, shares: &[&'static str], excuses_lack_of_room: bool) -> Result<Rc<Self>> {
        let (rush_end, rush, is_ending, working, excuses_io_errors) = Default::default();
        let cluster = cluster.clone();
        let users =
            Rc::new(Self { cluster, rush_end, rush, is_ending, working, excuses_io_errors, excuses_lack_of_room });
        for &share in shares {
            let (_, fs) = users.cluster.openings(share).pop().context("a share is not served")?;
            let new = NewAttributes { size_bytes: Some(NEAR_BYTES), ..NewAttributes::default() };
            let inode = fs.create(&root(), None, ROOT, b"registers", CreateMode::Guarded, &new).await?.inode;
            let register =
                |(offset, bytes)| Rc::new(Register { share, inode, offset, bytes, history: History::new().into() });
            let registers = REGISTERS.map(register);
            for number in 0..3 / shares.len() as u64 + 1 {
                users.spawn(users.clone().use_registers(registers.clone(), 100 + number));
            }
            users.spawn(users.clone().use_files(share));
        }
        Ok(users)
    }

    /// Has everybody work without a pause for this long.
    pub fn hurry(&self, duration: Duration) {
        self.rush_end.set(self.cluster.world.monotonic() + duration);
        self.rush.notify_waiters();
    }

    /// Each gets the answer to its last call, and then reads all that it knows of.
    pub async fn finish(&self) -> Result<()> {
        self.is_ending.set(true);
        self.hurry(Duration::ZERO);
        let has_ended = async || {
            (self.working.get() == 0).then_some(()).with_context(|| format!("{} still wait", self.working.get()))
        };
        self.cluster.eventually("every client is answered", has_ended).await
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.get()
    }

    pub fn spawn(self: &Rc<Self>, work: impl Future<Output = Result<()>> + 'static) {
        let users = self.clone();
        self.working.update(|count| count + 1);
        self.cluster.world.spawn(Box::pin(async move {
            work.await.unwrap_or_else(|error| users.cluster.fail(error));
            users.working.update(|count| count - 1);
        }));
    }

    fn millis(&self, most: u64) -> Duration {
        Duration::from_millis(self.cluster.world.within(1..most))
    }

    pub async fn rest(&self) {
        let world = &self.cluster.world;
        if world.monotonic() >= self.rush_end.get() && !self.is_ending.get() && !world.one_in(3) {
            within(world, self.millis(1500), self.rush.notified()).await;
        }
    }

    async fn choose(&self, share: &str) -> (Rc<Run>, Arc<Fs>) {
        loop {
            let openings = self.cluster.openings(share);
            if !openings.is_empty() {
                self.cluster.count("calls while two nodes had the share open", (openings.len() > 1).into());
                return self.cluster.world.pick(&openings);
            }
            self.cluster.world.sleep(self.millis(RETRY_PAUSE_MILLIS_MAX)).await;
        }
    }

    /// Passes on every error but those after which a client may be expected to try again.
    pub fn excuse(&self, error: anyhow::Error) -> Result<()> {
        tracing::debug!("a client is told: {error:#}");
        match error.downcast_ref() {
            Some(Error::Unavailable(_)) => Ok(()),
            Some(Error::Io(_)) if self.excuses_io_errors.get() => Ok(()),
            Some(Error::NoSpace) if self.excuses_lack_of_room => Ok(()),
            _ => Err(error),
        }
    }

    async fn use_registers(self: Rc<Self>, registers: [Rc<Register>; 3], client: u64) -> Result<()> {
        let world = &self.cluster.world;
        while !self.is_ending.get() {
            let register = world.pick(&registers);
            let value = world.one_in(2).then(|| register.history.borrow_mut().begin_write());
            self.insist(&register, value.map(|value| (value, Request { client, hash: world.random() }))).await;
            self.rest().await;
        }
        for register in &registers {
            self.insist(register, None).await;
        }
        Ok(())
    }

    /// An attempt that is given up goes on in its node, and its answer is judged too.
    async fn insist(self: &Rc<Self>, register: &Rc<Register>, write: Option<(u64, Request)>) {
        loop {
            let ((run, fs), (sender, receiver)) = (self.choose(register.share).await, oneshot::channel());
            let (users, register, started) = (self.clone(), register.clone(), register.history.borrow_mut().now());
            run.world.spawn(Box::pin(async move {
                let judged = register.call(&users.cluster, &fs, write).await.and_then(|value| {
                    tracing::debug!(register.share, register.offset, value, is_write = write.is_some());
                    register.history.borrow_mut().end(write.map_or(started, |_| value), value)
                });
                let _ = sender.send(judged.is_ok());
                judged.or_else(|error| users.excuse(error)).unwrap_or_else(|error| users.cluster.fail(error));
            }));
            if let Some(Ok(true)) = within(&self.cluster.world, self.millis(CALL_PATIENCE_MILLIS_MAX), receiver).await {
                return self.cluster.count("register calls", 1);
            }
            self.cluster.count("register calls tried again", 1);
            self.cluster.world.sleep(self.millis(RETRY_PAUSE_MILLIS_MAX)).await;
        }
    }

    async fn use_files(self: Rc<Self>, share: &'static str) -> Result<()> {
        let mut client = Client::new(self.cluster.world.clone(), 0);
        (client.near_bytes, client.may_lose_reserve) = (NEAR_BYTES, self.excuses_lack_of_room);
        loop {
            let (run, fs) = self.choose(share).await;
            let visit = run.process.host(self.visit(&mut client, &fs));
            match select(pin!(visit), pin!(self.succession(share, &fs))).await {
                Either::Left((Some(Ok(())), _)) => break,
                Either::Left((Some(Err(error)), _)) => self.excuse(error)?,
                _ => {}
            }
            self.cluster.world.sleep(self.millis(RETRY_PAUSE_MILLIS_MAX)).await;
        }
        let is_refused = client.tally.count("calls refused for space") > 0;
        ensure!(self.excuses_lack_of_room || !is_refused, "a call was refused for space, of which there is plenty");
        self.cluster.tally.borrow_mut().merge(&client.tally);
        Ok(())
    }

    async fn visit(&self, client: &mut Client, fs: &Fs) -> Result<()> {
        // A call that was cut short here must not land after the comparison.
        fs.shard().flush().await.map_err(Error::from)?;
        client.verify(fs, Err).await?;
        while !self.is_ending.get() {
            client.work(fs, 1, BUDGET_BYTES).await?;
            self.rest().await;
        }
        client.finish_call(fs).await?;
        client.verify(fs, Err).await
    }

    /// Ends a while after a later owner has opened the share.
    async fn succession(&self, share: &str, fs: &Fs) {
        while self.cluster.openings(share).iter().all(|(_, other)| other.shard().epoch() <= fs.shard().epoch()) {
            self.cluster.world.sleep(self.millis(CALL_PATIENCE_MILLIS_MAX)).await;
        }
    }
}

impl Register {
    /// The value that was read or written.
    async fn call(&self, cluster: &Cluster, fs: &Fs, write: Option<(u64, Request)>) -> Result<u64> {
        let filled = |value: u64| Bytes::from(value.to_le_bytes().repeat(self.bytes / 8));
        if let Some((value, request)) = write {
            fs.write(&root(), Some(request), self.inode, self.offset, filled(value), Stability::Stable).await?;
            return Ok(value);
        }
        let found = cluster.read_anywhere(fs, self.inode, self.offset, self.bytes as u32).await?.chunks.concat();
        let value = u64::from_le_bytes(*found.first_chunk().context("a register is gone")?);
        ensure!(found == filled(value), "a register holds parts of several values");
        Ok(value)
    }
}
