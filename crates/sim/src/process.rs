//! One run of a node's program: it has a clock of its own, and can be frozen, woken and ended alone.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::Span;
use weft_runtime::World;

use crate::SimWorld;

/// How far a clock's speed may be from the coordinator's.
const DRIFT_PER_MILLE_MAX: u32 = 80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    Running,
    Frozen,
    Ended,
}

pub(crate) struct Process {
    started: Duration,
    speed_per_mille: u32,
    pub clock_error_nanos: i64,
    life: Mutex<Life>,
    changed: Notify,
    span: Span,
}

impl Process {
    pub fn new(world: &SimWorld, number: usize) -> Arc<Self> {
        let drift = world.within(0..2 * u64::from(DRIFT_PER_MILLE_MAX)) as u32;
        Arc::new(Self {
            started: world.monotonic(),
            speed_per_mille: 1000 - DRIFT_PER_MILLE_MAX + world.pick(&[0, drift, drift, 2 * DRIFT_PER_MILLE_MAX]),
            clock_error_nanos: (world.within(0..2000) as i64 - 1000) * 1_000_000_000,
            life: Mutex::new(Life::Running),
            changed: Notify::new(),
            span: tracing::info_span!(parent: None, "node", number),
        })
    }

    pub fn uptime(&self, now: Duration) -> Duration {
        Duration::from_nanos((now - self.started).as_nanos() as u64 * u64::from(self.speed_per_mille) / 1000)
    }

    /// How long its clock takes to advance by `duration`.
    pub fn true_time(&self, duration: Duration) -> Duration {
        Duration::from_nanos((duration.as_nanos() as u64 * 1000).div_ceil(self.speed_per_mille.into()))
    }

    pub fn life(&self) -> Life {
        *self.life.lock()
    }

    /// One that has ended stays so.
    pub fn set_life(&self, life: Life) {
        if ![life, Life::Ended].contains(&self.life()) {
            *self.life.lock() = life;
            self.changed.notify_waiters();
        }
    }

    /// Runs `work` as a part of the process. `None` if that ends first.
    pub async fn host<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while self.life() != Life::Ended {
            let mut changed = pin!(self.changed.notified());
            let step = poll_fn(|context| {
                if self.life() == Life::Running
                    && let Poll::Ready(output) = self.span.in_scope(|| work.as_mut().poll(context))
                {
                    return Poll::Ready(Some(output));
                }
                changed.as_mut().poll(context).map(|()| None)
            });
            if let Some(output) = step.await {
                return Some(output);
            }
        }
        None
    }
}
