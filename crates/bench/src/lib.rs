//! `weft bench`: load against any NFS server, from one thread, with every byte that is read checked.
//!
//! `cases` says what to do, `engine` paces and times it, and [`nfs`] speaks to the target.

mod cases;
mod content;
mod engine;
mod file;
pub mod nfs;
mod report;
mod usage;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::{ByteSize, GIB, MIB};
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::cases::{Profile, Session};
use crate::content::Content;
use crate::engine::{Engine, Limit};
use crate::nfs::{Client, Error, Status, Target, Version};
use crate::report::Report;

/// The client keeps up to five bytes for each 4 KiB of the file.
const FILE_BYTES_MAX: u64 = 1024 * GIB;
/// It keeps a handle for each thousand files, and lists a tenth of them at once to clean up.
const FILES_MAX: u64 = 100_000_000;
/// As for Linux's `nconnect`.
const CONNECTIONS_MAX: u64 = 16;

#[derive(clap::Args)]
pub struct Args {
    #[arg(ignore_case = true)]
    profile: Profile,
    /// HOST:/PATH or nfs://HOST[:PORT]/PATH[?mountport=PORT]; the portmapper is asked for ports that are not given
    target: Target,
    /// The protocol; 4.1 follows referrals, and needs no portmapper
    #[arg(long, default_value = "3")]
    nfs_version: NfsVersion,
    /// How long to time each case
    #[arg(long, default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Time this many operations instead (for small-files, files)
    #[arg(long, conflicts_with = "seconds", value_parser = value_parser!(u64).range(1..))]
    operations: Option<u64>,
    /// Size of the data file, rounded up to whole MiB
    #[arg(long, default_value = "1GiB", value_parser = file_size)]
    size: u64,
    /// How many files many-files makes
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(100..=FILES_MAX))]
    files: u64,
    /// TCP connections, which take turns
    #[arg(long, default_value_t = 4, value_parser = RangedU64ValueParser::<usize>::new().range(1..=CONNECTIONS_MAX))]
    connections: usize,
    /// Work in the directory weft-bench-NAME and leave it, so that a later run reuses its data file
    #[arg(long, value_name = "NAME")]
    keep: Option<String>,
    /// Also measure the processor time, disk traffic and memory of this server process on the same machine
    #[arg(long, value_name = "PID")]
    server_pid: Option<i32>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum NfsVersion {
    #[value(name = "3")]
    V3,
    #[value(name = "4.1")]
    V41,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).context("give a number above zero")
}

fn file_size(text: &str) -> Result<u64> {
    let bytes = weft_node::parse_size(text)?;
    ensure!(bytes <= FILE_BYTES_MAX, "give a size up to {}", ByteSize(FILE_BYTES_MAX));
    Ok(bytes.next_multiple_of(MIB))
}

/// Succeeds when the run completes, whatever its score.
pub fn run(args: Args) -> Result<()> {
    match args.nfs_version {
        NfsVersion::V3 => run_on(&args, Client::mount(&args.target, args.connections)),
        NfsVersion::V41 => run_on(&args, Client::mount_v41(&args.target, args.connections)),
    }
}

fn run_on<V: Version>(args: &Args, mount: impl Future<Output = Result<Client<V>, Error>>) -> Result<()> {
    let engine = Engine { server_pid: args.server_pid, ..Engine::default() };
    let report = weft_runtime::block_on(async {
        let client = mount.await.context("cannot mount the target")?;
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let signals = async {
            loop {
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
                if engine.interrupted.replace(true) {
                    bail!("interrupted again: a directory named weft-bench-* is left on the target");
                }
                eprintln!("Stopping and cleaning up. Press Ctrl-C again to leave at once.");
            }
        };
        let run = async {
            let report = run_in_directory(args, &engine, &client).await;
            client.version.unmount().await;
            report
        };
        tokio::select! { report = run => report, ended = signals => ended }
    })??;
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

async fn run_in_directory<V: Version>(args: &Args, engine: &Engine, client: &Client<V>) -> Result<Report> {
    let name = args.keep.as_ref().map_or_else(|| cases::unique_name("weft-bench"), |name| format!("weft-bench-{name}"));
    let made = match client.mkdir(&client.root(), &name).await {
        Err(Error::Status(Status::Exist)) if args.keep.is_some() => client.lookup(&client.root(), &name).await,
        made => made,
    };
    let session = Session {
        engine,
        client,
        content: &Content::new(),
        directory: made.with_context(|| format!("cannot make {name:?}; the target must be writable for this user"))?,
        limit: args.operations.map_or(Limit::Time(args.seconds), Limit::Operations),
        file_bytes: args.size,
        files: args.files,
    };
    let report = async {
        let results = session.run(&args.profile.expand()).await?;
        let space = client.version.space(&client.root()).await?;
        let (total_bytes, free_bytes) = (space.total_bytes, space.available_bytes);
        Ok(Report {
            nfs_version: V::NAME,
            connections: args.connections,
            file_bytes: args.size,
            total_bytes,
            free_bytes,
            results,
        })
    };
    let report = report.await;
    if args.keep.is_none()
        && let Err(error) = client.remove_tree(&client.root(), name.as_bytes()).await
    {
        eprintln!("Could not clean up, as {error}. Remove {name} from the target.");
    }
    report
}
