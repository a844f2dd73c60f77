//! RPC over one TCP connection.

use std::cell::RefCell;
use std::net::TcpStream;
use std::task::Context;

use bytes::{BufMut, Bytes};
use weft_socket::{Closed, Connections, Protocol, Socket, Step};

use super::{Exchange, Link, Programs};
use crate::limits::{RECORD_BYTES_MAX, SMALL_BYTES};
use crate::wire::rpc::{self, AcceptStatus};
use crate::wire::{Encoder, Frame, Framer};

pub async fn serve_connection(socket: TcpStream, programs: &impl Programs, all: &Connections) -> Result<(), Closed> {
    let link = Link::new(socket.peer_addr()?, socket.local_addr()?);
    all.serve(Socket::tcp(socket)?, Framer::new(RECORD_BYTES_MAX), &Calls { programs, link: &link }).await
}

struct Calls<'a, P> {
    programs: &'a P,
    link: &'a Link,
}

impl<'a, P: Programs> Protocol for Calls<'a, P> {
    type Record = Bytes;
    type Request = Exchange<'a>;

    const DROPS_ABANDONED: bool = false;

    fn output(&self) -> &RefCell<Encoder> {
        &self.link.output
    }

    fn accept(&self, record: Bytes) -> Result<Step<Exchange<'a>>, Closed> {
        if let Some(backchannel) = self.link.backchannel.get().filter(|_| rpc::is_reply(&record)) {
            backchannel.deliver(&record);
            return Ok(Step::Done);
        }
        let exchange = Exchange::parse(self.link, record)?;
        let reply_bytes = self.programs.reply_bytes(&exchange);
        // No procedure is large both ways. Such a call would wait for memory while it holds much.
        if reply_bytes > SMALL_BYTES && exchange.record.len() > SMALL_BYTES {
            exchange.send(AcceptStatus::GarbageArguments, &());
            return Ok(Step::Done);
        }
        Ok(Step::Run { request: exchange, reply_bytes })
    }

    fn answer(&self, exchange: &mut Exchange<'a>) -> impl Future<Output = Result<(), Closed>> {
        exchange.complete(self.programs)
    }

    fn begin_turn(&self) -> Result<(), Closed> {
        if self.programs.is_superseded(self.link) {
            return Err(Closed::because("the node has left the cluster and joined again since it was accepted"));
        }
        Ok(())
    }

    fn end_turn(&self, context: &mut Context) {
        if let Some(backchannel) = self.link.backchannel.get() {
            backchannel.drain(context, &mut self.link.output.borrow_mut());
        }
    }
}

impl weft_socket::Framer for Framer {
    type Record = Bytes;

    fn next(&mut self, input: &mut Bytes) -> Result<Frame, Closed> {
        self.next(input).map_err(Closed::because)
    }

    fn make_room(&mut self) {
        self.make_room();
    }

    fn gap(&mut self, bytes_min: usize) -> Option<impl BufMut> {
        self.gap(bytes_min)
    }

    fn is_midway(&self) -> bool {
        self.is_midway()
    }

    fn gathered_bytes(&self) -> usize {
        self.gathered_bytes()
    }
}
