//! Measures a local etcd that holds many extents: `cargo run -p weft-etcd --example extents [KEYS]`.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use weft_coordinator::{Coordinator, Transaction};
use weft_etcd::{Etcd, LocalEtcd, LocalOptions};

const VALUE_BYTES: usize = 55;
const SHARDS: u64 = 1000;
const BATCH_KEYS: u64 = 100;
const TIMED_COMMITS: usize = 1000;

fn main() -> Result<()> {
    let keys = std::env::args().nth(1).map_or(Ok(1_000_000), |keys| keys.parse()).context("give a number of keys")?;
    weft_runtime::block_on(measure(keys))?
}

async fn measure(keys: u64) -> Result<()> {
    // Unlike /tmp, this is on a disk.
    let directory = tempfile::tempdir_in("/var/tmp")?;
    let mut cluster = LocalEtcd::start(directory.path(), &LocalOptions::loopback(1))?;
    let etcd = Etcd::connect(cluster.options()).await?;
    let report = |when: &str, cluster: &LocalEtcd| -> Result<()> {
        let database_bytes = fs::metadata(directory.path().join("etcd-0/member/snap/db"))?.len();
        let status = fs::read_to_string(format!("/proc/{}/status", cluster.pid(0).context("etcd has ended")?))?;
        let memory = status.lines().filter(|line| line.starts_with("VmRSS") || line.starts_with("RssAnon"));
        let memory = Vec::from_iter(memory.flat_map(str::split_whitespace)).join(" ");
        println!("{when}: database {} MiB, {memory}", database_bytes >> 20);
        Ok(())
    };
    report("empty", &cluster)?;
    time_commits(&etcd).await?;

    let started = Instant::now();
    let batches = (0..keys).step_by(BATCH_KEYS as usize).map(|first| {
        let numbers = first..keys.min(first + BATCH_KEYS);
        etcd.commit(numbers.fold(Transaction::default(), |all, number| all.put(key(number), vec![7; VALUE_BYTES])))
    });
    stream::iter(batches).buffer_unordered(8).try_collect::<Vec<_>>().await?;
    report(&format!("loaded in {:.1?}", started.elapsed()), &cluster)?;
    time_commits(&etcd).await?;

    for _ in 0..3 {
        let started = Instant::now();
        let count = etcd.snapshot().await?.entries.len();
        report(&format!("snapshot of {count} keys in {:.1?}", started.elapsed()), &cluster)?;
    }
    let started = Instant::now();
    cluster.restart(0)?;
    cluster.wait_until_serving()?;
    report(&format!("restarted in {:.1?}", started.elapsed()), &cluster)
}

fn key(number: u64) -> String {
    format!("extent/{:016x}-{:016x}", (number % SHARDS).wrapping_mul(u64::MAX / SHARDS), number / SHARDS)
}

async fn time_commits(etcd: &Etcd) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..TIMED_COMMITS {
        let started = Instant::now();
        etcd.commit(Transaction::default().expect("absent", None).put(key(0), vec![7; VALUE_BYTES])).await?;
        times.push(started.elapsed());
    }
    times.sort();
    println!("  a commit: median {:.2?}, 99% {:.2?}", times[TIMED_COMMITS / 2], times[TIMED_COMMITS * 99 / 100]);
    Ok(())
}
