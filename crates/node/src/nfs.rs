//! The listeners for NFS, MOUNT and the portmapper, and the spreading of their connections over the cores.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use weft_nfs::{Limits, PORTMAP_PORT, Port, Registration, RegistrationError, Rpcbind, Server};

use crate::cluster::Cluster;
use crate::floating::Connections;
use crate::listen::{BindError, Cores};
use crate::{Catalogue, Error, Options, Service, Sockets};

pub struct NfsSockets {
    nfs: Sockets,
    /// `None` if it is turned off. An error if its usual port cannot be had, which only costs convenience.
    portmap: Option<Result<Sockets, BindError>>,
}

impl NfsSockets {
    pub fn bind(options: &Options) -> Result<Self, Error> {
        let nfs = Sockets::bind(&options.listen, options.nfs_port, true, "--nfs-port")?;
        let portmap = match options.portmap_port.0 {
            None => None,
            Some(PORTMAP_PORT) => Some(Sockets::try_bind(&options.listen, PORTMAP_PORT, true)),
            Some(port) => Some(Ok(Sockets::bind(&options.listen, port, true, "--portmap-port")?)),
        };
        Ok(Self { nfs, portmap })
    }

    pub fn service(&self) -> Service {
        self.nfs.service()
    }
}

pub struct Nfs {
    pub service: Service,
    pub portmap: Service,
    pub listeners: Listeners,
    listening: Mutex<JoinSet<()>>,
    registrations: Mutex<Vec<Registration>>,
}

/// What it takes to serve on one more address.
#[derive(Clone)]
pub struct Listeners {
    pub connections: Arc<Connections>,
    server: Arc<Server>,
    cores: Cores,
    nfs: Service,
    /// Only if the node is its own portmapper.
    portmap: Option<Service>,
}

impl Listeners {
    /// Listens on the calling core until the set is dropped.
    pub fn listen_on(&self, address: IpAddr, listening: &mut JoinSet<()>) -> Result<(), Error> {
        let bind = |service| Sockets::extend(service, address, true);
        self.listen(bind(&self.nfs)?, self.portmap.as_ref().map(bind).transpose()?, listening)
    }

    /// For an address whose connections have been told to close.
    pub fn give_up(&self, address: IpAddr) {
        let (server, ended) = (self.server.clone(), self.connections.ended());
        tokio::task::spawn_local(async move {
            ended.await;
            server.give_up(address).await;
        });
    }

    fn listen(&self, nfs: Sockets, portmap: Option<Sockets>, listening: &mut JoinSet<()>) -> Result<(), Error> {
        let role =
            |own: SocketAddr| Port::Portmap { nfs: SocketAddr::new(own.ip(), self.nfs.port.unwrap_or_default()) };
        self.spawn(nfs, |_| Port::Nfs, listening).map_err(Error::cannot("listen for NFS"))?;
        self.spawn(portmap.unwrap_or_default(), role, listening).map_err(Error::cannot("listen for the portmapper"))
    }

    fn spawn(
        &self,
        sockets: Sockets,
        role: impl Fn(SocketAddr) -> Port,
        listening: &mut JoinSet<()>,
    ) -> io::Result<()> {
        for listener in sockets.tcp {
            let role = role(listener.local_addr()?);
            let (server, connections) = (self.server.clone(), self.connections.clone());
            listening.spawn_local(self.cores.clone().spread(TcpListener::from_std(listener)?, move |stream| {
                let (server, connections) = (server.clone(), connections.clone());
                async move { connections.serve(stream, |stream| server.serve_connection(stream, role)).await }
            }));
        }
        for socket in sockets.udp {
            let (server, address) = (self.server.clone(), socket.local_addr()?);
            let role = role(address);
            listening.spawn_local(async move {
                if let Err(error) = server.serve_datagrams(socket, role).await {
                    tracing::error!("UDP on {address} is no longer served: {error}");
                }
            });
        }
        Ok(())
    }
}

impl Nfs {
    /// The listeners run on the calling core.
    pub async fn start(
        sockets: NfsSockets,
        catalogue: &Arc<Catalogue>,
        cluster: Option<&Cluster>,
        memory_bytes: u64,
        cores: Cores,
    ) -> Result<Self, Error> {
        let (port, service) = (sockets.nfs.port, sockets.nfs.service());
        let (portmap, refusal) = sockets.portmap.transpose().map_or_else(|it| (None, Some(it)), |it| (it, None));
        let listeners = Listeners {
            connections: Arc::default(),
            server: Server::new(
                catalogue.shares.clone(),
                Limits::for_memory(memory_bytes),
                catalogue.fabric.cluster_id(),
            ),
            cores,
            nfs: service.clone(),
            portmap: portmap.as_ref().map(Sockets::service),
        };
        if let Some(cluster) = cluster {
            listeners.server.join(cluster.peers.clone(), catalogue.clone());
        }
        let mut listening = JoinSet::new();
        listeners.listen(sockets.nfs, portmap, &mut listening)?;
        let mut nfs = Self {
            service,
            portmap: listeners.portmap.clone().unwrap_or_else(|| Service::off("--portmap-port is off")),
            listeners,
            listening: listening.into(),
            registrations: Mutex::default(),
        };
        if let Some(refusal) = refusal {
            nfs.portmap = match nfs.register(port).await {
                Ok(()) => {
                    let note = Some("registered with the system's rpcbind".into());
                    Service { port: Some(PORTMAP_PORT), addresses: Vec::new(), note }
                }
                Err(RegistrationError::Unreachable(_)) => {
                    Service::off(format!("{refusal}; the printed mount command does not need it"))
                }
                Err(error) => Service::off(format!("{refusal}, and {error}")),
            };
        }
        Ok(nfs)
    }

    /// rpcbind takes one address of each family. The first decides; the other is a bonus.
    async fn register(&mut self, port: u16) -> Result<(), RegistrationError> {
        let (addresses, registrations) = (&self.service.addresses, self.registrations.get_mut());
        registrations.push(Rpcbind::default().register((addresses[0], port).into()).await?);
        if let Some(&other) = addresses.iter().find(|other| other.is_ipv4() != addresses[0].is_ipv4()) {
            registrations.extend(Rpcbind::default().register((other, port).into()).await);
        }
        Ok(())
    }

    pub async fn stop(&self) {
        self.listening.lock().abort_all();
        let registrations = std::mem::take(&mut *self.registrations.lock());
        for registration in registrations {
            if let Err(error) = registration.withdraw().await {
                tracing::warn!("rpcbind may still list this node: {error}");
            }
        }
        self.listeners.server.stop().await;
    }
}
