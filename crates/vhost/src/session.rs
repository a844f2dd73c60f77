//! One front end's connection: its control messages, one at a time, and the life of its queues.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::yield_now;
use tokio::time::sleep;
use weft_runtime::Core;
use weft_socket::{Budget, Hangup, Throttle};
use weft_volume::{Attachment, Client, Listing, Protocol, Volumes};

use crate::channel::{Channel, Message};
use crate::device::{Device, Reply};
use crate::error::Closed;
use crate::limits::{ANNOUNCEMENT_DELAY, HANGUP_POLL};
use crate::queue::Shared;
use crate::wire::Request;

pub struct Server {
    volumes: Arc<Volumes>,
    budget: Arc<Budget>,
    cores: Vec<Core>,
    connections: AtomicUsize,
    warnings: Throttle,
}

impl Server {
    pub fn new(volumes: Arc<Volumes>, budget: Arc<Budget>, cores: Vec<Core>) -> Arc<Self> {
        assert!(!cores.is_empty());
        Arc::new(Self { volumes, budget, cores, connections: AtomicUsize::new(0), warnings: Throttle::default() })
    }

    /// The cores of a new connection's queues. Each begins on another, from the last, since the first has other work.
    fn deal_cores(&self) -> Vec<Core> {
        let mut cores: Vec<_> = self.cores.iter().rev().cloned().collect();
        cores.rotate_left(self.connections.fetch_add(1, Relaxed) % self.cores.len());
        cores
    }

    /// Serves a front end until it leaves or is cut off, which is logged.
    pub async fn serve(self: Arc<Self>, socket: std::os::unix::net::UnixStream, listing: Arc<Listing>) {
        let Ok(socket) = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).map(Arc::new) else {
            return;
        };
        let watched = Arc::downgrade(&socket);
        let is_connected =
            Box::new(move || watched.upgrade().is_some_and(|socket| !Hangup::Sending.has_happened(socket)));
        let client = Client { protocol: Protocol::VhostUserBlk, address: None, nexus: None, is_connected };
        let Ok(disk) = self.volumes.attach(listing, client) else { return };
        let (report, mut failures) = mpsc::unbounded_channel();
        let device = Device::new(Shared::new(disk.clone(), self.budget.clone()), self.deal_cores(), report);
        let closed = tokio::select! {
            Err(closed) = converse(&socket, &disk, device) => closed,
            Some(closed) = failures.recv() => closed,
            ending = disk.ended() => ending.into(),
        };
        if !matches!(closed, Closed::Left | Closed::Ended(_)) && self.warnings.may_log() {
            let volume = &disk.listing().description().name;
            tracing::warn!("a vhost-user front end is cut off from volume {volume}: {closed}");
        }
        // The socket stays open until every queue has ended, since the front end may hand the rings to another at once.
        while failures.recv().await.is_some() {}
    }
}

async fn converse(socket: &UnixStream, disk: &Attachment, mut device: Device) -> Result<(), Closed> {
    let (mut channel, mut descriptions) = (Channel::new(socket), disk.listing().watch());
    loop {
        let is_outdated = device.owes_announcement();
        tokio::select! {
            message = channel.receive() => tokio::select! {
                biased;
                result = answer(&channel, &mut device, message?) => result?,
                () = hangup(socket) => return Err(Closed::Left),
            },
            () = sleep(ANNOUNCEMENT_DELAY), if is_outdated => device.announce(),
            Ok(()) = descriptions.changed() => {}
        }
        yield_now().await;
    }
}

async fn answer(channel: &Channel<'_>, device: &mut Device, message: Message) -> Result<(), Closed> {
    let Message { header, payload, files } = message;
    let request = Request::decode(&header, &payload);
    let needs_verdict = header.needs_reply && !request.as_ref().is_ok_and(Request::has_reply);
    let result = match request {
        Ok(request) => device.perform(request, files).await,
        Err(malformed) => Err(malformed.into()),
    };
    match &result {
        Ok(Some(Reply { payload, file })) => {
            channel.send(&header.reply(payload), file.as_ref().map(OwnedFd::as_fd)).await?;
        }
        _ if needs_verdict => channel.send(&header.reply(&u64::from(result.is_err()).to_ne_bytes()), None).await?,
        _ => {}
    }
    result.map(drop)
}

/// For while the socket is not read.
async fn hangup(socket: &UnixStream) {
    while !Hangup::Sending.has_happened(socket) {
        sleep(HANGUP_POLL).await;
    }
}
