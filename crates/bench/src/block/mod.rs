//! Runs against a block device, through any protocol.
//!
//! A run overwrites the start of the device. So it first makes sure that nothing is there but zeros and the data of
//! earlier runs, and it discards what it wrote at its end.

mod iscsi;
mod link;
mod login;
mod nbd;
mod vhost;

use std::cell::Cell;
use std::ops::Deref;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use bytesize::{ByteSize, MIB};
use futures_util::future::Either;

pub use self::iscsi::Iscsi;
pub use self::nbd::Nbd;
pub use self::vhost::Vhost;
use crate::content::{BLOCK_BYTES, Content, NOISE_BYTES};
use crate::engine::{Engine, Limit, Meter};
use crate::file::{DataFile, Store, position};
use crate::profile::{LARGE_DEPTH, Profile};
use crate::report::{Measurement, Report};
use crate::{Args, DEFAULT_BYTES};

/// Covers the units in which thin devices give space back, and is within what they take at once.
const DISCARD_BYTES: u64 = 4 * MIB;
/// After this many answers their successors are sent, so that the server has work while the rest are read.
const ANSWERS_PER_TURN: usize = 16;

#[derive(Clone, Copy)]
pub struct Shape {
    size_bytes: u64,
    sector_bytes: u32,
    /// Zero if the device names no limit.
    transfer_bytes_max: u64,
    /// Zero if it cannot discard.
    discard_bytes_max: u64,
}

/// One connection, with any number of requests in flight.
pub trait Device {
    const PROTOCOL: &str;

    /// Moves the requests and their answers. It ends when the connection has failed, and all requests with it.
    async fn drive(&self);
    async fn shape(&self) -> Result<Shape>;
    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>>;
    /// Ends when the data is durable.
    async fn write(&self, offset: u64, data: Bytes) -> Result<()>;
    async fn discard(&self, offset: u64, bytes: u64) -> Result<()>;
    /// Takes leave, as far as the connection still allows.
    async fn close(&self);
}

/// Splits what is too large for the device.
struct Disk<'a, D> {
    device: &'a D,
    shape: Shape,
}

struct Data<T>(Either<T, Vec<u8>>);

impl<T: Deref<Target = [u8]>> Deref for Data<T> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Either::Left(whole) => whole,
            Either::Right(joined) => joined,
        }
    }
}

impl<D: Device> Store for &Disk<'_, D> {
    async fn read(&self, offset: u64, bytes: usize) -> Result<impl Deref<Target = [u8]>> {
        if bytes <= self.part_bytes() {
            return Ok(Data(Either::Left(self.device.read(offset, bytes).await?)));
        }
        let mut joined = Vec::with_capacity(bytes);
        for start in (0..bytes).step_by(self.part_bytes()) {
            let part = self.device.read(offset + start as u64, self.part_bytes().min(bytes - start)).await?;
            joined.extend_from_slice(&part);
        }
        Ok(Data(Either::Right(joined)))
    }

    async fn write(&self, offset: u64, mut data: Bytes, _: bool) -> Result<()> {
        for start in (0..data.len()).step_by(self.part_bytes()) {
            self.device.write(offset + start as u64, data.split_to(self.part_bytes().min(data.len()))).await?;
        }
        Ok(())
    }

    async fn commit(&self) -> Result<()> {
        Ok(())
    }
}

pub async fn run<D: Device>(args: &Args, engine: &Engine, device: D) -> Result<Report> {
    let run = async {
        let report = async { Disk { shape: device.shape().await?, device: &device }.run(args, engine).await }.await;
        device.close().await;
        report
    };
    let drive = async {
        device.drive().await;
        std::future::pending().await
    };
    tokio::select! { biased; report = run => report, never = drive => never }
}

impl<D: Device> Disk<'_, D> {
    fn part_bytes(&self) -> usize {
        match self.shape.transfer_bytes_max {
            0 => NOISE_BYTES,
            bytes => (bytes as usize / BLOCK_BYTES).max(1) * BLOCK_BYTES,
        }
    }

    async fn run(&self, args: &Args, engine: &Engine) -> Result<Report> {
        let Shape { size_bytes, sector_bytes, .. } = self.shape;
        let bytes = args.size.unwrap_or((size_bytes / MIB * MIB).clamp(MIB, DEFAULT_BYTES));
        ensure!(
            bytes <= size_bytes,
            "the device has only {}, and the run needs {}",
            ByteSize(size_bytes),
            ByteSize(bytes)
        );
        ensure!(
            BLOCK_BYTES.is_multiple_of(sector_bytes as usize),
            "sectors of {sector_bytes} bytes do not fit in 4 KiB"
        );
        let is_filled = !args.overwrite && self.inspect(engine, bytes).await?;
        let results = self.time(args, engine, bytes, is_filled).await;
        if args.keep.is_none()
            && let Err(error) = self.discard(bytes).await
        {
            eprintln!("Could not give the space back, as {error}. The run's data is left on the device.");
        }
        Ok(Report {
            protocol: D::PROTOCOL.to_owned(),
            connections: 1,
            file_bytes: bytes,
            total_bytes: size_bytes,
            free_bytes: None,
            stamps_only: args.stamps_only,
            results: results?,
        })
    }

    /// Fails if the first `bytes`, or the end of the device, where some labels live, hold anything of someone else's.
    /// Tells whether an earlier run has written all of them.
    async fn inspect(&self, engine: &Engine, bytes: u64) -> Result<bool> {
        let (content, own_bytes, size_bytes) = (Content::new(), Cell::new(0), self.shape.size_bytes);
        let (start_count, end_offset) = (bytes / MIB, bytes.max((size_bytes - MIB) / MIB * MIB));
        let inspect = async |number: u64| {
            let offset = number.checked_sub(start_count).map_or(number * MIB, |index| end_offset + index * MIB);
            let data = Store::read(&self, offset, MIB.min(size_bytes - offset) as usize).await?;
            for (offset, block) in (offset..).step_by(BLOCK_BYTES).zip(data.chunks(BLOCK_BYTES)) {
                if block == &[0; BLOCK_BYTES][..block.len()] {
                    continue;
                } else if content.check(position(offset), [None].into_iter(), block).is_err() {
                    bail!(
                        "the device holds data that is not a benchmark's, in the block at {offset}. \
                         Nothing was written. To destroy its first {}, add --overwrite",
                        ByteSize(bytes)
                    );
                }
                own_bytes.update(|sum| sum + if offset < bytes { BLOCK_BYTES as u64 } else { 0 });
            }
            Ok(())
        };
        let limit = Limit::Operations(start_count + (size_bytes - end_offset).div_ceil(MIB));
        eprintln!("Checking that the device is unused");
        engine.measure("", limit, async |meter: &Meter| meter.repeat(LARGE_DEPTH, inspect).await).await?;
        Ok(own_bytes.get() == bytes)
    }

    async fn time(&self, args: &Args, engine: &Engine, bytes: u64, is_filled: bool) -> Result<Vec<Measurement>> {
        let content = args.content();
        let file = DataFile::new(self, &content, bytes);
        if matches!(args.profile, Profile::Fill | Profile::FillRandom) {
            return Ok(vec![file.fill(engine, &args.profile.name(), args.profile == Profile::Fill).await?]);
        } else if !is_filled {
            file.fill(engine, "the first write of the data", true).await?;
        }
        let mut results = Vec::new();
        for profile in args.profile.expand_for_device() {
            let measured = file.time(engine, profile, args.limit()).await;
            results.push(measured.with_context(|| format!("{} did not finish", profile.name()))?);
        }
        Ok(results)
    }

    async fn discard(&self, bytes: u64) -> Result<()> {
        let step_bytes = self.shape.discard_bytes_max.min(DISCARD_BYTES);
        ensure!(step_bytes > 0, "the device cannot discard");
        let discard = async |number| {
            let offset = number * step_bytes;
            self.device.discard(offset, step_bytes.min(bytes - offset)).await
        };
        let load = async |meter: &Meter| meter.repeat(LARGE_DEPTH, discard).await;
        // An engine of its own goes on after an interrupt.
        Engine::default().measure("", Limit::Operations(bytes.div_ceil(step_bytes)), load).await.map(drop)
    }
}
