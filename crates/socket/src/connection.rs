//! One connection, run by one task in turns.
//!
//! A turn takes the requests of one read, polls each once, parks those that must wait, and writes all ready replies.
//! Then the core's other tasks run, so the journal works on this turn's writes while the next ones arrive.

use std::cell::Cell;
use std::future::{self, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{AbortRegistration, Abortable};
use tokio::task::yield_now;
use tokio::time::{Instant, Sleep, sleep};

use crate::budget::{Account, Charge};
use crate::inbox::{Inbox, Pause, Received};
use crate::limits::{
    CONNECTION_REQUESTS_MAX, REPLY_HEAD_BYTES, SMALL_BYTES, STALL_TICK, TURN_REPLY_BYTES, TURN_REQUESTS_MAX,
    TURN_WORK_BYTES,
};
use crate::outbox::Outbox;
use crate::roster::Seat;
use crate::stall::Stall;
use crate::{Closed, Connections, Framer, Protocol, Running, Socket, Step};

/// The head of a large record, and then its body.
const TURN_READS_MAX: usize = 2;

/// Ends when the input has ended or `drain` is signalled, and all that was received is answered.
pub async fn run<P: Protocol>(
    connections: &Connections,
    seat: &Seat<'_>,
    drain: AbortRegistration,
    socket: &mut Socket,
    framer: impl Framer<Record = P::Record>,
    protocol: &P,
) -> Result<(), Closed> {
    let charged_bytes = Cell::new(0);
    let mut connection = Connection {
        protocol,
        seat,
        outbox: Outbox::new(socket, protocol.output())?,
        inbox: Inbox::new(socket, framer),
        account: Account::new(&connections.budget, protocol.share(), protocol.output(), &charged_bytes),
        // Both are captured whole, so that their charges last until the request ends.
        launch: |mut accepted, charge| async move {
            let (Accepted { request, .. }, _) = (&mut accepted, &charge);
            protocol.answer(request).await
        },
        next: None,
        held_since: None,
        running: Running::default(),
        has_expected: false,
        supply: Stall::default(),
        tick: None,
        stall_timeout: connections.stall_timeout,
    };
    connection.run(drain).await
}

struct Accepted<'a, R> {
    request: R,
    reply_bytes: usize,
    _record_charge: Option<Rc<Charge<'a>>>,
}

struct Connection<'a, P: Protocol, C, L, F> {
    protocol: &'a P,
    seat: &'a Seat<'a>,
    inbox: Inbox<'a, C>,
    outbox: Outbox<'a>,
    account: Account<'a>,
    /// Makes a request's future. It is a field so that the future's type has a name, `F`, and its box can be reused.
    launch: L,
    /// Received, but not started for want of memory.
    next: Option<Accepted<'a, P::Request>>,
    /// Since when it has been full or short of memory, and has started no request.
    held_since: Option<Instant>,
    running: Running<F>,
    /// It has been read whatever memory was left, so it may hold more than the budget covers.
    has_expected: bool,
    /// Of the data that requests wait for. No other record ends it.
    supply: Stall,
    /// Runs while the peer is waited for.
    tick: Option<Pin<Box<Sleep>>>,
    stall_timeout: Duration,
}

impl<'a, P, C, L, F> Connection<'a, P, C, L, F>
where
    P: Protocol,
    C: Framer<Record = P::Record>,
    L: Fn(Accepted<'a, P::Request>, Charge<'a>) -> F,
    F: Future<Output = Result<(), Closed>>,
{
    async fn run(&mut self, drain: AbortRegistration) -> Result<(), Closed> {
        let mut drain = Abortable::new(future::pending::<()>(), drain);
        loop {
            let turn = poll_fn(|context| {
                self.inbox.ended |= drain.poll_unpin(context).is_ready();
                self.turn(context)
            });
            match turn.await? {
                Pause::End => return Ok(()),
                Pause::Memory(bytes) => self.account.wait(bytes).await,
                _ => yield_now().await,
            }
        }
    }

    /// Pending if the socket, a parked request or the clock will wake the task when there is more to do.
    fn turn(&mut self, context: &mut Context) -> Poll<Result<Pause, Closed>> {
        self.protocol.begin_turn()?;
        let ticked = self.tick.take_if(|tick| tick.poll_unpin(context).is_ready()).is_some();
        self.outbox.begin_turn();
        self.resume(context)?;
        // Only here, where a request that needs more has asked for it.
        if !self.protocol.is_expecting() {
            self.supply.end();
        }
        let parked_before = self.running.parked();
        let pause = self.take_in(context)?;
        self.running.free_spare();
        match pause {
            Pause::Full | Pause::Memory(_) => _ = self.held_since.get_or_insert_with(Instant::now),
            _ => self.end_hold(),
        }
        if P::DROPS_ABANDONED && self.inbox.is_abandoned {
            return Poll::Ready(Err(Closed::Abandoned));
        }
        let finished = self.running.parked() > parked_before && self.resume(context)?;
        self.protocol.end_turn(context);
        let sent = self.outbox.end_turn(self.inbox.socket, context, ticked)?;
        if self.has_expected {
            self.supply.moved(self.protocol.take_supplied_bytes());
            self.account.overdraw()?;
        }
        self.account.settle();

        // A peer can keep its socket full of empty fragments, and still never finish its record.
        let receiving =
            matches!(pause, Pause::Peer | Pause::Turn) && (self.inbox.is_midway() || self.protocol.is_expecting());
        let sending = self.outbox.unsent_bytes() > 0;
        if ticked {
            let withheld = self.supply.tick(receiving && self.protocol.is_expecting());
            let stall = self.inbox.stall.tick(receiving).max(self.outbox.stall.tick(sending)).max(withheld);
            if stall > self.stall_timeout || self.account.patience().is_some_and(|patience| stall > patience) {
                return Poll::Ready(Err(Closed::Stalled));
            }
        }
        if (receiving || sending) && self.tick.is_none() {
            let _ = self.tick.insert(Box::pin(sleep(STALL_TICK))).poll_unpin(context);
        }
        Poll::Ready(Ok(match pause {
            Pause::End if self.is_idle() => pause,
            Pause::Turn | Pause::Memory(_) => pause,
            Pause::Full if finished || sent => Pause::Turn,
            _ if sent && sending => Pause::Turn,
            _ => return Poll::Pending,
        }))
    }

    fn end_hold(&mut self) {
        if let Some(since) = self.held_since.take() {
            self.protocol.note_unread(since.elapsed());
        }
    }

    fn is_idle(&self) -> bool {
        self.running.is_empty() && self.outbox.unsent_bytes() == 0
    }

    /// Polls the parked requests that are new or were woken, and says whether any finished.
    fn resume(&mut self, context: &mut Context) -> Result<bool, Closed> {
        let mut finished = false;
        while let Some(result) = self.running.next_finished(context) {
            result?;
            finished = true;
        }
        if finished {
            // Or a busy connection would use its memory again and again while others wait.
            self.account.settle();
        }
        Ok(finished)
    }

    fn take_in(&mut self, context: &mut Context) -> Result<Pause, Closed> {
        let unsent_bytes_max = self.outbox.unsent_bytes() + TURN_REPLY_BYTES;
        let mut work_bytes = 0;
        for started in 0..TURN_REQUESTS_MAX {
            let expecting = self.protocol.is_expecting();
            self.has_expected |= expecting;
            if self.running.parked() >= CONNECTION_REQUESTS_MAX && !expecting {
                return Ok(Pause::Full);
            } else if self.outbox.unsent_bytes() >= unsent_bytes_max || work_bytes >= TURN_WORK_BYTES {
                break;
            }
            let (idle, reads_max) = (self.is_idle(), if started == 0 { TURN_READS_MAX } else { 0 });
            let request = match self.next.take() {
                Some(request) => request,
                None => match self.inbox.next(context, &mut self.account, (idle, expecting), reads_max)? {
                    Received::Nothing(pause) => return Ok(pause),
                    Received::Record(record, _record_charge) => {
                        self.seat.note_call();
                        match self.protocol.accept(record)? {
                            Step::Run { request, reply_bytes } => Accepted { request, reply_bytes, _record_charge },
                            Step::Done => continue,
                            Step::Last => {
                                self.inbox.close();
                                return Ok(Pause::End);
                            }
                        }
                    }
                },
            };
            let small_reply = request.reply_bytes <= SMALL_BYTES;
            // A protocol may box a part of its future, of about the same size again.
            let bytes = 2 * size_of::<F>() + REPLY_HEAD_BYTES + request.reply_bytes;
            if self.account.cover(bytes, idle) || (idle && small_reply) || expecting {
                self.end_hold();
                work_bytes += self.protocol.work_bytes(&request.request);
                self.running.start((self.launch)(request, self.account.charge(bytes))).transpose()?;
            } else {
                self.next = Some(request);
                return Ok(Pause::for_memory(bytes, idle));
            }
        }
        Ok(Pause::Turn)
    }
}
