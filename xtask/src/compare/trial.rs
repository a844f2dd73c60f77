//! What one run of a case does to one server, as a series of `weft bench` calls. It runs inside the namespaces.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::server::{Endpoint, Kind, Node, folder};
use super::{SERVER_CORE, Settings};
use crate::shell::{Run, command};

pub const READ_LIMIT: &str = "lower of disk and cache";
const MIB: u64 = 1 << 20;
/// The default size of `weft bench`'s file.
pub const FILE_MIB: u64 = 1024;
const FULL_POOL_USED_PERCENT: u64 = 80;
/// Long enough to hold several rounds of the cleaner and of checkpoints.
const STEADY_SECONDS_MIN: u32 = 20;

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
    /// The profiles that the cases are named after, one after another, with three copies.
    Replicated,
    FirstPass,
    TwoCopies,
    Failover,
    Saturated,
}

impl Scenario {
    pub fn servers(self) -> &'static [Kind] {
        match self {
            Self::Cached | Self::V41 | Self::Uncached => &[Kind::Ganesha, Kind::Weft],
            Self::Replicated => &[Kind::Gluster, Kind::Cephfs, Kind::Weft],
            _ => &[Kind::Weft],
        }
    }

    pub fn memory_mib(self) -> u64 {
        match self {
            Self::Uncached => 512,
            Self::ManyFiles => 1024,
            _ => 4096,
        }
    }
}

/// The parts of `weft bench --json` that a comparison uses.
#[derive(Deserialize)]
pub(super) struct Report {
    total_bytes: u64,
    free_bytes: u64,
    results: Vec<Sample>,
}

impl Report {
    pub fn sample(mut self) -> Result<Sample> {
        self.results.pop().context("the benchmark reported nothing")
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub case: String,
    pub operations: u64,
    pub seconds: f64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub client_cpu_percent: f64,
    pub latency_microseconds: BTreeMap<String, f64>,
    pub server: Option<Usage>,
    #[serde(default)]
    pub memory_limit_bytes: u64,
    #[serde(default)]
    pub note: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    pub process_seconds: f64,
    pub cores_seconds: f64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
    pub peak_resident_bytes: u64,
}

impl Sample {
    pub fn rate(&self) -> f64 {
        self.operations as f64 / self.seconds
    }

    /// For a row that is about one of its latencies instead of its rate.
    pub fn latency(self, which: &str) -> Result<Self> {
        let seconds = self.latency_microseconds.get(which).context("the benchmark gave no such latency")? / 1e6;
        Ok(Self { operations: 1, seconds, ..self })
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:.0} a second over {:.2} s {}", self.rate(), self.seconds, self.note)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Trial {
    pub case: String,
    pub scenario: Scenario,
    pub kind: Kind,
    pub settings: Settings,
}

pub(super) type Labelled = Vec<(String, Sample)>;

impl Trial {
    pub fn run(&self) -> Result<BTreeMap<String, Sample>> {
        let memory_mib = self.scenario.memory_mib();

        let samples = match self.scenario {
            Scenario::Cached => self.single(&format!("{} --size {}MiB", self.case, self.settings.file_mib)),
            Scenario::V41 => self.v41(),
            Scenario::Uncached => self.single(&format!("read-4k --size {}MiB", 8 * memory_mib)),
            Scenario::ColdRead => self.cold_read(),
            Scenario::FullPool => self.full_pool(),
            Scenario::ManyFiles => self.many_files(),
            Scenario::Restart => self.restart(),
            Scenario::Replicated => self.replicated(),
            Scenario::FirstPass => self.first_pass(),
            Scenario::TwoCopies => self.two_copies(),
            Scenario::Failover => self.failover(),
            Scenario::Saturated => self.saturated(),
        }?;
        let limited = |(label, sample)| (label, Sample { memory_limit_bytes: memory_mib * MIB, ..sample });
        Ok(samples.into_iter().map(limited).collect())
    }

    fn single(&self, arguments: &str) -> Result<Labelled> {
        let node = (self.kind == Kind::Weft).then(|| self.node(None)).transpose()?;
        let endpoint = node.as_ref().map_or_else(Endpoint::peer, |node| Ok(node.endpoint()))?;
        Ok(vec![(self.case.clone(), self.timed(&endpoint, arguments)?)])
    }

    fn v41(&self) -> Result<Labelled> {
        let profile = self.case.trim_start_matches("v41-");
        let arguments = format!("{profile} --size {}MiB", self.settings.file_mib);
        let mut samples = self.single(&format!("{arguments} --nfs-version 4.1"))?;
        if self.kind == Kind::Weft {
            // The second node must not pay for the removal of the first one's files.
            command("sync --file-system").arg(folder()?).run()?;
            samples.push((format!("NFSv3 {profile}"), self.timed(&self.node(None)?.endpoint(), &arguments)?));
        }
        Ok(samples)
    }

    fn cold_read(&self) -> Result<Labelled> {
        let cold = |node: &mut Node, label: &str| {
            node.restart()?;
            let sample = self.bench(&node.endpoint(), &format!("read-1m --operations {FILE_MIB}"))?.sample()?;
            let read_bytes = sample.server.context("the server is watched")?.disk_read_bytes;
            ensure!(read_bytes >= FILE_MIB * MIB, "the read was not cold: only {read_bytes} bytes came from the disk");
            Ok((format!("cold, {label}"), sample))
        };
        let mut node = self.node(None)?;
        let cached = self.timed(&node.endpoint(), "read-1m")?;
        let in_order = cold(&mut node, "written in order")?;
        drop(node);

        let disk = disk_read_rate()?;
        let note = format!("disk {:.0} MiB/s, cache {:.0} MiB/s", disk.rate(), cached.rate());
        let limit = Sample { note, ..if disk.rate() < cached.rate() { disk } else { cached } };

        let mut node = self.node(None)?;
        self.bench(&node.endpoint(), "fill-random")?;
        let at_random = cold(&mut node, "written at random")?;
        node.wait_until_quiet()?;
        Ok(vec![in_order, at_random, cold(&mut node, "after the cleaner")?, (READ_LIMIT.to_owned(), limit)])
    }

    fn full_pool(&self) -> Result<Labelled> {
        // A pool without a cap, since seconds of writing would already set the small one's cleaner going.
        let fresh = self.timed(&self.node(None)?.endpoint(), "sync-write-4k")?;

        let node = self.node(Some(self.settings.pool_mib))?;
        let empty = self.bench(&node.endpoint(), "fill --size 1MiB")?;
        let used_bytes = empty.total_bytes - empty.free_bytes;
        let size_mib = (empty.total_bytes * FULL_POOL_USED_PERCENT / 100 - used_bytes) / MIB;
        let overwrite = format!("sync-write-4k --size {size_mib}MiB");
        self.bench(&node.endpoint(), &format!("{overwrite} --operations {}", 3 * size_mib * MIB / 4096))?;
        let seconds = self.settings.seconds.max(STEADY_SECONDS_MIN);
        let report = self.bench(&node.endpoint(), &format!("{overwrite} --seconds {seconds}"))?;
        let used_percent = 100.0 - 100.0 * report.free_bytes as f64 / report.total_bytes as f64;
        let steady = Sample { note: format!("df {used_percent:.0}% full"), ..report.sample()? };
        Ok(vec![("fresh pool".to_owned(), fresh), (self.case.clone(), steady)])
    }

    fn many_files(&self) -> Result<Labelled> {
        let mut samples = Vec::new();
        for (label, files) in [("a tenth:", self.settings.files / 10), ("many-files", self.settings.files)] {
            let arguments = format!("many-files --files {files} --seconds {}", self.settings.seconds);
            let mut node = self.node(None)?;
            let results = self.bench(&node.endpoint(), &arguments)?.results;
            let note = format!("{files} files");
            let labelled =
                |sample: Sample| (format!("{label} {}", sample.case), Sample { note: note.clone(), ..sample });
            samples.extend(results.into_iter().map(labelled));
            self.bench(&node.endpoint(), "fill")?;
            samples.push((format!("{label} restart"), self.kill_and_start(&mut node, "sync-write-4k")?));
        }
        Ok(samples)
    }

    fn restart(&self) -> Result<Labelled> {
        let mut node = self.node(None)?;
        self.bench(&node.endpoint(), "fill")?;
        let small = self.kill_and_start(&mut node, "sync-write-4k")?;
        let large = self.kill_and_start(&mut node, "write-1m")?;
        Ok(vec![("restart, small writes".to_owned(), small), ("restart, large writes".to_owned(), large)])
    }

    /// Kills the node under `load`, and times its start.
    fn kill_and_start(&self, node: &mut Node, load: &str) -> Result<Sample> {
        let mut load =
            self.command(&node.endpoint(), &format!("{load} --seconds 3600"))?.stderr(Stdio::null()).spawn()?;
        thread::sleep(Duration::from_secs(self.settings.seconds.into()));
        ensure!(load.try_wait()?.is_none(), "the load ended before the node was killed");
        node.kill()?;
        load.wait()?;

        // The time includes starting the client and mounting, a few milliseconds.
        let start = Instant::now();
        node.start_again()?;
        let sample = self.bench(&node.endpoint(), "read-4k-q1 --operations 1")?.sample()?;
        Ok(Sample { seconds: start.elapsed().as_secs_f64(), ..sample })
    }

    pub fn weft(&self) -> Result<&Path> {
        self.settings.weft.as_deref().context("a trial is given its program")
    }

    fn node(&self, pool_mib: Option<u64>) -> Result<Node> {
        Node::start(self.weft()?, self.scenario.memory_mib(), pool_mib)
    }

    fn command(&self, endpoint: &Endpoint, arguments: &str) -> Result<Command> {
        let mut bench = Command::new(self.weft()?);
        bench.arg("bench").args(arguments.split(' ')).arg(&endpoint.url);
        bench.args(["--json", "--keep", "trial", "--server-pid", &endpoint.pid.to_string()]).stdout(Stdio::piped());
        Ok(bench)
    }

    pub fn timed(&self, endpoint: &Endpoint, arguments: &str) -> Result<Sample> {
        self.bench(endpoint, &format!("{arguments} --seconds {}", self.settings.seconds))?.sample()
    }

    pub fn bench(&self, endpoint: &Endpoint, arguments: &str) -> Result<Report> {
        let mut bench = self.command(endpoint, arguments)?.stderr(Stdio::piped()).spawn()?;
        let (mut perf, mut messages) = (None, String::new());
        for line in BufReader::new(bench.stderr.take().context("the errors are piped")?).lines() {
            let line = line?;
            if let Some(file) = self.settings.perf.as_ref().filter(|_| line.starts_with("Timing ")) {
                stop_perf(perf.take())?;
                perf = Some(command(&format!("perf record -q -g -C {SERVER_CORE} -o")).arg(file).spawn()?);
            }
            messages = messages + "\n" + &line;
        }
        let output = bench.wait_with_output()?;
        stop_perf(perf)?;
        ensure!(output.status.success(), "`weft bench {arguments}` failed:{messages}");
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

fn stop_perf(perf: Option<Child>) -> Result<()> {
    if let Some(mut perf) = perf {
        command(&format!("kill -INT {}", perf.id())).run()?;
        perf.wait()?;
    }
    Ok(())
}

/// Direct reads of a file of the same size, with the request size and depth of read-1m, on the server's core.
fn disk_read_rate() -> Result<Sample> {
    let job = "--name=disk --rw=read --bs=1M --iodepth=8 --direct=1 --ioengine=libaio --unlink=1 --output-format=json";
    let mut fio = command(&format!("taskset -c {SERVER_CORE} fio {job} --size={FILE_MIB}M --directory"));
    let report: serde_json::Value = serde_json::from_str(&fio.arg(folder()?).read()?)?;
    let rate = report["jobs"][0]["read"]["iops"].as_f64().context("fio reported no rate")?;
    Ok(Sample { operations: FILE_MIB, seconds: FILE_MIB as f64 / rate, ..Sample::default() })
}
