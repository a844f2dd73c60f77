//! Everything that is not deterministic, apart from disks and the coordinator.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use futures_util::future::{Either, select};
use rustix::time::{ClockId, clock_gettime};

use crate::LocalBoxFuture;

pub trait World: Send + Sync {
    /// Runs `task` to its end on the calling thread.
    fn spawn(&self, task: LocalBoxFuture<'static, ()>);

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;

    /// Lets sockets and disks be polled, and the tasks that they wake run, before the caller goes on.
    fn yield_now(&self) -> LocalBoxFuture<'static, ()>;

    /// Time since an arbitrary start. Never goes back.
    fn monotonic(&self) -> Duration;

    /// The wall clock, which may jump either way.
    fn unix_nanos(&self) -> i64;

    /// Unpredictable outside a simulation.
    fn random(&self) -> u64;
}

/// `None` if `work` takes longer than `patience`, and was dropped.
pub async fn within<T>(world: &dyn World, patience: Duration, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), world.sleep(patience)).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}

/// The machine itself. Its futures must run on a [`crate::Core`] or under [`crate::block_on`].
pub struct RealWorld {
    started: Duration,
}

/// Unlike the standard library's clock, it goes on while the machine is suspended, as a lease does.
fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("the time since boot is not negative")
}

impl Default for RealWorld {
    fn default() -> Self {
        Self { started: since_boot() }
    }
}

impl World for RealWorld {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        tokio::task::spawn_local(task);
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(tokio::time::sleep(duration))
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(tokio::task::yield_now())
    }

    fn monotonic(&self) -> Duration {
        since_boot() - self.started
    }

    fn unix_nanos(&self) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as i64)
    }

    fn random(&self) -> u64 {
        rand::random()
    }
}
