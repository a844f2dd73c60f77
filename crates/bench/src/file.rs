//! The large file that data cases work on. It knows the version of each block, so every read is checked against the
//! last write.

use std::cell::Cell;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::content::{BLOCK_BYTES, Content, NOISE_BYTES, Position};
use crate::engine::{Meter, Work};
use crate::nfs::{Client, Stability, Verifier, Version};

/// Small files are numbered from one.
const FILE_NUMBER: u64 = 0;

/// One byte for each block: seven bits of version, of which zero means that an earlier run wrote it, and [`BUSY`].
type Block = Cell<u8>;
/// Servers need not order a read and a write that overlap, so random requests avoid blocks in flight.
const BUSY: u8 = 0x80;

pub struct DataFile<'a, V: Version> {
    client: &'a Client<V>,
    content: &'a Content,
    pub handle: V::Handle,
    blocks: Vec<Block>,
}

impl<'a, V: Version> DataFile<'a, V> {
    pub fn new(client: &'a Client<V>, content: &'a Content, handle: V::Handle, bytes: u64) -> Self {
        Self { client, content, handle, blocks: vec![Cell::new(0); bytes as usize / BLOCK_BYTES] }
    }

    fn large_requests(&self) -> u64 {
        (self.blocks.len() * BLOCK_BYTES / NOISE_BYTES) as u64
    }

    /// Large unstable writes from start to end, and a COMMIT, again and again.
    pub async fn write_in_order(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        const LOST: &str = "the server's write verifier changed: it restarted, and may have lost unstable writes";
        while !meter.is_over() {
            let (next, verifier) = (Cell::new(0), Cell::new(None::<Verifier>));
            let same_verifier = |new| verifier.replace(Some(new)).is_none_or(|old| old == new);
            let worker = async |_| {
                while next.get() < self.large_requests() && meter.admit().is_some() {
                    let offset = next.replace(next.get() + 1) * NOISE_BYTES as u64;
                    ensure!(same_verifier(self.write(meter, offset, NOISE_BYTES, Stability::Unstable).await?), LOST);
                }
                Ok(())
            };
            meter.workers(depth, worker).await?;
            ensure!(same_verifier(self.client.commit(&self.handle).await?), LOST);
        }
        Ok(())
    }

    /// A stable write of each block, in random order.
    pub async fn write_shuffled(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        let mut order: Vec<u32> = (0..self.blocks.len() as u32).collect();
        order.shuffle(&mut rand::rng());
        let offset = |number: u64| u64::from(order[number as usize]) * BLOCK_BYTES as u64;
        let write = async |number| self.write(meter, offset(number), BLOCK_BYTES, Stability::FileSync).await.map(drop);
        meter.repeat(depth, write).await
    }

    pub async fn read_in_order(&self, meter: &Meter<'_>, depth: usize) -> Result<()> {
        let offset = |number| number % self.large_requests() * NOISE_BYTES as u64;
        meter.repeat(depth, async |number| self.read(meter, offset(number), NOISE_BYTES).await).await
    }

    /// Aligned reads and stable writes. The file must hold more than `depth` requests.
    pub async fn at_random(&self, meter: &Meter<'_>, depth: usize, bytes: usize, read_percent: u32) -> Result<()> {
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
                    self.write(meter, offset, bytes, Stability::FileSync).await?;
                }
                self.blocks[first].update(|block| block & !BUSY);
            }
            Ok(())
        };
        meter.workers(depth, worker).await
    }

    async fn read(&self, meter: &Meter<'_>, offset: u64, bytes: usize) -> Result<()> {
        let data = meter.time(Work::Read(bytes), self.client.read(&self.handle, offset, bytes as u32)).await?;
        let known = |block: &Block| Some(block.get() & !BUSY).filter(|&version| version != 0);
        self.content.check(Position { file: FILE_NUMBER, offset }, self.blocks(offset, bytes).map(known), &data)
    }

    async fn write(&self, meter: &Meter<'_>, offset: u64, bytes: usize, stability: Stability) -> Result<Verifier> {
        let advance = |block: &Block| {
            let version = (block.get() & !BUSY) % !BUSY + 1;
            block.update(|old| old & BUSY | version);
            version
        };
        let data = self.content.make(Position { file: FILE_NUMBER, offset }, self.blocks(offset, bytes).map(advance));
        Ok(meter.time(Work::Write(bytes), self.client.write(&self.handle, offset, data, stability)).await?)
    }

    fn blocks(&self, offset: u64, bytes: usize) -> std::slice::Iter<'_, Block> {
        self.blocks[offset as usize / BLOCK_BYTES..][..bytes / BLOCK_BYTES].iter()
    }
}
