//! Runs `weft` in a directory of the test's own.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;
use weft_bench::nfs::{Client, Error, Target};

pub const WEFT: &str = env!("CARGO_BIN_EXE_weft");
/// Free ports, and nothing said to the machine's own rpcbind.
pub const SERVE: &str = "serve --nfs-port 0 --api-port 0 --portmap-port off";
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Rig {
    pub root: TempDir,
    pub data: PathBuf,
}

impl Rig {
    pub fn new() -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { data: root.path().join("data"), root }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// `line` is split as a shell would, and runs in the rig's directory.
    pub fn weft(&self, line: &str) -> Command {
        self.command(WEFT, line)
    }

    pub fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(shlex::split(line).unwrap()).current_dir(&self.root).stdin(Stdio::null());
        command.env("WEFT_DATA", &self.data).env_remove("WEFT_LOG");
        command
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.weft(line).output().unwrap();
        let stdout = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "weft {line}: {stdout}{}", String::from_utf8_lossy(&stderr));
        stdout
    }

    #[track_caller]
    pub fn says(&self, line: &str, words: &str) {
        let output = self.succeeds(line);
        assert!(output.contains(words), "weft {line}: {output}");
    }

    /// Its message must have all of `words`.
    #[track_caller]
    pub fn fails(&self, line: &str, words: &[&str]) {
        let mut child = self.weft(line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().map(Process).unwrap();
        let (status, mut message) = (child.wait(), String::new());
        child.0.stderr.take().unwrap().read_to_string(&mut message).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "weft {line}: {status}: {message}");
        assert!(words.iter().all(|word| message.contains(word)), "weft {line}: {message}");
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn serve(&self, options: &str) -> Process {
        let memory = if options.contains("--memory") { "" } else { "--memory 192MiB" };
        self.start(self.weft(&format!("{SERVE} {memory} {options}")))
    }

    /// Serves in namespaces of its own after the shell has run `setup` there. `None` where that is forbidden.
    pub fn serve_apart(&self, namespaces: &str, setup: &str, line: &str) -> Option<Process> {
        if !self.command("unshare", &format!("-r {namespaces} true")).status().is_ok_and(|status| status.success()) {
            skip(&format!("unshare -r {namespaces} does not work here"));
            return None;
        }
        let mut command = self.command("unshare", &format!("-r {namespaces} sh -ec"));
        command.args([&format!("PATH=$PATH:/usr/sbin:/sbin; {setup}; exec \"$0\" {line}"), WEFT]);
        Some(self.start(command))
    }

    #[track_caller]
    pub fn start(&self, mut command: Command) -> Process {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(self.path(name)).unwrap());
        let mut node = command.stdout(stdout).stderr(stderr).spawn().map(Process).unwrap();
        wait_until("the node is ready", || {
            assert!(node.0.try_wait().unwrap().is_none(), "the node has ended: {}", self.log());
            self.banner().contains("Admin API")
        });
        node
    }

    pub fn banner(&self) -> String {
        fs::read_to_string(self.path("stdout")).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("stderr")).unwrap()
    }

    pub fn port(&self, service: &str) -> u16 {
        self.json("status")[service]["port"].as_u64().unwrap() as u16
    }

    /// Opens the share to any port first, since the tests may not be root.
    pub async fn mount(&self, share: &str) -> Client {
        self.succeeds(&format!("share set {share} --any-port"));
        self.try_mount("127.0.0.1", share).await.unwrap()
    }

    pub async fn try_mount(&self, host: &str, share: &str) -> Result<Client, Error> {
        let port = Some(self.port("nfs"));
        let target = Target { host: host.into(), nfs_port: port, mount_port: port, path: format!("/{share}").into() };
        Client::mount(&target, 2).await
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The last node's log:\n{}", fs::read_to_string(self.path("stderr")).unwrap_or_default());
        }
    }
}

/// Dropping it is `kill -9`.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Writes past the test harness, which would swallow `eprintln!`. CI may skip nothing.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    let _ = writeln!(io::stderr(), "skipped {}: {reason}", std::thread::current().name().unwrap_or_default());
}

/// Runs a test's NFS calls, and fails if the node hangs.
pub fn run<T>(future: impl Future<Output = T>) -> T {
    weft_runtime::block_on(async { tokio::time::timeout(4 * PATIENCE, future).await }).unwrap().expect("it hangs")
}

pub fn files_in(directory: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

pub fn coordinator_files(directory: &Path) -> Vec<PathBuf> {
    files_in(directory).into_iter().filter(|file| file.extension().is_some_and(|kind| kind == "redb")).collect()
}
