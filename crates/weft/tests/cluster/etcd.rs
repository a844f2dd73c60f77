//! The coordinator fails, and no node does.

use std::time::Duration;

use serde_json::Value;

use crate::cluster::{Cluster, OWNER, Setup};
use crate::sandbox::{apart, execute};

#[test]
fn nothing_moves_when_the_leader_dies() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        let leads = |endpoint: &String| {
            let answer = execute(&format!("etcdctl --endpoints {endpoint} endpoint status --write-out json"));
            let status = &serde_json::from_str::<Value>(&answer).unwrap()[0]["Status"];
            status["leader"] == status["header"]["member_id"]
        };
        let mut leader = None;
        cluster.load.until("etcd has a leader", || {
            leader = cluster.etcd.endpoints().iter().position(leads);
            leader.is_some()
        });
        cluster.etcd.kill(leader.unwrap());
        // An election, and then a lease's lifetime.
        cluster.load.reads_go_on_for(Duration::from_secs(6));
        cluster.load.goes_on();
        cluster.rig(OWNER).succeeds("share set files --quota 1GiB");
        assert_eq!(cluster.owner(), OWNER);
        cluster.finish();
    });
}

#[test]
fn no_client_sees_an_error_while_all_members_are_away() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        (0..3).for_each(|member| cluster.etcd.kill(member));
        cluster.load.reads_go_on_for(Duration::from_secs(30));
        (0..3).for_each(|member| cluster.etcd.restart(member).unwrap());
        cluster.load.goes_on();
        cluster.await_status("all is healthy", |status| status["healthy"] == true);
        assert_eq!(cluster.owner(), OWNER);
        cluster.finish();
    });
}
