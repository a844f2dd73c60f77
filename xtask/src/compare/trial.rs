//! What one run of a case does to one server, as a series of loads. It runs inside the namespaces.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cases::Interface;
use super::sample::Sample;
use super::server::{Endpoint, Kind, Node, folder};
use super::volumes::VOLUME;
use super::{SERVER_CORE, Settings};
use crate::shell::{Run, command};

pub const MIB: u64 = 1 << 20;
/// The default size of `weft bench`'s file.
pub const FILE_MIB: u64 = 1024;
const FULL_POOL_USED_PERCENT: u64 = 80;
/// Long enough to hold several rounds of the cleaner and of checkpoints.
pub const STEADY_SECONDS_MIN: u32 = 20;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Scenario {
    /// The profile of the case's name, on data that fits the cache.
    Cached,
    /// The same over NFSv4.1, and for Weft over NFSv3 too.
    V41,
    Uncached,
    ColdRead,
    FullPool,
    ManyFiles,
    Restart,
    LargeIndex,
    ManyVolumes,
    /// The profiles that the cases are named after, one after another, with three copies.
    Replicated,
    FirstPass,
    TwoCopies,
    Failover,
    Saturated,
}

impl Scenario {
    pub fn memory_mib(self) -> u64 {
        match self {
            // The least round size that a node accepts, which keeps a large index small.
            Self::LargeIndex => 128,
            Self::Uncached => 512,
            Self::ManyFiles => 1024,
            _ => 4096,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Trial {
    /// Without the prefix of its interface, which its labels get at the end.
    pub case: String,
    pub interface: Interface,
    pub scenario: Scenario,
    pub kind: Kind,
    pub settings: Settings,
}

pub(super) type Labelled = Vec<(String, Sample)>;

impl Trial {
    pub fn run(&self) -> Result<BTreeMap<String, Sample>> {
        let samples = match self.scenario {
            Scenario::Cached => self.single(&self.case),
            Scenario::V41 => self.v41(),
            Scenario::Uncached => self.single("read-4k"),
            Scenario::ColdRead => self.cold_read(),
            Scenario::FullPool => self.full_pool(),
            Scenario::ManyFiles => self.many_files(),
            Scenario::Restart => self.restart(),
            Scenario::LargeIndex => self.large_index(),
            Scenario::ManyVolumes => self.many_volumes(),
            Scenario::Replicated => self.replicated(),
            Scenario::FirstPass => self.first_pass(),
            Scenario::TwoCopies => self.two_copies(),
            Scenario::Failover => self.failover(),
            Scenario::Saturated => self.saturated(),
        }?;
        let (prefix, memory_limit_bytes) = (self.interface.prefix(), self.scenario.memory_mib() * MIB);
        let finished = |(label, sample)| (format!("{prefix}{label}"), Sample { memory_limit_bytes, ..sample });
        Ok(samples.into_iter().map(finished).collect())
    }

    /// Of the file or the device, in the scenarios that have peers.
    pub fn data_mib(&self) -> u64 {
        match self.scenario {
            Scenario::Cached | Scenario::V41 => self.settings.file_mib,
            Scenario::Uncached => 8 * self.scenario.memory_mib(),
            _ => FILE_MIB,
        }
    }

    fn single(&self, arguments: &str) -> Result<Labelled> {
        let node = (self.kind == Kind::Weft).then(|| self.node(None)).transpose()?;
        let endpoint = node.as_ref().map_or_else(|| Endpoint::peer(self.interface), |node| self.endpoint(node))?;
        self.prepare(&endpoint)?;
        Ok(vec![(self.case.clone(), self.timed(&endpoint, &format!("{arguments} --size {}MiB", self.data_mib()))?)])
    }

    fn v41(&self) -> Result<Labelled> {
        let profile = self.case.trim_start_matches("v41-");
        let mut samples = self.single(&format!("{profile} --nfs-version 4.1"))?;
        if self.kind == Kind::Weft {
            // The second node must not pay for the removal of the first one's files.
            command("sync --file-system").arg(folder()?).run()?;
            samples.extend(self.single(profile)?.into_iter().map(|(_, sample)| (format!("NFSv3 {profile}"), sample)));
        }
        Ok(samples)
    }

    fn cold_read(&self) -> Result<Labelled> {
        let cold = |node: &mut Node, label: &str| {
            node.restart()?;
            let sample = self.bench(&self.endpoint(node)?, &format!("read-1m --operations {FILE_MIB}"))?.sample()?;
            let read_bytes = sample.server.context("the server is watched")?.disk_read_bytes;
            // A little of fio's data happens to shrink.
            let is_cold = read_bytes >= FILE_MIB * MIB / 100 * 99;
            ensure!(is_cold, "the read was not cold: only {read_bytes} bytes came from the disk");
            Ok((format!("cold, {label}"), sample))
        };
        let mut node = self.node(None)?;
        self.prepare(&self.endpoint(&node)?)?;
        let cached = self.timed(&self.endpoint(&node)?, "read-1m")?;
        let in_order = cold(&mut node, "written in order")?;
        drop(node);

        let disk = disk_read_rate()?;
        let note = format!("disk {:.0} MiB/s, cache {:.0} MiB/s", disk.rate(), cached.rate());
        let limit = Sample { note, ..if disk.rate() < cached.rate() { disk } else { cached } };

        let mut node = self.node(None)?;
        self.bench(&self.endpoint(&node)?, "fill-random")?;
        let at_random = cold(&mut node, "written at random")?;
        node.wait_until_quiet()?;
        let sorted = cold(&mut node, "after the cleaner")?;
        Ok(vec![in_order, at_random, sorted, ("lower of disk and cache".to_owned(), limit)])
    }

    fn full_pool(&self) -> Result<Labelled> {
        // A pool without a cap, since seconds of writing would already set the small one's cleaner going.
        let fresh = self.timed(&self.endpoint(&self.node(None)?)?, "sync-write-4k")?;

        let node = self.node(Some(self.settings.pool_mib))?;
        let empty = self.bench(&self.endpoint(&node)?, "fill --size 1MiB")?;
        let used_bytes = empty.total_bytes - empty.free_bytes;
        let size_mib = (empty.total_bytes * FULL_POOL_USED_PERCENT / 100 - used_bytes) / MIB;
        let overwrite = format!("sync-write-4k --size {size_mib}MiB");
        self.bench(&self.endpoint(&node)?, &format!("{overwrite} --operations {}", 3 * size_mib * MIB / 4096))?;
        let seconds = self.settings.seconds.max(STEADY_SECONDS_MIN);
        let report = self.bench(&self.endpoint(&node)?, &format!("{overwrite} --seconds {seconds}"))?;
        let used_percent = 100.0 - 100.0 * report.free_bytes as f64 / report.total_bytes as f64;
        let steady = Sample { note: format!("df {used_percent:.0}% full"), ..report.sample()? };
        Ok(vec![("fresh pool".to_owned(), fresh), (self.case.clone(), steady)])
    }

    fn many_files(&self) -> Result<Labelled> {
        let mut samples = Vec::new();
        for (label, files) in [("a tenth:", self.settings.files / 10), ("many-files", self.settings.files)] {
            let arguments = format!("many-files --files {files} --seconds {}", self.settings.seconds);
            let mut node = self.node(None)?;
            let results = self.bench(&self.endpoint(&node)?, &arguments)?.results;
            let note = format!("{files} files");
            let labelled =
                |sample: Sample| (format!("{label} {}", sample.case), Sample { note: note.clone(), ..sample });
            samples.extend(results.into_iter().map(labelled));
            let endpoint = self.endpoint(&node)?;
            self.bench(&endpoint, "fill")?;
            samples.push((
                format!("{label} restart"),
                self.kill_and_start(&mut node, &endpoint.targets, "sync-write-4k")?,
            ));
        }
        Ok(samples)
    }

    fn restart(&self) -> Result<Labelled> {
        let mut node = self.node(None)?;
        let endpoint = self.endpoint(&node)?;
        self.bench(&endpoint, "fill")?;
        let small = self.kill_and_start(&mut node, &endpoint.targets, "sync-write-4k")?;
        let large = self.kill_and_start(&mut node, &endpoint.targets, "write-1m")?;
        Ok(vec![("restart, small writes".to_owned(), small), ("restart, large writes".to_owned(), large)])
    }

    /// Kills the node under `load`, and times its start, until each target has answered a read.
    pub fn kill_and_start(&self, node: &mut Node, targets: &[String], load: &str) -> Result<Sample> {
        let mut load =
            self.command(&node.endpoint(targets), &format!("{load} --seconds 3600"))?.stderr(Stdio::null()).spawn()?;
        thread::sleep(Duration::from_secs(self.settings.seconds.into()));
        ensure!(load.try_wait()?.is_none(), "the load ended before the node was killed");
        node.kill()?;
        load.kill()?;
        load.wait()?;

        // The time includes starting the client: a few milliseconds, or some tenths of a second for fio.
        let start = Instant::now();
        node.start_again()?;
        let sample = self.bench(&node.endpoint(targets), "read-4k-q1 --operations 1")?.sample()?;
        Ok(Sample { seconds: start.elapsed().as_secs_f64(), ..sample })
    }

    pub fn weft(&self) -> Result<&Path> {
        self.settings.weft.as_deref().context("a trial is given its program")
    }

    pub fn node(&self, pool_mib: Option<u64>) -> Result<Node> {
        let node = Node::start(self.weft()?, self.scenario.memory_mib(), pool_mib)?;
        if self.interface != Interface::Nfs {
            node.create_volume(VOLUME, 1)?;
        }
        Ok(node)
    }

    /// The share `default`, or the trial's one volume.
    pub fn endpoint(&self, node: &Node) -> Result<Endpoint> {
        Ok(node.endpoint(&[node.target(self.interface, VOLUME)?]))
    }
}

/// Direct reads of a file of the same size, with the request size and depth of read-1m, on the server's core.
fn disk_read_rate() -> Result<Sample> {
    let job = "--name=disk --rw=read --bs=1M --iodepth=8 --direct=1 --ioengine=libaio --unlink=1 --output-format=json";
    let mut fio = command(&format!("taskset -c {SERVER_CORE} fio {job} --size={FILE_MIB}M --directory"));
    let report: serde_json::Value = serde_json::from_str(&fio.arg(folder()?).read()?)?;
    let rate = report["jobs"][0]["read"]["iops"].as_f64().context("fio reported no rate")?;
    Ok(Sample { operations: FILE_MIB, seconds: FILE_MIB as f64 / rate, ..Sample::default() })
}
