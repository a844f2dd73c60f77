//! Why a connection ends, in words that suit both of its ends.

use std::io;
use std::net::SocketAddr;

use crate::Error;
use crate::frame::Malformed;
use crate::handshake::Versions;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("it does not have this node's cluster key; give every node a copy of the same file with --cluster-key")]
    WrongKey,
    #[error("it speaks protocol versions {theirs} and this node speaks {ours}; upgrade the older of the two")]
    NoCommonVersion { ours: Versions, theirs: Versions },
    #[error("it did not complete a handshake in time")]
    Stalled,
    #[error("{0} other connections are still in their handshakes")]
    Crowded(usize),
    #[error("the connection was closed")]
    Closed,
    #[error("it sent {0}")]
    Violation(&'static str),
    #[error("it sent {0}")]
    Malformed(#[from] Malformed),
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustls::Error> for Fault {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(_)
            | rustls::Error::NoCertificatesPresented
            | rustls::Error::AlertReceived(rustls::AlertDescription::AccessDenied) => Self::WrongKey,
            error => Self::Tls(error),
        }
    }
}

impl Fault {
    pub fn for_callers_of(&self, peer: SocketAddr) -> Error {
        match self {
            Self::WrongKey | Self::NoCommonVersion { .. } => Error::Refused(format!("peer {peer} is refused: {self}")),
            _ => Error::Unreachable(format!("peer {peer} is unreachable: {self}")),
        }
    }
}
