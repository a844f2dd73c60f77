//! A cluster for one test, and ways to disturb it.

use std::io::{self, Write};
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;
use weft_etcd::{Etcd, LaunchError, LocalEtcd, LocalOptions, Options};

/// The shortest that etcd grants by default.
pub const LIFETIME: Duration = Duration::from_secs(2);

pub struct Rig {
    pub cluster: LocalEtcd,
    pub directory: TempDir,
}

impl Rig {
    pub fn start(members: usize) -> Option<Self> {
        Self::with(LocalOptions::loopback(members))
    }

    pub fn with_arguments(arguments: &str) -> Option<Self> {
        let arguments = arguments.split(' ').map(String::from).collect();
        Self::with(LocalOptions { arguments, ..LocalOptions::loopback(1) })
    }

    /// `None` if the test must be skipped. CI may skip nothing.
    pub fn with(options: LocalOptions) -> Option<Self> {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        match LocalEtcd::start(directory.path(), &options) {
            Err(error @ LaunchError::Missing) if std::env::var_os("CI").is_none() => {
                // The test harness would swallow `eprintln!`.
                let _ =
                    writeln!(io::stderr(), "skipped {}: {error}", std::thread::current().name().unwrap_or_default());
                None
            }
            cluster => Some(Self { cluster: cluster.unwrap(), directory }),
        }
    }

    pub async fn connect(&self) -> Etcd {
        Etcd::connect(self.cluster.options()).await.unwrap()
    }

    /// Its first endpoint is that of `member`.
    pub async fn connect_through(&self, member: usize) -> Etcd {
        let mut endpoints = self.cluster.endpoints();
        endpoints.rotate_left(member);
        Etcd::connect(Options { endpoints, ..Options::default() }).await.unwrap()
    }

    pub fn etcdctl(&self, words: &str) -> String {
        let mut command = Command::new("etcdctl");
        command.arg("--endpoints").arg(self.cluster.endpoints().join(",")).args(words.split(' '));
        let output = command.output().expect("etcdctl is in the package etcd-client");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn leader(&self) -> usize {
        self.etcdctl("endpoint status").lines().position(|line| line.split(", ").nth(4) == Some("true")).unwrap()
    }

    pub fn freeze(&self, member: usize) {
        let pid = Pid::from_raw(self.cluster.pid(member).unwrap() as i32).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).unwrap();
    }
}

pub fn run<T>(future: impl Future<Output = T>) -> T {
    let patience = Duration::from_secs(120);
    weft_runtime::block_on(async { tokio::time::timeout(patience, future).await }).unwrap().expect("it hangs")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
