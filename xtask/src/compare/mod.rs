//! `cargo xtask compare`: the interleaved runs that measure the cases.
//!
//! Every run of every server is a [`Trial`]: fresh namespaces, a fresh folder and a fresh server process.

mod cases;
mod cluster;
mod fio;
mod load;
mod sample;
mod server;
mod table;
mod trial;
// Shared with `weft bench`, whose crate would make every chore wait for the whole product to build.
#[path = "../../../crates/bench/src/usage.rs"]
mod usage;
mod volumes;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use self::sample::Sample;
use self::server::Kind;
use self::trial::{Scenario, Trial};
use crate::shell::{Run, cargo, command, install_packages, is_root, target_directory};

const SERVER_CORE: &str = "0";
const CLIENT_CORE: &str = "1";

#[derive(clap::Args)]
pub struct Args {
    /// What to measure. The groups are cached, v41, cluster and failover for shares, and nbd, nbd-cluster, vhost, iscsi
    /// and volumes, which has every block case [default: cached]
    #[arg(value_parser = PossibleValuesParser::new(cases::names()))]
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
    /// Size of the data in the groups cached, v41, nbd, vhost and iscsi
    #[arg(long, default_value_t = trial::FILE_MIB, value_parser = value_parser!(u64).range(1..))]
    file_mib: u64,
    /// Files in the many-files case
    #[arg(long, default_value_t = 10_000_000)]
    files: u64,
    /// Size of the pool in the full-pool case
    #[arg(long, default_value_t = 4096)]
    pool_mib: u64,
    /// Size of the volume in the nbd-large-index case, of which an eighth is written
    #[arg(long, default_value_t = volumes::LARGE_INDEX_GIB, value_parser = value_parser!(u64).range(1..=volumes::VOLUME_GIB))]
    index_gib: u64,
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

    let (cases, mut samples) = (cases::choose(&args.cases), table::Samples::new());
    for together in cases.chunk_by(|case, next| case.shares_servers_with(next)) {
        let (name, scenario) = (together.iter().map(|case| case.0).collect::<Vec<_>>().join(" "), together[0].1);
        let interface = together[0].interface();
        for _ in 0..args.runs {
            for kind in together[0].servers().filter(|&kind| args.only.is_none_or(|only| only == kind)) {
                let case = name.replace(interface.prefix(), "");
                let trial = Trial { case, interface, scenario, kind, settings: settings.clone() };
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
    let name = trial.kind.to_possible_value().context("every server has a name")?;
    peer.arg(if trial.kind == Kind::Weft { "none" } else { name.get_name() }).arg(&directory);
    peer.env("SIZE_MIB", trial.data_mib().to_string());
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
