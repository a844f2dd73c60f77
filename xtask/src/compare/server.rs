//! The server of a trial: a Weft node that the trial starts and stops, or the peer that `peer` has started.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::SERVER_CORE;
use super::cases::Interface;
use crate::shell::{Run, command};

/// Quiet for longer than the cleaner waits before it takes an idle pool as its chance.
const QUIET_SECONDS: u32 = 15;
/// Clock ticks, of a hundred a second, that a quiet node may still use in one.
const QUIET_TICKS_MAX: u64 = 2;
const BUSY_SECONDS_MAX: u32 = 600;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Weft,
    Ganesha,
    Gluster,
    Cephfs,
    Nbdkit,
    Qsd,
    QsdDirect,
    Tgt,
    Rbd,
}

/// Where a client sends its load, and which process is watched. Only fio takes several targets.
pub struct Endpoint {
    pub targets: Vec<String>,
    pub pid: u32,
}

impl Endpoint {
    pub fn peer(interface: Interface) -> Result<Self> {
        let target = match interface {
            Interface::Nfs => env::var("NFS_URL"),
            Interface::Nbd => env::var("NBD_URI").or(env::var("RBD_IMAGE")),
            Interface::Vhost => env::var("VHOST_SOCKET"),
            Interface::Iscsi => env::var("ISCSI_URL"),
        };
        Ok(Self { targets: vec![target?], pid: env::var("SERVER_PID")?.parse()? })
    }
}

/// The trial's own folder.
pub fn folder() -> Result<PathBuf> {
    Ok(env::var("PEER_DIR")?.into())
}

/// A running Weft node with default settings. Dropping it kills it and deletes its data.
pub struct Node {
    weft: PathBuf,
    serve: Command,
    process: Child,
    data: PathBuf,
    pub ip: String,
}

impl Node {
    pub fn start(weft: &Path, memory_mib: u64, pool_mib: Option<u64>) -> Result<Self> {
        Self::start_at("127.0.0.1", weft, memory_mib, pool_mib, command(&format!("taskset -c {SERVER_CORE}")), &[])
    }

    /// `serve` is the command that runs the program, and `more` follows its usual arguments.
    pub fn start_at(
        ip: &str,
        weft: &Path,
        memory_mib: u64,
        pool_mib: Option<u64>,
        mut serve: Command,
        more: &[String],
    ) -> Result<Self> {
        let data = folder()?.join(ip);
        serve.arg(weft).args(["serve", "--listen", ip, "--memory", &format!("{memory_mib}MiB")]).args(more);
        serve.arg("--data").arg(&data);
        if let Some(size) = pool_mib {
            fs::create_dir_all(data.join("pool"))?;
            serve.arg("--disk").arg(format!("{}/pool,size={size}MiB", data.display()));
        }
        let process = launch(&mut serve)?;
        Ok(Self { weft: weft.to_owned(), serve, process, data, ip: ip.to_owned() })
    }

    pub fn endpoint(&self, targets: &[String]) -> Endpoint {
        Endpoint { targets: targets.to_vec(), pid: self.process.id() }
    }

    /// Runs a command of `weft` against it.
    pub fn ask(&self, arguments: &str) -> Result<Value> {
        let mut weft = Command::new(&self.weft);
        weft.args(arguments.split(' ')).args(["--json", "--data"]).arg(&self.data);
        Ok(serde_json::from_str(&weft.read()?)?)
    }

    /// The address of a volume, or over NFS that of the share `default`.
    pub fn target(&self, interface: Interface, volume: &str) -> Result<String> {
        let field = match interface {
            Interface::Nfs => return Ok(format!("nfs://{}/default", self.ip)),
            Interface::Nbd => "nbd_uri",
            Interface::Vhost => "vhost_socket",
            Interface::Iscsi => "iscsi_url",
        };
        let shown = self.ask(&format!("volume show {volume}"))?;
        Ok(shown[field].as_str().with_context(|| format!("the volume has no {field}"))?.to_owned())
    }

    /// Ends it, and waits for the removal of its files, which the next node must not pay for.
    pub fn discard(self) -> Result<()> {
        drop(self);
        command("sync --file-system").arg(folder()?).run()
    }

    pub fn restart(&mut self) -> Result<()> {
        self.signal("TERM")?;
        let status = self.process.wait()?;
        ensure!(status.success(), "the node did not stop cleanly ({status})");
        self.start_again()
    }

    pub fn signal(&self, name: &str) -> Result<()> {
        command(&format!("kill -{name} {}", self.process.id())).run()
    }

    pub fn kill(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        Ok(())
    }

    pub fn start_again(&mut self) -> Result<()> {
        self.process = launch(&mut self.serve)?;
        Ok(())
    }

    /// Waits until the node has no background work left, judged by its use of the processor.
    pub fn wait_until_quiet(&self) -> Result<()> {
        let (start, mut before, mut quiet_seconds) = (Instant::now(), self.cpu_ticks()?, 0);
        while quiet_seconds < QUIET_SECONDS {
            ensure!(start.elapsed().as_secs() < BUSY_SECONDS_MAX.into(), "the idle node never goes quiet");
            thread::sleep(Duration::from_secs(1));
            let now = self.cpu_ticks()?;
            quiet_seconds = if now - before > QUIET_TICKS_MAX { 0 } else { quiet_seconds + 1 };
            before = now;
        }
        Ok(())
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        Ok(Process::new(self.process.id() as i32)?.stat()?.rss * procfs::page_size())
    }

    fn cpu_ticks(&self) -> Result<u64> {
        Ok(Process::new(self.process.id() as i32)?.stat().map(|stat| stat.utime + stat.stime)?)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Whatever fails here ends with the trial's namespaces and folder.
        let _ = self.kill();
        let _ = fs::remove_dir_all(&self.data);
    }
}

fn launch(serve: &mut Command) -> Result<Child> {
    let log = env::var("WEFT_LOG").unwrap_or("warn".to_owned());
    let mut process = serve.env("WEFT_LOG", log).stdout(Stdio::piped()).spawn()?;
    // Borrowed, so that the pipe stays open for the lines that follow.
    let output = BufReader::new(process.stdout.as_mut().context("the output is piped")?);
    if !output.lines().map_while(Result::ok).any(|line| line.starts_with("Weft is ready")) {
        bail!("the node ended before it was ready ({})", process.wait()?);
    }
    Ok(process)
}
