//! Changing who holds what. Every node works out the same moves from its mirror, and makes those that are its to make.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::sleep;
use weft_coordinator::record::Record;
use weft_coordinator::{Revision, Transaction};
use weft_fabric::{NodeId, NodeStatus};

use super::Floating;
use super::limits::{CALM, MOVE_PAUSE, RELEASE_PATIENCE, RENEWAL_INTERVAL, ROUND_PAUSE};
use super::records::{OFFER_PREFIX, Offer, Seat, Stance, Table, is_up};
use super::spread::{self, Demand, Move};
use crate::Error;
use crate::node::poll;

/// A node that is up.
pub struct Candidate {
    pub node: NodeStatus,
    pub offer: Offer,
}

/// A value, and since when it has been the same.
struct Steady<T>(T, Instant);

impl<T: PartialEq> Steady<T> {
    fn since(&mut self, value: T) -> Instant {
        if self.0 != value {
            *self = Self(value, Instant::now());
        }
        self.1
    }
}

struct Calm {
    able: Steady<Vec<BTreeSet<NodeId>>>,
    table: Steady<Option<Revision>>,
}

impl Floating {
    pub(super) async fn steer(self: Arc<Self>) {
        let mut calm = Calm { able: Steady(Vec::new(), Instant::now()), table: Steady(None, Instant::now()) };
        while !self.is_stopped() {
            let (changed, progress) = (self.fabric.changed(), pin!(self.progress.notified()));
            if let Err(error) = self.steer_once(&mut calm).await {
                tracing::debug!("cannot move floating addresses: {error}");
            }
            let is_in_use = calm.table.0.is_some();
            sleep(ROUND_PAUSE).await;
            tokio::select! {
                () = changed => {}
                () = progress => {}
                () = sleep(RENEWAL_INTERVAL), if is_in_use => {}
            }
        }
    }

    async fn steer_once(&self, calm: &mut Calm) -> Result<(), Error> {
        let revision = Table::load(&self.fabric)?.revision;
        let last_move = calm.table.since(revision);
        if revision.is_none() || !self.fabric.has_lease() {
            return Ok(());
        }
        self.publish_offer().await?;
        let (this, demands) = (self.fabric.node(), self.demands(&Table::load(&self.fabric)?, &self.candidates()));
        let last_change = calm.able.since(demands.iter().map(|demand| demand.able.clone()).collect());
        let mut moves = spread::needed(&demands);
        if moves.is_empty() && last_change.elapsed() >= CALM && last_move.elapsed() >= MOVE_PAUSE {
            moves.extend(spread::evening(&demands));
        }
        let (own, mut others): (Vec<_>, Vec<_>) = moves.into_iter().partition(|it| it.from == Some(this));
        others.retain(|_| self.fabric.may_take_over());
        self.give(&own).await?;
        self.store(&others, |holder| !is_up(&self.fabric, holder)).await
    }

    /// Also deletes the offers of nodes that were removed.
    async fn publish_offer(&self) -> Result<(), Error> {
        let key = Offer::key(self.fabric.node());
        let build = || {
            let (stored, value) = (self.fabric.entry(&key), self.state.lock().offer.encode());
            if stored.as_ref().is_some_and(|entry| entry.value == value) {
                return Ok::<_, Error>(None);
            }
            let put = Transaction::default().expect(&key, stored.map(|entry| entry.revision)).put(&key, value);
            let known = Vec::from_iter(self.fabric.nodes().iter().map(|node| Offer::key(node.id)));
            Ok(Some(match self.fabric.entries(OFFER_PREFIX).into_iter().find(|entry| !known.contains(&entry.key)) {
                Some(left) if left.key != key => put.expect(&left.key, Some(left.revision)).delete(left.key),
                _ => put,
            }))
        };
        self.fabric.change(build).await.map(drop)
    }

    /// Lets go first, so that no request that came here runs after the client has gone on at the next holder.
    async fn give(&self, moves: &[Move]) -> Result<(), Error> {
        if moves.is_empty() {
            return Ok(());
        }
        let leaving = BTreeSet::from_iter(moves.iter().map(|it| it.address));
        self.change(|state| state.leaving = leaving.clone());
        poll(RELEASE_PATIENCE, || self.connections.held().iter().all(|held| !leaving.contains(held))).await;
        let mut clients = self.state.lock().clients.clone();
        clients.retain(|address, _| leaving.contains(address));
        let successors = BTreeSet::from_iter(moves.iter().map(|it| it.to));
        join_all(successors.into_iter().map(|node| self.tell(node, clients.clone()))).await;
        let stored = self.store(moves, |_| true).await;
        self.change(|state| state.leaving.clear());
        stored
    }

    /// Leaves out the moves that others have overtaken.
    async fn store(&self, moves: &[Move], may_take_from: impl Fn(NodeId) -> bool) -> Result<(), Error> {
        let edit = |seats: &mut BTreeMap<IpAddr, Seat>| {
            let mut is_changed = false;
            for &Move { address, from, to } in moves {
                if let Some(seat) = seats.get_mut(&address).filter(|it| Some(it.holder) == from)
                    && may_take_from(seat.holder)
                {
                    (seat.holder, is_changed) = (to, true);
                }
            }
            Ok(is_changed)
        };
        Table::update(&self.fabric, edit).await
    }

    pub(super) fn has_any_to_give(&self) -> bool {
        let moves = spread::needed(&self.demands(&self.table(), &self.candidates()));
        moves.iter().any(|it| it.from == Some(self.fabric.node()))
    }

    pub(super) fn candidates(&self) -> Vec<Candidate> {
        let candidate = |node: NodeStatus| match node.id == self.fabric.node() {
            true => Candidate { offer: self.state.lock().offer.clone(), node },
            false => Candidate { offer: Offer::load(&self.fabric, node.id), node },
        };
        self.fabric.nodes().into_iter().filter(|node| is_up(&self.fabric, node.id)).map(candidate).collect()
    }

    pub(super) fn demands(&self, table: &Table, candidates: &[Candidate]) -> Vec<Demand> {
        let is_isolated = self.fabric.is_isolated();
        let demand = |seat: &Seat| {
            let is_able = |Candidate { node, offer }: &&Candidate| match offer.0.get(&seat.address.addr()) {
                // One that was only just chosen has not said anything yet.
                stance if node.id == seat.holder => stance.is_none_or(Stance::is_able),
                stance => stance.is_some_and(Stance::is_able) && (node.is_reached || is_isolated),
            };
            let able = willing(candidates.iter().filter(is_able).map(|candidate| &candidate.node));
            Demand { address: seat.address, holder: Some(seat.holder), able }
        };
        table.seats.0.values().map(demand).collect()
    }
}

/// A node that is being drained holds only what no other can.
pub fn willing<'a>(able: impl Iterator<Item = &'a NodeStatus> + Clone) -> BTreeSet<NodeId> {
    let is_last_resort = able.clone().all(|node| node.is_draining);
    able.filter(|node| is_last_resort || !node.is_draining).map(|node| node.id).collect()
}
