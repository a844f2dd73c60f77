//! Who may join a cluster.

use crate::cluster::{Cluster, listed};
use crate::rig::{Rig, SERVE};

#[test]
fn nodes_that_join_or_return_greet_without_a_warning() {
    let mut cluster = Cluster::new(&["", "", ""]);
    cluster.restart(0);
    for rig in &cluster.rigs {
        let banner = rig.banner();
        assert!(banner.contains("To mount the share default") && !banner.contains("Warning"), "{banner}");
    }
}

#[test]
fn a_wrong_key_and_another_clusters_disk_are_refused_by_name() {
    let (cluster, mut other, rig) = (Cluster::new(&[""]), Cluster::new(&[""]), Rig::new());
    other.processes.clear();
    let (key, wrong_key) = (format!("{:?}", cluster.home.path("key")), format!("{:?}", other.home.path("key")));
    let (line, disk) = (format!("{SERVE} {}", cluster.options(1)), format!("{:?}", other.rigs[0].path("disk")));
    rig.fails(&line.replace(&key, &wrong_key), &[&wrong_key, "is not this cluster's"]);
    rig.fails(&line.replace(&key, "nowhere"), &["nowhere"]);
    rig.fails(&format!("{line} --disk {disk}"), &[&disk, "belongs to another pool"]);
    cluster.rigs[0].fails(&format!("disk add {disk}"), &[&disk, "belongs to another pool"]);
    assert_eq!([listed(&cluster.rigs[0], "node").len(), listed(&cluster.rigs[0], "disk").len()], [1, 1]);
}
