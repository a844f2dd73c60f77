//! Nodes that live on while the others cannot tell. Their clients keep asking, and must never read anything stale.

use rustix::process::Signal;
use weft_bench::nfs::Error;

use crate::cluster::{Cluster, NODES, OWNER, Setup};
use crate::load::mount;
use crate::network::Network;
use crate::rig::run;
use crate::sandbox::apart;

#[test]
fn a_frozen_owner_wakes_to_what_its_successor_wrote() {
    apart(|directory| {
        let cluster = Cluster::start(directory, Setup::default());
        run(async {
            let client = mount(OWNER).await.unwrap();
            cluster.load.ledger().check_slots(&client).await.unwrap();
            cluster.signal(OWNER, Signal::STOP);
            cluster.load.goes_on();
            // The reads are in its socket before it can hear of anything else.
            let wake = async { cluster.signal(OWNER, Signal::CONT) };
            match tokio::join!(biased; cluster.load.ledger().check_slots(&client), wake).0 {
                // A node closes its connections when it joins again.
                Err(Error::Connection(_)) => cluster.load.ledger().check_slots(&mount(OWNER).await.unwrap()).await,
                checked => checked,
            }
            .unwrap();
        });
        assert_ne!(cluster.owner(), OWNER);
        cluster.await_return(OWNER);
        cluster.finish();
    });
}

#[test]
fn writes_go_around_a_frozen_follower() {
    apart(|directory| {
        let cluster = Cluster::start(directory, Setup { copies: 3, ..Setup::default() });
        let frozen = cluster.fullest_follower();
        cluster.signal(frozen, Signal::STOP);
        cluster.await_down(1);
        cluster.load.goes_on();
        cluster.signal(frozen, Signal::CONT);
        cluster.await_return(frozen);
        assert_eq!(cluster.owner(), OWNER);
        cluster.finish();
    });
}

#[test]
fn an_owner_that_is_cut_from_etcd_is_replaced() {
    the_owner_is_replaced_after(|network| network.cut_from_etcd(OWNER));
}

#[test]
fn an_owner_that_is_cut_from_its_peers_is_replaced() {
    the_owner_is_replaced_after(|network| {
        for peer in peers() {
            network.cut_calls(OWNER, peer);
            network.cut_calls(peer, OWNER);
        }
    });
}

#[test]
fn an_owner_that_cannot_call_its_peers_is_replaced() {
    the_owner_is_replaced_after(|network| peers().for_each(|peer| network.cut_calls(OWNER, peer)));
}

#[test]
fn an_owner_that_its_peers_cannot_call_is_replaced() {
    the_owner_is_replaced_after(|network| peers().for_each(|peer| network.cut_calls(peer, OWNER)));
}

fn peers() -> impl Iterator<Item = usize> {
    NODES.into_iter().filter(|&node| node != OWNER)
}

fn the_owner_is_replaced_after(cut: impl FnOnce(&mut Network)) {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        cluster.load.excuse(OWNER);
        cut(&mut cluster.network);
        cluster.load.until("another node is the owner", || cluster.owner() != OWNER);
        cluster.load.goes_on();
        cluster.network.mend();
        cluster.await_return(OWNER);
        cluster.finish();
    });
}
