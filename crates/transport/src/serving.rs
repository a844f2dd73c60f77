//! The end of a connection that answers calls.
//!
//! Each request is a task of its own, which outlives the connection. It counts against the [`Window`] until its reply
//! is on its way.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::connection::Connection;
use crate::fault::Fault;
use crate::frame::{Frame, Kind};
use crate::limits::Window;
use crate::{Handler, Message, Service};

#[derive(Default)]
struct Replies {
    /// Each with the size of its request.
    ready: RefCell<VecDeque<(Frame, usize)>>,
    sendable: Notify,
}

pub async fn serve(connection: Connection, handler_of: impl Fn(Service) -> Option<Arc<dyn Handler>>) -> Fault {
    let (replies, window) = (Rc::new(Replies::default()), RefCell::new(Window::default()));
    let next = || {
        let (reply, request_bytes) = replies.ready.borrow_mut().pop_front()?;
        window.borrow_mut().leave(request_bytes);
        Some(reply)
    };
    let deliver = |Frame { id, kind, message: request }| {
        let Kind::Request(service) = kind else { return Err(Fault::Violation("a reply in place of a request")) };
        if !window.borrow().has_room() {
            return Err(Fault::Violation("more requests than may be in flight"));
        }
        let request_bytes = request.total_bytes();
        window.borrow_mut().enter(request_bytes);
        let (handler, replies) = (handler_of(service), Rc::downgrade(&replies));
        tokio::task::spawn_local(async move {
            let (kind, message) = answer(handler, request).await;
            if let Some(replies) = replies.upgrade() {
                replies.ready.borrow_mut().push_back((Frame { id, kind, message }, request_bytes));
                replies.sendable.notify_one();
            }
        });
        Ok(())
    };
    connection.run(&replies.sendable, next, deliver).await
}

async fn answer(handler: Option<Arc<dyn Handler>>, request: Message) -> (Kind, Message) {
    let Some(handler) = handler else { return (Kind::NotServed, Message::default()) };
    let reply = handler.handle(request).await;
    if reply.check_size().is_ok() { (Kind::Reply, reply) } else { (Kind::ReplyTooLarge, Message::default()) }
}
