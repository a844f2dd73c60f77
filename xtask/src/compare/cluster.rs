//! The trials of a cluster: three nodes and etcd on loopback, with the share or the volume owned by the first node.

use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::SERVER_CORE;
use super::cases::Interface;
use super::sample::Sample;
use super::server::{Endpoint, Kind, Node, folder};
use super::trial::{FILE_MIB, Labelled, Trial};
use super::volumes::VOLUME;
use crate::shell::{Run, command};

/// A node takes over from another only once it has been up for this long.
const SETTLING_TIME: Duration = Duration::from_secs(4);
const HEALING_TIME_MAX: Duration = Duration::from_secs(300);

/// Ends when dropped.
struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Cluster {
    nodes: Vec<Node>,
    _etcd: Background,
}

impl Cluster {
    fn start(trial: &Trial, cores: &str, copies: u8) -> Result<Self> {
        let (pinned, key) = (|| command(&format!("taskset -c {cores}")), folder()?.join("key"));
        let mut etcd = pinned();
        etcd.args(["etcd", "--data-dir"]).arg(folder()?.join("etcd")).stdout(Stdio::null()).stderr(Stdio::null());
        let _etcd = Background(etcd.spawn()?);
        Command::new(trial.weft()?).args(["cluster", "keygen"]).arg(&key).read()?;
        until("etcd serves", || Ok(command("etcdctl endpoint health").output()?.status.success()))?;
        let more = ["--etcd", "127.0.0.1", "--cluster-key", &key.display().to_string()].map(str::to_owned);
        let start = |ip| Node::start_at(ip, trial.weft()?, trial.scenario.memory_mib(), None, pinned(), &more);
        let nodes = ["127.0.0.11", "127.0.0.12", "127.0.0.13"].into_iter().map(start).collect::<Result<_>>()?;
        let cluster = Self { nodes, _etcd };
        cluster.nodes[2].ask(&format!("share set default --copies {copies}"))?;
        if trial.interface != Interface::Nfs {
            cluster.nodes[0].create_volume(VOLUME, copies)?;
            cluster.tie_volume(0)?;
        }
        let survives = |status: Value| status["healthy"] == true && status["failures_survived"] == copies - 1;
        until("everything has its copies", || cluster.nodes[2].ask("status").map(survives))?;
        Ok(cluster)
    }

    /// Left to itself, a volume would follow its client.
    fn tie_volume(&self, owner: usize) -> Result<()> {
        self.nodes[2].ask(&format!("volume move {VOLUME} {}", self.nodes[owner].ip)).map(drop)
    }
}

fn until(what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < HEALING_TIME_MAX, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

impl Trial {
    /// With three copies, through the owner and then through another node.
    pub fn replicated(&self) -> Result<Labelled> {
        let cluster = (self.kind == Kind::Weft).then(|| Cluster::start(self, SERVER_CORE, 3)).transpose()?;
        let ways = match &cluster {
            Some(Cluster { nodes, .. }) => {
                vec![("", self.endpoint(&nodes[0])?), (", forwarded", self.endpoint(&nodes[1])?)]
            }
            None => vec![("", Endpoint::peer(self.interface)?)],
        };
        self.prepare(&ways[0].1)?;
        let mut samples = Vec::new();
        for case in self.case.split(' ') {
            for (way, endpoint) in &ways {
                samples.push((format!("{case}{way}"), self.timed(endpoint, case.trim_start_matches("cluster-"))?));
            }
        }
        Ok(samples)
    }

    /// Large reads through a node that has not seen the file, and is not its owner.
    pub fn first_pass(&self) -> Result<Labelled> {
        let cluster = Cluster::start(self, SERVER_CORE, 3)?;
        let cached = self.timed(&self.endpoint(&cluster.nodes[0])?, "read-1m")?;
        let first =
            self.bench(&self.endpoint(&cluster.nodes[1])?, &format!("read-1m --operations {FILE_MIB}"))?.sample()?;
        Ok(vec![("read-1m at the owner".to_owned(), cached), (self.case.clone(), first)])
    }

    pub fn two_copies(&self) -> Result<Labelled> {
        let cluster = Cluster::start(self, SERVER_CORE, 2)?;
        let sample = self.timed(&self.endpoint(&cluster.nodes[0])?, "sync-write-4k-q1")?;
        Ok(vec![(self.case.clone(), sample.latency("p50")?)])
    }

    /// The longest wait of a client that writes at full speed through the third node, while another gets a signal.
    /// A volume is handed to that third node instead, as after a live migration.
    pub fn failover(&self) -> Result<Labelled> {
        let (victim, signal) = match &*self.case {
            "dead-replica" => (1, "KILL"),
            "frozen-replica" => (1, "STOP"),
            "dead-owner" => (0, "KILL"),
            "frozen-owner" => (0, "STOP"),
            _ => (0, "TERM"),
        };
        let cluster = Cluster::start(self, SERVER_CORE, 3)?;
        let front = self.endpoint(&cluster.nodes[2])?;
        self.bench(&front, "fill")?;
        let sample = thread::scope(|scope| {
            let load =
                scope.spawn(|| self.bench(&front, &format!("sync-write-4k --seconds {}", 3 * SETTLING_TIME.as_secs())));
            thread::sleep(SETTLING_TIME);
            match self.interface {
                Interface::Nfs => cluster.nodes[victim].signal(signal)?,
                _ => cluster.tie_volume(2)?,
            }
            load.join().ok().context("the load panicked")??.sample()
        })?;
        Ok(vec![(self.case.clone(), sample.latency("max")?)])
    }

    /// Fails if a node loses its lease while the nodes, a client and four spinning programs fight for both cores.
    pub fn saturated(&self) -> Result<Labelled> {
        let cluster = Cluster::start(self, "0,1", 2)?;
        let sessions = || command("etcdctl get --prefix /weft/alive/ --write-out fields").read();
        let revisions = |text: String| text.lines().filter(|line| line.contains("ModRevision")).collect::<String>();
        let before = revisions(sessions()?);
        ensure!(!before.is_empty(), "etcd lists no live node");
        let spin = |_| Ok(Background(command("taskset -c 0,1 sha256sum /dev/zero").spawn()?));
        let _spinning = (0..4).map(spin).collect::<Result<Vec<_>>>()?;
        let load = format!("mixed-8k --seconds {}", 60 * self.settings.minutes);
        let sample = self.bench(&self.endpoint(&cluster.nodes[2])?, &load)?.sample()?;
        ensure!(revisions(sessions()?) == before, "a node lost its lease");
        let note = format!("no lease lost in {} minutes", self.settings.minutes);
        Ok(vec![(self.case.clone(), Sample { note, ..sample.latency("max")? })])
    }
}
