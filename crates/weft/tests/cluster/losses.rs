//! Nodes that die.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use crate::cluster::{Cluster, NODES, OWNER, Setup};
use crate::load::mount;
use crate::rig::run;
use crate::sandbox::{Volatile, apart};

const QUICK_REPAIR: &str = "--repair-after 1s";
/// Longer than a call waits for a share that has no owner.
const LONG_FAULT: Duration = Duration::from_secs(12);

#[test]
fn two_copies_survive_losing_the_owner_and_when_healed_its_successor() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { options: QUICK_REPAIR, ..Setup::default() });
        for lost in 1..=2 {
            cluster.destroy(&[cluster.owner()]);
            cluster.load.goes_on();
            cluster.await_down(lost);
            cluster.await_protection(1);
        }
        cluster.finish();
    });
}

#[test]
fn two_copies_survive_a_node_that_returns_empty_and_when_healed_losing_the_owner() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { options: "--repair-after 1h", ..Setup::default() });
        let wiped = cluster.fullest_follower();
        cluster.destroy(&[wiped]);
        cluster.load.goes_on();
        cluster.await_status("copies are missing", |status| status["failures_survived"] == 0);
        cluster.boot(&[wiped]);
        cluster.await_protection(1);
        assert_eq!(cluster.owner(), OWNER);
        cluster.destroy(&[OWNER]);
        cluster.finish();
    });
}

#[test]
fn three_copies_survive_losing_two_nodes_at_once() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { copies: 3, options: QUICK_REPAIR, ..Setup::default() });
        cluster.destroy(&[OWNER, cluster.fullest_follower()]);
        cluster.load.goes_on();
        cluster.await_down(2);
        cluster.await_status("each has a copy of everything", |status| status["failures_survived"] == 1);
        cluster.finish();
    });
}

#[test]
fn below_the_least_copies_reads_go_on_and_writes_wait() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { copies: 3, options: "--min-copies 3", ..Setup::default() });
        let other = cluster.fullest_follower();
        cluster.kill(&[OWNER, other]);
        run(async {
            let client = mount(cluster.load.nodes()[0]).await.unwrap();
            let root = client.root();
            let mut create = pin!(client.create(&root, "late"));
            assert!(timeout(LONG_FAULT, &mut create).await.is_err(), "it was answered with two nodes left");
            cluster.load.reads_go_on();
            cluster.boot(&[other]);
            create.await.unwrap();
        });
        cluster.finish();
    });
}

#[test]
fn two_copies_survive_losing_a_rack() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { has_racks: true, options: QUICK_REPAIR, copies: 2 });
        cluster.destroy(&[OWNER, 1]);
        cluster.load.goes_on();
        cluster.await_down(2);
        cluster.await_protection(1);
        cluster.finish();
    });
}

#[test]
fn nothing_acknowledged_is_lost_when_all_power_is_cut() {
    apart(|directory| {
        let storage = Volatile::mount(directory);
        let mut cluster = Cluster::start(directory, Setup::default());
        for _ in 0..2 {
            cluster.kill(&NODES);
            (0..3).for_each(|member| cluster.etcd.kill(member));
            storage.lose_power();
            (0..3).for_each(|member| cluster.etcd.restart(member).unwrap());
            cluster.boot(&NODES);
            cluster.load.goes_on();
        }
        cluster.await_protection(1);
        cluster.finish();
    });
}
