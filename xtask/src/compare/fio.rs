//! The profiles of `weft bench` as jobs for fio, and its results as samples.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::Parser;
use procfs::process::Process;
use serde_json::Value;

use super::sample::Sample;
use super::trial::{FILE_MIB, MIB};
use super::usage::Probe;
use crate::shell::{self, Run};

/// What each job keeps in flight when there are several, as a busy guest might.
const SHARED_DEPTH: u32 = 8;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Load {
    profile: String,
    #[arg(long, default_value_t = FILE_MIB, value_parser = |text: &str| text.trim_end_matches("MiB").parse::<u64>())]
    size: u64,
    #[arg(long)]
    seconds: Option<u32>,
    #[arg(long)]
    operations: Option<u64>,
}

/// One job for each target, which is an NBD URI or the name of a Ceph image. Each takes its own part of the size.
pub fn command(targets: &[String], arguments: &str) -> Result<Command> {
    let load = Load::try_parse_from(arguments.split(' '))?;
    let part_bytes = load.size / targets.len() as u64 * MIB;
    let first_sectors = format!("--rw=write:3584 --bs=512 --io_size={}", part_bytes / 8);
    let (pattern, depth) = match &*load.profile {
        "write-1m" | "fill" => ("--rw=write --bs=1M", 8),
        "read-1m" => ("--rw=read --bs=1M", 8),
        "read-4k-q1" => ("--rw=randread --bs=4k --norandommap", 1),
        "read-4k" => ("--rw=randread --bs=4k --norandommap", 64),
        "sync-write-4k-q1" => ("--rw=randwrite --bs=4k --norandommap", 1),
        "sync-write-4k" => ("--rw=randwrite --bs=4k --norandommap", 64),
        "mixed-8k" => ("--rw=randrw --rwmixread=70 --bs=8k --norandommap", 64),
        "fill-random" => ("--rw=randwrite --bs=4k", 64),
        "fill-first-sectors" => (&*first_sectors, 512),
        other => bail!("fio has no job for {other}"),
    };
    let depth = if targets.len() > 1 { depth.min(SHARED_DEPTH) } else { depth };
    let mut fio = shell::command(&format!("fio {pattern} --iodepth={depth} --size={part_bytes}"));
    fio.args(["--thread", "--group_reporting", "--randrepeat=0", "--lat_percentiles=1", "--output-format=json"]);
    fio.args(load.seconds.iter().flat_map(|seconds| ["--time_based".to_owned(), format!("--runtime={seconds}")]));
    fio.args(load.operations.map(|count| format!("--number_ios={count}")));
    for (index, target) in (0..).zip(targets) {
        fio.args([format!("--name={index}"), format!("--offset={}", index * part_bytes)]);
        match target.contains("://") {
            true => fio.args(["--ioengine=nbd", &format!("--uri={target}")]),
            false => fio.args(["--ioengine=rbd", "--pool=rbd", &format!("--rbdname={target}")]),
        };
    }
    fio.stdout(Stdio::piped());
    Ok(fio)
}

pub fn measure(fio: &mut Command, server_pid: u32) -> Result<Sample> {
    // fio's own figure leaves out the threads of Ceph's library.
    let children_ticks = || Process::myself()?.stat().map(|stat| stat.cutime + stat.cstime);
    let (probe, ticks_before, start) = (Probe::start(Some(server_pid as i32))?, children_ticks()?, Instant::now());
    let output = fio.read()?;
    let client_seconds = (children_ticks()? - ticks_before) as f64 / procfs::ticks_per_second() as f64;
    let client_cpu_percent = 100.0 * client_seconds / start.elapsed().as_secs_f64();
    let (_, server) = probe.finish()?;
    Ok(Sample { client_cpu_percent, server, ..parse(&output).context("cannot understand fio's report")? })
}

/// Of a mixed load, a latency is the worse of the reads' and the writes'.
fn parse(output: &str) -> Option<Sample> {
    // Its NBD engine greets before the report starts.
    let report: Value = serde_json::from_str(&output[output.find('{')?..]).ok()?;
    let both = |path| ["read", "write"].map(|way| report["jobs"][0][way].pointer(path).and_then(Value::as_u64));
    let highest = |path| both(path).into_iter().max().flatten().map(|figure| figure as f64);
    let [read_bytes, written_bytes] = both("/io_bytes");
    let latencies = [("p99", highest("/lat_ns/percentile/99.000000")?), ("max", highest("/lat_ns/max")?)];
    Some(Sample {
        operations: both("/total_ios").into_iter().sum::<Option<_>>()?,
        seconds: highest("/runtime")? / 1e3,
        read_bytes: read_bytes?,
        written_bytes: written_bytes?,
        latency_microseconds: latencies.map(|(name, nanoseconds)| (name.to_owned(), nanoseconds / 1e3)).into(),
        ..Sample::default()
    })
}
