//! The project's chores: `cargo xtask --help` lists them.

mod client;
mod compare;
mod shell;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::shell::{Run, cargo, command, install_crate, install_packages, is_root};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "The project's chores")]
enum Chore {
    /// Install what the tests need and run them all
    Test,
    /// Run only the tests that use a real Linux client (needs root)
    Client {
        /// Scripts in tests/client, without .sh [default: all]
        suites: Vec<String>,
    },
    /// Run rustfmt, clippy and shellcheck; any warning fails
    Lint,
    /// Run the power-loss simulation in a release build
    #[command(disable_help_flag = true)]
    Sim {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Fuzz the decoders (needs a nightly toolchain)
    Fuzz {
        /// A target in fuzz/ [default: each in turn]
        target: Option<String>,
        /// Time for each target
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Measure Weft beside its peers and print the ratios (needs root)
    Compare(compare::Args),
    /// One server's part of a comparison, inside its namespaces
    #[command(hide = true)]
    Trial { json: String },
}

fn main() -> Result<()> {
    let chore = Chore::parse();
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    match chore {
        Chore::Test => test(),
        Chore::Client { suites } => client::run(suites),
        Chore::Lint => lint(),
        Chore::Sim { arguments } => cargo("run --release --package weft-sim --").args(arguments).run(),
        Chore::Fuzz { target, seconds } => fuzz(target, seconds),
        Chore::Compare(args) => compare::run(&args),
        Chore::Trial { json } => compare::run_trial(&json),
    }
}

fn test() -> Result<()> {
    let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    ensure!(is_root()? || !in_ci, "CI may skip nothing, and the tests with a real Linux client need root");
    if is_root()? {
        install_packages(
            "build-essential curl e2fsprogs etcd-client etcd-server gzip iproute2 mount openssl tar util-linux",
        )?;
    }
    let mut tests = cargo("test --workspace --locked --no-fail-fast");
    if is_root()? {
        client::install_guest()?;
        cargo("test --workspace --locked --no-run").run()?;
        // Tests of clusters spend much of their time waiting, which these builds can use.
        let installing = std::thread::spawn(client::install_suites);
        let tested = tests.run();
        installing.join().expect("installing does not panic").and(tested)?;
        return client::run(Vec::new());
    }
    tests.run()?;
    println!("Left out, as they need root: the tests with a real Linux client ({}).", client::suites()?.join(", "));
    Ok(())
}

fn lint() -> Result<()> {
    install_packages("build-essential git shellcheck")?;
    if cargo("clippy --version").read().and(cargo("fmt --version").read()).is_err() {
        command("rustup component add clippy rustfmt").run()?;
    }
    let scripts = command("git grep --untracked --files-with-matches -E").arg("^#(!/bin/bash| shellcheck )").read()?;
    command("shellcheck --external-sources --source-path=SCRIPTDIR").args(scripts.lines()).run()?;
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml"] {
        cargo("fmt --all --check --manifest-path").arg(manifest).run()?;
        cargo("clippy --locked --workspace --all-targets --manifest-path")
            .args([manifest, "--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}

fn fuzz(target: Option<String>, seconds: u32) -> Result<()> {
    command("rustup run nightly rustc --version").read().context("run `rustup toolchain install nightly` first")?;
    install_crate("cargo-fuzz")?;
    let targets = target.map_or_else(|| command("cargo-fuzz list").read(), Ok)?;
    targets.lines().try_for_each(|target| {
        command("rustup run nightly cargo-fuzz run").args([target, "--", &format!("-max_total_time={seconds}")]).run()
    })
}
