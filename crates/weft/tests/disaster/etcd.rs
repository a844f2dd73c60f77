//! `weft recover` and `weft check` in a cluster.

use std::os::unix::fs::FileExt;
use std::{fs, thread};

use crate::cluster::Cluster;
use crate::rig::{Process, files_in, wait_until};
use crate::stored::{Stored, stores};

/// Three nodes, shares with two and with three copies, and a volume.
fn filled() -> (Cluster, [Process; 3], Stored) {
    let (cluster, mut stored) = (Cluster::new(&[]), Stored::default());
    let nodes = cluster.serve_all();
    cluster.await_protection(0);
    stored.add(&cluster.rigs[0], "default");
    cluster.rigs[1].succeeds("share create safest --copies 3");
    stored.add(&cluster.rigs[1], "safest");
    stored.add_volume(&cluster.rigs[2], "disk");
    (cluster, nodes, stored)
}

#[test]
fn a_wiped_etcd_is_rebuilt_node_by_node() {
    let (mut cluster, [first, second, third], mut stored) = filled();
    let before = stores(&cluster.rigs[0]);
    drop(third);
    cluster.rigs[2].fails(&cluster.recovering(), &["is sound"]);
    // So that the third has stale replicas.
    stored.add(&cluster.rigs[0], "safest");
    drop([first, second]);
    cluster.restore_etcd();

    let (rigs, recover) = (&cluster.rigs, cluster.recovering());
    rigs[0].fails(&cluster.serving(0), &["coordinator is empty", "weft recover"]);
    rigs[0].fails("recover", &["--etcd"]);
    for node in [2, 2, 0] {
        rigs[node].says(&recover, "of node node-1");
    }
    rigs[0].fails(&cluster.serving(0), &["being rebuilt", "of node node-1"]);
    for node in [1, 1, 0] {
        rigs[node].says(&recover, "is rebuilt");
    }
    let _nodes = cluster.serve_all();
    stored.verify(&rigs[2]);
    assert_eq!(stores(&rigs[2]), before);
    stored.add(&rigs[1], "default");
    cluster.await_protection(0);
    stored.verify(&rigs[0]);
}

#[test]
fn a_restored_etcd_stops_the_nodes_and_is_rebuilt_by_all_at_once() {
    let (mut cluster, nodes, mut stored) = filled();
    cluster.back_up_etcd();
    for rig in &cluster.rigs {
        wait_until("etcd is back", || rig.weft("share set default --any-port").output().unwrap().status.success());
    }
    cluster.rigs[2].succeeds("share create later");
    ["later", "default"].into_iter().for_each(|share| stored.add(&cluster.rigs[2], share));
    let before = stores(&cluster.rigs[2]);
    cluster.restore_etcd();

    let (rigs, recover) = (&cluster.rigs, cluster.recovering());
    for (index, mut node) in nodes.into_iter().enumerate() {
        assert_eq!(node.wait().code(), Some(1));
        assert!(rigs[index].log().contains("restored from a backup"));
        rigs[index].fails(&cluster.serving(index), &["the coordinator", "backup", "weft recover"]);
    }
    thread::scope(|scope| rigs.iter().for_each(|rig| drop(scope.spawn(|| rig.succeeds(&recover)))));
    let _nodes = cluster.serve_all();
    stored.verify(&rigs[0]);
    assert_eq!(stores(&rigs[0]), before);
    stored.add(&rigs[0], "later");
    stored.verify(&rigs[1]);
}

#[test]
fn a_recovery_finishes_without_a_lost_node_only_when_told_to() {
    let (mut cluster, nodes, mut stored) = filled();
    cluster.await_protection(0);
    drop(nodes);
    cluster.restore_etcd();

    let (rigs, recover) = (&cluster.rigs, cluster.recovering());
    rigs[1..].iter().for_each(|rig| rig.says(&recover, "of node node-0"));
    rigs[1].says(&format!("{recover} --without-missing"), "left out");
    let _nodes = [1, 2].map(|node| cluster.serve(node));
    stored.verify(&rigs[1]);
    stored.add(&rigs[2], "default");
    cluster.await_protection(1);
    stored.verify(&rigs[2]);

    // Should it turn up after all, it disturbs nothing.
    rigs[0].fails(&cluster.serving(0), &["was not there"]);
    rigs[0].fails(&recover, &["still run", "stop them"]);
    stored.verify(&rigs[1]);
}

#[test]
fn a_killed_node_is_checked_without_etcd() {
    let (mut cluster, nodes, _) = filled();
    drop(nodes);
    cluster.etcd.kill(0);
    for rig in &cluster.rigs {
        assert!(rig.json("check")["checked_bytes"].as_u64().unwrap() > 7 << 20);
    }
    let rig = &cluster.rigs[0];
    let files = files_in(&rig.data).into_iter().filter(|file| file.extension().is_some_and(|kind| kind == "extent"));
    let files: Vec<_> = files.map(|file| fs::File::options().write(true).open(file).unwrap()).collect();
    // After the last append, as a torn append would be.
    files.iter().for_each(|file| file.write_all_at(&[7; 4096], file.metadata().unwrap().len()).unwrap());
    rig.says("check", "checked by the cluster's scrub");
    files.iter().for_each(|file| file.write_all_at(b"rot", 4096 + 33).unwrap());
    rig.fails("check", &["is damaged", "other nodes' copies"]);
}
