//! Nodes `n0`, `n1` and so on, each with a rig of its own and a disk named `disk`.

use serde_json::Value;
use weft_etcd::{LocalEtcd, LocalOptions};

use crate::files::Sample;
use crate::rig::{Process, Rig, run, wait_until};

pub struct Cluster {
    pub processes: Vec<Option<Process>>,
    pub rigs: Vec<Rig>,
    pub etcd: LocalEtcd,
    pub home: Rig,
}

impl Cluster {
    /// With more options for each node. The first owns the share `default`.
    pub fn new(options: &[&str]) -> Self {
        let home = Rig::new();
        home.succeeds("cluster keygen key");
        let etcd = LocalEtcd::start(home.root.path(), &LocalOptions::loopback(1)).unwrap();
        let mut cluster = Self { processes: Vec::new(), rigs: Vec::new(), etcd, home };
        options.iter().for_each(|options| cluster.add(options));
        cluster
    }

    pub fn add(&mut self, options: &str) {
        let disk = if options.contains("--disk") { "" } else { "--disk disk,size=512MiB" };
        let (rig, count) = (Rig::new(), self.rigs.len() + 1);
        self.processes.push(Some(rig.serve(&format!("{} {disk} {options}", self.options(count - 1)))));
        self.rigs.push(rig);
        for rig in &self.rigs {
            wait_until("it has joined", || {
                listed(rig, "disk").iter().filter(|it| it["state"] == "healthy").count() == count
            });
            wait_until_healthy(rig);
        }
    }

    pub fn options(&self, index: usize) -> String {
        let (etcd, key) = (&self.etcd.endpoints()[0], self.home.path("key"));
        format!("--etcd {etcd} --cluster-key {key:?} --name n{index} --peer-listen 127.0.0.2{index} --peer-port 0")
    }

    pub fn kill(&mut self, index: usize, witness: usize) {
        self.processes[index] = None;
        wait_until("it is down", || self.node(witness, index)["state"] == "down");
    }

    pub fn restart(&mut self, index: usize) {
        self.processes[index].take().into_iter().for_each(Process::stop);
        self.processes[index] = Some(self.rigs[index].serve(&self.options(index)));
    }

    /// As `witness` lists it, or null.
    pub fn node(&self, witness: usize, index: usize) -> Value {
        listed(&self.rigs[witness], "node").into_iter().find(|it| it["name"] == format!("n{index}")).unwrap_or_default()
    }
}

pub fn listed(rig: &Rig, kind: &str) -> Vec<Value> {
    rig.json(&format!("{kind} list")).as_array().unwrap().clone()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn wait_until_healthy(rig: &Rig) {
    wait_until("all is healthy", || rig.json("status")["healthy"] == true);
}

#[track_caller]
pub fn wait_until_status_says(rig: &Rig, words: &str) {
    wait_until(&format!("status says {words:?}"), || rig.succeeds("status").contains(words));
}

pub fn store_sample(rig: &Rig) -> Sample {
    run(async { Sample::store(&rig.mount("default").await, 1).await })
}

pub fn verify(rig: &Rig, sample: &Sample) {
    wait_until("the share is served", || rig.json("share show default")["problem"].is_null());
    run(async { sample.verify(&rig.mount("default").await).await });
}
