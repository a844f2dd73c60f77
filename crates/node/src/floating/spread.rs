//! Which node should hold which address, as a pure calculation.
//!
//! Each network's addresses are spread by themselves, since its clients can use no others. The totals break ties.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use weft_fabric::NodeId;

pub struct Demand {
    pub address: IpNet,
    pub holder: Option<NodeId>,
    /// The nodes that may hold it.
    pub able: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub address: IpAddr,
    pub from: Option<NodeId>,
    pub to: NodeId,
}

impl Demand {
    fn able_holder(&self) -> Option<NodeId> {
        self.holder.filter(|holder| self.able.contains(holder))
    }

    fn move_to(&self, to: NodeId) -> Move {
        Move { address: self.address.addr(), from: self.holder, to }
    }
}

#[derive(Default)]
struct Loads {
    by_network: BTreeMap<(NodeId, IpNet), usize>,
    totals: BTreeMap<NodeId, usize>,
}

impl Loads {
    fn of(demands: &[Demand]) -> Self {
        let mut loads = Self::default();
        demands.iter().filter_map(|it| Some((it.able_holder()?, it))).for_each(|(node, it)| loads.add(node, it));
        loads
    }

    fn add(&mut self, node: NodeId, demand: &Demand) {
        *self.by_network.entry((node, demand.address.trunc())).or_default() += 1;
        *self.totals.entry(node).or_default() += 1;
    }

    /// In the demand's network, and in all.
    fn get(&self, node: NodeId, demand: &Demand) -> (usize, usize) {
        let in_network = self.by_network.get(&(node, demand.address.trunc()));
        (in_network.copied().unwrap_or(0), self.totals.get(&node).copied().unwrap_or(0))
    }

    fn least(&self, demand: &Demand) -> Option<NodeId> {
        demand.able.iter().copied().min_by_key(|&node| self.get(node, demand))
    }
}

/// For the addresses that cannot stay where they are. One that no node may hold is left alone.
pub fn needed(demands: &[Demand]) -> Vec<Move> {
    let (mut loads, mut homeless) = (Loads::of(demands), Vec::from_iter(demands));
    homeless.retain(|demand| demand.able_holder().is_none());
    homeless.sort_by_key(|demand| demand.able.len());
    let place = |demand: &Demand| {
        let node = loads.least(demand)?;
        loads.add(node, demand);
        Some(demand.move_to(node))
    };
    homeless.into_iter().filter_map(place).collect()
}

/// The one move that does most for evenness, if any does something. Such moves never go round in a circle.
pub fn evening(demands: &[Demand]) -> Option<Move> {
    let loads = Loads::of(demands);
    let weigh = |demand: &Demand| {
        let (from, to) = (demand.able_holder()?, loads.least(demand)?);
        let (more, less) = (loads.get(from, demand), loads.get(to, demand));
        let gap = (more.0 - less.0, more.1.saturating_sub(less.1));
        (gap >= (1, 2)).then(|| (gap, demand.move_to(to)))
    };
    demands.iter().filter_map(weigh).max_by_key(|&(gap, _)| gap).map(|(_, it)| it)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `count` addresses of 10.0.`network`.0/24 that nobody holds.
    fn fresh(network: u8, count: u8) -> impl Iterator<Item = Demand> {
        let address = move |host| IpNet::new([10, 0, network, host].into(), 24).unwrap();
        (1..=count).map(move |host| Demand { address: address(host), holder: None, able: BTreeSet::new() })
    }

    fn allow(demands: &mut [Demand], nodes: impl IntoIterator<Item = u64> + Clone) {
        demands.iter_mut().for_each(|demand| demand.able = nodes.clone().into_iter().map(NodeId).collect());
    }

    /// Gives the number of moves that were needed, and of those for evenness.
    fn settle(demands: &mut [Demand]) -> (usize, usize) {
        let apply = |demands: &mut [Demand], it: Move| {
            let demand = demands.iter_mut().find(|demand| demand.address.addr() == it.address).unwrap();
            assert!(demand.holder == it.from && demand.able.contains(&it.to));
            demand.holder = Some(it.to);
        };
        let (moves, mut evenings) = (needed(demands), 0);
        moves.iter().for_each(|&it| apply(demands, it));
        while let Some(it) = evening(demands) {
            apply(demands, it);
            evenings += 1;
            assert!(evenings <= 2 * demands.len(), "it does not end");
        }
        (moves.len(), evenings)
    }

    fn counts(demands: &[Demand], nodes: u64) -> Vec<usize> {
        (0..nodes).map(|node| demands.iter().filter(|it| it.holder == Some(NodeId(node))).count()).collect()
    }

    #[test]
    fn new_addresses_are_even_in_each_network_and_in_all() {
        for (nodes, first, second) in (1..6).flat_map(|nodes| (0..49).map(move |it| (nodes, it / 7, it % 7))) {
            let mut demands = Vec::from_iter(fresh(0, first).chain(fresh(1, second)));
            allow(&mut demands, 0..nodes);
            assert_eq!(settle(&mut demands), (demands.len(), 0));
            for part in [&demands[..], &demands[..first.into()], &demands[first.into()..]] {
                let counts = counts(part, nodes);
                assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{counts:?}");
            }
        }
    }

    #[test]
    fn a_loss_or_a_newcomer_moves_no_more_than_it_must() {
        let mut demands = Vec::from_iter(fresh(0, 12));
        allow(&mut demands, 0..4);
        settle(&mut demands);
        allow(&mut demands, 1..4);
        assert_eq!((settle(&mut demands), counts(&demands, 4)), ((3, 0), vec![0, 4, 4, 4]));
        allow(&mut demands, 0..6);
        assert_eq!((settle(&mut demands), counts(&demands, 6)), ((0, 6), vec![2; 6]));
        allow(&mut demands, 0..7);
        assert_eq!(settle(&mut demands), (0, 1));
    }

    #[test]
    fn networks_of_one_address_each_are_spread_too() {
        let mut demands = Vec::from_iter((0..4).flat_map(|network| fresh(network, 1)));
        allow(&mut demands, [0]);
        settle(&mut demands);
        allow(&mut demands, 0..2);
        assert_eq!((settle(&mut demands), counts(&demands, 2)), ((0, 2), vec![2, 2]));
    }

    #[test]
    fn an_address_goes_only_where_it_may_and_stays_if_that_is_nowhere() {
        let mut demands = Vec::from_iter(fresh(0, 1).chain(fresh(1, 3)));
        allow(&mut demands[..1], 0..2);
        allow(&mut demands[1..], [0]);
        assert_eq!((settle(&mut demands), counts(&demands, 2)), ((4, 0), vec![3, 1]));
        allow(&mut demands, []);
        assert_eq!(settle(&mut demands), (0, 0));
    }
}
