//! The listeners for NFS, MOUNT and the portmapper, and the spreading of their connections over the cores.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use weft_nfs::{Limits, PORTMAP_PORT, Port, Registration, RegistrationError, Rpcbind, Server};
use weft_runtime::Core;

use crate::cluster::Cluster;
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
    server: Arc<Server>,
    cores: Cores,
    listening: Mutex<JoinSet<()>>,
    registrations: Mutex<Vec<Registration>>,
}

impl Nfs {
    /// The listeners run on the calling core.
    pub async fn start(
        sockets: NfsSockets,
        catalogue: &Arc<Catalogue>,
        cluster: Option<&Cluster>,
        memory_bytes: u64,
        cores: &[Core],
    ) -> Result<Self, Error> {
        let port = sockets.nfs.port;
        let mut nfs = Self {
            service: sockets.nfs.service(),
            portmap: Service::off("--portmap-port is off"),
            server: Server::new(catalogue.shares.clone(), Limits::for_memory(memory_bytes)),
            cores: Cores::new(cores),
            listening: Mutex::default(),
            registrations: Mutex::default(),
        };
        if let Some(cluster) = cluster {
            nfs.server.join(cluster.peers.clone(), catalogue.clone());
        }
        nfs.listen(sockets.nfs, |_| Port::Nfs).map_err(Error::cannot("listen for NFS"))?;
        match sockets.portmap {
            None => {}
            Some(Ok(sockets)) => {
                nfs.portmap = sockets.service();
                let role = |own: SocketAddr| Port::Portmap { nfs: SocketAddr::new(own.ip(), port) };
                nfs.listen(sockets, role).map_err(Error::cannot("listen for the portmapper"))?;
            }
            Some(Err(refusal)) => {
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

    fn listen(&self, sockets: Sockets, role: impl Fn(SocketAddr) -> Port) -> io::Result<()> {
        let mut listening = self.listening.lock();
        for listener in sockets.tcp {
            let role = role(listener.local_addr()?);
            let server = self.server.clone();
            listening.spawn_local(self.cores.clone().spread(TcpListener::from_std(listener)?, move |stream| {
                let server = server.clone();
                async move { server.serve_connection(stream, role).await }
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

    pub async fn stop(&self) {
        self.listening.lock().abort_all();
        let registrations = std::mem::take(&mut *self.registrations.lock());
        for registration in registrations {
            if let Err(error) = registration.withdraw().await {
                tracing::warn!("rpcbind may still list this node: {error}");
            }
        }
        self.server.stop().await;
    }
}
