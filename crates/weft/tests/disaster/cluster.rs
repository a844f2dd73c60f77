//! Nodes on loopback addresses of their own, and an etcd of one member.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use weft_etcd::{LocalEtcd, LocalOptions};

use crate::rig::{Process, Rig, SERVE, wait_until};

pub struct Cluster {
    pub etcd: LocalEtcd,
    pub rigs: [Rig; 3],
    home: Rig,
}

impl Cluster {
    pub fn new(etcd_arguments: &[&str]) -> Self {
        let home = Rig::new();
        home.succeeds("cluster keygen key");
        Self { etcd: start_etcd(&home, etcd_arguments), rigs: [(); 3].map(|()| Rig::new()), home }
    }

    pub fn access(&self) -> String {
        format!("--etcd {} --cluster-key {:?}", self.etcd.endpoints()[0], self.home.path("key"))
    }

    pub fn serving(&self, node: usize) -> String {
        format!(
            "{SERVE} --memory 192MiB --listen 127.0.0.1{} --peer-port 0 --name node-{node} {}",
            node + 1,
            self.access()
        )
    }

    pub fn serve(&self, node: usize) -> Process {
        self.rigs[node].start(self.rigs[node].weft(&self.serving(node)))
    }

    pub fn serve_all(&self) -> [Process; 3] {
        [0, 1, 2].map(|node| self.serve(node))
    }

    pub fn recovering(&self) -> String {
        format!("recover {}", self.access())
    }

    /// Until all data has a second copy.
    pub fn await_protection(&self, node: usize) {
        wait_until("all data has two copies", || {
            let status = self.rigs[node].json("status");
            status["failures_survived"] == 1 && status["degraded_extents"] == 0
        });
    }

    /// With its data, and without the arguments that it had.
    pub fn relaunch_etcd(&mut self) {
        self.etcd.kill(0);
        self.etcd = start_etcd(&self.home, &[]);
    }

    pub fn back_up_etcd(&mut self) {
        let backup = self.home.path("backup");
        self.with_etcd_stopped(|data| {
            assert!(Command::new("cp").arg("-a").args([data, backup]).status().unwrap().success())
        });
    }

    /// Wipes it if there is no backup.
    pub fn restore_etcd(&mut self) {
        let backup = self.home.path("backup");
        self.with_etcd_stopped(|data| {
            fs::remove_dir_all(&data).unwrap();
            if backup.exists() {
                fs::rename(backup, data).unwrap();
            }
        });
    }

    fn with_etcd_stopped(&mut self, change: impl FnOnce(PathBuf)) {
        self.etcd.kill(0);
        change(self.home.path("etcd-0"));
        self.etcd.restart(0).and_then(|()| self.etcd.wait_until_serving()).unwrap();
    }
}

fn start_etcd(home: &Rig, arguments: &[&str]) -> LocalEtcd {
    let arguments = arguments.iter().map(|&argument| argument.into()).collect();
    LocalEtcd::start(home.root.path(), &LocalOptions { arguments, ..LocalOptions::loopback(1) }).unwrap()
}
