//! `weft bench`: load against any NFS server or block device, from one thread, with every byte that is read checked.
//!
//! `cases` and `block` say what to do, `engine` paces and times it, and [`nfs`] or a client in `block` speaks to the
//! target.

mod block;
mod calls;
mod cases;
mod content;
mod engine;
mod file;
pub mod nfs;
mod profile;
mod report;
mod target;
mod usage;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::{ByteSize, GIB, MIB};
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::block::{Device, Iscsi, Nbd, Vhost};
use crate::cases::Session;
use crate::content::Content;
use crate::engine::{Engine, Limit};
use crate::nfs::{Client, Error, Status, Version};
use crate::profile::Profile;
use crate::report::Report;
use crate::target::Target;

const DEFAULT_BYTES: u64 = GIB;
const DEFAULT_CONNECTIONS: usize = 4;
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
    /// An NFS export, or a block device, whose start is overwritten
    ///
    /// NFS: HOST:/PATH or nfs://HOST[:PORT]/PATH[?mountport=PORT]; the portmapper is asked for ports that are not given
    /// NBD: nbd://HOST[:PORT]/NAME or nbd+unix:///NAME?socket=PATH
    /// iSCSI: iscsi://[USER[%SECRET]@]HOST[:PORT]/IQN/LUN; the secret may be in LIBISCSI_CHAP_PASSWORD instead
    /// vhost-user-blk: vhost-user:PATH, or the socket's path alone
    #[arg(verbatim_doc_comment)]
    target: Target,
    /// For NFS; 4.1 follows referrals, and needs no portmapper [default: 3]
    #[arg(long)]
    nfs_version: Option<NfsVersion>,
    /// How long to time each case
    #[arg(long, default_value = "5", value_parser = parse_seconds)]
    seconds: Duration,
    /// Time this many operations instead (for small-files, files)
    #[arg(long, conflicts_with = "seconds", value_parser = value_parser!(u64).range(1..))]
    operations: Option<u64>,
    /// Size of the data, rounded up to whole MiB [default: 1GiB, or all of a smaller device]
    #[arg(long, value_parser = file_size)]
    size: Option<u64>,
    /// How many files many-files makes
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(100..=FILES_MAX))]
    files: u64,
    /// TCP connections for NFS, which take turns [default: 4]
    #[arg(long, value_parser = RangedU64ValueParser::<usize>::new().range(1..=CONNECTIONS_MAX))]
    connections: Option<usize>,
    /// Leave the data for a later run: over NFS in the directory weft-bench-NAME, on a device under any NAME
    #[arg(long, value_name = "NAME")]
    keep: Option<String>,
    /// Use a device even if it holds data, which is destroyed
    #[arg(long)]
    overwrite: bool,
    /// Check only the 16-byte stamp in each 4 KiB that is read, for servers that outrun a check of every byte
    #[arg(long)]
    stamps_only: bool,
    /// Also measure the processor time, disk traffic and memory of this server process on the same machine
    #[arg(long, value_name = "PID")]
    server_pid: Option<i32>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    fn limit(&self) -> Limit {
        self.operations.map_or(Limit::Time(self.seconds), Limit::Operations)
    }

    fn connections(&self) -> usize {
        self.connections.unwrap_or(DEFAULT_CONNECTIONS)
    }

    fn content(&self) -> Content {
        let mut content = Content::new();
        content.checks_stamps_only = self.stamps_only;
        content
    }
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
    if !matches!(args.target, Target::Nfs(_)) {
        ensure!(!args.profile.needs_files(), "{} needs files, and the target is a block device", args.profile.name());
        ensure!(
            args.nfs_version.is_none() && args.connections.is_none(),
            "--nfs-version and --connections are for NFS"
        );
    }
    let json = args.json;
    // Waking a task is far cheaper than waking the runtime's main future.
    let report = weft_runtime::block_on(async { tokio::task::spawn_local(measure(args)).await })???;
    let text = if json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

async fn measure(args: Args) -> Result<Report> {
    let (args, engine) = (&args, &Engine { server_pid: args.server_pid, ..Engine::default() });
    match (&args.target, args.nfs_version) {
        (Target::Nfs(export), None | Some(NfsVersion::V3)) => {
            on_export(args, engine, Client::mount(export, args.connections()).await).await
        }
        (Target::Nfs(export), Some(NfsVersion::V41)) => {
            on_export(args, engine, Client::mount_v41(export, args.connections()).await).await
        }
        (Target::Nbd { server, name }, _) => on_device(args, engine, Nbd::open(server, name).await?).await,
        (Target::Iscsi(unit), _) => on_device(args, engine, Iscsi::open(unit).await?).await,
        (Target::Vhost(socket), _) => on_device(args, engine, Vhost::open(socket, &engine.polled)?).await,
    }
}

async fn on_export<V: Version>(args: &Args, engine: &Engine, mounted: Result<Client<V>, Error>) -> Result<Report> {
    let client = mounted.context("cannot mount the target")?;
    let run = async {
        let report = run_in_directory(args, engine, &client).await;
        client.version.unmount().await;
        report
    };
    interruptible(engine, "a directory named weft-bench-*", run).await
}

async fn on_device(args: &Args, engine: &Engine, device: impl Device) -> Result<Report> {
    interruptible(engine, "the run's data", block::run(args, engine, device)).await
}

/// The first signal makes `run` stop and clean up. The second leaves `remains` behind.
async fn interruptible(engine: &Engine, remains: &str, run: impl Future<Output = Result<Report>>) -> Result<Report> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let signals = async {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if engine.interrupted.replace(true) {
                bail!("interrupted again: {remains} is left on the target");
            }
            eprintln!("Stopping and cleaning up. Press Ctrl-C again to leave at once.");
        }
    };
    tokio::select! { report = run => report, ended = signals => ended }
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
        content: &args.content(),
        directory: made.with_context(|| format!("cannot make {name:?}; the target must be writable for this user"))?,
        limit: args.limit(),
        file_bytes: args.size.unwrap_or(DEFAULT_BYTES),
        files: args.files,
    };
    let report = async {
        let results = session.run(&args.profile.expand()).await?;
        let space = client.version.space(&client.root()).await?;

        Ok(Report {
            protocol: format!("NFSv{}", V::NAME),
            connections: args.connections(),
            file_bytes: session.file_bytes,
            total_bytes: space.total_bytes,
            free_bytes: Some(space.available_bytes),
            stamps_only: args.stamps_only,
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
