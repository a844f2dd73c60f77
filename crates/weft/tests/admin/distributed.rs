//! `weft share create --distributed`, through NFSv3.

use std::collections::BTreeMap;
use std::fs;
use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::Value;
use weft_bench::nfs::{Client, Error, Handle, Stability, Status};
use weft_nfs::wire::nfs4::{self, Attributes, Bitmap, Operation, SetAttr, Stateid};

use crate::client::user;
use crate::client4::Client4;
use crate::cluster::{Cluster, listed, text, wait_until_healthy};
use crate::files::{MIB, load, noise};
use crate::node::Node;
use crate::rig::{Rig, coordinator_files, files_in, run, wait_until};

/// Makes the directories `d0`, `d1` and so on, with a file in each.
async fn fill(client: &Client, count: u64) -> Vec<(Handle, Bytes)> {
    let mut files = Vec::new();
    for index in 0..count {
        let directory = client.mkdir(&client.root(), format!("d{index}")).await.unwrap();
        let (file, content) = (client.create(&directory, "file").await.unwrap(), noise(index, 5000));
        client.write(&file, 0, content.clone(), Stability::FileSync).await.unwrap();
        files.push((file, content));
    }
    files
}

/// By the old handles, and by name.
fn verify(rig: &Rig, files: &[(Handle, Bytes)]) {
    wait_until("the share is served", || rig.json("share show wide")["problem"].is_null());
    run(async {
        let client = rig.try_mount("127.0.0.1", "wide").await.unwrap();
        for (index, (file, content)) in files.iter().enumerate() {
            let directory = client.lookup(&client.root(), format!("d{index}")).await.unwrap();
            assert!(client.lookup(&directory, "file").await.unwrap() == *file);
            assert!(load(&client, file).await.unwrap() == *content);
        }
    });
}

fn shown(rig: &Rig, kind: &str) -> Vec<Value> {
    rig.json("share show wide")["distribution"][kind].as_array().unwrap().clone()
}

/// How many each node has.
fn counts(rig: &Rig, kind: &str) -> Vec<usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    shown(rig, kind).iter().for_each(|it| *counts.entry(it["owner"].to_string()).or_default() += 1);
    counts.into_values().collect()
}

fn status<T>(outcome: Result<T, Error>) -> Option<Status> {
    if let Err(Error::Status(status)) = outcome { Some(status) } else { None }
}

#[test]
fn on_one_node_it_has_one_tree_and_one_quota_and_can_be_checked_recovered_and_deleted() {
    let rig = Rig::new();
    let node = rig.serve("");
    rig.says("share create wide --distributed --quota 8MiB --any-port", "wide (distributed)");
    rig.fails("share create WIDE --distributed", &["exists"]);
    rig.fails("share set default --distributed", &["--distributed"]);
    assert_eq!(Vec::from_iter(listed(&rig, "share").iter().map(|it| text(&it["name"]))), ["default", "wide"]);
    let files = run(async {
        let client = rig.mount("wide").await;
        let (files, root) = (fill(&client, 13).await, client.root());
        let [first, second, last] = &join_all(["d0", "d1", "d12"].map(|name| client.lookup(&root, name))).await[..]
        else {
            unreachable!()
        };
        let first = first.as_ref().unwrap();
        // The last is in the same part as the first.
        for other in [second.as_ref().unwrap(), last.as_ref().unwrap(), &root] {
            assert_eq!(status(client.rename(first, "file", other, "moved").await), Some(Status::XDev));
        }
        assert!(client.lookup(first, "..").await.unwrap() == root);
        assert!(rig.try_mount("127.0.0.1", "wide/d0").await.unwrap().root() == *first);
        assert_eq!(status(client.rmdir(&root, "d0").await), Some(Status::NotEmpty));

        let grow = async |index: usize| client.write(&files[index].0, 5000, noise(0, MIB), Stability::FileSync).await;
        let outcomes = join_all((0..13).map(grow)).await;
        assert!((1..8).contains(&outcomes.iter().filter(|it| it.is_ok()).count()));
        assert!(outcomes.into_iter().all(|it| it.is_ok() || status(it) == Some(Status::DQuot)));
        rig.succeeds("share set wide --quota none");
        join_all((0..13).map(grow)).await.into_iter().for_each(|outcome| _ = outcome.unwrap());
        Vec::from_iter(files.into_iter().map(|(file, start)| (file, [start, noise(0, MIB)].concat().into())))
    });
    let share = rig.json("share show wide");
    assert_eq!((share["used_bytes"].as_u64().unwrap() / MIB as u64, &share["files"]), (13, &27.into()));
    rig.says("share show wide", "d12");

    drop(node);
    rig.says("check", "all is sound");
    coordinator_files(&rig.data).iter().for_each(|file| fs::remove_file(file).unwrap());
    let report = rig.succeeds("recover");
    assert!(report.matches("Share wide is back").count() == 1 && !report.contains("recovered-"), "{report}");
    let node = rig.serve("");
    verify(&rig, &files);

    let shards = |name: &str| {
        files_in(&rig.data).iter().any(|file| {
            file.extension().is_some_and(|kind| kind == "extent")
                && file.file_name().unwrap().to_str().unwrap().starts_with(name)
        })
    };
    let family = &text(&share["id"])[..15];
    assert!(shards(family));
    rig.succeeds("share delete wide --yes");
    wait_until("its replicas are gone", || !shards(family));
    node.stop();
    rig.says("check", "all is sound");
}

#[test]
fn its_directories_spread_over_the_nodes_move_when_hot_and_outlive_an_owner() {
    let mut cluster = Cluster::new(&[""; 3]);
    let rig = &cluster.rigs[0];
    rig.succeeds("share create wide --distributed --quota 1GiB --any-port");
    let files = run(async { fill(&rig.mount("wide").await, 12).await });
    assert_eq!(counts(rig, "directories"), [4, 4, 4]);
    verify(&cluster.rigs[1], &files);

    let mut hot = shown(rig, "directories");
    hot.retain(|it| it["owner"] == "n0");
    let hot = Vec::from_iter(hot[..2].iter().map(|it| text(&it["name"])[1..].parse::<usize>().unwrap()));
    wait_until("the two busy directories are on different nodes", || {
        run(async {
            let client = rig.try_mount("127.0.0.1", "wide").await.unwrap();
            let reads = hot.iter().cycle().take(500).map(|&index| client.read(&files[index].0, 0, 1));
            assert!(join_all(reads).await.iter().all(Result::is_ok));
        });
        let busiest = shown(rig, "directories");
        let is_hot = |it: &Value| hot.iter().any(|index| it["name"] == format!("d{index}"));
        busiest[..2].iter().all(is_hot) && busiest[0]["owner"] != busiest[1]["owner"]
    });
    wait_until("each node has as many parts as before", || counts(rig, "parts") == [4, 4, 4]);

    cluster.kill(0, 1);
    let rig = &cluster.rigs[1];
    verify(rig, &files);
    assert_eq!(counts(rig, "parts"), [6, 6]);
    run(async {
        let client = rig.mount("wide").await;
        client.remove_tree(&client.root(), b"d11").await.unwrap();
    });
    cluster.restart(0);
    wait_until_healthy(&cluster.rigs[0]);
    // Two nodes give at once, so it may have one too many for a while.
    let taken = || shown(&cluster.rigs[0], "parts").iter().filter(|part| part["owner"] == "n0").count();
    wait_until("the node that joined has its parts", || taken() >= 4);
    verify(&cluster.rigs[0], &files[..11]);
    cluster.rigs[2].succeeds("share delete wide --yes");
    let shares = || listed(&cluster.rigs[2], "node").iter().map(|node| node["shares"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(shares(), 1);
}

#[test]
fn it_comes_along_when_its_node_becomes_a_cluster() {
    let (rig, mut cluster) = (Rig::new(), Cluster::new(&[]));
    let node = rig.serve("");
    rig.succeeds("share create wide --distributed");
    let files = run(async { fill(&rig.mount("wide").await, 2).await });
    node.stop();
    let (etcd, key) = (&cluster.etcd.endpoints()[0], cluster.home.path("key"));
    rig.succeeds(&format!("cluster migrate --etcd {etcd} --cluster-key {key:?}"));
    cluster.processes.push(Some(rig.serve(&cluster.options(0))));
    cluster.rigs.push(rig);
    cluster.add("");
    verify(&cluster.rigs[1], &files);
}

/// Fills the share, loses the coordinator and the members with these indexes, and gives the recovery's report.
fn recover_without(rig: &Rig, lost: RangeInclusive<u64>) -> (Vec<(Handle, Bytes)>, u64, String) {
    let node = rig.serve("");
    rig.succeeds("share create wide --distributed");
    let files = run(async { fill(&rig.mount("wide").await, 2).await });
    let top = u64::from_str_radix(text(&rig.json("share show wide")["id"]), 16).unwrap();
    node.stop();
    let is_lost = |name: &str| lost.clone().any(|index| name.starts_with(&format!("{:016x}", top + index)));
    let mut gone = files_in(&rig.data);
    gone.retain(|file| is_lost(file.file_name().unwrap().to_str().unwrap()));
    gone.iter().chain(&coordinator_files(&rig.data)).for_each(|file| fs::remove_file(file).unwrap());
    (files, top, rig.succeeds("recover"))
}

#[test]
fn lost_parts_are_reported_and_no_old_handle_reaches_their_new_files() {
    for (lost, kept) in [(2..=2, 1), (1..=12, 0)] {
        let rig = Rig::new();
        let (files, _, report) = recover_without(&rig, lost.clone());
        assert!(report.contains("Share wide is incomplete") && report.contains("part 2 is lost"), "{report}");
        assert_eq!(report.matches("is lost").count(), lost.count(), "{report}");
        let node = rig.serve("");
        verify(&rig, &files[..kept]);
        run(async {
            let client = rig.mount("wide").await;
            for index in 0..2 {
                let name = format!("d{index}");
                match index < kept {
                    true => client.remove_tree(&client.root(), name.as_bytes()).await.unwrap(),
                    false => client.rmdir(&client.root(), name).await.unwrap(),
                }
            }
            fill(&client, 12).await;
            assert_eq!(status(client.read(&files[1].0, 0, 1).await), Some(Status::Stale));
            let mut directories = shown(&rig, "directories");
            directories.retain(|it| it["part"] == 2);
            let directory = client.lookup(&client.root(), text(&directories[0]["name"])).await.unwrap();
            let file = client.lookup(&directory, "file").await.unwrap();
            assert!(client.getattr(&file).await.unwrap().fileid > 1 << 50);
        });
        node.stop();
        rig.says("check", "all is sound");
    }
}

#[test]
fn without_its_top_each_part_becomes_a_standard_share() {
    let rig = Rig::new();
    let (files, top, report) = recover_without(&rig, 0..=0);
    assert_eq!(report.matches("Share recovered-").count(), 12, "{report}");
    let node = rig.serve("");
    run(async {
        let client = rig.mount(&format!("recovered-{:016x}", top + 1)).await;
        let directory = client.lookup(&client.root(), "17").await.unwrap();
        assert!(load(&client, &client.lookup(&directory, "file").await.unwrap()).await.unwrap() == files[0].1);
        client.create(&directory, "new").await.unwrap();
    });
    node.stop();
    rig.says("check", "all is sound");
}

#[test]
fn a_referrals_path_needs_a_directory_and_the_right_to_search_the_top() {
    let rig = Rig::new();
    let _node = rig.serve("");
    rig.succeeds("share create wide --distributed --no-root-squash");
    run(async { fill(&rig.mount("wide").await, 1).await });
    let mut client = Client4::start(&Node::of(&rig), "referred");
    let path = |name: &'static str| [Operation::PutRootHandle, Operation::Lookup(name.into())];
    for name in ["wide@18446744073709551601", "wide@72057594037927953", "wide@49", "wide@1", "wide@"] {
        assert_eq!(client.run(path(name)).status, Err(nfs4::Status::NoEnt), "{name}");
    }
    let (present, values) = (Bitmap::of(&[nfs4::attribute::MODE]), Bytes::copy_from_slice(&0o700_u32.to_be_bytes()));
    let close = Operation::SetAttr(SetAttr { stateid: Stateid::ANONYMOUS, attributes: Attributes { present, values } });
    client.run(path("wide").into_iter().chain([close])).status.unwrap();
    assert_eq!(client.run(path("wide@17")).status, Ok(()));
    client.rpc.credentials = user(7, &[]);
    assert_eq!(client.run(path("wide@17")).status, Err(nfs4::Status::Access));
}
