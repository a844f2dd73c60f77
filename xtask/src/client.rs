//! Runs the scripts in tests/client, each in namespaces of its own, and counts the checks that they report.

use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, install_crate, install_packages, is_root, target_directory};

const DIRECTORY: &str = "tests/client";
const PACKAGES: &str = "attr nfs4-acl-tools etcd-server fio gcc-multilib git libacl1-dev libfaketime libiscsi-bin multipath-tools open-iscsi sg3-utils udev libnbd-bin nbd-client qemu-utils perl procps rpcbind rsync socat sqlite3 jq";
/// Several times the slowest suite, and still inside the time that CI has.
const SUITE_SECONDS_MAX: u32 = 900;

struct Tally {
    passed: usize,
    failed: usize,
}

pub fn suites() -> Result<Vec<String>> {
    let mut suites = Vec::new();
    for entry in fs::read_dir(DIRECTORY)? {
        suites.extend(entry?.file_name().to_string_lossy().strip_suffix(".sh").map(str::to_owned));
    }
    suites.sort();
    Ok(suites)
}

pub fn install_guest() -> Result<()> {
    install_packages(PACKAGES)?;
    command("tests/tools/linux-client --setup").run()
}

pub fn install_suites() -> Result<()> {
    install_crate("pjdfstest@0.2.2")?;
    install_crate("fsx@0.3.2")
}

pub fn run(chosen: Vec<String>) -> Result<()> {
    let known = suites()?;
    for suite in &chosen {
        ensure!(known.contains(suite), "there is no suite {suite:?}; choose from {}", known.join(", "));
    }
    ensure!(is_root()?, "these tests make network namespaces and tap devices: run them as root");
    install_guest()?;
    install_suites()?;
    // The same selection of packages as `cargo test`, so that its build is reused.
    cargo("build --workspace --tests").run()?;

    let target = target_directory()?;
    // From the last, which leaves the shortest suite for the end.
    let queue = Mutex::new(if chosen.is_empty() { known } else { chosen }.into_iter().rev());
    let next = || queue.lock().expect("no thread panics").next();
    let tallies: Result<Vec<Tally>> = thread::scope(|scope| {
        let work = || std::iter::from_fn(next).map(|suite| run_suite(&suite, &target)).collect::<Vec<_>>();
        let threads: Vec<_> =
            (0..thread::available_parallelism().map_or(1, usize::from)).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("no thread panics")).collect()
    });
    let (passed, failed) = tallies?.iter().fold((0, 0), |sum, tally| (sum.0 + tally.passed, sum.1 + tally.failed));
    println!("{passed} passed, {failed} failed");
    ensure!(failed == 0, "run a suite again with `cargo xtask client NAME`; KEEP=1 keeps its folder and logs");
    Ok(())
}

fn run_suite(suite: &str, target: &Path) -> Result<Tally> {
    let start = Instant::now();
    let output = command(&format!("timeout {SUITE_SECONDS_MAX} tests/tools/peer none"))
        .arg(target.join("tmp"))
        .args(["--", "bash", &format!("{DIRECTORY}/{suite}.sh")])
        .env("WEFT", target.join("debug/weft"))
        .output()?;
    let report = String::from_utf8_lossy(&output.stdout);
    let count = |verdict| report.lines().filter(|line| line.starts_with(verdict)).count();
    let errors = String::from_utf8_lossy(&output.stderr);
    println!("{suite}.sh: {}, {:.0?}\n{report}{errors}", output.status, start.elapsed());
    // A script that breaks off between checks must count too.
    Ok(Tally { passed: count("ok "), failed: count("FAILED ").max(usize::from(!output.status.success())) })
}
