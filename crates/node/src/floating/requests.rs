//! What can be asked of any node about floating addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::join_all;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use weft_fabric::{NodeId, NodeStatus};

use super::limits::{ADDRESSES_MAX, RELEASE_PATIENCE};
use super::peers::Survey;
use super::records::{Obstacle, Seat, Stance, Table};
use super::spread::{self, Demand};
use super::steering::{Candidate, willing};
use super::{Floating, FloatingAddress};
use crate::node::poll;
use crate::{Error, Node};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AddressInfo {
    pub address: IpAddr,
    pub network: IpNet,
    /// The name of the node that answers on it now.
    pub node: Option<String>,
    /// No node that is up can hold it. Otherwise one without a node is moving.
    pub is_stranded: bool,
    /// Which nodes cannot hold it and why, in words.
    pub obstacles: Vec<String>,
}

impl AddressInfo {
    pub(crate) fn warning(&self) -> Option<String> {
        let Self { address, obstacles, .. } = self;
        self.is_stranded.then(|| format!("no node can hold the floating address {address}: {}", obstacles.join("; ")))
    }
}

impl Node {
    pub async fn addresses(self: &Arc<Self>) -> Vec<AddressInfo> {
        self.run(async |node| node.floating.infos()).await
    }

    /// Adds all or none, and gives them.
    pub async fn add_addresses(self: &Arc<Self>, addresses: Vec<FloatingAddress>) -> Result<Vec<AddressInfo>, Error> {
        self.run(async move |node| node.floating.add(addresses.iter().map(|it| it.0).collect()).await).await
    }

    pub async fn remove_address(self: &Arc<Self>, address: FloatingAddress) -> Result<(), Error> {
        self.run(async move |node| node.floating.remove(address.ip()).await).await
    }
}

impl Floating {
    pub fn infos(&self) -> Vec<AddressInfo> {
        let candidates = self.candidates();
        let info = |seat: &Seat| {
            let address = seat.address.addr();
            let obstacles = Vec::from_iter(candidates.iter().filter_map(|it| match it.offer.0.get(&address)? {
                Stance::Unable(obstacle) => Some((&it.node, obstacle)),
                _ => None,
            }));
            AddressInfo {
                address,
                network: seat.address.trunc(),
                node: answering(seat, &candidates).map(|node| node.name.clone()),
                is_stranded: obstacles.len() == candidates.len(),
                obstacles: in_words(obstacles),
            }
        };
        self.table().seats.0.values().map(info).collect()
    }

    /// Those that a node answers on now, with the prefixes of their networks; IPv4 first.
    pub fn held(&self) -> Vec<(IpNet, NodeId)> {
        let candidates = self.candidates();
        self.table().seats.0.values().filter_map(|it| Some((it.address, answering(it, &candidates)?.id))).collect()
    }

    async fn add(&self, addresses: Vec<IpNet>) -> Result<Vec<AddressInfo>, Error> {
        self.fabric.catch_up().await?;
        let (table, candidates) = (Table::load(&self.fabric)?, self.candidates());
        let ips = Vec::from_iter(addresses.iter().map(IpNet::addr));
        self.vet(&ips, &table)?;
        let ask = async |it: &Candidate| Some((it.node.clone(), self.survey(it.node.id, addresses.clone()).await?));
        let surveys = Vec::from_iter(join_all(candidates.iter().map(ask)).await.into_iter().flatten());
        let mut demands = self.demands(&table, &candidates);
        for (index, &ip) in ips.iter().enumerate() {
            demands.push(demand(ip, index, &surveys)?);
        }
        let moves = spread::needed(&demands);
        let seat = |demand: &Demand| {
            let it = moves.iter().find(|it| it.address == demand.address.addr() && it.from.is_none())?;
            Some((it.address, Seat { address: demand.address, holder: it.to }))
        };
        let new = Vec::from_iter(demands.iter().filter_map(seat));
        let insert = |seats: &mut BTreeMap<IpAddr, Seat>| {
            let before = seats.len();
            for &(ip, seat) in &new {
                seats.entry(ip).or_insert(seat);
            }
            ensure_room(seats.len()).map(|()| seats.len() > before)
        };
        Table::update(&self.fabric, insert).await?;
        let added = || Vec::from_iter(self.infos().into_iter().filter(|info| ips.contains(&info.address)));
        poll(RELEASE_PATIENCE, || added().iter().all(|info| info.node.is_some() || info.is_stranded)).await;
        Ok(added())
    }

    /// What can be refused without asking any node.
    fn vet(&self, ips: &[IpAddr], table: &Table) -> Result<(), Error> {
        if ips.is_empty() {
            return Err(Error::Invalid("give at least one address".into()));
        }
        let nodes = self.fabric.nodes();
        ensure_room(table.seats.0.len() + ips.len())?;
        for (index, &ip) in ips.iter().enumerate() {
            if table.holder(ip).is_some() {
                return Err(Error::Taken(format!("{ip} is a floating address already; see weft address list")));
            } else if ips[..index].contains(&ip) {
                return Err(Error::Invalid(format!("{ip} is given twice")));
            } else if let Some(node) = nodes.iter().find(|node| node.address.is_some_and(|own| own.ip() == ip)) {
                return Err(taken_by(node, ip));
            }
        }
        Ok(())
    }

    async fn remove(&self, address: IpAddr) -> Result<(), Error> {
        self.fabric.catch_up().await?;
        if Table::load(&self.fabric)?.holder(address).is_none() {
            return Err(Error::NotFound(format!("{address} is not a floating address; see weft address list")));
        }
        Table::update(&self.fabric, |seats| Ok(seats.remove(&address).is_some())).await?;
        poll(RELEASE_PATIENCE, || self.candidates().iter().all(|it| !it.offer.holds(address))).await;
        Ok(())
    }
}

fn answering<'a>(seat: &Seat, candidates: &'a [Candidate]) -> Option<&'a NodeStatus> {
    candidates.iter().find(|it| it.node.id == seat.holder && it.offer.holds(seat.address.addr())).map(|it| &it.node)
}

/// For a new address, which has this index in each survey.
fn demand(ip: IpAddr, index: usize, surveys: &[(NodeStatus, Survey)]) -> Result<Demand, Error> {
    let verdicts = surveys.iter().map(|(node, survey)| (node, &survey[index]));
    let obstacles = Vec::from_iter(verdicts.clone().filter_map(|(node, it)| Some((node, it.as_ref().err()?))));
    if let Some((node, _)) = obstacles.iter().find(|(_, obstacle)| **obstacle == Obstacle::Own) {
        return Err(taken_by(node, ip));
    }
    let Some(address) = verdicts.clone().find_map(|(_, verdict)| verdict.clone().ok()) else {
        return Err(Error::Invalid(format!("no node can hold {ip}: {}", in_words(obstacles).join("; "))));
    };
    Ok(Demand { address, holder: None, able: willing(verdicts.filter(|(_, it)| it.is_ok()).map(|(node, _)| node)) })
}

fn taken_by(node: &NodeStatus, ip: IpAddr) -> Error {
    Error::Taken(format!("{ip} is an address of node {} itself; give one that no machine has", node.name))
}

fn ensure_room(count: usize) -> Result<(), Error> {
    let refusal =
        || Error::Invalid(format!("a pool has at most {ADDRESSES_MAX} floating addresses; remove some first"));
    (count <= ADDRESSES_MAX).then_some(()).ok_or_else(refusal)
}

/// One clause for each obstacle.
fn in_words(obstacles: Vec<(&NodeStatus, &Obstacle)>) -> Vec<String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    obstacles.into_iter().for_each(|(node, obstacle)| names.entry(obstacle).or_default().push(node.name.as_str()));
    let clause = |(obstacle, mut names): (_, Vec<_>)| {
        names.sort_unstable();
        format!("{} {} {obstacle}", if names.len() == 1 { "node" } else { "each of the nodes" }, names.join(", "))
    };
    names.into_iter().map(clause).collect()
}
