//! The large file or device that data cases work on. It knows the version of each block, so every read is checked
//! against the last write.

use std::cell::Cell;
use std::ops::Deref;

use anyhow::Result;
use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::content::{BLOCK_BYTES, Content, NOISE_BYTES, Position};
use crate::engine::{Engine, Limit, Meter, Work};
use crate::profile::{LARGE_DEPTH, Profile, SMALL_DEPTH};
use crate::report::Measurement;

/// Small files are numbered from one.
pub fn position(offset: u64) -> Position {
    Position { file: 0, offset }
}

/// One byte for each block: seven bits of version, of which zero means that an earlier run wrote it, and [`BUSY`].
type Block = Cell<u8>;
/// Servers need not order a read and a write that overlap, so random requests avoid blocks in flight.
const BUSY: u8 = 0x80;

/// Where the bytes are kept.
pub trait Store {
    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>>;
    /// One that is not stable may wait for a commit to become durable.
    async fn write(&self, offset: u64, data: Bytes, is_stable: bool) -> Result<()>;
    async fn commit(&self) -> Result<()>;
}

pub struct DataFile<'a, S> {
    pub store: S,
    content: &'a Content,
    blocks: Vec<Block>,
}

impl<'a, S: Store> DataFile<'a, S> {
    pub fn new(store: S, content: &'a Content, bytes: u64) -> Self {
        Self { store, content, blocks: vec![Cell::new(0); bytes as usize / BLOCK_BYTES] }
    }

    /// Writes every block once.
    pub async fn fill(&self, engine: &Engine, name: &str, in_order: bool) -> Result<Measurement> {
        let limit = Limit::Operations(if in_order { self.large_requests() } else { self.blocks.len() as u64 });
        let load = async |meter: &Meter| match in_order {
            true => self.write_in_order(meter, LARGE_DEPTH).await,
            false => self.write_shuffled(meter, SMALL_DEPTH).await,
        };
        engine.time(name, limit, load).await
    }

    /// Runs a profile that only reads and writes.
    pub async fn time(&self, engine: &Engine, profile: Profile, limit: Limit) -> Result<Measurement> {
        let load = async |meter: &Meter| match profile {
            Profile::Write1m => self.write_in_order(meter, LARGE_DEPTH).await,
            Profile::Read1m => self.read_in_order(meter, LARGE_DEPTH).await,
            Profile::Read4kQ1 => self.at_random(meter, 1, BLOCK_BYTES, 100).await,
            Profile::Read4k => self.at_random(meter, SMALL_DEPTH, BLOCK_BYTES, 100).await,
            Profile::Read8k => self.at_random(meter, SMALL_DEPTH, 2 * BLOCK_BYTES, 100).await,
            Profile::SyncWrite4kQ1 => self.at_random(meter, 1, BLOCK_BYTES, 0).await,
            Profile::SyncWrite4k => self.at_random(meter, SMALL_DEPTH, BLOCK_BYTES, 0).await,
            Profile::Mixed8k => self.at_random(meter, SMALL_DEPTH, 2 * BLOCK_BYTES, 70).await,
            _ => unreachable!("the other profiles do more than read and write"),
        };
        engine.time(&profile.name(), limit, load).await
    }

    fn large_requests(&self) -> u64 {
        (self.blocks.len() * BLOCK_BYTES / NOISE_BYTES) as u64
    }

    /// Large unstable writes from start to end, and a commit, again and again.
    async fn write_in_order(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        while !meter.is_over() {
            let next = Cell::new(0);
            let worker = async |_| {
                while next.get() < self.large_requests() && meter.admit().is_some() {
                    self.write(meter, next.replace(next.get() + 1) * NOISE_BYTES as u64, NOISE_BYTES, false).await?;
                }
                Ok(())
            };
            meter.workers(depth, worker).await?;
            self.store.commit().await?;
        }
        Ok(())
    }

    /// A stable write of each block, in random order.
    async fn write_shuffled(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        let mut order: Vec<u32> = (0..self.blocks.len() as u32).collect();
        order.shuffle(&mut rand::rng());
        let offset = |number: u64| u64::from(order[number as usize]) * BLOCK_BYTES as u64;
        let write = async |number| self.write(meter, offset(number), BLOCK_BYTES, true).await;
        meter.repeat(depth, write).await
    }

    async fn read_in_order(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        let offset = |number| number % self.large_requests() * NOISE_BYTES as u64;
        meter.repeat(depth, async |number| self.read(meter, offset(number), NOISE_BYTES).await).await
    }

    /// Aligned reads and stable writes. The file must hold more than `depth` requests.
    async fn at_random(&self, meter: &Meter<'_>, depth: usize, bytes: usize, read_percent: u32) -> Result<()> {
        let count = bytes / BLOCK_BYTES;
        let worker = async |_| {
            let mut random = SmallRng::from_rng(&mut rand::rng());
            while meter.admit().is_some() {
                let first = loop {
                    let first = random.random_range(0..self.blocks.len() / count) * count;
                    if self.blocks[first].get() & BUSY == 0 {
                        break first;
                    }
                };
                let offset = (first * BLOCK_BYTES) as u64;
                self.blocks[first].update(|block| block | BUSY);
                if random.random_ratio(read_percent, 100) {
                    self.read(meter, offset, bytes).await?;
                } else {
                    self.write(meter, offset, bytes, true).await?;
                }
                self.blocks[first].update(|block| block & !BUSY);
            }
            Ok(())
        };
        meter.workers(depth, worker).await
    }

    async fn read(&self, meter: &Meter<'_>, offset: u64, bytes: usize) -> Result<()> {
        let data = meter.time(Work::Read(bytes), self.store.read(offset, bytes)).await?;
        let known = |block: &Block| Some(block.get() & !BUSY).filter(|&version| version != 0);
        self.content.check(position(offset), self.blocks(offset, bytes).map(known), &data)
    }

    async fn write(&self, meter: &Meter<'_>, offset: u64, bytes: usize, is_stable: bool) -> Result<()> {
        let advance = |block: &Block| {
            let version = (block.get() & !BUSY) % !BUSY + 1;
            block.update(|old| old & BUSY | version);
            version
        };
        let data = self.content.make(position(offset), self.blocks(offset, bytes).map(advance));
        meter.time(Work::Write(bytes), self.store.write(offset, data, is_stable)).await
    }

    fn blocks(&self, offset: u64, bytes: usize) -> std::slice::Iter<'_, Block> {
        self.blocks[offset as usize / BLOCK_BYTES..][..bytes / BLOCK_BYTES].iter()
    }
}
