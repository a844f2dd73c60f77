//! Closed-loop load: workers each keep one operation in flight until a limit is reached, and a [`Meter`] times them.
//!
//! Nothing here knows a protocol or a profile. A run that stops early lets its operations finish first, so that
//! cleaning up never races with them.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hdrhistogram::Histogram;

use crate::report::{Latency, Measurement};
use crate::usage::Probe;

#[derive(Clone, Copy)]
pub enum Limit {
    Time(Duration),
    Operations(u64),
}

/// What one request achieves.
#[derive(Clone, Copy)]
pub enum Work {
    Read(usize),
    Write(usize),
    Metadata,
}

#[derive(Default)]
pub struct Engine {
    pub interrupted: Cell<bool>,
    /// A server on this machine, whose use of it is measured too.
    pub server_pid: Option<i32>,
    /// How long the client has polled for answers, which is waiting and does not count as its processor time.
    pub polled: Cell<Duration>,
}

pub struct Meter<'a> {
    engine: &'a Engine,
    limit: Limit,
    start: Instant,
    /// When the last operation ended, which saves reading the clock again.
    now: Cell<Instant>,
    admitted: Cell<u64>,
    failed: Cell<bool>,
    operations: Cell<u64>,
    read_bytes: Cell<u64>,
    written_bytes: Cell<u64>,
    latency_nanoseconds: RefCell<Histogram<u64>>,
}

impl Engine {
    /// Like [`Self::measure`], and tells the user.
    pub async fn time(
        &self,
        case: &str,
        limit: Limit,
        load: impl AsyncFnOnce(&Meter) -> Result<()>,
    ) -> Result<Measurement> {
        eprintln!("Timing {case}");
        self.measure(case, limit, load).await
    }

    /// Runs `load` and reports on it. The time ends when `load` does, so it includes a final flush.
    pub async fn measure(
        &self,
        case: &str,
        limit: Limit,
        load: impl AsyncFnOnce(&Meter) -> Result<()>,
    ) -> Result<Measurement> {
        let latency_nanoseconds = RefCell::new(Histogram::new(3)?);
        let probe = Probe::start(self.server_pid)?;
        self.polled.take();
        let start = Instant::now();
        let meter = Meter {
            engine: self,
            limit,
            start,
            now: Cell::new(start),
            admitted: Cell::new(0),
            failed: Cell::new(false),
            operations: Cell::new(0),
            read_bytes: Cell::new(0),
            written_bytes: Cell::new(0),
            latency_nanoseconds,
        };
        load(&meter).await?;
        let seconds = start.elapsed().as_secs_f64();
        ensure!(!self.interrupted.get(), "interrupted");
        let (client_seconds, server) = probe.finish()?;
        Ok(Measurement {
            case: case.to_owned(),
            operations: meter.operations.get(),
            seconds,
            operations_per_second: meter.operations.get() as f64 / seconds,
            read_bytes: meter.read_bytes.get(),
            written_bytes: meter.written_bytes.get(),
            latency_microseconds: Latency::of(&meter.latency_nanoseconds.borrow()),
            client_cpu_percent: 100.0 * (client_seconds - self.polled.get().as_secs_f64()).max(0.0) / seconds,
            server,
        })
    }
}

impl Meter<'_> {
    pub fn is_over(&self) -> bool {
        let reached = match self.limit {
            Limit::Time(time) => self.now.get() - self.start >= time,
            Limit::Operations(count) => self.admitted.get() >= count,
        };
        reached || self.failed.get() || self.engine.interrupted.get()
    }

    /// The number of the next operation, if the run goes on.
    pub fn admit(&self) -> Option<u64> {
        (!self.is_over()).then(|| self.admitted.replace(self.admitted.get() + 1))
    }

    /// Runs `count` workers to their ends, giving each its number. The first failure stops admission.
    pub async fn workers(&self, count: usize, worker: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
        let mut running: FuturesUnordered<_> = (0..count).map(|number| worker(number)).collect();
        let mut outcome = Ok(());
        while let Some(ended) = running.next().await {
            outcome = outcome.and(ended);
            self.failed.set(outcome.is_err());
        }
        outcome
    }

    /// Keeps `depth` operations in flight until the run is over, giving each its number.
    pub async fn repeat(&self, depth: usize, operation: impl AsyncFn(u64) -> Result<()>) -> Result<()> {
        self.workers(depth, async |_| {
            while let Some(number) = self.admit() {
                operation(number).await?;
            }
            Ok(())
        })
        .await
    }

    /// Times one request, and counts it as one operation.
    pub async fn time<T>(&self, work: Work, request: impl Future<Output = T>) -> T {
        match work {
            Work::Read(bytes) => self.read_bytes.update(|sum| sum + bytes as u64),
            Work::Write(bytes) => self.written_bytes.update(|sum| sum + bytes as u64),
            Work::Metadata => {}
        }
        self.time_batch(request, |_| 1).await
    }

    /// Times one request whose answer says how many operations it stands for.
    pub async fn time_batch<T>(&self, request: impl Future<Output = T>, count: impl FnOnce(&T) -> usize) -> T {
        let start = Instant::now();
        let answer = request.await;
        self.now.set(Instant::now());
        let nanoseconds = (self.now.get() - start).as_nanos() as u64;
        self.latency_nanoseconds.borrow_mut().record(nanoseconds).expect("the histogram grows to hold any value");
        self.operations.update(|sum| sum + count(&answer) as u64);
        answer
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::yield_now;
    use weft_runtime::block_on;

    use super::*;

    #[test]
    fn the_depth_is_kept_and_every_operation_is_counted() {
        let (in_flight, deepest) = (Cell::new(0), Cell::new(0));
        let request = async || {
            in_flight.update(|count| count + 1);
            deepest.set(deepest.get().max(in_flight.get()));
            yield_now().await;
            in_flight.update(|count| count - 1);
            Ok(())
        };
        let load = async |meter: &Meter| meter.repeat(8, async |_| meter.time(Work::Read(10), request()).await).await;
        let measured = block_on(Engine::default().measure("case", Limit::Operations(100), load)).unwrap().unwrap();
        assert_eq!((measured.operations, measured.read_bytes, deepest.get()), (100, 1000, 8));
    }

    #[test]
    fn a_failure_ends_the_run_after_the_operations_in_flight() {
        let (started, ended) = (Cell::new(0), Cell::new(0));
        let operation = async |number| {
            started.update(|count| count + 1);
            yield_now().await;
            ended.update(|count| count + 1);
            ensure!(number != 20, "broken");
            Ok(())
        };
        let load = async |meter: &Meter| meter.repeat(8, operation).await;
        let outcome = block_on(Engine::default().measure("case", Limit::Operations(1000), load)).unwrap();
        assert_eq!(outcome.err().unwrap().to_string(), "broken");
        assert!(started.get() < 40 && started.get() == ended.get());
    }
}
