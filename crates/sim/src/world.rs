//! Virtual time, seeded chance, and an executor that picks the next task by that chance.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};
use weft_runtime::{LocalBoxFuture, World};
use xxhash_rust::xxh3::Xxh3Default;

use crate::process::Process;

/// What takes longer than this, or more polls, is taken to hang.
const RUN_TIME_MAX: Duration = Duration::from_secs(3600);
const RUN_POLLS_MAX: u64 = 20_000_000;
/// Work takes time, so that disks can finish in the middle of it.
const POLL_TIME: Duration = Duration::from_micros(1);
const START_UNIX_NANOS: i64 = 1_800_000_000_000_000_000;
/// The future that [`Executor::run`] was given.
const MAIN_TASK: u64 = 0;

thread_local! {
    /// A world is shared between threads by its type, and so cannot hold tasks.
    static SPAWNED: RefCell<Vec<LocalBoxFuture<'static, ()>>> = RefCell::default();
    static NOW: Cell<Duration> = Cell::default();
}

/// The virtual time on this thread, for its log.
pub fn moment() -> Duration {
    NOW.get()
}

/// A clone is the same world. One that belongs to a process has its clock, and its tasks stop and end with it.
#[derive(Clone)]
pub struct SimWorld(Arc<Mutex<State>>, Option<Arc<Process>>);

struct State {
    chance: Xoshiro256PlusPlus,
    now: Duration,
    clock_error_nanos: i64,
    /// Sorted, since some of tokio's channels wake their waiters in an order that no seed decides.
    ready: Vec<u64>,
    /// By time, then by order of arrival.
    timers: BTreeMap<(Duration, u64), Waker>,
    timers_set: u64,
    /// Steps of I/O that are left until the crash.
    fuse: Option<u64>,
    trace: Xxh3Default,
}

impl SimWorld {
    pub fn new(seed: u64) -> Self {
        Self(
            Arc::new(Mutex::new(State {
                chance: Xoshiro256PlusPlus::seed_from_u64(seed),
                now: Duration::ZERO,
                clock_error_nanos: 0,
                ready: Vec::new(),
                timers: BTreeMap::new(),
                timers_set: 0,
                fuse: None,
                trace: Xxh3Default::new(),
            })),
            None,
        )
    }

    pub(crate) fn of(&self, process: Arc<Process>) -> Self {
        Self(self.0.clone(), Some(process))
    }

    pub fn within(&self, range: Range<u64>) -> u64 {
        range.start + self.random() % (range.end - range.start)
    }

    /// Each order of magnitude is as likely as any other.
    pub fn scaled(&self, range: Range<u64>) -> u64 {
        let bits = self.within(range.start.max(1).ilog2().into()..u64::from(range.end.ilog2()) + 1);
        self.within(1 << bits..2 << bits).clamp(range.start, range.end - 1)
    }

    pub fn one_in(&self, count: u64) -> bool {
        self.within(0..count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.within(0..choices.len() as u64) as usize].clone()
    }

    pub fn fill(&self, bytes: &mut [u8]) {
        self.0.lock().chance.fill_bytes(bytes);
    }

    pub fn shift_clock(&self, seconds: i64) {
        self.0.lock().clock_error_nanos += seconds * 1_000_000_000;
    }

    /// Makes [`Executor::run`] stop after this many more steps of I/O.
    pub fn crash_after(&self, steps: Option<u64>) {
        self.0.lock().fuse = steps;
    }

    /// A hash of all I/O so far, with its times and contents.
    pub fn trace(&self) -> u64 {
        self.0.lock().trace.finish()
    }

    /// One step of I/O: it takes a while, now and then a long one, and brings the crash nearer.
    pub(crate) async fn step(&self, what: impl Hash) {
        let micros = if self.one_in(100) { self.scaled(500..30_000) } else { self.scaled(5..300) };
        self.sleep(Duration::from_micros(micros)).await;
        let state = &mut *self.0.lock();
        (state.now, what).hash(&mut state.trace);
        state.fuse = state.fuse.map(|steps| steps.saturating_sub(1));
    }

    /// Like real I/O, `work` goes on even if its caller loses interest.
    pub(crate) fn detach<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> LocalBoxFuture<'static, T> {
        let world = self.clone();
        Box::pin(async move {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            world.spawn(Box::pin(async move { drop(sender.send(work.await)) }));
            receiver.await.expect("a crash ends all tasks together")
        })
    }
}

impl World for SimWorld {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        let task = match self.1.clone() {
            Some(process) => Box::pin(async move { process.host(task).await.unwrap_or(()) }),
            None => task,
        };
        SPAWNED.with_borrow_mut(|spawned| spawned.push(task));
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let (duration, mut state) = (self.1.as_ref().map_or(duration, |it| it.true_time(duration)), self.0.lock());
        state.timers_set += 1;
        Box::pin(Sleep { state: self.0.clone(), timer: (state.now + duration, state.timers_set), is_set: false })
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        let world = self.clone();
        Box::pin(async move { world.sleep(POLL_TIME).await })
    }

    fn monotonic(&self) -> Duration {
        let now = self.0.lock().now;
        self.1.as_ref().map_or(now, |process| process.uptime(now))
    }

    fn unix_nanos(&self) -> i64 {
        let state = self.0.lock();
        START_UNIX_NANOS
            + state.now.as_nanos() as i64
            + self.1.as_ref().map_or(state.clock_error_nanos, |it| it.clock_error_nanos)
    }

    fn random(&self) -> u64 {
        self.0.lock().chance.next_u64()
    }
}

struct Sleep {
    state: Arc<Mutex<State>>,
    timer: (Duration, u64),
    is_set: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        let mut state = this.state.lock();
        this.is_set = state.now < this.timer.0;
        if !this.is_set {
            return Poll::Ready(());
        }
        state.timers.insert(this.timer, context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.is_set {
            self.state.lock().timers.remove(&self.timer);
        }
    }
}

struct TaskWaker(SimWorld, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let ready = &mut self.0.0.lock().ready;
        if let Err(index) = ready.binary_search(&self.1) {
            ready.insert(index, self.1);
        }
    }
}

/// All tasks. A thread can use only one at a time.
pub(crate) struct Executor {
    world: SimWorld,
    tasks: BTreeMap<u64, (LocalBoxFuture<'static, ()>, Waker)>,
    last_task: u64,
}

impl Executor {
    pub fn new(world: SimWorld) -> Self {
        Self { world, tasks: BTreeMap::new(), last_task: MAIN_TASK }
    }

    /// Runs all tasks until `main` ends, or gives `None` at the moment of the crash that was asked for.
    pub fn run<T>(&mut self, mut main: Pin<&mut impl Future<Output = T>>) -> anyhow::Result<Option<T>> {
        let (main_waker, deadline) = (self.woken(MAIN_TASK), self.world.monotonic() + RUN_TIME_MAX);
        for _ in 0..RUN_POLLS_MAX {
            for task in SPAWNED.take() {
                self.last_task += 1;
                self.tasks.insert(self.last_task, (task, self.woken(self.last_task)));
            }
            if self.world.0.lock().fuse == Some(0) {
                return Ok(None);
            }
            let Some(id) = self.next_ready().filter(|_| self.world.monotonic() < deadline) else { break };
            if id == MAIN_TASK {
                if let Poll::Ready(output) = main.as_mut().poll(&mut Context::from_waker(&main_waker)) {
                    return Ok(Some(output));
                }
            } else if let Some((task, waker)) = self.tasks.get_mut(&id)
                && task.as_mut().poll(&mut Context::from_waker(waker)).is_ready()
            {
                self.tasks.remove(&id);
            }
        }
        anyhow::bail!("it hangs, with {} tasks, at {:?}", self.tasks.len(), self.world.monotonic())
    }

    fn woken(&self, id: u64) -> Waker {
        let waker = Waker::from(Arc::new(TaskWaker(self.world.clone(), id)));
        waker.wake_by_ref();
        waker
    }

    fn next_ready(&self) -> Option<u64> {
        loop {
            let mut state = self.world.0.lock();
            let is_due = state.timers.first_key_value().is_some_and(|(&(due, _), _)| due <= state.now);
            if !is_due && !state.ready.is_empty() {
                state.now += POLL_TIME;
                let index = state.chance.next_u64() as usize % state.ready.len();
                NOW.set(state.now);
                return Some(state.ready.remove(index));
            }
            let ((due, _), waker) = state.timers.pop_first()?;
            state.now = state.now.max(due);
            drop(state);
            waker.wake();
        }
    }

    /// Drops every task where it stands.
    pub fn kill(&mut self) {
        self.tasks.clear();
        while !SPAWNED.take().is_empty() {}
        let mut state = self.world.0.lock();
        (state.ready, state.timers, state.fuse) = Default::default();
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        self.kill();
    }
}
