//! Clients of volumes whose speed matters, and not what they store.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::{BufMut, Bytes};
use futures_util::future::try_join_all;
use weft_disk::Buffer;
use weft_node::VolumeChange;
use weft_runtime::World;
use weft_volume::{Attachment, Client, Protocol, Volume};

use super::Cluster;
use super::server::Server;
use crate::SimWorld;
use crate::workload::random_data;

pub(super) const MIB: u32 = 1 << 20;
pub(super) const BLOCK_BYTES: u32 = 4096;

pub(super) struct Tenant {
    world: SimWorld,
    attachment: Arc<Attachment>,
    /// Does not compress. Aligned, so that every disk holds the same memory.
    data: Bytes,
}

/// Requests at random places.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub writes: bool,
    pub bytes: u32,
    pub depth: usize,
    /// After each request.
    pub pause: Duration,
}

impl Job {
    pub const LIGHT_WRITES: Self = Self { writes: true, bytes: BLOCK_BYTES, depth: 1, pause: Duration::from_millis(5) };
    pub const LIGHT_READS: Self = Self { writes: false, ..Self::LIGHT_WRITES };
}

impl Cluster {
    /// Makes a volume on the server, and gives a client there.
    pub(super) async fn new_tenant(&self, server: &Server, name: &str, size_bytes: u32) -> Result<Tenant> {
        let change = VolumeChange { size_bytes: Some(size_bytes.into()), ..VolumeChange::default() };
        server.node().context("the node is down")?.catalogue.create_volume(name.parse()?, change).await?;
        self.tenant(server, name).await
    }

    pub(super) async fn tenant(&self, server: &Server, name: &str) -> Result<Tenant> {
        let volumes = server.node().context("the node is down")?.catalogue.volumes.clone();
        let listing =
            self.eventually("the volume is listed", async || volumes.by_name(name).context("it is not")).await?;
        let client = Client { protocol: Protocol::Nbd, address: None, nexus: None, is_connected: Box::new(|| true) };
        let mut data = Buffer::with_capacity(MIB as usize);
        data.put(random_data(&self.world, MIB.into()).0);
        Ok(Tenant { world: self.world.clone(), attachment: volumes.attach(listing, client)?, data: data.freeze() })
    }
}

impl Tenant {
    /// The volume, if this client's node has it open.
    pub fn volume(&self) -> Option<Arc<Volume>> {
        self.attachment.listing().volume()
    }

    /// Writes or reads the whole volume in order.
    pub async fn pass(&self, writes: bool) -> Result<()> {
        for offset in (0..self.size_bytes()).step_by(MIB as usize) {
            self.request(writes, offset, MIB).await?;
        }
        Ok(())
    }

    /// Gives the time that each request took, the shortest first.
    pub async fn work_until(&self, job: Job, is_done: impl Fn() -> bool) -> Result<Vec<Duration>> {
        const PATIENCE: Duration = Duration::from_secs(30);
        let (world, times, deadline) = (&self.world, RefCell::new(Vec::new()), self.world.monotonic() + PATIENCE);
        let queue = async |_| {
            while !is_done() {
                let (started, bytes) = (world.monotonic(), u64::from(job.bytes));
                if started > deadline {
                    bail!("it has not happened in {PATIENCE:?}");
                }
                self.request(job.writes, world.within(0..self.size_bytes() / bytes) * bytes, job.bytes).await?;
                times.borrow_mut().push(world.monotonic() - started);
                world.sleep(job.pause).await;
            }
            Ok(())
        };
        try_join_all((0..job.depth).map(queue)).await?;
        times.borrow_mut().sort();
        Ok(times.take())
    }

    pub async fn work_for(&self, job: Job, duration: Duration) -> Result<Vec<Duration>> {
        let end = self.world.monotonic() + duration;
        self.work_until(job, || self.world.monotonic() >= end).await
    }

    fn size_bytes(&self) -> u64 {
        self.attachment.listing().description().size_bytes
    }

    async fn request(&self, writes: bool, offset: u64, bytes: u32) -> Result<()> {
        match writes {
            true => Ok(self.attachment.write(offset, self.data.slice(..bytes as usize)).await?),
            false => Ok(self.attachment.read(offset, bytes).await.map(drop)?),
        }
    }
}
