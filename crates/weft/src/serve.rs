//! `weft serve`

use std::path::Path;

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use weft_api::{Api, Status};
use weft_node::{DataDirectory, Node, Options};

use crate::arguments::Serve;
use crate::{print, text};

pub async fn run(data: &Path, serve: Serve) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let directory = DataDirectory::create(data)?;
    let mut api = Api::bind(&directory, &serve.listen, serve.api_port)?;
    let options = Options {
        io_mode: serve.storage.io_mode(),
        memory_bytes: serve.storage.memory_bytes(),
        disks: serve.storage.disks,
        listen: serve.listen,
        nfs_port: serve.nfs_port,
        portmap_port: serve.portmap_port,
        scrub_interval: serve.scrub_every,
        cluster: serve.cluster.resolve()?,
    };
    // Ending in the middle of a start or a stop is as safe as a crash, and the only way out if a disk hangs.
    let node = tokio::select! {
        biased;
        started = Node::start(directory, options) => started?,
        () = stop_signal() => return Ok(()),
    };
    api.serve(node.clone());
    let status = Status { node: node.status().await, api: api.service.clone() };
    if let Err(error) = print(&text::ready(&status)) {
        tracing::warn!("{error:#}");
    }

    tokio::select! {
        () = stop_signal() => {}
        reason = node.halted() => return Err(reason.into()),
    }
    drop(api);
    tokio::select! {
        () = node.stop() => print("Weft has stopped."),
        () = stop_signal() => bail!("stopped without waiting; the next start replays the journal"),
    }
}
