//! What a connection tells its protocol, and how it shares the core and the log.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use weft_socket::{
    Budget, CONNECTION_REQUESTS_MAX, Closed, Connections, Hangup, HeadFramer, Heads, PIECE_BYTES, Piece, Protocol,
    STALL_TIMEOUT, SendQueue, Socket, Step, Throttle,
};

/// A request is one byte, the milliseconds that it takes. It has no reply.
#[derive(Default)]
struct Sleeper {
    reply_bytes: usize,
    work_bytes: usize,
    output: RefCell<SendQueue>,
    started: Cell<usize>,
    in_turn: Cell<usize>,
    in_turn_max: Cell<usize>,
    /// Each hold, and how many requests had started before it.
    unread: RefCell<Vec<(Duration, usize)>>,
}

struct Delays;

impl Heads for Delays {
    type Head = u8;

    fn head_bytes(&self) -> usize {
        1
    }

    fn parse(&self, bytes: &[u8]) -> Result<(u8, usize), Closed> {
        Ok((bytes[0], 0))
    }
}

impl Protocol for Sleeper {
    type Record = Piece<u8>;
    type Request = u8;

    const DROPS_ABANDONED: bool = false;

    fn output(&self) -> &RefCell<SendQueue> {
        &self.output
    }

    fn accept(&self, piece: Piece<u8>) -> Result<Step<u8>, Closed> {
        Ok(Step::Run { request: piece.head, reply_bytes: self.reply_bytes })
    }

    async fn answer(&self, delay: &mut u8) -> Result<(), Closed> {
        [&self.started, &self.in_turn].iter().for_each(|count| count.update(|count| count + 1));
        self.in_turn_max.update(|most| most.max(self.in_turn.get()));
        tokio::time::sleep(Duration::from_millis((*delay).into())).await;
        Ok(())
    }

    fn work_bytes(&self, _: &u8) -> usize {
        self.work_bytes
    }

    fn note_unread(&self, time: Duration) {
        self.unread.borrow_mut().push((time, self.started.get()));
    }

    fn begin_turn(&self) -> Result<(), Closed> {
        self.in_turn.set(0);
        Ok(())
    }
}

async fn serve(sleeper: Sleeper, requests: &[u8]) -> Sleeper {
    let (mut client, server) = UnixStream::pair().unwrap();
    client.write_all(requests).unwrap();
    drop(client);
    let connections = Connections::new(Budget::new(4 << 20).into(), 1, STALL_TIMEOUT);
    connections.serve(Socket::unix(server).unwrap(), HeadFramer::new(Delays), &sleeper).await.unwrap();
    assert_eq!(sleeper.started.get(), requests.len());
    sleeper
}

#[tokio::test]
async fn a_hold_is_told_before_the_next_request_starts() {
    for (reply_bytes, fitting) in [(0, CONNECTION_REQUESTS_MAX), (2 << 20, 1)] {
        let sleeper = serve(Sleeper { reply_bytes, ..Sleeper::default() }, &vec![250; fitting + 1]).await;
        let (time, started) = sleeper.unread.borrow()[0];
        assert!(time > Duration::from_millis(20) && started == fitting, "{time:?} {started}");
    }
}

#[tokio::test]
async fn the_holds_of_a_full_connection_that_keeps_moving_do_not_add_up() {
    let start = Instant::now();
    let unread = serve(Sleeper { reply_bytes: 2 << 20, ..Sleeper::default() }, &[5; 20]).await.unread.take();
    assert!(unread.len() > 10 && unread.iter().map(|(time, _)| time).sum::<Duration>() <= start.elapsed());
}

#[tokio::test]
async fn a_turn_ends_after_much_work_even_without_replies() {
    let sleeper = serve(Sleeper { work_bytes: PIECE_BYTES / 2, ..Sleeper::default() }, &[0; 64]).await;
    assert_eq!(sleeper.in_turn_max.get(), 2);
}

#[test]
fn a_flood_of_messages_gives_one_a_second() {
    let (throttle, start) = (Throttle::default(), Instant::now());
    let count = (0..1000).filter(|_| throttle.may_log()).count() as u64;
    assert!((1..=1 + start.elapsed().as_secs()).contains(&count));
}

#[test]
fn a_hangup_is_seen_behind_unread_input() {
    let (mut client, server) = UnixStream::pair().unwrap();
    let seen = || [Hangup::Sending, Hangup::Whole].map(|hangup| hangup.has_happened(&server));
    client.write_all(b"unread").unwrap();
    assert_eq!(seen(), [false, false]);
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(seen(), [true, false]);
    drop(client);
    assert_eq!(seen(), [true, true]);
}
