//! One running queue, served by one task in turns.
//!
//! A turn takes requests from the ring, polls each once, parks those that must wait, and shows the answers in batches.
//! Then the core's other tasks run. Orders from the session are followed between turns.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Once};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{unconstrained, yield_now};
use tokio::time::{Sleep, sleep_until};
use weft_socket::{Account, Budget, Charge, Running};
use weft_volume::Attachment;

use crate::block::{self, Done};
use crate::chain::Chain;
use crate::error::{Broken, Closed};
use crate::event::{Event, Kicks};
use crate::limits::{BATCH_REQUESTS, POLL_TIME, TURN_BYTES_MAX, TURN_REQUESTS_MAX, UNANSWERED_MAX};
use crate::memory::{Log, Memory};
use crate::ring::Ring;

/// What the queues of one connection have in common.
pub struct Shared {
    pub disk: Arc<Attachment>,
    budget: Arc<Budget>,
    /// A guest could otherwise fill the log, by resetting its device again and again.
    warning: Once,
}

impl Shared {
    pub fn new(disk: Arc<Attachment>, budget: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self { disk, budget, warning: Once::new() })
    }
}

/// What may change while a queue runs.
#[derive(Clone, Default)]
pub struct Setup {
    pub is_enabled: bool,
    pub call: Option<Arc<Event>>,
    pub error: Option<Arc<Event>>,
    /// Where the used ring lies for the log, if writes to it are logged.
    pub used_address: Option<u64>,
}

pub enum Order {
    /// It is answered once nothing of the former setup is used for new requests, or for logging.
    Follow(Setup, Memory, Option<Log>, oneshot::Sender<()>),
    /// It is answered with the ring's base, once every request that was taken has its answer.
    Stop(oneshot::Sender<u16>),
}

enum Pause {
    /// There may be more to do at once.
    Turn,
    Empty,
    /// A parked request, the clock or an order will wake it.
    Blocked,
    Memory(usize),
}

/// Takes no request before its first order. When the orders end, it drops the requests that it has.
pub async fn run(
    ring: Ring,
    kick: Event,
    shared: &Shared,
    orders: mpsc::UnboundedReceiver<Order>,
) -> Result<(), Closed> {
    let (no_output, charged_bytes) = (RefCell::default(), Cell::new(0));
    let queue = Queue {
        ring,
        kicks: kick.listen()?,
        shared,
        setup: Setup::default(),
        memory: Rc::default(),
        log: None,
        stopping: None,
        is_broken: false,
        account: Account::new(&shared.budget, Some(shared.disk.listing().share()), &no_output, &charged_bytes),
        launch: |memory: Rc<Memory>, chain, held| async move {
            let _held = held;
            block::perform(&shared.disk, memory, chain).await
        },
        running: Running::default(),
        latest: None,
        grace: None,
        idle_since: None,
        is_busy: false,
    };
    // Turns bound the work. Tokio's own budget would only park requests that could have been answered at once.
    unconstrained(queue.run(orders)).await
}

struct Queue<'a, L, F> {
    ring: Ring,
    kicks: Kicks,
    shared: &'a Shared,
    setup: Setup,
    memory: Rc<Memory>,
    log: Option<Log>,
    stopping: Option<oneshot::Sender<u16>>,
    is_broken: bool,
    account: Account<'a>,
    /// Makes a request's future. It is a field so that the future's type has a name, `F`, and its box can be reused.
    launch: L,
    running: Running<F>,
    /// Within a turn, the last request that finished. Its data is on its way to the processor while the next one starts.
    latest: Option<Done>,
    /// Runs while the next request waits for a region to return.
    grace: Option<Pin<Box<Sleep>>>,
    idle_since: Option<Instant>,
    /// Whether its last idle time was so short that watching the ring would have paid.
    is_busy: bool,
}

impl<'a, L, F> Queue<'a, L, F>
where
    L: Fn(Rc<Memory>, Chain, Charge<'a>) -> F,
    F: Future<Output = Result<Done, Closed>>,
{
    async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) -> Result<(), Closed> {
        loop {
            let order = tokio::select! {
                biased;
                order = orders.recv() => order,
                result = self.work() => break result?,
            };
            match order {
                Some(Order::Follow(setup, memory, log, followed)) => {
                    self.ring.follow(&memory, log.clone().zip(setup.used_address))?;
                    self.ring.keep_order(log.is_some())?;
                    (self.setup, self.memory, self.log) = (setup, memory.into(), log);
                    // The last interrupt may have gone to a former eventfd, or with a former process.
                    self.setup.call.iter().for_each(|call| call.signal());
                    let _ = followed.send(());
                }
                Some(Order::Stop(stopped)) => self.stopping = Some(stopped),
                None => return Ok(()),
            }
        }
        let _ = self.stopping.map(|stopped| stopped.send(self.ring.base()));
        Ok(())
    }

    /// Ends when the queue has stopped. Loses nothing if it is dropped.
    async fn work(&mut self) -> Result<(), Closed> {
        loop {
            match poll_fn(|context| self.turn(context)).await? {
                Pause::Memory(bytes) => self.account.wait(bytes).await,
                Pause::Turn => yield_now().await,
                Pause::Empty | Pause::Blocked => return Ok(()),
            }
        }
    }

    fn turn(&mut self, context: &mut Context) -> Poll<Result<Pause, Closed>> {
        while self.kicks.poll(context)?.is_ready() {}
        self.resume(context)?;
        let parked_before = self.running.parked();
        let pause = self.take_in(context)?;
        let finished = self.running.parked() > parked_before && self.resume(context)?;
        self.answer_latest()?;
        self.show()?;
        self.account.settle();
        Poll::Ready(Ok(match pause {
            Pause::Turn | Pause::Memory(_) => pause,
            _ if self.stopping.is_some() && self.running.is_empty() && !self.takes_requests() => pause,
            Pause::Blocked if finished => Pause::Turn,
            Pause::Empty if !self.may_sleep()? => Pause::Turn,
            _ => return Poll::Pending,
        }))
    }

    fn takes_requests(&self) -> bool {
        !self.is_broken && if self.stopping.is_some() { self.ring.has_resumed() } else { self.setup.is_enabled }
    }

    /// With an empty ring. It is not watched while requests are parked, which would only take time from their work.
    fn may_sleep(&mut self) -> Result<bool, Closed> {
        if self.running.is_empty() {
            let now = Instant::now();
            if now - *self.idle_since.get_or_insert(now) < POLL_TIME && self.is_busy {
                return Ok(false);
            }
        }
        self.ring.ask_for_kick()?;
        Ok(self.ring.peek() == Ok(None))
    }

    /// Polls the parked requests that are new or were woken, and says whether any finished.
    fn resume(&mut self, context: &mut Context) -> Result<bool, Closed> {
        let mut finished = false;
        while let Some(done) = self.running.next_finished(context) {
            self.finish(done?)?;
            finished = true;
        }
        if finished {
            self.answer_latest()?;
            // Or a busy queue would use its memory again and again while others wait.
            self.account.settle();
        }
        Ok(finished)
    }

    fn take_in(&mut self, context: &mut Context) -> Result<Pause, Closed> {
        let mut turn_bytes = 0;
        for started in 0..TURN_REQUESTS_MAX {
            if !self.takes_requests() || self.ring.unanswered() >= UNANSWERED_MAX {
                return Ok(Pause::Blocked);
            }
            let Some(chain) = self.ring.peek().transpose() else { return Ok(Pause::Empty) };
            let chain = chain.and_then(|head| Chain::walk(head, |number| self.ring.descriptor(number), &self.memory));
            if matches!(chain, Err(Broken::Outside) | Ok(Chain { is_in_memory: false, .. })) && self.in_grace(context) {
                return Ok(Pause::Blocked);
            }
            let chain = match chain {
                Ok(chain) => chain,
                Err(broken) => return self.give_up(broken).map(|()| Pause::Blocked),
            };
            let bytes = size_of::<F>() + block::buffer_bytes(&chain);
            if !self.account.cover(bytes, self.running.is_empty()) {
                return Ok(if self.running.is_empty() { Pause::Memory(bytes) } else { Pause::Blocked });
            }
            if started == 0 {
                self.ring.decline_kicks()?;
                self.is_busy = self.idle_since.take().map_or(self.is_busy, |since| since.elapsed() < POLL_TIME);
            }
            turn_bytes += bytes;
            self.start(chain, bytes)?;
            if self.ring.unshown() >= BATCH_REQUESTS {
                self.show()?;
            }
            if turn_bytes >= TURN_BYTES_MAX {
                break;
            }
        }
        Ok(Pause::Turn)
    }

    fn in_grace(&mut self, context: &mut Context) -> bool {
        let end = self.memory.unsettled_until.filter(|&end| Instant::now() < end);
        self.grace = end.map(|end| Box::pin(sleep_until(end.into())));
        self.grace.as_mut().is_some_and(|grace| grace.poll_unpin(context).is_pending())
    }

    fn give_up(&mut self, broken: Broken) -> Result<(), Closed> {
        self.memory.loss.check()?;
        let volume = &self.shared.disk.listing().description().name;
        self.shared.warning.call_once(|| {
            tracing::warn!("a guest's queue on volume {volume} is stopped until the guest resets the device: {broken}");
        });
        self.is_broken = true;
        self.setup.error.iter().for_each(|error| error.signal());
        Ok(())
    }

    fn start(&mut self, chain: Chain, bytes: usize) -> Result<(), Closed> {
        self.ring.take(chain.head);
        let future = (self.launch)(self.memory.clone(), chain, self.account.charge(bytes));
        self.running.start(future).map_or(Ok(()), |done| self.finish(done?))
    }

    fn finish(&mut self, done: Done) -> Result<(), Closed> {
        self.answer_latest()?;
        done.prefetch();
        self.latest = Some(done);
        Ok(())
    }

    /// The log is the one of this moment, which may have begun after the request did.
    fn answer_latest(&mut self) -> Result<(), Closed> {
        let Some(done) = self.latest.take() else { return Ok(()) };
        done.deliver();
        self.log.iter().try_for_each(|log| done.mark(log))?;
        self.ring.answer(done.chain.head, done.written_bytes())
    }

    fn show(&mut self) -> Result<(), Closed> {
        if self.ring.show()? {
            self.setup.call.iter().for_each(|call| call.signal());
        }
        self.memory.loss.check()
    }
}
