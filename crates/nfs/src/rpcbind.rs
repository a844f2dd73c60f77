//! Announcing the node's programs through the rpcbind that already runs on the machine.
//!
//! An entry that a dead server left is replaced. One whose port is still in use never is.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use crate::limits::{RECORD_BYTES_MAX, RPCBIND_TIMEOUT, SMALL_BYTES};
use crate::portmap::Service;
use crate::wire::portmap::{self, Binding, Dump, Set, Unset};
use crate::wire::rpc::{self, Credentials, Procedure};
use crate::wire::{Encoder, Frame, Framer, Records, nlm, nsm};

#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("rpcbind does not answer ({0}); start it, or mount with port= and mountport=")]
    Unreachable(#[from] io::Error),
    #[error("rpcbind lists another NFS server, at {0}; stop that one, or mount with port= and mountport=")]
    Taken(SocketAddr),
    #[error("rpcbind refused the entry; remove any old one with rpcinfo -d, or mount with port= and mountport=")]
    Refused,
}

/// Where rpcbind listens. The socket is tried first, since most builds take changes only there.
#[derive(Clone, Debug)]
pub struct Rpcbind {
    pub socket: PathBuf,
    pub address: SocketAddr,
}

impl Default for Rpcbind {
    fn default() -> Self {
        Self { socket: "/run/rpcbind.sock".into(), address: (Ipv4Addr::LOCALHOST, portmap::PORT).into() }
    }
}

/// Entries in rpcbind, which stay there until they are withdrawn.
#[derive(Debug)]
pub struct Registration {
    rpcbind: Rpcbind,
    bindings: Vec<Binding>,
}

impl Rpcbind {
    /// Registers the address that this node listens on, with all entries of NFS and MOUNT or with none. NLM and NSM are
    /// left to the machine's own lockd and statd where those run. rpcbind has room for one address of each family, and
    /// the two are registered apart.
    pub async fn register(self, nfs: SocketAddr) -> Result<Registration, RegistrationError> {
        let mut bindings: Vec<_> = Service::of_node(nfs).map(Service::binding).collect();
        let is_for_locks = |binding: &Binding| matches!(binding.program, nlm::PROGRAM | nsm::PROGRAM);
        for old in self.call(&Dump {}).await?.0.iter().filter(|old| old.netid.0.starts_with(b"tcp")) {
            let competes = bindings.iter().any(|new| (new.program, &new.netid) == (old.program, &old.netid));
            match portmap::socket_address(&old.address).filter(|&rival| competes && is_other_server(rival, nfs)) {
                Some(rival) if is_for_locks(old) => {
                    let loss = if old.program == nlm::PROGRAM { "cannot lock" } else { "cannot report a reboot" };
                    tracing::warn!(
                        "rpcbind lists the machine's own service at {rival}, so NFSv3 clients {loss}; use NFSv4"
                    );
                    bindings.retain(|new| new.program != old.program);
                }
                Some(rival) => return Err(RegistrationError::Taken(rival)),
                None => {}
            }
        }
        let registration = Registration { rpcbind: self, bindings };
        for binding in &registration.bindings {
            registration.rpcbind.call(&Unset { binding: binding.clone() }).await?;
            if !registration.rpcbind.call(&Set { binding: binding.clone() }).await? && !is_for_locks(binding) {
                registration.withdraw().await?;
                return Err(RegistrationError::Refused);
            }
        }
        Ok(registration)
    }

    async fn call<P: Procedure>(&self, arguments: &P) -> io::Result<P::Reply> {
        let call = async {
            match UnixStream::connect(&self.socket).await {
                Ok(socket) => call(socket, arguments).await,
                Err(_) => call(TcpStream::connect(self.address).await?, arguments).await,
            }
        };
        timeout(RPCBIND_TIMEOUT, call).await?
    }
}

impl Registration {
    /// Leaves alone any entry that another server has taken over since.
    pub async fn withdraw(self) -> Result<(), RegistrationError> {
        for listed in self.rpcbind.call(&Dump {}).await?.0 {
            // rpcbind names the owner itself.
            let is_ours = |ours: &Binding| Binding { owner: listed.owner.clone(), ..ours.clone() } == listed;
            if self.bindings.iter().any(is_ours) {
                self.rpcbind.call(&Unset { binding: listed }).await?;
            }
        }
        Ok(())
    }
}

/// A port that can be bound has no server. One that overlaps this node's own has no other.
fn is_other_server(listed: SocketAddr, own: SocketAddr) -> bool {
    let same_host = listed.ip() == own.ip() || listed.ip().is_unspecified() || own.ip().is_unspecified();
    let overlaps = same_host && listed.port() == own.port();
    !overlaps && TcpListener::bind(listed).is_err_and(|error| error.kind() != ErrorKind::AddrNotAvailable)
}

async fn call<P: Procedure>(mut socket: impl AsyncRead + AsyncWrite + Unpin, arguments: &P) -> io::Result<P::Reply> {
    let mut output = Encoder::default();
    output.call(1, &Credentials::None, arguments);
    socket.write_all_buf(&mut output).await?;
    let (mut framer, mut input) = (Framer::new(RECORD_BYTES_MAX), bytes::Bytes::new());
    loop {
        match framer.next(&mut input).map_err(io::Error::other)? {
            Frame::Record(record) => return rpc::decode_reply::<P>(&record).map_err(io::Error::other),
            Frame::NeedsRoom { .. } => framer.make_room(),
            Frame::NeedsInput => {
                let mut more = BytesMut::with_capacity(SMALL_BYTES);
                if socket.read_buf(&mut more).await? == 0 {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                input = more.freeze();
            }
        }
    }
}
