//! The processes of a cluster under load, and what can happen to them. Whatever hits a node excuses its clients.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::path::Path;
use std::thread;

use rustix::process::Signal;
use serde_json::Value;
use weft_etcd::{LocalEtcd, LocalOptions};

use crate::load::{Load, SHARE};
use crate::network::{NODES_MAX, Network, SUBNET, address, etcd_addresses, inside};
use crate::rig::{Process, Rig, WEFT, files_in};

pub const NODES: [usize; 4] = [0, 1, 2, 3];
/// Where the share starts.
pub const OWNER: usize = 0;

#[derive(Clone, Copy)]
pub struct Setup {
    pub copies: u8,
    /// More for `weft serve`.
    pub options: &'static str,
    /// Nodes 0 and 1 are then in one, and the others in a second.
    pub has_racks: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self { copies: 2, options: "", has_racks: false }
    }
}

pub struct Cluster {
    pub load: Load,
    pub network: Network,
    pub etcd: LocalEtcd,
    nodes: Vec<Node>,
}

struct Node {
    process: Option<Process>,
    rig: Rig,
    line: String,
    earlier_logs: String,
}

impl Node {
    fn start(&mut self) {
        self.earlier_logs += &fs::read_to_string(self.rig.path("stderr")).unwrap_or_default();
        self.process = Some(self.rig.start(self.rig.command("env", &self.line)));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if thread::panicking() {
            let status = self.rig.command("timeout", &format!("5 {WEFT:?} status")).output().unwrap().stdout;
            eprintln!("\n=== {}\n{}{}", self.line, String::from_utf8_lossy(&status), self.earlier_logs);
        }
    }
}

/// All at once, as machines boot.
fn start_all<'a>(nodes: impl Iterator<Item = &'a mut Node>) {
    thread::scope(|scope| nodes.for_each(|node| drop(scope.spawn(|| node.start()))));
}

impl Cluster {
    /// Returns when the load runs through all nodes.
    pub fn start(directory: &Path, Setup { copies, options, has_racks }: Setup) -> Self {
        let (network, key) = (Network::build(), directory.join("key"));
        let etcd = LocalOptions { addresses: etcd_addresses(), ..LocalOptions::default() };
        let etcd = LocalEtcd::start(directory, &etcd).unwrap();
        let node = |node| {
            let root = tempfile::tempdir_in(directory).unwrap();
            let rack = if has_racks { format!("--rack rack-{}", node / 2) } else { String::new() };
            let line = format!(
                "{} {WEFT:?} serve --listen {} --name node-{node} --portmap-port off --memory 192MiB \
                 --disk disk,size=384MiB --etcd {} --cluster-key {key:?} {rack} {options}",
                inside(node),
                address(node),
                etcd.endpoints().join(","),
            );
            Node { process: None, rig: Rig { data: root.path().join("data"), root }, line, earlier_logs: String::new() }
        };
        let mut nodes: Vec<_> = (0..NODES_MAX).map(node).collect();
        nodes[OWNER].rig.succeeds(&format!("cluster keygen {key:?}"));
        start_all(nodes.iter_mut().take(NODES.len()));
        // A second share would move this one for evenness.
        nodes[OWNER].rig.succeeds("share delete default --yes");
        nodes[OWNER].rig.succeeds(&format!("share create {SHARE} --copies {copies} --allow {SUBNET} --no-root-squash"));
        let cluster = Self { load: Load::start(OWNER), network, etcd, nodes };
        NODES.into_iter().for_each(|node| cluster.load.rely_on(node));
        cluster.load.goes_on();
        cluster.await_protection(u64::from(copies) - 1);
        assert_eq!(cluster.owner(), OWNER);
        cluster
    }

    pub fn rig(&self, node: usize) -> &Rig {
        &self.nodes[node].rig
    }

    /// As a node that is not hit sees it.
    pub fn owner(&self) -> usize {
        let share = self.rig(self.load.nodes()[0]).json(&format!("share show {SHARE}"));
        share["owner"].as_str().and_then(|name| name.strip_prefix("node-")?.parse().ok()).expect("it has an owner")
    }

    /// The node beside the owner that holds the most.
    pub fn fullest_follower(&self) -> usize {
        let (owner, nodes) = (self.owner(), self.load.nodes().into_iter());
        nodes.filter(|&node| node != owner).max_by_key(|&node| self.stored_bytes(node)).unwrap()
    }

    /// By file name, which is the same for all copies of an extent.
    pub fn replicas(&self, node: usize) -> BTreeMap<String, Metadata> {
        let files = files_in(&self.rig(node).path("disk")).into_iter();
        let files = files.filter(|file| file.extension().is_some_and(|kind| kind == "extent"));
        files.filter_map(|file| Some((file.file_name()?.to_str()?.to_owned(), file.metadata().ok()?))).collect()
    }

    pub fn stored_bytes(&self, node: usize) -> u64 {
        self.replicas(node).values().map(Metadata::len).sum()
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        self.load.excuse(node);
        self.nodes[node].process.as_ref().unwrap().signal(signal);
    }

    /// At the same moment.
    pub fn kill(&mut self, nodes: &[usize]) {
        nodes.iter().for_each(|&node| self.load.excuse(node));
        nodes.iter().for_each(|&node| self.signal(node, Signal::KILL));
        nodes.iter().for_each(|&node| self.nodes[node].process = None);
    }

    /// Kills them, and wipes their disks and data directories.
    pub fn destroy(&mut self, nodes: &[usize]) {
        self.kill(nodes);
        for &node in nodes {
            ["data", "disk"].into_iter().for_each(|name| fs::remove_dir_all(self.rig(node).path(name)).unwrap());
        }
    }

    pub fn stop(&mut self, node: usize) {
        self.load.excuse(node);
        self.nodes[node].process.take().unwrap().stop();
    }

    /// Once a node says that it is ready, its clients may see no error.
    pub fn boot(&mut self, nodes: &[usize]) {
        start_all(self.nodes.iter_mut().enumerate().filter(|(node, _)| nodes.contains(node)).map(|(_, node)| node));
        nodes.iter().for_each(|&node| self.load.rely_on(node));
    }

    /// Waits until every node that is not hit says this.
    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        for node in self.load.nodes() {
            self.load.until(&format!("node {node} says that {what}"), || holds(&self.rig(node).json("status")));
        }
    }

    /// Waits until this many nodes are known to be down.
    #[track_caller]
    pub fn await_down(&self, count: usize) {
        let down =
            |status: &Value| status["nodes"].as_array().unwrap().iter().filter(|it| it["state"] == "down").count();
        self.await_status(&format!("{count} nodes are down"), |status| down(status) == count);
    }

    /// Waits until no copy is missing, and this many more nodes may fail.
    #[track_caller]
    pub fn await_protection(&self, failures: u64) {
        self.await_status("all is healed", |it| it["degraded_extents"] == 0 && it["failures_survived"] == failures);
    }

    /// For a node that was hit but kept running.
    #[track_caller]
    pub fn await_return(&self, node: usize) {
        let before = self.load.rounds(node);
        self.load.until("the node serves again", || self.load.rounds(node) >= before + 2);
        self.load.until("the node is healthy", || self.rig(node).json("status")["healthy"] == true);
        self.await_status("all is healthy", |status| status["healthy"] == true);
        self.load.rely_on(node);
    }

    pub fn finish(mut self) {
        self.load.finish();
    }
}
