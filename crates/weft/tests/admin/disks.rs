//! `weft disk`. Two devices are the test's directory and /dev/shm.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::cluster::{Cluster, listed, store_sample, text, verify, wait_until_healthy};
use crate::rig::{Rig, coordinator_files, files_in, wait_until};

fn states(rig: &Rig) -> Vec<Value> {
    listed(rig, "disk").iter().map(|disk| disk["state"].clone()).collect()
}

fn wipe(directory: &Path) {
    wait_until("it is empty", || {
        files_in(directory).iter().for_each(|file| drop(fs::remove_file(file)));
        files_in(directory).is_empty()
    });
}

fn wait_until_protected(rig: &Rig) {
    wait_until("all has two copies", || rig.json("status")["failures_survived"] == 1);
    wait_until_healthy(rig);
}

#[test]
fn a_single_node_gains_and_loses_a_disk_and_its_coordinator_follows() {
    let (rig, shm) = (Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (node, second) = (rig.serve("--disk first"), shm.path().join("second"));
    let sample = store_sample(&rig);
    rig.fails("disk remove first", &["cannot drain disk", "add another first"]);
    rig.fails("disk remove first --force --yes", &["add another first"]);
    let added = rig.json(&format!("disk add '{}, Class = Capacity,size=1GiB'", second.display()));
    assert!(added["class"] == "capacity" && added["total_bytes"].as_u64() < Some(1 << 30), "{added}");
    wait_until_protected(&rig);
    assert_eq!(coordinator_files(&second).len(), 1);
    drop(node);

    let node = rig.serve("");
    assert_eq!(states(&rig), ["healthy", "healthy"]);
    rig.says("disk remove ./first --no-wait", "first");
    rig.says("disk remove first/ --cancel", "takes data again");
    assert_eq!(states(&rig), ["healthy", "healthy"]);
    rig.says(&format!("disk remove {}", &text(&added["id"])[..8]), "Removed disk");
    assert!(coordinator_files(&second).is_empty() && coordinator_files(&rig.data).len() == 2);
    rig.says(&format!("disk add {second:?}"), "Added disk");
    rig.says("disk remove first", "Removed disk");
    drop(node);

    fs::remove_dir_all(rig.path("first")).unwrap();
    let _node = rig.serve("");
    assert_eq!(states(&rig), ["healthy"]);
    verify(&rig, &sample);
}

#[test]
fn a_wiped_disk_is_taken_into_use_again_whether_or_not_the_node_ran() {
    let (rig, shm) = (Rig::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let (node, add) = (rig.serve("--disk first"), format!("disk add {:?}", shm.path()));
    rig.succeeds(&add);
    let sample = store_sample(&rig);
    wait_until_protected(&rig);
    wipe(shm.path());
    wait_until("it is noticed", || states(&rig).contains(&"failed".into()));
    rig.says("status", "weft disk add");
    rig.succeeds(&add);
    wait_until_protected(&rig);
    node.stop();

    wipe(&rig.path("first"));
    let _node = rig.serve("");
    rig.succeeds("disk add first");
    wait_until_protected(&rig);
    assert_eq!(states(&rig), ["healthy", "healthy"]);
    verify(&rig, &sample);
}

#[test]
fn a_missing_disk_with_the_only_copy_comes_back_or_is_given_up_by_force() {
    let rig = Rig::new();
    let node = rig.serve("--disk first");
    let sample = store_sample(&rig);
    let lose = |node: crate::rig::Process| {
        node.stop();
        fs::rename(rig.path("first"), rig.path("away")).unwrap();
        rig.serve("--disk second")
    };
    let node = lose(node);
    rig.fails("disk remove first", &["no copy that answers", "--force"]);
    fs::rename(rig.path("away"), rig.path("first")).unwrap();
    rig.succeeds("disk add first");
    verify(&rig, &sample);

    let _node = lose(node);
    rig.fails("disk remove first --force", &["was not removed", "--yes"]);
    rig.fails("disk remove first --force --cancel", &["not both"]);
    rig.says("disk remove first --force --yes", "Removed disk");
    assert_eq!(states(&rig), ["healthy"]);
}

#[test]
fn a_directory_that_cannot_be_a_disk_is_refused_with_the_reason() {
    let (rig, other) = (Rig::new(), Rig::new());
    let (_node, stranger) = (rig.serve("--disk first"), other.serve("--disk theirs"));
    fs::write(rig.path("file"), "").unwrap();
    let theirs = format!("{:?}", other.path("theirs"));
    for (disk, words) in [
        ("first", "in use already"),
        ("file", "Not a directory"),
        ("no/such/parent", "no/such/parent"),
        ("new,size=1M", "at least 64"),
        ("new,class=slow", "fast|capacity"),
        ("new --node other", "there is no node"),
        (&theirs, "another weft process"),
    ] {
        rig.fails(&format!("disk add {disk}"), &[words]);
    }
    stranger.stop();
    rig.fails(&format!("disk add {theirs}"), &["belongs to another pool"]);
    assert_eq!(states(&rig), ["healthy"]);
    other.says("check", "all is sound");
}

#[test]
fn one_node_adds_and_removes_the_disks_of_another_which_remembers() {
    let mut cluster = Cluster::new(&["", ""]);
    let sample = store_sample(&cluster.rigs[0]);
    let disks_of_second = |cluster: &Cluster| {
        let disks = listed(&cluster.rigs[1], "disk").into_iter().filter(|disk| disk["node"] == "n1");
        Vec::from_iter(disks.map(|disk| disk["path"].clone()))
    };
    let added = cluster.rigs[0].json("disk add extra,size=512MiB --node n1");
    assert!(added["node"] == "n1" && added["state"] == "healthy", "{added}");
    assert!(cluster.rigs[0].path("extra/label").exists());
    cluster.rigs[0].fails("disk add no/such/parent --node n1", &["no/such/parent"]);
    cluster.rigs[0].fails("disk remove extra --node n0", &["there is no disk"]);
    cluster.restart(1);
    assert_eq!(disks_of_second(&cluster).len(), 2);

    wait_until_healthy(&cluster.rigs[0]);
    let old = cluster.rigs[1].path("disk");
    cluster.rigs[0].says(&format!("disk remove {old:?}"), "Removed disk");
    cluster.kill(1, 0);
    cluster.rigs[0].fails("disk add more --node n1", &["n1 is down"]);
    wipe(&old);
    cluster.restart(1);
    assert_eq!(disks_of_second(&cluster), [added["path"].clone()]);
    verify(&cluster.rigs[1], &sample);
}
