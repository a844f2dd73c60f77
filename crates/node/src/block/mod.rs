//! The listeners of the block protocols: NBD and iSCSI on ports, and NBD and vhost-user-blk on Unix sockets.
//!
//! Every node has a vhost-user socket for every volume, whichever node owns it.

mod access;
mod directory;
mod portals;
mod ports;
mod servers;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use weft_volume::{Listing, Volumes};

pub use access::BlockAccess;
pub use ports::{BlockSockets, ISCSI_PORT, Listeners};

use crate::floating::Connections;
use crate::listen::Cores;
use crate::{Catalogue, Error, Node};
use directory::{NBD_SOCKET, SocketDirectory, vhost_socket};
use servers::Servers;

pub struct Block {
    pub listeners: Listeners,
    volumes: Arc<Volumes>,
    directory: SocketDirectory,
    /// `None` once it has stopped.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    listening: JoinSet<()>,
    /// By the volume's id: its socket's name, and the listener or why there is none.
    vhost: BTreeMap<u64, (String, Result<AbortHandle, String>)>,
}

impl Block {
    /// Returns when all sockets exist. The listeners run on the calling core.
    pub fn start(
        sockets: BlockSockets,
        catalogue: &Arc<Catalogue>,
        data: &Path,
        connections: Arc<Connections>,
        memory_bytes: u64,
        cores: Cores,
    ) -> Result<Arc<Self>, Error> {
        let (servers, mut state) = (Servers::new(catalogue, &cores, memory_bytes), State::default());
        let listeners = Listeners::start(sockets, servers.clone(), connections, cores.clone(), &mut state.listening)?;
        let directory = SocketDirectory::open(data)?;
        let nbd = cores.spread(directory.listen(NBD_SOCKET)?, move |stream| servers.clone().nbd_unix(stream));
        state.listening.spawn_local(nbd);
        let this =
            Arc::new(Self { listeners, volumes: catalogue.volumes.clone(), directory, state: Some(state).into() });
        this.follow_volumes();
        tokio::task::spawn_local(keep_following(Arc::downgrade(&this), catalogue.volumes.clone()));
        Ok(this)
    }

    /// Lets iSCSI initiators learn of the other nodes.
    pub fn follow_peers(&self, node: &Arc<Node>) {
        self.listeners.servers.portals.follow(node);
    }

    /// Gives each listed volume its socket, and takes those of deleted ones away. For the core that has started it.
    pub fn follow_volumes(&self) {
        let Some(State { listening, vhost }) = &mut *self.state.lock() else { return };
        for (_, (name, listener)) in
            vhost.extract_if(.., |&id, (_, it)| it.is_err() || self.volumes.by_id(id).is_none())
        {
            listener.iter().for_each(AbortHandle::abort);
            self.directory.remove(&name);
        }
        while listening.try_join_next().is_some() {}
        for listing in self.volumes.list() {
            let description = listing.description();
            vhost.entry(description.id).or_insert_with(|| {
                let name = vhost_socket(&description.name);
                (name.clone(), self.listen(&name, listing, listening).map_err(|error| error.to_string()))
            });
        }
    }

    fn listen(&self, name: &str, listing: Arc<Listing>, listening: &mut JoinSet<()>) -> Result<AbortHandle, Error> {
        let (Listeners { servers, cores, .. }, listener) = (self.listeners.clone(), self.directory.listen(name)?);
        Ok(listening.spawn_local(cores.spread(listener, move |stream| servers.clone().vhost(stream, listing.clone()))))
    }

    /// Of the sockets that could not be made. They mostly share a cause, so it gives only one.
    pub fn warnings(&self) -> Option<String> {
        self.state.lock().as_ref()?.vhost.values().find_map(|(_, listener)| listener.clone().err())
    }

    /// Closes every connection. No write is lost by that, since none is answered before it is durable.
    pub async fn stop(&self) {
        drop(self.state.lock().take());
        self.directory.close();
        self.listeners.servers.stop().await;
    }
}

async fn keep_following(block: Weak<Block>, volumes: Arc<Volumes>) {
    loop {
        let changed = volumes.changed();
        match block.upgrade() {
            Some(block) => block.follow_volumes(),
            None => return,
        }
        changed.await;
    }
}
