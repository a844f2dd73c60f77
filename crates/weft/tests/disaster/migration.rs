//! `weft cluster migrate`

use std::fs;

use crate::cluster::Cluster;
use crate::rig::{SERVE, coordinator_files};
use crate::stored::{Stored, stores};

#[test]
fn a_filled_node_becomes_a_cluster_that_outlives_it() {
    let (cluster, mut stored) = (Cluster::new(&[]), Stored::default());
    let ([first, second, third], migrate) = (&cluster.rigs, format!("cluster migrate {}", cluster.access()));
    let node = first.serve("");
    first.succeeds("share create other --quota 1GiB");
    ["default", "other"].into_iter().for_each(|share| stored.add(first, share));
    stored.add_volume(first, "disk");
    let before = stores(first);
    first.fails(&migrate, &["is running", "stop it"]);
    drop(node);

    first.fails(&cluster.serving(0), &["weft cluster migrate"]);
    for _ in 0..2 {
        first.says(&migrate, "now a cluster's");
    }
    first.fails(SERVE, &["--etcd"]);
    third.serve("").stop();
    third.fails(&migrate, &["already holds a cluster", "--etcd-prefix"]);
    third.serve("").stop();
    fs::remove_dir_all(&third.data).unwrap();

    let [node, _second, _third] = cluster.serve_all();
    assert_eq!(stores(second), before);
    stored.verify(first);
    stored.add(second, "other");
    cluster.await_protection(1);
    drop(node);
    first.says("check", "checked by the cluster's scrub");
    fs::remove_dir_all(&first.data).unwrap();
    stored.verify(third);
    stored.add(third, "default");
    stored.verify(second);
}

#[test]
fn an_interrupted_migration_lets_nobody_in_and_can_be_run_again() {
    // The first and last transactions fit, and those of the copy do not.
    let (mut cluster, mut stored) = (Cluster::new(&["--max-txn-ops=3"]), Stored::default());
    let migrate = |cluster: &Cluster| format!("cluster migrate {}", cluster.access());
    let is_closed = |cluster: &Cluster| cluster.rigs[1].fails(&cluster.serving(1), &["being moved", "cluster migrate"]);
    let shm = tempfile::tempdir_in("/dev/shm").unwrap();
    let disk = format!("--disk {:?}", shm.path());
    for round in 0..2 {
        let node = cluster.rigs[0].serve(&format!("--disk disk {disk}"));
        stored.add(&cluster.rigs[0], "default");
        node.stop();
        if round == 0 {
            cluster.rigs[0].fails(&migrate(&cluster), &[]);
            is_closed(&cluster);
        }
    }
    cluster.relaunch_etcd();

    let (first, spare) = (&cluster.rigs[0], &cluster.rigs[2]);
    fs::rename(first.path("disk"), first.path("away")).unwrap();
    first.fails(&migrate(&cluster), &["disks are missing"]);
    fs::rename(first.path("away"), first.path("disk")).unwrap();

    let old = coordinator_files(shm.path()).remove(0);
    let old_bytes = fs::read(&old).unwrap();
    // It cannot be deleted, so the run ends before its last step.
    let obstacle = first.path("disk/coordinator-0000000000000000-1.redb");
    fs::create_dir(&obstacle).unwrap();
    first.fails(&migrate(&cluster), &["cannot remove the coordinator"]);
    fs::remove_dir(obstacle).unwrap();
    fs::write(old, old_bytes).unwrap();
    spare.fails(&format!("{SERVE} {disk}"), &["later state of the coordinator"]);
    first.fails(SERVE, &["--etcd"]);
    first.fails(&cluster.serving(0), &["being moved"]);
    first.fails(&format!("{} --etcd-prefix /other/", migrate(&cluster)), &["not to this etcd"]);
    is_closed(&cluster);

    first.succeeds(&migrate(&cluster));
    assert!([shm.path(), &first.data].iter().all(|directory| coordinator_files(directory).is_empty()));
    let _nodes = [0, 1].map(|node| cluster.serve(node));
    stored.verify(&cluster.rigs[1]);
}
