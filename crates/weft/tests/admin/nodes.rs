//! `weft node` and `weft share move`

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;

use crate::cluster::{Cluster, listed, store_sample, text, verify, wait_until_healthy};
use crate::rig::{Process, Rig, SERVE, wait_until};

#[test]
fn any_node_lists_all_and_moves_a_share_to_one_named_in_any_way() {
    let mut cluster = Cluster::new(&["--rack a", "--rack b", "--rack b"]);
    let (rig, sample) = (&cluster.rigs[1], store_sample(&cluster.rigs[0]));
    let (first, last) = (cluster.node(1, 0), cluster.node(1, 2));
    assert_eq!([&first["state"], &first["rack"], &last["rack"]], ["up", "a", "b"]);
    assert_eq!([&first["shares"], &last["shares"]], [1, 0]);
    assert!((1..first["total_bytes"].as_u64().unwrap()).contains(&first["used_bytes"].as_u64().unwrap()));
    rig.says("node list", text(&last["address"]));
    let share = rig.json("share show default");
    assert!(share["owner"] == "n0" && share["used_bytes"].as_u64() > Some(7 << 20), "{share}");

    let id = text(&last["id"])[..6].to_uppercase();
    for (name, owner) in [("' N1'", "n1"), (&id, "n2"), ("127.0.0.20", "n0"), (text(&last["address"]), "n2")] {
        let share = rig.json(&format!("share move default {name}"));
        assert!(share["owner"] == owner && share["home"] == owner && share["problem"].is_null(), "{share}");
    }
    verify(rig, &sample);
    assert!(rig.json("share move default ANY")["home"].is_null());
    for name in ["n9", "''", &id[..3]] {
        rig.fails(&format!("share move default {name}"), &["there is no node", "weft node list"]);
    }
    rig.fails("share move nothing n1", &["no share named nothing"]);

    let twin = Rig::new();
    let _twin = twin.serve(&cluster.options(2));
    twin.fails("node drain n2", &["ambiguous", text(&last["id"])]);
    cluster.kill(0, 1);
    cluster.rigs[1].fails("share move default n0", &["n0 does not answer"]);
}

#[test]
fn a_removed_node_hands_over_all_it_has_ends_and_does_not_come_back() {
    let mut cluster = Cluster::new(&["", "", ""]);
    let sample = store_sample(&cluster.rigs[0]);
    let rig = &cluster.rigs[1];
    rig.says("node drain n2 --no-wait", "n2");
    rig.fails("share move default n2", &["n2 is being drained"]);
    rig.fails("node drain n0", &["cannot drain node n0", "only 1 healthy nodes"]);
    rig.fails("disk remove ../nowhere", &["there is no disk"]);
    rig.fails(&format!("disk remove {:?} --cancel", cluster.rigs[2].path("disk")), &["all of node n2"]);
    rig.says("node drain n2 --cancel", "takes data again");
    assert_eq!(cluster.node(1, 2)["state"], "up");

    let output = rig.weft("node drain n0").output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"Drained node n0"), "{output:?}");
    let drained = cluster.node(1, 0);
    assert!(drained["state"] == "drained" && drained["shares"] == 0 && drained["used_bytes"] == 0, "{drained}");
    cluster.rigs[0].says("node remove n0", "Removed node n0");
    assert_eq!(cluster.processes[0].as_mut().unwrap().wait().code(), Some(1));
    assert!(cluster.rigs[0].log().contains("removed from the cluster"));
    cluster.rigs[0].fails(&format!("{SERVE} {}", cluster.options(0)), &["removed from the cluster", "empty"]);

    wait_until_healthy(rig);
    assert_eq!([listed(rig, "node").len(), listed(rig, "disk").len()], [2, 2]);
    assert_eq!(rig.json("status")["failures_survived"], 1);
    verify(rig, &sample);
}

#[test]
fn a_dead_node_with_the_only_copy_is_removed_only_by_force_and_after_a_question() {
    let mut cluster = Cluster::new(&["", "", ""]);
    cluster.rigs[2].succeeds("share create scratch --copies 1");
    cluster.kill(2, 0);
    let rig = &cluster.rigs[0];
    rig.fails("node remove n2", &["no copy that answers", "--force"]);
    rig.fails("node remove n2 --force", &["was not removed", "--yes"]);
    assert_eq!(cluster.node(0, 2)["state"], "down");
    rig.fails("node remove n1 --force --yes", &["cannot drain node n1"]);
    rig.says("node remove n2 --force --yes", "Removed node n2");
    assert!(cluster.node(0, 2).is_null());
}

#[test]
fn a_drain_that_cannot_go_on_says_why_and_outlives_its_command() {
    let mut cluster = Cluster::new(&["--disk disk,size=4GiB"; 2]);
    let sample = store_sample(&cluster.rigs[0]);
    // The handover seals the extents, and they stay on the large disks. While one copy is away, the other is kept.
    cluster.rigs[0].succeeds("share move default n1");
    cluster.add("--disk disk,size=256MiB");
    cluster.add("--disk disk,size=256MiB");
    cluster.kill(1, 2);
    let rig = &cluster.rigs[2];
    let mut command = rig.weft("node drain n0").stderr(Stdio::piped()).spawn().map(Process).unwrap();
    let (mut stderr, mut start) = (command.0.stderr.take().unwrap(), [0; 16]);
    stderr.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"The drain waits:");
    command.signal(Signal::INT);
    assert_eq!(command.wait().code(), Some(1));
    let rest = std::io::read_to_string(stderr).unwrap();
    assert!(rest.contains("does not answer") && rest.contains("the drain goes on"), "{rest}");
    assert_eq!(cluster.node(2, 0)["state"], "draining");
    cluster.etcd.kill(0);
    cluster.rigs[2].fails("node drain n0", &["cannot go on", "cannot reach etcd"]);

    cluster.etcd.restart(0).unwrap();
    cluster.restart(1);
    wait_until("it is drained", || cluster.node(1, 0)["state"] == "drained");
    verify(&cluster.rigs[1], &sample);
}

#[test]
fn a_single_node_lists_itself_and_cannot_leave() {
    let rig = Rig::new();
    rig.fails("node list", &["no node is running"]);
    let _node = rig.serve("");
    let node = &listed(&rig, "node")[0];
    assert!(node["state"] == "up" && node["address"].is_null() && node["shares"] == 1, "{node}");
    for line in ["node drain local", "node remove local --force --yes"] {
        rig.fails(line, &["in no cluster"]);
    }
    rig.fails("node drain local --cancel --no-wait", &["cannot be used with"]);
}
