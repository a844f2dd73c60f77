//! Running other programs, and installing them. A failure names its command.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to a successful end, with the output on ours.
    fn run(&mut self) -> Result<()>;
    /// Runs to a successful end, and gives the standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let name = describe(self);
        let output = self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{name}`"))?;
        ensure!(output.status.success(), "`{name}` failed ({})", output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// A command from words of our own, split at spaces, that also finds the programs from [`install_crate`].
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().expect("a command has a program"));
    let path = env::var("PATH").unwrap_or_default();
    command.args(words).env("PATH", format!("{}/bin:{path}:/usr/sbin:/sbin", tools_directory().display()));
    // `cargo run` sets these for xtask. Build scripts that watch them would run again at each change of caller.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

pub fn cargo(words: &str) -> Command {
    command(&format!("cargo {words}"))
}

pub fn is_root() -> Result<bool> {
    Ok(command("id -u").read()?.trim() == "0")
}

pub fn install_packages(names: &str) -> Result<()> {
    command("tests/tools/install").args(names.split_whitespace()).run()
}

/// Installs `NAME` or `NAME@VERSION` into a cache of ours, leaving the user's own programs alone.
pub fn install_crate(specification: &str) -> Result<()> {
    let name = specification.split_once('@').map_or(specification, |(name, _)| name);
    if tools_directory().join("bin").join(name).exists() {
        return Ok(());
    }
    cargo("install --locked --root").arg(tools_directory()).arg(specification).run()
}

fn tools_directory() -> PathBuf {
    let home_cache = || env::home_dir().unwrap_or_default().join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home_cache, PathBuf::from).join("weft-tools")
}

/// Cargo's target directory, found from where it put this program.
pub fn target_directory() -> Result<PathBuf> {
    env::current_exe()?.ancestors().nth(2).map(Path::to_owned).context("run this through `cargo xtask`")
}
