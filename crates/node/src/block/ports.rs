//! The TCP ports of NBD and iSCSI. A node does without a usual port that it cannot have, and says so.

use std::net::{IpAddr, TcpStream};
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::servers::Servers;
use crate::floating::Connections;
use crate::listen::Cores;
use crate::{Error, Options, Port, Service, Sockets};

pub const ISCSI_PORT: u16 = 3260;

pub struct BlockSockets {
    nbd: (Service, Sockets),
    iscsi: (Service, Sockets),
}

impl BlockSockets {
    pub fn bind(options: &Options) -> Result<Self, Error> {
        let bind = |asked, usual, option| {
            let bound = match asked {
                Some(Port(Some(port))) => Ok(Sockets::bind(&options.listen, port, false, option)?),
                Some(Port(None)) => Err(format!("{option} is off")),
                None => Sockets::try_bind(&options.listen, usual, false)
                    .map_err(|refusal| format!("{refusal}; choose another with {option}")),
            };
            Ok::<_, Error>(bound.map_or_else(|why| (Service::off(why), Sockets::default()), |it| (it.service(), it)))
        };
        let nbd = bind(options.nbd_port, weft_nbd::PORT, "--nbd-port")?;
        Ok(Self { nbd, iscsi: bind(options.iscsi_port, ISCSI_PORT, "--iscsi-port")? })
    }
}

/// What it takes to serve on one more address.
#[derive(Clone)]
pub struct Listeners {
    pub nbd: Service,
    pub iscsi: Service,
    pub(super) servers: Arc<Servers>,
    pub(super) cores: Cores,
    connections: Arc<Connections>,
}

impl Listeners {
    pub(super) fn start(
        BlockSockets { nbd, iscsi }: BlockSockets,
        servers: Arc<Servers>,
        connections: Arc<Connections>,
        cores: Cores,
        listening: &mut JoinSet<()>,
    ) -> Result<Self, Error> {
        let this = Self { nbd: nbd.0, iscsi: iscsi.0, servers, cores, connections };
        this.spawn(nbd.1, Servers::nbd_tcp, listening)?;
        this.spawn(iscsi.1, Servers::iscsi, listening)?;
        Ok(this)
    }

    /// Listens on the calling core until the set is dropped.
    pub fn listen_on(&self, address: IpAddr, listening: &mut JoinSet<()>) -> Result<(), Error> {
        self.spawn(Sockets::extend(&self.nbd, address, false)?, Servers::nbd_tcp, listening)?;
        self.spawn(Sockets::extend(&self.iscsi, address, false)?, Servers::iscsi, listening)
    }

    fn spawn<F: Future<Output = ()> + 'static>(
        &self,
        sockets: Sockets,
        serve: fn(Arc<Servers>, TcpStream) -> F,
        listening: &mut JoinSet<()>,
    ) -> Result<(), Error> {
        for listener in sockets.tcp {
            let listener = TcpListener::from_std(listener).map_err(Error::cannot("listen for clients of volumes"))?;
            let shared = (self.servers.clone(), self.connections.clone());
            listening.spawn_local(self.cores.clone().spread(listener, move |stream| {
                let (servers, connections) = shared.clone();
                async move { connections.serve(stream, |stream| serve(servers, stream)).await }
            }));
        }
        Ok(())
    }
}
