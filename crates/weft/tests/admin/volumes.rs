//! Volumes in a cluster, used and changed through nodes that do not own them.

use rustix::process::Signal;

use crate::blocks::Disk;
use crate::cluster::{Cluster, wait_until_healthy};
use crate::files::{MIB, noise};
use crate::rig::wait_until;

#[test]
fn a_volume_is_resized_moved_and_drained_through_any_node_and_outlives_its_owner() {
    let (mut cluster, content) = (Cluster::new(&["", "", ""]), noise(1, 2 * MIB));
    let [first, second, third] = [0, 1, 2].map(|index| Disk(&cluster.rigs[index], "disk"));
    first.0.succeeds("volume create disk 1MiB");
    second.0.says("volume move disk n0", "n0 (tied to it)");
    second.write(0, &content[..MIB]);
    let _client = third.hold();
    second.0.says("volume resize disk 2MiB", "2097152 bytes");
    second.write(MIB, &content[MIB..]);
    wait_until("all nodes know the size", || third.shown()["size_bytes"] == 2 * MIB);
    third.0.fails("volume resize disk 1MiB", &["--shrink"]);
    assert!(third.read() == content);
    assert!([first, second, third].iter().all(|disk| std::fs::exists(disk.text("vhost_socket")).unwrap()));

    first.0.says("volume move disk n1", "n1 (tied to it)");
    assert_eq!(cluster.node(0, 1)["volumes"], 1);
    first.0.succeeds("node drain n1");
    assert_ne!(first.text("owner"), "n1");
    assert!(second.read() == content);
    first.0.succeeds("node drain n1 --cancel");

    first.0.succeeds("volume move disk n0");
    cluster.restart(0);
    wait_until("it is back at home", || Disk(&cluster.rigs[1], "disk").text("owner") == "n0");
    wait_until_healthy(&cluster.rigs[1]);
    cluster.kill(0, 1);
    cluster.rigs[1].succeeds("volume resize disk 3MiB");
    assert!(Disk(&cluster.rigs[1], "disk").read() == [&content[..], &[0; MIB]].concat());
}

#[test]
fn a_volume_is_not_deleted_or_shrunk_while_any_node_has_or_may_have_a_client() {
    let mut cluster = Cluster::new(&["", "", ""]);
    cluster.rigs[0].succeeds("volume create disk 2MiB");
    cluster.rigs[0].succeeds("volume move disk n0");
    let (client, socket) = (Disk(&cluster.rigs[2], "disk").hold(), Disk(&cluster.rigs[0], "disk").text("vhost_socket"));
    for line in ["volume delete disk --yes", "volume resize disk 1MiB --shrink"] {
        cluster.rigs[1].fails(line, &["in use", "NBD on a Unix socket of node n2"]);
    }
    cluster.processes[2].as_ref().unwrap().signal(Signal::STOP);
    cluster.rigs[1].fails("volume delete disk --yes", &["node n2 does not answer"]);
    drop(client);
    cluster.kill(2, 1);
    cluster.restart(2);
    wait_until_healthy(&cluster.rigs[1]);
    cluster.rigs[1].succeeds("volume delete disk --yes");
    wait_until("its socket is gone from other nodes", || !std::fs::exists(&socket).unwrap());
}
