//! `weft status` and `weft scrub`

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde_json::json;

use crate::cluster::{Cluster, listed, store_sample, wait_until_healthy, wait_until_status_says};
use crate::files::{MIB, noise, store};
use crate::rig::{Rig, files_in, run, wait_until};

/// The file on the rig's disk that holds `mark`, and where.
fn find(rig: &Rig, mark: &[u8]) -> Option<(PathBuf, u64)> {
    let search = |path: PathBuf| {
        let offset = fs::read(&path).ok()?.windows(mark.len()).position(|bytes| bytes == mark)?;
        Some((path, offset as u64))
    };
    files_in(&rig.path("disk")).into_iter().find_map(search)
}

fn spoil(rig: &Rig, mark: &[u8]) {
    let (path, offset) = find(rig, mark).unwrap();
    File::options().write(true).open(path).unwrap().write_all_at(&[!mark[0]], offset).unwrap();
}

#[test]
fn it_follows_a_cluster_from_health_through_the_loss_of_nodes_and_of_etcd() {
    let mut cluster = Cluster::new(&["--rack a", "--rack b", "--rack c"]);
    store_sample(&cluster.rigs[0]);
    let rig = &cluster.rigs[1];
    wait_until_healthy(rig);
    for words in ["The cluster is healthy", "any one disk or node, or of one rack", "there is room to heal"] {
        rig.says("status", words);
    }
    let status = rig.json("status");
    for (field, value) in
        [("has_room_to_heal", json!(true)), ("affected_files", json!([])), ("failures_survived", json!(1))]
    {
        assert_eq!(status[field], value, "{field}");
    }

    cluster.kill(0, 1);
    for words in ["node n0 has been down", "wait for a node that may come back", "a copy, and will get one"] {
        wait_until_status_says(&cluster.rigs[1], words);
    }
    assert_eq!(cluster.rigs[1].json("status")["healthy"], false);
    cluster.kill(2, 1);
    wait_until_status_says(&cluster.rigs[1], "too few nodes are healthy (1) for --min-copies 2");
    cluster.etcd.kill(0);
    wait_until_status_says(&cluster.rigs[1], "cannot reach etcd");
    assert_eq!(listed(&cluster.rigs[1], "node").len(), 3);
}

#[test]
fn a_frozen_owner_holds_up_no_command() {
    let cluster = Cluster::new(&["", ""]);
    cluster.processes[0].as_ref().unwrap().signal(rustix::process::Signal::STOP);
    assert_eq!(cluster.rigs[1].json("status")["healthy"], false);
    assert_eq!(listed(&cluster.rigs[1], "share").len(), 1);
}

#[test]
fn a_scrub_mends_a_bad_copy_and_any_node_names_the_file_that_has_no_good_one() {
    let (cluster, content) = (Cluster::new(&["", ""]), noise(1, 2 * MIB));
    let ([first, second], mark) = ([0, 1].map(|index| &cluster.rigs[index]), &content[MIB + 100..][..32]);
    run(async {
        let client = first.mount("default").await;
        store(&client, "spared", &noise(2, MIB)).await.unwrap();
        store(&client, "hit", &content).await.unwrap();
    });
    // A scrub reads sealed extents, and a handover seals them all.
    first.succeeds("share move default n1");
    spoil(second, mark);
    first.says("scrub", "Scrubbed 2 disks: all data has a good copy");
    assert!(find(second, mark).is_some());
    assert!(listed(first, "disk").iter().all(|disk| disk["scrubbed_unix_seconds"].is_i64()));

    [first, second].into_iter().for_each(|rig| spoil(rig, mark));
    first.fails("scrub", &["no good copy"]);
    wait_until("the file is named", || first.json("status")["affected_files"] == json!(["/default/hit"]));
    first.says("status", "- /default/hit");
    assert_eq!(first.json("status")["healthy"], false);

    run(async {
        let client = first.mount("default").await;
        client.remove(&client.root(), "hit").await.unwrap();
    });
    wait_until("it is no longer named", || first.json("status")["affected_files"] == json!([]));
    first.says("scrub --no-wait", "has started");
}
