//! The requests in flight on one connection, whatever its protocol. A request costs no task and no allocation.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::task::{Poll, Waker};
use std::time::Duration;

/// A server that answers nothing for a whole period of this length is given up.
const SILENCE_MAX: Duration = Duration::from_secs(120);
pub const CONNECT_TIME_MAX: Duration = Duration::from_secs(10);

pub struct Calls<T> {
    last_id: Cell<u32>,
    table: RefCell<foldhash::HashMap<u32, Call<T>>>,
    /// Whether a call has waited, and no reply has come, since the watchdog last looked.
    silent: Cell<bool>,
    failure: RefCell<Option<String>>,
}

enum Call<T> {
    Waiting(Waker),
    Answered(T),
}

/// A call, which is forgotten when its caller goes.
pub struct Pending<'a, T> {
    calls: &'a Calls<T>,
    pub id: u32,
}

impl<T> Calls<T> {
    pub fn new() -> Self {
        // An NFS server takes a repeated id from the same host for a retry.
        let last_id = Cell::new(rand::random_range(0..u32::MAX));
        Self { last_id, table: RefCell::default(), silent: Cell::new(false), failure: RefCell::default() }
    }

    /// Its id is never `u32::MAX`, which iSCSI reserves.
    pub fn begin(&self) -> Pending<'_, T> {
        self.last_id.update(|id| (id + 1) % u32::MAX);
        Pending { calls: self, id: self.last_id.get() }
    }

    pub fn is_empty(&self) -> bool {
        self.table.borrow().is_empty()
    }

    pub fn deliver(&self, id: u32, answer: T) {
        self.silent.set(false);
        if let Some(call) = self.table.borrow_mut().get_mut(&id)
            && let Call::Waiting(waker) = std::mem::replace(call, Call::Answered(answer))
        {
            waker.wake();
        }
    }

    /// Runs what moves the connection's bytes. Once that fails, or the server goes silent, every call fails.
    pub async fn drive(&self, traffic: impl Future<Output = io::Result<Infallible>>) {
        let Err(error) = tokio::select! {
            biased;
            ended = traffic => ended,
            ended = self.watch() => ended,
        };
        self.failure.replace(Some(error.to_string()));
        for call in self.table.borrow().values() {
            if let Call::Waiting(waker) = call {
                waker.wake_by_ref();
            }
        }
    }

    async fn watch(&self) -> io::Result<Infallible> {
        loop {
            self.silent.set(!self.is_empty());
            tokio::time::sleep(SILENCE_MAX).await;
            if self.silent.get() {
                return Err(io::Error::other(format!("the server has not answered for {SILENCE_MAX:?}")));
            }
        }
    }
}

/// Why a connection failed. Whether the calls in flight took effect is unknown.
#[derive(Debug, thiserror::Error)]
#[error("the connection failed: {0}")]
pub struct Broken(pub String);

impl<T> Pending<'_, T> {
    /// To be awaited right after the request is sent: an answer that comes earlier is not kept.
    pub fn answer(&self) -> impl Future<Output = Result<T, Broken>> {
        poll_fn(|context| {
            let mut table = self.calls.table.borrow_mut();
            match (table.remove(&self.id), &*self.calls.failure.borrow()) {
                (Some(Call::Answered(answer)), _) => Poll::Ready(Ok(answer)),
                (_, Some(failure)) => Poll::Ready(Err(Broken(failure.clone()))),
                (_, None) => {
                    table.insert(self.id, Call::Waiting(context.waker().clone()));
                    Poll::Pending
                }
            }
        })
    }
}

impl<T> Drop for Pending<'_, T> {
    fn drop(&mut self) {
        self.calls.table.borrow_mut().remove(&self.id);
    }
}
