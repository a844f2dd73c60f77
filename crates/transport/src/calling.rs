//! The end of a connection that makes calls.
//!
//! A request waits here only while its caller does. So however long a peer is frozen, the calls that were given up
//! cost no more than the one request that was being sent.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::fault::Fault;
use crate::frame::{Frame, Kind};
use crate::handshake::Handshakes;
use crate::limits::{CONNECT_TIMEOUT, Window};
use crate::{Error, Message, Service};

type Answer = oneshot::Sender<Result<Message, Error>>;

pub struct Link {
    peer: SocketAddr,
    calls: RefCell<Calls>,
    sendable: Notify,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    unsent: BTreeMap<u64, (Call, Message)>,
    /// A call that was given up stays until its reply comes, since it takes room at the peer.
    sent: BTreeMap<u64, Call>,
    window: Window,
}

struct Call {
    service: Service,
    bytes: usize,
    answer: Answer,
}

/// Withdraws a request that is still unsent.
struct Ticket {
    link: Rc<Link>,
    id: u64,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _withdrawn = self.link.calls.borrow_mut().unsent.remove(&self.id);
    }
}

impl Link {
    pub fn new(peer: SocketAddr) -> Rc<Self> {
        Rc::new(Self { peer, calls: RefCell::default(), sendable: Notify::new() })
    }

    pub fn call(
        self: Rc<Self>,
        service: Service,
        request: Message,
    ) -> impl Future<Output = Result<Message, Error>> + use<> {
        let (answer, answered) = oneshot::channel();
        let mut calls = self.calls.borrow_mut();
        calls.last_id += 1;
        let id = calls.last_id;
        calls.unsent.insert(id, (Call { service, bytes: request.total_bytes(), answer }, request));
        drop(calls);
        self.sendable.notify_one();
        let ticket = Ticket { link: self, id };
        async move { answered.await.unwrap_or_else(|_| Err(Fault::Closed.for_callers_of(ticket.link.peer))) }
    }

    /// Connects, and carries calls until the connection ends.
    pub async fn run(&self, handshakes: Handshakes) -> Fault {
        match timeout(CONNECT_TIMEOUT, handshakes.connect(self.peer)).await.unwrap_or(Err(Fault::Stalled)) {
            Ok(connection) => connection.run(&self.sendable, || self.next(), |frame| self.deliver(frame)).await,
            Err(fault) => fault,
        }
    }

    pub fn fail_all(&self, fault: &Fault) {
        let error = fault.for_callers_of(self.peer);
        let Calls { unsent, sent, .. } = self.calls.take();
        for call in sent.into_values().chain(unsent.into_values().map(|(call, _)| call)) {
            let _ = call.answer.send(Err(error.clone()));
        }
    }

    fn next(&self) -> Option<Frame> {
        let mut calls = self.calls.borrow_mut();
        if !calls.window.has_room() {
            return None;
        }
        let (id, (call, message)) = calls.unsent.pop_first()?;
        let kind = Kind::Request(call.service);
        calls.window.enter(call.bytes);
        calls.sent.insert(id, call);
        Some(Frame { id, kind, message })
    }

    fn deliver(&self, frame: Frame) -> Result<(), Fault> {
        let mut calls = self.calls.borrow_mut();
        let call = calls.sent.remove(&frame.id).ok_or(Fault::Violation("a reply to no request"))?;
        calls.window.leave(call.bytes);
        if !calls.unsent.is_empty() {
            self.sendable.notify_one();
        }
        drop(calls);
        let (peer, service) = (self.peer, call.service);
        let _ = call.answer.send(match frame.kind {
            Kind::Reply => Ok(frame.message),
            Kind::NotServed => Err(Error::Unreachable(format!("peer {peer} does not serve {service:?} yet"))),
            Kind::ReplyTooLarge => Err(Error::Unreachable(format!("the reply of peer {peer} is too large to send"))),
            Kind::Request(_) => return Err(Fault::Violation("a request in place of a reply")),
        });
        Ok(())
    }
}
