//! `weft lock`, and locks in the parts of a distributed share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use futures_util::future::join_all;
use serde_json::json;
use weft_bench::nfs::Stability;
use weft_nfs::wire::nfs4::{Claim, Status};
use weft_nfs::wire::{Handle, Opaque, nlm};

use crate::client::Client;
use crate::client4::{BOTH, Client4, File};
use crate::cluster::{Cluster, text};
use crate::files::noise;
use crate::node::Node;
use crate::rig::{Rig, run, wait_until};

/// One in each part of the new share `wide`, so four are on each of three nodes.
fn files_in_each_part(rig: &Rig) -> Vec<Handle> {
    rig.succeeds("share create wide --distributed --any-port --no-root-squash");
    let client = Node::of(rig).client();
    let top = client.mount("/wide").unwrap();
    (0..12).map(|index| client.create(client.mkdir(top, &format!("d{index}"), 0o777), "file")).collect()
}

fn open(client: &Client4, file: &Handle, claim: Claim) -> File {
    client.open_as(&Opaque(file.to_vec().into()), claim, BOTH, 0).unwrap()
}

/// As an NFSv3 client, from the byte at `offset` on.
fn lock(client: &Client, host: &'static str, file: &Handle, offset: u64) -> nlm::Status {
    let (name, file) = (Opaque(host.into()), Opaque(file.to_vec().into()));
    let region = nlm::Region { host: name.clone(), file, owner: name.clone(), process: 1, offset, bytes: 0 };
    client
        .call(nlm::Lock { cookie: name, blocks: false, is_exclusive: true, region, is_reclaim: false, state: 1 })
        .status
}

#[test]
fn locks_are_kept_and_load_goes_on_while_parts_fail_over_and_any_node_lists_and_frees_them() {
    let mut cluster = Cluster::new(&[""; 3]);
    let files = files_in_each_part(&cluster.rigs[0]);
    let nodes = Vec::from_iter(cluster.rigs.iter().map(Node::of));
    // The second talks to the node that dies, as one that was referred there does.
    let [forwarded, referred, rival] =
        [(1, "forwarded"), (2, "referred"), (0, "rival")].map(|(node, name)| Client4::start(&nodes[node], name));
    let take = |client: &Client4, file, claim: Claim| {
        let file = open(client, file, claim.clone());
        client.lock(&file, claim != Claim::Handle).map(|stateid| File { stateid, ..file })
    };
    let (first, second) = files.split_at(6);
    let held = Vec::from_iter(first.iter().map(|file| take(&forwarded, file, Claim::Handle).unwrap()));
    second.iter().for_each(|file| drop(take(&referred, file, Claim::Handle).unwrap()));
    let are_all_taken = || files.iter().all(|file| take(&rival, file, Claim::Handle).err() == Some(Status::Denied));

    let (rounds, is_over, victim) = (AtomicU64::new(0), AtomicBool::new(false), cluster.processes[2].take());
    let rig = &cluster.rigs[1];
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            run(async {
                let client = rig.try_mount("127.0.0.1", "wide").await.unwrap();
                while !is_over.load(SeqCst) {
                    let data = noise(rounds.load(SeqCst), 5000);
                    let round = async |file| {
                        client.write(file, 0, data.clone(), Stability::FileSync).await.unwrap();
                        assert!(client.read(file, 0, 5000).await.unwrap() == data);
                    };
                    join_all(files.iter().map(round)).await;
                    rounds.fetch_add(1, SeqCst);
                }
            });
        });
        let goes_on = || {
            let before = rounds.load(SeqCst);
            wait_until("the load goes on", || load.is_finished() || rounds.load(SeqCst) >= before + 2);
        };
        goes_on();
        drop(victim);
        goes_on();
        is_over.store(true, SeqCst);
    });
    assert!(are_all_taken());
    held.iter().for_each(|file| _ = forwarded.write(file, "kept").unwrap());
    // All nodes have one address here, so this is as if that had moved.
    let referred = Client4::reclaiming(nodes[1].client(), "referred", 1);
    second.iter().for_each(|file| drop(take(&referred, file, Claim::Previous(0)).unwrap()));
    referred.complete_reclaim();
    assert!(are_all_taken());

    let listed = rig.json("lock list wide")["locks"].as_array().unwrap().clone();
    let theirs = Vec::from_iter(listed.iter().filter(|lock| lock["name"] == "forwarded"));
    assert_eq!((listed.len(), theirs.len(), &theirs[0]["last_byte"]), (12, 6, &json!(99)));
    cluster.rigs[0].says(&format!("lock free wide {}", text(&theirs[0]["client"])), "Freed 6 locks");
    assert!(first.iter().all(|file| take(&rival, file, Claim::Handle).is_ok()));
    assert_eq!(take(&rival, &second[0], Claim::Handle).err(), Some(Status::Denied));
    wait_until("it learns of its loss", || forwarded.write(&held[0], "late").is_err());
}

#[test]
fn the_locks_of_a_dead_client_of_version_3_are_listed_after_a_crash_and_freed_for_good() {
    let rig = Rig::new();
    let node = rig.serve("");
    rig.succeeds("share set default --any-port");
    rig.says("lock list default", "no locks");
    let connect = |source: &str| Client::connect_from(source, ([127, 0, 0, 1], rig.port("nfs")).into()).unwrap();
    let (dead, alive) = (connect("127.0.0.2:0"), connect("127.0.0.3:0"));
    let [abandoned, used] = ["abandoned", "used"].map(|name| dead.create(dead.root(), name));
    let inode = dead.attributes(abandoned).fileid;
    assert_eq!([lock(&dead, "dead\x1b", &abandoned, 7), lock(&alive, "alive", &used, 0)], [nlm::Status::Granted; 2]);
    drop(node);

    let node = rig.serve("");
    let mut listed = rig.json("lock list default")["locks"][0].take();
    listed["client"].take();
    let expected = json!({"client": null, "address": "127.0.0.2", "name": "dead\x1b", "expires": false, "inode": inode,
        "kind": "exclusive", "first_byte": 7, "last_byte": null});
    assert_eq!(listed, expected);
    rig.says("lock list default", "dead\\u{1b}");
    rig.fails("lock list nothing", &["no share named nothing"]);
    rig.fails("lock free default dead", &["not a client", "weft lock list"]);
    rig.fails("lock free default ::1", &["::1 has no locks in default"]);
    assert_eq!(lock(&connect("127.0.0.4:0"), "next", &abandoned, 0), nlm::Status::Denied);
    rig.says("lock free default 127.0.0.2", "Freed 1 lock of 127.0.0.2");
    drop(node);

    let _node = rig.serve("");
    let outcomes = [abandoned, used].map(|file| lock(&connect("127.0.0.4:0"), "next", &file, 0));
    assert_eq!(outcomes, [nlm::Status::Granted, nlm::Status::Denied]);
}
