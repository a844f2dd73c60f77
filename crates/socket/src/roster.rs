//! The open connections: bounds their number, and ends them at a stop.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::{AbortHandle, AbortRegistration};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

pub struct Roster {
    connections_max: usize,
    /// Counts arrivals, and is the clock by which connections are quiet.
    arrivals: AtomicU64,
    members: Mutex<HashMap<u64, Member>>,
    /// Whoever serves a socket holds a receiver.
    stopping: watch::Sender<bool>,
}

struct Member {
    last_call: Arc<AtomicU64>,
    drain: AbortHandle,
    close: AbortHandle,
}

/// What the roster may tell a connection.
pub struct Signals {
    /// Read no more, and finish what is in flight.
    pub drain: AbortRegistration,
    pub close: AbortRegistration,
}

/// A connection's place, until this is dropped.
pub struct Seat<'a> {
    roster: &'a Roster,
    id: u64,
    last_call: Arc<AtomicU64>,
    _serving: watch::Receiver<bool>,
}

impl Roster {
    pub fn new(connections_max: usize) -> Self {
        Self {
            connections_max,
            arrivals: AtomicU64::new(0),
            members: Mutex::default(),
            stopping: watch::Sender::new(false),
        }
    }

    pub fn connections(&self) -> usize {
        self.members.lock().len()
    }

    /// `None` after a stop. At the limit the quietest connection goes, so that idle ones cannot lock others out.
    pub fn admit(&self) -> Option<(Seat<'_>, Signals)> {
        let mut members = self.members.lock();
        if *self.stopping.borrow() {
            return None;
        }
        if members.len() >= self.connections_max {
            let (_, quietest) = members.iter().map(|(&id, member)| (member.last_call.load(Relaxed), id)).min()?;
            members.remove(&quietest)?.close.abort();
        }
        let id = self.arrivals.fetch_add(1, Relaxed);
        let last_call = Arc::new(AtomicU64::new(id));
        let ((drain, drained), (close, closed)) = (AbortHandle::new_pair(), AbortHandle::new_pair());
        members.insert(id, Member { last_call: last_call.clone(), drain, close });
        let seat = Seat { roster: self, id, last_call, _serving: self.stopping.subscribe() };
        Some((seat, Signals { drain: drained, close: closed }))
    }

    /// Ends when a stop begins.
    pub async fn stopping(&self) {
        let _ = self.stopping.subscribe().wait_for(|&stopping| stopping).await;
    }

    /// Ends when every connection is closed.
    pub async fn stop(&self, deadline: Duration) {
        self.stopping.send_replace(true);
        self.members.lock().values().for_each(|member| member.drain.abort());
        if timeout(deadline, self.stopping.closed()).await.is_err() {
            self.members.lock().values().for_each(|member| member.close.abort());
            self.stopping.closed().await;
        }
    }
}

impl Seat<'_> {
    pub fn note_call(&self) {
        self.last_call.store(self.roster.arrivals.load(Relaxed), Relaxed);
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.roster.members.lock().remove(&self.id);
    }
}
