//! One TCP connection, run by one task in turns.
//!
//! A turn takes the requests of one read, polls each once, parks those that must wait, and writes all ready replies.
//! Then the core's other tasks run, so the journal works on this turn's writes while the next ones arrive.

use std::cell::Cell;
use std::future::{self, poll_fn};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::{AbortRegistration, Abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::{unconstrained, yield_now};
use tokio::time::{Sleep, sleep, timeout};

use super::budget::{Account, Budget, Charge};
use super::inbox::{Inbox, Pause, Received};
use super::outbox::Outbox;
use super::roster::{Roster, Seat};
use super::{Closed, Exchange, Link, Programs};
use crate::limits::{
    CONNECTION_REQUESTS_MAX, KEEPALIVE, REPLY_HEAD_BYTES, SMALL_BYTES, STALL_TICK, TURN_REPLY_BYTES, TURN_REQUESTS_MAX,
};
use crate::wire::rpc::{self, AcceptStatus};

/// The head of a large record, and then its body.
const TURN_READS_MAX: usize = 2;

pub async fn serve_connection(
    socket: std::net::TcpStream,
    programs: &impl Programs,
    budget: &Budget,
    roster: &Roster,
    stall_timeout: Duration,
) -> Result<(), Closed> {
    let Some((seat, signals)) = roster.admit() else { return Err(Closed::Evicted) };
    let link = Link::new(socket.peer_addr()?, socket.local_addr()?);
    let mut socket = configure(socket)?;
    let serve = async {
        let charged_bytes = Cell::new(0);
        let (reader, writer) = socket.split();
        let connection = Connection {
            programs,
            link: &link,
            seat: &seat,
            inbox: Inbox::new(reader),
            outbox: Outbox::new(writer.as_ref(), &link.output)?,
            account: Account::new(budget, &link, &charged_bytes),
            // Both are captured whole, so that their charges last until the request ends.
            launch: |request, charge| async move {
                let (Request { exchange, .. }, _) = (&request, &charge);
                exchange.complete(programs).await
            },
            next: None,
            parked: FuturesUnordered::new(),
            tick: None,
            stall_timeout,
        };
        connection.run(signals.drain).await?;
        Ok(linger(&mut socket).await?)
    };
    // Turns bound the work. Tokio's own budget would only park requests that could have been answered at once.
    Abortable::new(unconstrained(serve), signals.close).await.unwrap_or(Err(Closed::Evicted))
}

fn configure(socket: std::net::TcpStream) -> io::Result<TcpStream> {
    socket.set_nonblocking(true)?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    TcpStream::from_std(socket)
}

/// Closing a socket with unread input resets it, which would discard the replies that the kernel has not sent yet.
async fn linger(socket: &mut TcpStream) -> io::Result<()> {
    socket.shutdown().await?;
    let mut discarded = vec![0; SMALL_BYTES];
    while let Ok(Ok(1..)) = timeout(STALL_TICK, socket.read(&mut discarded)).await {
        yield_now().await;
    }
    Ok(())
}

struct Request<'a> {
    exchange: Exchange<'a>,
    reply_bytes: usize,
    _record_charge: Option<Rc<Charge<'a>>>,
}

struct Connection<'a, P, L, F> {
    programs: &'a P,
    link: &'a Link,
    seat: &'a Seat<'a>,
    inbox: Inbox<'a>,
    outbox: Outbox<'a>,
    account: Account<'a>,
    /// Makes a request's future. It is a field so that the future's type has a name, `F`, and its box can be reused.
    launch: L,
    /// Received, but not started for want of memory.
    next: Option<Request<'a>>,
    parked: FuturesUnordered<Pin<Box<F>>>,
    /// Runs while the peer is waited for.
    tick: Option<Pin<Box<Sleep>>>,
    stall_timeout: Duration,
}

impl<'a, P, L, F> Connection<'a, P, L, F>
where
    P: Programs,
    L: Fn(Request<'a>, Charge<'a>) -> F,
    F: Future<Output = Result<(), Closed>>,
{
    /// Ends when the input has ended or `drain` is signalled, and all that was received is answered.
    async fn run(mut self, drain: AbortRegistration) -> Result<(), Closed> {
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
        if self.programs.is_superseded(self.link) {
            return Poll::Ready(Err(Closed::Superseded));
        }
        let ticked = self.tick.take_if(|tick| tick.poll_unpin(context).is_ready()).is_some();
        self.outbox.begin_turn();
        self.resume(context)?;
        let parked_before = self.parked.len();
        let pause = self.take_in(context)?;
        let finished = self.parked.len() > parked_before && self.resume(context)?;
        if let Some(backchannel) = self.link.backchannel.get() {
            backchannel.drain(context, &mut self.link.output.borrow_mut());
        }
        let sent = self.outbox.end_turn(context, ticked)?;
        self.account.settle();

        // A peer can keep its socket full of empty fragments, and still never finish its record.
        let receiving = matches!(pause, Pause::Peer | Pause::Turn) && self.inbox.is_midway();
        let sending = self.outbox.unsent_bytes() > 0;
        if ticked {
            let stall = self.inbox.stall.tick(receiving).max(self.outbox.stall.tick(sending));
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

    fn is_idle(&self) -> bool {
        self.parked.is_empty() && self.outbox.unsent_bytes() == 0
    }

    /// Polls the parked requests that are new or were woken, and says whether any finished.
    fn resume(&mut self, context: &mut Context) -> Result<bool, Closed> {
        let mut finished = false;
        while let Poll::Ready(Some(result)) = self.parked.poll_next_unpin(context) {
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
        let mut spare: Option<Pin<Box<F>>> = None;
        for started in 0..TURN_REQUESTS_MAX {
            if self.parked.len() >= CONNECTION_REQUESTS_MAX {
                return Ok(Pause::Full);
            } else if self.outbox.unsent_bytes() >= unsent_bytes_max {
                break;
            }
            let (idle, reads_max) = (self.is_idle(), if started == 0 { TURN_READS_MAX } else { 0 });
            let request = match self.next.take() {
                Some(request) => request,
                None => match self.inbox.next(context, &mut self.account, idle, reads_max)? {
                    Received::Nothing(pause) => return Ok(pause),
                    Received::Record(record, _record_charge) => {
                        if let Some(backchannel) = self.link.backchannel.get().filter(|_| rpc::is_reply(&record)) {
                            backchannel.deliver(&record);
                            continue;
                        }
                        let exchange = Exchange::parse(self.link, record)?;
                        Request { reply_bytes: self.programs.reply_bytes(&exchange), exchange, _record_charge }
                    }
                },
            };
            self.seat.note_call();
            let small_reply = request.reply_bytes <= SMALL_BYTES;
            // A program may box a part of its future, of about the same size again.
            let bytes = 2 * size_of::<F>() + REPLY_HEAD_BYTES + request.reply_bytes;
            // No procedure is large both ways. Such a call would wait for memory while it holds much.
            if !small_reply && request.exchange.record.len() > SMALL_BYTES {
                request.exchange.send(AcceptStatus::GarbageArguments, &());
            } else if self.account.cover(bytes, idle) || (idle && small_reply) {
                self.start(request, bytes, &mut spare)?;
            } else {
                self.next = Some(request);
                return Ok(Pause::for_memory(bytes, idle));
            }
        }
        Ok(Pause::Turn)
    }

    fn start(&mut self, request: Request<'a>, bytes: usize, spare: &mut Option<Pin<Box<F>>>) -> Result<(), Closed> {
        let future = (self.launch)(request, self.account.charge(bytes));
        let mut future = match spare.take() {
            Some(mut boxed) => {
                boxed.set(future);
                boxed
            }
            None => Box::pin(future),
        };
        // A parked future is polled again in this turn, and gets its real waker then.
        match future.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => {
                *spare = Some(future);
                result
            }
            Poll::Pending => {
                self.parked.push(future);
                Ok(())
            }
        }
    }
}
