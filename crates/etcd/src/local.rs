//! A throwaway etcd cluster on this machine, for tests and for trying Weft. Its processes never outlive their parent.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::Options;

const PROGRAM: &str = "etcd";
/// What a member logs once it has joined a majority. Unlike a request, this needs no certificate or password.
const SERVING: &str = "ready to serve client requests";
const START_PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("the program `etcd` was not found; on Debian and Ubuntu, install the package etcd-server")]
    Missing,
    #[error("cannot start etcd: {0}")]
    Io(#[from] io::Error),
    #[error("etcd did not start; {} ends with: {last_line}", log.display())]
    Failed { log: PathBuf, last_line: String },
}

#[derive(Clone, Debug, Default)]
pub struct LocalOptions {
    /// One for each member, which takes free ports there. They may be equal.
    pub addresses: Vec<IpAddr>,
    /// The certificate and the key with which to serve clients over https.
    pub tls_files: Option<(PathBuf, PathBuf)>,
    /// More for each member's command line.
    pub arguments: Vec<String>,
}

impl LocalOptions {
    pub fn loopback(members: usize) -> Self {
        Self { addresses: vec![Ipv4Addr::LOCALHOST.into(); members], ..Self::default() }
    }
}

/// Its methods block, and panic if there is no such member.
pub struct LocalEtcd {
    members: Vec<LocalMember>,
}

struct LocalMember {
    endpoint: String,
    arguments: Vec<String>,
    log: PathBuf,
    process: Option<Process>,
}

struct Process {
    child: Child,
    /// Ends the thread that started it.
    _parent: mpsc::Sender<()>,
}

impl LocalEtcd {
    /// Returns once all members serve. Member N keeps its data in `directory/etcd-N` and logs to `etcd-N.log` there.
    /// Since the ports differ each time, the data of an earlier cluster cannot be used again.
    pub fn start(directory: &Path, options: &LocalOptions) -> Result<Self, LaunchError> {
        fs::create_dir_all(directory)?;
        let ports = free_ports(&options.addresses)?;
        let peers = ports.iter().enumerate().map(|(index, [_, peer])| format!("etcd-{index}=http://{peer}"));
        let cluster = Vec::from_iter(peers).join(",");
        let scheme = if options.tls_files.is_some() { "https" } else { "http" };
        let members = ports.iter().enumerate().map(|(index, [client, peer])| {
            let (endpoint, data) = (format!("{scheme}://{client}"), directory.join(format!("etcd-{index}")));
            let mut arguments = vec![
                format!("--name=etcd-{index}"),
                format!("--data-dir={}", data.display()),
                format!("--listen-client-urls={endpoint}"),
                format!("--advertise-client-urls={endpoint}"),
                format!("--listen-peer-urls=http://{peer}"),
                format!("--initial-advertise-peer-urls=http://{peer}"),
                format!("--initial-cluster={cluster}"),
                // A member that comes back then forces no election. It is the default from 3.5 on.
                "--pre-vote".into(),
            ];
            if let Some((certificate, key)) = &options.tls_files {
                arguments.push(format!("--cert-file={}", certificate.display()));
                arguments.push(format!("--key-file={}", key.display()));
            }
            arguments.extend(options.arguments.iter().cloned());
            LocalMember { endpoint, arguments, log: data.with_extension("log"), process: None }
        });
        let mut etcd = Self { members: members.collect() };
        (0..ports.len()).try_for_each(|member| etcd.restart(member))?;
        etcd.wait_until_serving()?;
        Ok(etcd)
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.members.iter().map(|member| member.endpoint.clone()).collect()
    }

    /// For [`crate::Etcd::connect`].
    pub fn options(&self) -> Options {
        Options { endpoints: self.endpoints(), ..Options::default() }
    }

    /// `None` after [`Self::kill`].
    pub fn pid(&self, member: usize) -> Option<u32> {
        self.members[member].process.as_ref().map(|process| process.child.id())
    }

    pub fn kill(&mut self, member: usize) {
        self.members[member].process = None;
    }

    /// With its ports and its data. It does not wait, since a member serves only once a majority runs.
    pub fn restart(&mut self, member: usize) -> Result<(), LaunchError> {
        self.kill(member);
        let member = &mut self.members[member];
        let (log, mut command) = (File::create(&member.log)?, Command::new(PROGRAM));
        // In a group of its own, so that Ctrl-C lets its users stop first.
        command.args(&member.arguments).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        // etcd refuses to start if a variable repeats one of its arguments.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ETCD_")) {
            command.env_remove(name);
        }
        // Without this, 3.4 refuses to run on arm64.
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        member.process = Some(Process::start(command)?);
        Ok(())
    }

    /// For all members that were not killed.
    pub fn wait_until_serving(&mut self) -> Result<(), LaunchError> {
        let started = Instant::now();
        loop {
            let mut all_serve = true;
            for LocalMember { log, process, .. } in &mut self.members {
                let Some(process) = process else { continue };
                let has_ended = process.child.try_wait()?.is_some();
                let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
                let serves = text.contains(SERVING);
                if has_ended || !serves && started.elapsed() > START_PATIENCE {
                    let last_line = text.lines().last().unwrap_or_default().into();
                    return Err(LaunchError::Failed { log: log.clone(), last_line });
                }
                all_serve &= serves;
            }
            if all_serve {
                return Ok(());
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// For clients and for peers. All are held until the last is found, so that they differ.
fn free_ports(addresses: &[IpAddr]) -> io::Result<Vec<[SocketAddr; 2]>> {
    let bind = |&address: &IpAddr| Ok([TcpListener::bind((address, 0))?, TcpListener::bind((address, 0))?]);
    let listeners = addresses.iter().map(bind).collect::<io::Result<Vec<_>>>()?;
    listeners.iter().map(|[client, peer]| Ok([client.local_addr()?, peer.local_addr()?])).collect()
}

impl Process {
    #[allow(unsafe_code)]
    fn start(mut command: Command) -> Result<Self, LaunchError> {
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: between fork and exec it makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        let ((started, child), (running, ended)) = (mpsc::channel(), mpsc::channel());
        // To the kernel the parent is the thread that forked, and the caller's might end early.
        thread::Builder::new().name("etcd-parent".into()).spawn(move || {
            let _ = started.send(command.spawn());
            let _ = ended.recv();
        })?;
        match child.recv().map_err(io::Error::other)? {
            Ok(child) => Ok(Self { child, _parent: running }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(LaunchError::Missing),
            Err(error) => Err(error.into()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
