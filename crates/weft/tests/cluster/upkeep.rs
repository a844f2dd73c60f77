//! What administrators do on purpose.

use crate::cluster::{Cluster, NODES, OWNER, Setup};
use crate::sandbox::apart;

#[test]
fn a_rebooted_node_keeps_its_copies() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup { options: "--repair-after 1h", ..Setup::default() });
        let written = |cluster: &Cluster, node, name: &str| cluster.replicas(node).get(name)?.modified().ok();
        let (rebooted, early) = (cluster.fullest_follower(), cluster.replicas(OWNER));
        cluster.load.goes_on();
        cluster.kill(&[rebooted]);
        let before = NODES.map(|node| cluster.replicas(node));
        cluster.await_down(1);
        cluster.load.goes_on();
        cluster.boot(&[rebooted]);
        cluster.await_down(0);
        cluster.await_protection(1);

        // One that was still open has changed at the owner, and has to catch up.
        let was_sealed =
            |name: &&String| early.get(*name).is_some_and(|it| it.modified().ok() == written(&cluster, OWNER, name));
        let sealed: Vec<_> = before[rebooted].keys().filter(was_sealed).collect();
        assert!(!sealed.is_empty());
        for (name, node) in sealed.into_iter().flat_map(|name| NODES.map(|node| (name, node))) {
            let then = before[node].get(name).map(|file| file.modified().unwrap());
            assert_eq!(written(&cluster, node, name), then, "{name} on node {node}");
        }
        assert_eq!(cluster.owner(), OWNER);
        cluster.destroy(&[OWNER]);
        cluster.finish();
    });
}

#[test]
fn a_rolling_restart_disturbs_no_other_node() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        for node in NODES {
            cluster.stop(node);
            assert_ne!(cluster.owner(), node, "it hands its share over before it ends");
            cluster.load.goes_on();
            cluster.boot(&[node]);
            cluster.await_status("all is healthy", |status| status["healthy"] == true);
        }
        cluster.finish();
    });
}

#[test]
fn a_drained_owner_can_go_with_another_node() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        cluster.rig(1).succeeds(&format!("node drain node-{OWNER}"));
        assert_ne!(cluster.owner(), OWNER);
        cluster.load.goes_on();
        cluster.load.excuse(OWNER);
        cluster.rig(1).succeeds(&format!("node remove node-{OWNER}"));
        cluster.destroy(&[OWNER, cluster.owner()]);
        cluster.finish();
    });
}

#[test]
fn a_node_that_joins_gets_its_share_of_the_data() {
    apart(|directory| {
        let mut cluster = Cluster::start(directory, Setup::default());
        let (new, old) = (NODES.len(), cluster.replicas(OWNER));
        cluster.boot(&[new]);
        cluster.load.until("it has old data, and half as much as any follower", || {
            cluster.replicas(new).keys().any(|name| old.contains_key(name))
                && 2 * cluster.stored_bytes(new) >= cluster.stored_bytes(cluster.fullest_follower())
        });
        cluster.await_protection(1);
        cluster.destroy(&[OWNER]);
        cluster.finish();
    });
}
