//! `weft playground`: a throwaway cluster on loopback.
//!
//! Every node, also one that the user starts again, ends when the playground's lock is released. The kernel does that
//! however the playground ends.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use weft_api::Client;
use weft_etcd::{LocalEtcd, LocalOptions};
use weft_node::{ClusterKey, DataDirectory, ISCSI_PORT, NBD_PORT, PEER_PORT, ShareChange, ShareInfo, Sockets};

use crate::arguments::NFS_PORT;
use crate::print;
use crate::terminal::Stop;
use crate::text::{mounting, program, quoted_path};

const FIRST_HOST: u8 = 11;
/// A short `--repair-after` lets one watch the healing. The admin API stays on its socket.
const NODE_OPTIONS: &str = "--memory 192MiB --repair-after 10s --portmap-port off --api-port off";
const DISK_OPTIONS: &str = "size=1GiB";
const START_PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Member {
    name: String,
    data: PathBuf,
    /// The shell command that starts it.
    start: String,
    /// `None` once it has ended.
    process: Option<Child>,
}

pub async fn run(count: u8) -> Result<()> {
    let (mut stop, mut hangup) = (Stop::catch()?, signal(SignalKind::hangup())?);
    let directory = tempfile::Builder::new().prefix("weft-playground-").tempdir();
    let directory = directory.context("cannot make a temporary directory; set TMPDIR to one that you may write to")?;
    let mut members = Vec::new();
    let outcome = tokio::select! {
        outcome = play(directory.path(), count, &mut members) => outcome,
        () = stop.requested() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    members.into_iter().for_each(Member::end);
    directory.close().context("cannot remove the playground's directory")?;
    outcome.and_then(|()| print("The playground is gone."))
}

/// Runs until it is dropped.
async fn play(root: &Path, count: u8, members: &mut Vec<Member>) -> Result<()> {
    let (root, hosts) = (root.canonicalize()?, FIRST_HOST..FIRST_HOST + count);
    let (lifeline, key) = (root.join("lifeline"), root.join("cluster.key"));
    let lock = File::create(&lifeline)?;
    lock.lock()?;
    ClusterKey::generate().write(&key)?;
    let etcd = LocalEtcd::start(&root, &LocalOptions::loopback(1))?;
    let addresses = Vec::from_iter(hosts.map(|host| IpAddr::from(Ipv4Addr::new(127, 0, 0, host))));
    let ports = free_ports(&addresses)?;
    let (nfs_port, ports) =
        (ports[0].1, Vec::from_iter(ports.iter().map(|(name, port)| format!("--{name}-port {port}"))).join(" "));
    let (weft, endpoint) = (quoted_path(&std::env::current_exe()?), etcd.endpoints().join(","));
    let shared = format!(
        "--etcd {endpoint} --cluster-key {} {ports} {NODE_OPTIONS} --exit-with {}",
        quoted_path(&key),
        quoted_path(&lifeline)
    );
    for (index, address) in addresses.iter().enumerate() {
        let name = format!("node{}", index + 1);
        // Relative, since a comma in the directory's name would end a disk's path.
        let script = format!(
            "cd {} && exec {weft} serve --data {name} --disk {name},{DISK_OPTIONS} --name {name} --listen {address} \
             {shared} >>{name}.log 2>&1\n",
            quoted_path(&root)
        );
        members.push(Member::start(&root, name, &script)?);
    }
    let share = wait_until_ready(members).await?;
    print(&welcome(&root, members, &share, (addresses[0], nfs_port)))?;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        for member in members.iter_mut() {
            if member.has_just_ended() {
                print(&format!("{} has ended. To start it again:\n    {} &", member.name, member.start))?;
            }
        }
    }
}

/// On all addresses, NFS's first: the usual ones if they are free. They stay the same across restarts.
fn free_ports(addresses: &[IpAddr]) -> Result<Vec<(&'static str, u16)>> {
    let bind = |(name, usual)| {
        let bind = |port| Sockets::bind(addresses, port, true, "the port");
        Ok((name, bind(usual).or_else(|_| bind(0))?))
    };
    let usual = [("nfs", NFS_PORT), ("peer", PEER_PORT), ("nbd", NBD_PORT), ("iscsi", ISCSI_PORT)];
    let bound = usual.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
    Ok(bound.iter().map(|(name, sockets)| (*name, sockets.port)).collect())
}

async fn wait_until_ready(members: &mut [Member]) -> Result<ShareInfo> {
    let (client, deadline) = (Client::new(members[0].data.clone()), Instant::now() + START_PATIENCE);
    loop {
        for member in members.iter_mut() {
            if member.has_just_ended() {
                let log = fs::read_to_string(member.data.with_extension("log")).unwrap_or_default();
                bail!("{} did not start: {}", member.name, log.lines().last().unwrap_or("it was killed"));
            }
        }
        let lack = match client.status().await.map(|status| status.node) {
            Ok(status) if status.healthy && status.nodes.len() == members.len() => break,
            Ok(status) => status.warnings.into_iter().next().unwrap_or("a node has not joined".into()),
            Err(error) => error.to_string(),
        };
        if Instant::now() > deadline {
            bail!("the cluster did not come up: {lack}");
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    // So that a user who is not root can put it under load.
    let change = ShareChange { reserved_port: Some(false), ..ShareChange::default() };
    Ok(client.set_share(&"default".parse()?, &change).await?)
}

fn welcome(root: &Path, members: &[Member], share: &ShareInfo, (address, port): (IpAddr, u16)) -> String {
    let (first, Member { name, start, process, .. }) = (&members[0], &members[members.len() - 1]);
    let (weft, pid, nodes) =
        (program(), process.as_ref().map_or(0, Child::id), crate::text::count(members.len(), "node"));
    format!(
        "The playground is ready: {nodes} and an etcd, with their logs in {}.\n\n{}\n\n\
         To talk to it from another terminal:\n    export WEFT_DATA={}\n    {weft} status\n\n\
         To put it under load without mounting:\n    {weft} bench mixed-8k 'nfs://{address}:{port}/default?mountport={port}' --size 64M\n\n\
         To make a block volume, and see how to attach it:\n    {weft} volume create disk 256MiB --allow loopback\n\n\
         To give {name} the share and kill it, see the cluster cope, and start it again:\n    \
         {weft} share move default {name}\n    kill -9 {pid}\n    {weft} status\n    {start} &\n\n\
         To move all data off it, and back:\n    {weft} node drain {name}\n    {weft} node drain {name} --cancel\n\n\
         Ctrl-C removes everything. Unmount first.",
        quoted_path(root),
        mounting(share, &first.data),
        quoted_path(&first.data),
    )
}

impl Member {
    fn start(root: &Path, name: String, script: &str) -> Result<Self> {
        let (data, path) = (root.join(&name), root.join(format!("start-{name}")));
        fs::write(&path, script)?;
        // In a group of its own, so that Ctrl-C reaches only the playground.
        let process = Command::new("sh").arg(&path).stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).spawn();
        let process = Some(process.context("cannot start a node")?);
        Ok(Self { name, data, start: format!("sh {}", quoted_path(&path)), process })
    }

    fn has_just_ended(&mut self) -> bool {
        self.process.take_if(|process| matches!(process.try_wait(), Ok(Some(_)))).is_some()
    }

    fn end(self) {
        if let Some(mut process) = self.process {
            let _ = process.kill().and_then(|()| process.wait());
        }
        // Waits for one that the user started, which is ending by itself.
        let _ = DataDirectory::open(&self.data, &[]);
    }
}
