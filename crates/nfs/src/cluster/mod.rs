//! Serving a share that is open on another node: `front` sends calls to its owner, and `owner` runs them.
//!
//! A call carries the generation of its front's attachment to the share. The front raises that when it gives up on a
//! change, and the owner runs no change of an older generation than it has seen, so none can land late.

mod front;
mod owner;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};
use tokio::time::{Instant, sleep_until};
use weft_fs::Routes;
use weft_transport::{Network, Turns};

use crate::limits::CATCH_UP_INTERVAL;
use crate::wire::forward::Generation;

/// A node's id, and the number of one of its spells in the cluster.
pub type Session = (u64, u64);

pub struct Cluster {
    network: Arc<dyn Network>,
    pub routes: Arc<dyn Routes>,
    session: Mutex<Option<Session>>,
    /// This node's counters, by share, where they are not 0.
    counters: RwLock<BTreeMap<u64, u64>>,
    /// The newest that other nodes have sent, by node and share.
    generations: RwLock<BTreeMap<(u64, u64), Generation>>,
    rounds_begun: AtomicU64,
    last_round: tokio::sync::Mutex<Round>,
    /// Of the shares, in the connections to their owners.
    turns: Turns,
    started: Instant,
}

/// One attempt to bring the list of shares up to date.
struct Round {
    number: u64,
    has_succeeded: bool,
    next_due: Instant,
}

impl Cluster {
    pub fn new(network: Arc<dyn Network>, routes: Arc<dyn Routes>) -> Self {
        Self {
            network,
            routes,
            session: Mutex::default(),
            counters: RwLock::default(),
            generations: RwLock::default(),
            rounds_begun: AtomicU64::new(0),
            last_round: Round { number: 0, has_succeeded: false, next_due: Instant::now() }.into(),
            turns: Turns::for_forwarding(),
            started: Instant::now(),
        }
    }

    /// The last that is known, since service goes on while the coordinator is away.
    pub fn session(&self) -> Option<Session> {
        let (now, mut last) = (self.routes.session(), self.session.lock());
        *last = now.max(*last);
        *last
    }

    /// Whether the list of shares has been brought up to date since this call. All who wait share one round.
    pub async fn catch_up(&self) -> bool {
        let begun_before = self.rounds_begun.load(SeqCst);
        let mut last = self.last_round.lock().await;
        if last.number <= begun_before {
            sleep_until(last.next_due).await;
            last.next_due = Instant::now() + CATCH_UP_INTERVAL;
            let number = self.rounds_begun.fetch_add(1, SeqCst) + 1;
            (last.has_succeeded, last.number) = (self.routes.catch_up().await, number);
        }
        last.has_succeeded
    }
}
