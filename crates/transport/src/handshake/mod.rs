//! From a socket to a [`Connection`] with a node that has the cluster's key and a protocol version in common.
//!
//! After TLS, each end sends one record with its oldest and newest version (2 bytes each, big-endian); the highest in
//! both ranges applies. The accepting end goes first, so that rustls never sees a record that is not its own.

pub mod identity;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::BufMut;
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ClientConfig, ServerConfig};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::ClusterKey;
use crate::connection::Connection;
use crate::fault::Fault;
use crate::limits::{HANDSHAKE_BYTES_MAX, KEEPALIVE_INTERVAL, SILENCE_MAX};
use crate::records::Records;

const VERSIONS: Versions = Versions { oldest: 1, newest: 1 };

#[derive(Clone, Copy, Debug)]
pub struct Versions {
    oldest: u16,
    newest: u16,
}

impl fmt::Display for Versions {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} to {}", self.oldest, self.newest)
    }
}

#[derive(Clone)]
pub struct Handshakes {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    source: Option<IpAddr>,
}

impl Handshakes {
    pub fn new(key: &ClusterKey, source: Option<IpAddr>) -> Self {
        let (client, server) = identity::configure(key);
        Self { client: client.into(), server: server.into(), source }
    }

    pub async fn connect(&self, to: SocketAddr) -> Result<Connection, Fault> {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        if let Some(source) = self.source.filter(|source| source.is_ipv4() == to.is_ipv4()) {
            socket.bind((source, 0).into())?;
        }
        let mut opening = Opening::new(socket.connect(to).await?)?;
        let mut tls = UnbufferedClientConnection::new(self.client.clone(), to.ip().into())?;
        opening.shake(&mut tls).await?;
        let mut records = Records::new(tls.dangerous_into_kernel_connection()?);
        let theirs = opening.receive_versions(&mut records).await?;
        opening.send_versions(&mut records).await?;
        opening.agree(records, theirs)
    }

    pub async fn accept(&self, socket: std::net::TcpStream) -> Result<Connection, Fault> {
        socket.set_nonblocking(true)?;
        let mut opening = Opening::new(TcpStream::from_std(socket)?)?;
        let mut tls = UnbufferedServerConnection::new(self.server.clone())?;
        opening.shake(&mut tls).await?;
        let mut records = Records::new(tls.dangerous_into_kernel_connection()?);
        opening.send_versions(&mut records).await?;
        let theirs = opening.receive_versions(&mut records).await?;
        opening.agree(records, theirs)
    }
}

/// What rustls gives its two sides under the same names, but in no trait.
trait Side {
    type Data;
    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
    fn common(&self) -> &rustls::CommonState;
}

impl Side for UnbufferedClientConnection {
    type Data = ClientConnectionData;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(input)
    }

    fn common(&self) -> &rustls::CommonState {
        self
    }
}

impl Side for UnbufferedServerConnection {
    type Data = ServerConnectionData;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data> {
        self.process_tls_records(input)
    }

    fn common(&self) -> &rustls::CommonState {
        self
    }
}

struct Opening {
    socket: TcpStream,
    input: Vec<u8>,
}

impl Opening {
    fn new(socket: TcpStream) -> Result<Self, Fault> {
        let options = SockRef::from(&socket);
        options.set_tcp_nodelay(true)?;
        options.set_tcp_user_timeout(Some(SILENCE_MAX))?;
        options
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL))?;
        Ok(Self { socket, input: Vec::new() })
    }

    async fn shake(&mut self, tls: &mut impl Side) -> Result<(), Fault> {
        let mut output = Vec::new();
        loop {
            let progress = self.advance(tls, &mut output);
            // A failure leaves an alert that tells the other end why.
            while tls.common().wants_write() && self.step(tls, &mut output).is_ok() {}
            let written = self.socket.write_all(&output).await;
            progress?;
            written?;
            output.clear();
            if !tls.common().is_handshaking() {
                return Ok(());
            }
            self.read().await?;
        }
    }

    fn advance(&mut self, tls: &mut impl Side, output: &mut Vec<u8>) -> Result<(), Fault> {
        while self.step(tls, output)? {}
        Ok(())
    }

    /// Says whether rustls has more to do without further input.
    fn step(&mut self, tls: &mut impl Side, output: &mut Vec<u8>) -> Result<bool, Fault> {
        let UnbufferedStatus { discard, state } = tls.process(&mut self.input);
        let has_more = match state {
            Ok(ConnectionState::EncodeTlsData(mut data)) => {
                let mut record = [0; HANDSHAKE_BYTES_MAX];
                let bytes = data.encode(&mut record).expect("our handshake messages are short");
                output.extend_from_slice(&record[..bytes]);
                Ok(true)
            }
            Ok(ConnectionState::TransmitTlsData(data)) => {
                data.done();
                Ok(true)
            }
            Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => Ok(false),
            Ok(ConnectionState::PeerClosed | ConnectionState::Closed) => Err(Fault::Closed),
            Ok(_) => Err(Fault::Violation("data out of turn")),
            Err(error) => Err(error.into()),
        };
        self.input.drain(..discard);
        has_more
    }

    async fn read(&mut self) -> Result<(), Fault> {
        let room = HANDSHAKE_BYTES_MAX - self.input.len();
        if room == 0 {
            return Err(Fault::Violation("an oversize handshake"));
        }
        self.input.reserve_exact(room);
        let bytes = self.socket.read_buf(&mut (&mut self.input).limit(room)).await?;
        if bytes == 0 { Err(Fault::Closed) } else { Ok(()) }
    }

    async fn send_versions(&mut self, records: &mut Records) -> Result<(), Fault> {
        let mut output = Vec::new();
        records.seal(&mut output, |output| {
            output.put_u16(VERSIONS.oldest);
            output.put_u16(VERSIONS.newest);
        })?;
        Ok(self.socket.write_all(&output).await?)
    }

    /// A later release may say more in the same record.
    async fn receive_versions(&mut self, records: &mut Records) -> Result<Versions, Fault> {
        let mut start = 0;
        let content = loop {
            match records.open(&mut self.input, &mut start)? {
                Some(content) => break content,
                None => self.read().await?,
            }
        };
        let &[oldest, newest, ..] = self.input[content].as_chunks().0 else {
            return Err(Fault::Violation("no protocol versions"));
        };
        self.input.drain(..start);
        Ok(Versions { oldest: u16::from_be_bytes(oldest), newest: u16::from_be_bytes(newest) })
    }

    fn agree(self, records: Records, theirs: Versions) -> Result<Connection, Fault> {
        if theirs.oldest.max(VERSIONS.oldest) > theirs.newest.min(VERSIONS.newest) {
            return Err(Fault::NoCommonVersion { ours: VERSIONS, theirs });
        }
        Ok(Connection { socket: self.socket, records, input: self.input })
    }
}
