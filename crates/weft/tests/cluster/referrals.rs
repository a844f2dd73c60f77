//! `weft bench` on a distributed share. Referrals need the usual port, and so nodes with addresses of their own.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::cluster::{Cluster, NODES, OWNER, Setup};
use crate::network::{SUBNET, address};
use crate::sandbox::{apart, execute};

const READ_MIB: u64 = 32;

fn sent_mib(node: usize) -> u64 {
    let shown: Value = serde_json::from_str(&execute(&format!("ip -json -stats link show port-{node}"))).unwrap();
    shown[0]["stats64"]["rx"]["bytes"].as_u64().unwrap() >> 20
}

#[test]
fn runs_on_version_4_1_read_from_the_owner_of_their_directory_and_not_through_the_mounted_node() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        cluster.load.finish();
        let (rig, mut reached) = (cluster.rig(OWNER), BTreeSet::new());
        rig.succeeds(&format!("share create wide --distributed --allow {SUBNET} --no-root-squash"));
        let bench =
            |line: &str| rig.succeeds(&format!("bench {line} {}:/wide --size 1MiB --nfs-version 4.1", address(OWNER)));
        for run in NODES {
            bench(&format!("fill --keep {run}"));
            let before = NODES.map(sent_mib);
            bench(&format!("read-1m --keep {run} --operations {READ_MIB}"));
            let senders = Vec::from_iter(NODES.into_iter().filter(|&it| sent_mib(it) - before[it] > READ_MIB / 2));
            let shown = rig.json("share show wide")["distribution"]["directories"].take();
            let own = shown.as_array().unwrap().iter().find(|it| it["name"] == format!("weft-bench-{run}")).unwrap();
            assert_eq!(
                Vec::from_iter(senders.iter().map(|it| Value::from(format!("node-{it}")))),
                [own["owner"].clone()]
            );
            reached.extend(senders);
        }
        assert_eq!(reached, NODES.into());
        bench("small-files --operations 64");
        assert_eq!(rig.json("share show wide")["distribution"]["directories"].as_array().unwrap().len(), NODES.len());
    });
}
