//! All connections of one server: their memory, their number, and their end at a stop.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Abortable;
use tokio::task::unconstrained;
use tokio::time::timeout;

use crate::limits::{HANDSHAKE_TIMEOUT, HANDSHAKES_MAX};
use crate::roster::Roster;
use crate::{Budget, Closed, Framer, Protocol, Socket, connection};

pub struct Connections {
    pub(crate) budget: Arc<Budget>,
    pub(crate) stall_timeout: Duration,
    served: Roster,
    /// Apart from the others, so that strangers cannot take the place of a client.
    greeted: Roster,
}

impl Connections {
    /// One more than `served_max` closes the one that has been quiet longest. `stall_timeout` is for a peer that stops
    /// in the middle of a record or does not read, while memory is plentiful.
    pub fn new(budget: Arc<Budget>, served_max: usize, stall_timeout: Duration) -> Self {
        Self { budget, stall_timeout, served: Roster::new(served_max), greeted: Roster::new(HANDSHAKES_MAX) }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// How many are served, and so past their handshake.
    pub fn count(&self) -> usize {
        self.served.connections()
    }

    /// Runs a handshake for at most [`HANDSHAKE_TIMEOUT`]. One more than [`HANDSHAKES_MAX`] ends the oldest.
    pub async fn greet<T>(&self, handshake: impl Future<Output = Result<T, Closed>>) -> Result<T, Closed> {
        let (_seat, signals) = self.greeted.admit().ok_or(Closed::Evicted)?;
        let handshake = Abortable::new(timeout(HANDSHAKE_TIMEOUT, handshake), signals.close);
        handshake.await.map_err(|_| Closed::Evicted)?.map_err(|_| Closed::Stalled)?
    }

    /// Ends when the connection is closed. Dropping it closes the connection, and drops its requests.
    pub async fn serve<P: Protocol>(
        &self,
        mut socket: Socket,
        framer: impl Framer<Record = P::Record>,
        protocol: &P,
    ) -> Result<(), Closed> {
        let (seat, signals) = self.served.admit().ok_or(Closed::Evicted)?;
        let serve = async {
            connection::run(self, &seat, signals.drain, &mut socket, framer, protocol).await?;
            Ok(socket.linger().await?)
        };
        // Turns bound the work. Tokio's own budget would only park requests that could have been answered at once.
        Abortable::new(unconstrained(serve), signals.close).await.unwrap_or(Err(Closed::Evicted))
    }

    /// Ends when a stop begins.
    pub async fn stopping(&self) {
        self.served.stopping().await;
    }

    /// Reads no more requests, answers those in flight within `patience`, and ends when every connection is closed.
    pub async fn stop(&self, patience: Duration) {
        tokio::join!(self.served.stop(patience), self.greeted.stop(Duration::ZERO));
    }
}
