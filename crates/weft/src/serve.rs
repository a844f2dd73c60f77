//! `weft serve`

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, getpid, kill_process};
use weft_api::Api;
use weft_node::{DataDirectory, Node, Options};

use crate::arguments::Serve;
use crate::terminal::Stop;
use crate::{print, text};

pub async fn run(data: &Path, serve: Serve) -> Result<()> {
    let mut stop = Stop::catch()?;
    serve.exit_with.as_deref().map(exit_with).transpose()?;
    let directory = DataDirectory::create(data)?;
    let mut api = Api::bind(&directory, &serve.api_listen, &serve.listen, serve.api_port)?;
    let options = Options {
        io_mode: serve.storage.io_mode(),
        memory_bytes: serve.storage.memory_bytes(),
        disks: serve.storage.disks,
        listen: serve.listen,
        nfs_port: serve.nfs_port,
        portmap_port: serve.portmap_port,
        nbd_port: serve.nbd_port,
        iscsi_port: serve.iscsi_port,
        scrub_interval: serve.scrub_every,
        cluster: serve.cluster.resolve()?,
    };
    // Ending in the middle of a start or a stop is as safe as a crash, and the only way out if a disk hangs.
    let node = tokio::select! {
        biased;
        started = Node::start(directory, options) => started?,
        () = stop.requested() => return Ok(()),
    };
    api.serve(node.clone());
    let greet = async {
        if let Err(error) = print(&text::ready(&api.describer()(node.first_status().await))) {
            tracing::warn!("{error:#}");
        }
        std::future::pending().await
    };
    let halt = tokio::select! {
        reason = greet => reason,
        () = stop.requested() => None,
        reason = node.halted() => Some(reason),
    };
    api.close().await;
    if let Some(reason) = halt {
        return Err(reason.into());
    }
    tokio::select! {
        () = node.stop() => print("Weft has stopped."),
        () = stop.requested() => bail!("stopped without waiting; the next start replays the journal"),
    }
}

fn exit_with(lifeline: &Path) -> Result<()> {
    let file = File::open(lifeline).with_context(|| format!("cannot open {lifeline:?}"))?;
    std::thread::Builder::new().name("lifeline".into()).spawn(move || {
        while file.lock_shared().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {}
        // Unlike an exit, this runs no handlers beside the threads that are at work.
        let _ = kill_process(getpid(), Signal::KILL);
    })?;
    Ok(())
}
