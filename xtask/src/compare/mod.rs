//! `cargo xtask compare`: the cases, their targets, and the interleaved runs that measure them.
//!
//! Every run of every server is a [`Trial`]: fresh namespaces, a fresh folder and a fresh server process.

mod cluster;
mod server;
mod table;
mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use serde::{Deserialize, Serialize};

use self::server::Kind;
use self::table::Row;
use self::trial::{Sample, Scenario, Trial};
use crate::shell::{Run, cargo, command, install_packages, is_root, target_directory};

const SERVER_CORE: &str = "0";
const CLIENT_CORE: &str = "1";

/// A case: its name, what it runs, and what its samples are held against.
struct Case(&'static str, Scenario, &'static [Row]);

/// Through another node, a case keeps a third of its rate.
macro_rules! replicated {
    ($profile:literal, $ratio:literal) => {
        Case(
            concat!("cluster-", $profile),
            Scenario::Replicated,
            &[
                Row::against_clusters(concat!("cluster-", $profile), $ratio),
                Row::against(concat!("cluster-", $profile, ", forwarded"), concat!("cluster-", $profile), 1.0 / 3.0),
            ],
        )
    };
}

/// Over NFSv4.1, a case has its target against Ganesha, and stays within 15% of NFSv3.
macro_rules! v41 {
    ($profile:literal, $ratio:literal) => {
        Case(
            concat!("v41-", $profile),
            Scenario::V41,
            &[
                Row::against_ganesha(concat!("v41-", $profile), $ratio),
                Row::against(concat!("v41-", $profile), concat!("NFSv3 ", $profile), 0.85),
            ],
        )
    };
}

const CASES: &[Case] = &[
    Case("write-1m", Scenario::Cached, &[Row::against_ganesha("write-1m", 1.3)]),
    Case("read-1m", Scenario::Cached, &[Row::against_ganesha("read-1m", 1.0)]),
    Case("read-4k-q1", Scenario::Cached, &[Row::against_ganesha("read-4k-q1", 1.0)]),
    Case("read-4k", Scenario::Cached, &[Row::against_ganesha("read-4k", 2.5)]),
    Case("getattr", Scenario::Cached, &[Row::against_ganesha("getattr", 2.5)]),
    Case("sync-write-4k-q1", Scenario::Cached, &[Row::against_ganesha("sync-write-4k-q1", 1.3)]),
    Case("sync-write-4k", Scenario::Cached, &[Row::against_ganesha("sync-write-4k", 6.0)]),
    Case("mixed-8k", Scenario::Cached, &[Row::against_ganesha("mixed-8k", 4.0)]),
    Case("small-files", Scenario::Cached, &[Row::against_ganesha("small-files", 4.0)]),
    v41!("write-1m", 1.3),
    v41!("read-1m", 1.0),
    v41!("read-4k-q1", 1.0),
    v41!("read-4k", 2.5),
    v41!("getattr", 2.5),
    v41!("sync-write-4k-q1", 1.3),
    v41!("sync-write-4k", 6.0),
    v41!("mixed-8k", 4.0),
    v41!("small-files", 4.0),
    v41!("open-read-close", 4.0),
    Case("uncached-read", Scenario::Uncached, &[Row::against_ganesha("uncached-read", 2.0)]),
    Case(
        "cold-read",
        Scenario::ColdRead,
        &[
            Row::against("cold, written in order", trial::READ_LIMIT, 0.8),
            Row::against("cold, written at random", trial::READ_LIMIT, 0.5),
            Row::against("cold, after the cleaner", trial::READ_LIMIT, 0.8),
        ],
    ),
    Case("full-pool", Scenario::FullPool, &[Row::against("full-pool", "fresh pool", 1.0 / 3.0).with_p99_under(20.0)]),
    Case(
        "many-files",
        Scenario::ManyFiles,
        &[
            Row::against("many-files populate", "a tenth: populate", 1.0 / 3.0),
            Row::against("many-files lookup", "a tenth: lookup", 1.0 / 3.0),
            Row::against("many-files create", "a tenth: create", 1.0 / 3.0),
            Row::against("many-files list", "a tenth: list", 1.0 / 3.0),
            Row::within_seconds("many-files restart", 2.0),
        ],
    ),
    Case(
        "restart",
        Scenario::Restart,
        &[Row::within_seconds("restart, small writes", 2.0), Row::within_seconds("restart, large writes", 2.0)],
    ),
    replicated!("write-1m", 2.0),
    replicated!("read-1m", 3.0),
    replicated!("read-4k-q1", 2.0),
    replicated!("read-4k", 10.0),
    replicated!("getattr", 2.5),
    replicated!("sync-write-4k-q1", 2.0),
    replicated!("sync-write-4k", 15.0),
    replicated!("mixed-8k", 12.0),
    replicated!("small-files", 10.0),
    Case("first-pass", Scenario::FirstPass, &[Row::against("first-pass", "read-1m at the owner", 1.0 / 3.0)]),
    Case("two-copies", Scenario::TwoCopies, &[Row::seconds("two-copies")]),
    Case("dead-replica", Scenario::Failover, &[Row::within_seconds("dead-replica", 1.0)]),
    Case("frozen-replica", Scenario::Failover, &[Row::within_seconds("frozen-replica", 1.0)]),
    Case("dead-owner", Scenario::Failover, &[Row::within_seconds("dead-owner", 3.0)]),
    Case("frozen-owner", Scenario::Failover, &[Row::within_seconds("frozen-owner", 3.0)]),
    Case("handover", Scenario::Failover, &[Row::seconds("handover")]),
    Case("saturated", Scenario::Saturated, &[Row::seconds("saturated")]),
];

/// Names for several cases at once.
const GROUPS: [(&str, Scenario); 4] = [
    ("cached", Scenario::Cached),
    ("v41", Scenario::V41),
    ("cluster", Scenario::Replicated),
    ("failover", Scenario::Failover),
];

#[derive(clap::Args)]
pub struct Args {
    /// What to measure; `cached`, `v41`, `cluster` and `failover` are groups [default: cached]
    #[arg(value_parser = PossibleValuesParser::new(CASES.iter().map(|case| case.0).chain(GROUPS.map(|group| group.0)).chain(["all"])))]
    cases: Vec<String>,
    /// Run one server only
    #[arg(long)]
    only: Option<Kind>,
    /// Runs of each case; the table shows the median
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// A folder on the disk to measure [default: target/tmp]
    #[arg(long)]
    directory: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

/// The options that reach a trial.
#[derive(clap::Args, Clone, Serialize, Deserialize)]
struct Settings {
    /// Timed seconds in each run
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Size of the data file in the cached and v41 groups
    #[arg(long, default_value_t = trial::FILE_MIB, value_parser = value_parser!(u64).range(1..))]
    file_mib: u64,
    /// Files in the many-files case
    #[arg(long, default_value_t = 10_000_000)]
    files: u64,
    /// Size of the pool in the full-pool case
    #[arg(long, default_value_t = 4096)]
    pool_mib: u64,
    /// Length of the saturated case
    #[arg(long, default_value_t = 10)]
    minutes: u32,
    /// Record the server's core with perf into FILE while timing; the last timed step's profile remains
    #[arg(long, value_name = "FILE")]
    perf: Option<PathBuf>,
    /// Measure this weft program instead of building one
    #[arg(long, value_name = "FILE")]
    weft: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(is_root()?, "each server runs in namespaces of its own: run this as root");
    install_packages("etcd-client etcd-server fio")?;
    if args.settings.perf.is_some() {
        install_packages("linux-perf")?;
    }
    let mut settings = args.settings.clone();
    if settings.weft.is_none() {
        cargo("build --release --package weft").run()?;
        settings.weft = Some(target_directory()?.join("release/weft"));
    }

    let named = |name: &str| args.cases.iter().any(|case| case == name) || (args.cases.is_empty() && name == "cached");
    let is_in_group = |case: &Case| GROUPS.iter().any(|&(name, scenario)| named(name) && scenario == case.1);
    let chosen = |case: &&Case| named("all") || named(case.0) || is_in_group(case);
    let mut samples = table::Samples::new();
    let cases: Vec<_> = CASES.iter().filter(chosen).collect();
    // Ceph takes longer to start than a case takes to run.
    for together in cases.chunk_by(|case, next| case.1 == Scenario::Replicated && next.1 == case.1) {
        let (name, scenario) = (together.iter().map(|case| case.0).collect::<Vec<_>>().join(" "), together[0].1);
        for _ in 0..args.runs {
            for &kind in scenario.servers().iter().filter(|&&kind| args.only.is_none_or(|only| only == kind)) {
                let trial = Trial { case: name.clone(), scenario, kind, settings: settings.clone() };
                for (label, sample) in isolate(&trial, args).with_context(|| format!("{name} on {kind:?}"))? {
                    eprintln!("{kind:?}, {label}: {sample}");
                    samples.entry((kind, label)).or_default().push(sample);
                }
            }
        }
    }
    table::print(cases.iter().flat_map(|case| case.2), &samples);
    println!("\nMedian of {} runs. Servers on core {SERVER_CORE}, client on core {CLIENT_CORE}.", args.runs);
    Ok(())
}

/// Runs this program again, as `trial`, inside new namespaces.
fn isolate(trial: &Trial, args: &Args) -> Result<BTreeMap<String, Sample>> {
    let directory = args.directory.clone().unwrap_or(target_directory()?.join("tmp"));
    let mut peer = command("tests/tools/peer");
    peer.arg(if trial.kind == Kind::Weft { "none".into() } else { format!("{:?}", trial.kind).to_lowercase() })
        .arg(&directory);
    peer.args(["--", "taskset", "-c", CLIENT_CORE]).arg(std::env::current_exe()?);
    peer.args(["trial", &serde_json::to_string(trial)?]).env("SERVER_CPUS", SERVER_CORE);
    if trial.scenario == Scenario::Uncached {
        peer.env("MEMORY_MIB", trial.scenario.memory_mib().to_string());
    }
    let samples = serde_json::from_str(&peer.read()?)?;
    // Deleting the trial's folder leaves the file system with work, which the next server must not pay for.
    command("sync --file-system").arg(directory).run()?;
    Ok(samples)
}

pub fn run_trial(json: &str) -> Result<()> {
    println!("{}", serde_json::to_string(&serde_json::from_str::<Trial>(json)?.run()?)?);
    Ok(())
}
