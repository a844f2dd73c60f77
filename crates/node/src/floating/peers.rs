//! What nodes say to each other about floating addresses. A holder calls when its connections have changed.
//!
//! Without a lease it calls all the time, to tell an outage of etcd from being cut off: it keeps its addresses while
//! more than half of the nodes answer, itself included, and none of them knows of another holder.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, join_all};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use weft_coordinator::Revision;
use weft_coordinator::record::Record;
use weft_fabric::NodeId;
use weft_transport::{Handler, Lane, Message, Network, Service};

use super::Floating;
use super::connections::Connection;
use super::holding::blocking;
use super::interfaces::Interfaces;
use super::limits::{NEWS_PATIENCE, TICK};
use super::records::{Obstacle, Table, is_up};
use crate::addressed;
use crate::limits::REPORT_PATIENCE;

/// For each address that was asked about: the same with the prefix of its network, or why the node cannot hold it.
pub type Survey = Vec<Result<IpNet, Obstacle>>;
type Clients = BTreeMap<IpAddr, Vec<Connection>>;

#[derive(Serialize, Deserialize)]
enum Request {
    Survey(Vec<IpNet>),
    News { from: NodeId, table: Option<Revision>, clients: Clients },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Survey(Survey),
    /// If it is newer than the caller's.
    Table(Option<Table>),
}

impl Record for Request {
    const NAME: &'static str = "request about floating addresses";
    const VERSION: u8 = 1;
}

impl Record for Reply {
    const NAME: &'static str = "reply about floating addresses";
    const VERSION: u8 = 1;
}

impl Handler for Floating {
    fn handle(self: Arc<Self>, request: Message) -> LocalBoxFuture<'static, Message> {
        Box::pin(async move {
            let Ok(request) = addressed::request(&request, self.fabric.node()) else { return Message::default() };
            Message { head: self.answer(request).await.encode().into(), body: Vec::new() }
        })
    }
}

impl Floating {
    pub(super) async fn tell_peers(self: Arc<Self>) {
        // For each peer, its session and the version of the connections that it has.
        let mut told = BTreeMap::new();
        while !self.is_stopped() {
            let (changed, this) = (self.fabric.changed(), self.fabric.node());
            if self.table().seats.0.values().all(|seat| seat.holder != this) {
                changed.await;
                continue;
            }
            let mut peers = Vec::from_iter(self.fabric.nodes().iter().map(|node| node.id));
            peers.retain(|&node| node != this && is_up(&self.fabric, node));
            let (is_in_doubt, sent, answers) = (!self.fabric.has_lease(), Instant::now(), Cell::new(0));
            let count_answer = || {
                answers.update(|answers| answers + 1);
                if is_in_doubt && 2 * answers.get() > peers.len() + 1 {
                    self.change(|state| state.vouched = Some(sent));
                }
            };
            count_answer();
            let call = async |&node: &NodeId| {
                let news = (self.fabric.session_of(node), self.connections.version());
                let is_known = told.get(&node) == Some(&news);
                let clients = if is_known { Clients::new() } else { self.connections.list() };
                ((is_in_doubt || !is_known) && self.tell(node, clients).await).then(&count_answer)?;
                Some((node, news))
            };
            let answered = join_all(peers.iter().map(call)).await;
            told.extend(answered.into_iter().flatten());
            sleep(TICK).await;
        }
    }

    /// Says whether the node has answered.
    pub(super) async fn tell(&self, node: NodeId, clients: Clients) -> bool {
        let news = Request::News { from: self.fabric.node(), table: self.table().revision, clients };
        let Some(Reply::Table(newer)) = self.call(node, news, NEWS_PATIENCE).await else { return false };
        if let Some(newer) = newer.filter(|newer| newer.revision > self.table().revision) {
            self.change(|state| state.heard = newer);
        }
        true
    }

    pub(super) async fn survey(&self, node: NodeId, addresses: Vec<IpNet>) -> Option<Survey> {
        let count = addresses.len();
        match self.call(node, Request::Survey(addresses), REPORT_PATIENCE).await? {
            Reply::Survey(survey) if survey.len() == count => Some(survey),
            _ => None,
        }
    }

    async fn call(&self, to: NodeId, request: Request, patience: Duration) -> Option<Reply> {
        let Some(peers) = self.peers.as_ref().filter(|_| to != self.fabric.node()) else {
            return Some(self.answer(request).await);
        };
        let message = addressed::message(to, request);
        let call = peers.call(self.fabric.address_of(to)?, Service::Addresses, Lane::Urgent, message);
        Reply::decode(&timeout(patience, call).await.ok()?.ok()?.head).ok()
    }

    async fn answer(&self, request: Request) -> Reply {
        match request {
            Request::Survey(addresses) => {
                let interfaces = blocking(Interfaces::read).await;
                let judge = |address| match &interfaces {
                    Ok(interfaces) => {
                        let fit = interfaces.fit(address)?;
                        fit.is_running.then_some(fit.address).ok_or(Obstacle::LinkDown)
                    }
                    Err(error) => Err(Obstacle::Failed(format!("cannot list its interfaces: {error}"))),
                };
                Reply::Survey(addresses.into_iter().map(judge).collect())
            }
            Request::News { from, table: theirs, mut clients } => {
                let table = self.table();
                let is_newer = table.revision > theirs;
                clients.retain(|&address, _| !is_newer || table.holder(address) == Some(from));
                self.state.lock().clients.extend(clients);
                Reply::Table(is_newer.then_some(table))
            }
        }
    }
}
